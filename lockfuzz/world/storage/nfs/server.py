"""What the server would say of a file. It is read from the sandbox's real files."""

import ctypes
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from lockfuzz.world.baseline import walk
from lockfuzz.world.clock import Clock
from lockfuzz.world.kernel.numbers import NUMBERS
from lockfuzz.world.kernel.ptrace import MACHINE, libc

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BASIC_AND_BIRTH = -100, 0x100, 0xFFF
_STAT_BYTES, _STATX_BYTES = 144 if MACHINE == "x86_64" else 128, 256


class Handle(NamedTuple):
    """It names one file for good, though the file system may give its inode to another later."""

    inode: int
    born: int


class Attributes(NamedTuple):
    handle: Handle
    version: tuple[int, int]  # It is different once the file has changed in any way.
    status: os.stat_result

    @property
    def is_a_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


class Server:
    def __init__(self, root: str, clock: Clock) -> None:
        self.root = root
        self._clock = clock

    def look(self, path: str) -> Attributes | None:
        """A path in /proc leads to the file behind that descriptor. Any other symlink is not followed."""
        try:
            status = os.stat(path, follow_symlinks=path.startswith("/proc/"))
        except OSError:
            return None
        born, changed = self._clock.birth_and_change(status.st_ino)
        return Attributes(Handle(status.st_ino, born), (changed, status.st_nlink), status)

    def find(self, handle: Handle, likely: str) -> str:
        """A path that leads to the file now, which is `likely` if that does. It is empty if the file has no name."""
        if (found := self.look(likely)) and found.handle == handle:
            return likely
        paths = (path for path, status in walk(self.root).items() if status.st_ino == handle.inode)
        return next((path for path in paths if (found := self.look(path)) and found.handle == handle), "")

    def answers_to_stat(self, path: str) -> tuple[bytes, bytes]:
        """What stat and statx would put into a worker's buffer now."""
        numbers, flags = NUMBERS[MACHINE], 0 if path.startswith("/proc/") else _AT_SYMLINK_NOFOLLOW
        plain, extended = ctypes.create_string_buffer(_STAT_BYTES), ctypes.create_string_buffer(_STATX_BYTES)
        libc.syscall(numbers["newfstatat"], _AT_FDCWD, os.fsencode(path), plain, flags)
        libc.syscall(numbers["statx"], _AT_FDCWD, os.fsencode(path), flags, _STATX_BASIC_AND_BIRTH, extended)
        return self._clock.restamp(plain.raw, statx=False), self._clock.restamp(extended.raw, statx=True)

    def stamp(self, handle: Handle) -> None:
        self._clock.modified(handle.inode)

    def rename(self, old: str, new: str) -> None:
        self._clock.changed(os.lstat(old).st_ino)
        os.rename(old, new)
        self._clock.modified(os.lstat(os.path.dirname(new)).st_ino)

    def remove(self, path: str) -> None:
        with suppress(OSError):  # Another machine may have removed it first.
            self._clock.changed(os.lstat(path).st_ino)
            os.unlink(path)
            self._clock.modified(os.lstat(os.path.dirname(path)).st_ino)
