"""The `nfs-partition` hazard: a machine cannot reach its NFS 4 server for longer than the server's lease.

The server may then give that machine's kernel locks to a rival.
"""

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import ActionKind, View
from lockfuzz.hazards.nfs import NfsFault
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.storage.nfs.mount import Mount
from lockfuzz.world.world import World

_SECONDS = 100  # Longer than the 90 s lease of a Linux server.


class Partition(ActionKind):
    """The machine reconnects when it next makes a call. It keeps any lock that no rival has asked for by then."""

    kind = "partition"
    words = f"its machine is cut off for {_SECONDS} s"

    def applies(self, state: State, action: Action) -> bool:
        return state.conditions.nfs_version == 4 and action.worker in state.living

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        storage, worker = world.scene.storage, world.workers.living[action.worker]
        if not (isinstance(storage, Mount) and storage.cut_off(worker)):
            return None  # The worker holds no lock on the server.
        worker.is_frozen = True
        world.pass_time(_SECONDS)
        worker.is_frozen = False
        return action

    def mark(self, state: State, action: Action) -> None:
        effects.excuse_worker(state, action.worker)
        effects.freeze(state, action.worker, _SECONDS)


class Partitioned(NfsFault):
    name = "nfs-partition"
    summary = "a machine is cut off from its NFS server for long enough to lose its kernel locks without being told"
    action_kinds = (Partition(),)
    drawn = ("worker",)

    def actions(self, view: View) -> list[Action]:
        return [Action(Partition.kind, name) for name in view.state.active_workers]


HAZARD = Partitioned()
