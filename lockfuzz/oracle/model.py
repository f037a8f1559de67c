"""What tells the two kinds of target apart: a lock, and a race of operations.

Searching, hazards and shrinking are the same for both. Where the two differ, they ask the target's `Model`. That a
race's results match those of some serial order is not among its checks, because that takes real processes.
`trial.serial` sees to it after a schedule has ended.
"""

from collections.abc import Hashable
from typing import ClassVar

from lockfuzz.data.history import Action, Event
from lockfuzz.data.target import Race, Traits
from lockfuzz.oracle.invariants import INVARIANTS, operations
from lockfuzz.oracle.invariants.base import Check
from lockfuzz.oracle.journal import Journal
from lockfuzz.oracle.state import State


class Model:
    """The model of a lock. That of a race overrides it."""

    noun: ClassVar[str] = "lock"
    # If true, a worker's process makes one call and ends. So bounds count workers, and a letter names a call.
    is_one_call_each: ClassVar[bool] = False
    tells_names: ClassVar[bool] = False  # If true, each worker is told its letter, so no two are alike.
    # If true, a schedule's verdict comes from a real run of its ending, which also retries whatever was refused.
    is_judged_at_the_end: ClassVar[bool] = False

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self.race = traits.race or Race()
        self.operations = traits.operations if traits.race else ()  # The names that the user has given.

    def new_state(self) -> State:
        return State(self._traits, Journal(self.race.fates))

    def new_checks(self) -> list[tuple[str, Check]]:
        """Returns the checks for one schedule, each with the name of its invariant."""
        return [(name, each.new_check()) for name, each in INVARIANTS.items() if each.new_check]

    def entries(self, worker: str, resource: str) -> list[Action]:
        """Returns the calls that an idle worker can start with. A search treats each of them as an acquire."""
        ways = (False, True) if self._traits.has_shared else (False,)
        return [Action("acquire", worker, resource, shared=shared) for shared in ways]

    def may_need_time(self, state: State) -> bool:
        """Returns whether a contender must let any lease run out, before a refusal can count against the target."""
        return state.past.had_a_fault_or_pause

    def keep_the_journal(self, state: State, event: Event) -> None:
        """Notes what a verdict at the end needs of a real step. `state` already includes that step."""

    def gist_of(self, event: Event) -> tuple[Hashable, ...]:
        """Returns what a verdict at the end depends on, of a step in memory."""
        return ()

    def has_results_to_come(self, state: State) -> bool:
        """Returns whether a schedule that stopped here would lack results that its verdict needs."""
        return False


class _RaceModel(Model):
    noun = "race"
    is_one_call_each = tells_names = is_judged_at_the_end = True

    def new_checks(self) -> list[tuple[str, Check]]:
        return operations.new_checks()

    def entries(self, worker: str, resource: str) -> list[Action]:
        return [Action("acquire", worker, resource, operation=number) for number in range(len(self.operations))]

    def may_need_time(self, state: State) -> bool:
        return True

    def keep_the_journal(self, state: State, event: Event) -> None:
        state.journal.add(event, {call.action.worker for call, _ in state.step.ended if call.excused})

    def gist_of(self, event: Event) -> tuple[Hashable, ...]:
        begun = () if event.action.kind in ("resume", "wait") else (event.action,)
        ends = (each for each in event.replies if each.status != "paused")
        return *begun, *((each.worker, each.status, each.result, each.faulted) for each in ends), *event.deaths

    def has_results_to_come(self, state: State) -> bool:
        return bool(state.journal.owed) or any(not call.paused_at for call in state.calls.values())


def model_of(traits: Traits) -> Model:
    return _RaceModel(traits) if traits.race else Model(traits)
