"""Locks whose bugs need a particular order of steps, each beside a sound one where there is one."""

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
    """Sound: under a mutex, it removes a link only if the link still names the PID that it found dead."""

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
    """The holder releases and exits between the look at the link and the probe, and its successor's link goes."""

    def is_abandoned(self):
        pid = _pid_in(self.link)
        return pid is not None and not _runs(pid)


class GuardsWithASecondMarker(LooksAgain):
    """Its guard can go stale as its marker can. That takes two deaths, and then two calls that are paused at once."""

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
    """A number that was chosen before a pause is drawn after it, when it is lower than the holder's."""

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
    """It takes a marker that has vanished for a broken one, and clears it. One call must be paused twice."""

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
    """It makes sure that the file which it locked is still there, but heeds the answer only on its first hold."""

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
    """The event that stops its heartbeat is never cleared."""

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
    """Sound: a lease in a row of a SQLite database. Each call opens the database, and makes some fifty system calls."""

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
    """A refusal leaves its claim behind. When that is linked later, the new lease looks old until it is touched."""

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
    """Sound: a contender lets go of the mutex before it sleeps."""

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
    """A contender keeps the mutex while it polls, and the holder needs that mutex to release."""

    def acquire(self):
        with _mutex(self.link):
            while not _sign(self.link):
                time.sleep(0.1)
        return True


class ClearsWhatStaysEmpty:
    """A refusal removes a marker that has stayed empty for a while. The next try wins beside the marker's maker."""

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
