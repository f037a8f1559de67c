"""Defines the interface between a search and the code that starts it and collects its results."""

from typing import Protocol

from lockfuzz.data.settings import Settings
from lockfuzz.hazards import HAZARDS
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial


class SearchContext(Protocol):
    """Gives a search its executor, settings and hazards, tells it when to stop, and receives its finished schedules."""

    @property
    def executor(self) -> Executor: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def hazards(self) -> frozenset[str]: ...

    @property
    def promised(self) -> frozenset[str]: ...

    def should_continue(self) -> bool: ...

    def finished(self, trial: Trial, purpose: str) -> None:
        """Receives a schedule that has ended. `purpose` says why it was run, as a key of `Result.spent`."""


def can_be_quick(search: SearchContext) -> bool:
    """Returns whether the search's schedules could run without the tracer."""
    return not any(HAZARDS[name].needs_tracer for name in search.hazards)
