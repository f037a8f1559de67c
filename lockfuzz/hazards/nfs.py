"""The `nfs` hazard: the folder is an NFS mount, and each worker runs on a separate machine.

The model of NFS itself is in `world/storage/nfs`.
"""

from collections.abc import Sequence
from typing import ClassVar

from lockfuzz.data.history import Action
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle.state import State
from lockfuzz.world.storage.nfs.client import LONGEST_DELAY
from lockfuzz.world.storage.nfs.mount import MountOptions
from lockfuzz.world.world import World

NFS = "nfs"


class MountTheFolder(ActionKind):
    """Simulates that the sandbox is an NFS mount. The action's `how` field gives the NFS version.

    A real folder does not turn into a mount while in use, so this must be the first action of a schedule.
    """

    kind = "mount"
    hows: ClassVar[tuple[str, ...]] = ("4", "3")
    usual_how = "4"
    needs_worker = False
    is_a_setting = True

    def applies(self, state: State, action: Action) -> bool:
        return not (state.living or state.dead or state.mount or state.had_a_fault) and state.traits.medium.files

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.mount(self.options(action))
        return action

    def options(self, action: Action) -> MountOptions:
        return MountOptions(int(action.how))

    def mark(self, state: State, action: Action) -> None:
        state.mount, state.seconds_to_be_seen = f"{self.kind} {action.how}", LONGEST_DELAY
        state.had_a_fault = state.pids_mislead = True

    def label(self, action: Action) -> str:
        return f"the folder is on NFS {action.how}"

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
    needs_tracer = True
    is_asked_for_by = NFS

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def actions(self, view: View) -> list[Action]:
        return [Action("mount", how=how) for how in MountTheFolder.hows]


class NfsFault(Hazard):
    """Is the base class of NFS faults that a default mount meets rarely or never.

    A lock that claims to survive the `nfs` hazard is not thereby required to survive these.
    """

    needs_tracer = True
    requires = (NFS,)
    is_asked_for_by = NFS

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files


HAZARD = Nfs()
