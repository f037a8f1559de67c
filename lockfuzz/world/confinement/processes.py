"""Keeps the target from changing a process outside the run, such as its priority, its limits or its processors."""

import errno
import os
import struct
from typing import NamedTuple

from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.confinement.signals import answer_for_an_outside_process
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import F_SETOWN, F_SETOWN_EX, ONE_PROCESS, OWNER_IOCTLS, Spec, as_int
from lockfuzz.world.state.tasks import Entry

EVERYONE = -1
_F_OWNER_PGRP = 2
# If this argument is NULL, the call only reads.
_NEW_VALUE_AT = {"prlimit64": 2, "move_pages": 3}


class Aim(NamedTuple):
    """Whom a system call would change."""

    pid: int  # As for kill, a process group is negative. 0 stands for the caller, or for nobody.
    position: int | None = None  # The argument that holds `pid`, if one does.


def aim_of(tid: int, spec: Spec, arguments: Entry) -> Aim | None:
    """Returns whom the call would change, or make the receiver of a descriptor's signals. None for any other call."""
    if spec.family == "setting":
        pid = as_int(arguments[spec.argument])
        if spec.name in _NEW_VALUE_AT and not arguments[_NEW_VALUE_AT[spec.name]]:
            return Aim(0)
        match as_int(arguments[0]) - ONE_PROCESS[spec.name] if spec.name in ONE_PROCESS else 0:
            case 0:
                return Aim(pid, spec.argument)
            case 1:
                return Aim(-(pid or os.getpgid(tid)))
        return Aim(EVERYONE)
    if spec.name == "fcntl" and as_int(arguments[1]) == F_SETOWN:
        return Aim(as_int(arguments[2]), 2)
    if spec.name == "fcntl" and as_int(arguments[1]) == F_SETOWN_EX:
        kind, pid = struct.unpack("ii", ptrace.read(tid, arguments[2], 8).ljust(8, b"\0"))
        return Aim(-pid if kind == _F_OWNER_PGRP else pid)
    if spec.name == "ioctl" and as_int(arguments[1]) in OWNER_IOCTLS:
        return Aim(as_int(ptrace.read_pair(tid, arguments[2])[0]))
    return None


def rule_on_a_change_of(pid: int) -> Ruling | None:
    """Returns None for a thread, process or process group of the run, and otherwise the error that refuses it."""
    if pid == EVERYONE:
        return Ruling(-errno.EPERM)
    # The supervisor adopts the run's orphans, so every process of the run descends from it.
    if not pid or procfs.descends_from(abs(pid), os.getpid()):
        return None
    return Ruling(answer_for_an_outside_process(pid))
