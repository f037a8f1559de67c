"""A call stops between two lines of the lock's own Python code, while the worker's other thread goes on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from lockfuzz.data.history import LINE, Action, Change, Event, Point, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, View
from lockfuzz.hazards.pause import postponed
from lockfuzz.oracle.state import State

_MOST_LINES = 150  # of one call. Each is a schedule or two of the sweep, if this hazard is promised


def _points(traits: Traits, kind: str) -> list[Point]:
    return [Point(LINE, nth) for nth in range(1, min(dict(traits.lines).get(kind, 0), _MOST_LINES) + 1)]


class Preempt(Hazard):
    name = "preempt"
    summary = "with thread: a call stops between two lines of Python, while the other thread goes on"
    plain: ClassVar[Change] = {"pause": None}
    goes_with = ("thread",)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.is_in_python and not traits.held_until_exit

    def changes(self, view: View, call: Action) -> list[Change]:
        # Only an idle first thread can start the second, so it is the second that stops first.
        is_second = call.thread == 1 or (call.kind == "acquire" and not view.state.hold_of(replace(call, thread=1)))
        return [{"pause": point, "thread": 1} for point in _points(view.state.traits, call.kind) if is_second]

    def changed(self, call: Action) -> bool:
        return call.pause is not None and call.pause.syscall == LINE

    def is_used(self, state: State, event: Event) -> bool:
        return any(reply.at and reply.at.syscall == LINE for reply in event.replies)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        yield from (postponed(schedule, position) for position, each in enumerate(schedule) if self.changed(each))


HAZARD = Preempt()
