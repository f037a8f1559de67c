"""Answers what a worker asks /proc about its machine: the host name, the time of the boot, and the boot ID."""

import re
import uuid

from lockfuzz.data.constants import CLOCK_BOOTTIME
from lockfuzz.data.target import IDENTITY
from lockfuzz.world.clock import SECOND
from lockfuzz.world.confinement.ruling import on_another_path, script_for
from lockfuzz.world.intercept.times import clock_id_in, tell_the_time
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.paths import locate
from lockfuzz.world.processes import random_bytes
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, Script, Task, Worker

_HOST_NAME, _BOOT_ID = "/proc/sys/kernel/hostname", "/proc/sys/kernel/random/boot_id"


def about_the_machine(recorder: Recorder, worker: Worker, path: str) -> str:
    """Returns the text that the worker is to read from the /proc file at `path`, or "" if the real file will do."""
    clock, container = recorder.clock, worker.container
    if path == _HOST_NAME:
        recorder.uses.add(IDENTITY)
        return f"{container.host_name}\n" if container and container.host_name else ""
    if path == "/proc/sys/kernel/random/uuid" and worker.seed:
        return f"{uuid.UUID(bytes=random_bytes(worker, 16), version=4)}\n"
    if path == "/proc/uptime":
        return f"{clock.read(CLOCK_BOOTTIME) / SECOND:.2f} 0.00\n"
    if path == "/proc/stat" and clock.boots:
        return re.sub(r"(?m)^btime \d+", f"btime {clock.booted_at}", procfs.read(path))
    machine = container.number if container and container.is_a_machine else 0
    if path == _BOOT_ID and (machine or clock.boots):
        return f"{uuid.uuid5(uuid.NAMESPACE_OID, f'{machine} {clock.boots}')}\n"
    return ""


def at_import(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    """Returns a handler that gives the simulated time, host name or boot ID to a worker that is importing the target.

    A worker that starts on another simulated machine, or after a simulated reboot, needs this because the target may
    save those values during its import. Returns None for any system call that can have the real answer.
    """
    worker, clock = recorder.starting_worker, recorder.clock
    assert worker
    if spec.family == "clock" and clock.boots and clock.controls(clock_id := clock_id_in(spec, arguments)):
        tell_the_time(task.tid, spec, arguments, clock.read(clock_id))
        # The time has already been returned to the thread. Returning None would pass the system call on to the next
        # handler, so this returns a generator that does nothing.
        return script_for(task.tid, None, arguments)
    if spec.name != "open":
        return None
    text = about_the_machine(recorder, worker, locate(task.tid, spec.files[0], arguments).path)
    if not text:
        return None
    worker.has_asked_in_its_import = True
    return script_for(
        task.tid, on_another_path(task.tid, spec, arguments, recorder.sandbox.stand_in_file(text)), arguments
    )
