"""Things that happen inside a call, at one of its system calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from ..history import Action, Event, Fault, Schedule
from ..model import State
from ..target import Traits
from ..world.faults import errors_for
from ..world.world import World
from .base import Change, Hazard, Move, View


class Resume(Move):
    kind = "resume"

    def applies(self, state: State, action: Action) -> bool:
        call = state.call_of(action)
        return call is not None and call.paused_at is not None

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.resume(action)
        return action


def resumes(state: State) -> list[Action]:
    return [Action("resume", name, thread=thread) for (name, thread), call in state.calls.items() if call.paused_at]


class Pause(Hazard):
    name = "pause"
    summary = "a call stops before a system call while others go on"
    moves = (Resume(),)
    plain: ClassVar[Change] = {"pause": None}
    needs_tracer = True

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"pause": point} for point, _ in view.points(call)]

    def is_used(self, state: State, event: Event) -> bool:
        return any(reply.at for reply in event.replies)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        late = schedule
        for position in reversed(range(len(schedule))):
            if late[position].pause and late[position].kind != "resume":
                late = postponed(late, position)
        yield late


def postponed(schedule: Schedule, position: int) -> Schedule:
    """The paused call at this position runs whole, where it was resumed. If it never was, it never starts."""
    call, rest = schedule[position], list(schedule[position + 1 :])
    for later, action in enumerate(rest):
        if action.kind == "resume" and (action.worker, action.thread) == (call.worker, call.thread):
            rest[later] = replace(call, pause=action.pause, fault=call.fault or action.fault)
            break
    return (*schedule[:position], *rest)


class Errno(Hazard):
    name = "errno"
    summary = "a system call fails with a resource or I/O error, or a write comes up short"
    plain: ClassVar[Change] = {"fault": None}
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return not traits.needs

    def changes(self, view: View, call: Action) -> list[Change]:
        points = view.points(call)
        return [{"fault": Fault(at, error)} for at, detail in points for error in errors_for(at.syscall, detail)]

    def is_used(self, state: State, event: Event) -> bool:
        return any(syscall.injected for syscall in event.syscalls)
