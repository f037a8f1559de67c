"""Chooses the handler for each system call at which the tracer has stopped a worker."""

from lockfuzz.world.confinement.processes import aim_of
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.files import copy_call, file_call, note_mapping
from lockfuzz.world.intercept.host_identity import at_import
from lockfuzz.world.intercept.identity import clone_call, identity_call
from lockfuzz.world.intercept.requests import SENDS, request_call
from lockfuzz.world.intercept.signals import change_a_process, note_a_handler, process_call
from lockfuzz.world.intercept.sockets import note_who_waits_for_a_server, socket_call, socket_of
from lockfuzz.world.intercept.timers import timer_call
from lockfuzz.world.intercept.times import read_clock, read_uptime, sleep, wait_with_timeout
from lockfuzz.world.intercept.unrelated import is_unrelated
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import BY_NUMBER, DUPLICATING_COMMANDS, as_int
from lockfuzz.world.paths import locate
from lockfuzz.world.processes import duplicating, own_call
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Entry, Script, Task


def intercept(host: Host, recorder: Recorder, service: Service | None, task: Task, entry: Entry) -> Script | None:
    """Returns the handler for the system call at which a thread has stopped, or None to just resume the thread."""
    if task.worker and task.worker.runs_programs and is_unrelated(host.guard.files.unrelated, task, entry):
        return None
    spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
    if spec and (aim := aim_of(task.tid, spec, arguments)):
        return change_a_process(task.worker or recorder.starting_worker, task, aim, arguments)
    if task.worker is None and recorder.starting_worker and spec and spec.family == "identity":
        return identity_call(recorder, recorder.starting_worker, task, spec, arguments)
    if (
        task.worker is None
        and recorder.starting_worker
        and spec
        and (script := at_import(recorder, task, spec, arguments))
    ):
        return script
    if task.worker is None or spec is None:
        recorder.lose(task.worker)
        return host.guard.intercept(task, entry)
    if spec.family in ("socket", "timer"):
        task.worker.may_have_a_related_descriptor = True
    if recorder.allowed_sockets:
        note_who_waits_for_a_server(recorder, task, spec, arguments)
    if service and spec.kernel_name in SENDS and (socket := socket_of(task, arguments)) in recorder.sessions:
        return request_call(recorder, service, task, spec, entry, socket)
    if spec.family == "own" or (spec.name == "fcntl" and as_int(arguments[1]) in DUPLICATING_COMMANDS):
        return own_call(recorder, task, spec, arguments)
    if spec.name == "dup" and (old := as_int(arguments[0])) in task.process.handles:
        return duplicating(recorder, task, old, as_int(arguments[1]), file_call(host, recorder, task, spec, entry))
    match spec.family:
        case "file":
            return file_call(host, recorder, task, spec, entry)
        case "copy":
            return copy_call(host, recorder, task, spec, entry)
        case "mapping":
            note_mapping(host, recorder, task, locate(task.tid, (4, None), arguments))
            return None
        case "sync":
            if recorder.storage:
                recorder.storage.sync_everything()
            ptrace.skip(task.tid, 0)
            return None
        case "path" | "send":
            return host.guard.intercept(task, entry)
        case "clock":
            return read_clock(recorder, task, spec, arguments)
        case "identity":
            return identity_call(recorder, task.worker, task, spec, arguments)
        case "clone":
            return clone_call(recorder, task, spec, arguments)
        case "uptime":
            return read_uptime(recorder.clock, task, spec, arguments)
        case "sleep":
            return sleep(host.blind_spots, recorder.clock, task, spec, arguments)
        case "timeout":
            return wait_with_timeout(host.blind_spots, recorder.clock, task, spec, arguments)
        case "timer":
            timer_call(host, recorder.clock, task, spec, arguments)
            return None
        case "handler":
            note_a_handler(recorder, task, arguments[spec.argument])
            return None
        case "process":
            return process_call(host, recorder, task, spec, arguments)
        case "socket":
            return socket_call(host, recorder, task, spec, arguments)
    return None
