"""Does for POSIX record locks what the kernel cannot, since no worker really sleeps on one or has a PID namespace."""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Generator, Iterator

from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, LockedRange, LockOwner, Step, Task
from lockfuzz.world.watchers import Tracer

FLOCK_STRUCT = struct.Struct("hhqqi4x")  # Its fields are the type, whence, the start, the length and a PID.
_PID_OFFSET = 24
_WITHOUT_SLEEPING = {fcntl.F_SETLKW: fcntl.F_SETLK, fcntl.F_OFD_SETLKW: fcntl.F_OFD_SETLK}


def try_to_lock(
    tracer: Tracer, task: Task, arguments: Entry, status: os.stat_result | None
) -> Generator[Step, int, int]:
    """Make a request that would sleep as one that does not. Return its result, which is EAGAIN if it is to wait."""
    command, wanted = as_int(arguments[1]), task.wanted_range
    changes: list[tuple[int, bytes | int]] = [(1, _WITHOUT_SLEEPING[command])]
    if wanted:  # A range that was counted from the end of the file does not move with that end.
        length = 0 if wanted.last == sys.maxsize else wanted.last - wanted.first + 1
        kind = fcntl.F_WRLCK if wanted.is_exclusive else fcntl.F_RDLCK
        changes.append((2, FLOCK_STRUCT.pack(kind, os.SEEK_SET, wanted.first, length, 0)))
    result = yield from run_as_ruled(task.tid, Ruling(arguments=tuple(changes)), arguments)
    # The kernel looks for a deadlock as a wait begins. A sleeper that nothing has woken does not look again.
    if result not in (-errno.EAGAIN, -errno.EACCES) or not status or wanted:
        return result
    task.wanted_range = wanted = requested_range(task, arguments, status)
    if not _would_deadlock(tracer, wanted):
        return result
    ptrace.set_result(task.tid, -errno.EDEADLK)
    return -errno.EDEADLK


def requested_range(task: Task, arguments: Entry, status: os.stat_result) -> LockedRange:
    descriptor, command = as_int(arguments[0]), as_int(arguments[1])
    kind, whence, start, length, _ = FLOCK_STRUCT.unpack(ptrace.read(task.tid, arguments[2], FLOCK_STRUCT.size))
    if whence != os.SEEK_SET:
        start += status.st_size if whence == os.SEEK_END else procfs.position_of(task.tid, descriptor)
    first, last = (start + length, start - 1) if length < 0 else (start, start + length - 1 if length else sys.maxsize)
    owner = LockOwner(task.pid, None if command == fcntl.F_SETLKW else descriptor)
    return LockedRange(owner, status.st_ino, kind == fcntl.F_WRLCK, first, last)


def _would_deadlock(tracer: Tracer, wanted: LockedRange) -> bool:
    """Whether the owner of a lock that is in the way waits, directly or through others, for the asking process.

    The kernel does not look when an open file asks, and follows only waits for the lock of a process.
    """
    stopped = (task for task in tracer.tasks.values() if task.stopped is Step.WAIT_FOR_LOCK)
    waiting = [task.wanted_range for task in stopped if task.wanted_range]
    if not waiting or wanted.owner.descriptor is not None:
        return False
    held = [each for owner in {wanted.owner, *(each.owner for each in waiting)} for each in _ranges_of(owner)]
    requests, followed = [wanted], set[LockOwner]()
    for request in requests:
        blockers = (each.owner for each in held if each.conflicts_with(request))
        owners = {each for each in blockers if request is wanted or each.descriptor is None}
        if wanted.owner in owners:
            return True
        requests += [each for each in waiting if each.owner in owners - followed]
        followed |= owners
    return False


def kind_and_start(tid: int, address: int) -> tuple[int, int]:
    kind, _, start, *_ = FLOCK_STRUCT.unpack(
        ptrace.read(tid, address, FLOCK_STRUCT.size).ljust(FLOCK_STRUCT.size, b"\0")
    )
    return kind, start


def hide_a_foreign_pid(recorder: Recorder, task: Task, address: int) -> None:
    """After F_GETLK, the kernel gives 0 for a holder in another PID namespace."""
    pid = FLOCK_STRUCT.unpack(ptrace.read(task.tid, address, FLOCK_STRUCT.size))[-1]
    if pid > 0 and not recorder.can_see(task, pid):
        ptrace.write(task.tid, address + _PID_OFFSET, bytes(4))


def _ranges_of(owner: LockOwner) -> Iterator[LockedRange]:
    for kind, inode, extent in procfs.locks(owner.pid, owner.descriptor):
        if kind == ("POSIX" if owner.descriptor is None else "OFDLCK"):
            mode, first, last = extent.split()
            yield LockedRange(owner, inode, mode == "WRITE", int(first), sys.maxsize if last == "EOF" else int(last))
