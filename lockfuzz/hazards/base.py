"""What the engine asks of a kind of action, and of a hazard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar, Protocol

from lockfuzz.data.history import WORKERS, Action, Change, Event, Point, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle.model import State
from lockfuzz.world.world import World


class Reach(Enum):
    """Whose state an action changes, beyond what the system calls that follow from it show."""

    NOBODY = auto()
    WORKER = auto()
    FILE = auto()
    EVERYONE = auto()


class View(Protocol):
    """What a search knows when it chooses the next action."""

    @property
    def state(self) -> State: ...

    @property
    def workers(self) -> Sequence[str]: ...

    def points(self, call: Action) -> Sequence[tuple[Point, str]]:
        """The system calls that this call is expected to make, each with its flags."""


@dataclass
class PlainView:
    """For a search that knows the points of just the call that it asks about."""

    state: State
    workers: Sequence[str]
    trace: Sequence[tuple[Point, str]] = ()

    def points(self, call: Action) -> Sequence[tuple[Point, str]]:
        return self.trace


class Operation:
    """One kind of action."""

    kind: ClassVar[str]
    hows: ClassVar[tuple[str, ...]] = ("",)
    usual_how: ClassVar[str] = ""  # what a finding shows, unless it needs another
    needs_worker: ClassVar[bool] = True
    kills: ClassVar[bool] = False  # its worker
    reach: ClassVar[Reach] = Reach.EVERYONE  # less lets the exhaustive search merge more states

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
    operations: ClassVar[tuple[Operation, ...]] = ()
    plain: ClassVar[Change] = {}  # the fields of a call without this hazard
    needs_tracer: ClassVar[bool] = False
    adds_a_worker: ClassVar[bool] = False
    drawn: ClassVar[tuple[str, ...]] = ("worker", "file", "how")  # the fields of its actions that its rule takes
    # For one that changes calls:
    weight: ClassVar[int] = 0  # its share of the steered search's returns to a known call
    at_points: ClassVar[bool] = False  # it acts at one system call of the call
    kinds_changed: ClassVar[tuple[str, ...]] = ("acquire", "release", "check", "work")
    changes_caller: ClassVar[Change] = {}  # it changes who calls, so that worker's other calls must change too

    def fits(self, traits: Traits) -> bool:
        return True

    def is_out_of_reach(self, traits: Traits) -> bool:
        """For a lock that it does not fit: whether it could matter all the same."""
        return False

    def is_promised(self, traits: Traits) -> bool:
        """Without anyone's saying so."""
        return False

    def validate(self, action: Action) -> None:
        """Raise UsageError if a field of its own is wrong in an action from a file."""

    def actions(self, view: View) -> list[Action]:
        """The actions of its own that could come next."""
        return []

    def changes(self, view: View, call: Action) -> list[Change]:
        """The ways in which it can change this call."""
        return []

    def endings(self, state: State) -> list[Action]:
        """The actions that end what it has left in force."""
        return []

    def is_in(self, action: Action) -> bool:
        if any(action.kind == operation.kind for operation in self.operations):
            return True
        return any(getattr(action, name) != value for name, value in self.plain.items())

    def is_used(self, state: State, event: Event) -> bool:
        """Whether the step that the model has just taken in used this hazard."""
        return self.is_in(event.action)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Schedules like this one that do without the hazard."""
        kinds = [operation.kind for operation in self.operations]
        yield tuple(replace(action, **self.plain) for action in schedule if action.kind not in kinds)

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """Schedules like this one in which its use at this position, if there is one, is simpler."""
        return iter(())


class InProcessHazard(Hazard):
    """One that only code in the worker's own process can meet."""

    def fits(self, traits: Traits) -> bool:
        return not traits.is_command

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        for name in self.plain:  # another process in the place of the thread or object
            spare = spare_worker(schedule)
            yield tuple(replace(each, worker=spare, **self.plain) if getattr(each, name) else each for each in schedule)


def spare_worker(schedule: Schedule) -> str:
    taken = {name for action in schedule for name in (action.worker, action.child)}
    return next((name for name in WORKERS if name not in taken), WORKERS[-1])
