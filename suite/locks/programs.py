"""These operations have the shapes of real programs: much private work, many shared files, and a race among them."""

import json
import os
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from operations import Busy, enroll, enroll_under_a_lock, locked, names, store


def _work_in_private(files=30):
    with tempfile.TemporaryDirectory(prefix="build-") as folder:
        for number in range(files):
            Path(folder, f"part{number}").write_text("part")


def publish(path, files=("manifest", "archive")):
    """Trusts the manifest, which is written before the archive."""
    _work_in_private()
    if Path(path, "manifest").exists():
        return Path(path, "archive").exists()
    for name in files:
        store(path, name, name)
    _work_in_private()
    return True


def publish_the_manifest_last(path):
    return publish(path, ("archive", "manifest"))


def enroll_and_then_tidy(path, worker):
    """Has its race in the first calls, before many that are shared and safe."""
    enroll(path, worker)
    for number in range(15):
        store(path, f"page{number}", "the same")


def repair(path):
    """Mends whatever one pause can spoil, so both operations must be paused before the write."""
    settings = Path(path, "settings")
    if not settings.exists() or settings.read_text() != "whole":
        settings.unlink(missing_ok=True)
        settings.write_text("whole")
    return settings.read_text()


def commit(path, worker):
    """Drafts under a fixed name. With one pause, whoever reads the other's draft is refused for being too late."""
    with locked(path):
        parent = names(path)
    Path(path, "draft").write_text(worker)
    message = Path(path, "draft").read_text()
    with locked(path):
        if names(path) != parent or not message:
            raise Busy
        store(path, "names", json.dumps([*parent, message]))


def enroll_in_two_lists(path, worker):
    """The list in `safe` is under a lock, and the one in `racy` is not."""
    for folder, add in ("safe", enroll_under_a_lock), ("racy", enroll):
        os.makedirs(f"{path}/{folder}", exist_ok=True)
        add(f"{path}/{folder}", worker)


def both_lists(path):
    return [sorted(Path(path, folder, "names").read_text()) for folder in ("safe", "racy")]


def compute(path):
    while time.process_time() < 4:
        sum(range(10**6))
    store(path, "answer", "42")


def unpack_thousands(path, worker):
    os.makedirs(f"{path}/{worker}", exist_ok=True)
    for number in range(5000):
        Path(path, worker, f"file{number}").write_bytes(b".")


def spin(path):
    while True:
        pass


def doze(path):
    while True:
        time.sleep(0.001)


def warn_on_losing(path):
    print("warning: this tool is old", file=sys.stderr)
    if not os.path.isdir(f"{path}/cache"):
        try:
            os.mkdir(f"{path}/cache")
        except FileExistsError:
            print("warning: the cache has appeared", file=sys.stderr)


def as_bytes(path):
    return b"\x00 " + Path(path, "names").read_bytes().replace(b'"', b"")


def migrate(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE holder (id INTEGER PRIMARY KEY)")


class NeedsATable:
    """Looks for the row and then writes it, in two transactions."""

    def __init__(self, path):
        self.database = sqlite3.connect(path, isolation_level=None, timeout=0)

    def acquire(self):
        try:
            if self.database.execute("SELECT * FROM holder").fetchall():
                return False
            self.database.execute("REPLACE INTO holder VALUES (1)")
        except sqlite3.OperationalError as error:
            if "locked" not in str(error):
                raise
            return False
        return True

    def release(self):
        self.database.execute("PRAGMA busy_timeout = 60000")
        self.database.execute("DELETE FROM holder")


def _connect(url):
    import psycopg

    return psycopg.connect(url, autocommit=True)


def migrate_postgres(url):
    with _connect(url) as database:
        database.execute("CREATE TABLE holder (id integer)")


class NeedsATableInPostgres:
    def __init__(self, url):
        self.database = _connect(url)

    def acquire(self):
        is_free = not self.database.execute("SELECT * FROM holder").fetchall()
        return is_free and bool(self.database.execute("INSERT INTO holder VALUES (1)"))

    def release(self):
        self.database.execute("DELETE FROM holder")
