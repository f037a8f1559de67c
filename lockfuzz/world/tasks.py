"""The live things of one schedule: workers, their threads, and the calls under way."""

import marshal
import os
import socket
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from lockfuzz.data.history import ANY, STORE, Point
from lockfuzz.worker import MESSAGE_BYTES
from lockfuzz.world.containers import PidNamespace
from lockfuzz.world.kernel import ptrace

# A call that makes so many system calls without sleeping is taken to be a busy loop, and made to sleep.
TURNS_BEFORE_SPINNING = 600
# Unless it makes progress: then it gets as many turns again, up to so many times.
_MOST_EXTENSIONS = 30
_REFUSALS_OF_A_SPINNER = 3
_INBOX = memoryview(bytearray(8 * MESSAGE_BYTES))  # the supervisor has one thread


class Step(Enum):
    """What a script asks of the tracer. RUN lets the system call run; the others leave the thread stopped."""

    RUN = auto()
    PAUSE = auto()
    SLEEP = auto()
    WAIT_FOR_LOCK = auto()
    GIVE_WAY = auto()  # until every other thread is at rest
    WAIT_FOR_SIGCONT = auto()  # no script asks for this: a stop signal has stopped the thread


# Handles one system call. After RUN it is sent the result; after a stop, whether a signal woke it.
Script = Generator[Step, int, None]
Entry = tuple[int, ...]


def run_with(tid: int, index: int, value: int, arguments: Entry) -> Generator[Step, int, int]:
    """Run the system call with one argument changed."""
    ptrace.set_argument(tid, index, value)
    result = yield Step.RUN
    ptrace.restore_argument(tid, index, arguments[index])
    return result


class AnyChannel(Protocol):
    """The way to one thread of a worker: a `Channel`, or the pipes of a driver."""

    descriptor: int  # It is readable when `receive` has work.

    def send(self, *order: Any) -> None: ...

    def receive(self) -> tuple[Any, bool] | None:
        """An answer, and whether the thread now does nothing but wait for the next order. None once it has closed."""

    def close(self) -> None: ...


class Channel:
    """The supervisor's end of the socket to one thread of a Python worker."""

    def __init__(self) -> None:
        self.socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.descriptor = self.socket.fileno()

    def send(self, *order: object) -> None:
        try:  # noqa: SIM105 (every step comes here)
            self.socket.send(marshal.dumps(order))  # type: ignore[arg-type]
        except OSError:
            pass  # a death is noticed elsewhere

    def hand_over(self, channel: "Channel", *order: Any) -> None:
        self.send_descriptors([channel.far_end.fileno()], *order)
        channel.far_end.close()

    def send_descriptors(self, descriptors: list[int], *order: Any) -> None:
        with suppress(OSError):
            socket.send_fds(self.socket, [marshal.dumps(order)], descriptors)

    def receive_descriptors(self) -> tuple[Any, list[int]]:
        """An answer, and the descriptors that came with it."""
        message, descriptors, _, _ = socket.recv_fds(self.socket, MESSAGE_BYTES, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return marshal.loads(message)[0] if message else "the process ended", descriptors

    def receive(self) -> tuple[Any, bool] | None:
        try:
            answer, rests = marshal.loads(_INBOX[: self.socket.recv_into(_INBOX)])
        except (OSError, EOFError, ValueError, TypeError):
            return None
        return answer, rests

    def close(self) -> None:
        self.socket.close()
        self.far_end.close()


class Site(NamedTuple):
    """The system call at which a trigger fires."""

    point: Point
    line: str
    task: "Task"


@dataclass(frozen=True, slots=True)
class Trigger:
    """Something to do at one point of a call. Its kinds are in `triggers.py`."""

    at: Point

    def can_fire(self, name: str, detail: str) -> bool:
        return True

    def fire(self, call: "OpenCall", site: Site) -> Generator[Step, int, str]:
        """Return the error that the system call is to give, if any."""
        raise NotImplementedError


class LockOwner(NamedTuple):
    """A record lock belongs to a process, or if a descriptor is given, to that open file."""

    pid: int
    descriptor: int | None


class LockedRange(NamedTuple):
    """The bytes of a record lock."""

    owner: LockOwner
    inode: int
    is_exclusive: bool
    first: int
    last: int

    def conflicts_with(self, other: "LockedRange") -> bool:
        overlaps = self.inode == other.inode and self.first <= other.last and other.first <= self.last
        return overlaps and self.owner != other.owner and (self.is_exclusive or other.is_exclusive)


@dataclass(eq=False, slots=True)
class OpenCall:
    kind: str
    triggers: dict[type[Trigger], Trigger]  # those that have yet to fire
    ends_its_process: bool = False
    faulted: bool = False
    paused_at: Point | None = None
    line: str = ""
    reported: object = None
    counts: dict[object, int] = field(default_factory=dict)
    # A round of polling that adds nothing to `seen` shows that the call is only waiting.
    seen: set[tuple[str, str, str, str]] = field(default_factory=set)
    syscalls: int = 0
    is_spinning: bool = False
    turns_left: float = TURNS_BEFORE_SPINNING
    extensions: int = 0
    # These two are about the system calls since its turns were last extended.
    has_made_progress: bool = False  # It has written, or has seen something new.
    refusals: int = 0  # Each is a name or a kernel lock that was taken.
    on_resuming: Callable[[], None] | None = None  # It is set for a pause inside a server.

    def extend_if_it_makes_progress(self) -> bool:
        is_working = self.has_made_progress and self.refusals < _REFUSALS_OF_A_SPINNER
        self.has_made_progress, self.refusals = False, 0
        if not is_working or self.is_spinning or self.extensions == _MOST_EXTENSIONS:
            return False
        self.turns_left, self.extensions = TURNS_BEFORE_SPINNING, self.extensions + 1
        return True

    def count(self, name: str, file: str) -> int:
        self.counts[ANY] = self.counts.get(ANY, 0) + (name != STORE)
        self.counts[name, file] = self.counts.get((name, file), 0) + 1
        nth = self.counts[name] = self.counts.get(name, 0) + 1
        return nth

    def is_at(self, point: Point, name: str, file: str) -> bool:
        if point.syscall not in (name, ANY) or point.file not in ("", file):
            return False
        return point.nth == self.counts[(name, file) if point.file else point.syscall]


@dataclass(eq=False, slots=True)
class Task:
    """One thread, as the kernel counts them."""

    tid: int
    pid: int
    worker: "Worker | None" = None
    worker_thread: "WorkerThread | None" = None
    script: Script | None = None
    stopped: Step | None = None
    deadline: int | None = None
    timed_out: bool = False
    retrying: int | None = None  # the position in its call of the lock that it is trying again
    wanted_range: LockedRange | None = None  # While it waits for a lock, this is the record lock, if it is one.
    partly_sent: tuple[Entry, int] = (), 0  # This is a send that it is to make again, and the bytes that have gone.
    woke: int = 0  # when it last did, by the workers' clock
    paused_in: "OpenCall | None" = None
    fault: str = ""  # that has hit the system call under way, if it is no errno
    resting: bool = False
    in_vfork: bool = False
    patient_until: float = 0.0  # Until this real time, a wait of the thread may be for an allowed server's answer.

    def is_no_spin(self) -> None:
        if call := self.call:
            call.turns_left = TURNS_BEFORE_SPINNING

    @property
    def call(self) -> OpenCall | None:
        """The call that this thread works for. A helper thread or child works for its worker's."""
        worker = self.worker
        if worker is None or self.paused_in:
            return self.paused_in
        if worker.beat and not worker.beat.paused_at and not (self.worker_thread and self.worker_thread.call):
            return worker.beat
        if self.worker_thread:
            return self.worker_thread.call
        for worker_thread in worker.threads.values():
            if worker_thread.call and not worker_thread.call.paused_at:
                return worker_thread.call
        return None


@dataclass(eq=False, slots=True)
class Timer:
    """One that a process has set, and that we keep in the kernel's place."""

    worker: "Worker"
    call: OpenCall | None  # the one that set it
    deadline: int | None
    interval: int
    ring: Callable[[int], None]  # given how often it has run out

    def fire(self, now: int) -> None:
        assert self.deadline is not None
        times = 1 + max(0, now - self.deadline) // self.interval if self.interval else 1
        self.deadline = self.deadline + times * self.interval if self.interval else None
        self.ring(times)


class TimerName(NamedTuple):
    pid: int
    kind: str  # itimer, timer or timerfd
    number: int = 0


@dataclass(eq=False, slots=True)
class WorkerThread:
    """A thread that takes orders."""

    worker: "Worker"
    number: int
    channel: AnyChannel
    task: Task | None = None
    line_address: int = 0
    call: OpenCall | None = None
    answer: Any = None


@dataclass(eq=False, slots=True)
class Worker:
    name: str
    folder: str
    pid: int = 0
    status: int | None = None
    doomed: bool = False
    holds: int = 0
    container: PidNamespace | None = None
    is_elsewhere: bool = False  # Its host name, PID or boot differs from what the template's import saw.
    is_frozen: bool = False  # Its machine is cut off from the server, so its threads get no turn.
    shown_pid: int = 0  # what it takes for its own, if that is not the real one
    has_asked_in_its_import: bool = False  # It read its PID or its host name there.
    is_other_user: bool = False
    has_an_outage: bool = False
    has_held: bool = False
    lives_for_one_hold: bool = False  # It ends when it releases, or is refused.
    runs_a_race: bool = False  # It then runs one operation, and ends with it.
    runs_a_command: bool = False  # its own process is then ours, and only those that it starts are the lock's
    is_a_driver: bool = False
    runs_programs: bool = False  # All of the target's code is in programs that it starts, or becomes.
    may_have_a_related_descriptor: bool = False  # It has opened one of the lock's files, or used a socket or a timer.
    # These are a driver's processes when it printed its first line, such as a wrapper and the program that it runs.
    program: frozenset[int] = frozenset()
    beat: OpenCall | None = None  # the turn of a background thread that a schedule is following
    fewest_descriptors: int = 0
    threads: dict[int, WorkerThread] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)
    helpers: set[int] = field(default_factory=set)  # every process that it has started, the dead too
    timers: dict[TimerName, Timer] = field(default_factory=dict)

    def dies_with(self, pid: int) -> bool:
        """Whether a crash takes this process. Any other that the worker has started becomes an orphan."""
        return pid == self.pid or pid in self.program or (self.is_a_driver and not self.program)

    @property
    def sleepers(self) -> list[Task | Timer]:
        everything: list[Task | Timer] = [*self.tasks.values(), *self.timers.values()]
        return [each for each in everything if each.deadline is not None]

    @property
    def paused(self) -> bool:
        calls = self.beat, *(worker_thread.call for worker_thread in self.threads.values())
        return self.is_frozen or any(call and call.paused_at for call in calls)
