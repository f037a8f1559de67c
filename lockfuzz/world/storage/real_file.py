"""Gives the supervisor access to a regular file of the sandbox, even after the file has been deleted."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from lockfuzz.data.constants import O_PATH
from lockfuzz.world.file_calls import FileCall


class RealFile:
    """Holds an O_PATH descriptor, and opens the file only for each access, since a file open to write cannot be run."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, O_PATH)
        self.path = f"/proc/self/fd/{self._descriptor}"

    def close(self) -> None:
        os.close(self._descriptor)

    def link_to(self, path: str) -> None:
        # Python follows the symlink in /proc only if `os.link` is also given a descriptor, such as `src_dir_fd`.
        os.link(self.path, path, src_dir_fd=self._descriptor, follow_symlinks=True)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        with self._opened(os.O_RDONLY) as descriptor:
            return os.pread(descriptor, length, offset)

    def content(self) -> bytes:
        return self.read(0, self.size())

    def written_by(self, call: FileCall, length: int) -> tuple[int, bytes]:
        """Returns the offset and the bytes of the write that `call` has just made."""
        offset = call.end_of_its_write(length, self.size()) - length
        return offset, self.read(offset, length)

    def write(self, offset: int, data: bytes) -> None:
        with self._opened(os.O_WRONLY) as descriptor:
            os.pwrite(descriptor, data, offset)

    def replace_content(self, content: bytes) -> None:
        with self._opened(os.O_WRONLY) as descriptor:
            os.pwrite(descriptor, content, 0)
            os.ftruncate(descriptor, len(content))

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        """Opens the file for the `with` block, even if the lock has removed the permission to read or write it."""
        try:
            descriptor = os.open(self.path, flags)
        except PermissionError:
            mode = stat.S_IMODE(os.fstat(self._descriptor).st_mode)
            os.chmod(self.path, mode | stat.S_IRUSR | stat.S_IWUSR)
            descriptor = os.open(self.path, flags)
            os.chmod(self.path, mode)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
