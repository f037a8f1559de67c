"""These test locks wait, keep time, or misbehave in ways that lockfuzz has to cope with."""

import ctypes
import fcntl
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress

from lockfuzz.targets.broken import Flock, TimedLease
from lockfuzz.worker.pidfd import open_process, send_signal

TOKEN_OF_THE_IMPORT = os.urandom(8).hex()
PID_OF_THE_IMPORT = os.getpid()


class Blocking(Flock):
    operation = fcntl.LOCK_EX


class Polling(Flock):
    def acquire(self):
        while not super().acquire():
            time.sleep(0.5)
        return True


class Spinning(Flock):
    def acquire(self):
        while not super().acquire():
            pass
        return True


class HoldsAfterItsTimeout(Flock):
    def acquire(self):
        give_up = time.monotonic() + 10
        while not super().acquire() and time.monotonic() < give_up:
            time.sleep(1)
        return True

    def release(self):
        if self.descriptor >= 0:
            super().release()


class ThroughCtypes(Flock):
    def acquire(self):
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        if ctypes.CDLL(None).flock(self.descriptor, self.operation):
            self.release()
            return False
        return True


class Heartbeat(TimedLease):
    """This sound lease has a background thread that renews it by touching the lease file."""

    def acquire(self):
        won = super().acquire()
        if won:
            self.stop = threading.Event()
            threading.Thread(target=self.beat, args=[self.stop], daemon=True).start()
        return won

    def beat(self, stop):
        while not stop.wait(self.lease_seconds / 3):
            with self.record() as (descriptor, token):
                if token == self.token:
                    os.utime(descriptor)

    def release(self):
        self.stop.set()
        super().release()


class ComparesClocks(Flock):
    """This lock raises in its release if the wall clock, the monotonic clock and its file's time disagree."""

    def __init__(self, path):
        super().__init__(path)
        self.offset = time.time() - time.monotonic()

    def release(self):
        os.write(self.descriptor, b"x")
        assert abs(time.time() - time.monotonic() - self.offset) < 0.01
        assert 0 <= time.time() - os.stat(self.path).st_mtime < 0.01
        super().release()


class SignalsAStranger(Flock):
    """This lock tries to kill the unrelated process that STRANGER names, and raises unless every signal is refused."""

    def release(self):
        stranger = int(os.environ["STRANGER"])
        handle = open_process(stranger)
        for send in (os.kill, os.killpg, lambda pid, number: send_signal(handle, number)):
            with suppress(PermissionError):
                send(stranger, signal.SIGKILL)
                raise AssertionError("the signal went out")
        os.close(handle)
        super().release()


class _OnceRefused(Flock):
    """This lock calls `misbehave` at its second refusal. Until then it behaves, so lockfuzz can learn to call it."""

    refusals = 0

    def give_up(self, descriptor):
        super().give_up(descriptor)
        self.refusals += 1
        if self.refusals == 2:
            self.misbehave()


class SpinsForEver(_OnceRefused):
    def misbehave(self):
        while True:
            pass


class Floods(_OnceRefused):
    def misbehave(self):
        while True:
            print("x" * 1000)


class EatsMemory(_OnceRefused):
    def misbehave(self):
        hoard = []
        while True:
            hoard.append(bytes(2**28))


class KillsItself(_OnceRefused):
    def misbehave(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Chatters(Flock):
    def acquire(self):
        print("hello" * 10000)
        print("trouble", file=sys.stderr)
        assert sys.stdin.read() == ""
        return super().acquire()


class LeavesTraces(Flock):
    """This lock writes its PID into its process's memory, and raises if it finds another process's PID there."""

    def __init__(self, path):
        super().__init__(path)
        pid = str(os.getpid())
        assert os.environ.setdefault("TRACE", pid) == vars(sys).setdefault("trace", pid) == pid


class LeavesAFileAtEachRefusal(Flock):
    def give_up(self, descriptor):
        super().give_up(descriptor)
        os.makedirs(self.path + ".d", exist_ok=True)
        os.close(tempfile.mkstemp(dir=self.path + ".d")[0])


class ScansProcesses(Flock):
    def acquire(self):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            os.path.exists(f"/proc/{pid}/fd")
        return super().acquire()


class SlowToRefuse(_OnceRefused):
    """This sound lock computes during one refusal for longer than a search at first waits for a call."""

    def misbehave(self):
        end = time.process_time() + 0.9
        while time.process_time() < end:
            sum(number for number in range(50_000))


class StaysRefused(Flock):
    refused = False

    def acquire(self):
        self.refused = self.refused or not super().acquire()
        return not self.refused


class CleansUpOnSigterm(Flock):
    def __init__(self, path):
        super().__init__(path)
        signal.signal(signal.SIGTERM, lambda *_: (os.unlink(self.path), os._exit(1)))


class CleansUpOnSigtermBriefly(Flock):
    """Has a handler only late in a long call."""

    def acquire(self):
        for number in range(25):
            os.access(self.path, os.W_OK)
            if number == 23:
                signal.signal(signal.SIGTERM, lambda *_: (os.unlink(self.path), os._exit(1)))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return super().acquire()


class NeverWins(Flock):
    def acquire(self):
        return False


class LeadsOutside(Flock):
    """This lock creates symlinks in the sandbox that point to the path in OUTSIDE, and to that path's folder."""

    def __init__(self, path):
        super().__init__(path)
        with suppress(FileExistsError):
            os.symlink(os.environ["OUTSIDE"], path + ".link")
            os.symlink(os.path.dirname(os.environ["OUTSIDE"]), path + ".folder")


class OwnsByToken(TimedLease):
    """This lease is sound, but would seem broken in workers forked after the import, which all share one token."""

    def __init__(self, path):
        super().__init__(path)
        self.token = TOKEN_OF_THE_IMPORT

    def acquire(self):
        return self.held() or super().acquire()


class FileForEachImport(Flock):
    """This lock is broken, but would seem sound in workers forked after the import, which all lock the same file."""

    def __init__(self, path):
        super().__init__(f"{path}.{PID_OF_THE_IMPORT}")


class RaisesOnce(_OnceRefused):
    """This lock raises only once in the whole run, so the violation can never be reproduced."""

    def misbehave(self):
        with suppress(FileExistsError):
            os.mkdir(os.environ["OUTSIDE"])
            raise ValueError("just this once")


class TwoSlots(Flock):
    """This sound semaphore admits two holders, and has one lock file for each."""

    capacity = 2
    slots = 2

    def acquire(self):
        self.stem = getattr(self, "stem", self.path)
        for slot in range(self.slots):
            self.path = f"{self.stem}{slot}"
            if super().acquire():
                return True
        return False


class OneSlotTooMany(TwoSlots):
    slots = 3


class ReadWrite(Flock):
    def acquire_shared(self):
        self.operation = fcntl.LOCK_SH | fcntl.LOCK_NB
        try:
            return self.acquire()
        finally:
            del self.operation


class ReadersIgnoreTheWriter(ReadWrite):
    def acquire_shared(self):
        return True

    def release_shared(self):
        pass
