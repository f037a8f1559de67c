"""Holds the Hypothesis examples that one night hands to the next, as the texts that a run's folder stores."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hypothesis.database import ExampleDatabase

from lockfuzz.data.codec import decode
from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Schedule
from lockfuzz.trial.validate import check_schedule


class _Database(ExampleDatabase):
    """Offers each stored example once, under whatever key is asked for first.

    Hypothesis's key is a digest of the machine's source, so it would change with each version of lockfuzz.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unread: list[bytes] = []
        self.kept: dict[tuple[bytes, bytes], None] = {}

    def fetch(self, key: bytes) -> list[bytes]:
        unread, self.unread = self.unread, []
        return unread

    def save(self, key: bytes, value: bytes) -> None:
        self.kept[key, value] = None

    def delete(self, key: bytes, value: bytes) -> None:
        self.kept.pop((key, value), None)


class SavedExamples:
    """Has a database for each number of steps. A stored example is that number, a colon, and its bytes in hex."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._databases: dict[int, _Database] = {}
        for text in texts:
            steps, _, value = text.partition(":")
            with suppress(ValueError):  # An example is only a hint for the search, so a damaged one is skipped.
                self.of(int(steps)).unread.append(bytes.fromhex(value))

    def of(self, steps: int) -> _Database:
        return self._databases.setdefault(steps, _Database())

    def texts(self) -> tuple[str, ...]:
        """Returns those that Hypothesis has kept, and those that the run has not come to."""
        values = (
            (steps, (*each.unread, *(value for _, value in each.kept))) for steps, each in self._databases.items()
        )
        return tuple(dict.fromkeys(f"{steps}:{value.hex()}" for steps, some in values for value in some))


@dataclass(frozen=True)
class _SavedSchedule:
    schedule: Schedule
    hazards: tuple[str, ...]


def saved_schedules(texts: Iterable[str], hazards: frozenset[str]) -> Iterator[Schedule]:
    """Yields the examples that versions up to 0.2 have stored, as schedules, if they need only these hazards."""
    for text in texts:
        with suppress(UsageError, ValueError, RecursionError):
            saved = decode(_SavedSchedule, json.loads(text))
            check_schedule(saved.schedule)
            if hazards.issuperset(saved.hazards):
                yield saved.schedule
