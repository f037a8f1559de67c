"""The exact record of a run: all that each worker asked and was told, in the order in which it happened.

A history is for people, so it leaves out what would only distract them, and masks what differs between runs. A trace
leaves out nothing that lockfuzz can see a process depend on, and is never shown or stored.
"""

import os
import stat
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from lockfuzz.data.exchange import LARGEST_CONTENT, NO_REQUEST, OK, WAITS, Answer, Request, Status, as_text, status_of
from lockfuzz.data.history import Action, Event, Reply, Syscall
from lockfuzz.world.sandbox.baseline import walk
from lockfuzz.world.state.tasks import Step, Worker
from lockfuzz.world.time.clock import Clock

# A trace ends at about this many bytes, so that a run's memory is bounded. The rest of the run is then not learned.
MOST_BYTES = 32 * 2**20
_BYTES_OF_AN_ENTRY = 400
# The "request" of a worker that may be told things which the trace does not have, as through shared memory.
LOST = Request("lost", is_opaque=True)
# The flags of the "request" with which a worker comes to rest: it will wake by itself, or it waits for another.
SLEEPS, IS_WAITING = 1, 2
# Maps each path of the sandbox, parents first, to its status and to its bytes, or to None if there are too many.
Snapshot = Mapping[str, tuple[Status, str | None]]


class How(Enum):
    CALLS = auto()  # The step's own call begins. Before it, only time has passed.
    BORN = auto()
    ASKS = auto()  # A request and its answer.
    ASKS_AGAIN = auto()  # A request for a kernel lock that has had to wait.
    PAUSES = auto()
    RESTS = auto()
    WAKES = auto()  # A sleep ends, or a timer fires.


class Reading(IntEnum):
    """Which clock a worker has read since its last request."""

    NONE = 0
    MONOTONIC = 1
    WALL = 2


class Shown(Struct, frozen=True, gc=False):
    """What a history says of a request. Only a request that is in the history can be paused."""

    file: str
    other: str = ""
    writes: bool = False


class Happening(Struct, frozen=True, gc=False):
    how: How
    worker: str
    time: int
    request: Request = NO_REQUEST
    answer: Answer = OK
    fact: Syscall | Reply | None = None  # What the history has of it.
    reading: Reading = Reading.NONE
    cause: Hashable = None  # The seed of a worker that is BORN, or whether one WAKES in a `beat`.


class TracedStep(NamedTuple):
    action: Action
    event: Event | None  # None if there was nothing to do.
    entries: list[Happening]
    time: int
    present: frozenset[str]  # The workers that have a process left.


class Trace:
    def __init__(self, start: Snapshot | None, origin: int, *, is_whole: bool = False) -> None:
        """`origin` is the time on the wall clock, in nanoseconds, at which the run begins.

        A run on a ticking clock has no `start`, because the times of its files do not repeat. A *whole* trace has no
        limit on its size. It has the real path of each call, and none of the bytes that are read or written.
        """
        self.is_whole = is_whole
        self.start = start
        self.origin = origin
        self.steps: list[TracedStep] = []
        self.size = 0
        self._entries: list[Happening] = []
        self._going: dict[str, Worker] = {}

    def add(self, worker: Worker | None, entry: Happening) -> None:
        self.size += _BYTES_OF_AN_ENTRY + len(entry.request.data) + len(entry.answer.data)
        self._entries.append(entry)
        if entry.how in (How.PAUSES, How.RESTS):
            self._going.pop(entry.worker, None)
        elif worker and (entry.how is not How.ASKS_AGAIN or entry.answer.error != WAITS):
            self._going[entry.worker] = worker

    def set_going(self, worker: Worker) -> None:
        self._going[worker.name] = worker

    def rests(self) -> list[tuple[Worker, Request]]:
        """Returns each worker that has run since its last rest, and how it rests now."""
        return [(worker, _rest_of(worker)) for worker in self._going.values()]

    def end_a_step(self, action: Action, event: Event | None, now: int, present: Iterable[Worker]) -> None:
        entries, self._entries = self._entries, []
        self._going.clear()
        self.steps.append(TracedStep(action, event, entries, now, frozenset(each.name for each in present)))


def _rest_of(worker: Worker) -> Request:
    is_in_a_call = any(each.call and not each.call.paused_at for each in worker.threads.values())
    waits = is_in_a_call or any(task.stopped is Step.WAIT_FOR_LOCK for task in worker.tasks.values())
    return Request("rest", flags=SLEEPS * bool(worker.sleepers) | IS_WAITING * waits)


def snapshot_of(root: str, clock: Clock) -> Snapshot:
    """Returns the files under `root` as a worker sees them at the start of a run on a still clock."""
    snapshot, inodes = {}, dict[int, int]()
    for path, real in {root: os.lstat(root), **walk(root)}.items():
        content: str | None = "" if stat.S_ISDIR(real.st_mode) else None
        if stat.S_ISLNK(real.st_mode):
            content = as_text(os.readlink(path))
        elif stat.S_ISREG(real.st_mode) and real.st_size <= LARGEST_CONTENT and os.access(path, os.R_OK):
            content = Path(path).read_bytes().decode("latin-1")
        inode, times = inodes.setdefault(real.st_ino, len(inodes)), clock.files.shown_at_the_start(real.st_mtime_ns)
        snapshot[as_text(path)] = status_of(real.st_mode, inode, real.st_nlink, real.st_size, *times), content
    return snapshot
