"""Collects blind spots: things that the lock uses and lockfuzz cannot control, such as a memory-mapped file."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.watching.source_lines import SourceLines

# Without a limit, the source lines that map files with random names would pile up.
_MOST_CAUSES = 20


class _Sighting(NamedTuple):
    what: str  # The path, address, system call or SQL statement.
    source_line: Callable[[], str]


class BlindSpots:
    def __init__(self, lines: SourceLines) -> None:
        self.denied: set[str] = set()  # The privileged system calls that were made to fail.
        self._lines = lines
        self._sightings: dict[BlindSpot, _Sighting] = {}
        self._causes: dict[str, Callable[[], str]] = {}

    def __iter__(self) -> Iterator[BlindSpot]:
        return iter(self._sightings)

    def __len__(self) -> int:
        return len(self._sightings)

    def note(self, spot: BlindSpot, what: str = "", tid: int = 0) -> None:
        """Keeps the first sighting of a blind spot, with the source line of the thread `tid` if that is given."""
        if spot in self._sightings:
            return
        source_line = self._causes.get(what)
        if source_line is None:
            source_line = self._lines.ask(tid) if tid else lambda: ""
        self._sightings[spot] = _Sighting(what, source_line)

    def note_a_possible_cause(self, what: str, tid: int) -> None:
        """Saves the thread's source line, to be shown if the file `what` turns out to be a blind spot."""
        if what not in self._causes and len(self._causes) < _MOST_CAUSES:
            self._causes[what] = self._lines.ask(tid)

    def denials(self) -> list[str]:
        names = ", ".join(sorted(self.denied))
        return [f"Each call of {names} was made to fail with EPERM, as it does in a container."] if names else []

    def describe(self, spot: BlindSpot) -> list[str]:
        what, source_line = self._sightings[spot]
        name = f"{spot.name} ({what})" if what else spot.name
        lines = [f"Blind spot: the lock uses {name}, which lockfuzz cannot pause, time or reset. {spot.advice}".strip()]
        return [*lines, f"The lock uses it at: {line}"] if (line := source_line()) else lines
