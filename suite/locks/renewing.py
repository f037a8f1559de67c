"""These test locks are leases that keep their expiry time in a file. Some of them renew the lease in the background."""

import asyncio
import json
import os
import threading
import time
from contextlib import suppress

from counters import locked


class WritesItsExpiry:
    """This sound lease writes its token and its expiry time to a file, under a flock."""

    lease_seconds = 12
    clock = staticmethod(time.time)

    def __init__(self, path):
        self.path, self.token = path, os.urandom(4).hex()

    def owner(self):
        with suppress(FileNotFoundError), open(self.path) as file:
            token, end = json.load(file)
            return token if self.clock() < end else None
        return None

    def sign(self):
        record = [self.token, self.clock() + self.lease_seconds]
        with open(self.path + ".new", "w") as file:
            json.dump(record, file)
        os.replace(self.path + ".new", self.path)

    def acquire(self):
        with locked(self.path + ".mutex"):
            if self.owner():
                return False
            self.sign()
        return True

    def release(self):
        with locked(self.path + ".mutex"):
            if self.owner() == self.token:
                os.unlink(self.path)


class ByTheMonotonicClock(WritesItsExpiry):
    clock = staticmethod(time.monotonic)


class Renews(WritesItsExpiry):
    """This sound lease has a background thread that renews it, and that carries on after an OSError."""

    gets_over = OSError

    def acquire(self):
        if not super().acquire():
            return False
        self.done = threading.Event()
        threading.Thread(target=self.keep, args=[self.done], daemon=True).start()
        return True

    def keep(self, done):
        while not done.wait(3):
            with suppress(self.gets_over):
                self.renew()

    def renew(self):
        with locked(self.path + ".mutex"):
            if self.owner() == self.token:
                self.sign()

    def release(self):
        self.done.set()
        super().release()


class StopsAtAnError(Renews):
    gets_over = ()


class RemovesThenRenews(Renews):
    def renew(self):
        os.unlink(self.path)
        self.sign()


class OnlySaysThatItRenews(WritesItsExpiry):
    renews = True


class RenewsInATask(Renews):
    """This sound lease is renewed by an asyncio task instead of a thread."""

    async def acquire(self):
        if not WritesItsExpiry.acquire(self):
            return False
        self.task = asyncio.create_task(self.keep())
        return True

    async def keep(self):
        while True:
            await asyncio.sleep(3)
            self.renew()

    def release(self):
        self.task.cancel()
        WritesItsExpiry.release(self)


class RenewsInAChild(WritesItsExpiry):
    """This lease is renewed by a child process, which goes on renewing it after the holder has been killed."""

    renews = True

    def acquire(self):
        if not super().acquire():
            return False
        parent, self.child = os.getpid(), os.fork()
        while not self.child:
            time.sleep(3)
            if not self.keeps_renewing(parent):
                os._exit(0)
            self.sign()
        return True

    def keeps_renewing(self, parent):
        return True

    def release(self):
        os.kill(self.child, 9)
        os.waitpid(self.child, 0)
        super().release()


class ChildEndsWithItsParent(RenewsInAChild):
    def keeps_renewing(self, parent):
        return os.getppid() == parent


class RenewsWithoutLooking(Renews):
    """A renewal that was paused for longer than the lease renames its record over that of the next holder."""

    def renew(self):
        if self.owner() == self.token:
            self.sign()
