"""Locks whose faults a search can overlook, or whose way of being called it can get wrong."""

import fcntl
import os
import tempfile
import time
from contextlib import suppress

from lockfuzz.targets.broken import Flock, Marker


class PatientMarker(Marker):
    """A dead holder's marker stays, and each contender polls for a while before it gives up."""

    def acquire(self):
        for _ in range(8):
            if super().acquire():
                return True
            time.sleep(0.5)
        return False


class TwoRaces:
    """It checks and then creates, in its acquire. And its release takes the marker away twice."""

    def __init__(self, path):
        self.path = path + ".lock"

    def acquire(self):
        if os.path.lexists(self.path):
            return False
        os.close(os.open(self.path, os.O_CREAT))
        return True

    def release(self):
        for _ in range(2):
            with suppress(FileNotFoundError):
                os.unlink(self.path)


class TwoRacesWithADraft(TwoRaces):
    def acquire(self):
        if os.path.lexists(self.path):
            return False
        descriptor, draft = tempfile.mkstemp(prefix="draft.", dir=os.path.dirname(self.path))
        os.close(descriptor)
        os.rename(draft, self.path)
        return True


class TwoRacesWithANumberedDraft(TwoRaces):
    """A name from mkstemp has digits in a row now and then. This one always has."""

    def acquire(self):
        if os.path.lexists(self.path):
            return False
        draft = f"{os.path.dirname(self.path)}/draft.x{os.getpid():03}y"
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL))
        os.rename(draft, self.path)
        return True


class EarliestTicket:
    """The earliest ticket wins, but a ticket's time is read before the ticket is there."""

    number = staticmethod(time.monotonic_ns)

    def __init__(self, path):
        self.folder, self.prefix = os.path.dirname(path), os.path.basename(path)

    def acquire(self):
        self.ticket = f"{self.prefix}-{self.number():020}"
        os.mkdir(f"{self.folder}/{self.ticket}")
        if self.ticket == min(name for name in os.listdir(self.folder) if name.startswith(self.prefix)):
            return True
        self.release()
        return False

    def release(self):
        os.rmdir(f"{self.folder}/{self.ticket}")


class LowestPid(EarliestTicket):
    """The lowest PID wins, even if it comes later."""

    number = staticmethod(os.getpid)


class CountsAtTheEnd(Flock):
    """The third refusal lets its contender in. The count is a long number, at the end of a long file."""

    def acquire(self):
        if super().acquire():
            return True
        with open(self.path, "r+") as file:
            count = int(file.read() or 500_000) + 1
            file.seek(0)
            file.write(f"{count:600}")
        return count == 500_003

    def release(self):
        if self.descriptor >= 0:
            super().release()


class TrustsHalfARecord(Flock):
    """A record counts as soon as it is not empty. If its write is short, the guard is given up before the rest."""

    def acquire(self):
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.read(9) == b"occupied":
                return False
            written = os.pwrite(file.fileno(), b"occupied", 0)
            fcntl.flock(file, fcntl.LOCK_UN)
            if written < len(b"occupied"):
                os.pwrite(file.fileno(), b"occupied"[written:], written)
        return True

    def release(self):
        os.truncate(self.path, 0)


class RacesAfterWaiting(Flock):
    """Only a contender that has had to wait gives up its lock for a moment, and takes it again without looking."""

    def acquire(self):
        if not super().acquire():
            self.descriptor = os.open(self.path, os.O_RDWR)
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(self.descriptor, self.operation)
        return True


class Deadlocks(Flock):
    """A contender waits for the lock inside the guard that the release needs."""

    operation = fcntl.LOCK_EX

    def guard(self):
        file = open(self.path + ".guard", "a")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def acquire(self):
        with self.guard():
            return super().acquire()

    def release(self):
        with self.guard():
            super().release()


class BreaksOnlyUntraced(Flock):
    """After a refusal, that is. Nothing that a search finds without the tracer can be shown with it."""

    refused = False

    def acquire(self):
        with open("/proc/self/status") as status:
            if self.refused and "TracerPid:\t0\n" in status.read():
                return True
        self.refused = not super().acquire()
        return not self.refused

    def release(self):
        if self.descriptor >= 0:
            super().release()


class BreaksEveryOtherTime(Flock):
    """In every other process that is refused. The count is kept where lockfuzz sees only a log."""

    def acquire(self):
        if super().acquire():
            return True
        with open(os.environ["OUTSIDE"], "ab") as tally:
            tally.write(b"x")
            if tally.tell() % 2:
                raise ValueError("odd")
        return False


class ManyPoints(Flock):
    def acquire(self):
        for _ in range(25):
            os.path.exists(self.path)
        return super().acquire()


class Slow(Flock):
    def __init__(self, path):
        super().__init__(path)
        end = time.process_time() + 0.05
        while time.process_time() < end:
            sum(range(10_000))


class Taken(Exception):
    pass


class OutOfOrder(Exception):
    pass


class RaisesTwoWays(Flock):
    refusals = 0

    def acquire(self):
        if not super().acquire():
            self.refusals += 1
            raise Taken if self.refusals == 1 else OutOfOrder


class PreparedAfresh(Flock):
    """Its `prepare` makes what could not be put back from a copy, and notes each of its runs."""

    @staticmethod
    def prepare(path):
        os.mkfifo(path)
        os.link(path, path + ".twin")
        with open(os.environ["OUTSIDE"], "a") as log:
            log.write(f"{os.path.basename(path)}\n")

    def __init__(self, path):
        super().__init__(path)
        assert os.path.samefile(path, path + ".twin")


_current = None


def grab(path):
    global _current
    _current = Flock(path)
    return _current.acquire()


def let_go(path):
    _current.release()


class RotatesItsFile(Flock):
    """Each release adds to the file, and a full one is moved away under a contender that has opened it."""

    def release(self):
        os.lseek(self.descriptor, 0, os.SEEK_END)
        os.write(self.descriptor, b"released\n")
        if os.fstat(self.descriptor).st_size > 70:
            os.rename(self.path, f"{self.path}.old")
        super().release()


class WearsOut(Flock):
    """A lock object that has been used often no longer minds a refusal."""

    uses = 0

    def acquire(self):
        return super().acquire() or self.uses >= 25

    def release(self):
        self.uses += 1
        with suppress(OSError):
            super().release()


class SpinsOnTheClock(Flock):
    def acquire(self):
        readings = [time.monotonic_ns() for _ in range(1000)]
        assert readings == sorted(set(readings))
        while time.monotonic_ns() < readings[0] + 5 * 10**7:
            pass
        return super().acquire()
