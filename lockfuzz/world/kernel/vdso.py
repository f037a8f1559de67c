"""A vDSO of our own, through which a process reads the workers' monotonic clock without being stopped.

Such readings are most of a runtime's system calls. Every traced process maps one shared image in the place of the
kernel's. Where that cannot be done, as on aarch64, a process has no vDSO, and each reading is a system call.
"""

import mmap
import os
import struct
from contextlib import suppress

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.memfd import memory_file

TICK = 1000  # nanoseconds that a reading takes. The code below has it too
_CODE_AT, _CELLS_AT, _SIZE = 0x400, 0x1400, 0x2000
# The cells: the time that readings have taken, how much they may take before one is a system call, and the rest.
_TAKEN, _LIMIT, _OFFSET = range(3)

_CLOCK_GETTIME = bytes.fromhex(
    "83ff01 7405 83ff06 7532"  # if the clock is neither MONOTONIC nor its coarse twin, go to the system call
    "4c8d05ef0f0000"  # r8 = the cells
    "498b00 493b4008 7d22"  # if taken >= limit, go to the system call
    "b8e8030000 f0490fc100"  # rax = taken, and taken += TICK, in one step
    "49034010"  # rax += offset
    "31d2 b900ca9a3b 48f7f1"  # rax, rdx = divmod(rax, 10**9)
    "488906 48895608 31c0 c3"  # store both, and return 0
    "b8e4000000 0f05 c3"  # the system call
)
# A new program runs this first. It is given the arguments of `open` and `mmap`, and where to go on.
_BOOT = bytes.fromhex(
    "b802000000 0f05 4989c0"  # r8 = open(rdi, rsi)
    "31ff 4c89ee ba07000000 b809000000 0f05"  # rax = mmap(0, r13, read | write | execute, r10, r8, 0)
    "4885c0 780b 48c70321000000 48894308"  # unless that failed, store AT_SYSINFO_EHDR and rax at rbx
    "4c89c7 b803000000 0f05"  # close(r8)
    "31d2 41ffe4"  # go to r12, with no exit handler in rdx
)
_VERSION_HASH = 0x3AE75F6  # of LINUX_2.6


def _image() -> bytes:
    """The least ELF file in which the C libraries and Go find a function."""
    names = b"\0__vdso_clock_gettime\0LINUX_2.6\0"
    tables = {  # by their tags in the dynamic section
        4: struct.pack("5I", 1, 2, 1, 0, 0),  # hash: one bucket, for two symbols
        5: names,
        6: bytes(24) + struct.pack("IBBHQQ", 1, 0x12, 0, 1, _CODE_AT, len(_CLOCK_GETTIME)),  # a global function
        0x6FFFFFF0: struct.pack("2H", 0, 2),  # each symbol's version
        0x6FFFFFFC: struct.pack("4H5I", 1, 0, 2, 1, _VERSION_HASH, 20, 0, names.index(b"LINUX"), 0),  # that version
    }
    room, dynamic_at, tables_at = 0x40, 0x100, 0x200
    entries = {tag: tables_at + room * n for n, tag in enumerate(tables)} | {
        10: len(names),
        11: 24,
        0x6FFFFFFD: 1,
        0: 0,
    }
    dynamic = b"".join(struct.pack("qQ", *entry) for entry in entries.items())
    head = struct.pack("16sHHIQQQI6H", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, 2, 64, 0, 0)
    head += struct.pack("II6Q", 1, 5, 0, 0, 0, _SIZE, _SIZE, 0x1000)
    head += struct.pack("II6Q", 2, 4, dynamic_at, dynamic_at, dynamic_at, len(dynamic), len(dynamic), 8)
    image = head.ljust(dynamic_at, b"\0") + dynamic
    image = image.ljust(tables_at, b"\0") + b"".join(table.ljust(room, b"\0") for table in tables.values())
    return (image.ljust(_CODE_AT, b"\0") + _CLOCK_GETTIME).ljust(_SIZE, b"\0")


class SharedClock:
    """Only the workers write what they have taken, and only we write the rest, so no update is lost."""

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
        return self._cells[_TAKEN]

    @property
    def is_used_up(self) -> bool:
        return 0 < self._cells[_LIMIT] <= self._cells[_TAKEN]

    def allow(self, readings: int) -> None:
        """After so many, by whichever process, a reading is a system call again."""
        self._cells[_LIMIT] = readings and self._cells[_TAKEN] + readings * TICK

    def show(self, offset: int) -> None:
        """A reading gives this, and all that readings have taken."""
        self._cells[_OFFSET] = offset + TICK

    def install(self, tid: int) -> None:
        """Just after exec. The kernel's own vDSO, which nothing will use, makes room for the code that maps ours."""
        entry_at, room = ptrace.hide_vdso(tid)
        if not room or ptrace.MACHINE != "x86_64":
            return
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}\0".encode()
        with suppress(OSError):
            ptrace.write_code(tid, room, _BOOT + path)
            registers = {"rdi": room + len(_BOOT), "rsi": os.O_RDWR, "r13": _SIZE, "r10": mmap.MAP_SHARED, "r9": 0}
            ptrace.divert(tid, room, "r12", rbx=entry_at, **registers)
