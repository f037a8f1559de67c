"""Reads a history step by step, and records each broken invariant together with the hazards used up to that step.

No process is involved, so a stored history can be checked in the same way as a running schedule.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from lockfuzz.data.history import RESOURCES, Action, Event, History, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import State


class Semantics(Protocol):
    """Tells the oracle what actions mean, beyond the replies and deaths that they cause.

    The hazards package implements this protocol, so that the oracle need not know any particular hazard.
    """

    def mark(self, state: State, action: Action) -> None: ...

    def used_in(self, state: State, event: Event) -> frozenset[str]:
        """Returns the names of the hazards that the latest step used. `state` already includes that step."""


@dataclass(frozen=True, slots=True)
class Case:
    """Records one violation: a history whose last step breaks an invariant. It may later be shrunk into a finding."""

    code: str  # This is the name of the broken invariant.
    message: str
    history: History
    uses: tuple[frozenset[str], ...]  # For each step of the history, this has the hazards that the step used.
    hazards: frozenset[str]
    # If this names something that lockfuzz cannot control, such as a memory-mapped file, the violation may be due to
    # that alone.
    blind_spot: str = ""
    operations: tuple[str, ...] = ()  # For `lockfuzz race`, these are the names of the operations.
    # For `lockfuzz race`, these lines say what the operations would have given in each one-at-a-time order.
    comparison: tuple[str, ...] = ()
    blamed: tuple[str, int] = ("", 0)  # The worker whose result the message names, and the step that gave it.
    # If the first action sets up the environment, as an NFS mount does, this sentence says which variants of it (such
    # as NFS 3 or 4) the violation needs.
    setting: str = ""

    @property
    def schedule(self) -> Schedule:
        return tuple(event.action for event in self.history)

    @property
    def pauses(self) -> int:
        return sum(bool(event.action.pause) for event in self.history)

    @property
    def results(self) -> tuple[str, ...]:
        """For a race, what its operations and `observe` gave, whoever ran them."""
        return tuple(sorted(result for event in self.history for _, result in event._results))

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        return reported_as(self.code, self.hazards), self.hazards


class Checker:
    """Builds up the history of one schedule, and checks every invariant after each step."""

    def __init__(self, traits: Traits, semantics: Semantics) -> None:
        self.semantics = semantics
        self.state = State(traits)
        self.history: list[Event] = []
        self.uses: list[frozenset[str]] = []
        self.hazards: frozenset[str] = frozenset()
        self.cases: list[Case] = []
        self._checks = model_of(traits).new_checks()

    def add(self, event: Event, complete: Callable[[Event], Event] | None = None) -> Event:
        """Adds one step to the history, checks the invariants, and returns the event as it was stored.

        `complete` adds details that are slow to collect, such as kernel locks. It is called after the state has been
        updated, so that it can tell whether those details are needed.
        """
        state, action = self.state, event.action
        state.begin(action)
        self.semantics.mark(state, action)
        state.finish(event)
        if complete:
            event = complete(event)
        used = self.semantics.used_in(state, event)
        self.history.append(event)
        self.uses.append(used)
        self.hazards |= used
        for code, check in self._checks:
            for message in check(state, event):
                self.cases.append(self.case_of(code, message))
        return event

    def case_of(self, code: str, message: str) -> Case:
        """Returns a record of the history so far as a violation of the invariant named `code`."""
        traits = self.state.traits
        names = traits.operations if traits.is_race else ()
        if not traits.takes_path:  # The lock never sees the resource's name, so that name would mean nothing to a user.
            message = message.replace(RESOURCES[0], self._name_of_the_lock())
        return Case(code, message, tuple(self.history), tuple(self.uses), self.hazards, "", names)

    def _name_of_the_lock(self) -> str:
        """Returns the key, row or advisory lock that the workers' requests name, if they name only one."""
        subjects = {each.subject for event in self.history for each in event.syscalls if each.subject}
        return subjects.pop() if len(subjects) == 1 else "the lock"

    def first_case(self, codes: Container[str]) -> Case | None:
        return next((case for case in self.cases if case.code in codes), None)
