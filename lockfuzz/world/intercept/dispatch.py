"""Chooses the script for each system call that a worker is stopped at."""

import os
import socket

from lockfuzz.world.intercept.files import file_call
from lockfuzz.world.intercept.signals import guard_bystanders, process_call
from lockfuzz.world.intercept.times import read_clock, set_alarm, sleep, wait_with_timeout
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import BY_NUMBER, Spec
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Entry, Script, Step, Task
from lockfuzz.world.watchers import Tracer

_START_OF_A_REQUEST = 200  # bytes, enough to show in a history


def intercept(tracer: Tracer, recorder: Recorder, service: Service | None, task: Task, entry: Entry) -> Script | None:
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
    return _request(recorder, service, task, spec, arguments) if service else None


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


def _request(recorder: Recorder, service: Service, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    buffer, size = arguments[1], arguments[2]
    if spec.name == "sendmsg":
        buffer, size = ptrace.read_pair(task.tid, ptrace.read_pair(task.tid, arguments[1] + 16)[0])
    request = service.request_in(ptrace.read(task.tid, buffer, max(0, min(size, _START_OF_A_REQUEST))))
    return None if request is None else _plain(recorder, task, "send", "", request)


def _plain(recorder: Recorder, task: Task, name: str, file: str, detail: str) -> Script:
    nth, _ = yield from recorder.before(task, name, file)
    result = yield Step.RUN
    recorder.record(task, name, file, outcome(result), nth, detail=detail)
