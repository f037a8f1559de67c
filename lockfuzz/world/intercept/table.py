"""The table of what each system call on a file asks, and what it answers.

`ask` reads a request from a thread that is about to make the call, and `answer` reads the result once it has. To type
one more call, give it a row in `_ASKS` if it has more arguments than its file, and one in `_ANSWERS` if it says more
than whether it has failed. The model treats a call as opaque until it has a rule for it.
"""

import fcntl
import os
import stat
import struct
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from lockfuzz.data.constants import O_TMPFILE
from lockfuzz.data.exchange import (
    AT_THE_POSITION,
    KEPT,
    LARGEST_CONTENT,
    NO_FOLLOW,
    NO_HANDLE,
    NOW,
    OK,
    RECORD_LOCK_COMMANDS,
    Answer,
    Request,
    Span,
    Status,
    as_text,
    outcome,
    status_of,
    text_or_digest,
)
from lockfuzz.world.confinement.effects import follows_last_link, open_flags, resolve_flags
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.state.tasks import Entry, Process
from lockfuzz.world.time.clock import SECOND

FLOCK_STRUCT = struct.Struct("hhqqi4x")  # A struct flock has the lock's type, whence, start, length and PID.
# A struct linux_dirent64 starts with the inode, the offset of the next entry, the entry's length and the file's type.
DIRENT = struct.Struct("QqHB")
# Each of these gives the inode, mode, links, size, and the seconds and nanoseconds of two times, in its own order.
_STAT = struct.Struct("8xQQI20xq32xqqqq" if ptrace.MACHINE == "x86_64" else "8xQII24xq32xqqqq")
_STATX = struct.Struct("16xI8xH2xQq48xqI4xqI")
_AT_REMOVEDIR = 0x200
_SPECIAL_TIMES = {2**30 - 1: NOW, 2**30 - 2: KEPT}  # UTIME_NOW and UTIME_OMIT.
_WITH_AN_OFFSET = ("pread64", "preadv", "preadv2", "pwrite64", "pwritev", "pwritev2")
MOST_BUFFERS = 1024  # The kernel refuses a vectored call with more.


class Asking(Struct, frozen=True):
    tid: int
    spec: Spec
    arguments: Entry
    process: Process
    with_contents: bool  # Bytes are read only for a run that has a trace.

    @property
    def rest(self) -> Entry:
        """Gives the arguments that follow those which name the file."""
        descriptor_at, path_at = self.spec.files[-1]
        return self.arguments[(descriptor_at or 0 if path_at is None else path_at) + 1 :]

    @property
    def buffers(self) -> list[tuple[int, int]]:
        address, count = self.arguments[1:3]
        if "v" not in self.spec.kernel_name:
            return [(address, count)]
        return [ptrace.read_pair(self.tid, address + 16 * number) for number in range(min(count, MOST_BUFFERS))]


Fields = dict[str, Any]


def ask(call: Asking, path: str, destination: str = "") -> Request:
    """`path` is empty if the call names its file by a descriptor. `destination` is that of a rename or a link."""
    spec, process = call.spec, call.process
    fields = _ASKS[spec.name](call) if spec.name in _ASKS else {}
    if destination:
        fields["data"] = as_text(destination)
    if path:
        fields["path"] = as_text(path)
        bases = [None if at is None else process.handles.get(as_int(call.arguments[at])) for at, _ in spec.files]
        if any(bases):
            fields["folders"] = tuple(base.number if base else NO_HANDLE for base in bases)
    elif (at := spec.files[0][0]) is not None:
        if handle := process.handles.get(as_int(call.arguments[at])):
            fields["handle"] = handle.number
        if spec.name == "close":
            fields["flags"] = handle.flags & os.O_ACCMODE if handle else os.O_RDWR
    return Request(fields.pop("name", spec.name), process=process.number, **fields)


def answer(call: Asking, request: Request, result: int, label: Callable[[int], int]) -> Answer:
    """`label` gives the number by which the history knows an inode."""
    if result < 0:
        return outcome(result)
    if request.name == "stat":
        return Answer(status=_status(call, label)) if call.with_contents else OK
    return _ANSWERS[request.name](call, request, result) if request.name in _ANSWERS else OK


def text_of(tid: int, buffers: Iterable[tuple[int, int]], size: int) -> str:
    """Returns the first `size` bytes of the buffers as text, or their digest if they are many."""
    data = b""
    for address, length in buffers:
        data += ptrace.read(tid, address, min(length, size - len(data)))
    return text_or_digest(data)


def _link_flag(call: Asking) -> Fields:
    return {"flags": 0 if follows_last_link(call.tid, call.spec, call.arguments) else NO_FOLLOW}


def _open(call: Asking) -> Fields:
    tid, spec, arguments = call.tid, call.spec, call.arguments
    flags = open_flags(tid, spec, arguments)
    if spec.kernel_name == "openat2":
        mode = ptrace.read_pair(tid, arguments[2])[1]
    else:
        mode = call.rest[spec.kernel_name != "creat"]
    return {
        "flags": flags,
        "mode": mode & 0o7777 & ~call.process.umask if flags & os.O_CREAT or flags & O_TMPFILE == O_TMPFILE else 0,
        "handle": call.process.free_handle(),
        "is_opaque": bool(resolve_flags(tid, spec, arguments)),
    }


def _transfer(call: Asking) -> Fields:
    name = call.spec.kernel_name
    if call.spec.family == "copy" or name == "vmsplice":
        return {"is_opaque": True}
    buffers = call.buffers
    size = buffers[0][1] if len(buffers) == 1 else sum(length for _, length in buffers)
    offset = call.arguments[3] if name in _WITH_AN_OFFSET else AT_THE_POSITION
    # The calls whose names end in 2 have flags of their own, and for the others a negative offset is an error.
    is_odd = as_int(call.arguments[5]) if name.endswith("2") else name in _WITH_AN_OFFSET and offset < 0
    if call.spec.name == "read":
        return {"size": size, "offset": offset, "is_opaque": bool(is_odd)}
    data = text_of(call.tid, buffers, size) if call.with_contents else ""
    return {"data": data, "offset": offset, "is_opaque": bool(is_odd) or size > LARGEST_CONTENT}


def _fcntl(call: Asking) -> Fields:
    command = as_int(call.arguments[1])
    return {"flags": command, "span": Span(*_flock_struct(call)[:4]) if command in RECORD_LOCK_COMMANDS else None}


def _flock_struct(call: Asking) -> tuple[int, ...]:
    data = ptrace.read(call.tid, call.arguments[2], FLOCK_STRUCT.size)
    return FLOCK_STRUCT.unpack(data.ljust(FLOCK_STRUCT.size, b"\0"))


def _utime(call: Asking) -> Fields:
    address, name = call.rest[0], call.spec.kernel_name
    times: tuple[int, ...]
    if not address:
        times = NOW, NOW
    elif name == "utime":
        times = tuple(seconds * SECOND for seconds in ptrace.read_pair(call.tid, address))
    else:
        unit = 1 if name == "utimensat" else 1000
        pairs = (ptrace.read_pair(call.tid, address + offset) for offset in (0, 16))
        times = tuple(_SPECIAL_TIMES.get(part, whole * SECOND + part * unit) for whole, part in pairs)
    return {"times": times, **_link_flag(call)}


def _chown(call: Asking) -> Fields:
    user, group = map(as_int, call.rest[:2])
    return {"is_opaque": user not in (-1, os.geteuid()) or group not in (-1, os.getegid()), **_link_flag(call)}


_ASKS: dict[str, Callable[[Asking], Fields]] = {
    "open": _open,
    "read": _transfer,
    "write": _transfer,
    "seek": lambda call: {"offset": call.rest[0], "flags": as_int(call.rest[1])},
    "truncate": lambda call: {"size": call.rest[0], "is_opaque": call.rest[0] < 0},
    "stat": _link_flag,
    "access": lambda call: {"mode": call.rest[0] & 7, **_link_flag(call)},
    "readlink": lambda call: {"size": as_int(call.rest[1])},
    "listdir": lambda call: {"size": as_int(call.rest[1]), "is_opaque": call.spec.kernel_name != "getdents64"},
    "mkdir": lambda call: {"mode": call.rest[0] & 0o1777 & ~call.process.umask},
    "symlink": lambda call: {"data": as_text(ptrace.read_text(call.tid, call.arguments[0]))},
    "link": _link_flag,
    "unlink": lambda call: {"name": "rmdir"} if call.spec.argument >= 0 and call.rest[0] & _AT_REMOVEDIR else {},
    "rename": lambda call: {"flags": as_int(call.rest[0]) if call.spec.kernel_name == "renameat2" else 0},
    "chmod": lambda call: {"mode": call.rest[0] & 0o7777, **_link_flag(call)},
    "chown": _chown,
    "utime": _utime,
    "flock": lambda call: {"flags": call.rest[0] & 0xFF},
    "fcntl": _fcntl,
    "dup": lambda call: {"is_opaque": as_int(call.arguments[0]) == as_int(call.arguments[1])},
}


def _status(call: Asking, label: Callable[[int], int]) -> Status:
    address = call.arguments[call.spec.argument]
    if call.spec.kernel_name == "statx":
        links, mode, inode, size, *times = _STATX.unpack(ptrace.read(call.tid, address, _STATX.size))
        times = times[2:] + times[:2]
    else:
        inode, *both, size, a, b, c, d = _STAT.unpack(ptrace.read(call.tid, address, _STAT.size))
        (links, mode), times = both if ptrace.MACHINE == "x86_64" else both[::-1], [a, b, c, d]
    return status_of(mode, label(inode), links, size, times[0] * SECOND + times[1], times[2] * SECOND + times[3])


def _bytes_read(call: Asking, request: Request, result: int) -> Answer:
    has_bytes = call.with_contents and result and call.spec.family != "copy"
    return Answer(value=result, data=text_of(call.tid, call.buffers, result) if has_bytes else "")


def _bytes_written(call: Asking, request: Request, result: int) -> Answer:
    handle = call.process.handles.get(descriptor := as_int(call.arguments[0]))
    appends = handle and handle.flags & os.O_APPEND and request.offset == AT_THE_POSITION and request.data
    return Answer(value=result, position=procfs.position_of(call.tid, descriptor) if appends else 0)


def _listing(call: Asking, request: Request, result: int) -> Answer:
    """Gives each name and the letter by which `ls` shows its kind, all followed by slashes."""
    data, at, text = ptrace.read(call.tid, call.rest[0], result) if call.with_contents else b"", 0, ""
    while at < len(data) and not request.is_opaque:
        _, _, length, kind = DIRENT.unpack_from(data, at)
        name = data[at + DIRENT.size : at + length].partition(b"\0")[0]
        text += "" if name in (b".", b"..") else f"{name.decode('latin-1')}/{stat.filemode(kind << 12)[0]}/"
        at += length
    return Answer(data=text)


def _lock_found(call: Asking, request: Request, result: int) -> Answer:
    if not request.tests_a_lock:
        return OK
    *span, pid = _flock_struct(call)
    found = Span(*span)
    return (
        Answer(span=Span(found.kind)) if found.kind == fcntl.F_UNLCK else Answer(data=str(pid) * (pid > 0), span=found)
    )


_ANSWERS: dict[str, Callable[[Asking, Request, int], Answer]] = {
    "read": _bytes_read,
    "readlink": lambda call, request, result: Answer(
        value=result, data=text_of(call.tid, [(call.rest[0], result)], result)
    ),
    "write": _bytes_written,
    "seek": lambda call, request, result: Answer(value=result),
    "listdir": _listing,
    "fcntl": _lock_found,
}
# These calls tell a process more than the table reads, so its trace ends with them.
TELL_MORE = frozenset(("getxattr", "listxattr", "ioctl", "watch", "mknod"))
