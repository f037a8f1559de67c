"""The virtual clock that workers see instead of real time.

The clock moves when a worker sleeps, or when a schedule lets time pass. A *ticking* clock also moves a little whenever
a worker reads it or writes a file, so that no two times are equal. A *still* clock does not, so that a worker gets the
same answers whatever the others have done meanwhile. Its monotonic clock alone drifts ahead by those ticks, because
runtimes spin until it has moved.

The kernel stamps files and processes with real time, so their virtual times are kept here and written into the results
of system calls such as `stat`.
"""

import os
import struct
import time
from collections import Counter
from typing import NamedTuple

from lockfuzz.data.constants import CLOCK_BOOTTIME
from lockfuzz.data.exchange import KEPT, NOW
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.vdso import TICK, SharedClock
from lockfuzz.world.tasks import Worker

SECOND = 10**9
MILLISECOND = 10**6
_DAY = 86400 * SECOND
# Workers read the monotonic clock without a system call, except that after this many readings the next one goes through
# the tracer. Otherwise the tracer could never put to sleep a loop that only reads the clock.
READINGS_UNSEEN = 200
# The virtual clock starts this many seconds ahead of real time, so that no process of the schedule seems to have
# started in the future.
_HEAD_START = 5
# A restart advances the wall clock by the first number of seconds, and sets the uptime to the second.
_SECONDS_OFF, _SECONDS_TO_BOOT = 10, 5
# These are Linux's clock IDs, grouped by the kind of time that they tell.
_WALL_CLOCKS = (0, 5, 8, 11)
_MONOTONIC_CLOCKS = (1, 4, 6)
_BOOT_CLOCKS = (7, 9)

# Each layout gives the byte offsets of the inode number and of the access, change and modification times, in `struct
# stat` or in `struct statx`.
_STAT_LAYOUT = (8, 72, 104, 88)
_STATX_LAYOUT = (32, 64, 96, 112)
_STATX_BIRTH = 80
STAT_BYTES = 128


class Epoch(NamedTuple):
    """The real times, in whole seconds, from which a virtual clock starts."""

    wall: int
    monotonic: int
    booted: int

    @classmethod
    def now(cls) -> "Epoch":
        return cls(int(time.time()), int(time.monotonic()), int(time.time() - time.clock_gettime(CLOCK_BOOTTIME)))


class Clock:
    """The virtual time of one schedule, and the virtual timestamps of its files and processes.

    Times are in nanoseconds unless stated otherwise. A `moment` is usually counted from the start of the schedule.
    """

    def __init__(self, shared: SharedClock, epoch: Epoch, *, is_still: bool = False, set_up_since: int = 0) -> None:
        """`set_up_since` is the real time from which the sandbox's files may have been made."""
        self.shared = shared
        self.is_still = is_still
        self._set_up_since, self._set_up_at = set_up_since, epoch.wall * SECOND
        self.delay_per_syscall = 0  # Each recorded system call advances the clock by this many nanoseconds.
        self.boots = 0  # This counts the simulated restarts of the machine in this schedule.
        self.sees_every_reading = False  # If true, every reading of the monotonic clock is a traced system call.
        # The elapsed virtual time is the sum of this part, which the supervisor advances, and `shared.taken`, which the
        # workers advance whenever they read the clock without a system call. A still clock counts that as drift.
        self._own, self._lead = (0, -shared.taken) if is_still else (-shared.taken, 0)
        self._monotonic_readings = self._wall_readings = 0
        wall, monotonic = ((now + _HEAD_START) * SECOND for now in epoch[:2])
        # This maps each clock ID to the time that the clock showed at the start of the schedule.
        self._origins = dict.fromkeys(_WALL_CLOCKS, wall) | dict.fromkeys(_MONOTONIC_CLOCKS, monotonic)
        # Programs compute a process's age from its start time since boot and the boot time in /proc/stat, so the boot
        # clocks must agree with the real boot time.
        self._origins |= dict.fromkeys(_BOOT_CLOCKS, wall - epoch.booted * SECOND)
        self.skews: Counter[str] = Counter()  # This says how far each worker's wall clock is ahead, by worker name.
        self.process_starts: dict[int, int] = {}  # This maps a PID to the value of `now` when the process started.
        # These four tables map an inode number to the file's virtual birth, access, modification and change times.
        self._born: dict[int, int] = {}
        self._accessed: dict[int, int] = {}
        self._modified: dict[int, int] = {}
        self._changed: dict[int, int] = {}
        self._advance(0)

    @property
    def now(self) -> int:
        """Returns the nanoseconds of virtual time since the schedule began."""
        return self._own if self.is_still else self._own + self.shared.taken

    @property
    def readings(self) -> tuple[int, int]:
        """Two numbers that change whenever a worker reads a monotonic clock, and any other."""
        return self._monotonic_readings + self.shared.taken, self._wall_readings

    def last_modified(self, inode: int) -> int | None:
        """Returns None for a file that the schedule has not modified."""
        return self._modified.get(inode)

    def note_a_reading(self) -> None:
        """Is called when a worker learns the time of day, or the time since boot."""
        self._wall_readings += 1

    def _drift(self, clock_id: int) -> int:
        return self._lead + self.shared.taken if self.is_still and clock_id in _MONOTONIC_CLOCKS else 0

    def after(self, nanoseconds: int) -> int:
        """Returns when a sleep of that length ends. A still clock rounds it up, so that drift makes no difference."""
        return self.now + (nanoseconds + -nanoseconds % MILLISECOND if self.is_still else nanoseconds)

    def allow_readings(self) -> None:
        """Renews the number of times that workers may read the monotonic clock without a traced system call."""
        self.shared.allow(0 if self.sees_every_reading else READINGS_UNSEEN)

    def _advance(self, nanoseconds: int) -> None:
        self._own += nanoseconds
        self.shared.show(self._origins[time.CLOCK_MONOTONIC] + self._own + self._lead)

    @property
    def seconds(self) -> float:
        return self.now / SECOND

    def controls(self, clock_id: int) -> bool:
        return clock_id in self._origins

    def read(self, clock_id: int = 0) -> int:
        """Returns what the given clock shows a worker that reads it."""
        self._monotonic_readings += 1
        self._wall_readings += not self.is_monotonic(clock_id)
        self._lead += TICK * self.is_still
        return self._stamp(clock_id) + self._drift(clock_id)

    def _stamp(self, clock_id: int = 0) -> int:
        self._advance(0 if self.is_still else TICK)
        return self._origins[clock_id] + self.now

    def is_monotonic(self, clock_id: int) -> bool:
        return clock_id in _MONOTONIC_CLOCKS

    def is_wall(self, clock_id: int) -> bool:
        return clock_id in _WALL_CLOCKS

    def skew(self, worker: Worker | None, clock_id: int) -> int:
        return self.skews[worker.name] if worker and self.skews and clock_id in _WALL_CLOCKS else 0

    def at(self, clock_id: int, moment: int) -> int:
        """Returns what the given clock shows `moment` nanoseconds after the start of the schedule."""
        return self._origins[clock_id] + moment

    def note_start(self, pid: int) -> None:
        self.process_starts[pid] = self.now

    def ticks_since_boot(self, moment: int) -> int:
        return self.at(CLOCK_BOOTTIME, moment) * procfs.TICKS_IN_A_SECOND // SECOND

    def since_start(self, clock_id: int, moment: int, worker: Worker | None) -> int:
        """Converts a time on one of the worker's own clocks, skew included, to nanoseconds since the schedule began."""
        return moment - self._origins[clock_id] - self.skew(worker, clock_id) - self._drift(clock_id)

    def advance_to(self, moment: int) -> None:
        self._advance(max(0, moment - self.now))

    def created(self, inode: int, moment: int | None = None) -> None:
        """Sets all four times of a new file, to `moment` if it is given and otherwise to the present."""
        stamp = self._stamp() if moment is None else self.at(time.CLOCK_REALTIME, moment)
        self._born[inode] = self._accessed[inode] = self._modified[inode] = self._changed[inode] = stamp

    def modified(self, inode: int) -> None:
        self._modified[inode] = self._changed[inode] = self._stamp()

    def birth_and_change(self, inode: int) -> tuple[int, int]:
        """Returns a file's birth time and change time. A time from before the schedule began is returned as 0."""
        return self._born.get(inode, 0), self._changed.get(inode, 0)

    def copy_times(self, old: int, new: int) -> None:
        for times in (self._born, self._accessed, self._modified, self._changed):
            times.pop(new, None)
            if old in times:
                times[new] = times[old]

    def restart(self) -> None:
        """Simulates a reboot: the wall clock skips the downtime, and the monotonic and boot clocks start again."""
        self._advance(_SECONDS_OFF * SECOND)
        self._origins |= dict.fromkeys((*_MONOTONIC_CLOCKS, *_BOOT_CLOCKS), _SECONDS_TO_BOOT * SECOND - self.now)
        self.boots += 1
        self._advance(0)

    @property
    def booted_at(self) -> int:
        """Returns the wall-clock time, in seconds, at which the machine booted."""
        return (self._origins[time.CLOCK_REALTIME] - self._origins[CLOCK_BOOTTIME]) // SECOND

    def knows(self, inode: int) -> bool:
        """Returns whether the file has timestamps on the virtual clock, because this schedule created or changed it."""
        return inode in self._changed

    def changed(self, inode: int) -> None:
        self._changed[inode] = self._stamp()

    def set_times(self, inode: int, given: tuple[int, ...]) -> None:
        """Takes the access and modification times of a `utime` system call."""
        self.changed(inode)
        for times, moment in zip((self._accessed, self._modified), given, strict=True):
            if moment != KEPT:
                times[inode] = self._changed[inode] if moment == NOW else moment

    def shown_at_the_start(self, modified: int) -> tuple[int, int]:
        """Returns the modification and change times that a still clock shows for a file that no worker has changed.

        Their real times tell when the sandbox was last reset, unless the target's `prepare` has set one on purpose.
        """
        is_by_chance = self._set_up_since <= modified <= time.time_ns() + SECOND
        return self._set_up_at if is_by_chance else modified, self._set_up_at

    def was_read(self, before: os.stat_result) -> None:
        """Updates a file's access time after a read, by the rules of `relatime`, which is Linux's default.

        `before` is the file's status from before the read.
        """
        inode, now = before.st_ino, self.at(time.CLOCK_REALTIME, self.now)
        if self.knows(inode):
            accessed = self._accessed.get(inode, before.st_atime_ns)
            last_change = max(self._modified.get(inode, before.st_mtime_ns), self._changed[inode])
            self._accessed[inode] = now if accessed <= max(last_change, now - _DAY) else accessed

    def restamp(self, buffer: bytes, *, statx: bool) -> bytes:
        """Returns a copy of a `stat` or `statx` result in which virtual times replace the file's real times."""
        inode_at, accessed_at, changed_at, modified_at = _STATX_LAYOUT if statx else _STAT_LAYOUT
        inode = struct.unpack_from("Q", buffer, inode_at)[0]
        result, modified, changed = bytearray(buffer), None, None
        if self.is_still:
            seconds, nanoseconds = struct.unpack_from("qI", buffer, modified_at)
            modified, changed = self.shown_at_the_start(seconds * SECOND + nanoseconds)
        for offset, moment in (
            (accessed_at, self._accessed.get(inode)),
            (modified_at, self._modified.get(inode, modified)),
            (changed_at, self._changed.get(inode, changed)),
            (_STATX_BIRTH, self._born.get(inode) if statx else None),
        ):
            if moment is not None:
                struct.pack_into("qq", result, offset, *divmod(moment, SECOND))
        return bytes(result)
