"""These locks leave markers that name a process, and recover from the markers of dead processes."""

import fcntl
import json
import os
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path


def _new_name():
    return f"{os.getpid()}-{uuid.uuid4().hex}"


def _alive(name):
    try:
        os.kill(int(name.partition("-")[0]), 0)
    except ProcessLookupError:
        return False
    return True


def _link(target, path):
    try:
        os.symlink(target, path)
    except FileExistsError:
        return False
    return True


def _target(path):
    try:
        return os.readlink(path)
    except FileNotFoundError:
        return None


def _remove(path):
    with suppress(FileNotFoundError):
        os.unlink(path)


def _living(folder):
    names = []
    for name in os.listdir(folder):
        if _alive(name):
            names.append(name)
        else:
            _remove(os.path.join(folder, name))
    return names


@contextmanager
def _guard(path):
    with open(path + ".guard", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            entered = True
        except BlockingIOError:
            entered = False
        yield entered


class ProfileLock:
    """A live marker that was moved aside by mistake is put back, but the lock is open in the meantime.

    A is killed while it holds. B sees that A is dead and is paused before its rename. C breaks the lock and holds. B
    resumes, moves C's marker aside and is paused before it puts the marker back. D acquires, so C and D both hold.
    """

    def __init__(self, path):
        self.path = path
        self.name = None

    def acquire(self):
        name = _new_name()
        owner = _target(self.path)
        if owner is not None:
            if _alive(owner):
                return False
            aside = f"{self.path}.{name}"
            try:
                os.rename(self.path, aside)
            except FileNotFoundError:
                return False
            moved = os.readlink(aside)
            if moved != owner:
                _link(moved, self.path)
            os.unlink(aside)
        if not _link(name, self.path):
            return False
        self.name = name
        return True

    def release(self):
        if _target(self.path) == self.name:
            _remove(self.path)


class RepositoryLock:
    """This lock is safe although it removes stale markers with no guard and renames over the lock folder.

    The folder arrives by a rename with its owner's marker already inside, and that rename fails if the folder in
    place is not empty. Marker names are unique, so a late removal can only hit the dead owner's marker. A late rmdir
    fails on a folder that has an owner. A kill leaves a dead marker or an empty folder, and neither keeps anyone out.
    """

    def __init__(self, path):
        self.path = path
        self.name = None

    def acquire(self):
        with suppress(FileNotFoundError):
            if _living(self.path):
                return False
        name = _new_name()
        staging = Path(f"{self.path}.{name}")
        staging.mkdir()
        (staging / name).touch()
        try:
            os.rename(staging, self.path)
        except OSError:
            (staging / name).unlink()
            staging.rmdir()
            return False
        self.name = name
        return True

    def release(self):
        os.unlink(os.path.join(self.path, self.name))
        with suppress(OSError):
            os.rmdir(self.path)


class DaemonLock:
    """The guard keeps other breakers out, but the marker can change hands between the read and the liveness check.

    A holds. B takes the guard, reads A's name and is paused before it checks whether A lives. A releases and is
    killed. C acquires by the fast path, which needs no guard. B resumes, finds A dead, removes C's marker and
    acquires, so B and C both hold.
    """

    def __init__(self, path):
        self.path = path

    def acquire(self):
        name = _new_name()
        if _link(name, self.path):
            return True
        with _guard(self.path) as entered:
            if not entered:
                return False
            owner = _target(self.path)
            if owner is not None and not _alive(owner):
                _remove(self.path)
            return _link(name, self.path)

    def release(self):
        _remove(self.path)


class MailboxLock:
    """This lock is safe although it checks a pid file and then deletes it, and its fast path takes no guard.

    The file appears complete, by a hard link. A breaker reads it again under the guard, after it has found the owner
    dead. A dead owner cannot release and no other breaker can run, so the file cannot change before it is deleted.
    The guard is a flock, which a kill frees.
    """

    def __init__(self, path):
        self.path = path

    def _owner(self):
        try:
            return Path(self.path).read_text()
        except FileNotFoundError:
            return None

    def _publish(self):
        name = _new_name()
        draft = Path(f"{self.path}.{name}")
        draft.write_text(name)
        try:
            os.link(draft, self.path)
        except FileExistsError:
            return False
        finally:
            draft.unlink()
        return True

    def acquire(self):
        if self._publish():
            return True
        owner = self._owner()
        if owner is not None and not _alive(owner):
            with _guard(self.path) as entered:
                if entered and self._owner() == owner:
                    os.unlink(self.path)
        return self._publish()

    def release(self):
        os.unlink(self.path)


class BackupLock:
    """The claim that elects one breaker is never itself recovered, so two kills leave the lock stuck.

    A is killed while it holds. B finds A dead, creates the claim on A's marker and is killed before it removes that
    marker. Every later contender finds the claim taken and is refused for ever.
    """

    def __init__(self, path):
        self.path = path

    def acquire(self):
        name = _new_name()
        owner = _target(self.path)
        if owner is not None:
            claim = f"{self.path}.claim-{owner}"
            if _alive(owner) or not _link(name, claim):
                return False
            try:
                if _target(self.path) == owner:
                    os.unlink(self.path)
            finally:
                os.unlink(claim)
        return _link(name, self.path)

    def release(self):
        os.unlink(self.path)


class ArchiveLock:
    """A writer scans the two reader folders in the wrong order, so it can miss a reader that moves between them.

    Reader A registers as pending, sees no writer and is paused before its rename. Writer B registers, finds no active
    reader and is paused before it lists the pending ones. A resumes, becomes active and holds. B resumes, finds no
    pending reader and holds too.
    """

    def __init__(self, path):
        self.writers = Path(path, "writers")
        self.pending = Path(path, "pending")
        self.active = Path(path, "active")
        self.entry = None

    def _register(self, folder):
        for needed in (self.writers, self.pending, self.active):
            needed.mkdir(parents=True, exist_ok=True)
        entry = folder / _new_name()
        entry.touch(exist_ok=False)
        return entry

    def acquire(self):
        entry = self._register(self.writers)
        if _living(self.writers) != [entry.name] or _living(self.active) or _living(self.pending):
            entry.unlink()
            return False
        self.entry = entry
        return True

    def acquire_shared(self):
        entry = self._register(self.pending)
        if _living(self.writers):
            entry.unlink()
            return False
        self.entry = entry.rename(self.active / entry.name)
        return True

    def release(self):
        self.entry.unlink()
        self.entry = None


class RosterLock:
    """This lock is safe although no single step in it is exclusive.

    Each contender adds its entry before it lists the folder, and a holder keeps its entry until it releases. Of any
    two contenders, the one that lists later sees the other and withdraws. Names are unique and only the entries of
    dead processes are removed, so a kill at any point is cleaned up by the next contender.
    """

    def __init__(self, path):
        self.folder = Path(path)
        self.entry = None

    def acquire(self):
        self.folder.mkdir(exist_ok=True)
        entry = self.folder / _new_name()
        entry.touch()
        if _living(self.folder) != [entry.name]:
            entry.unlink()
            return False
        self.entry = entry
        return True

    def release(self):
        self.entry.unlink()
        self.entry = None


class EpochLock:
    """Old epochs are pruned, so a slow contender can create an epoch that has already come and gone.

    A finds the folder empty and is paused before it creates epoch 1. B acquires epoch 1 and releases, which creates
    epoch 2 and prunes epoch 1. B acquires epoch 3. A resumes and creates epoch 1, so both hold.
    """

    def __init__(self, path):
        self.folder = Path(path)
        self.epoch = None

    def _advance(self, epoch, owner):
        if not _link(owner, self.folder / str(epoch)):
            return False
        for name in os.listdir(self.folder):
            if int(name) < epoch:
                _remove(self.folder / name)
        return True

    def acquire(self):
        self.folder.mkdir(exist_ok=True)
        latest = max(map(int, os.listdir(self.folder)), default=0)
        if latest:
            owner = _target(self.folder / str(latest))
            if owner is None or (owner != "free" and _alive(owner)):
                return False
        if not self._advance(latest + 1, _new_name()):
            return False
        self.epoch = latest + 1
        return True

    def release(self):
        self._advance(self.epoch + 1, "free")


class SessionLock:
    """The record is overwritten in place and truncated afterwards, so a kill can leave text that does not parse.

    A acquires. In its release it writes the shorter record over the longer one, and is killed before it truncates
    the file. B's acquire reads the record with the old tail behind it and raises JSONDecodeError, as do all later
    ones.
    """

    def __init__(self, path):
        self.path = path

    def _open(self):
        return os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644), "r+")

    @staticmethod
    def _store(file, owner):
        file.seek(0)
        file.write(json.dumps({"owner": owner}))
        file.flush()
        file.truncate()

    def acquire(self):
        with self._open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            owner = json.loads(file.read() or "{}").get("owner")
            if owner is not None and _alive(owner):
                return False
            self._store(file, _new_name())
            return True

    def release(self):
        with self._open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._store(file, None)
