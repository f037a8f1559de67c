"""Counts what the schedules on one target have exercised. The searches steer by that, and the result reports it."""

from collections import Counter

from lockfuzz.data.words import ordinal
from lockfuzz.trial.trial import Trial
from lockfuzz.world.launch.launcher import Calling


class Counts:
    def __init__(self, calling: Calling) -> None:
        self.schedules = self.actions = 0
        self.spent: Counter[str] = Counter()  # Schedules, by their purpose.
        self.tried: Counter[str] = Counter()  # Schedules, by each hazard that they used.
        # Schedules that paused a call, which lets other calls overlap it. Kept only for targets with no separate
        # acquire and release: the operations of a race, or a `work` method that locks inside.
        self.overlaps = 0
        self.pause_points: set[str] = set()
        self._replies: Counter[str] = Counter()
        self._calling = calling
        self._also_busy: set[str] = set()  # The exception classes that were taken to mean busy.

    @property
    def wins(self) -> int:
        """The number of successful acquires or, if none, of successful calls of `work` or of a race's operations."""
        return self._replies["held"] or self._replies["worked"]

    @property
    def refusals(self) -> int:
        return self._replies["busy"] + self._replies["waiting"]

    @property
    def waits(self) -> int:
        return self._replies["waiting"]

    def add(self, trial: Trial, purpose: str) -> None:
        self.spent[purpose] += 1
        self.schedules += 1
        self.actions += len(trial.history)
        self.tried.update(trial.hazards or ["none"])
        if trial.state.traits.operations:
            self.overlaps += any(reply.at for event in trial.history for reply in event.replies)
        for event in trial.history:
            for reply in event.replies:
                self._replies[reply.status] += 1
                if reply.at:
                    nth = f" ({ordinal(reply.at.nth)})" if reply.at.nth > 1 else ""
                    self.pause_points.add(f"{reply.at.syscall} {reply.at.file}".strip() + nth)
                if reply.status == "busy" and reply.error and not reply.faulted:
                    self._also_busy.add(reply.error)

    def notes(self) -> list[str]:
        """Warns of each exception class that was taken to mean busy, but that no refusal raised in learning."""
        if not self._calling.busy_was_learned:
            return []
        unlearned = self._also_busy - set(self._calling.recipe.busy)
        return [
            f"{name.removeprefix('builtins.')} was taken for a refusal, though it was not seen in learning."
            " If it is a failure, name the exceptions that do mean busy with --busy."
            for name in sorted(unlearned)
        ]
