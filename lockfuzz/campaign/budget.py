"""The time that a campaign has, less what it keeps back in order to end in time."""

import time

from lockfuzz.data.settings import MOST_SECONDS, Settings
from lockfuzz.trial.executor import Executor

_SHARE_KEPT_BACK = 0.02  # For shutting down and writing the report.
_MOST_KEPT_BACK = 0.25  # For one more slow schedule, and again for the violations that are still queued.


class Budget:
    def __init__(self, settings: Settings, began: float, executor: Executor) -> None:
        self._seconds, self._began, self._executor = settings.budget, began, executor
        self.start = began + MOST_SECONDS * settings.budget_starts_at_the_floor

    def elapsed(self) -> float:
        """Returns the seconds since the campaign began, which may be before its budget starts."""
        return time.monotonic() - self._began

    def left(self) -> float:
        """Returns the seconds left, less a reserve in case the next schedule is as slow as any so far."""
        reserve = min(self._executor.timing.slowest_schedule, self._seconds * _MOST_KEPT_BACK)
        return self._seconds - (time.monotonic() - self.start) - reserve

    def allows_a_schedule(self, seconds_to_confirm: float) -> bool:
        return self.left() > self._seconds * _SHARE_KEPT_BACK + min(seconds_to_confirm, self._seconds * _MOST_KEPT_BACK)
