"""Builds the seccomp filters, which make a worker stop only at the system calls that matter.

The filters are BPF programs. They are small enough to assemble here, so users do not need libseccomp.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterable
from functools import cache
from signal import SIGTERM

from lockfuzz.data.exchange import FCNTL_COMMANDS
from lockfuzz.worker import CHANNELS
from lockfuzz.world.kernel.ptrace import ARCHITECTURE
from lockfuzz.world.kernel.syscalls import (
    DUPLICATING_COMMANDS,
    F_SETOWN,
    F_SETOWN_EX,
    FUTEX_COMMAND,
    FUTEX_WAIT,
    FUTEX_WAIT_BITSET,
    HANDLED,
    HARMLESS,
    KEEP_TO_THE_RUN,
    NAMES,
    ONE_PROCESS,
    OWNER_IOCTLS,
)

_MAP_SHARED, _MAP_ANONYMOUS = 0x1, 0x20
_SOCKET_TYPE = 0xF  # The other bits of that argument are flags.
_SOCKET_IOCTLS = 0x8900  # Those that change the network need a capability that the run has given up.
# These requests only ask, or set a flag of the caller's own descriptor.
_HARMLESS_IOCTLS = {
    "FIGETBSZ": 0x2,
    "TCGETS": 0x5401,
    "TIOCGPGRP": 0x540F,
    "TIOCOUTQ": 0x5411,
    "TIOCGWINSZ": 0x5413,
    "FIONREAD": 0x541B,
    "FIONBIO": 0x5421,
    "TIOCGSID": 0x5429,
    "FIONCLEX": 0x5450,
    "FIOCLEX": 0x5451,
    "FIOASYNC": 0x5452,
    "TCGETS2": 0x802C542A,
    "FS_IOC_FIEMAP": 0xC020660B,
}
# FICLONE, FICLONERANGE and FIDEDUPERANGE fail as on ext4, so that a program such as cp copies by calls that are traced.
_CLONING_IOCTLS = (0x40049409, 0x4020940D, 0xC0189436)
_PR_SCHED_CORE = 62  # The only prctl that can change another process. It fails as on a kernel that lacks it.
_SOCKET_TIMEOUTS = (20, 21, 66, 67)  # SO_RCVTIMEO and SO_SNDTIMEO, each in its old and its new form.
_TIMED_FUTEX_LOCKS = (6, 11, 13)  # The futex operations with priority inheritance that take a timeout.
_WALL_CLOCKS = (0, 5)  # CLOCK_REALTIME and CLOCK_REALTIME_COARSE.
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
    """Loads only the low 32 bits."""
    return _load(16 + 8 * index)


def _masked(index: int, mask: int) -> Code:
    """Loads an argument, and keeps only the bits of `mask`."""
    return _load_argument(index) + _instruction(0x54, mask)


def _when(value: int, then: Code) -> Code:
    """Runs `then` if the loaded value equals `value`, and skips it otherwise."""
    return _instruction(0x15, value, 0, len(then)) + then


def _among(values: Iterable[int], then: Code) -> Code:
    return [line for value in values for line in _when(value, then)]


def _between(low: int, high: int, then: Code) -> Code:
    """Runs `then` if the loaded value is at least `low` and at most `high`."""
    return _instruction(0x35, low, 0, len(then) + 1) + _instruction(0x25, high, len(then), 0) + then


_COPY_TO_X, _SKIP_UNLESS_X = _instruction(0x07, 0), _instruction(0x1D, 0, 0, 1)
_ALLOW = _instruction(0x06, 0x7FFF0000)
_TRACE = _instruction(0x06, 0x7FF00000)
_NOTIFY = _instruction(0x06, 0x7FC00000)


def _fail(number: int) -> Code:
    return _instruction(0x06, 0x00050000 | number)


def _preamble(foreign: Code) -> Code:
    """Lets `foreign` decide on the calls of another architecture, and then loads the system call's number."""
    return _load(4) + _instruction(0x15, ARCHITECTURE, 1, 0) + foreign + _load(0)


def _allow_by_default(exceptions: dict[str, Code]) -> bytes:
    code = _preamble(_ALLOW)
    for number, name in NAMES.items():
        if name in exceptions:
            code += _when(number, exceptions[name])
    return b"".join(code + _ALLOW)


def _stop_by_default(stop: Code, exceptions: dict[str, Code]) -> bytes:
    """Returns a filter that runs `stop` at every call that is neither harmless nor among the `exceptions`."""
    code, allowed = _preamble(stop), set()
    for number, name in NAMES.items():
        rule = exceptions.get(name, _ALLOW if name in HARMLESS else [])
        if rule == _ALLOW:
            allowed.add(number)
        elif rule:
            code += _when(number, rule)
    # Each range of consecutive allowed numbers needs only one test.
    firsts = sorted(number for number in allowed if number - 1 not in allowed)
    lasts = sorted(number for number in allowed if number + 1 not in allowed)
    for first, last in zip(firsts, lasts, strict=True):
        code += _between(first, last, _ALLOW)
    return b"".join(code + stop)


def _only_sockets_that_can_be_confined() -> Code:
    """Returns code that lets `socket` make only the kinds whose addresses the supervisor checks, and netlink.

    Any other kind, such as vsock, SCTP or ping, fails as on a kernel that lacks it.
    """
    tcp_or_udp = _load_argument(2) + _among((0, socket.IPPROTO_TCP, socket.IPPROTO_UDP), _ALLOW)
    lacking = _fail(errno.EPROTONOSUPPORT)
    internet = _masked(1, _SOCKET_TYPE) + _among((socket.SOCK_STREAM, socket.SOCK_DGRAM), tcp_or_udp + lacking)
    return [
        *_load_argument(0),
        *_among((socket.AF_UNIX, socket.AF_NETLINK), _ALLOW),
        *_among((socket.AF_INET, socket.AF_INET6), internet + lacking),
        *_fail(errno.EAFNOSUPPORT),
    ]


def _common_exceptions(stop: Code) -> dict[str, Code]:
    not_a_channel = _load_argument(0) + _among(CHANNELS, _ALLOW) + stop
    rules = {
        "fcntl": _load_argument(1) + _among((*FCNTL_COMMANDS, F_SETOWN, F_SETOWN_EX), stop) + _ALLOW,
        "ioctl": [
            *_load_argument(1),
            *_among(_HARMLESS_IOCTLS.values(), _ALLOW),
            *_among(_CLONING_IOCTLS, _fail(errno.EOPNOTSUPP)),
            *_among(OWNER_IOCTLS, stop),
            *_masked(1, 0xFF00),
            *_when(_SOCKET_IOCTLS, _ALLOW),
            *stop,
        ],
        "prctl": _load_argument(0) + _when(_PR_SCHED_CORE, _fail(errno.EINVAL)) + _ALLOW,
        # A sendto without an address is allowed, because it goes to the peer that was already checked at connect.
        "sendto": _load_argument(5) + _when(0, _ALLOW) + stop,
        "sendmsg": not_a_channel,
        "socket": _only_sockets_that_can_be_confined(),
        "io_uring_setup": _fail(errno.ENOSYS),
    }
    for name, spec in HANDLED.items():
        if spec.family == "setting":
            on_itself = _load_argument(spec.argument) + _when(0, _ALLOW)
            if name in ONE_PROCESS:
                on_itself = _load_argument(0) + _when(ONE_PROCESS[name], on_itself)
            rules[name] = on_itself + stop
    return rules


@cache
def trace_filter(*, sends: bool) -> bytes:
    """Stops at every call that is not known to be harmless. A lock in a server needs `sends`, for its sendto."""
    rules = _common_exceptions(_TRACE) | {
        "mmap": _masked(3, _MAP_SHARED | _MAP_ANONYMOUS) + _when(_MAP_SHARED, _TRACE) + _ALLOW,
        # Python asks for the position of every file that it opens, which changes nothing.
        "lseek": _load_argument(2) + _when(os.SEEK_CUR, _load_argument(1) + _when(0, _ALLOW)) + _TRACE,
        # A worker closes single descriptors of its own in this way, so as not to be stopped.
        "close_range": _load_argument(0) + _COPY_TO_X + _load_argument(1) + _SKIP_UNLESS_X + _ALLOW + _TRACE,
        "clone": _masked(0, CLONE_THREAD) + _when(0, _ALLOW) + _TRACE,
        "clock_gettime": _load_argument(0) + _among(_PROCESSOR_CLOCKS, _ALLOW) + _TRACE,
        "rt_sigaction": _load_argument(0) + _when(SIGTERM, _TRACE) + _ALLOW,
        "recvmmsg": _load_argument(4) + _when(0, _ALLOW) + _TRACE,
        "setsockopt": (
            _load_argument(1) + _when(socket.SOL_SOCKET, _load_argument(2) + _among(_SOCKET_TIMEOUTS, _TRACE)) + _ALLOW
        ),
    }
    rules["fcntl"] = _load_argument(1) + _among(DUPLICATING_COMMANDS, _TRACE) + rules["fcntl"]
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
    return _stop_by_default(_TRACE, rules)


@cache
def guard_filter(*, traced: bool, looks: bool = False) -> bytes:
    """Stops only at calls that could change outside files, servers or processes, in an import or an untraced worker.

    With `looks`, it also stops at calls such as stat, since their path may have been redirected into the sandbox.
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
        elif spec.name in _NEED_AN_OPEN_FILE or spec.family not in ("file", "socket", "send", "setting", "refused"):
            rules[name] = _ALLOW
    return _stop_by_default(stop, rules)


@cache
def identity_filter() -> bytes:
    """Returns a filter that stops at getpid and uname. A worker in a container gets it on top of its other filters."""
    return _allow_by_default(_stopping_at("identity"))


def wall_clock_filter() -> bytes:
    """Stops a server only at readings of the wall clock. Its housekeeping runs by the real monotonic clock."""
    on_a_wall_clock = _load_argument(0) + _among(_WALL_CLOCKS, _TRACE) + _ALLOW
    return _allow_by_default(_stopping_at("clock") | {"clock_gettime": on_a_wall_clock})


def _stopping_at(family: str) -> dict[str, Code]:
    return {name: _TRACE for name, spec in HANDLED.items() if spec.family == family}
