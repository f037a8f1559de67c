"""Does for POSIX record locks what the kernel cannot, since no worker really sleeps on one or has a PID namespace."""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Generator

from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, LockedRange, Step, Task
from lockfuzz.world.watchers import Tracer

_FLOCK = struct.Struct("hhqqi4x")  # Its fields are the type, whence, the start, the length and a PID.
_PID_OFFSET = 24
_WITHOUT_SLEEPING = {fcntl.F_SETLKW: fcntl.F_SETLK, fcntl.F_OFD_SETLKW: fcntl.F_OFD_SETLK}


def try_to_lock(
    tracer: Tracer, task: Task, arguments: Entry, status: os.stat_result | None, *, was_retry: bool
) -> Generator[Step, int, int]:
    """Make a request that would sleep as one that does not. Return its result, which is EAGAIN if it is to wait."""
    command, wanted = as_int(arguments[1]), task.wanted_range
    changes: list[tuple[int, bytes | int]] = [(1, _WITHOUT_SLEEPING[command])]
    if was_retry and wanted:  # A range that was counted from the end of the file does not move with that end.
        length = 0 if wanted.last == sys.maxsize else wanted.last - wanted.first + 1
        kind = fcntl.F_WRLCK if wanted.is_exclusive else fcntl.F_RDLCK
        changes.append((2, _FLOCK.pack(kind, os.SEEK_SET, wanted.first, length, 0)))
    result = yield from run_as_ruled(task.tid, Ruling(arguments=tuple(changes)), arguments)
    if result not in (-errno.EAGAIN, -errno.EACCES) or not status:
        return result
    task.wanted_range = wanted = wanted or _requested_range(task, arguments, status)
    if not wanted.belongs_to_a_process or not _would_deadlock(tracer, task.pid, wanted):
        return result
    ptrace.set_result(task.tid, -errno.EDEADLK)
    return -errno.EDEADLK


def _requested_range(task: Task, arguments: Entry, status: os.stat_result) -> LockedRange:
    descriptor, command = as_int(arguments[0]), as_int(arguments[1])
    kind, whence, start, length, _ = _FLOCK.unpack(ptrace.read(task.tid, arguments[2], _FLOCK.size))
    if whence != os.SEEK_SET:
        start += status.st_size if whence == os.SEEK_END else procfs.position_of(task.tid, descriptor)
    first, last = (start + length, start - 1) if length < 0 else (start, start + length - 1 if length else sys.maxsize)
    return LockedRange(
        status.st_ino, kind == fcntl.F_WRLCK, first, last, belongs_to_a_process=command == fcntl.F_SETLKW
    )


def _would_deadlock(tracer: Tracer, pid: int, wanted: LockedRange) -> bool:
    """Whether a process that has the wanted range waits, directly or through others, for this process."""
    stopped = (task for task in tracer.tasks.values() if task.stopped is Step.WAIT_FOR_LOCK)
    waiting = [
        (task.pid, task.wanted_range)
        for task in stopped
        if task.wanted_range and task.wanted_range.belongs_to_a_process
    ]
    if not waiting:
        return False
    held = {each: _ranges_of(each) for each in {pid, *(waiter for waiter, _ in waiting)}}
    requests, followed = [(pid, wanted)], set[int]()
    for asker, request in requests:
        owners = {each for each, ranges in held.items() if each != asker and any(map(request.conflicts_with, ranges))}
        if pid in owners:
            return True
        requests += [each for each in waiting if each[0] in owners - followed]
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
