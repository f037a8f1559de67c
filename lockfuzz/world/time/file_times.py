"""Keeps the virtual times of files, by inode. The kernel stamps real times, so each `stat` is rewritten from these."""

import os
import struct
import time
from collections.abc import Callable

from lockfuzz.data.exchange import KEPT, NOW

_SECOND = 10**9
_DAY = 86400 * _SECOND
# The offsets of the inode and of the access, change and modification times, in a struct stat and in a struct statx.
_STAT_LAYOUT = (8, 72, 104, 88)
_STATX_LAYOUT = (32, 64, 96, 112)
_STATX_BIRTH = 80
STAT_BYTES = 128


class FileTimes:
    def __init__(self, stamp: Callable[[], int], set_up_since: int, set_up_at: int, *, is_still: bool) -> None:
        """`stamp` gives the time for a change. On a still clock, files from `set_up_since` on seem made `set_up_at`."""
        self._stamp, self._is_still = stamp, is_still
        self._set_up_since, self._set_up_at = set_up_since, set_up_at
        self._born: dict[int, int] = {}
        self._accessed: dict[int, int] = {}
        self._modified: dict[int, int] = {}
        self._changed: dict[int, int] = {}

    def knows(self, inode: int) -> bool:
        """Returns whether this schedule has created or changed the file."""
        return inode in self._changed

    def last_modified(self, inode: int) -> int | None:
        return self._modified.get(inode)

    def birth_and_change(self, inode: int) -> tuple[int, int]:
        """A time from before the schedule began is given as 0."""
        return self._born.get(inode, 0), self._changed.get(inode, 0)

    def created(self, inode: int, at: int | None = None) -> None:
        stamp = self._stamp() if at is None else at
        self._born[inode] = self._accessed[inode] = self._modified[inode] = self._changed[inode] = stamp

    def modified(self, inode: int) -> None:
        self._modified[inode] = self._changed[inode] = self._stamp()

    def changed(self, inode: int) -> None:
        self._changed[inode] = self._stamp()

    def set_times(self, inode: int, given: tuple[int, ...]) -> None:
        """Takes the access and modification times of a `utime` system call."""
        self.changed(inode)
        for times, moment in zip((self._accessed, self._modified), given, strict=True):
            if moment != KEPT:
                times[inode] = self._changed[inode] if moment == NOW else moment

    def copy_times(self, old: int, new: int) -> None:
        for times in (self._born, self._accessed, self._modified, self._changed):
            times.pop(new, None)
            if old in times:
                times[new] = times[old]

    def was_read(self, before: os.stat_result, now: int) -> None:
        """Updates a file's access time by the rules of `relatime`, which is Linux's default."""
        if self.knows(inode := before.st_ino):
            accessed = self._accessed.get(inode, before.st_atime_ns)
            last_change = max(self._modified.get(inode, before.st_mtime_ns), self._changed[inode])
            self._accessed[inode] = now if accessed <= max(last_change, now - _DAY) else accessed

    def shown_at_the_start(self, modified: int) -> tuple[int, int]:
        """Returns the modification and change times that a still clock shows for a file that no worker has changed.

        Their real times tell when the sandbox was last reset, unless the target's `prepare` has set one on purpose.
        """
        is_by_chance = self._set_up_since <= modified <= time.time_ns() + _SECOND
        return self._set_up_at if is_by_chance else modified, self._set_up_at

    def restamp(self, buffer: bytes, *, statx: bool) -> bytes:
        """Returns a copy of a `stat` or `statx` result in which virtual times replace the file's real times."""
        inode_at, accessed_at, changed_at, modified_at = _STATX_LAYOUT if statx else _STAT_LAYOUT
        inode = struct.unpack_from("Q", buffer, inode_at)[0]
        result, modified, changed = bytearray(buffer), None, None
        if self._is_still:
            seconds, nanoseconds = struct.unpack_from("qI", buffer, modified_at)
            modified, changed = self.shown_at_the_start(seconds * _SECOND + nanoseconds)
        for offset, moment in (
            (accessed_at, self._accessed.get(inode)),
            (modified_at, self._modified.get(inode, modified)),
            (changed_at, self._changed.get(inode, changed)),
            (_STATX_BIRTH, self._born.get(inode) if statx else None),
        ):
            if moment is not None:
                struct.pack_into("qq", result, offset, *divmod(moment, _SECOND))
        return bytes(result)
