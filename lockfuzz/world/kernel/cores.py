"""Keeps a supervisor and its workers on one core.

They only ever run in turn, and waking a process on another core costs more than most system calls do.
"""

import os
import socket
from contextlib import ExitStack, suppress
from itertools import product

from lockfuzz.world.kernel.ptrace import libc

_SLOTS_PER_CORE = 4  # If every core has this many supervisors, the next runs unpinned.


def claim_core() -> ExitStack:
    """Pins this process to the core that the fewest supervisors have claimed. Closing the result undoes that."""
    allowed, claim = os.sched_getaffinity(0), ExitStack()
    with suppress(OSError):
        name = claim.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        current = libc.sched_getcpu()
        for slot, core in product(range(_SLOTS_PER_CORE), sorted(allowed, key=lambda each: each != current)):
            with suppress(OSError):
                # An abstract socket name reserves the slot, because the kernel frees it when the process ends.
                name.bind(f"\0lockfuzz-core-{core}-{slot}")
                os.sched_setaffinity(0, {core})
                claim.callback(os.sched_setaffinity, 0, allowed)
                break
    return claim
