"""Chooses the handler for each system call at which the tracer has stopped a worker."""

from collections.abc import Callable

from lockfuzz.world.confinement.processes import aim_of
from lockfuzz.world.intercept.files import copy_call, file_call, note_mapping, sync_call
from lockfuzz.world.intercept.identity import at_import, clone_call, identity_call
from lockfuzz.world.intercept.requests import SENDS, request_call
from lockfuzz.world.intercept.signals import change_a_process, note_a_handler, process_call
from lockfuzz.world.intercept.sockets import note_who_waits_for_a_server, socket_call, socket_of
from lockfuzz.world.intercept.timers import timer_call
from lockfuzz.world.intercept.times import read_clock, read_uptime, sleep, wait_with_timeout
from lockfuzz.world.intercept.unrelated import is_unrelated
from lockfuzz.world.kernel.syscalls import BY_NUMBER, DUPLICATING_COMMANDS, Spec, as_int
from lockfuzz.world.record.processes import duplicating, own_call
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Entry, Script, Task

# The handlers of the families of `kernel/syscalls.py` that need only a call's arguments.
_HANDLERS: dict[str, Callable[[Scene, Task, Spec, Entry], Script | None]] = {
    "clock": read_clock,
    "clone": clone_call,
    "handler": note_a_handler,
    "identity": identity_call,
    "mapping": note_mapping,
    "process": process_call,
    "sleep": sleep,
    "socket": socket_call,
    "sync": sync_call,
    "timeout": wait_with_timeout,
    "timer": timer_call,
    "uptime": read_uptime,
}


def intercept(scene: Scene, task: Task, entry: Entry) -> Script | None:
    """Returns the script for the system call at which a thread has stopped, or None to just resume the thread."""
    worker, guard = task.worker, scene.guard
    if worker and worker.runs.programs and is_unrelated(guard.files.unrelated, task, entry):
        return None
    spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
    if spec and (aim := aim_of(task.tid, spec, arguments)):
        return change_a_process(worker or scene.starting_worker, task, aim, arguments)
    if worker is None and scene.starting_worker and spec and (script := at_import(scene, task, spec, arguments)):
        return script
    if worker is None or spec is None:
        scene.recorder.lose(worker)
        return guard.intercept(task, entry)
    if spec.family in ("socket", "timer"):
        worker.may_have_a_related_descriptor = True
    if scene.sockets.allowed:
        note_who_waits_for_a_server(scene, task, spec, arguments)
    if scene.service and spec.kernel_name in SENDS and (socket := socket_of(task, arguments)) in scene.sockets.sessions:
        return request_call(scene, scene.service, task, spec, entry, socket)
    if spec.family == "own" or (spec.name == "fcntl" and as_int(arguments[1]) in DUPLICATING_COMMANDS):
        return own_call(scene.recorder, task, spec, arguments)
    if spec.name == "dup" and (old := as_int(arguments[0])) in task.process.handles:
        return duplicating(scene.recorder, task, old, as_int(arguments[1]), file_call(scene, task, spec, entry))
    if spec.family == "file":
        return file_call(scene, task, spec, entry)
    if spec.family == "copy":
        return copy_call(scene, task, spec, entry)
    if spec.family in ("path", "send"):
        return guard.intercept(task, entry)
    return _HANDLERS[spec.family](scene, task, spec, arguments) if spec.family in _HANDLERS else None
