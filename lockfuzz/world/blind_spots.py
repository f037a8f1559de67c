"""Keeps the blind spots that any schedule has met, each with the place where it was first seen."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.source_lines import SourceLines

_MOST_CAUSES = 20  # Files with random names would otherwise pile up.


class _Sighting(NamedTuple):
    what: str  # This is a path, an address, a system call or a statement.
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
        """`tid` is the thread that is making the system call, if there is one."""
        if spot not in self._sightings:
            self._sightings[spot] = _Sighting(what, self._causes.get(what) or (self._lines.ask(tid) if tid else str))

    def note_a_possible_cause(self, what: str, tid: int) -> None:
        """If this file becomes a blind spot later, this thread's source line is the one to show."""
        if what not in self._causes and len(self._causes) < _MOST_CAUSES:
            self._causes[what] = self._lines.ask(tid)

    def describe(self, spot: BlindSpot) -> list[str]:
        """Lines for a report."""
        what, source_line = self._sightings[spot]
        name = f"{spot.name} ({what})" if what else spot.name
        lines = [f"Blind spot: the lock uses {name}, which lockfuzz cannot pause, time or reset. {spot.advice}".strip()]
        return [*lines, f"It does so here: {line}"] if (line := source_line()) else lines
