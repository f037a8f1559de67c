"""These locks are built on the kernel's file locks."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


def _try_flock(fd, mode=fcntl.LOCK_EX):
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_locked(path, mode=fcntl.LOCK_EX):
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    if _try_flock(fd, mode):
        return fd
    os.close(fd)
    return None


def _still_named(fd, path):
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _number(path):
    try:
        return int(Path(path).read_text())
    except (FileNotFoundError, ValueError):
        return None


class BuildLock:
    """The cleanup in release deletes the path without checking that it still names the file that was locked.

    A releases, opens the file again to clean up, and is paused before flock. B acquires and releases, which deletes
    that file. B acquires again, on a new file. A resumes, locks the old file and deletes B's. A then acquires on a
    third file, so A and B both hold.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        fd = _open_locked(self.path)
        if fd is None:
            return False
        if not _still_named(fd, self.path):
            os.close(fd)
            return False
        self.fd = fd
        return True

    def release(self):
        os.close(self.fd)
        self.fd = None
        with suppress(FileNotFoundError), open(self.path) as file:
            if _try_flock(file):
                os.unlink(self.path)


class CacheLock:
    """This lock is safe although it deletes its file at every release.

    A contender wins only if the path names its file after it has locked that file. Only the holder deletes the path,
    and it does so before it unlocks. The open descriptor keeps the inode number from being reused. A kill drops the
    kernel lock, and a file that is left behind is used again.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        while (fd := _open_locked(self.path)) is not None:
            if _still_named(fd, self.path):
                self.fd = fd
                return True
            os.close(fd)
        return False

    def release(self):
        os.unlink(self.path)
        os.close(self.fd)
        self.fd = None


class DownloadLock:
    """When its attempts run out, the loop falls through and keeps a lock on a deleted file.

    A opens the file and is paused before flock. B acquires and releases, which deletes the file. A resumes, notices
    that, opens a new file and is paused before flock again. B acquires and releases again. A resumes and reports
    success with the deleted file. B acquires on a new file, so both hold.
    """

    attempts = 2

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        fd = None
        for _ in range(self.attempts):
            if fd is not None:
                os.close(fd)
            fd = _open_locked(self.path)
            if fd is None or os.fstat(fd).st_nlink:
                break
        self.fd = fd
        return fd is not None

    def release(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        os.close(self.fd)
        self.fd = None


class IndexLock:
    """A reader that fails to upgrade its flock loses its shared lock too, but carries on as a reader.

    Writer A is killed while it holds, and leaves the dirty mark. Reader B takes the shared lock and is paused before
    its upgrade. Reader C sees the mark, fails to upgrade because of B, and holds with no kernel lock. B resumes,
    clears the mark and releases. B then acquires as a writer beside reader C.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        self.fd = _open_locked(self.path)
        if self.fd is None:
            return False
        os.pwrite(self.fd, b"dirty", 0)
        return True

    def release(self):
        os.ftruncate(self.fd, 0)
        os.close(self.fd)
        self.fd = None

    def acquire_shared(self):
        self.fd = _open_locked(self.path, fcntl.LOCK_SH)
        if self.fd is None:
            return False
        if os.fstat(self.fd).st_size and _try_flock(self.fd):
            os.ftruncate(self.fd, 0)
            fcntl.flock(self.fd, fcntl.LOCK_SH)
        return True

    def release_shared(self):
        os.close(self.fd)
        self.fd = None


class CatalogLock:
    """This reader-writer lock is safe although it lets go of its gate before it returns.

    The gate only orders arrivals. Exclusion comes from the flock on the main file, which is never converted and is
    kept until release. Neither file is ever deleted, and a kill drops both kernel locks.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def _enter(self, mode):
        gate = _open_locked(self.path + ".gate", mode)
        if gate is None:
            return False
        try:
            self.fd = _open_locked(self.path, mode)
        finally:
            os.close(gate)
        return self.fd is not None

    def acquire(self):
        return self._enter(fcntl.LOCK_EX)

    def acquire_shared(self):
        return self._enter(fcntl.LOCK_SH)

    def release(self):
        os.close(self.fd)
        self.fd = None


class SpoolLock:
    """Release removes the spool folder, which a contender may be about to use, so acquire can raise.

    A holds. B makes sure that the folder exists and is paused before it opens the lock file. A releases and removes
    the empty folder. B resumes, and its open raises FileNotFoundError.
    """

    def __init__(self, path):
        self.folder = path
        self.path = os.path.join(path, "lock")
        self.fd = None

    def acquire(self):
        with suppress(FileExistsError):
            os.mkdir(self.folder)
        fd = _open_locked(self.path)
        if fd is None:
            return False
        if not _still_named(fd, self.path):
            os.close(fd)
            return False
        self.fd = fd
        return True

    def release(self):
        os.unlink(self.path)
        os.close(self.fd)
        self.fd = None
        with suppress(OSError):
            os.rmdir(self.folder)


class WorkerPool:
    """A holder is counted before it shows that it is alive, so crash recovery can wipe a live holder from the count.

    A raises the count to one, leaves the guard and is paused before it takes the shared lock. B finds no shared lock,
    resets the count and acquires. C acquires, which makes the count two. A resumes, so three hold two places.
    """

    capacity = 2

    def __init__(self, path):
        self.path = path
        self.presence = None

    def _add(self, guard, change):
        count = int(os.pread(guard, 8, 0) or b"0") + change
        if count > self.capacity:
            return False
        os.pwrite(guard, b"%08d" % max(count, 0), 0)
        return True

    def acquire(self):
        guard = _open_locked(self.path)
        if guard is None:
            return False
        try:
            probe = _open_locked(self.path + ".users")
            if probe is not None:
                os.ftruncate(guard, 0)
                os.close(probe)
            if not self._add(guard, 1):
                return False
        finally:
            os.close(guard)
        self.presence = os.open(self.path + ".users", os.O_RDWR)
        fcntl.flock(self.presence, fcntl.LOCK_SH)
        return True

    def release(self):
        guard = os.open(self.path, os.O_RDWR)
        try:
            fcntl.flock(guard, fcntl.LOCK_EX)
            self._add(guard, -1)
            os.close(self.presence)
            self.presence = None
        finally:
            os.close(guard)


class SeatPool:
    """This semaphore is safe although it reads and writes its hint with no lock.

    The hint only picks the seat that is tried first, and a missing or empty hint counts as zero. Every seat is tried,
    and each is an exclusive flock on a file that is never deleted. A kill frees the seat.
    """

    capacity = 2

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        first = _number(self.path) or 0
        for step in range(self.capacity):
            seat = (first + step) % self.capacity
            fd = _open_locked(f"{self.path}.seat{seat}")
            if fd is not None:
                Path(self.path).write_text(str(seat + 1))
                self.fd = fd
                return True
        return False

    def release(self):
        os.close(self.fd)
        self.fd = None


class InvoiceCounter:
    """The backup is rotated even when the main file is the damaged one, so two kills lose the count.

    A counts to one and releases. B moves the file to the backup, creates the new file and is killed before it writes.
    C reads one from the backup, moves the empty file over the backup and is killed before it writes. The count now
    reads as zero, although one update was done.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        self.fd = _open_locked(self.path + ".lock")
        return self.fd is not None

    def release(self):
        os.close(self.fd)
        self.fd = None

    @staticmethod
    def _load(path):
        return _number(path) or _number(path + ".bak") or 0

    def work(self):
        value = self._load(self.path) + 1
        with suppress(FileNotFoundError):
            os.replace(self.path, self.path + ".bak")
        Path(self.path).write_text(str(value))

    @staticmethod
    def verify(path, done, begun):
        assert done <= InvoiceCounter._load(path) <= begun, "an update was lost"


class OrderCounter:
    """This counter is safe although its file is missing for a moment in every update.

    All updates run under a flock on a separate file. The main file only ever appears complete, by a rename. While it
    is missing, the backup holds the last value, and nothing replaces the backup until the main file is back. The
    temporary file is truncated before each use, so one that a kill left behind does no harm.
    """

    def __init__(self, path):
        self.path = path
        self.fd = None

    def acquire(self):
        self.fd = _open_locked(self.path + ".lock")
        return self.fd is not None

    def release(self):
        os.close(self.fd)
        self.fd = None

    @staticmethod
    def _load(path):
        return _number(path) or _number(path + ".bak") or 0

    def work(self):
        Path(self.path + ".new").write_text(str(self._load(self.path) + 1))
        with suppress(FileNotFoundError):
            os.replace(self.path, self.path + ".bak")
        os.replace(self.path + ".new", self.path)

    @staticmethod
    def verify(path, done, begun):
        assert done <= OrderCounter._load(path) <= begun, "an update was lost"


class VisitCounter:
    """The new value stays in a buffer until the file is closed, which is after it is unlocked.

    A acquires, counts from zero to one, unlocks and is paused before the write that close makes. B acquires, reads
    zero, writes one and releases. A resumes and writes one, so two updates are done and the count is one.
    """

    def __init__(self, path):
        self.path = path
        self.file = None

    def acquire(self):
        fd = _open_locked(self.path)
        if fd is None:
            return False
        self.file = os.fdopen(fd, "r+b")
        return True

    def release(self):
        fcntl.flock(self.file, fcntl.LOCK_UN)
        self.file.close()
        self.file = None

    def work(self):
        self.file.seek(0)
        value = int(self.file.read() or b"0") + 1
        self.file.seek(0)
        self.file.write(b"%08d" % value)

    @staticmethod
    def verify(path, done, begun):
        assert done <= (_number(path) or 0) <= begun, "an update was lost"
