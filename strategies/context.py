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
        """The hazards that the search may use."""

    @property
    def promised(self) -> frozenset[str]: ...

    def goes_on(self) -> bool: ...

    def finished(self, trial: Trial, purpose: str) -> None:
        """Hand in a schedule after its workers have gone. `purpose` is one of `data.results.PURPOSES`."""


def can_be_quick(search: SearchContext) -> bool:
    """Whether the search's schedules could do without the tracer."""
    return not any(HAZARDS[name].needs_tracer for name in search.hazards)
