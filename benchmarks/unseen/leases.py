"""These locks run out after a fixed time, and keep their state in files or in SQLite."""

import fcntl
import json
import os
import sqlite3
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path


@contextmanager
def _guard(path, wait=False):
    with open(path + ".guard", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            entered = True
        except BlockingIOError:
            entered = False
        yield entered


def _load(path, default):
    try:
        return json.loads(Path(path).read_text())
    except FileNotFoundError:
        return default


def _save(path, value):
    draft = Path(f"{path}.{os.getpid()}.tmp")
    draft.write_text(json.dumps(value))
    os.replace(draft, path)


def _record(path):
    return _load(path, {"token": None, "expires": 0})


def _take(path, token, expires):
    with _guard(path) as entered:
        if not entered or _record(path)["expires"] > time.time():
            return False
        _save(path, {"token": token, "expires": expires})
        return True


def _give_back(path, token):
    with _guard(path, wait=True):
        if _record(path)["token"] == token:
            os.unlink(path)


def _try_sql(path, statement, values=(), timeout=0):
    """Run one statement as its own transaction, and return None if the database is busy."""
    with closing(sqlite3.connect(path, timeout=timeout, isolation_level=None)) as db:
        try:
            cursor = db.execute(statement, values)
            return {"rows": cursor.fetchall(), "changed": cursor.rowcount, "id": cursor.lastrowid}
        except sqlite3.OperationalError as error:
            if "locked" not in str(error):
                raise
            return None


def _sql(path, statement, values=()):
    while (result := _try_sql(path, statement, values, timeout=5)) is None:
        time.sleep(0.05)
    return result


class SchedulerLease:
    """A refused contender keeps its request for the next try, deadline included, so its lease can start out spent.

    A holds, and B is refused. Thirty-one seconds pass, and A releases. B acquires and records the deadline from its
    first try, which is already past. C acquires at once, while B's lease has only just begun.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.request = None
        self.token = None

    def acquire(self):
        if self.request is None:
            self.request = (uuid.uuid4().hex, time.time() + self.lease_seconds)
        token, expires = self.request
        if not _take(self.path, token, expires):
            return False
        self.token, self.request = token, None
        return True

    def release(self):
        _give_back(self.path, self.token)


class LeaderLease:
    """This lease is safe although it works out its deadline early and first looks at the record with no guard.

    The early look can only refuse, and the decision is made again under the guard. The deadline is a full lease after
    a moment within the call. Records appear whole, by a rename, and release compares its unique token and deletes
    under the same guard. A kill frees the guard, and the record runs out.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.token = None

    def acquire(self):
        now = time.time()
        if _record(self.path)["expires"] > now:
            return False
        token = uuid.uuid4().hex
        if not _take(self.path, token, now + self.lease_seconds):
            return False
        self.token = token
        return True

    def release(self):
        _give_back(self.path, self.token)


class BillingLease:
    """The fencing check and the write are separate steps, so a holder that has lost its lease can still write.

    A acquires, reads zero, passes the check and is paused before it renames the new value into place. The lease runs
    out. B acquires, counts to one and releases. A resumes, writes one and releases, so two updates are done and the
    count is one.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.token = None

    def acquire(self):
        token = uuid.uuid4().hex
        if not _take(self.path, token, time.time() + self.lease_seconds):
            return False
        self.token = token
        return True

    def release(self):
        _give_back(self.path, self.token)

    def work(self):
        value = _load(self.path + ".total", 0) + 1
        record = _record(self.path)
        if record["token"] != self.token or record["expires"] - time.time() < 5:
            return False
        _save(self.path + ".total", value)
        return True

    @staticmethod
    def verify(path, done, begun):
        assert done <= _load(path + ".total", 0) <= begun, "an update was lost"


class BatonLease:
    """This lease is safe although it acts on a listing that may be old and has no guard.

    There is exactly one baton file, and its name is the whole state. Every change is one rename from the name that
    was seen, which fails if the state has moved on. A holder's name is unique, so a late takeover or release cannot
    touch a successor. A kill leaves the baton free or under a deadline that passes.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.folder = Path(path)
        self.baton = None

    @staticmethod
    def prepare(path):
        os.mkdir(path)
        Path(path, "0_free").touch()

    def acquire(self):
        now = time.time()
        for name in os.listdir(self.folder):
            if float(name.partition("_")[0]) > now:
                continue
            mine = self.folder / f"{now + self.lease_seconds}_{uuid.uuid4().hex}"
            try:
                os.rename(self.folder / name, mine)
            except FileNotFoundError:
                continue
            self.baton = mine
            return True
        return False

    def release(self):
        with suppress(FileNotFoundError):
            os.rename(self.baton, self.folder / "0_free")


class JobLease:
    """Release finds its row by the row id, which SQLite hands out again once the table is empty.

    A acquires row 1, and its lease runs out. B deletes the expired row and inserts its own, which is row 1 again. A
    releases and deletes B's row. C acquires while B's lease is fresh.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.row = None

    @staticmethod
    def prepare(path):
        _sql(path, "CREATE TABLE IF NOT EXISTS leases (id INTEGER PRIMARY KEY, name TEXT UNIQUE, expires REAL)")

    def acquire(self):
        now = time.time()
        if _try_sql(self.path, "DELETE FROM leases WHERE expires <= ?", (now,)) is None:
            return False
        insert = "INSERT OR IGNORE INTO leases (name, expires) VALUES ('job', ?)"
        result = _try_sql(self.path, insert, (now + self.lease_seconds,))
        if result is None or not result["changed"]:
            return False
        self.row = result["id"]
        return True

    def release(self):
        _sql(self.path, "DELETE FROM leases WHERE id = ?", (self.row,))


class StockLease:
    """This lease is safe although its work reads and writes in separate transactions and never looks at the clock.

    Acquire is one conditional update that installs a unique token. The write and the release each require that token
    in the same statement. A token never comes back, so a write that succeeds proves that nobody else held since the
    read. SQLite rolls back the transaction of a killed process, and its lease runs out.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.token = None

    @staticmethod
    def prepare(path):
        _sql(path, "CREATE TABLE IF NOT EXISTS stock (id INTEGER PRIMARY KEY, token TEXT, expires REAL, total INTEGER)")
        _sql(path, "INSERT OR IGNORE INTO stock VALUES (1, NULL, 0, 0)")

    def acquire(self):
        token, now = uuid.uuid4().hex, time.time()
        update = "UPDATE stock SET token = ?, expires = ? WHERE expires <= ?"
        result = _try_sql(self.path, update, (token, now + self.lease_seconds, now))
        if result is None or not result["changed"]:
            return False
        self.token = token
        return True

    def release(self):
        _sql(self.path, "UPDATE stock SET token = NULL, expires = 0 WHERE token = ?", (self.token,))

    @staticmethod
    def _total(path):
        return _sql(path, "SELECT total FROM stock")["rows"][0][0]

    def work(self):
        total = self._total(self.path) + 1
        return _sql(self.path, "UPDATE stock SET total = ? WHERE token = ?", (total, self.token))["changed"] == 1

    @staticmethod
    def verify(path, done, begun):
        assert done <= StockLease._total(path) <= begun, "an update was lost"
