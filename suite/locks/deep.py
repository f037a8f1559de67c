"""Locks whose bugs need many steps or a counter, and sound ones with many states."""

import fcntl
import os
import secrets
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path


class CountsItsRefusals:
    """Broken: after finding the marker empty three times in a row, it takes the marker's maker for dead."""

    def __init__(self, path):
        self.marker, self.empty = f"{path}.marker", 0

    def acquire(self):
        is_empty = False
        with suppress(FileNotFoundError):
            is_empty = not os.path.getsize(self.marker)
        self.empty = self.empty + 1 if is_empty else 0
        if self.empty == 3:
            self.release()
        try:
            descriptor = os.open(self.marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return False
        os.write(descriptor, b"taken")
        os.close(descriptor)
        return True

    def release(self):
        with suppress(FileNotFoundError):
            os.unlink(self.marker)


class WearsOut:
    """Broken: each hold adds a byte to the lock file, and the release of the third removes the file."""

    def __init__(self, path):
        self.file = f"{path}.lock"

    def acquire(self):
        self.descriptor = os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self.descriptor)
            return False
        os.write(self.descriptor, b".")
        return True

    def release(self):
        if os.fstat(self.descriptor).st_size >= 3:
            Path(self.file).unlink(missing_ok=True)
        os.close(self.descriptor)


class Seats:
    """Sound: a semaphore whose contenders sit down first, and then count who else is seated and alive."""

    capacity = 3

    def __init__(self, path):
        self.room = Path(f"{path}.room")

    def acquire(self):
        self.room.mkdir(exist_ok=True)
        self.seat = self.room / f"{os.getpid()}.{secrets.token_hex(8)}"
        self.seat.symlink_to("seated")
        pids = {int(name.split(".")[0]) for name in os.listdir(self.room)} - {os.getpid()}
        if sum(os.path.exists(f"/proc/{pid}") for pid in sorted(pids)) < self.capacity:
            return True
        self.release()
        return False

    def release(self):
        self.seat.unlink()


class FencedInSQLite:
    """Sound: each lease has a higher term, and a write counts only if its term is still the latest."""

    lease_seconds = 20

    @staticmethod
    def prepare(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript("create table job as select 0 as term, '' as holder, 0 as ends, 0 as done")

    def __init__(self, path):
        self.database = sqlite3.connect(path, timeout=0, isolation_level=None)

    def ask(self, statement, *values):
        while True:
            with suppress(sqlite3.OperationalError):
                return self.database.execute(statement, values).fetchall()
            time.sleep(0.5)

    def acquire(self):
        name, now = secrets.token_hex(8), time.time()
        taking = "update job set term = term + 1, holder = ?, ends = ? where ends <= ? returning term"
        for (term,) in self.ask(taking, name, now + self.lease_seconds, now):
            self.name, self.term = name, term
            return True
        return False

    def release(self):
        self.ask("update job set ends = 0 where holder = ?", self.name)

    def work(self):
        [(done,)] = self.ask("select done from job")
        return bool(self.ask("update job set done = ? where term = ? returning done", done + 1, self.term))

    @staticmethod
    def verify(path, done, begun):
        with closing(sqlite3.connect(path)) as database:
            assert done <= database.execute("select done from job").fetchone()[0] <= begun, "a job was lost"


class ReusesItsToken(FencedInSQLite):
    """Broken: a release starts the terms again, so a later holder gets the term of one that is still paused."""

    def release(self):
        self.ask("update job set ends = 0, term = 0 where holder = ?", self.name)


class ReleasesWithoutItsMutex:
    """Broken: one thread can join a hold that the other has just decided to end."""

    holder_is = "process"
    promises = ("thread", "preempt")

    def __init__(self, path):
        self.path, self.mutex, self.holders, self.file = f"{path}.lock", threading.Lock(), [], None

    def acquire(self):
        with self.mutex:
            if not self.file:
                file = open(self.path, "a")  # noqa: SIM115
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
                self.file = file
            self.holders.append(None)
        return True

    def release(self):
        with self.mutex:
            self.holders.pop()
            is_the_last = not self.holders
        if is_the_last:
            self.file = None


class PoliteAtFirst:
    """Sound: once anybody has held it, a process gets it only from its own third try on."""

    def __init__(self, path):
        self.path, self.tries = f"{path}.lock", 0

    def acquire(self):
        self.file = open(self.path, "a")  # noqa: SIM115
        self.tries += 1
        with suppress(BlockingIOError):
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.tries > 2 or not os.path.getsize(self.path):
                self.file.truncate(1)
                return True
        self.file.close()
        return False

    def release(self):
        self.file.close()
