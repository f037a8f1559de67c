"""A holder forks."""

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import InProcessHazard, Operation, Reach, View
from lockfuzz.oracle.state import Life, State
from lockfuzz.world.world import World


class ForkChild(Operation):
    """The child is a worker like any other. What it inherits does not make it a holder.

    The parent's other thread may be paused in a release. If the fork waits for that, the release goes on.
    """

    kind = "fork"
    reach = Reach.WORKER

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
        held = [hold for hold in state.holds if hold.by.worker == action.worker and not hold.by.thread]
        state.living[action.child] = Life(
            state.living[action.worker].moved, may_raise=True, is_child=True, inherited=held
        )
        state.had_a_fault = True

    def label(self, action: Action) -> str:
        return f"fork {action.child}"


class Fork(InProcessHazard):
    name = "fork"
    summary = "a holder forks; the child idles, exits, releases or outlives it"
    operations = (ForkChild(),)
    drawn = ("worker",)

    def actions(self, view: View) -> list[Action]:
        state = view.state
        child = next((name for name in (*view.workers, "D") if name not in state.living), "")
        return [Action("fork", name, child=child) for name in state.living if child and state.is_holding(name)]


HAZARD = Fork()
