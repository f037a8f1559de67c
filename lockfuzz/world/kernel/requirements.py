"""Checks at the start that this machine has what lockfuzz needs, and names what it lacks."""

import os
import platform
import re

from lockfuzz.data.errors import UsageError
from lockfuzz.worker.pidfd import open_process

_OLDEST_KERNEL = (5, 3)  # Linux 5.3 introduced pidfd_open and PTRACE_GET_SYSCALL_INFO.
TRACING_HELP = (
    "allow ptrace, seccomp and process_vm_readv, and do not run under strace or a debugger. Current Docker allows them;"
    " an old one, or a profile of your own, needs --cap-add=SYS_PTRACE."
    " With Yama, kernel.yama.ptrace_scope must be 0 or 1"
)


def is_at_least(version: tuple[int, int]) -> bool:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= version


def check_machine() -> None:
    """Raises UsageError if the machine lacks something that lockfuzz needs even when it runs without tracing."""
    if not is_at_least(_OLDEST_KERNEL):
        oldest = ".".join(map(str, _OLDEST_KERNEL))
        raise UsageError(f"lockfuzz needs Linux {oldest} or later, and this is {platform.release()}.")
    if not os.path.exists("/proc/self/status"):
        raise UsageError("lockfuzz needs /proc, which is not mounted.")
    try:
        os.close(open_process(os.getpid()))
    except OSError as error:
        raise UsageError(
            f"lockfuzz needs the system call pidfd_open, which is denied here: {error.strerror}."
        ) from None
