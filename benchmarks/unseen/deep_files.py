"""Locks made of files: lock files, pid files, ticket folders, semaphores and leases."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import time
import uuid
from pathlib import Path


def _alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _load(path, default=None):
    try:
        return json.loads(Path(path).read_text())
    except FileNotFoundError:
        return default


def _save(path, value):
    draft = Path(f"{path}.draft{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _remove(path):
    Path(path).unlink(missing_ok=True)


def _entries(folder):
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


@contextlib.contextmanager
def _guard(path):
    fd = os.open(f"{path}.guard", os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _try_flock(path, flags=0):
    """Return a locked descriptor, or None if the file is locked already."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o644)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def _still_named(fd, path):
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _link_pid(path):
    try:
        os.symlink(str(os.getpid()), path)
    except FileExistsError:
        return False
    return True


def _linked_pid(path):
    try:
        return int(os.readlink(path))
    except FileNotFoundError:
        return None


def _move_folder(source, target):
    """Rename a folder, which works only if the target is missing or empty."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _install_folder(path, name):
    """Put a folder that contains one file, `name`, at the path."""
    staging = Path(f"{path}.new{os.getpid()}")
    staging.mkdir()
    (staging / name).touch()
    if _move_folder(staging, path):
        return True
    shutil.rmtree(staging)
    return False


class CompactionLock:
    """Broken: the lock file doubles as a history and is deleted once it has three lines. During the third hold B
    pauses before flock; A releases, B locks the deleted file and A locks a new one (9 steps).
    """

    history = 3

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        fd = _try_flock(self.path, os.O_APPEND)
        if fd is None:
            return False
        os.write(fd, f"compaction by {os.getpid()}\n".encode())
        self.fd = fd
        return True

    def release(self):
        if os.pread(self.fd, 4096, 0).count(b"\n") >= self.history:
            _remove(self.path)
        os.close(self.fd)


class ReindexLock:
    """Broken: only the first attempt checks that its file is still in place. B pauses before flock while A releases,
    pauses before its second flock while A holds and releases again, then locks a deleted file beside A (8 steps).
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        fd = _try_flock(self.path)
        if fd is not None and not _still_named(fd, self.path):
            # The last holder has just left, so a fresh file will do.
            os.close(fd)
            fd = _try_flock(self.path)
        if fd is None:
            return False
        self.fd = fd
        return True

    def release(self):
        _remove(self.path)
        os.close(self.fd)


class UploaderLock:
    """Broken: a dead owner is evicted on the second sighting. A holds and is killed, B and C are each refused once,
    B pauses before unlink, C evicts and holds, and B removes C's link and holds too (7 steps).
    """

    def __init__(self, path):
        self.path = path
        self.suspect = None

    def acquire(self):
        if _link_pid(self.path):
            return True
        owner = _linked_pid(self.path)
        if owner is None or _alive(owner):
            self.suspect = None
            return False
        if owner != self.suspect:
            self.suspect = owner
            return False
        self.suspect = None
        _remove(self.path)
        return _link_pid(self.path)

    def release(self):
        _remove(self.path)


class MigrationLock:
    """Broken: nobody clears the folder that keeps two evictions apart. A holds and is killed, B pauses after making
    that folder and is killed, and C is refused for ever (5 steps).
    """

    def __init__(self, path):
        self.path = path
        self.evicting = f"{path}.evicting"

    def _stale(self):
        owner = _linked_pid(self.path)
        return owner is not None and not _alive(owner)

    def acquire(self):
        if self._stale():
            try:
                os.mkdir(self.evicting)
            except FileExistsError:
                return False
            try:
                if self._stale():
                    _remove(self.path)
            finally:
                os.rmdir(self.evicting)
        return _link_pid(self.path)

    def release(self):
        _remove(self.path)


class PrintQueue:
    """Broken: numbers start again when the folder empties. A holds ticket 1, B picks 2 and pauses, A releases, picks 1
    again and pauses; B takes 2 and is first, then A takes 1 and is first too (6 steps).
    """

    def __init__(self, path):
        self.folder = Path(path)
        self.ticket = None

    def _numbers(self):
        return [int(name) for name in _entries(self.folder)]

    def acquire(self):
        self.folder.mkdir(exist_ok=True)
        mine = max(self._numbers(), default=0) + 1
        ticket = self.folder / str(mine)
        if not _link_pid(ticket):
            return False
        for number in self._numbers():
            if number < mine:
                owner = _linked_pid(self.folder / str(number))
                if owner is not None and _alive(owner):
                    _remove(ticket)
                    return False
        self.ticket = ticket
        return True

    def release(self):
        _remove(self.ticket)


class RenderPermits:
    """Broken: a dead worker's marker is refunded even if it never paid. A holds, B pauses between its marker and the
    counter and is killed, then C refunds B and holds, and D holds as well (5 steps).
    """

    capacity = 2

    def __init__(self, path):
        self.path = path
        self.markers = Path(f"{path}.users")

    def _refund(self, pid):
        _save(self.path, min(self.capacity, _load(self.path, self.capacity) + 1))
        _remove(self.markers / str(pid))

    def acquire(self):
        with _guard(self.path):
            self.markers.mkdir(exist_ok=True)
            for name in _entries(self.markers):
                if not _alive(int(name)):
                    self._refund(name)
            free = _load(self.path, self.capacity)
            if free == 0:
                return False
            # The marker comes first, so that a crash cannot lose a permit.
            (self.markers / str(os.getpid())).touch()
            _save(self.path, free - 1)
            return True

    def release(self):
        with _guard(self.path):
            self._refund(os.getpid())


class ReportLease:
    """Broken: the term number is lost with the file. A's term 1 runs out, B takes term 2, releases and takes term 1;
    A's late release deletes it, and A acquires beside B (7 steps).
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.term = None

    def acquire(self):
        now = time.time()
        with _guard(self.path):
            lease = _load(self.path, {"term": 0, "until": 0})
            if lease["until"] > now:
                return False
            self.term = lease["term"] + 1
            _save(self.path, {"term": self.term, "until": now + self.lease_seconds})
            return True

    def release(self):
        with _guard(self.path):
            lease = _load(self.path)
            if lease is not None and lease["term"] == self.term:
                _remove(self.path)


class CrawlerLease:
    """Broken: a contender looks up the deadline only when the owner changes. B is refused by A, time jumps, A releases
    and acquires afresh, and B takes over on the strength of the old deadline (6 steps).
    """

    lease_seconds = 60

    def __init__(self, path):
        self.path = path
        self.rival = None
        self.rival_until = 0

    def acquire(self):
        with _guard(self.path):
            owner = _load(self.path)
            if owner is not None:
                if owner != self.rival:
                    self.rival = owner
                    self.rival_until = os.stat(self.path).st_mtime + self.lease_seconds
                if time.time() < self.rival_until:
                    return False
            self.rival = None
            _save(self.path, os.getpid())
            return True

    def release(self):
        with _guard(self.path):
            if _load(self.path) == os.getpid():
                _remove(self.path)


class RoyaltyLease:
    """Broken: the fence rises on a write, but not on a read. A's lease runs out, B acquires and pauses after reading
    the total, A adds one, B overwrites it, and both release with an update lost (8 steps).
    """

    lease_seconds = 20

    def __init__(self, path):
        self.path = path
        self.book = f"{path}.book"
        self.token = None

    def acquire(self):
        now = time.time()
        with _guard(self.path):
            token, until = _load(self.path, [0, 0])
            if until > now:
                return False
            self.token = token + 1
            _save(self.path, [self.token, now + self.lease_seconds])
            return True

    def release(self):
        with _guard(self.path):
            if _load(self.path)[0] == self.token:
                _save(self.path, [self.token, 0])

    def work(self):
        total = _load(self.book, {"total": 0})["total"] + 1
        with _guard(self.book):
            if _load(self.book, {"fence": 0})["fence"] > self.token:
                return False
            _save(self.book, {"fence": self.token, "total": total})
            return True

    @staticmethod
    def verify(path, done, begun):
        total = _load(f"{path}.book", {"total": 0})["total"]
        assert done <= total <= begun, f"the total is {total} after {done} payments"


class WalletTransfer:
    """Broken: recovery deletes the undo record before it applies it. A is killed between the debit and the credit,
    B is killed in its work just after deleting the record, and a coin is gone for good (6 steps).
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        fd = _try_flock(self.path)
        if fd is None:
            return False
        self.fd = fd
        return True

    def release(self):
        os.close(self.fd)

    def _store(self, wallet, savings):
        _save(f"{self.path}.wallet", wallet)
        _save(f"{self.path}.savings", savings)

    def work(self):
        undo = f"{self.path}.undo"
        before = _load(undo)
        if before is not None:
            _remove(undo)
            self._store(*before)
        wallet, savings = _load(f"{self.path}.wallet", 1000), _load(f"{self.path}.savings", 0)
        _save(undo, [wallet, savings])
        self._store(wallet - 1, savings + 1)
        _remove(undo)

    @staticmethod
    def verify(path, done, begun):
        wallet, savings = _load(f"{path}.undo") or (_load(f"{path}.wallet", 1000), _load(f"{path}.savings", 0))
        assert wallet + savings == 1000, f"the accounts add up to {wallet + savings}"
        assert done <= savings <= begun, "a transfer was lost"


class SnapshotLock:
    """Broken: the last owner skips the search for rivals. A acquires and releases, finds itself the last owner and
    pauses before raising its flag; B acquires, and A resumes and holds too (5 steps).
    """

    def __init__(self, path):
        self.flags = Path(path)
        self.last_owner = f"{path}.last"

    def acquire(self):
        me = os.getpid()
        self.flags.mkdir(exist_ok=True)
        uncontended = _load(self.last_owner) == me
        (self.flags / str(me)).touch()
        if uncontended:
            return True
        if any(int(name) != me and _alive(int(name)) for name in _entries(self.flags)):
            self.release()
            return False
        _save(self.last_owner, me)
        return True

    def release(self):
        _remove(self.flags / str(os.getpid()))


class GlossaryLock:
    """Broken: readers remember a row number that moves when a dead reader is dropped. A and B read, A is killed, C
    reads, B and C release the same row, and B's entry keeps every writer out (7 steps).
    """

    def __init__(self, path):
        self.path = path
        self.row = None

    def _table(self):
        table = _load(self.path, {"writer": None, "readers": []})
        if table["writer"] is not None and not _alive(table["writer"]):
            table["writer"] = None
        table["readers"] = [pid for pid in table["readers"] if pid is None or _alive(pid)]
        return table

    def acquire(self):
        with _guard(self.path):
            table = self._table()
            if table["writer"] or any(table["readers"]):
                return False
            _save(self.path, {"writer": os.getpid(), "readers": []})
            return True

    def release(self):
        with _guard(self.path):
            _save(self.path, {"writer": None, "readers": []})

    def acquire_shared(self):
        with _guard(self.path):
            table = self._table()
            if table["writer"]:
                return False
            readers = table["readers"]
            if None not in readers:
                readers.append(None)
            self.row = readers.index(None)
            readers[self.row] = os.getpid()
            _save(self.path, table)
            return True

    def release_shared(self):
        with _guard(self.path):
            table = _load(self.path)
            table["readers"][self.row] = None
            _save(self.path, table)


class MirrorLease:
    """Broken: a lease moved aside by mistake is put back too late. A's lease runs out, B pauses before moving it, C
    takes over, B moves C's lease aside and pauses before restoring it, and D acquires beside C (6 steps).
    """

    lease_seconds = 45

    def __init__(self, path):
        self.path = path
        self.name = None

    @staticmethod
    def _expired(folder):
        return all(float(name.partition("_")[0]) <= time.time() for name in _entries(folder))

    def acquire(self):
        self.name = f"{time.time() + self.lease_seconds}_{uuid.uuid4().hex}"
        if _install_folder(self.path, self.name):
            return True
        if not self._expired(self.path):
            return False
        aside = f"{self.path}.old{os.getpid()}"
        try:
            os.rename(self.path, aside)
        except FileNotFoundError:
            return False
        if not self._expired(aside):
            # Somebody was quicker, and this is their lease.
            if not _move_folder(aside, self.path):
                shutil.rmtree(aside)
            return False
        shutil.rmtree(aside)
        return _install_folder(self.path, self.name)

    def release(self):
        _remove(Path(self.path, self.name))


class PackageLock:
    """Sound: only the holder deletes the file, and every attempt checks after flock that its file is still the one at
    the path. The kernel drops a dead holder's flock.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        for _ in range(3):
            fd = _try_flock(self.path)
            if fd is None:
                return False
            if _still_named(fd, self.path):
                os.ftruncate(fd, 0)
                os.write(fd, f"{os.getpid()}\n".encode())
                self.fd = fd
                return True
            os.close(fd)
        return False

    def release(self):
        os.unlink(self.path)
        os.close(self.fd)


class MailDropLock:
    """Sound: a rename succeeds only onto a missing or empty folder, and brings the owner's file with it. An eviction
    deletes the dead owner's file by its unique name, so a late one cannot touch a successor.
    """

    def __init__(self, path):
        self.path = path
        self.name = None

    def acquire(self):
        for name in _entries(self.path):
            if _alive(int(name.partition("_")[0])):
                return False
            _remove(Path(self.path, name))
        self.name = f"{os.getpid()}_{uuid.uuid4().hex}"
        return _install_folder(self.path, self.name)

    def release(self):
        _remove(Path(self.path, self.name))


class DeliCounter:
    """Sound: this is the bakery algorithm, giving up where it would wait. A worker shows ticket 0 while it chooses,
    which turns every rival away, and the names carry the PID, so only a dead worker's own ticket is ever swept.
    """

    def __init__(self, path):
        self.folder = Path(path)
        self.ticket = None

    def _tickets(self):
        return [tuple(map(int, name.split("-"))) for name in _entries(self.folder)]

    def acquire(self):
        me = os.getpid()
        self.folder.mkdir(exist_ok=True)
        choosing = self.folder / f"0-{me}"
        choosing.touch()
        mine = 1 + max((number for number, _ in self._tickets()), default=0)
        self.ticket = self.folder / f"{mine}-{me}"
        choosing.rename(self.ticket)
        for number, pid in self._tickets():
            if pid == me:
                continue
            if not _alive(pid):
                _remove(self.folder / f"{number}-{pid}")
            elif (number, pid) < (mine, me):
                self.release()
                return False
        return True

    def release(self):
        _remove(self.ticket)


class GpuSlots:
    """Sound: each slot is a kernel lock on one byte of a file that is never deleted. The remembered slot changes only
    the order in which all the slots are tried.
    """

    capacity = 2

    def __init__(self, path):
        self.path = path
        self.fd = None
        self.warm = 0

    def acquire(self):
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        for offset in range(self.capacity):
            slot = (self.warm + offset) % self.capacity
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
            except (BlockingIOError, PermissionError):
                continue
            self.fd, self.warm = fd, slot
            return True
        os.close(fd)
        return False

    def release(self):
        os.close(self.fd)


class MeterLease:
    """Sound: the term, the deadline and the reading are one record, replaced atomically under a kernel lock. Terms
    never repeat, so a former holder's work is refused and its release does nothing.
    """

    lease_seconds = 30

    def __init__(self, path):
        self.path = path
        self.term = None

    def acquire(self):
        now = time.time()
        with _guard(self.path):
            record = _load(self.path, {"term": 0, "until": 0, "reading": 0})
            if record["until"] > now:
                return False
            self.term = record["term"] + 1
            _save(self.path, {**record, "term": self.term, "until": now + self.lease_seconds})
            return True

    def release(self):
        with _guard(self.path):
            record = _load(self.path)
            if record["term"] == self.term:
                _save(self.path, {**record, "until": 0})

    def work(self):
        reading = _load(self.path)["reading"] + 1
        with _guard(self.path):
            record = _load(self.path)
            if record["term"] != self.term:
                return False
            _save(self.path, {**record, "reading": reading})
            return True

    @staticmethod
    def verify(path, done, begun):
        reading = _load(path, {"reading": 0})["reading"]
        assert done <= reading <= begun, f"the meter shows {reading} after {done} updates"


class StockMove:
    """Sound: under flock, the new values go atomically into a redo record, which is deleted only after both files have
    them. Replaying it is idempotent, so any number of kills, in work or in recovery, does no harm.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def _replay(self):
        redo = _load(f"{self.path}.redo")
        if redo is not None:
            for place, count in redo.items():
                _save(f"{self.path}.{place}", count)
            _remove(f"{self.path}.redo")

    @staticmethod
    def _stock(path):
        return _load(f"{path}.redo") or {"depot": _load(f"{path}.depot", 500), "shop": _load(f"{path}.shop", 0)}

    def acquire(self):
        fd = _try_flock(self.path)
        if fd is None:
            return False
        self.fd = fd
        self._replay()
        return True

    def release(self):
        os.close(self.fd)

    def work(self):
        stock = self._stock(self.path)
        _save(f"{self.path}.redo", {"depot": stock["depot"] - 1, "shop": stock["shop"] + 1})
        self._replay()

    @staticmethod
    def verify(path, done, begun):
        stock = StockMove._stock(path)
        assert stock["depot"] + stock["shop"] == 500, f"the stock does not add up: {stock}"
        assert done <= stock["shop"] <= begun, "a move was lost"
