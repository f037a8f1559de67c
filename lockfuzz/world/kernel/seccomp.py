"""Builds the seccomp filters, so that only calls that matter stop a worker.

The programs are small enough to assemble here, which spares users a system library.
"""

import errno
import struct
from collections.abc import Callable

from lockfuzz.worker import CHANNELS
from lockfuzz.world.kernel.ptrace import MACHINE
from lockfuzz.world.kernel.syscalls import BY_NUMBER, FCNTL_COMMANDS, FUTEX_COMMAND, FUTEX_WAIT, FUTEX_WAIT_BITSET, Spec

_ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(MACHINE, 0)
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


def _among(values: tuple[int, ...], then: Code) -> Code:
    return [line for value in values for line in _when(value, then)]


_ALLOW = _instruction(0x06, 0x7FFF0000)
_TRACE = _instruction(0x06, 0x7FF00000)


def _fail(number: int) -> Code:
    return _instruction(0x06, 0x00050000 | number)


def _program(rule: Callable[[Spec], Code]) -> bytes:
    code = _load(4) + _instruction(0x15, _ARCHITECTURE, 1, 0) + _ALLOW + _load(0)
    for number, spec in BY_NUMBER.items():
        if body := rule(spec):
            code += _when(number, body)
    return b"".join(code + _ALLOW)


def _sends_signal(spec: Spec) -> bool:
    return spec.family == "process" and spec.argument >= 0


def _traced(spec: Spec, *, sends: bool) -> Code:
    if spec.family == "unseen":  # programs fall back to the calls that can be seen
        return _fail(errno.ENOSYS)
    if spec.family == "send" and not sends:
        return []
    if spec.kernel_name == "fcntl":
        return _load_argument(1) + _among(tuple(FCNTL_COMMANDS), _TRACE) + _ALLOW
    if spec.kernel_name == "futex":
        untimed = _load_argument(spec.argument) + _when(0, _ALLOW)
        command = _load_argument(1) + _instruction(0x54, FUTEX_COMMAND)
        return untimed + command + _among((FUTEX_WAIT, FUTEX_WAIT_BITSET), _TRACE) + _ALLOW
    if spec.family == "timeout":
        return _load_argument(spec.argument) + _among((0, 0xFFFFFFFF), _ALLOW) + _TRACE
    if spec.family == "send":
        return _load_argument(0) + _among(CHANNELS, _ALLOW) + _TRACE
    return _TRACE


def trace_filter(*, sends: bool) -> bytes:
    return _program(lambda spec: _traced(spec, sends=sends))


def signal_trace_filter() -> bytes:
    """For the time of the target's import, which the full filter would slow down."""
    return _program(lambda spec: _TRACE if _sends_signal(spec) else [])


def signal_guard_filter() -> bytes:
    """For a worker without a tracer. It puts its own PID for the placeholder."""

    def rule(spec: Spec) -> Code:
        if not _sends_signal(spec):
            return []
        only_a_probe = _load_argument(spec.argument) + _when(0, _ALLOW)
        return only_a_probe + _load_argument(0) + _when(_OWN_PID, _ALLOW) + _fail(errno.EPERM)

    return _program(rule) if BY_NUMBER else b""
