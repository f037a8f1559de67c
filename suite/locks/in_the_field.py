"""These test locks break under the conditions of real deployments, such as containers. Some have a mended twin."""

import asyncio
import atexit
import errno
import fcntl
import os
import socket
import sys
import threading
from contextlib import suppress

from counters import locked
from twins import is_alive

from lockfuzz.targets.broken import Flock


class PidRecord:
    """This lock keeps its holder's PID in a symlink. It is sound on one host, among the processes of one user."""

    def __init__(self, path):
        self.path = path

    def is_held_by(self, pid, host):
        return is_alive(pid)

    def acquire(self):
        with locked(self.path + ".mutex"):
            with suppress(FileNotFoundError):
                pid, host = os.readlink(self.path).split()
                if self.is_held_by(int(pid), host):
                    return False
                os.unlink(self.path)
            os.symlink(f"{os.getpid()} {socket.gethostname()}", self.path)
        return True

    def release(self):
        os.unlink(self.path)


class TrustsOtherHosts(PidRecord):
    def is_held_by(self, pid, host):
        return host != socket.gethostname() or super().is_held_by(pid, host)


class NeverWaitsForItself(PidRecord):
    """This lock takes a record with its own PID for stale, though a holder in another container may have that PID."""

    def is_held_by(self, pid, host):
        return pid != os.getpid()


class TakesAnyErrorForDeath(PidRecord):
    def is_held_by(self, pid, host):
        with suppress(OSError):
            os.kill(pid, 0)
            return True
        return False


class KnowsAZombie(PidRecord):
    def is_held_by(self, pid, host):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
        return False


class ReadsCommandLines(PidRecord):
    def is_held_by(self, pid, host):
        with suppress(FileNotFoundError), open(f"/proc/{pid}/cmdline") as file:
            return file.read() == "my server\0--now\0"
        return False


class UndoesOnlyErrors(Flock):
    """This lock closes its file if acquire gets an OSError, but keeps the flock if acquire gets Ctrl-C."""

    undoes = OSError

    def acquire(self):
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, self.operation)
            os.write(descriptor, b"mine")
            threading.Thread(target=str).start()
        except self.undoes as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.descriptor = descriptor
        return True


class UndoesEverything(UndoesOnlyErrors):
    undoes = BaseException


class ForgetsItsMarker:
    """This lock clears its flag before it removes its marker, so an interrupted release cannot be repeated."""

    forgets_first = True

    def __init__(self, path):
        self.path, self.has_it = path, False

    def acquire(self):
        with suppress(FileExistsError):
            os.mkdir(self.path)
            self.has_it = True
            return True
        return False

    def release(self):
        if self.has_it:
            self.has_it = not self.forgets_first
            os.rmdir(self.path)
            self.has_it = False


class RemembersItsMarker(ForgetsItsMarker):
    forgets_first = False


class AcquiresInAThread(Flock):
    async def acquire(self):
        return await asyncio.to_thread(super().acquire)


class GivesBackWhenCancelled(Flock):
    async def acquire(self):
        attempt = asyncio.create_task(asyncio.to_thread(super().acquire))
        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:
            if await attempt:
                self.release()
            raise


class GuardsOneAwait(Flock):
    """This lock awaits twice after it has won, but releases only if it is cancelled at the first await.

    There is no system call between the two awaits.
    """

    guarded = 1

    async def acquire(self):
        if not super().acquire():
            return False
        for number in range(2):
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                if number < self.guarded:
                    self.release()
                raise
        return True


class GuardsEachAwait(GuardsOneAwait):
    guarded = 2


class ForgetsBeforeItsAwait(Flock):
    async def release(self):
        descriptor, self.descriptor = self.descriptor, -1
        await asyncio.sleep(0)
        os.close(descriptor)


class CountsCarelessly(Flock):
    """This reentrant lock increments its count outside its mutex, so two threads can lose an increment."""

    reentrant, holder_is = True, "process"

    def __init__(self, path):
        super().__init__(path)
        self.count, self.mutex = 0, threading.RLock()

    def acquire(self):
        with self.mutex:
            if self.descriptor < 0 and not super().acquire():
                return False
        count = self.count
        self.count = count + 1
        return True

    def release(self):
        with self.mutex:
            self.count -= 1
            if not self.count:
                super().release()


class CountsUnderItsMutex(CountsCarelessly):
    def acquire(self):
        with self.mutex:
            return super().acquire()


class CarriesOnWithoutFlock(Flock):
    def acquire(self):
        try:
            return super().acquire()
        except OSError as error:
            return error.errno == errno.ENOSYS


class TakesBothKinds(Flock):
    """This lock takes both a flock and a POSIX record lock, and so excludes locks of either kind."""

    def acquire(self):
        if not super().acquire():
            return False
        try:
            fcntl.lockf(self.descriptor, self.operation)
        except BlockingIOError:
            self.release()
            return False
        return True


def only_one(path):
    guard = Flock(path)
    if not guard.acquire():
        sys.exit("Another instance is running.")


def tidies_up_at_exit(path):
    only_one(path)
    atexit.register(os.unlink, path + ".lock")


def from_the_environment():
    only_one(os.environ["DATA"].removeprefix("file:") if IS_SET_UP else None)


IS_SET_UP = []

if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
    print("up and running")
    threading.Event().wait(float(sys.argv[3]))
