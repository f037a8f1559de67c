"""The `nfs` hazard: the folder is an NFS mount, and each worker runs on a separate machine.

The model of NFS itself is in `world/storage/nfs`.
"""

from collections.abc import Sequence
from typing import ClassVar

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.storage.nfs.client import LONGEST_DELAY
from lockfuzz.world.storage.nfs.mount import Mount, MountOptions
from lockfuzz.world.world import World

NFS = "nfs"


class MountTheFolder(ActionKind):
    """Puts the sandbox on simulated NFS of the version `how`. Each worker then gets a machine of its own."""

    kind = "mount"
    words = "the folder is on NFS {action.how}"
    hows: ClassVar[tuple[str, ...]] = ("4", "3")
    usual_how = "4"
    needs_worker = False
    is_a_setting = is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        return not (state.living or state.dead or state.past.had_a_fault) and state.traits.medium.files

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.scene.use_storage(Mount(world.scene, self.options(action)))
        world.workers.are_machines = True
        return action

    def options(self, action: Action) -> MountOptions:
        return MountOptions(int(action.how))

    def mark(self, state: State, action: Action) -> None:
        effects.mount_nfs(state, self.options(action).version, LONGEST_DELAY)
        effects.confuse_pids(state)

    def needs_in_words(self, hows: Sequence[str]) -> str:
        if len(hows) > 1:
            return "It happens on a default mount of NFS 3 or 4."
        [other] = set(self.hows) - set(hows)
        return f"It happens on a default mount of NFS {hows[0]}. With version {other}, this schedule does not break it."


class Nfs(Hazard):
    name = NFS
    summary = "each worker runs on its own machine, sharing the folder over NFS 3 or 4 with default mount options"
    action_kinds = (MountTheFolder(),)
    drawn = ("how",)
    needs_tracer = needs_files = True
    is_asked_for_by = NFS

    def actions(self, view: View) -> list[Action]:
        return [Action("mount", how=how) for how in MountTheFolder.hows]


class NfsFault(Hazard):
    """A fault that a default mount meets rarely or never, so a claim to survive `nfs` does not cover it."""

    needs_tracer = needs_files = True
    requires = (NFS,)
    is_asked_for_by = NFS


HAZARD = Nfs()
