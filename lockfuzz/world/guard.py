"""Keeps signals inside the run."""

import errno
import os

from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import BY_NUMBER, Spec, as_int
from lockfuzz.world.tasks import Entry, Script, Task


def addressee_in(task: Task, spec: Spec, arguments: Entry) -> int:
    """A PID, or minus a process group."""
    pid = as_int(arguments[0])
    if spec.name == "pidfd_send_signal":
        return procfs.pidfd_target(task.tid, pid)
    return -os.getpgid(task.pid) if pid == 0 and spec.name == "kill" else pid


def signal_in(spec: Spec, arguments: Entry) -> int:
    return as_int(arguments[spec.argument]) if spec.family == "process" and spec.argument >= 0 else 0


def refuse_signal(task: Task, pid: int) -> int:
    """Answer as the kernel does for another user's process, or for none."""
    result = -errno.EPERM
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        result = -errno.ESRCH
    except PermissionError:
        pass
    ptrace.skip(task.tid, result)
    return result


def guard_bystanders(task: Task, entry: Entry) -> Script | None:
    """For a process that is not a worker yet: it may signal only itself."""
    spec = BY_NUMBER.get(entry[0])
    if spec and signal_in(spec, entry[1:]) and (pid := addressee_in(task, spec, entry[1:])) != task.pid:
        refuse_signal(task, pid)
    return None
