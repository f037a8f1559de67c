"""Reads a history step by step, and says what it breaks and which hazards that took. No process is involved."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from lockfuzz.data.history import Action, Event, History, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import State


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
    operations: tuple[str, ...] = ()  # A race has their names here.
    comparison: tuple[str, ...] = ()  # These lines say what each serial order gives instead.
    setting: str = ""  # If its first action is a setting, this says which of the ways to make it the break needs.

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
        self._checks = model_of(traits).new_checks()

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
                self.cases.append(self.case_of(code, message))
        return event

    def case_of(self, code: str, message: str) -> Case:
        """The history so far, as a break of this invariant."""
        names = self.state.traits.operations if self.state.traits.is_race else ()
        return Case(code, message, tuple(self.history), tuple(self.uses), self.hazards, "", self.past, names)

    def first_case(self, codes: Container[str]) -> Case | None:
        return next((case for case in self.cases if case.code in codes), None)
