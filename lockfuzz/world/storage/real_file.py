"""A regular file of the sandbox that the supervisor itself has open, and so can still reach once it has no name."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager


class RealFile:
    def __init__(self, path: str) -> None:
        """It is opened to read and write, whatever its mode."""
        mode = stat.S_IMODE(os.stat(path).st_mode)
        is_open_to_us = os.access(path, os.R_OK | os.W_OK)
        if not is_open_to_us:
            os.chmod(path, mode | stat.S_IRUSR | stat.S_IWUSR)
        self._descriptor = os.open(path, os.O_RDWR)
        if not is_open_to_us:
            os.chmod(path, mode)
        self.path = f"/proc/self/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)

    def link_to(self, path: str) -> None:
        """Give the file one more name. Python follows the link in /proc only if it is also given a descriptor."""
        os.link(self.path, path, src_dir_fd=self._descriptor, follow_symlinks=True)

    def content(self) -> bytes:
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)

    def write(self, offset: int, data: bytes) -> None:
        os.pwrite(self._descriptor, data, offset)

    def replace_content(self, content: bytes) -> None:
        self.write(0, content)
        os.ftruncate(self._descriptor, len(content))

    @contextmanager
    def showing(self, content: bytes) -> Iterator[None]:
        """The file has this content meanwhile. Afterwards it is as it was, whatever has been written to it."""
        status, real = os.fstat(self._descriptor), self.content()
        self.replace_content(content)
        try:
            yield
        finally:
            self.replace_content(real)
            os.utime(self._descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
