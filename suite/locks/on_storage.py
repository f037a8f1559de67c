"""These test locks and counters are for NFS and power cuts. Each is sound on a local disk while the power stays on."""

import fcntl
import mmap
import os
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lockfuzz.targets.broken import Flock
from lockfuzz.targets.storage import DurableCounter, UnsyncedCounter


class Exclusive:
    def __init__(self, path):
        self.marker = Path(path + ".held")

    def acquire(self):
        with suppress(FileExistsError):
            self.make()
            return True
        return False

    def make(self):
        self.marker.touch(exist_ok=False)

    def release(self):
        self.marker.unlink()


class PollsForARelease(Exclusive):
    """This lock checks for its marker before creating it, so on NFS it may see a release up to a minute late."""

    def acquire(self):
        return not self.marker.exists() and super().acquire()


class Folder(Exclusive):
    def make(self):
        self.marker.mkdir()

    def release(self):
        self.marker.rmdir()


class LinksAndCounts(Exclusive):
    """This lock makes its marker by a hard link, and trusts the link count if `link` reports an error."""

    def make(self):
        own = Path(f"{self.marker}.{socket.gethostname()}.{os.getpid()}")
        own.touch()
        try:
            os.link(own, self.marker)
        except FileExistsError:
            if own.stat().st_nlink != 2:
                raise
        finally:
            own.unlink()


class LooksUnderAGuard(Exclusive):
    """This lock checks for its marker under a flock, but on NFS the check may get a cached answer."""

    def acquire(self):
        with open(f"{self.marker}.guard", "a") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            if self.marker.exists():
                return False
            self.marker.write_text("")
            return True


class ReadOnly(Flock):
    """This lock takes an exclusive flock on a read-only file descriptor, which NFS refuses."""

    def acquire(self):
        self.descriptor = os.open(self.path, os.O_RDONLY | os.O_CREAT)
        with suppress(BlockingIOError):
            fcntl.flock(self.descriptor, self.operation)
            return True
        self.release()
        return False


class ChecksItsInode(Flock):
    """This lock deletes its file on release, and after locking checks that the path still names the locked file."""

    def acquire(self):
        if not super().acquire():
            return False
        with suppress(FileNotFoundError):
            if os.stat(self.path).st_ino == os.fstat(self.descriptor).st_ino:
                return True
        super().release()
        return False

    def release(self):
        os.unlink(self.path)
        super().release()


class Appends:
    def __init__(self, path):
        self.path = Path(path)

    def work(self):
        with self.path.open("a") as log:
            log.write("x")

    @staticmethod
    def verify(path, done, begun):
        assert done <= (len(Path(path).read_text()) if os.path.exists(path) else 0) <= begun


class AbstractSocket:
    def __init__(self, path):
        self.name = "\0" + path[-100:]

    def acquire(self):
        self.socket = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            self.socket.bind(self.name)
            return True
        self.release()
        return False

    def release(self):
        self.socket.close()


class InTheTemporaryFolder(Flock):
    def __init__(self, path):
        super().__init__(f"{tempfile.gettempdir()}/{os.path.basename(os.path.realpath(path))}")


class CopiesToAnOffset(Flock):
    def work(self):
        Path(self.path + ".source").write_text("x")
        source, copy = os.open(self.path + ".source", os.O_RDONLY), os.open(self.path + ".copy", os.O_RDWR | os.O_CREAT)
        os.copy_file_range(source, copy, 1, 0, 2)
        os.close(source)
        os.close(copy)
        assert Path(self.path + ".copy").read_text() == "\0\0x"

    @staticmethod
    def verify(path, done, begun):
        pass


class RunsWhatItWrote(CopiesToAnOffset):
    def work(self):
        (script := Path(self.path + ".sh")).write_text("#!/bin/sh\n")
        script.chmod(0o755)
        subprocess.run([script], check=True)


class SyncsOnlyTheFile(UnsyncedCounter):
    def sync(self, descriptor):
        os.fsync(descriptor)


class ClaimsToLast(SyncsOnlyTheFile):
    """This counter declares that it is durable, but does not sync the folder after its rename."""

    durable = True


class SyncsEverything(UnsyncedCounter):
    durable = True

    def work(self):
        super().work()
        os.sync()

    def sync(self, descriptor):
        os.sync()


class WritesInPlace(DurableCounter):
    """This counter overwrites its one digit in place, through a file descriptor that was opened with O_SYNC."""

    flags = os.O_RDWR | os.O_SYNC

    @staticmethod
    def prepare(path):
        Path(path).write_text("0")

    def work(self):
        descriptor = os.open(self.data, self.flags)
        os.pwrite(descriptor, str(int(os.read(descriptor, 9)) + 1).encode(), 0)
        os.close(descriptor)


class WritesInPlaceUnsynced(WritesInPlace):
    flags = os.O_RDWR


class SyncsByAFlagOfTheWrite(WritesInPlace):
    def work(self):
        descriptor = os.open(self.data, os.O_RDWR)
        os.pwritev(descriptor, [str(int(os.read(descriptor, 9)) + 1).encode()], 0, os.RWF_DSYNC)
        os.close(descriptor)


class WritesThroughAMapping(WritesInPlace):
    def work(self):
        with open(self.data + ".new", "w+b") as file:
            file.truncate(1)
            with mmap.mmap(file.fileno(), 1) as mapping:
                mapping[:] = str(int(Path(self.data).read_text()) + 1).encode()
                mapping.flush()
        os.replace(self.data + ".new", self.data)
        os.fsync(os.open(os.path.dirname(self.data), os.O_RDONLY))


class CountsInSqlite(Flock):
    durable = True

    def __init__(self, path):
        super().__init__(path)
        self.data = path

    @staticmethod
    def prepare(path):
        CountsInSqlite.ask(path, "create table counts as select 0 as count")

    @staticmethod
    def ask(path, *statements):
        import sqlite3

        database = sqlite3.connect(path, isolation_level=None)
        try:
            return [database.execute(each).fetchone() for each in ("pragma synchronous = extra", *statements)][-1]
        finally:
            database.close()

    def work(self):
        self.ask(self.data, "update counts set count = count + 1")

    @staticmethod
    def verify(path, done, begun):
        assert done <= CountsInSqlite.ask(path, "select count from counts")[0] <= begun


def _boot_id():
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class PidFile:
    """This lock reads and writes its PID file under a flock, so only a reused PID can mislead it."""

    def __init__(self, path):
        self.path = Path(path)

    def is_stale(self, record):
        return not os.path.exists(f"/proc/{record[0]}")

    def record(self):
        return str(os.getpid())

    def acquire(self):
        with open(f"{self.path}.guard", "a") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            record = self.path.read_text().strip("\0").split() if self.path.exists() else []
            if record and not self.is_stale(record):
                return False
            self.path.write_text(self.record())
            return True

    def release(self):
        self.path.write_text("")


class PidFileInTheRuntimeFolder(PidFile):
    def __init__(self, path):
        super().__init__(f"{os.environ['XDG_RUNTIME_DIR']}/{os.path.basename(os.path.realpath(path))}")


class KnowsItsBoot(PidFile):
    boot = _boot_id()

    def record(self):
        return f"{os.getpid()} {self.boot}"

    def is_stale(self, record):
        return record[1] != self.boot or super().is_stale(record)


class EndsByTheMonotonicClock(PidFile):
    """This lease stores its end as a monotonic time, which is wrong once a reboot has reset that clock."""

    lease_seconds = 30

    def record(self):
        return str(time.monotonic() + 30)

    def is_stale(self, record):
        return float(record[0]) < time.monotonic()


def add(path, worker, sync=lambda descriptor: None):
    """Adds the worker's letter to a list in a file, under a lock. This function is an operation for a race."""
    with open(f"{path}/lock", "a") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        with open(f"{path}/new", "w") as file:
            file.write(" ".join(sorted({*names(path), worker})) + "\n")
            file.flush()
            sync(file.fileno())
        os.replace(f"{path}/new", f"{path}/list")


def add_and_sync(path, worker):
    add(path, worker, os.fsync)


def names(path):
    with suppress(FileNotFoundError):
        text = Path(path, "list").read_text()
        assert text.endswith("\n")
        return sorted(text.split())
    return []
