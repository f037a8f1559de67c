"""The `preempt` hazard: a call is paused between two lines of Python, while the worker's other thread keeps running."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from lockfuzz.data.history import LINE, Action, Change, Event, Point, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, View
from lockfuzz.hazards.pause import postponed
from lockfuzz.oracle.state import State


def _points(traits: Traits, kind: str) -> list[Point]:
    """Returns a pause point for each line of Python that a call of this kind was seen to run."""
    return [Point(LINE, nth) for nth in range(1, dict(traits.python.lines).get(kind, 0) + 1)]


class Preempt(Hazard):
    name = "preempt"
    summary = "one thread of a worker is paused between two lines of Python, while its other thread keeps running"
    plain: ClassVar[Change] = {"pause": None}
    requires = ("thread",)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.is_in_python and not traits.held_until_exit

    def changes(self, view: View, call: Action) -> list[Change]:
        # The paused call is always on the second thread, because a paused first thread could not start the second.
        is_second = call.thread == 1 or (call.kind == "acquire" and not view.state.hold_of(replace(call, thread=1)))
        if not is_second:
            return []
        return [{"pause": point, "thread": 1} for point in _points(view.state.traits, call.kind)]

    def changed(self, call: Action) -> bool:
        return call.pause is not None and call.pause.syscall == LINE

    def is_used(self, state: State, event: Event) -> bool:
        return any(reply.at and reply.at.syscall == LINE for reply in event.replies)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        yield from (postponed(schedule, position) for position, each in enumerate(schedule) if self.changed(each))


HAZARD = Preempt()
