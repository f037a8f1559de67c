"""What can be done next in one schedule. The machine's preconditions and draws ask here."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from lockfuzz.data.history import BACKGROUND, RESOURCES, WORKERS, Action, Change, Event, Fault, Point
from lockfuzz.data.table import point_text
from lockfuzz.data.target import Traits
from lockfuzz.hazards import CALL_CHANGERS, HAZARDS, OPERATIONS
from lockfuzz.hazards.base import PlainView
from lockfuzz.hazards.calls import next_calls
from lockfuzz.hazards.pause import resumes
from lockfuzz.oracle.model import State
from lockfuzz.strategies.probes import insist, wait_for

_FEWEST_WORKERS = 3  # most races need three, and each costs a fork
_MOST_EXITS = 2  # in a schedule. Each costs as much as thirty calls

# For each hazard that changes calls, and each way in words: the kind of call, and the change.
Changes = Mapping[str, Mapping[str, tuple[str, Change]]]


class Driver(Protocol):
    """One schedule under way, in this process or in a supervisor."""

    @property
    def state(self) -> State: ...

    def step(self, action: Action) -> Event | None: ...


class Moves:
    def __init__(self, driver: Driver, hazards: frozenset[str], changes: Changes, files: Mapping[str, bool]) -> None:
        """`files` are those that the lock is known to have, each with whether it ever opens or changes it."""
        self.driver = driver
        self.state = driver.state
        self.hazards = hazards
        self.changes = changes
        self.workers = WORKERS[: max(_FEWEST_WORKERS, self.state.traits.capacity + 1)]
        self._unused = {name for name in files if not files[name]} if any(files.values()) else set()
        self.values_seen: dict[tuple[str, str], dict[object, None]] = {
            (hazard, "file"): {name: None for name in files if name not in self._unused} for hazard in hazards
        }
        self._offers: dict[str, list[Action]] = {}

    def offered(self, name: str) -> list[Action]:
        """The actions that could come next, for a hazard or for a rule that is always on."""
        if not self._offers:
            self._offer_calls()
        if name not in self._offers:
            # Before the first call there is nothing to harm. So an example in which Hypothesis has switched
            # the calls off ends at once.
            is_on = name in self.hazards and (self.state.living or self.state.dead)
            actions = HAZARDS[name].actions(PlainView(self.state, self.workers)) if is_on else []
            self._offers[name] = self._applicable(each for each in actions if self._matters(each.file))
        return self._offers[name]

    def make(self, name: str, **fields: object) -> None:
        """Each field is drawn by itself, so that it shrinks by itself. Together they may mean no action."""
        for action in self.offered(name):
            if all(getattr(action, field) in (value, "") for field, value in fields.items()):
                self.take(action)
                return

    def can_change(self, hazard: str, how: str) -> bool:
        return bool(self.offered(self.changes[hazard][how][0]))

    def make_changed(self, hazard: str, worker: str, how: str) -> None:
        kind, change = self.changes[hazard][how]
        if call := next((each for each in self.offered(kind) if each.worker == worker), None):
            self.take(replace(call, **change))

    def take(self, action: Action) -> None:
        """A refusal with nobody to lose to is followed up, since one alone proves nothing."""
        state = self.state
        self._offers = {}
        if self.driver.step(action) and action.kind == "acquire" and not state.has_won:
            insist(state, self.driver.step, action)

    def _offer_calls(self) -> None:
        state = self.state
        names = list(dict.fromkeys((*self.workers, *state.living)))
        actions = [call for name in names for call in next_calls(state, name, RESOURCES[0])]
        if state.traits.has_second_resource and state.holds and not state.holds_on(RESOURCES[1]):
            actions += [Action("acquire", name, RESOURCES[1]) for name in self.workers if not state.is_at_stake(name)]
        actions += [*resumes(state), *(wait_for(call.action) for call in state.calls.values())]
        for name in sorted(self.hazards) if state.traits.has_background else ():
            offered = HAZARDS[name].actions(PlainView(state, self.workers))
            actions += [each for each in offered if each.thread == BACKGROUND]
        if len(state.dead) < _MOST_EXITS:
            actions += [Action("exit", name) for name in state.living]
        by_rule: dict[str, list[Action]] = {}
        for action in self._applicable(actions):
            by_rule.setdefault(_rule_of(action), []).append(action)
        self._offers |= by_rule

    def _matters(self, file: str) -> bool:
        """Blind draws would mostly hit the second resource's files, or one that the lock never uses."""
        return file not in self._unused and RESOURCES[1].partition(".")[0] not in file

    def _applicable(self, actions: Iterable[Action]) -> list[Action]:
        return [each for each in dict.fromkeys(actions) if OPERATIONS[each.kind].applies(self.state, each)]


def _rule_of(action: Action) -> str:
    if action.kind == "acquire" and action.shared:
        return "acquire-shared"
    return "acquire-other" if action.kind == "acquire" and action.resource != RESOURCES[0] else action.kind


def changes_for(traits: Traits, hazards: frozenset[str], points: Mapping[str, Iterable[tuple[Point, str]]]) -> Changes:
    """`points` are each kind of call's system calls. They are fixed, so that a choice means the same in every run."""
    found: dict[str, dict[str, tuple[str, Change]]] = {}
    for hazard in (each for each in CALL_CHANGERS if each.name in hazards):
        for kind, trace in points.items():
            call = "work" if traits.locks_for_itself else kind
            for change in hazard.changes(PlainView(State(traits), WORKERS, tuple(trace)), Action(kind, WORKERS[0])):
                words = _in_words(next(iter(change.values())))
                found.setdefault(hazard.name, {})[f"{call}: {words}"] = kind, change
    return found


def _in_words(value: object) -> str:
    if isinstance(value, Fault):
        return f"{value.error} at {point_text(value.at)}"
    if isinstance(value, Point):
        return f"before {point_text(value)}"
    return "with the other lock" if value is True else str(value)
