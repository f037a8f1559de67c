"""The `crash` hazard: a worker is killed by a signal, or exits without releasing the lock."""

from collections.abc import Iterator, Sequence

from lockfuzz.data.history import Action, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World


class Die(ActionKind):
    kind = "crash"
    hows = ("SIGKILL", "SIGTERM", "exit")
    usual_how = "SIGKILL"

    def applies(self, state: State, action: Action) -> bool:
        if action.how == "exit":
            can_exit = not state.is_calling(action.worker) and not state.traits.is_command
            return can_exit and state.is_holding(action.worker)
        return action.worker in state.living

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.workers.end(action.worker, action.how, whole_family=state.traits.is_command)
        return action

    def mark(self, state: State, action: Action) -> None:
        effects.excuse_calls(state, action.worker)  # A signal handler may raise an exception in the worker's calls.

    def label(self, action: Action) -> str:
        return "exit without releasing" if action.how == "exit" else action.how


class Crash(Hazard):
    name = "crash"
    summary = "a worker exits without releasing, or is killed by SIGKILL or SIGTERM, even during a paused call"
    action_kinds = (Die(),)
    drawn = ("worker", "how")

    def is_promised(self, traits: Traits) -> bool:
        return True

    def actions(self, view: View) -> list[Action]:
        state = view.state
        if not (active := state.active_workers):
            return []
        every_way = [Action("crash", name, how=how) for name in active for how in Die.hows]
        # The death of a worker that neither holds nor calls can matter only if a signal handler runs.
        bystanders = [Action("crash", name, how="SIGTERM") for name in state.living if name not in active]
        return every_way + bystanders

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        yield tuple(step for action in schedule for step in _as_a_clean_exit(action))


def _as_a_clean_exit(action: Action) -> Schedule:
    return (Action("release", action.worker), Action("exit", action.worker)) if action.kind == "crash" else (action,)


HAZARD = Crash()
