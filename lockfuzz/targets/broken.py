"""Defines small locks that each break one invariant on purpose, and the correct locks that they are derived from."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Flock:
    """A correct lock that takes a non-blocking flock on a file that is never deleted."""

    operation = fcntl.LOCK_EX | fcntl.LOCK_NB

    def __init__(self, path: str) -> None:
        self.path = path + ".lock"
        self.descriptor = -1

    def acquire(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.flock(descriptor, self.operation)
        except OSError as error:
            self.give_up(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.descriptor = descriptor
        return True

    def give_up(self, descriptor: int) -> None:
        """Closes the lock file after a failed attempt to lock it."""
        os.close(descriptor)

    def release(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)


class TimedLease:
    """A correct lease, kept as the holder's token in a file that is read and written only under a brief flock.

    The lease expires `lease_seconds` after the file was last modified.
    """

    lease_seconds = 30

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path) + ".lease"
        self.token = os.urandom(8).hex()

    @contextmanager
    def record(self) -> Iterator[tuple[int, str]]:
        """Locks the lease file, and yields its descriptor and the holder's token, which is empty if no lease runs."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            token = os.pread(descriptor, 16, 0).decode(errors="replace")
            yield (descriptor, token if time.time() < os.fstat(descriptor).st_mtime + self.lease_seconds else "")
        finally:
            os.close(descriptor)

    def acquire(self) -> bool:
        with self.record() as (descriptor, token):
            if not token:
                os.pwrite(descriptor, self.token.encode(), 0)
            return not token

    def release(self) -> None:
        with self.record() as (descriptor, token):
            if token == self.token:
                os.ftruncate(descriptor, 0)

    def held(self) -> bool:
        with self.record() as (_, token):
            return token == self.token


class UnlinksOnRelease(Flock):
    """Breaks `one-holder` by deleting its file on release.

    One worker can then lock the deleted file while another locks a new one.
    """

    def release(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        super().release()


class Shared(Flock):
    """Breaks `one-holder-per-inode` and `one-holder` by taking a shared flock instead of an exclusive one."""

    operation = fcntl.LOCK_SH | fcntl.LOCK_NB


class Uncounted(Flock):
    """Breaks `last-release` by not counting nested acquires. They succeed, but the first release unlocks."""

    reentrant = True

    def acquire(self) -> bool:
        return self.descriptor >= 0 or super().acquire()

    def release(self) -> None:
        if self.descriptor >= 0:
            super().release()


class Marker:
    """Breaks `frees-up` by using a folder as its lock. Nothing ever removes the folder of a holder that has died."""

    def __init__(self, path: str) -> None:
        self.path = path + ".lock"

    def acquire(self) -> bool:
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        return True

    def release(self) -> None:
        with suppress(FileNotFoundError):
            os.rmdir(self.path)


class OneReaderAtATime(Flock):
    """Breaks `readers-share` by taking the exclusive lock for a reader."""

    def acquire_shared(self) -> bool:
        return self.acquire()


class WholeFolder(Flock):
    """Breaks `independent` by using one lock file for all the resources in a folder."""

    def __init__(self, path: str) -> None:
        super().__init__(os.path.join(os.path.dirname(path), "folder"))


class Signed(Flock):
    """A correct lock whose holder writes its PID to the lock file, so that a refused worker can name the holder."""

    def acquire(self) -> bool:
        won = super().acquire()
        if won:
            self.sign()
        return won

    def sign(self) -> None:
        with open(self.path, "w") as file:
            file.write(f"{os.getpid()}\n")

    def holder(self) -> int | None:
        with suppress(OSError, ValueError), open(self.path) as file:
            return int(file.read())
        return None


class TrustsRecord(Signed):
    """Breaks `clean-calls`, because a refused worker raises if the holder has not written its PID yet."""

    def holder(self) -> int | None:
        with open(self.path) as file:
            return int(file.read())


class SignsFirst(Signed):
    """Breaks `names-holder` by writing its PID before it locks, so a refused worker overwrites the holder's PID."""

    def acquire(self) -> bool:
        self.sign()
        return super().acquire()


class Leaky(Flock):
    """Breaks `no-leak` by leaving the lock file open after each refused acquire."""

    def give_up(self, descriptor: int) -> None:
        pass


class Oblivious(TimedLease):
    """Breaks `knows-loss`, because `held` returns True without checking who has the lease."""

    def held(self) -> bool:
        return True


class Counter(Flock):
    """A correct lock that guards a number in a file, and updates the number by renaming a new file over the old one."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.data = path

    @staticmethod
    def read(path: str) -> int:
        with suppress(FileNotFoundError), open(path) as file:
            return int(file.read() or 0)
        return 0

    def work(self) -> None:
        with open(self.data + ".new", "w") as file:
            file.write(str(self.read(self.data) + 1))
        os.replace(self.data + ".new", self.data)

    @classmethod
    def verify(cls, path: str, done: int, begun: int) -> None:
        count = cls.read(path)
        assert done <= count <= begun, f"the count is {count}, after {done} done and {begun} begun"


class WritesInPlace(Counter):
    """Breaks `guarded-data`, because a holder that dies between emptying the file and writing it loses the count."""

    def work(self) -> None:
        count = self.read(self.data)
        with open(self.data, "w") as file:
            file.write(str(count + 1))
