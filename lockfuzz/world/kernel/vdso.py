"""Provides a replacement vDSO, through which a process reads the virtual monotonic clock without a system call.

The vDSO is the small library that the kernel maps into every process for reading clocks. The kernel's would give the
real time, and without one, clock readings would be most of a language runtime's system calls. So every traced process
maps one shared replacement. Where that cannot be done, as on aarch64, a process has no vDSO, and each reading is a
system call.
"""

import mmap
import os
import struct
from contextlib import suppress

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.memfd import memory_file

TICK = 1000  # Nanoseconds for each reading of the clock. The same number is hard-coded in `_CLOCK_GETTIME`.
_CODE_AT, _CELLS_AT, _SIZE = 0x400, 0x1400, 0x2000
# Three shared 64-bit counters. Each reading adds TICK to `taken`, and the clock shows `offset` + `taken`. Once `taken`
# reaches `limit`, the vDSO makes a real system call instead, so that the supervisor sees the reading.
_TAKEN, _LIMIT, _OFFSET = range(3)

# The x86_64 machine code of the vDSO's clock_gettime.
_CLOCK_GETTIME = bytes.fromhex(
    "83ff01 7405 83ff06 7532"  # Jump to the system call unless the clock is MONOTONIC or MONOTONIC_COARSE.
    "4c8d05ef0f0000"  # Point r8 at the clock's counters, which are in memory shared with the supervisor.
    "498b00 493b4008 7d22"  # Jump to the system call if the workers' allowance of readings is used up.
    # Atomically load the shared counter of time spent on readings into rax, and add TICK to it.
    "b8e8030000 f0490fc100"
    "49034010"  # Add the shared counter `offset` to rax, which gives the time in nanoseconds.
    "31d2 b900ca9a3b 48f7f1"  # Split rax into seconds (rax) and nanoseconds (rdx).
    "488906 48895608 31c0 c3"  # Store the seconds and nanoseconds in the caller's timespec, and return 0.
    "b8e4000000 0f05 c3"  # Make the real clock_gettime system call, and return its result.
)
# A new program runs this machine code first, to map the replacement vDSO. `SharedClock.install` fills the registers
# with the arguments for `open` and `mmap`, and with the address at which the program continues.
_BOOT = bytes.fromhex(
    "b802000000 0f05 4989c0"  # Open the vDSO's image: r8 = open(rdi, rsi).
    "31ff 4c89ee ba07000000 b809000000 0f05"  # Map the image: rax = mmap(0, r13, rwx, r10, r8, 0).
    "4885c0 780b 48c70321000000 48894308"  # Unless mmap failed, store AT_SYSINFO_EHDR and rax at the address in rbx.
    "4c89c7 b803000000 0f05"  # Close the descriptor in r8.
    "31d2 41ffe4"  # Clear rdx, so that the program has no exit handler, and jump to the address in r12.
)
_VERSION_HASH = 0x3AE75F6  # The ELF hash of LINUX_2.6.


def _image() -> bytes:
    """Returns the smallest ELF image in which the C libraries and Go can find `__vdso_clock_gettime`."""
    names = b"\0__vdso_clock_gettime\0LINUX_2.6\0"
    tables = {  # Each table's key is its tag in the ELF dynamic section.
        4: struct.pack("5I", 1, 2, 1, 0, 0),  # The hash table has one bucket, for two symbols.
        5: names,
        # The symbol table has the null symbol and one global function.
        6: bytes(24) + struct.pack("IBBHQQ", 1, 0x12, 0, 1, _CODE_AT, len(_CLOCK_GETTIME)),
        0x6FFFFFF0: struct.pack("2H", 0, 2),  # The version of each symbol.
        # The definition of the version LINUX_2.6.
        0x6FFFFFFC: struct.pack("4H5I", 1, 0, 2, 1, _VERSION_HASH, 20, 0, names.index(b"LINUX"), 0),
    }
    room, dynamic_at, tables_at = 0x40, 0x100, 0x200
    entries = {tag: tables_at + room * n for n, tag in enumerate(tables)}
    entries |= {10: len(names), 11: 24, 0x6FFFFFFD: 1, 0: 0}
    dynamic = b"".join(struct.pack("qQ", *entry) for entry in entries.items())
    head = struct.pack("16sHHIQQQI6H", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, 2, 64, 0, 0)
    head += struct.pack("II6Q", 1, 5, 0, 0, 0, _SIZE, _SIZE, 0x1000)
    head += struct.pack("II6Q", 2, 4, dynamic_at, dynamic_at, dynamic_at, len(dynamic), len(dynamic), 8)
    image = head.ljust(dynamic_at, b"\0") + dynamic
    image = image.ljust(tables_at, b"\0") + b"".join(table.ljust(room, b"\0") for table in tables.values())
    return (image.ljust(_CODE_AT, b"\0") + _CLOCK_GETTIME).ljust(_SIZE, b"\0")


class SharedClock:
    """Only the workers write the counter `taken`, and only the supervisor writes the others, so no update is lost."""

    def __init__(self) -> None:
        self._descriptor = memory_file("vdso")
        with open(self._descriptor, "wb", closefd=False) as file:
            file.write(_image())
        self._memory = mmap.mmap(self._descriptor, _SIZE)
        self._cells = memoryview(self._memory)[_CELLS_AT:].cast("q")

    def close(self) -> None:
        self._cells.release()
        self._memory.close()
        os.close(self._descriptor)

    @property
    def taken(self) -> int:
        """The nanoseconds by which readings through the vDSO have advanced the clock."""
        return self._cells[_TAKEN]

    @property
    def is_used_up(self) -> bool:
        return 0 < self._cells[_LIMIT] <= self._cells[_TAKEN]

    def allow(self, readings: int) -> None:
        """Lets the workers, between them, read the clock this many more times without making a system call."""
        self._cells[_LIMIT] = readings and self._cells[_TAKEN] + readings * TICK

    def show(self, offset: int) -> None:
        """Sets the clock that workers read to `offset` nanoseconds, plus the time added by their readings so far."""
        self._cells[_OFFSET] = offset + TICK

    def install(self, tid: int) -> None:
        """Makes a process map the replacement after an exec, by code written over the kernel's now unused vDSO."""
        entry_at, room = ptrace.hide_vdso(tid)
        if not room or ptrace.MACHINE != "x86_64":
            return
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}\0".encode()
        with suppress(OSError):
            ptrace.write_code(tid, room, _BOOT + path)
            registers = {"rdi": room + len(_BOOT), "rsi": os.O_RDWR, "r13": _SIZE, "r10": mmap.MAP_SHARED, "r9": 0}
            ptrace.divert(tid, room, "r12", rbx=entry_at, **registers)
