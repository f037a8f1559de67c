"""The workers' time. It moves only when they read it, write a file or sleep, or when a schedule says so.

The kernel stamps files and processes with real time, so their times are kept here and put into what it returns.
"""

import os
import struct
import time
from collections import Counter
from enum import Enum, auto

from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.vdso import TICK, SharedClock
from lockfuzz.world.tasks import Worker

SECOND = 10**9
_DAY = 86400 * SECOND
READINGS_UNSEEN = 200  # of the monotonic clock, before one is seen. A loop that only reads it must be made to sleep
# Ahead of real time, so that no process of the schedule seems to have started in the future.
_HEAD_START = 5
_SECONDS_OFF, _SECONDS_TO_BOOT = 10, 5
_WALL_CLOCKS = (0, 5, 8, 11)
_MONOTONIC_CLOCKS = (1, 4, 6)
_BOOT_CLOCKS = (7, 9)

# Offsets of the inode number, and of the access, change and modification times.
_STAT_LAYOUT = (8, 72, 104, 88)
_STATX_LAYOUT = (32, 64, 96, 112)
_STATX_BIRTH = 80
STAT_BYTES = 128


class Stamp(Enum):
    """What a call of `utime` does with one of a file's times."""

    NOW = auto()
    KEPT = auto()
    GIVEN = auto()


class Clock:
    def __init__(self, shared: SharedClock, epoch: int = 0) -> None:
        """`epoch` is the second at which the wall clock starts. By default that is the present one."""
        self.shared = shared
        self.delay_per_syscall = 0  # Each system call that is recorded takes so many nanoseconds.
        self.boots = 0  # The machine has started anew so often in this schedule.
        self.sees_every_reading = False
        self.spent_on_file_times = 0  # Each stamp on a file moves the clock, though no worker has looked at it.
        self._own = -shared.taken  # the time that has passed, less what the workers' own readings have taken
        wall, monotonic = ((int(now) + _HEAD_START) * SECOND for now in (epoch or time.time(), time.monotonic()))
        self._origins = dict.fromkeys(_WALL_CLOCKS, wall) | dict.fromkeys(_MONOTONIC_CLOCKS, monotonic)
        # Programs get a process's age from its start since the boot, and the second of the boot in /proc/stat.
        booted = int(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)) * SECOND
        self._origins |= dict.fromkeys(_BOOT_CLOCKS, wall - booted)
        self.skews: Counter[str] = Counter()  # how far each worker's wall clock is ahead
        self.process_starts: dict[int, int] = {}  # by PID, as `now` was then
        self._born: dict[int, int] = {}
        self._accessed: dict[int, int] = {}
        self._modified: dict[int, int] = {}
        self._changed: dict[int, int] = {}
        self._advance(0)

    @property
    def now(self) -> int:
        """Nanoseconds since the schedule began."""
        return self._own + self.shared.taken

    def allow_readings(self) -> None:
        self.shared.allow(0 if self.sees_every_reading else READINGS_UNSEEN)

    def _advance(self, nanoseconds: int) -> None:
        self._own += nanoseconds
        self.shared.show(self._origins[time.CLOCK_MONOTONIC] + self._own)

    @property
    def seconds(self) -> float:
        return self.now / SECOND

    def controls(self, clock_id: int) -> bool:
        return clock_id in self._origins

    def read(self, clock_id: int = 0) -> int:
        self._advance(TICK)
        return self._origins[clock_id] + self.now

    def _stamp(self) -> int:
        self.spent_on_file_times += TICK
        return self.read()

    def is_wall(self, clock_id: int) -> bool:
        return clock_id in _WALL_CLOCKS

    def skew(self, worker: Worker | None, clock_id: int) -> int:
        return self.skews[worker.name] if worker and self.skews and clock_id in _WALL_CLOCKS else 0

    def at(self, clock_id: int, moment: int) -> int:
        """What this clock showed at a moment of the schedule."""
        return self._origins[clock_id] + moment

    def ticks_since_boot(self, moment: int) -> int:
        return self.at(time.CLOCK_BOOTTIME, moment) * procfs.TICKS_IN_A_SECOND // SECOND

    def since_start(self, clock_id: int, moment: int, worker: Worker | None) -> int:
        """For a moment by that worker's own clock."""
        return moment - self._origins[clock_id] - self.skew(worker, clock_id)

    def advance_to(self, moment: int) -> None:
        self._advance(max(0, moment - self.now))

    def created(self, inode: int, moment: int | None = None) -> None:
        stamp = self._stamp() if moment is None else self.at(time.CLOCK_REALTIME, moment)
        self._born[inode] = self._accessed[inode] = self._modified[inode] = self._changed[inode] = stamp

    def modified(self, inode: int) -> None:
        self._modified[inode] = self._changed[inode] = self._stamp()

    def birth_and_change(self, inode: int) -> tuple[int, int]:
        """Each is 0 if that was before the schedule began."""
        return self._born.get(inode, 0), self._changed.get(inode, 0)

    def copy_times(self, old: int, new: int) -> None:
        for times in (self._born, self._accessed, self._modified, self._changed):
            times.pop(new, None)
            times |= {new: times[old]} if old in times else {}

    def restart(self) -> None:
        """The machine has been off for a while, and has just booted. Only its wall clock has gone on."""
        self._advance(_SECONDS_OFF * SECOND)
        self._origins |= dict.fromkeys((*_MONOTONIC_CLOCKS, *_BOOT_CLOCKS), _SECONDS_TO_BOOT * SECOND - self.now)
        self.boots += 1
        self._advance(0)

    @property
    def booted_at(self) -> int:
        """The second of the wall clock at which the machine booted."""
        return (self._origins[time.CLOCK_REALTIME] - self._origins[time.CLOCK_BOOTTIME]) // SECOND

    def knows(self, inode: int) -> bool:
        return inode in self._changed

    def changed(self, inode: int) -> None:
        self._changed[inode] = self._stamp()

    def set_times(self, inode: int, accessed: Stamp, modified: Stamp) -> None:
        self.changed(inode)
        for times, how in ((self._accessed, accessed), (self._modified, modified)):
            if how is Stamp.NOW:
                times[inode] = self._changed[inode]
            elif how is Stamp.GIVEN:  # The kernel has the worker's own time, so its answer is right.
                times.pop(inode, None)

    def was_read(self, before: os.stat_result) -> None:
        """Move the time of access as a mount with `relatime` does, which is the default."""
        inode, now = before.st_ino, self.at(time.CLOCK_REALTIME, self.now)
        if self.knows(inode):
            accessed = self._accessed.get(inode, before.st_atime_ns)
            last_change = max(self._modified.get(inode, before.st_mtime_ns), self._changed[inode])
            self._accessed[inode] = now if accessed <= max(last_change, now - _DAY) else accessed

    def restamp(self, buffer: bytes, *, statx: bool) -> bytes:
        inode_at, accessed_at, changed_at, modified_at = _STATX_LAYOUT if statx else _STAT_LAYOUT
        inode = struct.unpack_from("Q", buffer, inode_at)[0]
        result = bytearray(buffer)
        for offset, moment in (
            (accessed_at, self._accessed.get(inode)),
            (modified_at, self._modified.get(inode)),
            (changed_at, self._changed.get(inode)),
            (_STATX_BIRTH, self._born.get(inode) if statx else None),
        ):
            if moment is not None:
                struct.pack_into("qq", result, offset, *divmod(moment, SECOND))
        return bytes(result)
