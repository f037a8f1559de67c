"""The exact record of a run: all that each worker asked and was told, in the order in which it happened.

A history is for people, so it leaves out what would only distract them, and masks what differs between runs. A trace
leaves out nothing that lockfuzz can see a process depend on, and is never shown or stored.
"""

import os
import stat
from collections.abc import Hashable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from lockfuzz.data.exchange import LARGEST_CONTENT, NO_REQUEST, OK, WAITS, Answer, Request, Status, as_text, status_of
from lockfuzz.data.history import Action
from lockfuzz.world.baseline import walk
from lockfuzz.world.clock import Clock
from lockfuzz.world.tasks import Step, Task, Timer, Worker

# A trace ends at about this many bytes, so that a run's memory is bounded. The rest of the run is then not learned.
MOST_BYTES = 32 * 2**20
_BYTES_OF_AN_ENTRY = 400
# The "request" of a worker whose threads are all at rest. Its `size` counts those that wait for a kernel lock. A worker
# that has died is "gone" instead, with its exit status in `flags`.
REST, AT_REST = Request("rest"), ("rest", "gone")
# Maps each path of the sandbox, parents first, to its status and to its bytes, or to None if there are too many.
Snapshot = Mapping[str, tuple[Status, str | None]]


class How(Enum):
    STEP = auto()  # The schedule's next action begins.
    BORN = auto()
    ASKS = auto()  # A request and its answer.
    ASKS_AGAIN = auto()  # A request for a kernel lock that has had to wait.
    STOPS = auto()  # The worker is paused before a request, or has come to rest.
    IS_MOVED = auto()  # The supervisor sets the worker going, by an order, a signal or the end of a sleep.
    IS_KILLED = auto()  # One of the worker's processes exits, by no choice of its own.
    IS_BESIDE = auto()  # A server does something for the worker, which the worker cannot see.
    IS_LOST = auto()  # From here on, the worker may be told things that the trace does not have.


_SETS_GOING = (How.ASKS, How.ASKS_AGAIN, How.IS_MOVED)


class Sleeper(NamedTuple):
    """A thread or timer that will wake by itself after `delay` nanoseconds."""

    delay: int
    is_a_timer: bool
    is_the_callers: bool  # True for the thread that takes orders, and for a timer that the open call has set.


class Shown(Struct, frozen=True, gc=False):
    """What a history says of a request. Only a request that is in the history can be paused."""

    file: str
    other: str = ""
    writes: bool = False


class Happening(Struct, frozen=True, gc=False):
    how: How
    worker: int
    time: int
    request: Request = NO_REQUEST
    answer: Answer = OK
    shown: Shown | None = None
    cause: Hashable = None  # The action of a STEP, what IS_MOVED the worker, or the sleepers with which it STOPS.


def calling(kind: str, action: Action, *, is_a_race: bool) -> Hashable:
    """Returns all that a worker is told when it is ordered to make a call."""
    return kind, action.resource, action.slot, action.shared, action.how, action.operation, is_a_race and action.worker


class Trace:
    def __init__(self, start: Snapshot, origin: int) -> None:
        """`origin` is the time on the wall clock, in nanoseconds, at which the run begins."""
        self.start = start
        self.origin = origin
        self.entries: list[Happening] = []
        self.size = 0
        self._going: dict[int, Worker] = {}
        self._last: dict[int, int] = {}  # The position of each worker's latest entry.
        self._has_sent: set[int] = set()
        self._early_replies: dict[int, str] = {}

    def add(self, worker: Worker | None, entry: Happening) -> None:
        if self.size > MOST_BYTES or entry.how is How.IS_BESIDE:
            return
        self.size += _BYTES_OF_AN_ENTRY + len(entry.request.data) + len(entry.answer.data)
        if entry.how is How.ASKS and entry.request.name == "send":
            entry = replace(entry, answer=replace(entry.answer, data=self._early_replies.pop(entry.worker, "")))
            self._has_sent.add(entry.worker)
        self._last[entry.worker] = len(self.entries)
        self.entries.append(entry)
        if entry.how is How.STOPS:
            self._going.pop(entry.worker, None)
        elif worker and entry.how in _SETS_GOING and (entry.how is not How.ASKS_AGAIN or entry.answer.error != WAITS):
            self._going[entry.worker] = worker

    def note_rest(self, now: int) -> None:
        """Records that every worker which has run since its last rest is at rest again."""
        for number, worker in list(self._going.items()):
            waiting = sum(task.stopped is Step.WAIT_FOR_LOCK for task in worker.tasks.values())
            request = Request("rest", size=waiting) if worker.status is None else Request("gone", flags=worker.status)
            sleepers = tuple(_sleeper(worker, each, now) for each in worker.sleepers if worker.status is None)
            self.add(worker, Happening(How.STOPS, number, now, request, cause=sleepers))

    def note_a_connection(self, worker: Worker) -> None:
        """What a server says before the first request on a connection is its greeting, and is left out."""
        self._has_sent.discard(worker.number)

    def note_a_send(self, worker: Worker) -> None:
        """A server may answer before the tracer has seen the send return."""
        self._early_replies[worker.number] = ""

    def note_a_reply(self, worker: Worker, reply: str, now: int) -> None:
        """Adds bytes from a server to the answer of the request that the worker has just sent."""
        number, last = worker.number, self.entries[self._last.get(worker.number, 0)]
        if number in self._early_replies:
            self._early_replies[number] += reply
        elif number in self._has_sent and last.how is How.ASKS and last.request.name == "send":
            self.entries[self._last[number]] = replace(last, answer=replace(last.answer, data=last.answer.data + reply))
        elif number in self._has_sent:
            self.add(worker, Happening(How.IS_LOST, number, now))


def snapshot_of(root: str, clock: Clock) -> Snapshot:
    """Returns the files under `root` as a worker sees them at the start of a run on a still clock."""
    snapshot, inodes = {}, dict[int, int]()
    for path, real in {root: os.lstat(root), **walk(root)}.items():
        content: str | None = "" if stat.S_ISDIR(real.st_mode) else None
        if stat.S_ISLNK(real.st_mode):
            content = as_text(os.readlink(path))
        elif stat.S_ISREG(real.st_mode) and real.st_size <= LARGEST_CONTENT and os.access(path, os.R_OK):
            content = Path(path).read_bytes().decode("latin-1")
        inode, times = inodes.setdefault(real.st_ino, len(inodes)), clock.shown_at_the_start(real.st_mtime_ns)
        snapshot[as_text(path)] = status_of(real.st_mode, inode, real.st_nlink, real.st_size, *times), content
    return snapshot


def _sleeper(worker: Worker, sleeper: Task | Timer, now: int) -> Sleeper:
    delay = (sleeper.deadline or 0) - now
    if isinstance(sleeper, Timer):
        return Sleeper(delay, True, sleeper.call is not None and sleeper.call is worker.threads[0].call)
    return Sleeper(delay, False, sleeper.worker_thread is not None)
