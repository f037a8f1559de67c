"""These test targets each guard a counter in a file, and each call of `work` adds one to the counter."""

import fcntl
import os
from contextlib import contextmanager

from lockfuzz.targets.broken import Counter

read = Counter.read


@contextmanager
def locked(path, how=fcntl.LOCK_EX):
    with open(path, "a") as file:
        fcntl.flock(file, how)
        yield file


def write(path, count):
    new = f"{path}.{os.getpid()}"
    with open(new, "w") as file:
        file.write(str(count))
    os.replace(new, path)


class NoLock:
    verify = staticmethod(Counter.verify)

    def __init__(self, path):
        self.path = path

    def work(self):
        write(self.path, read(self.path) + 1)


class LocksForItself(NoLock):
    def work(self):
        with locked(self.path + ".lock"):
            super().work()


class RaisesWhenBusy(NoLock):
    def work(self):
        with locked(self.path + ".lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
            super().work()


class LocksWhatItReplaces(NoLock):
    """This counter is broken: it locks the data file itself, which every update replaces by a new file."""

    def work(self):
        with locked(self.path):
            super().work()


class FlushesLate(NoLock):
    """This counter is broken: its buffered write reaches the file only after the lock is released."""

    def work(self):
        with open(os.open(self.path, os.O_RDWR | os.O_CREAT), "r+") as file, locked(self.path + ".lock"):
            file.write(f"{read(self.path) + 1:08}")


class LeavesAMarker(NoLock):
    def work(self):
        try:
            os.mkdir(self.path + ".lock")
        except FileExistsError:
            return False
        super().work()
        os.rmdir(self.path + ".lock")
        return True


class Appends(NoLock):
    """This counter is sound without a lock, because each update is one atomic append."""

    def work(self):
        with open(self.path, "ab", buffering=0) as file:
            file.write(b".")

    @staticmethod
    def verify(path, done, begun):
        assert done <= (os.path.getsize(path) if os.path.exists(path) else 0) <= begun


def add_one(path):
    write(path, read(path) + 1)


add_one.verify = Counter.verify


class Refuses(Counter):
    def work(self):
        return False


class TellsItsCounts(Counter):
    """This counter's `verify` fails once two updates have begun, with a message that shows the counts it was given."""

    @staticmethod
    def verify(path, done, begun):
        assert begun < 2, f"{done} of {begun}"


class SaysNothing(Counter):
    """This counter's `verify` fails with an assertion that has no message."""

    @staticmethod
    def verify(path, done, begun):
        assert done < 1


class VerifyIsNotStatic(Counter):
    def verify(self, path, done, begun):
        pass


class HasNoWork(Counter):
    work = None


class HasNoVerify(Counter):
    verify = None


class WorkRaises(Counter):
    def work(self):
        return self.misspelt
