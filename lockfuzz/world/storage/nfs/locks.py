"""Decides which file locks conflict with each other on NFS.

The real kernel still keeps the locks, and so knows when each ends. This module adds what NFS does differently: the
server treats a `flock` as a byte-range lock, some locks never leave their machine, and a machine that is cut off can
lose its locks.
"""

import errno
import fcntl
from collections.abc import Iterator
from typing import NamedTuple

from lockfuzz.data.ranges import END, extent_in_proc, span_of
from lockfuzz.world.file_calls import FileCall, Perform, Running
from lockfuzz.world.intercept.record_locks import requested_range
from lockfuzz.world.intercept.table import FLOCK_STRUCT
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.state.tasks import run_with
from lockfuzz.world.storage.nfs.client import Client, Openers
from lockfuzz.world.storage.nfs.server import Attributes, Handle


class NfsLock(NamedTuple):
    """A lock that a machine holds or asks for on a range of a file's bytes."""

    client: Client
    handle: Handle
    kind: str  # FLOCK, POSIX or OFDLCK, as /proc names it.
    owner: int  # A PID for a POSIX lock, and a descriptor for the other kinds.
    is_exclusive: bool
    first: int = 0
    last: int = END

    @property
    def kind_and_extent(self) -> tuple[str, bool, int, int]:
        return self.kind, self.is_exclusive, self.first, self.last

    def overlaps(self, other: "NfsLock") -> bool:
        return self.handle == other.handle and self.first <= other.last and other.first <= self.last

    def has_the_owner_of(self, other: "NfsLock") -> bool:
        return (self.client, self.kind, self.owner) == (other.client, other.kind, other.owner)


class LockManager:
    """Corrects the real kernel's answers to requests for locks, so that they are the answers of an NFS mount."""

    def __init__(self, openers: Openers, *, has_locks: bool) -> None:
        self._openers, self._has_locks = openers, has_locks
        # Locks that NFS would grant and the local kernel refused. Each lasts until its descriptor here is closed.
        self.unknown_to_the_kernel: dict[NfsLock, int] = {}

    def is_local(self, file: Attributes) -> bool:
        """Returns whether locks on the file stay on their own machine, and never reach the server."""
        return file.is_a_folder or not self._has_locks

    def forget_the_closed(self) -> None:
        self.unknown_to_the_kernel = {
            lock: descriptor
            for lock, descriptor in self.unknown_to_the_kernel.items()
            if any((client, number) == (lock.client, descriptor) for client, _, number in self._openers(lock.handle))
        }

    def run(self, call: FileCall, perform: Perform, client: Client, file: Attributes) -> Running:
        request = _request(call, client, file)
        if call.request.unlocks:
            self._drop(request)
            client.lost_locks.discard(file.handle)
            return (yield from perform(call))
        rivals = self._rivals(request, call)
        seen = [each for each in rivals if self._is_visible_to(each, request, is_local=self.is_local(file))]
        if call.request.tests_a_lock:
            if (result := (yield from perform(call))) >= 0:
                _answer_getlk(call, seen)
            call.truth = self._why_unseen(file) if rivals and not seen else ""
            return result
        for cut_off in [each for each in seen if each.client.is_cut_off and each.client is not client]:
            cut_off.client.lost_locks.add(file.handle)
            seen.remove(cut_off)
        if any(not _is_the_same_sort(each, request) or each in self.unknown_to_the_kernel for each in seen):
            # NFS would refuse this lock, but the local kernel might grant it, so the call runs on descriptor -1.
            yield from run_with(call.task.tid, 0, -1, call.arguments)
            ptrace.set_result(call.task.tid, -errno.EAGAIN)
            call.inode = file.handle.inode
            return -errno.EAGAIN
        result = yield from perform(call)
        if result in (-errno.EAGAIN, -errno.EACCES) and rivals and not seen:
            self._drop(request)
            self.unknown_to_the_kernel[request] = as_int(call.arguments[0])
            ptrace.set_result(call.task.tid, result := 0)
        if result >= 0 and rivals:
            call.truth = self._why_unseen(file)
        return result

    def _why_unseen(self, file: Attributes) -> str:
        if file.is_a_folder:
            return "another machine holds the lock too, since a lock on a folder is local"
        if not self._has_locks:
            return "another machine holds the lock too, since the mount is nolock"
        return "another machine held the lock, and was cut off for longer than its lease"

    def _drop(self, request: NfsLock) -> None:
        for each in list(self.unknown_to_the_kernel):
            if each.has_the_owner_of(request) and each.overlaps(request):
                del self.unknown_to_the_kernel[each]

    def _is_visible_to(self, held: NfsLock, request: NfsLock, *, is_local: bool) -> bool:
        if is_local:
            return held.client is request.client and _is_the_same_sort(held, request)
        return held.handle not in held.client.lost_locks

    def _rivals(self, request: NfsLock, call: FileCall) -> list[NfsLock]:
        """Returns the locks of other owners that conflict with the request, including any that NFS would overlook."""
        # /proc shows the caller's own locks again under each duplicate of its descriptor.
        own = {each.kind_and_extent for each in _locks_on_descriptor(request, call.task.pid, as_int(call.arguments[0]))}
        held = list(self.unknown_to_the_kernel)
        for client, pid, descriptor in self._openers(request.handle):
            for each in _locks_on_descriptor(request._replace(client=client), pid, descriptor):
                is_a_copy = client is request.client and each.kind == request.kind != "POSIX"
                if not (is_a_copy and each.kind_and_extent in own):
                    held.append(each)
        others = (each for each in held if each.overlaps(request) and not each.has_the_owner_of(request))
        return [each for each in others if each.is_exclusive or request.is_exclusive]


def _is_the_same_sort(first: NfsLock, second: NfsLock) -> bool:
    """Returns whether both locks are flocks or both are record locks. Only then can they conflict on a local disk."""
    return (first.kind == "FLOCK") == (second.kind == "FLOCK")


def _request(call: FileCall, client: Client, file: Attributes) -> NfsLock:
    descriptor = as_int(call.arguments[0])
    if call.name == "flock":
        return NfsLock(client, file.handle, "FLOCK", descriptor, call.request.is_exclusive)
    wanted = requested_range(call, file.status)
    kind, owner = ("OFDLCK", descriptor) if call.request.locks_its_open_file else ("POSIX", call.task.pid)
    return NfsLock(client, file.handle, kind, owner, wanted.is_exclusive, wanted.first, wanted.last)


def _locks_on_descriptor(like: NfsLock, pid: int, descriptor: int) -> Iterator[NfsLock]:
    """/proc does not give a lock's client or handle, so those are copied from `like`."""
    for kind, _, extent in procfs.locks(pid, descriptor):
        yield NfsLock(like.client, like.handle, kind, pid if kind == "POSIX" else descriptor, *extent_in_proc(extent))


def _answer_getlk(call: FileCall, seen: list[NfsLock]) -> None:
    """The PID in the answer is left as it is, since a holder on another machine has no PID on this one."""
    tid, address = call.task.tid, call.arguments[2]
    _, whence, start, length, pid = FLOCK_STRUCT.unpack(ptrace.read(tid, address, FLOCK_STRUCT.size))
    answer = fcntl.F_UNLCK, whence, start, length, pid
    if seen:
        answer = *span_of(seen[0].is_exclusive, seen[0].first, seen[0].last), pid
    ptrace.write(tid, address, FLOCK_STRUCT.pack(*answer))
