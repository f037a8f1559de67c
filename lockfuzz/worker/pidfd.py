"""Wraps the system calls for pidfds, which are file descriptors that refer to processes.

The calls can go through ctypes because some builds of Python, such as conda-forge's, lack `os.pidfd_open`.
"""

import os

_SEND_SIGNAL, _OPEN, _GET_DESCRIPTOR = 424, 434, 438  # The same on every architecture.


def _call(*words: int) -> int:
    import ctypes

    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_process(pid: int) -> int:
    """Returns a pidfd for the process. The pidfd becomes readable once the process has ended."""
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call(_OPEN, pid, 0)


def send_signal(process: int, number: int) -> None:
    _call(_SEND_SIGNAL, process, number, 0, 0)


def copy_descriptor(pid: int, descriptor: int) -> int:
    """Returns a duplicate of another process's file descriptor. This needs Linux 5.6 and the right to trace it."""
    process = open_process(pid)
    try:
        return _call(_GET_DESCRIPTOR, process, descriptor, 0)
    finally:
        os.close(process)


def can_copy_descriptors() -> bool:
    try:
        with open(os.devnull) as file:
            os.close(copy_descriptor(os.getpid(), file.fileno()))
    except OSError:
        return False
    return True
