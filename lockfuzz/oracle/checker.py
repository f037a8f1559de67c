"""Reads a history step by step, and says what it breaks and which hazards that took. No process is involved."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from lockfuzz.data.history import Action, Event, History, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle.invariants import INVARIANTS, reported_as
from lockfuzz.oracle.model import State


class Semantics(Protocol):
    """What actions mean beyond their replies and deaths. The hazards know, and the oracle knows no hazard."""

    def mark(self, state: State, action: Action) -> None: ...

    def used_in(self, state: State, event: Event) -> frozenset[str]:
        """The hazards of the step that the model has just taken in."""


@dataclass(frozen=True, slots=True)
class Case:
    """A history whose last step breaks an invariant."""

    code: str
    message: str
    history: History
    uses: tuple[frozenset[str], ...]  # each step's hazards
    hazards: frozenset[str]
    rests_on: str = ""  # a blind spot that may be all there is to it
    past: Schedule = ()  # what the same workers did before this history

    @property
    def schedule(self) -> Schedule:
        return tuple(event.action for event in self.history)

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        return reported_as(self.code, self.hazards), self.hazards


class Checker:
    past: Schedule = ()

    def __init__(self, traits: Traits, semantics: Semantics) -> None:
        self.semantics = semantics
        self.state = State(traits)
        self.history: list[Event] = []
        self.uses: list[frozenset[str]] = []
        self.hazards: frozenset[str] = frozenset()
        self.cases: list[Case] = []
        self._checks = [(name, each.new_check()) for name, each in INVARIANTS.items() if each.new_check]

    def add(self, event: Event, complete: Callable[[Event], Event] | None = None) -> Event:
        """`complete` adds what costs time to see. It is called once the model can tell whether that is needed."""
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
                case = Case(code, message, tuple(self.history), tuple(self.uses), self.hazards, past=self.past)
                self.cases.append(case)
        return event

    def first_case(self, codes: Container[str]) -> Case | None:
        return next((case for case in self.cases if case.code in codes), None)
