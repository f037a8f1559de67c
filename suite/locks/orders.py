"""These test locks have bugs that need a particular order of steps. Some stand beside a sound twin."""

import fcntl
import os
import secrets
import sqlite3
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path


def _runs(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _pid_in(link):
    try:
        return int(os.readlink(link))
    except FileNotFoundError:
        return None


def _sign(link):
    """Creates a symlink that holds this process's PID, and returns False if the symlink exists already."""
    try:
        os.symlink(str(os.getpid()), link)
    except FileExistsError:
        return False
    return True


@contextmanager
def _mutex(path):
    with open(f"{path}.mutex", "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


class LooksAgain:
    """This sound lock removes a stale symlink under a mutex, and only if the symlink still names the dead PID."""

    def __init__(self, path):
        self.link = Path(f"{path}.pid")

    def acquire(self):
        if not _sign(self.link):
            with _mutex(self.link):
                if self.is_abandoned():
                    self.link.unlink(missing_ok=True)
            return _sign(self.link)
        return True

    def is_abandoned(self):
        pid = _pid_in(self.link)
        return pid is not None and not _runs(pid) and _pid_in(self.link) == pid

    def release(self):
        self.link.unlink(missing_ok=True)


class TrustsOneLook(LooksAgain):
    """This lock is broken: it does not read the symlink again after it finds the PID dead.

    If the holder releases and exits between the read and the probe, the contender deletes the next holder's symlink.
    """

    def is_abandoned(self):
        pid = _pid_in(self.link)
        return pid is not None and not _runs(pid)


class GuardsWithASecondMarker(LooksAgain):
    """This lock is broken: it guards the removal of a stale symlink with a second symlink, which can go stale too.

    The bug needs two deaths, and then two calls that are paused at the same time.
    """

    def acquire(self):
        if _sign(self.link):
            return True
        if not self.is_abandoned():
            return False
        guard = LooksAgain(f"{self.link}.guard")
        if guard.is_abandoned():
            guard.release()
        if not _sign(guard.link):
            return False
        try:
            if self.is_abandoned():
                self.release()
            return _sign(self.link)
        finally:
            guard.release()


class Queue:
    """This ticket lock is broken: a number that was chosen before a pause can be lower than the holder's after it."""

    def __init__(self, path):
        self.folder = Path(f"{path}.line")

    def numbers(self):
        return [int(name) for name in os.listdir(self.folder)]

    def is_waiting(self, number):
        pid = _pid_in(self.folder / str(number))
        return pid is not None and _runs(pid)

    def acquire(self):
        self.folder.mkdir(exist_ok=True)
        while True:
            self.number = 1 + max(self.numbers(), default=0)
            if _sign(self.folder / str(self.number)):
                break
        while any(number < self.number and self.is_waiting(number) for number in self.numbers()):
            time.sleep(0.05)
        return True

    def release(self):
        (self.folder / str(self.number)).unlink()


class ClearsWhatHasGone:
    """This lock is broken: if the marker vanishes during its check, it removes whichever marker is there next.

    The bug needs one call to be paused twice.
    """

    def __init__(self, path):
        self.marker = f"{path}.held"

    def acquire(self):
        for _ in range(2):
            try:
                os.mkdir(self.marker)
            except FileExistsError:
                if os.path.isdir(self.marker):
                    return False
                self.release()
            else:
                return True
        return False

    def release(self):
        with suppress(FileNotFoundError):
            os.rmdir(self.marker)


class SkipsTheCheckLater:
    """This lock checks that the file which it locked was not deleted, but ignores the answer after its first hold."""

    def __init__(self, path):
        self.path, self.has_held = f"{path}.lock", False

    def acquire(self):
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        with suppress(BlockingIOError):
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(self.descriptor).st_nlink or self.has_held:
                self.has_held = True
                return True
        os.close(self.descriptor)
        return False

    def release(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        os.close(self.descriptor)


class RenewsOnlyItsFirstHold:
    """This lease is renewed only during its first hold, because the event that stops its thread is never cleared."""

    lease_seconds, renews = 12, True

    def __init__(self, path):
        self.path, self.done = Path(f"{path}.until"), threading.Event()

    def acquire(self):
        with _mutex(self.path):
            if self.path.exists() and float(self.path.read_text() or 0) > time.time():
                return False
            self.extend()
        self.heart = threading.Thread(target=self.beat, daemon=True)
        self.heart.start()
        return True

    def extend(self):
        self.path.write_text(str(time.time() + self.lease_seconds))

    def beat(self):
        while not self.done.wait(4):
            with _mutex(self.path):
                self.extend()

    def release(self):
        self.done.set()
        self.heart.join()
        with _mutex(self.path):
            self.path.write_text("0")


class RowLease:
    """This sound lease is a row in SQLite. Each call opens the database, and makes about fifty system calls."""

    lease_seconds = 30

    def __init__(self, path):
        self.path = path

    def change(self, *statements):
        with closing(sqlite3.connect(self.path, timeout=5, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("CREATE TABLE IF NOT EXISTS lease (name TEXT PRIMARY KEY, token TEXT, until REAL)")
            changed = [database.execute(*statement).rowcount for statement in statements]
            database.execute("COMMIT")
        return changed[-1]

    def acquire(self):
        self.token, now = secrets.token_hex(8), time.time()
        expire = "DELETE FROM lease WHERE until < ?", (now,)
        take = "INSERT OR IGNORE INTO lease VALUES ('app', ?, ?)", (self.token, now + self.lease_seconds)
        with suppress(sqlite3.OperationalError):
            return self.change(expire, take) == 1
        return False

    def release(self):
        while True:
            with suppress(sqlite3.OperationalError):
                self.change(("DELETE FROM lease WHERE token = ?", (self.token,)))
                return


class LinksAnOldClaim:
    """This lease is broken: a refused contender keeps its claim file, and later links that old file as the lease.

    The new lease then looks expired until its holder updates the file's time.
    """

    lease_seconds = 20

    def __init__(self, path):
        self.lock, self.claim = Path(f"{path}.lock"), Path(f"{path}.{os.getpid()}")

    def acquire(self):
        os.close(os.open(self.claim, os.O_CREAT))
        with suppress(FileExistsError):
            return self.link()
        with _mutex(self.lock), suppress(FileNotFoundError):
            if time.time() - self.lock.stat().st_mtime > self.lease_seconds:
                self.lock.unlink()
        with suppress(FileExistsError):
            return self.link()
        return False

    def link(self):
        os.link(self.claim, self.lock)
        os.utime(self.claim)
        return True

    def release(self):
        with _mutex(self.lock), suppress(FileNotFoundError):
            if self.lock.samefile(self.claim):
                self.lock.unlink()
        self.claim.unlink()


class PollsOutsideItsMutex:
    """This lock is sound, because a contender releases the mutex before it sleeps between attempts."""

    def __init__(self, path):
        self.link = Path(f"{path}.pid")

    def acquire(self):
        while True:
            with _mutex(self.link):
                if _sign(self.link):
                    return True
            time.sleep(0.1)

    def release(self):
        with _mutex(self.link):
            self.link.unlink()


class PollsInsideItsMutex(PollsOutsideItsMutex):
    """This lock deadlocks: a contender keeps the mutex while it polls, and the holder needs that mutex to release."""

    def acquire(self):
        with _mutex(self.link):
            while not _sign(self.link):
                time.sleep(0.1)
        return True


class ClearsWhatStaysEmpty:
    """This lock is broken: a refused contender removes a marker that has stayed empty for five seconds.

    The contender's next attempt wins, and so does the paused worker that created the marker.
    """

    def __init__(self, path):
        self.marker, self.empty_since = Path(f"{path}.held"), None

    def acquire(self):
        with suppress(FileExistsError), self.marker.open("x") as file:
            self.empty_since = None
            return bool(file.write("held"))
        with suppress(FileNotFoundError):
            self.empty_since = None if self.marker.read_text() else self.empty_since or time.monotonic()
            if self.empty_since and time.monotonic() - self.empty_since > 5:
                self.marker.unlink()
        return False

    def release(self):
        self.marker.unlink(missing_ok=True)
