"""The `fork` hazard: a holder forks, and the child inherits its lock objects and file descriptors."""

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import ActionKind, InProcessHazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World


class ForkChild(ActionKind):
    """Forks a worker. The child becomes a worker like any other, but inheriting a lock does not make it a holder.

    The parent must be idle, except that its second thread may be paused in a release. If the fork has to wait for that
    release, the release is resumed.
    """

    kind = "fork"
    words = "fork {action.child}"
    is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        if not action.child or action.child in state.living:
            return False
        other = state.calls.get((action.worker, 1))
        is_releasing = other and other.kind == "release" and other.paused_at and len(state.calls) == 1
        return bool(is_releasing) or action.worker in state.idle_workers

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.workers.fork(action.worker, action.child)
        return action

    def mark(self, state: State, action: Action) -> None:
        effects.fork(state, action.worker, action.child)

    def told(self, action: Action) -> str:
        return f"forks {action.child}"


class Fork(InProcessHazard):
    name = "fork"
    summary = "a holder forks a child, which then idles, exits, releases the lock or outlives its parent"
    action_kinds = (ForkChild(),)
    drawn = ("worker",)

    def actions(self, view: View) -> list[Action]:
        state = view.state
        child = next((name for name in (*view.workers, "D") if name not in state.living), "")
        return [Action("fork", name, child=child) for name in state.living if child and state.is_holding(name)]


HAZARD = Fork()
