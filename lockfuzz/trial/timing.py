"""Measures how long a target's calls take, and decides from that how long to wait before a call counts as hung."""

from lockfuzz.world.steps.pacer import FULL_PATIENCE, Allowance

_SHORT_PATIENCE = 0.4  # This many seconds of processor time are enough to suspect a hang.
# The limit grows to this many times the longest call that has ended. A smaller factor would mistake slow calls for
# hangs, and a larger one would make each hang cost more time.
_MARGIN = 3
_MARGIN_FOR_CALIBRATION = 10  # The first estimate comes from timing just one schedule, so it is generous.
# In a race, an operation may use this many times the processor time, and the system calls and sleeps, that it used
# alone. The time has more room, because a run that follows source lines is slower.
_TIMES_THE_SECONDS, _TIMES_THE_CALLS = 10, 3


class Timing:
    def __init__(self) -> None:
        # A search may wait less than the full limit, because every finding is confirmed with the full limit.
        self.patience = FULL_PATIENCE
        self._full = Allowance()
        self.longest_call = 0.0  # The most processor time, in seconds, that a call took without hanging.
        self.slowest_schedule = 0.0  # The most real time, in seconds, that a schedule took.
        self._schedules = 0
        self._seconds = 0.0

    @property
    def mean_schedule(self) -> float:
        return self._seconds / max(1, self._schedules)

    def allowance(self, *, in_full: bool) -> Allowance:
        return self._full if in_full else self._full._replace(seconds=self.patience)

    def allow(self, allowance: Allowance) -> None:
        self._full, self.patience = allowance, allowance.seconds

    def allow_more_than(self, alone: Allowance) -> None:
        seconds = FULL_PATIENCE + _TIMES_THE_SECONDS * alone.seconds
        self.allow(Allowance(seconds, _TIMES_THE_CALLS * alone.syscalls, _TIMES_THE_CALLS * alone.sleeps))

    def saw_call(self, seconds: float) -> None:
        self.longest_call = max(self.longest_call, seconds)
        self.patience = min(self._full.seconds, max(self.patience, _MARGIN * self.longest_call))

    def saw_schedule(self, seconds: float) -> None:
        self.slowest_schedule = max(self.slowest_schedule, seconds)
        self._schedules += 1
        self._seconds += seconds

    def saw_hang(self) -> None:
        """Shortens the time limit after a call has hung, so that further hangs are detected quickly."""
        self.patience = _SHORT_PATIENCE

    def calibrate(self, seconds: float) -> None:
        """Lowers the time limit for a call, given the real seconds that one ordinary schedule of the target took."""
        enough = _SHORT_PATIENCE + _MARGIN_FOR_CALIBRATION * seconds
        self.patience = min(self.patience, max(enough, _MARGIN * self.longest_call))
