"""Defines the base classes for a kind of action (`ActionKind`) and for a hazard (`Hazard`).

A hazard can offer actions of its own, such as a crash, or changes to ordinary calls, such as a pause point. It only
says what is possible in a given state. The searches decide what to try.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import WORKERS, Action, Change, Event, Fault, Point, Schedule, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import State
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.world import World


@dataclass(frozen=True, slots=True)
class View:
    """Holds the information that a hazard gets when a search asks what the hazard can do next."""

    state: State
    workers: Sequence[str]  # These are the worker names that the search uses, whether or not the workers have started.
    # When a hazard is asked how it can alter a call such as an acquire, this lists the system calls that the call
    # makes, each with its request.
    points: Sequence[tuple[Point, Request]] = ()


class ActionKind:
    """Implements one kind of action that a schedule can contain, such as an acquire or a crash."""

    kind: ClassVar[str]
    # These are the variants of the action, such as "SIGKILL" and "SIGTERM" for a crash. `Action.how` names one of them.
    hows: ClassVar[tuple[str, ...]] = ("",)
    # This is the default variant of the action, such as "SIGKILL" for a crash. Shrinking a finding changes `Action.how`
    # to it, unless the finding needs another variant.
    usual_how: ClassVar[str] = ""
    needs_worker: ClassVar[bool] = True  # This is true if the action must name a worker.
    # If any fields of `Action` are named here, this kind of action gets its own rule in the Hypothesis state machine,
    # with those fields as the rule's arguments.
    drawn: ClassVar[tuple[str, ...]] = ()
    # This is true if the action sets up the environment, as mounting NFS does. Such an action must come first in a
    # schedule.
    is_a_setting: ClassVar[bool] = False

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
        """Returns a sentence that tells the user which variants of this action a finding needs, such as NFS 3 or 4.

        `hows` lists exactly the variants with which the finding's schedule breaks the lock.
        """
        return ""


class Hazard:
    """Defines one kind of fault or adverse condition that a search can add to a schedule.

    A hazard can add actions, such as a crash, or alter ordinary calls, as a pause does, or both.
    """

    name: ClassVar[str]
    summary: ClassVar[str]  # Users see this clause in `lockfuzz list` and in the legend of the report page.
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ()
    # This maps each field of a call that the hazard changes to the value that the field has without the hazard.
    plain: ClassVar[Change] = {}
    needs_tracer: ClassVar[bool] = False
    # If this is true, `--hazards` cannot turn the hazard off, because the user asks for it with a flag of its own, such
    # as `--beside`.
    is_always_on: ClassVar[bool] = False
    requires: ClassVar[tuple[str, ...]] = ()  # This hazard can only happen together with the hazards named here.
    # Setting this to a hazard's name turns this hazard off by default. It is then tried only if the user asks for
    # either hazard, or says that the lock must survive it. For example, asking for `nfs` also turns on `nfs-resend`.
    is_asked_for_by: ClassVar[str] = ""
    # This hazard alters calls only once the schedule has used the hazard named here, if any. For example, `nfs-resend`
    # comes after `nfs`.
    comes_after: ClassVar[str] = ""
    # In the Hypothesis state machine, the rule that applies this hazard takes these fields of `Action` as its
    # arguments.
    drawn: ClassVar[tuple[str, ...]] = ("worker", "file", "how")
    at_points: ClassVar[bool] = False  # This is true if the hazard acts at one particular system call within a call.
    sees_the_disk: ClassVar[bool] = False  # True if its effect depends on what has been synced, which the model lacks.

    def fits(self, traits: Traits) -> bool:
        """Returns whether the hazard can be applied to this kind of target."""
        return True

    def matters_but_cannot_be_tried(self, traits: Traits) -> bool:
        """Returns whether the hazard could affect the target in real use, although lockfuzz cannot simulate it.

        This is asked only when `fits` returns False. The hazard is then reported as untested instead of as irrelevant.
        """
        return False

    def can_matter(self, traits: Traits) -> bool:
        """Returns whether the hazard could affect the lock, judging by what the lock has been seen to do so far.

        No search spends time on a hazard that cannot matter.
        """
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
        if any(action.kind == action_kind.kind for action_kind in self.action_kinds):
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

        To save time, a subclass's version of this method is not called for a step that is a single call with no fault
        and nothing else going on.
        """
        return self.is_in(event.action)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Yields variants of the schedule that do not use this hazard, to be tried while a finding is being shrunk.

        `used` says for each step whether it used the hazard.
        """
        kinds = [action_kind.kind for action_kind in self.action_kinds]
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
            # Also try having a separate worker make the calls that the second thread or second lock object made.
            spare = spare_worker(schedule)
            yield tuple(replace(self.undone(each), worker=spare) if self.changed(each) else each for each in schedule)


class BirthHazard(Hazard):
    """Is the base class of hazards that change how a worker starts, which they do by changing its first call."""

    def ways(self, traits: Traits) -> list[Change]:
        """Returns the ways to start a worker under this hazard, as fields to set on the worker's first call."""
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
        """Returns whether the fault that was injected into this system call belongs to this hazard."""
        return injected.fault in self.errors


def spare_worker(schedule: Schedule) -> str:
    """Returns a worker name that the schedule does not use, or the last name if all are taken."""
    taken = {name for action in schedule for name in (action.worker, action.child)}
    return next((name for name in WORKERS if name not in taken), WORKERS[-1])
