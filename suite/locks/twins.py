"""These test locks come in pairs, one broken and one mended, for each suggested fix and each kind of race."""

import atexit
import fcntl
import os
import threading
import time
from contextlib import contextmanager, suppress

from lockfuzz.targets.broken import Flock, Marker, TimedLease, UnlinksOnRelease


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


class LocksTheFolder(Flock):
    def acquire(self):
        self.descriptor = os.open(os.path.dirname(self.path), os.O_RDONLY)
        try:
            fcntl.flock(self.descriptor, self.operation)
        except BlockingIOError:
            os.close(self.descriptor)
            return False
        return True


class UnlinksAndChecks(UnlinksOnRelease):
    def acquire(self):
        while super().acquire():
            with suppress(FileNotFoundError):
                if os.path.samestat(os.stat(self.path), os.fstat(self.descriptor)):
                    return True
            os.close(self.descriptor)
        return False


class CleansUpAtExit(Flock):
    def __init__(self, path):
        super().__init__(path)
        atexit.register(self.clean_up)

    def clean_up(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)


class CleansUpItsOwn(CleansUpAtExit):
    def clean_up(self):
        if self.descriptor >= 0:
            super().clean_up()


class PidMarker:
    """This lock creates its PID file atomically, but checks and removes a stale PID file in two separate steps."""

    def __init__(self, path):
        self.path = path + ".pid"

    def signature(self, pid):
        return str(pid)

    def publish(self):
        draft = f"{self.path}.{os.getpid():07}"
        with open(draft, "w") as file:
            file.write(self.signature(os.getpid()))
        try:
            os.link(draft, self.path)
        finally:
            os.unlink(draft)

    def is_stale(self, text):
        pid = int(text.split()[0])
        return not is_alive(pid) or text != self.signature(pid)

    def acquire(self):
        with suppress(FileNotFoundError):
            with open(self.path) as file:
                text = file.read()
            if not self.is_stale(text):
                return False
            os.unlink(self.path)
        try:
            self.publish()
        except FileExistsError:
            return False
        return True

    def release(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)


class Guarded:
    """This mixin runs a lock's acquire under a flock on the lock's folder."""

    @contextmanager
    def guard(self):
        folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def acquire(self):
        with self.guard():
            return super().acquire()


class GuardedPidMarker(Guarded, PidMarker):
    pass


class KnowsStartTime(GuardedPidMarker):
    def signature(self, pid):
        with open(f"/proc/{pid}/stat") as file:
            return f"{pid} {file.read().rpartition(') ')[2].split()[19]}"


class CreatesThenWrites(PidMarker):
    def publish(self):
        with open(self.path, "x") as file:
            file.write(self.signature(os.getpid()))

    def is_stale(self, text):
        return not text or super().is_stale(text)


class GivesEmptyMarkersTime(CreatesThenWrites):
    def is_stale(self, text):
        return time.time() - os.stat(self.path).st_mtime > 2 if not text else super().is_stale(text)


class IgnoresFailedWrite(Guarded, GivesEmptyMarkersTime):
    def signature(self, pid):
        # The words keep a short write from cutting the PID, since half a PID could name a real process of this machine.
        return f"{pid} is the holder"

    def publish(self):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        with suppress(OSError):
            os.write(descriptor, self.signature(os.getpid()).encode())
        os.close(descriptor)


class ChecksThenCreates:
    mode = "w"

    def __init__(self, path):
        self.path = path + ".lock"

    def acquire(self):
        if os.path.exists(self.path):
            return False
        try:
            open(self.path, self.mode).close()
        except FileExistsError:
            return False
        return True

    def release(self):
        with suppress(FileNotFoundError):
            os.unlink(self.path)


class CreatesExclusively(ChecksThenCreates):
    mode = "x"


class ClosesInChild(Flock):
    def __init__(self, path):
        super().__init__(path)
        os.register_at_fork(after_in_child=self.release)

    def release(self):
        if self.descriptor >= 0:
            super().release()


class HoldsOffForks(ClosesInChild):
    """This lock makes a fork wait until any release that is under way has finished."""

    def __init__(self, path):
        self.guard = threading.Lock()
        undo = self.guard.release
        os.register_at_fork(before=self.guard.acquire, after_in_parent=undo, after_in_child=undo)
        super().__init__(path)

    def release(self):
        with self.guard:
            super().release()


class Unlocks(Flock):
    def release(self):
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        super().release()


class UnlocksInOwnProcess(Unlocks):
    def __init__(self, path):
        super().__init__(path)
        self.pid = os.getpid()

    def release(self):
        (Unlocks if self.pid == os.getpid() else Flock).release(self)


class ForgetsBeforeUnlocking(Flock):
    def release(self):
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.ftruncate(descriptor, 0)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


class RecordLock(Flock):
    def acquire(self):
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.lockf(descriptor, self.operation)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self.descriptor = descriptor
        return True


class AbsoluteMarker(Marker):
    def __init__(self, path):
        super().__init__(os.path.abspath(path))


class Resolves(Flock):
    def __init__(self, path):
        super().__init__(os.path.realpath(path))


class Counted(Flock):
    reentrant = True
    count = 0

    def acquire(self):
        won = self.count > 0 or super().acquire()
        self.count += won
        return won

    def release(self):
        self.count -= 1
        if not self.count:
            super().release()


class CountedForEachThread(threading.local, Counted):
    def __init__(self, path):
        Counted.__init__(self, path)


class RemovesAnyLease(TimedLease):
    def release(self):
        with self.record(), suppress(FileNotFoundError):
            os.unlink(self.path)


class TakesOverByAge(CreatesExclusively):
    lease_seconds = 3600

    def acquire(self):
        with suppress(FileNotFoundError):
            if time.time() - os.path.getmtime(self.path) > self.lease_seconds:
                os.unlink(self.path)
        return super().acquire()


class ForksAHelper:
    """This flock starts a child process that inherits its descriptor, and so outlives a holder that is killed."""

    def __init__(self, path):
        self.path = path + ".lock"

    def acquire(self):
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self.descriptor)
            return False
        self.child = os.fork()
        if not self.child:
            self.in_the_child()
            time.sleep(10**6)
        return True

    def in_the_child(self):
        pass

    def release(self):
        os.kill(self.child, 9)
        os.waitpid(self.child, 0)
        os.close(self.descriptor)


class HelperClosesTheLock(ForksAHelper):
    def in_the_child(self):
        os.close(self.descriptor)


class FlushesInRelease:
    """This counter leaves its new value in a buffer, which its release writes only after unlocking."""

    def __init__(self, path):
        self.path = path

    def acquire(self):
        self.file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT), "r+b")
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.file.close()
            return False
        return True

    def work(self):
        self.file.write(b"%08d" % (int(os.pread(self.file.fileno(), 8, 0) or 0) + 1))

    def release(self):
        fcntl.flock(self.file, fcntl.LOCK_UN)
        self.file.close()

    @staticmethod
    def verify(path, done, begun):
        with open(path) as file:
            assert done <= int(file.read() or 0) <= begun
