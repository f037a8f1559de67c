"""Locks that use openat2's RESOLVE_ flags, renameat2's flags, or a clone of a file."""

import errno
import fcntl
import os
import struct
from contextlib import suppress

from meddling import syscall

from lockfuzz.targets.broken import Flock

NO_SYMLINKS, BENEATH, IN_ROOT = 4, 8, 16


def open_in(folder, name, flags, resolve):
    start = os.open(folder, os.O_PATH)
    try:
        how = struct.pack("3Q", flags, 0o600 if flags & os.O_CREAT else 0, resolve)
        os.close(syscall("openat2", start, name.encode(), how, len(how)))
    finally:
        os.close(start)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


class InItsRoot:
    def __init__(self, path):
        self.folder = os.path.dirname(path)

    def acquire(self):
        with suppress(FileExistsError):
            open_in(self.folder, "/../held", os.O_CREAT | os.O_EXCL, IN_ROOT)
            return True
        return False

    def release(self):
        os.unlink(f"{self.folder}/held")


class BeneathAFixedFolder(Flock):
    def acquire(self):
        folder = os.environ["OUTSIDE"]
        with suppress(FileExistsError):
            os.symlink("made", f"{folder}/link")
        tries = [("made", BENEATH), ("link", BENEATH), ("link", NO_SYMLINKS), ("../x", BENEATH), ("/made", BENEATH)]
        errors = [error_of(open_in, folder, name, os.O_CREAT, resolve) for name, resolve in tries]
        assert errors == ["ok", "ok", "ELOOP", "EXDEV", "EXDEV"], errors
        return super().acquire()


class Clones(Flock):
    def acquire(self):
        with open(f"{self.path}.copy", "w") as copy:
            # Every file system answers EBADF for this source, so the error shows that the kernel was not asked.
            assert error_of(fcntl.ioctl, copy, 0x40049409, -1) == errno.errorcode[errno.EOPNOTSUPP]
        return super().acquire()


class RenamesWithoutReplacing(Flock):
    def acquire(self):
        for name in "ab":
            os.close(os.open(self.path + name, os.O_CREAT))
        pairs = [((self.path + old).encode(), (self.path + new).encode()) for old, new in ("ab", "ac", "cb")]
        for old, new in pairs:
            error_of(syscall, "renameat2", -100, old, -100, new, 1)
        return super().acquire()


class SetsATimer(Flock):
    def acquire(self):
        timer = syscall("timerfd_create", 1, 0)
        syscall("timerfd_settime", timer, 0, struct.pack("4q", 0, 0, 60, 0), 0)
        os.close(timer)
        return super().acquire()
