"""The kernel's rules for record locks: which ranges conflict, how they merge, and when a wait is a deadlock."""

import fcntl
import os
import sys
from collections.abc import Collection, Hashable
from functools import lru_cache
from typing import NamedTuple

from lockfuzz.data.exchange import Span

END = sys.maxsize  # The last byte of a lock that grows with its file.


class LockOwner(NamedTuple):
    """A process, or one of its open files if `open_file` is given."""

    process: Hashable
    open_file: int | None = None


class LockedRange(NamedTuple):
    owner: LockOwner
    inode: int
    is_exclusive: bool
    first: int = 0
    last: int = END

    def overlaps(self, other: "LockedRange") -> bool:
        return self.inode == other.inode and self.first <= other.last and other.first <= self.last

    def conflicts_with(self, other: "LockedRange") -> bool:
        return self.owner != other.owner and (self.is_exclusive or other.is_exclusive) and self.overlaps(other)


def bytes_of(span: Span, position: int, size: int) -> tuple[int, int]:
    """Returns the first and last byte that a `struct flock` means, for an open file at `position` with `size` bytes."""
    start = span.start + {os.SEEK_CUR: position, os.SEEK_END: size}.get(span.whence, 0)
    if span.length < 0:
        return start + span.length, start - 1
    return start, start + span.length - 1 if span.length else END


def extent_in_proc(text: str) -> tuple[bool, int, int]:
    """Reads an extent such as "WRITE 0 EOF". Returns whether the lock is exclusive, and its first and last byte."""
    mode, first, last = text.split()
    return mode == "WRITE", int(first), END if last == "EOF" else int(last)


def span_of(is_exclusive: bool, first: int, last: int) -> Span:
    return Span(
        fcntl.F_WRLCK if is_exclusive else fcntl.F_RDLCK, os.SEEK_SET, first, 0 if last == END else last - first + 1
    )


@lru_cache(maxsize=1024)
def without(held: frozenset[LockedRange], gap: LockedRange) -> frozenset[LockedRange]:
    """Returns the locks that are left when the owner of `gap` unlocks its bytes."""
    left = set()
    for each in held:
        if each.owner != gap.owner or not each.overlaps(gap):
            left.add(each)
            continue
        if each.first < gap.first:
            left.add(each._replace(last=gap.first - 1))
        if each.last > gap.last:
            left.add(each._replace(first=gap.last + 1))
    return frozenset(left)


@lru_cache(maxsize=1024)
def with_lock(held: frozenset[LockedRange], new: LockedRange) -> frozenset[LockedRange]:
    """Returns the locks once `new` is granted. It absorbs its owner's locks of the same mode that it touches."""
    for each in held:
        if each[:3] == new[:3] and each.first <= new.last + 1 and new.first <= each.last + 1:
            new = new._replace(first=min(new.first, each.first), last=max(new.last, each.last))
    return without(held, new) | {new}


def would_deadlock(wanted: LockedRange, held: Collection[LockedRange], waiting: Collection[LockedRange]) -> bool:
    """Returns whether the owner of a conflicting lock waits, directly or through others, for the asking process.

    Like the kernel, this does not check a request for an open file's lock, and follows only the waits for locks that a
    process owns.
    """
    if wanted.owner.open_file is not None:
        return False
    requests, followed = [wanted], set[LockOwner]()
    for request in requests:
        blockers = (each.owner for each in held if each.conflicts_with(request))
        owners = {each for each in blockers if request is wanted or each.open_file is None}
        if wanted.owner in owners:
            return True
        requests += [each for each in waiting if each.owner in owners - followed]
        followed |= owners
    return False
