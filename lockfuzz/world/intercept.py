"""Chooses the script for each system call that a worker is stopped at."""

import os
import re
import socket

from . import ptrace
from .filecalls import file_call
from .parts import Entry, Script, Step, Task
from .recorder import Recorder, outcome
from .signals import guard_bystanders, process_call
from .syscalls import BY_NUMBER, Spec
from .timecalls import read_clock, set_alarm, sleep, wait_with_timeout
from .watchers import Tracer

# PostgreSQL's Query, Parse and Bind messages: a letter, then a length whose first byte is zero.
_STATEMENT = re.compile(rb"[QPB]\0")


def intercept(tracer: Tracer, recorder: Recorder, task: Task, entry: Entry) -> Script | None:
    if task.worker is None:
        return guard_bystanders(task, entry)
    spec, arguments = BY_NUMBER[entry[0]], entry[1:]
    match spec.family:
        case "file":
            return file_call(recorder, task, spec, entry)
        case "clock":
            return read_clock(recorder, task, spec, arguments)
        case "sleep":
            return sleep(recorder.clock, task, spec, arguments)
        case "timeout":
            return wait_with_timeout(recorder.clock, task, spec, arguments)
        case "alarm":
            set_alarm(recorder.clock, task, spec, arguments)
            return None
        case "process":
            return process_call(tracer, recorder, task, spec, arguments)
        case "socket":
            return _socket_call(recorder, task, spec, arguments)
    return _statement(recorder, task, spec, arguments)


def _socket_call(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    """A Unix socket's name can be a lock too."""
    address = ptrace.read(task.tid, arguments[1], min(arguments[2] & 0xFFFF, 110))
    if address[:1] != bytes([socket.AF_UNIX]):
        return None
    path = os.fsdecode(address[2:].partition(b"\0")[0])
    if path.startswith("/") and not recorder.sandbox.contains(path):
        return None
    file = recorder.sandbox.name_of(os.path.join(recorder.sandbox.locks, path)) if path else ""
    return _plain(recorder, task, spec.name, file, "")


def _statement(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    buffer, size = arguments[1], arguments[2]
    if spec.name == "sendmsg":
        buffer, size = ptrace.read_pair(task.tid, ptrace.read_pair(task.tid, arguments[1] + 16)[0])
    message = ptrace.read(task.tid, buffer, max(0, min(size, 200)))
    if not _STATEMENT.match(message):
        return None
    text = max(message[5:].split(b"\0")[:2], key=len) if message[:1] != b"B" else b"a prepared statement"
    return _plain(recorder, task, "send", "", " ".join(text.decode(errors="replace").split()))


def _plain(recorder: Recorder, task: Task, name: str, file: str, detail: str) -> Script:
    nth, _ = yield from recorder.before(task, name, file)
    result = yield Step.RUN
    recorder.record(task, name, file, outcome(result), nth, detail=detail)
