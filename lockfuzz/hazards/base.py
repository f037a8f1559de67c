"""What the engine asks of a kind of action, and of a hazard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from ..history import WORKERS, Action, Event, Point, Schedule
from ..model import State
from ..target import Traits
from ..world.world import World

Change = dict[str, Any]  # fields of an action


class View(Protocol):
    """What a search knows when it chooses the next action."""

    @property
    def state(self) -> State: ...

    @property
    def workers(self) -> Sequence[str]: ...

    def points(self, call: Action) -> Sequence[tuple[Point, str]]:
        """The system calls that this call is expected to make, each with its flags."""


class Move:
    """One kind of action."""

    kind: ClassVar[str]
    hows: ClassVar[tuple[str, ...]] = ("",)

    def applies(self, state: State, action: Action) -> bool:
        """An action that does not apply is skipped, so any list of actions is a schedule."""
        return True

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        """Return the action as it was carried out, or None if there was nothing to do."""
        raise NotImplementedError

    def mark(self, state: State, action: Action) -> None:
        """Tell the model what the action means beyond its replies and deaths."""

    def label(self, action: Action) -> str:
        return self.kind


class Hazard:
    """A named family of actions, or of changes to calls."""

    name: ClassVar[str]
    summary: ClassVar[str]
    moves: ClassVar[tuple[Move, ...]] = ()
    plain: ClassVar[Change] = {}  # the fields of a call without this hazard
    needs_tracer: ClassVar[bool] = False

    def fits(self, traits: Traits) -> bool:
        return True

    def actions(self, view: View) -> list[Action]:
        """The actions of its own that could come next."""
        return []

    def changes(self, view: View, call: Action) -> list[Change]:
        """The ways in which it can change this call."""
        return []

    def is_in(self, action: Action) -> bool:
        for move in self.moves:
            if action.kind == move.kind:
                return True
        return any(getattr(action, name) != value for name, value in self.plain.items())

    def is_used(self, state: State, event: Event) -> bool:
        """Whether the step that the model has just taken in used this hazard."""
        return self.is_in(event.action)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Schedules like this one that do without the hazard."""
        kinds = [move.kind for move in self.moves]
        yield tuple(replace(action, **self.plain) for action in schedule if action.kind not in kinds)


def spare_worker(schedule: Schedule) -> str:
    taken = {name for action in schedule for name in (action.worker, action.child)}
    return next((name for name in WORKERS if name not in taken), WORKERS[-1])


def idle_workers(state: State) -> list[str]:
    return [name for name in state.living if not state.is_calling(name)]
