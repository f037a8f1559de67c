"""Locks kept in SQLite."""

import contextlib
import os
import sqlite3
import time
import uuid


def _alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _create(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def _transact(path, body):
    """Run body(db) in a write transaction, starting again for as long as the database is busy."""
    while True:
        with contextlib.closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as db:
            try:
                db.execute("BEGIN IMMEDIATE")
                result = body(db)
                db.execute("COMMIT")
            except sqlite3.OperationalError as error:
                if "locked" not in str(error):
                    raise
            else:
                return result
        time.sleep(0.25)


def _rows(path, sql, *values):
    return _transact(path, lambda db: db.execute(sql, values).fetchall())


def _change(path, sql, *values):
    return _transact(path, lambda db: db.execute(sql, values).rowcount)


class ExportSeats:
    """Broken: a seat that was swept is given back again by its late release. A's lease runs out, B sweeps it and holds,
    A releases, and then A and C both acquire beside B (6 steps).
    """

    capacity = 2
    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.token = None

    @staticmethod
    def prepare(path):
        _create(
            path,
            """
            CREATE TABLE seats (token TEXT PRIMARY KEY, until REAL NOT NULL);
            CREATE TABLE pool (used INTEGER NOT NULL);
            INSERT INTO pool VALUES (0);
            """,
        )

    def acquire(self):
        now = time.time()
        self.token = uuid.uuid4().hex

        def take(db):
            swept = db.execute("DELETE FROM seats WHERE until <= ?", (now,)).rowcount
            if swept:
                db.execute("UPDATE pool SET used = max(0, used - ?)", (swept,))
            if not db.execute("UPDATE pool SET used = used + 1 WHERE used < ?", (self.capacity,)).rowcount:
                return False
            db.execute("INSERT INTO seats VALUES (?, ?)", (self.token, now + self.lease_seconds))
            return True

        return _transact(self.path, take)

    def release(self):
        def give_back(db):
            db.execute("DELETE FROM seats WHERE token = ?", (self.token,))
            db.execute("UPDATE pool SET used = max(0, used - 1)")

        _transact(self.path, give_back)


class TenantLock:
    """Broken: the compare-and-swap uses a count of attempts that a release resets. B reads A's row and pauses before
    probing A; A releases and exits, C acquires with the same count, and B finds A dead and replaces C (6 steps).
    """

    def __init__(self, path):
        self.path = path

    @staticmethod
    def prepare(path):
        _create(path, "CREATE TABLE tenant (pid INTEGER, attempt INTEGER); INSERT INTO tenant VALUES (NULL, 0);")

    def acquire(self):
        [(pid, attempt)] = _rows(self.path, "SELECT pid, attempt FROM tenant")
        if pid is not None and _alive(pid):
            return False
        claim = "UPDATE tenant SET pid = ?, attempt = attempt + 1 WHERE attempt = ?"
        return _change(self.path, claim, os.getpid(), attempt) == 1

    def release(self):
        _change(self.path, "UPDATE tenant SET pid = NULL, attempt = 0 WHERE pid = ?", os.getpid())


class ReceiptNumbers:
    """Broken: a worker trusts its cached number if it was the last to release. A acquires and releases, B issues a
    receipt and is killed, and A acquires, issues the same number and releases (8 steps).
    """

    def __init__(self, path):
        self.path = path
        self.last_number = None

    @staticmethod
    def prepare(path):
        _create(
            path,
            """
            CREATE TABLE receipts (number INTEGER NOT NULL);
            CREATE TABLE till (owner INTEGER, previous INTEGER);
            INSERT INTO till VALUES (NULL, NULL);
            """,
        )

    def acquire(self):
        def take(db):
            [(owner, previous)] = db.execute("SELECT owner, previous FROM till").fetchall()
            if owner is not None and _alive(owner):
                return False
            db.execute("UPDATE till SET owner = ?", (os.getpid(),))
            if previous != os.getpid():
                [(self.last_number,)] = db.execute("SELECT coalesce(max(number), 0) FROM receipts").fetchall()
            return True

        return _transact(self.path, take)

    def release(self):
        _change(self.path, "UPDATE till SET previous = owner, owner = NULL")

    def work(self):
        self.last_number += 1
        _change(self.path, "INSERT INTO receipts VALUES (?)", self.last_number)

    @staticmethod
    def verify(path, done, begun):
        numbers = [number for (number,) in _rows(path, "SELECT number FROM receipts")]
        assert len(set(numbers)) == len(numbers), f"a number was issued twice: {numbers}"
        assert done <= len(numbers) <= begun, "a receipt was lost"


class MaintenanceLock:
    """Sound: the lock is an open write transaction, of which SQLite allows one. It rests on kernel locks, so it ends
    with its process, and a rollback never has to wait.
    """

    def __init__(self, path):
        self.path = path
        self.db = None

    @staticmethod
    def prepare(path):
        _create(path, "CREATE TABLE maintenance (note TEXT);")

    def acquire(self):
        db = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        try:
            db.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            db.close()
            if "locked" not in str(error):
                raise
            return False
        self.db = db
        return True

    def release(self):
        self.db.execute("ROLLBACK")
        self.db.close()


class ShardClaims:
    """Sound: claims get numbers that grow in commit order and are never reused. A worker holds only if every earlier
    claim is gone or belongs to a dead process, and it deletes claims only by number.
    """

    def __init__(self, path):
        self.path = path
        self.claim = None

    @staticmethod
    def prepare(path):
        _create(path, "CREATE TABLE claims (id INTEGER PRIMARY KEY AUTOINCREMENT, pid INTEGER NOT NULL);")

    def acquire(self):
        insert = "INSERT INTO claims (pid) VALUES (?)"
        self.claim = _transact(self.path, lambda db: db.execute(insert, (os.getpid(),)).lastrowid)
        for claim, pid in _rows(self.path, "SELECT id, pid FROM claims WHERE id < ? ORDER BY id", self.claim):
            if _alive(pid):
                self.release()
                return False
            _change(self.path, "DELETE FROM claims WHERE id = ?", claim)
        return True

    def release(self):
        _change(self.path, "DELETE FROM claims WHERE id = ?", self.claim)
