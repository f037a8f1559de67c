"""Stores what the real runs of the exhaustive search have shown, and shares it between jobs.

The jobs of one search share a file. Each job appends its new entries to the file as pickles, and reads the entries of
the others. Every job walks the whole graph, which is cheap, and runs only the steps that no other job has run or is
running. No job ever waits for another, or depends on another to finish: a job that has nothing else left to do makes
the run itself.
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
    """Restarts the search, because the lock was seen to depend on something that the states do not yet describe."""

    sensitivity: Sensitivity


@dataclass(frozen=True, slots=True)
class Effect:
    """Records what one move did. Its workers and inodes have canonical names, so that it applies in similar states."""

    after: str  # This is the shared state after the move, followed by a line for each worker that changed.
    hazards: frozenset[str]
    points: tuple[ReachedPoint, ...]
    breaks: frozenset[str]  # These are the invariants that the move violated.


class ActorChoices(NamedTuple):
    """Lists what one worker can do in a state, or what can happen there without any worker."""

    actions: list[tuple[Action, str]]  # Each action is paired with the name of the hazard that it uses, or with "".
    ought_to_win: str  # This is the resource that the worker must get if it tries, or "" if there is none.


class Knowledge:
    """Holds the tables of what real runs have shown, and keeps them in step with those of the other jobs."""

    def __init__(self, path: str, sensitivity: Sensitivity, *, reduce: bool) -> None:
        """Opens the file at `path`, which the jobs share. An empty path means that this job works alone."""
        self.offers: dict[object, ActorChoices] = {}
        self.effects: dict[object, Effect] = {}
        # This records where a worker has already checked that it can acquire a free lock. It maps the worker's own
        # state and the shared state to the sets of hazards that those schedules had used.
        self.probed: dict[object, frozenset[frozenset[str]]] = {}
        # The keys identify the violations that real runs have already shown and reported.
        self.shown: dict[object, None] = {}
        self.begun: dict[object, int] = {}  # This maps each run that was begun to the PID of the job that began it.
        self._mode = sensitivity, reduce
        self._file = os.open(path, os.O_RDWR | os.O_APPEND) if path else None
        self._bytes_read = 0  # This job has read this many bytes of the shared file.
        self._unshared: list[tuple[str, object, Any]] = []

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    def add(self, table: str, key: object, value: object = None) -> None:
        """Sets an entry in the table with this attribute name. The other jobs are told at the next `exchange`."""
        known = getattr(self, table)
        if self._file is not None and (key not in known or known[key] != value):
            self._unshared.append((table, key, value))
        known[key] = value

    def is_anothers(self, run: object) -> bool:
        """Returns whether another job has begun this run."""
        return self.begun.get(run, os.getpid()) != os.getpid()

    def exchange(self) -> None:
        """Appends this job's new entries to the shared file, and reads the new entries of the other jobs."""
        if self._file is None:
            return
        if self._unshared:
            news, self._unshared = pickle.dumps((os.getpid(), self._mode, self._unshared)), []
            if os.write(self._file, news) < len(news):
                raise OSError("the temporary folder is full")
        self._read_new_entries(self._file)

    def _read_new_entries(self, file: int) -> None:
        """Reads the new entries from the shared file, keeping those of other jobs that describe states as this job
        does.

        Raises `SensitivityGrew` if another job has found that states need a finer description.
        """
        start = self._bytes_read
        stream = io.BytesIO(os.pread(file, os.fstat(file).st_size - start, start))
        while True:
            try:
                job, mode, entries = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):  # Another job may still be writing the last record.
                return
            self._bytes_read = start + stream.tell()
            (their_sensitivity, _), (own_sensitivity, _) = mode, self._mode
            if their_sensitivity not in own_sensitivity:
                raise SensitivityGrew(their_sensitivity)
            if mode != self._mode or job == os.getpid():
                continue
            for table, key, value in entries:
                known = getattr(self, table)
                known[key] = value | known.get(key, value) if table == "probed" else value
