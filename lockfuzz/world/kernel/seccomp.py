"""Builds the seccomp filters, so that only calls that matter stop a worker.

The programs are small enough to assemble here, which spares users a system library.
"""

import errno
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
_OWN_PID = 0x7EEDBEEF
OWN_PID_PLACEHOLDER = struct.pack("I", _OWN_PID)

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


def _sends_signal(spec: Spec) -> bool:
    return spec.family == "process" and spec.argument >= 0


def _exceptions(*, sends: bool) -> dict[str, Code]:
    """The calls that stop a worker only with some arguments, or never run."""
    rules = {
        "fcntl": _load_argument(1) + _among(tuple(FCNTL_COMMANDS), _TRACE) + _ALLOW,
        "mmap": _masked(3, _MAP_SHARED | _MAP_ANONYMOUS) + _when(_MAP_SHARED, _TRACE) + _ALLOW,
        "lseek": _load_argument(2) + _among((_SEEK_SET, _SEEK_CUR), _ALLOW) + _TRACE,  # the others tell the size
        "ioctl": _masked(1, 0xFF00) + _among((_TERMINAL_IOCTLS, _SOCKET_IOCTLS), _ALLOW) + _TRACE,
        "clone": _masked(0, CLONE_THREAD) + _when(0, _ALLOW) + _TRACE,
        "clock_gettime": _load_argument(0) + _among(_PROCESSOR_CLOCKS, _ALLOW) + _TRACE,
        "recvmmsg": _load_argument(4) + _when(0, _ALLOW) + _TRACE,
        "setsockopt": (
            _load_argument(1) + _when(socket.SOL_SOCKET, _load_argument(2) + _among(_SOCKET_TIMEOUTS, _TRACE)) + _ALLOW
        ),
    }
    for name, spec in HANDLED.items():
        if name == "futex":
            timed = _masked(1, FUTEX_COMMAND) + _among((FUTEX_WAIT, FUTEX_WAIT_BITSET, *_TIMED_FUTEX_LOCKS), _TRACE)
            rules[name] = _load_argument(spec.argument) + _when(0, _ALLOW) + timed + _ALLOW
        elif spec.family == "timeout":
            rules[name] = _load_argument(spec.argument) + _among((0, 0xFFFFFFFF), _ALLOW) + _TRACE
        elif spec.family == "send":
            rules[name] = _load_argument(0) + _among(CHANNELS, _ALLOW) + _TRACE if sends else _ALLOW
        elif spec.family == "identity":
            rules[name] = _ALLOW
        elif spec.family == "refused":
            rules[name] = _fail(errno.ENOSYS)
    return rules


@cache
def trace_filter(*, sends: bool) -> bytes:
    """Stops a worker at every call that is not known to be harmless."""
    code, exceptions = _head(_TRACE), _exceptions(sends=sends)
    for number, name in NAMES.items():
        if name in exceptions:
            code += _when(number, exceptions[name])
    harmless = {number for number, name in NAMES.items() if name in HARMLESS}
    firsts, lasts = (sorted(number for number in harmless if number + side not in harmless) for side in (-1, 1))
    for first, last in zip(firsts, lasts, strict=True):
        code += _between(first, last, _ALLOW)
    return b"".join(code + _TRACE)


def first_import_filter() -> bytes:
    """Also shows what the import opens and connects to."""
    return _program(lambda spec: _TRACE if _sends_signal(spec) or spec.name in ("open", "connect") else [])


def signal_trace_filter() -> bytes:
    """For the time of the target's import, which the full filter would slow down."""
    return _program(lambda spec: _TRACE if _sends_signal(spec) else [])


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


def signal_guard_filter() -> bytes:
    """For a worker without a tracer. It puts its own PID for the placeholder."""

    def rule(spec: Spec) -> Code:
        if not _sends_signal(spec):
            return []
        only_a_probe = _load_argument(spec.argument) + _when(0, _ALLOW)
        return only_a_probe + _load_argument(0) + _when(_OWN_PID, _ALLOW) + _fail(errno.EPERM)

    return _program(rule) if BY_NUMBER else b""
