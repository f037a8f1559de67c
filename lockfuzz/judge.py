"""Reads a history step by step, and says what it breaks and which hazards that took. No process is involved."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from . import invariants
from .hazards import HAZARDS, MOVES, Hazard
from .history import Action, Event, History, KernelLock, Schedule
from .model import State
from .target import Traits

# Most hazards show in the action alone, and actions repeat, so that answer is kept.
_BY_OUTCOME = [hazard for hazard in HAZARDS.values() if type(hazard).is_used is not Hazard.is_used]


@lru_cache(maxsize=4096)
def _hazards_in(action: Action) -> frozenset[str]:
    return frozenset(name for name, hazard in HAZARDS.items() if hazard not in _BY_OUTCOME and hazard.is_in(action))


@dataclass(frozen=True, slots=True)
class Case:
    """A history whose last step breaks an invariant."""

    code: str
    message: str
    history: History
    uses: tuple[frozenset[str], ...]  # each step's hazards
    hazards: frozenset[str]

    @property
    def schedule(self) -> Schedule:
        return tuple(event.action for event in self.history)

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        return invariants.reported_as(self.code, self.hazards), self.hazards


class Judge:
    def __init__(self, traits: Traits) -> None:
        self.state = State(traits)
        self.history: list[Event] = []
        self.uses: list[frozenset[str]] = []
        self.hazards: frozenset[str] = frozenset()
        self.cases: list[Case] = []
        self._checks = (
            invariants.one_holder,
            invariants.clean_calls,
            invariants.names_holder,
            invariants.knows_loss,
            invariants.Progress(),
            invariants.Growth(),
        )

    def add(self, event: Event, kernel_locks: Callable[[], tuple[KernelLock, ...]] | None = None) -> Event:
        """The kernel's locks cost time to read, so they are asked for only where holders overlap."""
        state, action = self.state, event.action
        state.begin(action)
        MOVES[action.kind].mark(state, action)
        state.finish(event)
        if kernel_locks and any(state.overlap(hold.by.resource) for hold in state.entered):
            event = replace(event, locks=kernel_locks())
        used = _hazards_in(action) | {hazard.name for hazard in _BY_OUTCOME if hazard.is_used(state, event)}
        self.history.append(event)
        self.uses.append(used)
        self.hazards |= used
        for check in self._checks:
            for broken in check(state, event):
                self.cases.append(
                    Case(broken.code, broken.message, tuple(self.history), tuple(self.uses), self.hazards)
                )
        return event
