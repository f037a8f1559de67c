"""Handles the system calls by which a worker says that it has reached the line or await at which it was to stop."""

from lockfuzz.data.exchange import OK, Request
from lockfuzz.data.history import AWAIT, LINE, Point
from lockfuzz.world.record.recorder import Recorder
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.state.tasks import OpenCall, Script, Task


def at_a_line(recorder: Recorder, task: Task) -> Script:
    if (call := task.call) and call.pause and call.pause.syscall == LINE:
        _count_up_to(call, call.pause)
        yield from recorder.before(task, Request(LINE), Shown(""))


def at_an_await(recorder: Recorder, task: Task) -> Script:
    if (call := task.call) and call.fault and call.fault.at.syscall == AWAIT:
        _count_up_to(call, call.fault.at)
        nth, _ = yield from recorder.before(task, Request(AWAIT), Shown(""))
        recorder.record(task, Request(AWAIT), OK, Shown(""), nth)


def _count_up_to(call: OpenCall, at: Point) -> None:
    """A worker counts its lines and awaits itself, and reports only the nth. So the call's count is set to n - 1."""
    call.counts[at.syscall] = call.counts[at.syscall, ""] = at.nth - 1
