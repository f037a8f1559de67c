"""Descriptors for processes. Some builds of Python, such as conda-forge's, lack `os.pidfd_open`."""

import os

_SEND_SIGNAL, _OPEN, _GET_DESCRIPTOR = 424, 434, 438  # the same on every machine


def _call(*words: int) -> int:
    import ctypes

    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_process(pid: int) -> int:
    """A descriptor that is readable once the process has ended."""
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call(_OPEN, pid, 0)


def send_signal(process: int, number: int) -> None:
    _call(_SEND_SIGNAL, process, number, 0, 0)


def copy_descriptor(pid: int, descriptor: int) -> int:
    """Needs Linux 5.6, and the right to trace the process."""
    process = open_process(pid)
    try:
        return _call(_GET_DESCRIPTOR, process, descriptor, 0)
    finally:
        os.close(process)
