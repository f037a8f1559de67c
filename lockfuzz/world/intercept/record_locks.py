"""Emulates the parts of POSIX record locks that the kernel cannot provide under lockfuzz.

No worker really sleeps on a lock, so the kernel cannot detect a deadlock. No worker really has its own PID namespace,
so the kernel would show it the PID of a holder in another container.
"""

import errno
import os
from collections.abc import Iterator

from lockfuzz.data.exchange import OFD_SETLK, OFD_SETLKW, SETLK, SETLKW
from lockfuzz.data.ranges import LockedRange, LockOwner, bytes_of, extent_in_proc, span_of, would_deadlock
from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled
from lockfuzz.world.file_calls import FileCall, Running
from lockfuzz.world.intercept.table import FLOCK_STRUCT
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Step, Task
from lockfuzz.world.watching.watchers import Tracer

_PID_OFFSET = 24
_WITHOUT_SLEEPING = {SETLKW: SETLK, OFD_SETLKW: OFD_SETLK}


def try_to_lock(tracer: Tracer, call: FileCall) -> Running:
    """Runs a blocking request without sleeping. The result is EAGAIN if it has to wait, or EDEADLK for a deadlock."""
    task, wanted = call.task, call.task.wanted_range
    changes: list[tuple[int, bytes | int]] = [(1, _WITHOUT_SLEEPING[call.request.flags])]
    # A waiting thread asks again for the same absolute range, since a range relative to the file's end may have moved.
    if wanted:
        changes.append((2, FLOCK_STRUCT.pack(*span_of(wanted.is_exclusive, wanted.first, wanted.last), 0)))
    result = yield from run_as_ruled(task.tid, Ruling(arguments=tuple(changes)), call.arguments)
    # The kernel checks for a deadlock only when a wait begins.
    if result not in (-errno.EAGAIN, -errno.EACCES) or wanted or not (status := call.file.status()):
        return result
    task.wanted_range = wanted = requested_range(call, status)
    waiting = [each.wanted_range for each in tracer.tasks.values() if each.stopped is Step.WAIT_FOR_LOCK]
    waits = [each for each in waiting if each]
    owners = {wanted.owner, *(each.owner for each in waits)} if waits else ()
    if not would_deadlock(wanted, [each for owner in owners for each in _ranges_of(owner)], waits):
        return result
    ptrace.set_result(task.tid, -errno.EDEADLK)
    return -errno.EDEADLK


def requested_range(call: FileCall, status: os.stat_result) -> LockedRange:
    request, task = call.request, call.task
    assert request.span
    position = procfs.position_of(task.tid, call.descriptor) if request.span.whence == os.SEEK_CUR else 0
    owner = LockOwner(task.pid, call.descriptor if request.locks_its_open_file else None)
    return LockedRange(owner, status.st_ino, request.is_exclusive, *bytes_of(request.span, position, status.st_size))


def hide_a_foreign_pid(scene: Scene, task: Task, address: int) -> None:
    """Sets the PID in an answer to F_GETLK to 0 if the holder is in another PID namespace, as the kernel would."""
    pid = FLOCK_STRUCT.unpack(ptrace.read(task.tid, address, FLOCK_STRUCT.size))[-1]
    if pid > 0 and not scene.pids.can_see(task, pid):
        ptrace.write(task.tid, address + _PID_OFFSET, bytes(4))


def _ranges_of(owner: LockOwner) -> Iterator[LockedRange]:
    assert isinstance(owner.process, int)
    for kind, inode, extent in procfs.locks(owner.process, owner.open_file):
        if kind == ("POSIX" if owner.open_file is None else "OFDLCK"):
            yield LockedRange(owner, inode, *extent_in_proc(extent))
