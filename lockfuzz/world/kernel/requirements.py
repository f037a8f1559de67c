"""Checks at the start that this machine has what lockfuzz needs, and names what it lacks."""

import os
import platform
import re

from lockfuzz.data.errors import UsageError
from lockfuzz.worker.pidfd import open_process
from lockfuzz.world.kernel import ptrace

_OLDEST_KERNEL = (5, 3)  # it brought pidfd_open and PTRACE_GET_SYSCALL_INFO
TRACING_HELP = (
    "allow ptrace, seccomp and process_vm_readv, and do not run under strace or a debugger. Current Docker allows them;"
    " an old one, or a profile of your own, needs --cap-add=SYS_PTRACE."
    " With Yama, kernel.yama.ptrace_scope must be 0 or 1"
)


def check_machine() -> None:
    """For what even whole calls need."""
    release = platform.release()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        raise UsageError(f"lockfuzz needs Linux {'.'.join(map(str, _OLDEST_KERNEL))} or later, and this is {release}.")
    if not os.path.exists("/proc/self/status"):
        raise UsageError("lockfuzz needs /proc, which is not mounted.")
    try:
        os.close(open_process(os.getpid()))
    except OSError as error:
        raise UsageError(
            f"lockfuzz needs the system call pidfd_open, which is denied here: {error.strerror}."
        ) from None


def why_unreadable(pid: int) -> str:
    """A tracer that cannot read a worker's memory sees no path, and so nothing of a lock."""
    try:
        ptrace.read(pid, 0, 1)  # a denial comes before the bad address is noticed
    except PermissionError as error:
        return f"process_vm_readv: {error.strerror}"
    return ""
