"""Defines a correct and a broken lock for NFS, and another such pair for power cuts.

All four locks are correct on a local disk that never loses power.
"""

import fcntl
import os
from contextlib import suppress
from typing import ClassVar

from .broken import Counter, Flock


class NfsLock(Flock):
    """A lock that is correct on a default NFS mount. It flocks a file that is open for writing and is never deleted.

    The server decides who holds the lock, so no cached name or attribute matters. No lock of this kind can survive the
    mount option `nolock`, or a network partition that outlasts the NFS client's lease.
    """

    promises: ClassVar[set[str]] = {"nfs"}


class OnTheFolder(Flock):
    """Breaks `one-holder` on NFS by locking a folder. Other machines never see a lock on a folder."""

    promises: ClassVar[set[str]] = {"nfs"}

    def acquire(self) -> bool:
        os.makedirs(self.path, exist_ok=True)
        self.descriptor = os.open(self.path, os.O_RDONLY)
        with suppress(BlockingIOError):
            fcntl.flock(self.descriptor, self.operation)
            return True
        self.release()
        return False


class UnsyncedCounter(Counter):
    """Breaks `guarded-data` after a power cut, because it renames its new file before the content is on the disk."""

    promises: ClassVar[set[str]] = {"power-loss"}

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.data = os.path.realpath(path)

    @staticmethod
    def read(path: str) -> int:
        with suppress(FileNotFoundError), open(path) as file:
            return int(file.read())  # This raises for an empty file, which is what a power cut can leave.
        return 0

    def work(self) -> None:
        with open(self.data + ".new", "w") as file:
            file.write(str(self.read(self.data) + 1))
            file.flush()
            self.sync(file.fileno())
        os.replace(self.data + ".new", self.data)

    def sync(self, descriptor: int) -> None:
        pass  # The missing sync is this class's bug. `DurableCounter` syncs the new file here.


class DurableCounter(UnsyncedCounter):
    """A counter that survives a power cut. It syncs the new file before the rename, and the folder after the rename."""

    durable = True

    def work(self) -> None:
        super().work()
        folder = os.open(os.path.dirname(self.data), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def sync(self, descriptor: int) -> None:
        os.fsync(descriptor)
