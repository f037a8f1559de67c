"""What real runs have shown. The jobs of one search tell each other, through a file that each appends to.

Every job walks the whole graph, which is cheap, and runs only the steps that no other has run or is running.
None ever waits for another, or depends on it to finish.
"""

import io
import os
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

from lockfuzz.data.history import Action
from lockfuzz.strategies.exhaustive.fingerprint import Sensitivity
from lockfuzz.strategies.exhaustive.nodes import ReachedPoint


@dataclass
class SensitivityGrew(Exception):
    sensitivity: Sensitivity


@dataclass(frozen=True, slots=True)
class Effect:
    """What one move did, in the names of the view that it was taken from."""

    after: str  # the shared state, then a line for each worker that changed
    hazards: frozenset[str]
    points: tuple[ReachedPoint, ...]
    breaks: frozenset[str]


class ActorChoices(NamedTuple):
    """What one actor can do in a state."""

    actions: list[tuple[Action, str]]  # each with the hazard that it is a use of
    ought_to_win: str  # the resource that it should get if it tried, if there is one


class Knowledge:
    def __init__(self, path: str, sensitivity: Sensitivity, *, reduce: bool) -> None:
        """With no path, the job is alone."""
        self.offers: dict[object, ActorChoices] = {}
        self.effects: dict[object, Effect] = {}
        self.probed: dict[object, frozenset[frozenset[str]]] = {}  # under these sets of hazards
        self.shown: dict[object, None] = {}  # the breaks that have gone to triage
        self.begun: dict[object, int] = {}  # runs, by the PID of the job
        self._mode = sensitivity, reduce
        self._file = os.open(path, os.O_RDWR | os.O_APPEND) if path else None
        self._heard = 0  # bytes
        self._untold: list[tuple[str, object, Any]] = []

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    def add(self, table: str, key: object, value: object = None) -> None:
        known = getattr(self, table)
        if self._file is not None and (key not in known or known[key] != value):
            self._untold.append((table, key, value))
        known[key] = value

    def is_anothers(self, run: object) -> bool:
        return self.begun.get(run, os.getpid()) != os.getpid()

    def exchange(self) -> None:
        if self._file is None:
            return
        if self._untold:
            news, self._untold = pickle.dumps((os.getpid(), self._mode, self._untold)), []
            if os.write(self._file, news) < len(news):
                raise OSError("the temporary folder is full")
        self._listen(self._file)

    def _listen(self, file: int) -> None:
        start = self._heard
        stream = io.BytesIO(os.pread(file, os.fstat(file).st_size - start, start))
        while True:
            try:
                job, mode, entries = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):  # the last may be half written
                return
            self._heard = start + stream.tell()
            if mode[0] not in self._mode[0]:
                raise SensitivityGrew(mode[0])
            for table, key, value in entries if mode == self._mode and job != os.getpid() else ():
                known = getattr(self, table)
                known[key] = value | known.get(key, value) if table == "probed" else value
