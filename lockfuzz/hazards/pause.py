"""The `pause` hazard: a call is paused just before one of its system calls, while the other workers keep running."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import ClassVar

from lockfuzz.data.history import LINE, Action, Change, Event, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

PAUSE = "pause"


class Resume(ActionKind):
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
    name = PAUSE
    summary = "a call is paused just before one of its system calls, while the other workers keep running"
    action_kinds = (Resume(),)
    plain: ClassVar[Change] = {"pause": None}
    needs_tracer = True
    at_points = True

    def is_promised(self, traits: Traits) -> bool:
        return True

    def endings(self, state: State) -> list[Action]:
        return resumes(state)

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"pause": point} for point, _ in view.points]

    def is_used(self, state: State, event: Event) -> bool:
        return any(reply.at and reply.at.syscall != LINE for reply in event.replies)

    def is_in(self, action: Action) -> bool:
        return self.changed(action)

    def changed(self, call: Action) -> bool:
        return call.pause is not None and call.pause.syscall != LINE

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """Yields a variant of the schedule that has one pause fewer, if the action at `position` has a pause point."""
        action = schedule[position]
        if not action.pause:
            return
        if action.kind != "resume":
            yield postponed(schedule, position)
            return
        # This action resumes a call only to pause it again, so the call's earlier pause is moved to the later point.
        earlier = max(n for n, each in enumerate(schedule[:position]) if each.worker == action.worker and each.pause)
        moved = replace(schedule[earlier], pause=action.pause)
        yield (*schedule[:earlier], moved, *schedule[earlier + 1 : position], *schedule[position + 1 :])

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """In the first variant, each paused call runs at its own step. In the second, at the step that resumed it."""
        undone = tuple(map(self.undone, schedule))
        # Drop the resume actions too, unless the schedule still has a pause between two lines of Python (`preempt`).
        yield tuple(each for each in undone if each.kind != "resume" or any(other.pause for other in undone))
        late = schedule
        for position in reversed(range(len(schedule))):
            if late[position].pause and late[position].kind != "resume":
                late = postponed(late, position)
        yield late


def with_pauses(schedule: Schedule, kept: range) -> Schedule:
    """Keeps only some of the pauses, counted from 0. A call runs on to its first such pause at the step that set it."""
    numbers, steps = count(), list[Action]()
    unstarted: dict[tuple[str, int], Action] = {}
    for action in schedule:
        number, key = next(numbers) if action.pause else -1, (action.worker, action.thread)
        if action.kind == "resume" and key in unstarted:
            action = replace(unstarted.pop(key), pause=action.pause)
        if 0 <= number < kept.start:
            unstarted[key] = action
        else:
            steps.append(action if number in kept else replace(action, pause=None))
    return tuple(steps)


def postponed(schedule: Schedule, position: int) -> Schedule:
    """Starts the call at `position` at the step that resumed it, with no pause. If none did, the call is dropped."""
    call, rest = schedule[position], list(schedule[position + 1 :])
    for later, action in enumerate(rest):
        if action.kind == "resume" and action.is_by(call):
            rest[later] = replace(call, pause=action.pause, fault=call.fault or action.fault)
            break
    return (*schedule[:position], *rest)


HAZARD = Pause()
