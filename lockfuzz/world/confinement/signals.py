"""Works out which process a signal is for, so that no signal reaches a process outside the run."""

import errno
import os

from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.state.tasks import Entry


def addressee_in(tid: int, sender: int, spec: Spec, arguments: Entry) -> int:
    """Returns the PID, or the negated process group, at which thread `tid` of process `sender` aims a signal."""
    pid = as_int(arguments[0])
    if spec.name == "pidfd_send_signal":
        return procfs.pidfd_target(tid, pid)
    return -os.getpgid(sender) if pid == 0 and spec.name == "kill" else pid


def signal_in(spec: Spec, arguments: Entry) -> int:
    """Returns the number of the signal that the system call sends, or 0 if it sends none."""
    return as_int(arguments[spec.argument]) if spec.family == "process" and spec.argument >= 0 else 0


def answer_for_an_outside_process(pid: int) -> int:
    """Returns the error that the kernel gives for a signal to a process of another user."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return -errno.ESRCH
    except PermissionError:
        pass
    return -errno.EPERM
