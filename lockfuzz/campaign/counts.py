"""What a campaign's schedules have exercised."""

from collections import Counter

from lockfuzz.data.words import ordinal
from lockfuzz.trial.trial import Trial
from lockfuzz.world.launcher import Calling

_MOST_PAUSE_POINTS = 200  # named in a report


class Counts:
    def __init__(self, calling: Calling) -> None:
        self.schedules = 0
        self.spent: Counter[str] = Counter()
        self.actions = 0
        self.overlaps = 0
        self.tried: Counter[str] = Counter()
        self.pause_points: set[str] = set()
        self._replies: Counter[str] = Counter()
        self._calling = calling
        self._also_busy: set[str] = set()

    @property
    def wins(self) -> int:
        return self._replies["held"] or self._replies["worked"]

    @property
    def refusals(self) -> int:
        return self._replies["busy"] + self._replies["waiting"]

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
                if reply.at and len(self.pause_points) < _MOST_PAUSE_POINTS:
                    nth = f" ({ordinal(reply.at.nth)})" if reply.at.nth > 1 else ""
                    self.pause_points.add(f"{reply.at.syscall} {reply.at.file}".strip() + nth)
                if reply.status == "busy" and reply.error and not reply.faulted:
                    self._also_busy.add(reply.error)

    def notes(self) -> list[str]:
        unlearned = self._also_busy - set(self._calling.recipe.busy) if self._calling.busy_was_learned else ()
        return [
            f"{name.removeprefix('builtins.')} was taken for busy, though that was not learned."
            " If it is a failure, name the exceptions that do mean busy with --busy."
            for name in sorted(unlearned)
        ]
