"""Defines schedules and histories as plain data.

A schedule is a list of actions, such as "A acquires". A history has one event for each action that was run, and the
event says what happened in that step.

A history has no PID, real inode number or path of the sandbox, so two runs of one schedule give equal histories. None
of these objects is changed once it is in a history. The classes that every step creates are still not frozen, because
creating a frozen dataclass takes three times as long.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lockfuzz.data.exchange import NO_REQUEST, OK, Answer, Request

RESOURCES = ("app.db", "other.db")  # A lock is given a path in the sandbox that ends in one of these file names.
BACKGROUND = 2  # This thread number stands for whichever of the lock's own threads or tasks runs between calls.

# A `Point` usually names a system call at which to pause or fail. It may have one of these four special names instead.
LINE = "line"  # The point is between two lines of the lock's Python code.
ANY = "any"  # The point is a system call of any name, counted from where the call began or was last resumed.
AWAIT = "await"  # The point is where an async call waits for its event loop.
STORE = "store"  # The point is inside a server, where a statement has taken its snapshot and is about to write.

# A LOOK action runs the user's `observe` routine, which reads what the racing operations have left behind.
LOOK = "look"
POWER_LOSS = "power-loss"
BODY_RAISES = "body-raises"  # A release of this sort passes the lock's `__exit__` an exception from the with block.

# These are the faults that are not an errno.
OUTAGE = "outage"  # All of a worker's writes or requests fail for a while.
LOST_REQUEST = "lost-request"  # The connection is cut before the server gets the request.
LOST_REPLY = "lost-reply"  # The connection is cut after the server has acted, and before its reply arrives.
CTRL_C, CANCEL = "interrupt", "cancel"
SHORT_WRITE = "short"
SENT_TWICE = "sent-twice"  # An NFS server runs the request twice.

WORKERS = tuple("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


def unused_name(taken: Container[str]) -> str:
    """Returns the first worker's name that is not taken, or the last name if all are."""
    return next((name for name in WORKERS if name not in taken), WORKERS[-1])


@dataclass(frozen=True, slots=True)
class Point:
    """Names a position within a lock call, such as its second `open`. If `file` is set, only calls on it count."""

    syscall: str
    nth: int = 1
    file: str = ""


@dataclass(frozen=True, slots=True)
class Fault:
    at: Point
    error: str


@dataclass(frozen=True, slots=True)
class Action:
    """Describes one step of a schedule. Which of the fields are used depends on its kind."""

    kind: str
    worker: str = ""
    resource: str = RESOURCES[0]
    thread: int = 0
    slot: int = 0  # 0 for the worker's first lock object, and 1 for its second.
    shared: bool = False
    alias: str = ""
    pause: Point | None = None
    fault: Fault | None = None
    file: str = ""
    namesake: int = 0  # Files can share a short name, such as `slot-*`. They are counted from 0, oldest first.
    how: str = ""
    seconds: float = 0.0
    child: str = ""
    container: str = ""  # If the action starts its worker, the worker runs in this kind of container.
    beside: bool = False  # If the action starts its worker, the worker uses the lock from --beside.
    operation: int = 0  # In a race, the index of the operation that the worker runs.
    undone: int = 0  # In a power cut, this many of the latest creates, deletes and renames are undone.

    def is_by(self, other: "Action | Syscall | Reply") -> bool:
        """Returns whether the same thread of the same worker is behind both."""
        return self.worker == other.worker and self.thread == other.thread


Schedule = tuple[Action, ...]
Change = dict[str, Any]  # New values for some fields of an action.


class Whom(NamedTuple):
    """The process that a system call is about. `worker` is empty unless it is a worker's own."""

    worker: str = ""
    is_dead: bool = False

    def __str__(self) -> str:
        return f"{'dead ' * self.is_dead}{self.worker}" if self.worker else "another process"


@dataclass(slots=True, unsafe_hash=True)
class Syscall:
    """Records one system call of a worker, or one request to a server. A request has its command as its `file`.

    `result` and `detail` are text for people. Code reads the last five fields instead, which a finding does not keep.
    """

    worker: str
    name: str
    file: str
    result: str
    nth: int = 0  # Counts the system calls of this name within one lock call, and is 0 outside any.
    thread: int = 0
    detail: str = ""
    inode: int = 0
    time: float = 0.0
    writes: bool = False
    injected: bool = False
    line: str = ""
    fault: str = ""  # The injected fault, if it was not an errno.
    since: float = 0.0  # For a write between calls, such as a renewal, when its thread last woke from sleep.
    is_private: bool = False  # A request that affects only the sender's own session.
    truth: str = ""  # Why NFS answered differently from a local disk, and what the server really has.
    subject: str = ""  # The key, row or advisory lock that a request is about.
    is_cited: bool = False  # The explanation of a finding speaks of it.
    request: Request = field(default=NO_REQUEST, compare=False, repr=False)
    answer: Answer = field(default=OK, compare=False, repr=False)
    # The short name of what else is involved: a second path, a process, a socket's address or a server's statement.
    other: str = field(default="", compare=False, repr=False)
    whom: Whom | None = field(default=None, compare=False, repr=False)
    # In a whole trace, a call on a file has its real path, that of its destination or the same again, and any symlinks.
    paths: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def error(self) -> str:
        return self.answer.error

    @property
    def has_its_own_fault(self) -> bool:
        return self.injected and self.fault != OUTAGE

    @property
    def gist(self) -> tuple[object, ...]:
        """Is equal for two system calls of a loop that polls, and sees nothing new."""
        request, answer = self.request, self.answer
        size = answer.value if self.name in ("read", "write") else 0
        kind = request.span and request.span.kind
        return self.name, self.file, self.other, request.flags, kind, answer.error, size


@dataclass(slots=True, unsafe_hash=True)
class Reply:
    """Says how far a lock call got in one step.

    The status of a call that is still under way is `waiting` or `paused`. The status of a call that has ended is
    `held`, `busy`, `released`, `yes`, `no`, `worked`, `refused` or `raised`, or `rested` for a background thread that
    has gone back to sleep. A call that would neither end nor sleep is `hung`.
    """

    worker: str
    status: str
    thread: int = 0
    detail: str = ""
    error: str = ""  # The class of the exception that the call raised, with its module.
    names: str = ""  # The worker that a refusal named as the holder.
    faulted: bool = False
    at: Point | None = None
    line: str = ""
    descriptors: int = 0
    result: str = ""  # For an operation of a race, such as `returns 3` or `exits with 1`.


@dataclass(frozen=True, slots=True)
class Death:
    worker: str
    status: int  # The exit status, or the negated number of the signal.
    stray: bool = False  # Neither the schedule nor another worker caused it.
    output: tuple[str, ...] = ()  # The last lines that a driver printed before a stray death.


@dataclass(slots=True, unsafe_hash=True)
class File:
    name: str
    inode: int
    kind: str = "file"  # Or "folder", "pipe" or "link".
    empty: bool = False


@dataclass(frozen=True, slots=True)
class KernelLock:
    worker: str
    inode: int
    kind: str  # FLOCK, POSIX or OFDLCK, as /proc shows it.
    extent: str = ""  # READ or WRITE, and its range of bytes.


@dataclass(frozen=True, slots=True)
class BlindSpot:
    """Names a way of sharing state, or of waiting, that lockfuzz cannot pause, time or reset."""

    name: str
    outlasts: bool = False  # It survives from one schedule to the next, and parallel searches share it.
    advice: str = ""


@dataclass(slots=True, unsafe_hash=True)
class Event:
    """Records one step of a history: the action, and everything that happened until the workers came to rest."""

    action: Action
    time: float = 0.0
    replies: tuple[Reply, ...] = ()
    syscalls: tuple[Syscall, ...] = ()
    deaths: tuple[Death, ...] = ()
    files: tuple[File, ...] = ()
    locks: tuple[KernelLock, ...] = ()
    lost: tuple[str, ...] = ()  # These workers lost their session with the server in this step.
    granted: tuple[str, ...] = ()  # These workers may have a lock, according to the server.
    called_at: float = 0.0  # When its call began, if the step first let time pass.
    complaint: str = ""  # The message of the target's `verify`, if that ran after this step and failed.
    observed: tuple[str, ...] = ()  # What `observe` returned, and then the same with temporary files hidden from it.
    uncommitted: int = 0  # Under power-loss, a power cut could undo this many creates, deletes and renames.
    unwritten: tuple[str, ...] = ()  # Under power-loss, these files have data that a power cut could lose.
    lost_writes: tuple[Syscall, ...] = ()  # If this step is a power cut, it has undone these system calls.
    left_out: int = 0  # In a finding, this many of a long step's system calls are not in `syscalls`.
    holders: tuple[str, ...] = ()  # In a finding, these workers are sure to hold the lock after the step.
    doubtful: tuple[str, ...] = ()  # In a finding, these workers may or may not still hold the lock after the step.
    # What a race compares: each result of this step, neither masked nor cut, with its worker, or "" for `observe`.
    # `Reply.result` and `observed` are only for display. A finding never has these, because they may hold secrets.
    _results: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def results_of(self, worker: str) -> tuple[str, ...]:
        return tuple(result for name, result in self._results if name == worker)


History = tuple[Event, ...]
