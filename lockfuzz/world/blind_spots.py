"""Collects the blind spots that schedules have met, each with the source line at which it was first seen."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.source_lines import SourceLines

_MOST_CAUSES = 20  # Source lines are kept for at most this many files, or files with random names would pile up.


class _Sighting(NamedTuple):
    """The first occurrence of a blind spot."""

    what: str  # This names the path, address, system call or statement that lockfuzz cannot follow.
    source_line: Callable[[], str]


class BlindSpots:
    def __init__(self, lines: SourceLines) -> None:
        self._lines = lines
        self._sightings: dict[BlindSpot, _Sighting] = {}
        self._causes: dict[str, Callable[[], str]] = {}

    def __iter__(self) -> Iterator[BlindSpot]:
        return iter(self._sightings)

    def __len__(self) -> int:
        return len(self._sightings)

    def note(self, spot: BlindSpot, what: str = "", tid: int = 0) -> None:
        """Records a blind spot, unless it is already known.

        `what` names the file, address or system call involved. `tid` is the thread that is making the system call, or
        0.
        """
        if spot in self._sightings:
            return
        source_line = self._causes.get(what)
        if source_line is None:
            source_line = self._lines.ask(tid) if tid else lambda: ""
        self._sightings[spot] = _Sighting(what, source_line)

    def note_a_possible_cause(self, what: str, tid: int) -> None:
        """Saves the thread's current source line, to be shown if the file `what` later becomes a blind spot."""
        if what not in self._causes and len(self._causes) < _MOST_CAUSES:
            self._causes[what] = self._lines.ask(tid)

    def describe(self, spot: BlindSpot) -> list[str]:
        """Returns the lines of a report that explain the blind spot and say where the lock ran into it."""
        what, source_line = self._sightings[spot]
        name = f"{spot.name} ({what})" if what else spot.name
        lines = [f"Blind spot: the lock uses {name}, which lockfuzz cannot pause, time or reset. {spot.advice}".strip()]
        return [*lines, f"The lock uses it at: {line}"] if (line := source_line()) else lines
