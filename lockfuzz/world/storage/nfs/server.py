"""Models the NFS server, whose files are the sandbox's real files."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from lockfuzz.world.kernel.stat import raw_stat, raw_statx
from lockfuzz.world.sandbox.baseline import walk
from lockfuzz.world.storage.real_file import RealFile
from lockfuzz.world.time.clock import Clock


class Handle(NamedTuple):
    """Identifies one file for good, even if the file system later gives its inode number to another file."""

    inode: int
    born: int


class Attributes(NamedTuple):
    """What the server says about a file at one moment."""

    handle: Handle
    version: tuple[int, int]  # The ctime and the link count, which differ after any change to the file.
    status: os.stat_result

    @property
    def handle_and_version(self) -> tuple[Handle, tuple[int, int]]:
        return self.handle, self.version

    @property
    def is_a_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


class Server:
    def __init__(self, root: str, clock: Clock, version: int) -> None:
        self.root, self.clock, self.version = root, clock, version
        self.is_showing = False

    def look(self, path: str) -> Attributes | None:
        """A path in /proc leads to the file behind that descriptor. Any other symlink at its end is not followed."""
        try:
            status = os.stat(path, follow_symlinks=path.startswith("/proc/"))
        except OSError:
            return None
        born, changed = self.clock.files.birth_and_change(status.st_ino)
        return Attributes(Handle(status.st_ino, born), (changed, status.st_nlink), status)

    def find(self, handle: Handle, likely: str) -> str:
        """Returns a current path of the file, or "" if the file has no name. The path `likely` is tried first."""
        if (found := self.look(likely)) and found.handle == handle:
            return likely
        paths = (path for path, status in walk(self.root).items() if status.st_ino == handle.inode)
        return next((path for path in paths if (found := self.look(path)) and found.handle == handle), "")

    def answers_to_stat(self, path: str) -> tuple[bytes, bytes]:
        """Returns the bytes that stat, and those that statx, would put into a worker's buffer for this file."""
        follow, restamp = path.startswith("/proc/"), self.clock.files.restamp
        plain, extended = raw_stat(path, follow=follow)[1], raw_statx(path, follow=follow)
        return restamp(plain, statx=False), restamp(extended, statx=True)

    def is_stale(self, file: Attributes) -> bool:
        """A server of version 3 forgets a deleted file, and one of version 4 keeps it while it is open."""
        return self.version == 3 and not file.status.st_nlink

    @contextmanager
    def showing(self, file: RealFile, content: bytes) -> Iterator[None]:
        """Gives a file one machine's view as its content. Afterwards it has its former content and times again."""
        status, real = os.stat(file.path), file.content()
        file.replace_content(content)
        self.is_showing = True
        try:
            yield
        finally:
            self.is_showing = False
            file.replace_content(real)
            os.utime(file.path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def rename(self, old: str, new: str) -> None:
        self.clock.files.changed(os.lstat(old).st_ino)
        os.rename(old, new)
        self.clock.files.modified(os.lstat(os.path.dirname(new)).st_ino)

    def remove(self, path: str) -> None:
        with suppress(OSError):  # Another machine may have removed the file first.
            self.clock.files.changed(os.lstat(path).st_ino)
            os.unlink(path)
            self.clock.files.modified(os.lstat(os.path.dirname(path)).st_ino)
