"""Gives a worker the PID, host name and boot of its simulated machine, and lets the start of a thread be paused."""

import errno
import re
import tempfile
import time
import uuid

from lockfuzz.data.constants import CLOCK_BOOTTIME
from lockfuzz.data.exchange import Answer, Request
from lockfuzz.data.target import IDENTITY
from lockfuzz.world.confinement.ruling import on_another_path, script_for
from lockfuzz.world.intercept.times import clock_id_in, tell_the_time
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.seccomp import CLONE_THREAD
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.record.processes import random_bytes
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.paths import locate
from lockfuzz.world.state.tasks import Entry, Script, Step, Task, Worker
from lockfuzz.world.time.clock import CLOCKS, SECOND

_NODE_NAME = 65  # Both the offset and the length of the host name in a struct utsname.
_HOST_NAME, _BOOT_ID = "/proc/sys/kernel/hostname", "/proc/sys/kernel/random/boot_id"


def stand_in_file(scene: Scene, text: str) -> str:
    """Returns the path of a new file with this text, which is out of the lock's sight and lasts for this schedule."""
    descriptor, path = tempfile.mkstemp(dir=scene.sandbox.pipes)
    with open(descriptor, "w") as file:
        file.write(text)
    return path


def about_the_machine(scene: Scene, worker: Worker, path: str) -> str:
    """Returns the text that the worker is to read from the /proc file at `path`, or "" if the real file will do."""
    clock, container = scene.clock, worker.container
    if path == _HOST_NAME:
        scene.uses.add(IDENTITY)
        return f"{container.host_name}\n" if container and container.host_name else ""
    if path == "/proc/sys/kernel/random/uuid" and worker.seed:
        return f"{uuid.UUID(bytes=random_bytes(worker, 16), version=4)}\n"
    if path == "/proc/uptime":
        return f"{clock.read(CLOCK_BOOTTIME) / SECOND:.2f} 0.00\n"
    if path == "/proc/stat" and clock.boots:
        booted_at = (clock.at(time.CLOCK_REALTIME, 0) - clock.at(CLOCK_BOOTTIME, 0)) // SECOND
        return re.sub(r"(?m)^btime \d+", f"btime {booted_at}", procfs.read(path))
    machine = container.number if container and container.is_a_machine else 0
    if path == _BOOT_ID and (machine or clock.boots):
        return f"{uuid.uuid5(uuid.NAMESPACE_OID, f'{machine} {clock.boots}')}\n"
    return ""


def at_import(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    """Gives the simulated identity and time to the `starting_worker`, whose import of the target may save them.

    Returns None for a system call that can have the real answer.
    """
    worker, clock = scene.starting_worker, scene.clock
    assert worker
    if spec.family == "identity":
        return identity_call(scene, task, spec, arguments)
    if spec.family == "clock" and clock.boots and (clock_id := clock_id_in(spec, arguments)) in CLOCKS:
        tell_the_time(task.tid, spec, arguments, clock.read(clock_id))
        return script_for(task.tid, None, arguments)  # None would pass the answered call on to the guard.
    text = (
        about_the_machine(scene, worker, locate(task.tid, spec.files[0], arguments).path) if spec.name == "open" else ""
    )
    if not text:
        return None
    worker.has_asked_in_its_import = True
    return script_for(task.tid, on_another_path(task.tid, spec, arguments, stand_in_file(scene, text)), arguments)


def identity_call(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Answers getpid or uname. A thread has no worker while it imports the target."""
    worker, is_importing = task.worker or scene.starting_worker, task.worker is None
    assert worker
    if task.call or is_importing:
        scene.uses.add(IDENTITY)
    worker.has_asked_in_its_import |= is_importing
    if spec.name == "getpid":
        if (is_importing or task.pid == worker.pid) and worker.shown_pid:
            ptrace.skip(task.tid, worker.shown_pid)
    elif worker.container and worker.container.host_name and (yield Step.RUN) == 0:
        ptrace.write(task.tid, arguments[0] + _NODE_NAME, worker.container.host_name.encode().ljust(_NODE_NAME, b"\0"))


def clone_call(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Makes the start of a thread a pause point. The threads of another program's runtime are no part of the lock."""
    flags = arguments[0] if spec.name == "clone" else ptrace.read_pair(task.tid, arguments[0])[0]
    worker = task.worker
    if not (flags & CLONE_THREAD and task.call and worker and task.pid == worker.pid) or worker.runs.a_driver:
        return
    request, shown = Request("thread"), Shown("")
    nth, error = yield from scene.recorder.before(task, request, shown)
    if error:
        ptrace.skip(task.tid, -getattr(errno, error))
    scene.recorder.record(task, request, Answer(error), shown, nth, error=error)
