"""These test locks have bugs that a search can easily overlook, or an interface that lockfuzz can easily misread."""

import fcntl
import os
import tempfile
import time
from contextlib import suppress

from lockfuzz.targets.broken import Flock, Marker


class PatientMarker(Marker):
    """This lock leaves its marker behind when a holder dies, and each contender polls for a while before giving up."""

    def acquire(self):
        for _ in range(8):
            if super().acquire():
                return True
            time.sleep(0.5)
        return False


class TwoRaces:
    """This lock has two races: its acquire checks and then creates the marker, and its release deletes it twice."""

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
    """This lock has the same two races, but renames a temporary file with a random name to make its marker."""

    def acquire(self):
        if os.path.lexists(self.path):
            return False
        descriptor, draft = tempfile.mkstemp(prefix="draft.", dir=os.path.dirname(self.path))
        os.close(descriptor)
        os.rename(draft, self.path)
        return True


class TwoRacesWithANumberedDraft(TwoRaces):
    """This lock's temporary file always has a run of digits in its name, as names from mkstemp only sometimes have."""

    def acquire(self):
        if os.path.lexists(self.path):
            return False
        draft = f"{os.path.dirname(self.path)}/draft.x{os.getpid():03}y"
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL))
        os.rename(draft, self.path)
        return True


class EarliestTicket:
    """This lock goes to the earliest ticket. It is racy: a ticket's time is read before the ticket is created."""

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
    """This lock is broken: the contender with the lowest PID wins, even if another process holds already."""

    number = staticmethod(os.getpid)


class CountsAtTheEnd(Flock):
    """This lock wrongly admits the third contender that it should refuse.

    The count of refusals is hard to notice: it is the last digit of a long number, at the end of a long file.
    """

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
    """This lock is broken after a short write: it gives up its flock before it writes the rest of its record.

    A contender that reads the partial record concludes that nobody holds the lock.
    """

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
    """This lock is racy only for a contender that has waited, which unlocks, locks again, and ignores a refusal."""

    def acquire(self):
        if not super().acquire():
            self.descriptor = os.open(self.path, os.O_RDWR)
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(self.descriptor, self.operation)
        return True


class Deadlocks(Flock):
    """This lock deadlocks: a contender waits for the lock while it holds a guard that the release needs."""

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


class BreaksEveryOtherTime(Flock):
    """This lock raises at every other refusal, counted across schedules in a file that lockfuzz takes for a log."""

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
    """This lock raises `Taken` at its first refusal, and `OutOfOrder` at every later refusal."""

    refusals = 0

    def acquire(self):
        if not super().acquire():
            self.refusals += 1
            raise Taken if self.refusals == 1 else OutOfOrder


class PreparedAfresh(Flock):
    """This lock's `prepare` makes files that cannot be restored from a copy, and logs each of its runs to OUTSIDE."""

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
    """This lock appends to its file at each release, and renames a full file even if a contender has it open."""

    def release(self):
        os.lseek(self.descriptor, 0, os.SEEK_END)
        os.write(self.descriptor, b"released\n")
        if os.fstat(self.descriptor).st_size > 70:
            os.rename(self.path, f"{self.path}.old")
        super().release()


class WearsOut(Flock):
    """This lock ignores a refusal once the same lock object has been released 25 times."""

    uses, most_uses = 0, 25

    def acquire(self):
        return super().acquire() or self.uses >= self.most_uses

    def release(self):
        self.uses += 1
        with suppress(OSError):
            super().release()


class TiresAtTheTenth(WearsOut):
    most_uses = 9


class SpinsOnTheClock(Flock):
    def acquire(self):
        readings = [time.monotonic_ns() for _ in range(1000)]
        assert readings == sorted(set(readings))
        while time.monotonic_ns() < readings[0] + 5 * 10**7:
            pass
        return super().acquire()
