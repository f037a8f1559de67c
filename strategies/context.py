"""What a search is given by the code that starts it, tells it when to stop, and collects its schedules."""

from typing import Protocol

from lockfuzz.data.settings import Settings
from lockfuzz.strategies.counts import Counts
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial


class SearchContext(Protocol):
    executor: Executor
    settings: Settings
    promised: frozenset[str]
    counts: Counts

    @property
    def hazards(self) -> frozenset[str]: ...

    def should_continue(self) -> bool: ...

    def finished(self, trial: Trial, purpose: str) -> None:
        """Adds a schedule to `counts`, and judges it. `purpose` says why it was run, as a key of `Result.spent`."""
