"""Keeps a supervisor and its workers on one core.

They only ever take turns, and waking a process on another core costs more than most system calls.
"""

import os
import socket
from contextlib import ExitStack, suppress
from itertools import product

from lockfuzz.world.kernel.ptrace import libc

_SEATS = 4  # on each core; with all of them taken, a supervisor runs anywhere


def claim_core() -> ExitStack:
    """Take the core that the fewest supervisors have. Close the result to give it back."""
    allowed, claim = os.sched_getaffinity(0), ExitStack()
    with suppress(OSError):
        name = claim.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        current = libc.sched_getcpu()
        for seat, core in product(range(_SEATS), sorted(allowed, key=lambda each: each != current)):
            with suppress(OSError):
                name.bind(f"\0lockfuzz-core-{core}-{seat}")  # an abstract name, which goes with its process
                os.sched_setaffinity(0, {core})
                claim.callback(os.sched_setaffinity, 0, allowed)
                break
    return claim
