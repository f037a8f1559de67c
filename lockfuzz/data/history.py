"""Actions, and what they did, as plain data.

No PID, real inode number or path of the sandbox is kept here, so two runs of one schedule give equal histories.
Nothing is changed once it is made. What every step makes is not frozen, which would take three times as long.
"""

from dataclasses import dataclass
from typing import Any

RESOURCES = ("app.db", "other.db")
BACKGROUND = 2  # as a thread's number: whichever of the lock's own threads or tasks runs between calls
LINE = "line"  # in the place of a system call's name: a point between two lines of the lock's Python code
ANY = "any"  # likewise, for a system call of any name, counted from where the call began or was last resumed
AWAIT = "await"  # likewise, for where an async call waits for its event loop
STORE = "store"  # likewise, for where a statement in a server has taken its snapshot and is about to write
OUTAGE = "outage"
LOOK = "look"  # This is the kind of action in which the `observe` of a race runs.
BODY_RAISES = "body-raises"  # as the way to release: the lock's exit gets an exception from the body of its `with`
LOST_REQUEST, LOST_REPLY = "lost-request", "lost-reply"  # the connection is cut before the server acts, or after
CTRL_C, CANCEL = "interrupt", "cancel"
SENT_TWICE = "sent-twice"  # With this fault, an NFS server runs a request twice.
POWER_LOSS = "power-loss"
WORKERS = tuple("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


@dataclass(frozen=True, slots=True)
class Point:
    """The nth `syscall` of one call: on `file`, or on any file if that is empty."""

    syscall: str
    nth: int = 1
    file: str = ""


@dataclass(frozen=True, slots=True)
class Fault:
    at: Point
    error: str


@dataclass(frozen=True, slots=True)
class Action:
    kind: str
    worker: str = ""
    resource: str = RESOURCES[0]
    thread: int = 0
    slot: int = 0  # which of the worker's lock objects
    shared: bool = False
    alias: str = ""
    pause: Point | None = None
    fault: Fault | None = None
    file: str = ""
    how: str = ""
    seconds: float = 0.0
    child: str = ""
    # For the call that starts its worker:
    container: str = ""
    beside: bool = False  # the worker runs the second lock
    operation: int = 0  # In a race, this says which of the operations the worker runs.
    undone: int = 0  # A power cut undoes so many of the latest changes to names.


Schedule = tuple[Action, ...]
Change = dict[str, Any]  # fields of an action


@dataclass(slots=True, unsafe_hash=True)
class Syscall:
    worker: str
    name: str
    file: str
    result: str
    nth: int = 0  # among the calls of this name within a lock call; 0 outside one
    thread: int = 0
    detail: str = ""
    inode: int = 0
    time: float = 0.0
    writes: bool = False
    injected: bool = False
    line: str = ""
    fault: str = ""  # what was injected, if that was no errno
    since: float = 0.0  # for a write between calls: when its thread last woke
    is_private: bool = False  # a request that concerns only its own session
    truth: str = ""  # If a local disk would have answered otherwise, this says why, and what is really so.

    @property
    def outcome(self) -> str:
        """The result, with `ok` for any count of bytes."""
        return "ok" if self.result[:1].isdigit() else self.result


@dataclass(slots=True, unsafe_hash=True)
class Reply:
    """How a call came back.

    A call under way is `waiting` or `paused`. One that ended is `held`, `busy`, `released`, `yes`, `no`, `worked`,
    `refused`, `rested` (a background thread) or `raised`. One that would neither end nor sleep is `hung`.
    """

    worker: str
    status: str
    thread: int = 0
    detail: str = ""
    error: str = ""  # the exception's class, with its module
    names: str = ""  # whom a refusal named
    faulted: bool = False
    at: Point | None = None
    line: str = ""
    descriptors: int = 0
    result: str = ""  # An operation of a race ends with one, such as `returns 3` or `exits with 1`.


@dataclass(frozen=True, slots=True)
class Death:
    worker: str
    status: int  # negative for a signal
    stray: bool = False  # neither the schedule nor another worker ended it
    output: tuple[str, ...] = ()  # These are the last lines that a driver printed before a stray death.


@dataclass(slots=True, unsafe_hash=True)
class File:
    name: str
    inode: int
    kind: str = "file"  # or folder, pipe, or link
    empty: bool = False


@dataclass(frozen=True, slots=True)
class KernelLock:
    worker: str
    inode: int
    kind: str  # FLOCK, POSIX or OFDLCK
    extent: str = ""  # READ or WRITE, and the range of bytes


@dataclass(frozen=True, slots=True)
class BlindSpot:
    """A way to share state or to wait that lockfuzz cannot pause, time or reset."""

    name: str
    outlasts: bool = False  # it keeps state from one schedule to the next, and between jobs
    advice: str = ""


@dataclass(slots=True, unsafe_hash=True)
class Event:
    """One step of a history."""

    action: Action
    time: float = 0.0
    replies: tuple[Reply, ...] = ()
    syscalls: tuple[Syscall, ...] = ()
    deaths: tuple[Death, ...] = ()
    files: tuple[File, ...] = ()
    locks: tuple[KernelLock, ...] = ()
    lost: tuple[str, ...] = ()  # workers whose database session was ended under them
    granted: tuple[str, ...] = ()  # workers that have a lock, by the database server's account
    called_at: float = 0.0  # when its call began, if time passed before that
    complaint: str = ""  # of the target's `verify`, if it ran after this step and failed
    observed: tuple[str, ...] = ()  # The result of `observe`, and then its results without temporary files.
    # These three are given only if the power may fail.
    uncommitted: int = 0  # So many changes to names could be undone.
    unwritten: tuple[str, ...] = ()  # These files have data that could be lost.
    lost_writes: tuple[Syscall, ...] = ()  # The power cut of this step has undone these.
    # Filled in for a report, from the model.
    holders: tuple[str, ...] = ()
    doubtful: tuple[str, ...] = ()


History = tuple[Event, ...]
