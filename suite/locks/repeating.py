"""Locks that depend on PIDs, tokens, times or chance, for the tests of the tree and its predictions."""

import base64
import fcntl
import hashlib
import os
import random
import shutil
import sqlite3
import struct
import tempfile
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path


class Signed:
    """Sound while nobody crashes: it links a temporary file that has its signature, and reads that back to release."""

    def __init__(self, path):
        self.path = Path(path + ".lock")

    def signature(self):
        return f"{os.getpid()} {uuid.uuid4()}"

    def acquire(self):
        mine = self.signature()
        with tempfile.NamedTemporaryFile("w", dir=self.path.parent) as draft:
            draft.write(mine)
            draft.flush()
            try:
                os.link(draft.name, self.path)
            except FileExistsError:
                with suppress(FileNotFoundError):
                    self.path.read_text()
                return False
        self.mine = mine
        return True

    def release(self):
        if self.path.read_text() == self.mine:
            self.path.unlink()


class SignedWithAHash(Signed):
    def signature(self):
        return hashlib.sha256(str(os.getpid()).encode()).hexdigest()


class SignedFromTheDevice(Signed):
    def signature(self):
        with open("/dev/urandom", "rb", buffering=0) as device:
            return base64.b32encode(device.read(10)).decode() + f":{random.getrandbits(64):016x}"


class TellsItsToken(Signed):
    """Each file that it leaves is named after a token that it drew when it was made, and one that it draws now."""

    def __init__(self, path):
        super().__init__(path)
        self.token = os.urandom(3).hex()

    def acquire(self):
        self.path.with_name(
            f"{self.token}.{os.urandom(3).hex()}".translate(str.maketrans("0123456789", "ghijklmnop"))
        ).touch()
        return super().acquire()


class Flocked:
    def __init__(self, path):
        self.path = path

    def acquire(self):
        descriptor = os.open(self.path + ".lock", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self.descriptor = descriptor
        return True

    def release(self):
        os.close(self.descriptor)


class BacksOff(Flocked):
    def acquire(self):
        while not super().acquire():
            time.sleep(random.uniform(0.1, 0.9))
        return True


class DiffersByItself(Flocked):
    """Sound. What it does depends on the processor time that it has used, as the order of racing threads would."""

    def acquire(self):
        if hashlib.sha256(str(time.process_time_ns()).encode()).digest()[0] % 2:
            os.access(self.path, os.F_OK)
        return super().acquire()


class PacksItsPid(Flocked):
    """Sound. Its file has the last holder's PID as a binary integer, which the next holder reads."""

    layout = "<i"

    def release(self):
        os.pread(self.descriptor, 16, 0)
        os.pwrite(self.descriptor, struct.pack(self.layout, os.getpid()), 0)
        super().release()


class PacksItsPidAsJavaDoes(PacksItsPid):
    layout = ">q"


class WritesMuch(Flocked):
    def acquire(self):
        Path(self.path + ".data").write_bytes(bytes(10**6) + os.urandom(1))
        return super().acquire()


class WritesNoise(Flocked):
    def acquire(self):
        Path(self.path + ".data").write_bytes(os.urandom(60000))
        return super().acquire()


class WritesItsUptime(Flocked):
    def acquire(self):
        Path(self.path + ".data").write_bytes(struct.pack("i", os.getpid()) + str(time.monotonic()).encode())
        return super().acquire()


class OpensBesideAChild(Flocked):
    def acquire(self):
        child = os.fork()
        for _ in range(3):
            os.close(os.open(self.path + ".data", os.O_RDONLY | os.O_CREAT))
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
        return super().acquire()


class LooksThroughAFolder:
    """Sound without crashes. A worker that is refused looks into the folder through a descriptor, as rmtree does."""

    def __init__(self, path):
        self.path = Path(path + ".lock")

    def acquire(self):
        with suppress(FileExistsError):
            self.path.mkdir()
            (self.path / "owner").touch()
            return True
        with suppress(FileNotFoundError):
            folder = os.open(self.path, os.O_RDONLY)
            os.access("owner", os.F_OK, dir_fd=folder)
            os.close(folder)
        return False

    def release(self):
        shutil.rmtree(self.path)


class OldestTicketWins:
    """Broken only on a clock that ticks: it reads the time before it files its ticket, and gives way on a tie."""

    def __init__(self, path):
        self.queue = Path(path + ".queue")
        self.queue.mkdir(exist_ok=True)

    def acquire(self):
        now = time.time_ns()
        self.ticket = self.queue / f"{now}-{os.getpid()}"
        self.ticket.touch()
        if any(each != self.ticket and int(each.name.split("-")[0]) <= now for each in self.queue.iterdir()):
            self.ticket.unlink()
            return False
        return True

    def release(self):
        self.ticket.unlink()


class SignsWithTheTime(Flocked):
    """Sound as long as two readings of the clock differ: it takes a marker with its own time in it for its own."""

    def acquire(self):
        mine, marker = str(time.time_ns()), Path(self.path + ".marker")
        with suppress(FileExistsError):
            marker.symlink_to(mine)
        with suppress(FileNotFoundError):
            return os.readlink(marker) == mine
        return False

    def release(self):
        os.unlink(self.path + ".marker")


class StealsOnceTimeHasMoved(Flocked):
    """Broken only on a clock that ticks: its third refusal takes the lock if two readings differ."""

    refusals = 0

    def acquire(self):
        if super().acquire():
            return True
        self.refusals += 1
        if self.refusals < 3 or time.time_ns() == time.time_ns():
            return False
        self.descriptor = os.open(os.devnull, os.O_RDONLY)
        return True


class InSQLite:
    """Sound: a lease in a row, with SQLite's rollback journal."""

    lease_seconds = 20

    @staticmethod
    def prepare(path):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("create table lease as select '' as owner, 0.0 as expires")

    def __init__(self, path):
        self.db = sqlite3.connect(path, timeout=0, isolation_level=None)

    def change(self, statement, *values):
        while True:
            try:
                return self.db.execute(f"update lease set {statement}", values).rowcount == 1
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                time.sleep(0.25)

    def acquire(self):
        owner, now = uuid.uuid4().hex, time.time()
        if has_won := self.change("owner = ?, expires = ? where expires < ?", owner, now + self.lease_seconds, now):
            self.owner = owner
        return has_won

    def release(self):
        self.change("expires = 0 where owner = ?", self.owner)
