"""What the engine asks of a kind of action, and of a hazard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar

from lockfuzz.data.history import WORKERS, Action, Change, Event, Fault, Point, Schedule, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import State
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.world import World


class Reach(Enum):
    """Whose state an action changes, beyond what the system calls that follow from it show."""

    NOBODY = auto()
    WORKER = auto()
    FILE = auto()
    TIME = auto()  # The action moves the clock that all workers share.
    DISK = auto()  # What the action does depends on all that has been written and synced.
    EVERYONE = auto()


@dataclass(frozen=True, slots=True)
class View:
    """What a hazard is shown when it is asked what it can do next."""

    state: State
    workers: Sequence[str]  # The names that are in use, whether or not those workers have started.
    points: Sequence[tuple[Point, str]] = ()  # The system calls of the call that it is asked to change, with flags.


class Operation:
    """One kind of action."""

    kind: ClassVar[str]
    hows: ClassVar[tuple[str, ...]] = ("",)
    usual_how: ClassVar[str] = ""  # what a finding shows, unless it needs another
    needs_worker: ClassVar[bool] = True
    drawn: ClassVar[tuple[str, ...]] = ()  # If it has any, it has a rule of its own, which takes these fields.
    kills: ClassVar[bool] = False  # its worker
    is_a_setting: ClassVar[bool] = False  # It comes first, and a search goes on from it as from the start.
    reach: ClassVar[Reach] = Reach.EVERYONE  # A smaller reach lets a search merge more states.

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

    def needs_in_words(self, hows: Sequence[str]) -> str:
        """For a setting: say that a schedule breaks the lock with these of its `hows`, and with no other."""
        return ""


class Hazard:
    """A named family of actions, or of changes to calls."""

    name: ClassVar[str]
    summary: ClassVar[str]
    operations: ClassVar[tuple[Operation, ...]] = ()
    plain: ClassVar[Change] = {}  # the fields of a call without this hazard
    needs_tracer: ClassVar[bool] = False
    lingers: ClassVar[bool] = True  # it marks workers or files, which are then not used for another schedule
    is_always_on: ClassVar[bool] = False  # where it fits, since a flag of its own has asked for it
    goes_with: ClassVar[tuple[str, ...]] = ()  # the hazards that it cannot happen without
    is_asked_for_by: ClassVar[str] = ""  # If it has this, it is tried only when it or that hazard is named or promised.
    comes_after: ClassVar[str] = ""  # It changes a call only in a schedule that has used this hazard.
    drawn: ClassVar[tuple[str, ...]] = ("worker", "file", "how")  # the fields of its actions that its rule takes
    at_points: ClassVar[bool] = False  # it changes a call at one of its system calls

    def fits(self, traits: Traits) -> bool:
        return True

    def is_out_of_reach(self, traits: Traits) -> bool:
        """For a lock that it does not fit: whether it could matter all the same."""
        return False

    def can_matter(self, traits: Traits) -> bool:
        """By what the lock has been seen to do so far. If not, no search spends time on it."""
        return True

    def is_promised(self, traits: Traits) -> bool:
        """Without anyone's saying so."""
        return False

    def equip(self, world: World) -> None:
        """Get a new world ready for a schedule that may use this hazard."""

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
        return self.changed(action)

    def changed(self, call: Action) -> bool:
        """Whether this call has a change of its own."""
        return any(getattr(call, name) != value for name, value in self.plain.items())

    def undone(self, call: Action) -> Action:
        return replace(call, **self.plain) if self.changed(call) else call

    def is_used(self, state: State, event: Event) -> bool:
        """Whether the step that the model has just taken in used this hazard. It is not asked of a plain whole call."""
        return self.is_in(event.action)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Schedules like this one that do without the hazard."""
        kinds = [operation.kind for operation in self.operations]
        yield tuple(self.undone(action) for action in schedule if action.kind not in kinds)

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """Schedules like this one in which its use at this position, if there is one, is simpler."""
        return iter(())


class InProcessHazard(Hazard):
    """One that only code in the worker's own process can meet."""

    def fits(self, traits: Traits) -> bool:
        return traits.is_in_python

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        if self.plain:  # another process in the place of the thread or object
            spare = spare_worker(schedule)
            yield tuple(replace(self.undone(each), worker=spare) if self.changed(each) else each for each in schedule)


class BirthHazard(Hazard):
    """One that changes how a worker is started, and so the first call of that worker."""

    def ways(self, traits: Traits) -> list[Change]:
        raise NotImplementedError

    def changes(self, view: View, call: Action) -> list[Change]:
        state = view.state
        is_first_call = call.kind in ("acquire", state.traits.entry)
        if not is_first_call or call.thread or call.slot or call.worker in state.living:
            return []
        return self.ways(state.traits)


class FaultHazard(Hazard):
    """One that makes a system call of a call go wrong."""

    errors: ClassVar[frozenset[str]]  # its own, of those in `world.kernel.faults`
    plain: ClassVar[Change] = {"fault": None}
    at_points = True

    def changes(self, view: View, call: Action) -> list[Change]:
        faults = (Fault(at, error) for at, detail in view.points for error in errors_for(at.syscall, detail))
        return [{"fault": fault} for fault in faults if fault.error in self.errors]

    def changed(self, call: Action) -> bool:
        return call.fault is not None and call.fault.error in self.errors

    def is_used(self, state: State, event: Event) -> bool:
        if any(event.action.kind == operation.kind for operation in self.operations):
            return True
        return any(each.injected and self.is_behind(each) for each in event.syscalls)

    def is_behind(self, injected: Syscall) -> bool:
        return injected.fault in self.errors


def spare_worker(schedule: Schedule) -> str:
    taken = {name for action in schedule for name in (action.worker, action.child)}
    return next((name for name in WORKERS if name not in taken), WORKERS[-1])
