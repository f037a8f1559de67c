"""What a process asks of the world that it shares with others, and what it is told.

A *request* is a system call on shared state, and its *answer* is all that the process learns from it. Both are plain
values, so they can be compared, and used as keys. The text of a history is made from them, and never read back.

Whatever may hold a PID or a random token is in the fields `path` and `data`, as text. Bytes are decoded as Latin-1,
which gives one character for each byte.
"""

import errno
import fcntl
import os
import stat
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from lockfuzz.data.constants import O_TMPFILE
from lockfuzz.data.words import joined

AT_THE_POSITION = -1  # The `offset` of a read or write that uses its open file's position.
NO_HANDLE = -1
NO_FOLLOW = 0x100  # In `flags`, for a call that acts on a symlink itself, and could have followed it.
WAITS = "waits"  # The `error` of a request for a kernel lock that leaves its process waiting.
NOW, KEPT = -1, -2  # What `utime` can do with one of a file's times, instead of setting it to a number.
# Longer contents are replaced by their digest, so that a large file costs no more memory than a small one.
LARGEST_CONTENT = 65536

_OPEN_FLAGS = {os.O_CREAT: "O_CREAT", os.O_EXCL: "O_EXCL", os.O_TRUNC: "O_TRUNC", O_TMPFILE: "O_TMPFILE"}
_ACCESS_MODES = ("O_RDONLY", "O_WRONLY", "O_RDWR", "O_ACCMODE")
_FLOCK_FLAGS = {1: "LOCK_SH", 2: "LOCK_EX", 8: "LOCK_UN", 4: "LOCK_NB"}
_LOCK_KINDS = {fcntl.F_RDLCK: "F_RDLCK", fcntl.F_WRLCK: "F_WRLCK", fcntl.F_UNLCK: "F_UNLCK"}
GETLK, SETLK, SETLKW, OFD_GETLK, OFD_SETLK, OFD_SETLKW, SETLEASE = 5, 6, 7, 36, 37, 38, 1024
RECORD_LOCK_COMMANDS = {
    GETLK: "F_GETLK",
    SETLK: "F_SETLK",
    SETLKW: "F_SETLKW",
    OFD_GETLK: "F_OFD_GETLK",
    OFD_SETLK: "F_OFD_SETLK",
    OFD_SETLKW: "F_OFD_SETLKW",
}
# The requests on a file, by what they do to it. Whether an `open` makes or changes one depends on its flags.
ONLY_LOOK = frozenset(("stat", "access", "readlink"))
MAKE_A_FILE = frozenset(("mkdir", "symlink", "mknod"))
REMOVE_A_NAME = frozenset(("unlink", "rmdir", "rename"))
CHANGE_NAMES = REMOVE_A_NAME | {"link"}  # Of a file that exists.
CHANGE_CONTENT = frozenset(("write", "truncate", "allocate"))
CHANGE_ATTRIBUTES = frozenset(("chmod", "chown", "utime", "setxattr", "removexattr"))
SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal")
FCNTL_COMMANDS = RECORD_LOCK_COMMANDS | {SETLEASE: "F_SETLEASE", 1026: "F_NOTIFY"}


class Span(NamedTuple):
    """The fields of a `struct flock` that describe a record lock."""

    kind: int
    whence: int = os.SEEK_SET
    start: int = 0
    length: int = 0


class Status(NamedTuple):
    """What `stat` says, with times in nanoseconds. A folder's links and size depend on the file system, and are 0."""

    mode: int
    inode: int
    links: int
    size: int
    modified: int
    changed: int


def status_of(mode: int, inode: int, links: int, size: int, modified: int, changed: int) -> Status:
    return Status(mode, inode, *((0, 0) if stat.S_ISDIR(mode) else (links, size)), modified, changed)


def text_or_digest(data: bytes | bytearray) -> str:
    return data.decode("latin-1") if len(data) <= LARGEST_CONTENT else blake2b(data, digest_size=16).hexdigest()


def as_text(path: str) -> str:
    """Returns a path with one character for each byte, as it is in a request."""
    return path if path.isascii() else os.fsencode(path).decode("latin-1")


class Request(Struct, frozen=True, cache_hash=True, gc=False):
    name: str  # The name that all variants of a system call share, such as "open" for `openat`.
    path: str = ""
    # A *handle* stands for an open file, as a descriptor does. Duplicates of a descriptor have the same handle, in all
    # of a worker's processes. An `open` names the handle that it will make.
    handle: int = NO_HANDLE
    # The flags, the command of `fcntl`, the whence of a seek, the number of a signal, or whether a `send` only reads.
    flags: int = 0
    data: str = ""  # The bytes to write, a second path, a symlink's text, or a PID.
    offset: int = AT_THE_POSITION
    size: int = 0
    mode: int = 0  # The permissions to set, with the umask applied.
    span: Span | None = None
    times: tuple[int, ...] = ()
    folders: tuple[int, ...] = ()  # For each path, the handle of the folder from which it was given, if any was.
    process: int = 0  # A worker's processes are numbered in the order of their start.
    # True if these fields leave out something that decides the call's effect, such as bytes that are only digested.
    is_opaque: bool = False

    def opens_with(self, flags: int) -> bool:
        return self.name == "open" and self.flags & flags == flags

    @property
    def creates(self) -> bool:
        return self.opens_with(os.O_CREAT)

    @property
    def insists_on_creating(self) -> bool:
        return self.opens_with(os.O_EXCL)

    @property
    def empties(self) -> bool:
        return self.opens_with(os.O_TRUNC)

    @property
    def is_read_only(self) -> bool:
        """Says whether an `open` or a `close` is of a file that cannot be written through it."""
        return self.flags & os.O_ACCMODE == os.O_RDONLY

    @property
    def is_about_a_lock(self) -> bool:
        return self.name == "flock" or self.span is not None

    @property
    def tests_a_lock(self) -> bool:
        return self.span is not None and self.flags in (GETLK, OFD_GETLK)

    @property
    def unlocks(self) -> bool:
        if self.span:
            return self.span.kind == fcntl.F_UNLCK and not self.tests_a_lock
        return self.name == "flock" and bool(self.flags & fcntl.LOCK_UN)

    @property
    def takes_a_lock(self) -> bool:
        return self.is_about_a_lock and not (self.unlocks or self.tests_a_lock)

    @property
    def is_exclusive(self) -> bool:
        if self.span:
            return self.span.kind == fcntl.F_WRLCK
        return self.name == "flock" and bool(self.flags & fcntl.LOCK_EX)

    @property
    def blocks(self) -> bool:
        """Says whether this is a request for a kernel lock that sleeps until the lock is granted."""
        if self.span:
            return self.flags in (SETLKW, OFD_SETLKW) and self.span.kind != fcntl.F_UNLCK
        return self.name == "flock" and self.flags in (fcntl.LOCK_SH, fcntl.LOCK_EX)

    @property
    def locks_its_open_file(self) -> bool:
        """Says whether a kernel lock is to belong to an open file, and not to a process."""
        return self.name == "flock" or self.flags in (OFD_GETLK, OFD_SETLK, OFD_SETLKW)

    @property
    def outline(self) -> "Request":
        """Keeps only what decides which faults the request can meet."""
        return Request(self.name, flags=self.flags, span=self.span and Span(self.span.kind))


class Answer(Struct, frozen=True, gc=False):
    error: str = ""  # The errno's name, or WAITS.
    value: int = 0  # A count of bytes, an offset, or a time.
    data: str = ""  # The bytes that were read, a symlink's text, a listing, or a PID.
    position: int = 0  # Where an append has left its open file, which a process can ask without being traced.
    status: Status | None = None
    span: Span | None = None


OK = Answer()
NO_REQUEST = Request("")


def outcome(result: int) -> Answer:
    """Returns the answer of a system call that says only whether it has failed, and with which errno."""
    if result >= 0:
        return OK
    # `errno.errorcode` has EDEADLK under its alias EDEADLOCK, and lacks the kernel's codes for a restart.
    return Answer("EDEADLK" if result == -errno.EDEADLK else errno.errorcode.get(-result, "interrupted"))


def detail_text(request: Request, other: str) -> str:
    """Returns a request's arguments for a history. `other` is as in `Syscall`."""
    if request.name in SIGNALLING:
        return f"{other}, signal {request.flags}"
    if request.name in ("rename", "link"):
        return f"to {other}" if other else ""
    return other or _flags_text(request.name, request.flags, request.span.kind if request.span else -1)


@lru_cache(maxsize=1024)
def _flags_text(name: str, flags: int, kind: int) -> str:
    if name == "open":
        return "|".join([_ACCESS_MODES[flags & os.O_ACCMODE], *(n for f, n in _OPEN_FLAGS.items() if flags & f == f)])
    if name == "flock":
        return "|".join(each for flag, each in _FLOCK_FLAGS.items() if flags & flag)
    if name == "fcntl":
        return joined(" ", (FCNTL_COMMANDS[flags], _LOCK_KINDS.get(kind, "")))
    return "O_RDONLY" if name == "close" and flags == os.O_RDONLY else ""


def result_text(request: Request, answer: Answer) -> str:
    return answer.error or (f"{answer.value} bytes" if request.name in ("read", "write") else "ok")
