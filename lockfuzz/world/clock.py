"""The workers' time. It moves only when they read it, write a file or sleep, or when a schedule says so.

The kernel stamps files with real time, so each inode's times are kept here and put into what `stat` returns.
"""

import struct
import time

SECOND = 10**9
_TICK = 1000
# Ahead of real time, so that no process of the schedule seems to have started in the future.
_HEAD_START = 5
_WALL_CLOCKS = (0, 5, 8, 11)
_MONOTONIC_CLOCKS = (1, 4, 6, 7, 9)

# Offsets of the inode number, and of the access, change and modification times.
_STAT_LAYOUT = (8, 72, 104, 88)
_STATX_LAYOUT = (32, 64, 96, 112)
STAT_BYTES = 128


class Clock:
    def __init__(self) -> None:
        self.now = 0  # nanoseconds since the schedule began
        wall, monotonic = ((int(read()) + _HEAD_START) * SECOND for read in (time.time, time.monotonic))
        self._origins = dict.fromkeys(_WALL_CLOCKS, wall) | dict.fromkeys(_MONOTONIC_CLOCKS, monotonic)
        self._modified: dict[int, int] = {}
        self._changed: dict[int, int] = {}

    @property
    def seconds(self) -> float:
        return self.now / SECOND

    def controls(self, clock_id: int) -> bool:
        return clock_id in self._origins

    def read(self, clock_id: int = 0) -> int:
        self.now += _TICK
        return self._origins[clock_id] + self.now

    def since_start(self, clock_id: int, moment: int) -> int:
        return moment - self._origins[clock_id]

    def advance_to(self, moment: int) -> None:
        self.now = max(self.now, moment)

    def modified(self, inode: int) -> None:
        self._modified[inode] = self._changed[inode] = self.read()

    def changed(self, inode: int) -> None:
        self._changed[inode] = self.read()

    def set_explicitly(self, inode: int) -> None:
        """The worker gave the kernel a time of its own, so the kernel's answer is right."""
        self._modified.pop(inode, None)
        self.changed(inode)

    def restamp(self, buffer: bytes, *, statx: bool) -> bytes:
        inode_at, accessed_at, changed_at, modified_at = _STATX_LAYOUT if statx else _STAT_LAYOUT
        inode = struct.unpack_from("Q", buffer, inode_at)[0]
        result = bytearray(buffer)
        modified = self._modified.get(inode)
        for offset, moment in (
            (accessed_at, modified),
            (modified_at, modified),
            (changed_at, self._changed.get(inode)),
        ):
            if moment is not None:
                struct.pack_into("qq", result, offset, *divmod(moment, SECOND))
        return bytes(result)
