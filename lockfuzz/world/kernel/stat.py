"""Calls stat in the supervisor, and gives the kernel's own bytes, as a tracee would get them."""

import ctypes
import os

from lockfuzz.world.kernel.numbers import NUMBERS
from lockfuzz.world.kernel.ptrace import MACHINE, libc

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BASIC_AND_BIRTH = -100, 0x100, 0xFFF
_buffer = ctypes.create_string_buffer(144 if MACHINE == "x86_64" else 128)
_syscall = ctypes.PyDLL(None, use_errno=True).syscall
_syscall.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_long]


def raw_stat(path: str, *, follow: bool) -> tuple[int, bytes]:
    """Returns 0 or the negated errno, and a `struct stat`."""
    flags = 0 if follow else _AT_SYMLINK_NOFOLLOW
    has_failed = _syscall(NUMBERS[MACHINE]["newfstatat"], _AT_FDCWD, os.fsencode(path), _buffer, flags) < 0
    return -ctypes.get_errno() if has_failed else 0, _buffer.raw


def raw_statx(path: str, *, follow: bool) -> bytes:
    buffer, flags = ctypes.create_string_buffer(256), 0 if follow else _AT_SYMLINK_NOFOLLOW
    libc.syscall(NUMBERS[MACHINE]["statx"], _AT_FDCWD, os.fsencode(path), flags, _STATX_BASIC_AND_BIRTH, buffer)
    return buffer.raw
