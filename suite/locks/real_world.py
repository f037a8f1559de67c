"""These test locks depend on a detail of the kernel or of Python. Most sound ones have a broken twin beside them."""

import asyncio
import contextvars
import errno
import fcntl
import mmap
import os
import select
import sqlite3
import struct
import sys
import threading
import time
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from lockfuzz.targets.broken import Flock

_owner = contextvars.ContextVar("owner")


@contextmanager
def _mutex(path):
    with open(f"{path}.mutex", "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class Deadline:
    """This sound lease keeps its owner and its end time in a file."""

    lease_seconds = seconds = 20

    def __init__(self, path):
        self.path, self.name = Path(path), os.urandom(4).hex()

    def extend(self, seconds, *, may_take_over=False):
        with _mutex(self.path):
            owner, until = self.path.read_text().split() if self.path.exists() else ("", 0)
            if owner != self.name and not (may_take_over and float(until) < time.time()):
                return False
            self.path.with_suffix(".new").write_text(f"{self.name} {time.time() + seconds}")
            self.path.with_suffix(".new").replace(self.path)
            return True

    def acquire(self):
        return self.extend(self.seconds, may_take_over=True)

    def release(self):
        self.extend(-1)


class EndsTooSoon(Deadline):
    seconds = 18.5


class RenewedByAChild(Deadline):
    """This sound lease is renewed by a child process, which exits when its parent's end of a pipe closes."""

    def acquire(self):
        if not super().acquire():
            return False
        alive, self.pipe = os.pipe()
        if not (child := os.fork()):
            try:
                self.forget_the_parent()
                while not select.select([alive], [], [], 6)[0] and self.extend(self.seconds):
                    pass
            finally:
                os._exit(0)
        os.close(alive)
        self.child = child
        return True

    def forget_the_parent(self):
        os.close(self.pipe)

    def release(self):
        os.write(self.pipe, b".")
        os.waitpid(self.child, 0)
        os.close(self.pipe)
        super().release()


class RenewedByAnOrphan(RenewedByAChild):
    """This lease is broken: the child keeps the pipe open itself, and so renews for ever after its parent has died."""

    def forget_the_parent(self):
        pass


class MissesAnOutage(Deadline):
    """This lease keeps retrying while its renewals fail, and `held` says yes even after the lease has run out."""

    def acquire(self):
        self.renewed, self.done, self.is_lost = time.monotonic(), threading.Event(), False
        if won := super().acquire():
            self.thread = threading.Thread(target=self.renew, daemon=True)
            self.thread.start()
        return won

    def renew(self):
        while not self.done.wait(4) and self.held():
            with suppress(OSError):
                began = time.monotonic()
                self.is_lost |= not self.extend(self.seconds)
                self.renewed = began

    def held(self):
        return not self.is_lost

    def release(self):
        self.done.set()
        self.thread.join()
        super().release()


class NoticesAnOutage(MissesAnOutage):
    def held(self):
        self.is_lost |= time.monotonic() - self.renewed >= self.seconds
        return not self.is_lost


@asynccontextmanager
async def keeps_its_task(path):
    """Takes a flock, and requires that the same asyncio task enters and exits, as `async with` guarantees."""
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        token, task = _owner.set(path), asyncio.current_task()
        try:
            yield
        finally:
            _owner.reset(token)
            assert asyncio.current_task() is task


@asynccontextmanager
async def async_without_finally(path):
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    yield
    os.close(descriptor)


@contextmanager
def with_finally(path):
    with _mutex(path):
        yield


class LeavesOnlyAfterSuccess:
    def __init__(self, path):
        self.lock = Flock(path)

    def __enter__(self):
        if not self.lock.acquire():
            raise BlockingIOError

    def __exit__(self, kind, error, traceback):
        if kind is None:
            self.lock.release()


class ReadsThenWrites:
    """This sound lock upgrades a read lock to a write lock. If two try at once, the kernel gives one EDEADLK."""

    holder_is = "process"

    def __init__(self, path):
        self.path = path

    def acquire(self):
        self.file = open(self.path, "a+")  # noqa: SIM115
        fcntl.lockf(self.file, fcntl.LOCK_SH)
        try:
            fcntl.lockf(self.file, fcntl.LOCK_EX)
        except OSError as error:
            return self.after(error)
        return True

    def after(self, error):
        assert error.errno == errno.EDEADLK
        self.file.close()
        return False

    def release(self):
        self.file.close()


class IgnoresADeadlock(ReadsThenWrites):
    def after(self, error):
        self.file.close()
        raise error


class AsksWhoHolds(ReadsThenWrites):
    """This lock asks F_GETLK who holds it. A holder in another PID namespace is reported with PID 0."""

    def acquire(self):
        self.file = open(self.path, "a+")  # noqa: SIM115
        answer = fcntl.fcntl(self.file, fcntl.F_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        kind, *_, pid = struct.unpack("hhqqi4x", answer)
        if kind != fcntl.F_UNLCK and pid:
            self.file.close()
            return False
        # The bug is here: a holder whose PID is reported as 0 is taken for no holder, and the refusal is ignored.
        with suppress(BlockingIOError):
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True


class KeepsItsDescriptor(Flock):
    """This lock unlocks without closing its file. That is sound on a local disk, where an unlock cannot fail."""

    def acquire(self):
        if self.descriptor < 0:
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        with suppress(BlockingIOError):
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def release(self):
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)


class ComputesInAThread(Flock):
    def acquire(self):
        if won := super().acquire():
            threading.Thread(target=self.compute, daemon=True).start()
        return won

    def compute(self):
        while True:
            pass


class WritesALongLog(Flock):
    """This sound lock makes about two thousand system calls in its acquire, and never sleeps."""

    def acquire(self):
        if won := super().acquire():
            for number in range(2000):
                os.pwrite(self.descriptor, b"%4d" % number, 0)
        return won


class SpinsOnAFileThatStays:
    def __init__(self, path):
        self.path = Path(path)

    def acquire(self):
        self.path.touch()
        print("waiting for the marker to go")
        while self.path.exists():
            pass
        return True

    def release(self):
        pass


class Readers(Flock):
    """This sound lock admits many readers or one writer."""

    def acquire_shared(self):
        self.operation = fcntl.LOCK_SH | fcntl.LOCK_NB
        try:
            return self.acquire()
        finally:
            del self.operation


class ReadersThatQueue(Readers):
    """This lock is broken: its readers take the exclusive lock, so they cannot share."""

    def acquire_shared(self):
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        return True


class RowInWal:
    """This sound lease is a row in SQLite, which maps both the database and the index of its write-ahead log."""

    lease_seconds = 20
    only_its_own = "and owner = ?"

    def __init__(self, path):
        self.path, self.name = path, os.urandom(4).hex()

    @staticmethod
    def prepare(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript("pragma journal_mode = wal; create table lease as select '' owner, 0 until")

    def change(self, statement, *values):
        if "database" not in vars(self):
            self.database = sqlite3.connect(self.path, timeout=9999, isolation_level=None)
            self.database.execute("pragma mmap_size = 100000")
        return self.database.execute(statement, values).rowcount == 1

    def acquire(self):
        now = time.time()
        return self.change("update lease set owner = ?, until = ? where until < ?", self.name, now + 20, now)

    def release(self):
        self.change(f"update lease set until = 0 where 1 {self.only_its_own}", self.name)


class FreesAnyRowInWal(RowInWal):
    only_its_own = "or owner = ?"


class MapsItsDeadline:
    """This lease keeps its end time in a mapped file. It is broken: a late release frees a successor's lease too."""

    lease_seconds = 20

    def __init__(self, path):
        self.path = path

    def swap(self, until, *, only_if_over):
        with _mutex(self.path), open(self.path, "a+b") as file:
            file.truncate(16)
            with mmap.mmap(file.fileno(), 16) as memory:
                if only_if_over and float(memory[:].strip(b"\0") or 0) > time.time():
                    return False
                memory[:] = b"%16.3f" % until
                return True

    def acquire(self):
        return self.swap(time.time() + 20, only_if_over=True)

    def release(self):
        self.swap(0, only_if_over=False)


class ImportsLate(Flock):
    def acquire(self):
        sys.dont_write_bytecode = False
        sys.modules.pop("colorsys", None)
        __import__("colorsys")
        return super().acquire()
