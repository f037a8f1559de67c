"""Builds the seccomp filters, so that only calls that matter stop a worker.

The programs are small enough to assemble here, which spares users a system library.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable
from functools import cache

from lockfuzz.worker import CHANNELS
from lockfuzz.world.kernel.ptrace import ARCHITECTURE
from lockfuzz.world.kernel.syscalls import (
    BY_NUMBER,
    FCNTL_COMMANDS,
    FUTEX_COMMAND,
    FUTEX_WAIT,
    FUTEX_WAIT_BITSET,
    HANDLED,
    HARMLESS,
    KEEP_TO_THE_RUN,
    NAMES,
    Spec,
)

_MAP_SHARED, _MAP_ANONYMOUS = 0x1, 0x20
_SEEK_SET, _SEEK_CUR = 0, 1
_TERMINAL_IOCTLS, _SOCKET_IOCTLS = 0x5400, 0x8900
_SOCKET_TIMEOUTS = (20, 21, 66, 67)  # SO_RCVTIMEO and SO_SNDTIMEO, old and new
_TIMED_FUTEX_LOCKS = (6, 11, 13)  # those with priority inheritance
_WALL_CLOCKS = (0, 5)  # CLOCK_REALTIME, and its coarse twin
_PROCESSOR_CLOCKS = (2, 3)
CLONE_THREAD = 0x10000
_MAY_WRITE = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_ONLY_LOOK = ("stat", "access", "readlink", "getxattr", "listxattr", "watch", "chdir", "statfs", "execve")
_NEED_AN_OPEN_FILE = ("close", "dup", "read", "write", "seek", "listdir", "fsync")

Code = list[bytes]


def _instruction(operation: int, value: int, if_equal: int = 0, if_not: int = 0) -> Code:
    return [struct.pack("HBBI", operation, if_equal, if_not, value)]


def _load(offset: int) -> Code:
    return _instruction(0x20, offset)


def _load_argument(index: int) -> Code:
    return _load(16 + 8 * index)


def _when(value: int, then: Code) -> Code:
    return _instruction(0x15, value, 0, len(then)) + then


def _masked(index: int, mask: int) -> Code:
    return _load_argument(index) + _instruction(0x54, mask)


def _between(low: int, high: int, then: Code) -> Code:
    return _instruction(0x35, low, 0, len(then) + 1) + _instruction(0x25, high, len(then), 0) + then


def _among(values: tuple[int, ...], then: Code) -> Code:
    return [line for value in values for line in _when(value, then)]


_ALLOW = _instruction(0x06, 0x7FFF0000)
_TRACE = _instruction(0x06, 0x7FF00000)
_NOTIFY = _instruction(0x06, 0x7FC00000)


def _fail(number: int) -> Code:
    return _instruction(0x06, 0x00050000 | number)


def _head(foreign: Code) -> Code:
    """Leaves the call's number loaded. `foreign` is for the calls of another architecture."""
    return _load(4) + _instruction(0x15, ARCHITECTURE, 1, 0) + foreign + _load(0)


def _program(rule: Callable[[Spec], Code]) -> bytes:
    code = _head(_ALLOW)
    for number, spec in BY_NUMBER.items():
        if body := rule(spec):
            code += _when(number, body)
    return b"".join(code + _ALLOW)


def _stopping(stop: Code, exceptions: dict[str, Code]) -> bytes:
    """A filter that stops at every call but the harmless ones, and those that have code in `exceptions`."""
    code, allowed = _head(stop), set()
    for number, name in NAMES.items():
        if name in HARMLESS or exceptions.get(name) == _ALLOW:
            allowed.add(number)
        elif name in exceptions:
            code += _when(number, exceptions[name])
    firsts, lasts = (sorted(number for number in allowed if number + side not in allowed) for side in (-1, 1))
    for first, last in zip(firsts, lasts, strict=True):
        code += _between(first, last, _ALLOW)
    return b"".join(code + stop)


def _common_exceptions(stop: Code) -> dict[str, Code]:
    not_a_channel = _load_argument(0) + _among(CHANNELS, _ALLOW) + stop
    return {
        "fcntl": _load_argument(1) + _among(tuple(FCNTL_COMMANDS), stop) + _ALLOW,
        "ioctl": _masked(1, 0xFF00) + _among((_TERMINAL_IOCTLS, _SOCKET_IOCTLS), _ALLOW) + stop,
        "sendto": _load_argument(5) + _when(0, _ALLOW) + stop,  # Without an address, it goes where connect led.
        "sendmsg": not_a_channel,
        "io_uring_setup": _fail(errno.ENOSYS),
    }


@cache
def trace_filter(*, sends: bool) -> bytes:
    """Stops a worker at every call that is not known to be harmless. `sends` is for a lock that has a server."""
    rules = _common_exceptions(_TRACE) | {
        "mmap": _masked(3, _MAP_SHARED | _MAP_ANONYMOUS) + _when(_MAP_SHARED, _TRACE) + _ALLOW,
        "lseek": _load_argument(2) + _among((_SEEK_SET, _SEEK_CUR), _ALLOW) + _TRACE,  # the others tell the size
        "clone": _masked(0, CLONE_THREAD) + _when(0, _ALLOW) + _TRACE,
        "clock_gettime": _load_argument(0) + _among(_PROCESSOR_CLOCKS, _ALLOW) + _TRACE,
        "recvmmsg": _load_argument(4) + _when(0, _ALLOW) + _TRACE,
        "setsockopt": (
            _load_argument(1) + _when(socket.SOL_SOCKET, _load_argument(2) + _among(_SOCKET_TIMEOUTS, _TRACE)) + _ALLOW
        ),
    }
    if sends:
        rules["sendto"] = rules["sendmsg"]
    for name, spec in HANDLED.items():
        if name == "futex":
            timed = _masked(1, FUTEX_COMMAND) + _among((FUTEX_WAIT, FUTEX_WAIT_BITSET, *_TIMED_FUTEX_LOCKS), _TRACE)
            rules[name] = _load_argument(spec.argument) + _when(0, _ALLOW) + timed + _ALLOW
        elif spec.family == "timeout":
            rules[name] = _load_argument(spec.argument) + _among((0, 0xFFFFFFFF), _ALLOW) + _TRACE
        elif spec.family == "identity":
            rules[name] = _ALLOW
    return _stopping(_TRACE, rules)


@cache
def guard_filter(*, traced: bool, looks: bool = False) -> bytes:
    """Stops only at the calls that could change something outside the run, for an import or a worker with no tracer.

    With `looks`, it also stops at each call that only looks at a path, since that path may have been moved.
    """
    stop = _TRACE if traced else _NOTIFY
    rules = _common_exceptions(stop) | dict.fromkeys(KEEP_TO_THE_RUN, _ALLOW)
    for name, spec in HANDLED.items():
        if name in ("open", "openat") and not looks:
            rules[name] = _masked(spec.argument, _MAY_WRITE) + _when(0, _ALLOW) + stop
        elif spec.family == "process" and spec.argument >= 0:
            rules[name] = _load_argument(spec.argument) + _when(0, _ALLOW) + stop
        elif spec.name in _ONLY_LOOK:
            rules[name] = stop if looks and spec.files[0][1] is not None else _ALLOW
        elif spec.name in _NEED_AN_OPEN_FILE or spec.family not in ("file", "socket", "send", "refused"):
            rules[name] = _ALLOW
    return _stopping(stop, rules)


@cache
def identity_filter() -> bytes:
    """On top of the others, for a worker in a container."""
    return _program(lambda spec: _TRACE if spec.family == "identity" else [])


def wall_clock_filter() -> bytes:
    """For a server. Its monotonic clock stays real, and so does its housekeeping."""

    def rule(spec: Spec) -> Code:
        if spec.name == "clock_gettime":
            return _load_argument(0) + _among(_WALL_CLOCKS, _TRACE) + _ALLOW
        return _TRACE if spec.family == "clock" else []

    return _program(rule)
