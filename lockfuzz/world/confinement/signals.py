"""Reads whom a signal is for, so that none leaves the run."""

import errno
import os

from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.tasks import Entry


def addressee_in(tid: int, sender: int, spec: Spec, arguments: Entry) -> int:
    """Returns a PID, or minus a process group. `sender` is the process of the thread `tid`."""
    pid = as_int(arguments[0])
    if spec.name == "pidfd_send_signal":
        return procfs.pidfd_target(tid, pid)
    return -os.getpgid(sender) if pid == 0 and spec.name == "kill" else pid


def signal_in(spec: Spec, arguments: Entry) -> int:
    return as_int(arguments[spec.argument]) if spec.family == "process" and spec.argument >= 0 else 0


def answer_for_a_stranger(pid: int) -> int:
    """What the kernel answers to a signal for another user's process, or for none."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return -errno.ESRCH
    except PermissionError:
        pass
    return -errno.EPERM
