"""Handles the system calls by which a worker says that it has reached the line or await at which it was to stop."""

from lockfuzz.data.exchange import OK, Request
from lockfuzz.data.history import AWAIT, LINE
from lockfuzz.world.record.recorder import Recorder
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.state.tasks import OpenCall, Script, Task, Trigger
from lockfuzz.world.state.triggers import InterruptTrigger, PauseTrigger


def at_a_line(recorder: Recorder, task: Task) -> Script:
    if _has_counted_up_to(task.call, PauseTrigger, LINE):
        yield from recorder.before(task, Request(LINE), Shown(""))


def at_an_await(recorder: Recorder, task: Task) -> Script:
    if _has_counted_up_to(task.call, InterruptTrigger, AWAIT):
        nth, _ = yield from recorder.before(task, Request(AWAIT), Shown(""))
        recorder.record(task, Request(AWAIT), OK, Shown(""), nth)


def _has_counted_up_to(call: OpenCall | None, kind: type[Trigger], name: str) -> bool:
    """A worker counts its lines and awaits itself, and reports only the nth. So the call's count is set to n - 1."""
    if not call or kind not in call.triggers or call.triggers[kind].at.syscall != name:
        return False
    call.counts[name] = call.counts[name, ""] = call.triggers[kind].at.nth - 1
    return True
