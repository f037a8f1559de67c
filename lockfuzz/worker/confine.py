"""Installs the seccomp filters that the supervisor built, and ties an untraced worker's life to its parent's."""

import ctypes
import os
import select
import struct

from .pidfd import open_process

_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 1, 22, 38
_MODE_FILTER = 2
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_SIGKILL = 9
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
_prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong]


def confine(program: bytes) -> str:
    """Installs a filter on this thread and on all that it starts. Returns an error message, if any."""
    _code, header = _as_a_filter(program)
    if _prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or _prctl(_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header), 0, 0):
        return _failure()
    return ""


def confine_with_a_listener(program: bytes, seccomp_number: int) -> int | str:
    """Installs a filter that sends notifications. Returns the descriptor that receives them, or an error message."""
    _code, header = _as_a_filter(program)
    if _prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0):
        return _failure()
    words = seccomp_number, _SET_MODE_FILTER, _NEW_LISTENER, ctypes.addressof(header)
    listener: int = _libc.syscall(*map(ctypes.c_long, words))
    return listener if listener >= 0 else _failure()


def _as_a_filter(program: bytes) -> tuple[ctypes.Array[ctypes.c_char], ctypes.Array[ctypes.c_char]]:
    """Returns the program and its `sock_fprog` header, which points into it, so the caller must keep both alive."""
    code = ctypes.create_string_buffer(program)
    return code, ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))


def _failure() -> str:
    return f"seccomp: {os.strerror(ctypes.get_errno())}"


def die_with_the_parent() -> None:
    """Only an untraced worker needs this, because the kernel kills a traced one when its tracer dies."""
    _prctl(_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)


def wait_for_the_end_of(parent: int) -> None:
    try:
        ended = open_process(parent)
    except ProcessLookupError:
        return
    select.select([ended], [], [])
    os.close(ended)
