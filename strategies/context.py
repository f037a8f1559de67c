"""What a search is given."""

from typing import Protocol

from lockfuzz.data.settings import Settings
from lockfuzz.hazards import HAZARDS
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial


class SearchContext(Protocol):
    @property
    def executor(self) -> Executor: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def hazards(self) -> frozenset[str]:
        """Those that the search may use."""

    @property
    def promised(self) -> frozenset[str]: ...

    def untried(self) -> list[str]:
        """The hazards that no schedule has used yet."""

    def goes_on(self) -> bool: ...

    def discovered(self, trial: Trial) -> None:
        """Hand in a run that only looked at the lock, and does not count as a schedule."""

    def finished(self, trial: Trial) -> None:
        """Hand in a schedule, after its workers have gone."""


def can_be_quick(search: SearchContext) -> bool:
    """Whether its schedules could do without the tracer."""
    return not any(HAZARDS[name].needs_tracer for name in search.hazards)
