"""Defines the base classes for a kind of action (`ActionKind`) and for a hazard (`Hazard`).

A hazard can offer actions of its own, such as a crash, or changes to ordinary calls, such as a pause point. It only
says what is possible in a given state. The searches decide what to try.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import Action, Change, Event, Fault, Point, Schedule, Syscall, unused_name
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import State
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.world import World


@dataclass(frozen=True, slots=True)
class View:
    """What a hazard is told when a search asks what it can do next."""

    state: State
    workers: Sequence[str]  # The names that the search uses, whether or not those workers have started.
    points: Sequence[tuple[Point, Request]] = ()  # The system calls of the call that the hazard is asked to alter.


class ActionKind:
    """One kind of action that a schedule can contain, such as an acquire or a crash."""

    kind: ClassVar[str]
    words: ClassVar[str] = "{action.kind}"  # The format of its label in a timeline.
    hows: ClassVar[tuple[str, ...]] = ("",)  # Its variants, such as "SIGKILL" for a crash. `Action.how` names one.
    usual_how: ClassVar[str] = ""  # Shrinking changes `Action.how` to this, unless the finding needs another.
    needs_worker: ClassVar[bool] = True
    is_a_fault: ClassVar[bool] = False  # If true, the invariants know from then on that the schedule has had a fault.
    is_a_setting: ClassVar[bool] = False  # It sets up the environment, as mounting NFS does, and so must come first.
    # If fields of `Action` are named here, it gets its own rule in the state machine, with those as the arguments.
    drawn: ClassVar[tuple[str, ...]] = ()

    def applies(self, state: State, action: Action) -> bool:
        """An action that does not apply is skipped, so any list of actions is a valid schedule."""
        return True

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        """Performs the action. Returns it as it was really carried out, or None if there was nothing to do."""
        raise NotImplementedError

    def mark(self, state: State, action: Action) -> None:
        """Tells the oracle, through `oracle.effects`, what the action means beyond its step's replies and deaths."""

    def label(self, action: Action) -> str:
        return self.words.format(action=action)

    def told(self, action: Action) -> str:
        """Returns the action's words in a Why, where they follow the name of whoever acts."""
        return self.label(action)

    def needs_in_words(self, hows: Sequence[str]) -> str:
        """Returns a sentence for the user, given exactly the variants with which a finding's schedule breaks."""
        return ""


class Hazard:
    """One kind of fault or adverse condition. It can add actions, as a crash does, or alter calls, as a pause does."""

    name: ClassVar[str]
    summary: ClassVar[str]  # Users see this clause in `lockfuzz list` and in the legend of the report page.
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ()
    plain: ClassVar[Change] = {}  # The fields of a call that it changes, with their values without the hazard.
    needs_tracer: ClassVar[bool] = False
    needs_files: ClassVar[bool] = False  # If true, it fits only a lock that is kept in files.
    is_always_on: ClassVar[bool] = False  # `--hazards` cannot turn it off, because it has a flag, such as `--beside`.
    requires: ClassVar[tuple[str, ...]] = ()  # It can happen only together with these hazards.
    # If this names a hazard, it is tried only if the user asks for either one, or says that the lock must survive it.
    is_asked_for_by: ClassVar[str] = ""
    drawn: ClassVar[tuple[str, ...]] = ("worker", "file", "how")  # The arguments of its rule in the state machine.
    at_points: ClassVar[bool] = False  # True if it acts at one particular system call within a call.
    sees_the_disk: ClassVar[bool] = False  # True if its effect depends on what has been synced, which the model lacks.

    def fits(self, traits: Traits) -> bool:
        """Returns whether the hazard can be applied to this kind of target."""
        return traits.medium.files or not self.needs_files

    def matters_but_cannot_be_tried(self, traits: Traits) -> bool:
        """If true of a hazard that does not fit, the hazard is reported as untested instead of as irrelevant."""
        return False

    def can_matter(self, traits: Traits) -> bool:
        """Judges by what the lock has been seen to do so far. No search spends time on a hazard that cannot matter."""
        return True

    def is_promised(self, traits: Traits) -> bool:
        """Returns whether a target of this kind must survive the hazard even if the user has not said so."""
        return False

    def bounds(self, traits: Traits) -> list[str]:
        """Returns a phrase for each number that limits how the hazard is tried. A pass prints them."""
        return []

    def equip(self, world: World) -> None:
        """Turns on anything that the hazard needs before a schedule starts, such as tracking of unsynced writes."""

    def validate(self, action: Action) -> None:
        """Raises UsageError if an action that was read from a file has a wrong value in one of the hazard's fields."""

    def actions(self, view: View) -> list[Action]:
        """Returns the hazard's own actions that could come next."""
        return []

    def changes(self, view: View, call: Action) -> list[Change]:
        """Returns the variants of the action `call` that this hazard offers, each as new values for its fields."""
        return []

    def endings(self, state: State) -> list[Action]:
        """Returns the actions that end whatever the hazard has left in force, such as a pause or an outage."""
        return []

    def is_in(self, action: Action) -> bool:
        """Returns whether the action is one of the hazard's own, or a call that the hazard has changed."""
        return any(action.kind == action_kind.kind for action_kind in self.action_kinds) or self.changed(action)

    def changed(self, call: Action) -> bool:
        return any(getattr(call, name) != value for name, value in self.plain.items())

    def undone(self, call: Action) -> Action:
        return replace(call, **self.plain) if self.changed(call) else call

    def is_used(self, state: State, event: Event) -> bool:
        """Returns whether the latest step used this hazard. `state` already includes that step.

        To save time, an override is not called for a step that is a single call with no fault and nothing else.
        """
        return self.is_in(event.action)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Yields variants of the schedule without this hazard, for shrinking. `used` says which steps used it."""
        kinds = [action_kind.kind for action_kind in self.action_kinds]
        yield tuple(self.undone(action) for action in schedule if action.kind not in kinds)

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """Yields variants of the schedule in which the hazard's use at `position`, if there is one, is simpler."""
        return iter(())


class InProcessHazard(Hazard):
    """Acts inside the worker's process, and so fits only a Python lock."""

    def fits(self, traits: Traits) -> bool:
        return traits.is_in_python

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        if self.plain:
            # Also try having a separate worker make the calls that the second thread or second lock object made.
            spare = spare_worker(schedule)
            yield tuple(replace(self.undone(each), worker=spare) if self.changed(each) else each for each in schedule)


class BirthHazard(Hazard):
    """Changes how a worker starts, by changing its first call."""

    def ways(self, traits: Traits) -> list[Change]:
        """Returns the ways to start a worker, as fields to set on its first call."""
        raise NotImplementedError

    def changes(self, view: View, call: Action) -> list[Change]:
        state = view.state
        is_first_call = call.kind in ("acquire", state.traits.entry)
        if not is_first_call or call.thread or call.slot or call.worker in state.living:
            return []
        return self.ways(state.traits)


class FaultHazard(Hazard):
    """Injects a fault at one system call within a call."""

    errors: ClassVar[frozenset[str]]  # Some of those in `world.kernel.faults`.
    plain: ClassVar[Change] = {"fault": None}
    at_points = True

    def bounds(self, traits: Traits) -> list[str]:
        return ["1 fault injected into a call"]

    def changes(self, view: View, call: Action) -> list[Change]:
        faults = (Fault(at, error) for at, request in view.points for error in errors_for(request))
        return [{"fault": fault} for fault in faults if fault.error in self.errors]

    def changed(self, call: Action) -> bool:
        return call.fault is not None and call.fault.error in self.errors

    def is_used(self, state: State, event: Event) -> bool:
        if any(event.action.kind == action_kind.kind for action_kind in self.action_kinds):
            return True
        return any(each.injected and self.is_cause_of(each) for each in event.syscalls)

    def is_cause_of(self, injected: Syscall) -> bool:
        return injected.fault in self.errors


def spare_worker(schedule: Schedule) -> str:
    return unused_name({name for action in schedule for name in (action.worker, action.child)})
