"""The virtual clock that workers see instead of real time.

The clock moves when a worker sleeps, or when a schedule lets time pass. A *ticking* clock also moves a little whenever
a worker reads it or writes a file, so that no two times are equal. A *still* clock does not, so that a worker gets the
same answers whatever the others have done meanwhile. Its monotonic clock alone drifts ahead by those ticks, because
runtimes spin until it has moved.
"""

import time
from collections import Counter
from typing import NamedTuple

from lockfuzz.data.constants import CLOCK_BOOTTIME
from lockfuzz.world.kernel.vdso import TICK, SharedClock
from lockfuzz.world.state.tasks import Worker
from lockfuzz.world.time.file_times import FileTimes

SECOND = 10**9
MILLISECOND = 10**6
# Workers read the monotonic clock without a system call, except that after this many readings the next one goes through
# the tracer. Otherwise the tracer could never put to sleep a loop that only reads the clock.
READINGS_UNSEEN = 200
_HEAD_START = 5  # Seconds ahead of real time, so that no process of the schedule seems to have started in the future.
_SECONDS_OFF, _SECONDS_TO_BOOT = 10, 5  # Of a restart.
# Linux's clock IDs, by the kind of time that they tell.
WALL_CLOCKS = (0, 5, 8, 11)
_MONOTONIC_CLOCKS = (1, 4, 6)
_BOOT_CLOCKS = (7, 9)
CLOCKS = frozenset((*WALL_CLOCKS, *_MONOTONIC_CLOCKS, *_BOOT_CLOCKS))


class Epoch(NamedTuple):
    """The real times, in whole seconds, from which a virtual clock starts."""

    wall: int
    monotonic: int
    booted: int

    @classmethod
    def now(cls) -> "Epoch":
        return cls(int(time.time()), int(time.monotonic()), int(time.time() - time.clock_gettime(CLOCK_BOOTTIME)))


class Clock:
    """Times are in nanoseconds. `now` and a `moment` are counted from the start of the schedule."""

    def __init__(self, shared: SharedClock, epoch: Epoch, *, is_still: bool = False, set_up_since: int = 0) -> None:
        """`set_up_since` is the real time from which the sandbox's files may have been made."""
        self.shared = shared
        self.is_still = is_still
        self.boots = 0  # Counts the simulated restarts of the machine.
        self.sees_every_reading = False  # If true, every reading of the monotonic clock is a traced system call.
        # The elapsed virtual time is the sum of this part, which the supervisor advances, and `shared.taken`, which the
        # workers advance whenever they read the clock without a system call. A still clock counts that as drift.
        self._own, self._lead = (0, -shared.taken) if is_still else (-shared.taken, 0)
        self._monotonic_readings = 0
        self.wall_readings = 0  # Counts how often a worker has learned the time of day, or the time since boot.
        wall, monotonic = ((now + _HEAD_START) * SECOND for now in epoch[:2])
        # What each clock showed at the start of the schedule.
        self._origins = dict.fromkeys(WALL_CLOCKS, wall) | dict.fromkeys(_MONOTONIC_CLOCKS, monotonic)
        # Programs compute a process's age from its start time since boot and the boot time in /proc/stat, so the boot
        # clocks must agree with the real boot time.
        self._origins |= dict.fromkeys(_BOOT_CLOCKS, wall - epoch.booted * SECOND)
        self.skews: Counter[str] = Counter()  # How far each worker's wall clock is ahead.
        self.files = FileTimes(self._stamp, set_up_since, epoch.wall * SECOND, is_still=is_still)
        self._advance(0)

    @property
    def now(self) -> int:
        return self._own if self.is_still else self._own + self.shared.taken

    @property
    def readings(self) -> tuple[int, int]:
        """Two numbers that change whenever a worker reads a monotonic clock, and any other."""
        return self._monotonic_readings + self.shared.taken, self.wall_readings

    def allow_readings(self) -> None:
        """Renews the number of times that workers may read the monotonic clock without a traced system call."""
        self.shared.allow(0 if self.sees_every_reading else READINGS_UNSEEN)

    def read(self, clock_id: int = 0) -> int:
        """Returns what the given clock shows a worker that reads it."""
        self._monotonic_readings += 1
        self.wall_readings += clock_id not in _MONOTONIC_CLOCKS
        self._lead += TICK * self.is_still
        return self._stamp(clock_id) + self._drift(clock_id)

    def at(self, clock_id: int, moment: int) -> int:
        return self._origins[clock_id] + moment

    def after(self, nanoseconds: int) -> int:
        """Returns when a sleep of that length ends. A still clock rounds it up, so that drift makes no difference."""
        return self.now + (nanoseconds + -nanoseconds % MILLISECOND if self.is_still else nanoseconds)

    def skew(self, worker: Worker | None, clock_id: int) -> int:
        return self.skews[worker.name] if worker and self.skews and clock_id in WALL_CLOCKS else 0

    def since_start(self, clock_id: int, shown: int, worker: Worker | None) -> int:
        """Returns the moment at which one of the worker's own clocks, skew included, shows this time."""
        return shown - self._origins[clock_id] - self.skew(worker, clock_id) - self._drift(clock_id)

    def advance_to(self, moment: int) -> None:
        self._advance(max(0, moment - self.now))

    def restart(self) -> None:
        """Simulates a reboot: the wall clock skips the downtime, and the monotonic and boot clocks start again."""
        self._advance(_SECONDS_OFF * SECOND)
        self._origins |= dict.fromkeys((*_MONOTONIC_CLOCKS, *_BOOT_CLOCKS), _SECONDS_TO_BOOT * SECOND - self.now)
        self.boots += 1
        self._advance(0)

    def _drift(self, clock_id: int) -> int:
        return self._lead + self.shared.taken if self.is_still and clock_id in _MONOTONIC_CLOCKS else 0

    def _advance(self, nanoseconds: int) -> None:
        self._own += nanoseconds
        self.shared.show(self._origins[time.CLOCK_MONOTONIC] + self._own + self._lead)

    def _stamp(self, clock_id: int = 0) -> int:
        self._advance(0 if self.is_still else TICK)
        return self._origins[clock_id] + self.now
