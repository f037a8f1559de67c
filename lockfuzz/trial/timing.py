"""How long a target's calls take, and so how long to wait before calling one hung."""

from lockfuzz.world.pacer import FULL_PATIENCE

_SHORT_PATIENCE = 0.4  # So many processor seconds are enough to suspect a hang.
# A search waits so many times the longest call that ended. Less would suspect slow calls; more makes each hang dear.
_MARGIN = 3
_MARGIN_FOR_AN_EXPERIMENT = 10  # the same, for one first look at a target


class Timing:
    def __init__(self) -> None:
        self.patience = FULL_PATIENCE  # a search may use less, since every finding is confirmed with all of it
        self.longest_call = 0.0  # processor seconds, of the calls that did end
        self.slowest_schedule = 0.0  # real seconds
        self._schedules = 0
        self._seconds = 0.0

    @property
    def mean_schedule(self) -> float:
        return self._seconds / max(1, self._schedules)

    def saw_call(self, seconds: float) -> None:
        self.longest_call = max(self.longest_call, seconds)
        self.patience = min(FULL_PATIENCE, max(self.patience, _MARGIN * self.longest_call))

    def saw_schedule(self, seconds: float) -> None:
        self.slowest_schedule = max(self.slowest_schedule, seconds)
        self._schedules += 1
        self._seconds += seconds

    def saw_hang(self) -> None:
        """No need to sit through that again and again."""
        self.patience = _SHORT_PATIENCE

    def calibrate(self, seconds: float) -> None:
        """From the real time of one ordinary schedule."""
        enough = _SHORT_PATIENCE + _MARGIN_FOR_AN_EXPERIMENT * seconds
        self.patience = min(self.patience, max(enough, _MARGIN * self.longest_call))
