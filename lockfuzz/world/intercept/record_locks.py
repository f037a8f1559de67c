"""Does for POSIX record locks what the kernel cannot, since no worker really sleeps on one or has a PID namespace."""

import fcntl
import os
import struct
import sys

from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import LockedRange, Step, Task
from lockfuzz.world.watchers import Tracer

_FLOCK = struct.Struct("hhqqi")  # Its fields are the type, whence, the start, the length and a PID.
_PID_OFFSET = 24


def requested_range(task: Task, descriptor: int, address: int, status: os.stat_result) -> LockedRange:
    """The range that a `struct flock` at this address asks for."""
    kind, whence, start, length, _ = _FLOCK.unpack(ptrace.read(task.tid, address, _FLOCK.size))
    if whence != os.SEEK_SET:
        start += status.st_size if whence == os.SEEK_END else procfs.position_of(task.tid, descriptor)
    first, last = (start + length, start - 1) if length < 0 else (start, start + length - 1 if length else sys.maxsize)
    return LockedRange(status.st_ino, kind == fcntl.F_WRLCK, first, last)


def would_deadlock(tracer: Tracer, pid: int, wanted: LockedRange) -> bool:
    """Whether a process that has the wanted range waits, directly or through others, for this process."""
    waiting = [task for task in tracer.tasks.values() if task.stopped is Step.WAIT_FOR_LOCK and task.wanted_range]
    if not waiting:
        return False
    held = {each: _ranges_of(each) for each in {pid, *(task.pid for task in waiting)}}
    requests, followed = [(pid, wanted)], set[int]()
    for asker, request in requests:
        owners = {each for each, ranges in held.items() if each != asker and any(map(request.conflicts_with, ranges))}
        if pid in owners:
            return True
        requests += [
            (task.pid, task.wanted_range) for task in waiting if task.pid in owners - followed and task.wanted_range
        ]
        followed |= owners
    return False


def hide_a_foreign_pid(recorder: Recorder, task: Task, address: int) -> None:
    """After F_GETLK, the kernel gives 0 for a holder in another PID namespace."""
    pid = _FLOCK.unpack(ptrace.read(task.tid, address, _FLOCK.size))[-1]
    if pid > 0 and not recorder.can_see(task, pid):
        ptrace.write(task.tid, address + _PID_OFFSET, bytes(4))


def _ranges_of(pid: int) -> list[LockedRange]:
    ranges = []
    for kind, inode, extent in procfs.locks(pid):
        if kind == "POSIX":
            mode, first, last = extent.split()
            ranges.append(LockedRange(inode, mode == "WRITE", int(first), sys.maxsize if last == "EOF" else int(last)))
    return ranges
