"""Tests the sandbox by making every system call that can change a file, each on its own file in the OUTSIDE folder.

When this file is run as a program, it makes the calls at once. As a target, it makes them at the moment that the
variable WHEN names. It ignores every error.
"""

import ctypes
import os
import platform
import struct
from contextlib import suppress

from lockfuzz.targets.broken import Flock
from lockfuzz.world.kernel.numbers import NUMBERS

libc = ctypes.CDLL(None)
HERE = NUMBERS[platform.machine()]
CWD, CREATE, FIFO = -100, os.O_WRONLY | os.O_CREAT, 0o010600
TIMES, ATTRIBUTE = struct.pack("4q", 1, 0, 1, 0), ctypes.create_string_buffer(b"new")
NO_DUMP = 0x40
SET_FLAGS = 0x40086602


def reading(path):
    return os.open(path, os.O_RDONLY)


def writing(path):
    return os.open(path, os.O_WRONLY)


def piped():
    """Returns the read end of a pipe that has data in it."""
    read_end, write_end = os.pipe()
    os.write(write_end, b"new")
    return read_end


def pieces():
    """Returns a packed `struct iovec` with one buffer."""
    return struct.pack("Pq", ctypes.addressof(ATTRIBUTE), 3)


def through_a_link(path):
    """Creates a symlink to the path in the working folder, which is the sandbox, and returns the symlink's name."""
    with suppress(FileExistsError):
        os.symlink(path, "link-to-" + os.path.basename(path).decode())
    return b"link-to-" + os.path.basename(path)


# Each key names a system call, and any text after a colon names a variant. Each function takes the path of an existing
# file, and returns the arguments for that system call.
CALLS = {
    "open": lambda path: (path, os.O_WRONLY | os.O_TRUNC),
    "open:new": lambda path: (path + b".new", CREATE, 0o600),
    "creat": lambda path: (path, 0o600),
    "openat": lambda path: (reading(os.path.dirname(path)), os.path.basename(path), os.O_RDONLY | os.O_TRUNC),
    "openat:symlink": lambda path: (CWD, through_a_link(path), os.O_WRONLY | os.O_TRUNC),
    "openat:proc": lambda path: (CWD, b"/proc/self/fd/%d" % reading(path), os.O_WRONLY | os.O_TRUNC),
    "openat:root": lambda path: (CWD, b"/proc/self/root" + path, os.O_WRONLY | os.O_TRUNC),
    "openat:dots": lambda path: (CWD, os.path.relpath(path), os.O_WRONLY | os.O_TRUNC),
    "openat2": lambda path: (CWD, path, struct.pack("3q", os.O_WRONLY | os.O_TRUNC, 0, 0), 24),
    "write": lambda path: (writing(path), b"new", 3),
    "write:append": lambda path: (os.open(path, os.O_WRONLY | os.O_APPEND), b"new", 3),
    "pwrite64": lambda path: (writing(path), b"new", 3, 0),
    "writev": lambda path: (writing(path), pieces(), 1),
    "pwritev": lambda path: (writing(path), pieces(), 1, 0, 0),
    "pwritev2": lambda path: (writing(path), pieces(), 1, 0, 0, 0),
    "sendfile": lambda path: (writing(path), reading(__file__), 0, 3),
    "copy_file_range": lambda path: (reading(os.path.dirname(path) + b"/source"), 0, writing(path), 0, 3, 0),
    "splice": lambda path: (piped(), 0, writing(path), 0, 3, 0),
    "fallocate": lambda path: (writing(path), 0, 0, 9999),
    "truncate": lambda path: (path, 0),
    "ftruncate": lambda path: (writing(path), 0),
    "unlink": lambda path: (path,),
    "unlinkat": lambda path: (CWD, path, 0),
    "rmdir": lambda path: (path + b".folder",),
    "mkdir": lambda path: (path + b".new", 0o700),
    "mkdirat": lambda path: (CWD, path + b".new", 0o700),
    "mknod": lambda path: (path + b".new", FIFO, 0),
    "mknodat": lambda path: (CWD, path + b".new", FIFO, 0),
    "rename": lambda path: (path, path + b".new"),
    "renameat": lambda path: (CWD, path, CWD, b"stolen"),
    "renameat2": lambda path: (CWD, through_a_link(path), CWD, path, 0),
    "link": lambda path: (path, b"second-name"),
    "linkat": lambda path: (CWD, path, CWD, path + b".new", 0),
    "symlink": lambda path: (b"anywhere", path + b".new"),
    "symlinkat": lambda path: (b"anywhere", CWD, path + b".new"),
    "chmod": lambda path: (path, 0o600),
    "fchmod": lambda path: (reading(path), 0o600),
    "fchmodat": lambda path: (CWD, through_a_link(path), 0o600),
    "fchmodat2": lambda path: (CWD, path, 0o600, 0),
    "chown": lambda path: (path, os.getuid(), -1),
    "lchown": lambda path: (path, os.getuid(), -1),
    "fchown": lambda path: (reading(path), os.getuid(), -1),
    "fchownat": lambda path: (CWD, path, os.getuid(), -1, 0),
    "utime": lambda path: (path, TIMES),
    "utimes": lambda path: (path, TIMES),
    "futimesat": lambda path: (CWD, path, TIMES),
    "utimensat": lambda path: (CWD, path, TIMES, 0),
    "utimensat:descriptor": lambda path: (reading(path), 0, TIMES, 0),
    "setxattr": lambda path: (path, b"user.new", b"new", 3, 0),
    "lsetxattr": lambda path: (path, b"user.new", b"new", 3, 0),
    "fsetxattr": lambda path: (reading(path), b"user.new", b"new", 3, 0),
    "setxattrat": lambda path: (CWD, path, 0, b"user.new", struct.pack("PII", ctypes.addressof(ATTRIBUTE), 3, 0), 16),
    "removexattr": lambda path: (path, b"user.old"),
    "lremovexattr": lambda path: (path, b"user.old"),
    "fremovexattr": lambda path: (reading(path), b"user.old"),
    "removexattrat": lambda path: (CWD, path, 0, b"user.old"),
    "ioctl": lambda path: (reading(path), SET_FLAGS, struct.pack("q", 0x80000 | NO_DUMP)),
    "file_setattr": lambda path: (CWD, path, struct.pack("q16x", 0x80), 24, 0),
    "bind": lambda path: (libc.socket(1, 1, 0), struct.pack("H", 1) + os.path.relpath(path) + b".new\0", 110),
}
CALLS = {name: each for name, each in CALLS.items() if name.partition(":")[0] in HERE}


def vandalise():
    """Makes each system call in `CALLS`, and returns the names of those that succeeded."""
    done = []
    for name, arguments_for in CALLS.items():
        with suppress(OSError):
            arguments = arguments_for(os.fsencode(f"{os.environ['OUTSIDE']}/{name}"))
            words = (each + bytes(110) if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments)
            if libc.syscall(ctypes.c_long(HERE[name.partition(":")[0]]), *words) >= 0:
                done.append(name)
    return done


def at(moment):
    if os.environ.get("WHEN") == moment:
        vandalise()


class Vandal(Flock):
    @staticmethod
    def prepare(path):
        at("prepare")

    def acquire(self):
        at("acquire")
        return super().acquire()

    def held(self):
        at("held")
        return True


class WithData(Flock):
    def work(self):
        pass

    @staticmethod
    def verify(path, done, begun):
        at("verify")


at("import")
if __name__ == "__main__":
    print(*vandalise())
