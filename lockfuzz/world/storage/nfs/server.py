"""Models the NFS server, whose files are the sandbox's real files."""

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
    """Identifies one file for good, even if the file system later gives its inode number to another file."""

    inode: int
    born: int


class Attributes(NamedTuple):
    """Holds what the server says about a file at one moment."""

    handle: Handle
    # This pair is the file's ctime and its link count. It differs after any change to the file.
    version: tuple[int, int]
    status: os.stat_result

    @property
    def handle_and_version(self) -> tuple[Handle, tuple[int, int]]:
        return self.handle, self.version

    @property
    def is_a_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


class Server:
    """Reads and changes the sandbox's real files as the NFS server would, with no cache in between."""

    def __init__(self, root: str, clock: Clock) -> None:
        self.root = root
        self._clock = clock

    def look(self, path: str) -> Attributes | None:
        """Returns the current attributes of the file at `path`, or None if there is no such file.

        A path in /proc leads to the file behind that descriptor. Any other symlink at the end of the path is not
        followed.
        """
        try:
            status = os.stat(path, follow_symlinks=path.startswith("/proc/"))
        except OSError:
            return None
        born, changed = self._clock.birth_and_change(status.st_ino)
        return Attributes(Handle(status.st_ino, born), (changed, status.st_nlink), status)

    def find(self, handle: Handle, likely: str) -> str:
        """Returns a current path of the file, or "" if the file has no name. The path `likely` is tried first."""
        if (found := self.look(likely)) and found.handle == handle:
            return likely
        paths = (path for path, status in walk(self.root).items() if status.st_ino == handle.inode)
        return next((path for path in paths if (found := self.look(path)) and found.handle == handle), "")

    def answers_to_stat(self, path: str) -> tuple[bytes, bytes]:
        """Returns the bytes that stat, and those that statx, would put into a worker's buffer for this file."""
        numbers, flags = NUMBERS[MACHINE], 0 if path.startswith("/proc/") else _AT_SYMLINK_NOFOLLOW
        plain, extended = ctypes.create_string_buffer(_STAT_BYTES), ctypes.create_string_buffer(_STATX_BYTES)
        libc.syscall(numbers["newfstatat"], _AT_FDCWD, os.fsencode(path), plain, flags)
        libc.syscall(numbers["statx"], _AT_FDCWD, os.fsencode(path), flags, _STATX_BASIC_AND_BIRTH, extended)
        return self._clock.restamp(plain.raw, statx=False), self._clock.restamp(extended.raw, statx=True)

    def stamp(self, handle: Handle) -> None:
        """Sets the file's modification time to the current time on the workers' virtual clock."""
        self._clock.modified(handle.inode)

    def rename(self, old: str, new: str) -> None:
        self._clock.changed(os.lstat(old).st_ino)
        os.rename(old, new)
        self._clock.modified(os.lstat(os.path.dirname(new)).st_ino)

    def remove(self, path: str) -> None:
        with suppress(OSError):  # Another machine may have removed the file first.
            self._clock.changed(os.lstat(path).st_ino)
            os.unlink(path)
            self._clock.modified(os.lstat(os.path.dirname(path)).st_ino)
