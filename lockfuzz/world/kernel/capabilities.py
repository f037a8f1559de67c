"""Gives up root's power over the machine, so that the kernel itself refuses the target such changes.

A seccomp filter cannot do that cheaply. A netlink request that adds an address, for example, can be a plain `write`.
"""

import ctypes
import os
import struct

from lockfuzz.data.errors import UsageError
from lockfuzz.world.kernel.ptrace import libc

# The other rules of confinement already limit what a target can do with these capabilities.
_KEPT = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "DAC_READ_SEARCH": 2,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "IPC_LOCK": 14,
    "SYS_PTRACE": 19,
    "SYS_NICE": 23,
    "SYS_RESOURCE": 24,
    "LEASE": 28,
    "SETFCAP": 31,
}
_VERSION_3 = 0x20080522
_CAPBSET_DROP, _SET_NO_NEW_PRIVS = 24, 38


def give_up_the_machine() -> None:
    """Drops every capability but those of `_KEPT`, for this thread and all that it starts.

    The supervisor drops them, and not each worker, because a process may not look into the /proc folder of one that has
    more capabilities.
    """
    header, sets = (ctypes.c_uint32 * 2)(_VERSION_3, 0), ctypes.create_string_buffer(24)
    if libc.capget(header, sets) or not any(sets.raw):
        return
    # Root regains its bounding set at an exec. Shrinking that set needs SETPCAP, so no_new_privs backs it up.
    for number in set(range(64)) - set(_KEPT.values()):
        libc.prctl(_CAPBSET_DROP, *map(ctypes.c_ulong, (number, 0, 0, 0)))
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    kept = sum(1 << number for number in _KEPT.values())
    if libc.capset(header, struct.pack("3I12x", *(each & kept for each in struct.unpack_from("3I", sets)))):
        raise UsageError(f"lockfuzz may not give up root's capabilities here: {os.strerror(ctypes.get_errno())}.")
