"""Reads a running or stored history step by step, and records each broken invariant with the hazards used so far."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from lockfuzz.data.history import RESOURCES, Action, Event, History, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle import transitions
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import State


class Semantics(Protocol):
    """What actions mean, beyond their replies and deaths. With it, the oracle need not know any particular hazard."""

    def mark(self, state: State, action: Action) -> None: ...

    def used_in(self, state: State, event: Event) -> frozenset[str]:
        """Returns the names of the hazards that the latest step used. `state` already includes that step."""


@dataclass(frozen=True, slots=True)
class Case:
    """A history whose last step breaks an invariant."""

    code: str  # The name of the invariant.
    message: str
    history: History
    uses: tuple[frozenset[str], ...]  # The hazards of each step.
    hazards: frozenset[str]
    leak: str = ""  # What piles up, if anything does.
    operations: tuple[str, ...] = ()
    blind_spot: str = ""  # Something beyond lockfuzz's control, such as a mapped file, which may be the only cause.
    comparison: tuple[str, ...] = ()  # What a race's operations would have given in each serial order.
    blamed: tuple[str, int] = ("", 0)  # The worker whose result the message names, and the step that gave it.
    setting: str = ""  # A sentence on which variants of the first action, such as NFS 3 or 4, the violation needs.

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
    def __init__(self, traits: Traits, semantics: Semantics) -> None:
        self.semantics = semantics
        self.model = model_of(traits)
        self.state = self.model.new_state()
        self.history: list[Event] = []
        self.uses: list[frozenset[str]] = []
        self.hazards: frozenset[str] = frozenset()
        self.cases: list[Case] = []
        self._checks = self.model.new_checks()

    def add(self, event: Event, complete: Callable[[Event], Event] | None = None) -> Event:
        """`complete` adds slow details, such as kernel locks. It sees the new state, to tell if they are needed."""
        state, action = self.state, event.action
        transitions.begin(state, action)
        self.semantics.mark(state, action)
        transitions.finish(state, event)
        self.model.keep_the_journal(state, event)
        if complete:
            event = complete(event)
        used = self.semantics.used_in(state, event)
        self.history.append(event)
        self.uses.append(used)
        self.hazards |= used
        for code, check in self._checks:
            for found in check(state, event):
                message, leak = (found, "") if isinstance(found, str) else found
                self.cases.append(self.case_of(code, message, leak))
        return event

    def case_of(self, code: str, message: str, leak: str = "") -> Case:
        # If the lock never sees the resource's name, that name would mean nothing to a user.
        if not self.state.traits.takes_path:
            message = message.replace(RESOURCES[0], self._name_of_the_lock())
        return Case(code, message, tuple(self.history), tuple(self.uses), self.hazards, leak, self.model.operations)

    def _name_of_the_lock(self) -> str:
        """Returns the key, row or advisory lock that the workers' requests name, if they name only one."""
        subjects = {each.subject for event in self.history for each in event.syscalls if each.subject}
        return subjects.pop() if len(subjects) == 1 else "the lock"

    def first_case(self, codes: Container[str]) -> Case | None:
        return next((case for case in self.cases if case.code in codes), None)
