"""A machine cannot reach its NFS 4 server for longer than its lease, so the server may give its locks to a rival."""

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import Operation, View
from lockfuzz.hazards.nfs import NfsFault
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

_SECONDS = 100  # A Linux server's lease lasts 90.


class Partition(Operation):
    """The machine is back when it next makes a call. A lock that nobody has asked for by then is still its own."""

    kind = "partition"

    def applies(self, state: State, action: Action) -> bool:
        return state.mount == "mount 4" and action.worker in state.living

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        return action if world.cut_off(action.worker, _SECONDS) else None

    def mark(self, state: State, action: Action) -> None:
        state.excuse_worker(action.worker)
        for hold in state.holds:
            if hold.by.worker == action.worker:
                hold.held_up_until = state.time + _SECONDS

    def label(self, action: Action) -> str:
        return f"its machine is cut off for {_SECONDS} s"


class Partitioned(NfsFault):
    name = "nfs-partition"
    summary = "with nfs: a machine is cut off for longer than its lease, and loses its kernel locks unawares"
    operations = (Partition(),)
    drawn = ("worker",)

    def actions(self, view: View) -> list[Action]:
        return [Action(Partition.kind, name) for name in view.state.living if view.state.holds_or_calls(name)]


HAZARD = Partitioned()
