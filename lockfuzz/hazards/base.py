"""Defines the base classes for a kind of action (`ActionKind`) and for a hazard (`Hazard`).

A hazard can offer actions of its own, such as a crash, or changes to ordinary calls, such as a pause point. It only
says what is possible in a given state. The searches decide what to try.
"""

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
    """Says whose state an action changes, apart from the changes that the step's system calls already show."""

    NOBODY = auto()
    WORKER = auto()
    FILE = auto()
    TIME = auto()  # The action moves the clock that all workers share.
    DISK = auto()  # The action's effect depends on everything that has been written and synced.
    EVERYONE = auto()


@dataclass(frozen=True, slots=True)
class View:
    """Holds the information that a hazard gets when a search asks what the hazard can do next."""

    state: State
    workers: Sequence[str]  # These are the worker names that the search uses, whether or not the workers have started.
    # When a hazard is asked to change a call, this lists that call's system calls, each with its flags.
    points: Sequence[tuple[Point, str]] = ()


class ActionKind:
    """Implements one kind of action, such as an acquire or a crash. It is unrelated to the operations of a race."""

    kind: ClassVar[str]
    hows: ClassVar[tuple[str, ...]] = ("",)  # These are the values that the action's `how` field may have.
    # The reducer changes an action's `how` to this value, unless the finding needs a different one.
    usual_how: ClassVar[str] = ""
    needs_worker: ClassVar[bool] = True  # This is true if the action must name a worker.
    # If any fields of `Action` are named here, the state machine has a separate rule for this kind of action, which
    # takes those fields as its arguments.
    drawn: ClassVar[tuple[str, ...]] = ()
    kills: ClassVar[bool] = False  # This is true if the action kills its worker, or all workers.
    # A setting is an action that sets up the environment, such as mounting NFS. It must be the first action of a
    # schedule, and a search treats the state after it as another starting state.
    is_a_setting: ClassVar[bool] = False
    # This says whose state the action changes. A smaller reach lets a search merge more states.
    reach: ClassVar[Reach] = Reach.EVERYONE

    def applies(self, state: State, action: Action) -> bool:
        """Returns whether the action is possible in this state.

        An action that does not apply is skipped, so any list of actions is a valid schedule.
        """
        return True

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        """Performs the action. Returns it as it was really carried out, or None if there was nothing to do."""
        raise NotImplementedError

    def mark(self, state: State, action: Action) -> None:
        """Records in the oracle's state any effect of the action that the step's replies and deaths do not show."""

    def label(self, action: Action) -> str:
        return self.kind

    def needs_in_words(self, hows: Sequence[str]) -> str:
        """Returns a sentence that says which variants (`hows`) of this setting a finding needs.

        The finding's schedule breaks the lock with each of the given variants, and with no other.
        """
        return ""


class Hazard:
    """Defines one family of faults or conditions, as actions of its own, as changes to ordinary calls, or both."""

    name: ClassVar[str]
    summary: ClassVar[str]  # Users see this clause in `lockfuzz list` and in the legend of the report page.
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ()
    # This maps each field of a call that the hazard changes to the value that the field has without the hazard.
    plain: ClassVar[Change] = {}
    needs_tracer: ClassVar[bool] = False
    # A hazard lingers if it leaves a lasting mark on workers or files, which then cannot be reused for another
    # schedule.
    lingers: ClassVar[bool] = True
    # If this is true, the hazard is tried wherever it fits, whatever `--hazards` says, because the user has asked for
    # it with a separate flag.
    is_always_on: ClassVar[bool] = False
    requires: ClassVar[tuple[str, ...]] = ()  # This hazard can only happen together with the hazards named here.
    # If this names a hazard, the present hazard is off by default. It is tried only when the user names or promises one
    # of the two.
    is_asked_for_by: ClassVar[str] = ""
    # If this names a hazard, the present hazard changes calls only in a schedule that has already used the named one.
    comes_after: ClassVar[str] = ""
    # The state machine's rule for this hazard takes these fields of an action as its arguments.
    drawn: ClassVar[tuple[str, ...]] = ("worker", "file", "how")
    at_points: ClassVar[bool] = False  # This is true if the hazard acts at one particular system call within a call.

    def fits(self, traits: Traits) -> bool:
        """Returns whether the hazard can be applied to a target with these traits."""
        return True

    def matters_but_cannot_be_tried(self, traits: Traits) -> bool:
        """Returns whether the hazard could affect a target in real use, although lockfuzz cannot apply it there.

        This is asked only when `fits` is false. If it is true, the hazard counts as untested instead of as irrelevant.
        """
        return False

    def can_matter(self, traits: Traits) -> bool:
        """Returns whether the hazard could affect the lock, judging by what the lock has been seen to do so far.

        No search spends time on a hazard that cannot matter.
        """
        return True

    def is_promised(self, traits: Traits) -> bool:
        """Returns whether a target with these traits promises to survive the hazard by default."""
        return False

    def equip(self, world: World) -> None:
        """Prepares a new world for a schedule that may use this hazard."""

    def validate(self, action: Action) -> None:
        """Raises UsageError if an action that was read from a file has a wrong value in one of the hazard's fields."""

    def actions(self, view: View) -> list[Action]:
        """Returns the hazard's own actions that could come next."""
        return []

    def changes(self, view: View, call: Action) -> list[Change]:
        """Returns the ways in which the hazard can change this call, each as new values for some of its fields."""
        return []

    def endings(self, state: State) -> list[Action]:
        """Returns the actions that end whatever the hazard has left in force, such as a pause or an outage."""
        return []

    def is_in(self, action: Action) -> bool:
        """Returns whether the action is one of the hazard's own, or a call that the hazard has changed."""
        if any(action.kind == operation.kind for operation in self.action_kinds):
            return True
        return self.changed(action)

    def changed(self, call: Action) -> bool:
        """Returns whether the hazard has changed this call."""
        return any(getattr(call, name) != value for name, value in self.plain.items())

    def undone(self, call: Action) -> Action:
        """Returns the call without the hazard's change."""
        return replace(call, **self.plain) if self.changed(call) else call

    def is_used(self, state: State, event: Event) -> bool:
        """Returns whether the latest step used this hazard. `state` already includes that step.

        An override is not consulted for an uneventful step, which is a single call with no fault and nothing else going
        on.
        """
        return self.is_in(event.action)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Yields variants of the schedule that do not use this hazard, for the reducer to try.

        `used` says for each step whether it used the hazard.
        """
        kinds = [operation.kind for operation in self.action_kinds]
        yield tuple(self.undone(action) for action in schedule if action.kind not in kinds)

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """Yields variants of the schedule in which the hazard's use at `position`, if there is one, is simpler."""
        return iter(())


class InProcessHazard(Hazard):
    """Is the base class of hazards that act inside the worker's process, and so fit only a Python lock."""

    def fits(self, traits: Traits) -> bool:
        return traits.is_in_python

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        if self.plain:
            # Give the calls of the second thread or second lock object to a separate worker.
            spare = spare_worker(schedule)
            yield tuple(replace(self.undone(each), worker=spare) if self.changed(each) else each for each in schedule)


class BirthHazard(Hazard):
    """Is the base class of hazards that change how a worker starts, which they do by changing its first call."""

    def ways(self, traits: Traits) -> list[Change]:
        """Returns the ways in which the hazard can start a worker, each as a change to the worker's first call."""
        raise NotImplementedError

    def changes(self, view: View, call: Action) -> list[Change]:
        state = view.state
        is_first_call = call.kind in ("acquire", state.traits.entry)
        if not is_first_call or call.thread or call.slot or call.worker in state.living:
            return []
        return self.ways(state.traits)


class FaultHazard(Hazard):
    """Is the base class of hazards that inject a fault at one system call within a call."""

    # The hazard injects these errors, which are a subset of those in `world.kernel.faults`.
    errors: ClassVar[frozenset[str]]
    plain: ClassVar[Change] = {"fault": None}
    at_points = True

    def changes(self, view: View, call: Action) -> list[Change]:
        faults = (Fault(at, error) for at, detail in view.points for error in errors_for(at.syscall, detail))
        return [{"fault": fault} for fault in faults if fault.error in self.errors]

    def changed(self, call: Action) -> bool:
        return call.fault is not None and call.fault.error in self.errors

    def is_used(self, state: State, event: Event) -> bool:
        if any(event.action.kind == operation.kind for operation in self.action_kinds):
            return True
        return any(each.injected and self.is_cause_of(each) for each in event.syscalls)

    def is_cause_of(self, injected: Syscall) -> bool:
        """Returns whether the fault that was injected into this system call belongs to this hazard."""
        return injected.fault in self.errors


def spare_worker(schedule: Schedule) -> str:
    """Returns a worker name that the schedule does not use, or the last name if all are taken."""
    taken = {name for action in schedule for name in (action.worker, action.child)}
    return next((name for name in WORKERS if name not in taken), WORKERS[-1])
