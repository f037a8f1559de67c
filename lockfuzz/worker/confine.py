"""Installs seccomp filters that the supervisor built."""

import ctypes
import os
import select
import struct
import sys

from .pidfd import open_process

_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 1, 22, 38
_MODE_FILTER = 2
_SIGKILL = 9
_prctl = ctypes.CDLL(None, use_errno=True).prctl
_prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong]


def confine(program: bytes) -> str:
    """Filter this thread and all that it starts. Return what went wrong, if anything."""
    code = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    if _prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or _prctl(_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header), 0, 0):
        return f"seccomp: {os.strerror(ctypes.get_errno())}"
    return ""


def guard_signals(program: bytes, placeholder: bytes) -> None:
    """Without a tracer, nobody can tell whose PID a signal is for, so only this process may get one."""
    _prctl(_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)
    if program:
        confine(program.replace(placeholder, os.getpid().to_bytes(4, sys.byteorder)))


def outlive(parent: int) -> None:
    """Wait until the parent has ended, and this process has been handed on."""
    try:
        ended = open_process(parent)
    except ProcessLookupError:
        return
    select.select([ended], [], [])
    os.close(ended)
