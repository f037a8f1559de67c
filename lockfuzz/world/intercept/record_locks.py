"""Emulates the parts of POSIX record locks that the kernel cannot provide under lockfuzz.

No worker really sleeps on a lock, so the kernel cannot detect a deadlock. No worker really has its own PID namespace,
so the kernel would show it the PID of a holder in another container.
"""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Generator, Iterator

from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.constants import F_OFD_SETLK, F_OFD_SETLKW
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, LockedRange, LockOwner, Step, Task
from lockfuzz.world.watchers import Tracer

FLOCK_STRUCT = struct.Struct("hhqqi4x")  # A struct flock has the lock's type, whence, start, length and PID.
_PID_OFFSET = 24
_WITHOUT_SLEEPING = {fcntl.F_SETLKW: fcntl.F_SETLK, F_OFD_SETLKW: F_OFD_SETLK}


def try_to_lock(
    tracer: Tracer, task: Task, arguments: Entry, status: os.stat_result | None
) -> Generator[Step, int, int]:
    """Runs a blocking request for a record lock as a non-blocking one, and returns its result.

    The result is EAGAIN if the thread has to wait, and EDEADLK if waiting would be a deadlock.
    """
    command, wanted = as_int(arguments[1]), task.wanted_range
    changes: list[tuple[int, bytes | int]] = [(1, _WITHOUT_SLEEPING[command])]
    # A thread that was already waiting for the lock asks again for the same absolute range of bytes. Otherwise a range
    # given relative to the end of the file would move whenever the file's size changed.
    if wanted:
        length = 0 if wanted.last == sys.maxsize else wanted.last - wanted.first + 1
        kind = fcntl.F_WRLCK if wanted.is_exclusive else fcntl.F_RDLCK
        changes.append((2, FLOCK_STRUCT.pack(kind, os.SEEK_SET, wanted.first, length, 0)))
    result = yield from run_as_ruled(task.tid, Ruling(arguments=tuple(changes)), arguments)
    # The kernel checks for a deadlock only when a wait begins. So there is no check here if `wanted` is set, which
    # means that the thread was already waiting and is trying again.
    if result not in (-errno.EAGAIN, -errno.EACCES) or not status or wanted:
        return result
    task.wanted_range = wanted = requested_range(task, arguments, status)
    if not _would_deadlock(tracer, wanted):
        return result
    ptrace.set_result(task.tid, -errno.EDEADLK)
    return -errno.EDEADLK


def requested_range(task: Task, arguments: Entry, status: os.stat_result) -> LockedRange:
    """Returns the owner, the mode and the absolute range of bytes of the lock that an fcntl call asks for."""
    descriptor, command = as_int(arguments[0]), as_int(arguments[1])
    kind, whence, start, length, _ = FLOCK_STRUCT.unpack(ptrace.read(task.tid, arguments[2], FLOCK_STRUCT.size))
    if whence != os.SEEK_SET:
        start += status.st_size if whence == os.SEEK_END else procfs.position_of(task.tid, descriptor)
    if length < 0:
        first, last = start + length, start - 1
    elif length == 0:
        first, last = start, sys.maxsize
    else:
        first, last = start, start + length - 1
    owner = LockOwner(task.pid, None if command == fcntl.F_SETLKW else descriptor)
    return LockedRange(owner, status.st_ino, kind == fcntl.F_WRLCK, first, last)


def _would_deadlock(tracer: Tracer, wanted: LockedRange) -> bool:
    """Returns whether the owner of a conflicting lock waits, directly or through others, for the asking process.

    Like the kernel, this does not check a request for an open file description (OFD) lock, and follows only the waits
    for locks that a process owns.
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
    """Returns the lock's type and its start from a struct flock in the thread's memory."""
    kind, _, start, *_ = FLOCK_STRUCT.unpack(
        ptrace.read(tid, address, FLOCK_STRUCT.size).ljust(FLOCK_STRUCT.size, b"\0")
    )
    return kind, start


def hide_a_foreign_pid(recorder: Recorder, task: Task, address: int) -> None:
    """Sets the PID in an answer to F_GETLK to 0 if the holder is in another PID namespace, as the kernel would."""
    pid = FLOCK_STRUCT.unpack(ptrace.read(task.tid, address, FLOCK_STRUCT.size))[-1]
    if pid > 0 and not recorder.can_see(task, pid):
        ptrace.write(task.tid, address + _PID_OFFSET, bytes(4))


def _ranges_of(owner: LockOwner) -> Iterator[LockedRange]:
    for kind, inode, extent in procfs.locks(owner.pid, owner.descriptor):
        if kind == ("POSIX" if owner.descriptor is None else "OFDLCK"):
            mode, first, last = extent.split()
            yield LockedRange(owner, inode, mode == "WRITE", int(first), sys.maxsize if last == "EOF" else int(last))
