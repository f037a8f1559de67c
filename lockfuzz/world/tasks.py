"""The mutable state of one schedule: its workers, their threads and channels, and the calls under way."""

import marshal
import os
import socket
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from random import Random
from typing import Any, NamedTuple, Protocol

from lockfuzz.data.constants import O_PATH
from lockfuzz.data.exchange import Request
from lockfuzz.data.history import ANY, STORE, Point
from lockfuzz.data.ranges import LockedRange
from lockfuzz.worker import MESSAGE_BYTES
from lockfuzz.world.containers import PidNamespace
from lockfuzz.world.kernel import ptrace

# A call that makes this many system calls without sleeping is taken to be a busy loop, and is made to sleep.
SYSCALLS_BEFORE_SPINNING = 600
# A call that is making progress has its budget of system calls renewed, at most this many times.
_MOST_EXTENSIONS = 30
# A call is taken to be in a busy loop if it finds a file name or a kernel lock already taken this many times within
# `SYSCALLS_BEFORE_SPINNING` system calls.
_REFUSALS_OF_A_SPINNER = 3
# All channels can share one receive buffer, because the supervisor has only one thread.
_INBOX = memoryview(bytearray(8 * MESSAGE_BYTES))


class Step(Enum):
    """What the handler of a system call asks the tracer to do next.

    RUN lets the system call run. Every other value leaves the thread stopped.
    """

    RUN = auto()
    PAUSE = auto()
    SLEEP = auto()
    WAIT_FOR_LOCK = auto()
    GIVE_WAY = auto()  # The thread stays stopped until no other thread is running.
    WAIT_FOR_SIGCONT = auto()  # A stop signal has stopped the thread. The tracer sets this value, and no handler does.


# A script is a generator that handles one system call. It yields `Step.RUN` to let the system call run, and is sent the
# result. It yields any other `Step` to keep the thread stopped, and is later sent whether a signal woke the thread.
Script = Generator[Step, int, None]
Entry = tuple[int, ...]  # An entry holds a system call's arguments, in some functions preceded by its number.


def run_with(tid: int, index: int, value: int, arguments: Entry) -> Generator[Step, int, int]:
    """Runs the system call with the argument at `index` replaced by `value`, and returns its result."""
    ptrace.set_argument(tid, index, value)
    result = yield Step.RUN
    ptrace.restore_argument(tid, index, arguments[index])
    return result


class AnyChannel(Protocol):
    """A connection to one thread of a worker: either a `Channel` or the pipes of a driver."""

    descriptor: int  # This file descriptor becomes readable when `receive` has something to read.

    def send(self, *order: Any) -> None: ...

    def receive(self) -> tuple[Any, bool] | None:
        """Returns the thread's answer and whether the thread is now idle, or None once the channel has closed."""

    def close(self) -> None: ...


class Channel:
    """The supervisor's end of the socket to one thread of a Python worker."""

    def __init__(self) -> None:
        self.socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.descriptor = self.socket.fileno()

    def send(self, *order: object) -> None:
        try:  # noqa: SIM105 (This is a hot path, and `suppress` is slower.)
            self.socket.send(marshal.dumps(order))  # type: ignore[arg-type]
        except OSError:
            pass  # If the worker has died, the code that watches processes reports the death.

    def hand_over(self, channel: "Channel", *order: Any) -> None:
        """Sends an order together with the far end of another channel, for a new thread or process to use."""
        self.send_descriptors([channel.far_end.fileno()], *order)
        channel.far_end.close()

    def send_descriptors(self, descriptors: list[int], *order: Any) -> None:
        with suppress(OSError):
            socket.send_fds(self.socket, [marshal.dumps(order)], descriptors)

    def receive_descriptors(self) -> tuple[Any, list[int]]:
        """Returns an answer and the file descriptors that came with it."""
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
    """Where a pause or a fault strikes: the system call, the source line that makes it, and the thread."""

    point: Point
    line: str
    task: "Task"


@dataclass(frozen=True, slots=True)
class Trigger:
    """Something to do when a call reaches a given point, such as pausing it. The subclasses are in `triggers.py`."""

    at: Point

    def can_fire(self, request: Request) -> bool:
        return True

    def fire(self, call: "OpenCall", site: Site) -> Generator[Step, int, str]:
        """Acts on the call, and returns the error to inject into the system call, or "" for none."""
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class OpenHandle:
    """An open file in the sandbox, with what would otherwise be read from /proc at each call on it."""

    number: int
    flags: int
    status: os.stat_result | None  # As it was when the file was opened.
    path: str = ""  # Empty if it is not known, as after a rename.

    @property
    def is_plainly_writable(self) -> bool:
        return self.flags & (os.O_ACCMODE | os.O_DIRECT | O_PATH) in (os.O_WRONLY, os.O_RDWR)


@dataclass(eq=False, slots=True)
class Process:
    """What one of a worker's processes keeps to itself, and that decides what its requests mean."""

    number: int
    umask: int
    family: "dict[int, Process]"  # The worker's living processes, by PID.
    handles: dict[int, OpenHandle] = field(default_factory=dict)  # For each descriptor of a file in the sandbox.
    opening: dict[int, int] = field(default_factory=dict)  # The handle of each thread's `open` that is under way.

    def free_handle(self) -> int:
        taken = {handle.number for process in self.family.values() for handle in process.handles.values()}
        taken.update(number for process in self.family.values() for number in process.opening.values())
        return next(number for number in count() if number not in taken)


@dataclass(eq=False, slots=True)
class OpenCall:
    """The state of a call to the target, such as an acquire, that has begun and not yet ended."""

    kind: str
    triggers: dict[type[Trigger], Trigger]  # These are the pauses and faults that have yet to fire.
    ends_its_process: bool = False  # If true, the call is a release that works by exiting the process.
    faulted: bool = False
    paused_at: Point | None = None
    line: str = ""  # This is the source line at which the call is paused.
    # This is what the history last said about the call: the point at which it is paused, or "waiting".
    reported: object = None
    # This counts the system calls made so far. A key is a name such as "open", a (name, file) pair, or ANY for the
    # total.
    counts: dict[object, int] = field(default_factory=dict)
    # The gist of each system call so far. A call that polls again without adding to this set has made no progress.
    seen: set[object] = field(default_factory=set)
    syscalls: int = 0
    is_spinning: bool = False
    # The call may make this many more system calls without sleeping before it is suspected of being a busy loop.
    syscalls_left: float = SYSCALLS_BEFORE_SPINNING
    spare_syscalls: int = 0  # It may make this many before those, with no suspicion.
    extensions: int = 0  # This counts how often the call was allowed more system calls because it was making progress.
    # This is true if the call has written something, or got a new result, since it was last checked for a busy loop.
    has_made_progress: bool = False
    # This counts how often the call found a file name or a kernel lock already taken, since it was last checked for a
    # busy loop.
    refusals: int = 0
    on_resuming: Callable[[], None] | None = None  # If the call is paused inside a server, this function resumes it.

    def extend_if_it_makes_progress(self) -> bool:
        """Renews the call's budget of system calls unless it looks like a busy loop. Returns whether it was renewed."""
        is_working = self.has_made_progress and self.refusals < _REFUSALS_OF_A_SPINNER
        self.has_made_progress, self.refusals = False, 0
        if not is_working or self.is_spinning or self.extensions == _MOST_EXTENSIONS:
            return False
        self.syscalls_left, self.extensions = SYSCALLS_BEFORE_SPINNING, self.extensions + 1
        return True

    def count(self, name: str, file: str) -> int:
        """Counts one more system call, and returns how many of that name the call has now made."""
        self.counts[ANY] = self.counts.get(ANY, 0) + (name != STORE)
        self.counts[name, file] = self.counts.get((name, file), 0) + 1
        nth = self.counts[name] = self.counts.get(name, 0) + 1
        return nth

    def is_at(self, point: Point, name: str, file: str) -> bool:
        """Returns whether the system call that was counted last is the one that `point` names."""
        if point.syscall not in (name, ANY) or point.file not in ("", file):
            return False
        return point.nth == self.counts[(name, file) if point.file else point.syscall]


@dataclass(eq=False, slots=True)
class Task:
    """One kernel thread, whether it takes orders from the supervisor or was started by the lock."""

    tid: int
    pid: int
    worker: "Worker | None" = None
    worker_thread: "WorkerThread | None" = None
    script: Script | None = None  # This generator handles the system call under way.
    stopped: Step | None = None  # This is why the thread is stopped, or None if it is not.
    deadline: int | None = None  # This is the virtual time at which the thread's sleep or timeout ends.
    timed_out: bool = False
    # While the thread retries a blocking system call such as `flock`, this is the first try's number within the lock
    # call (2 for its second `flock`). A retry keeps that number instead of counting again.
    retrying: int | None = None
    wanted_range: LockedRange | None = None  # This is the record lock that the thread is waiting for, if any.
    # If a send is being split into several requests, this holds the system call and the number of bytes sent so far.
    partly_sent: tuple[Entry, int] = (), 0
    woke: int = 0  # This is the virtual time at which the thread last woke.
    # While a pause or a fault strikes this thread, this is the lock call that it was set for.
    paused_in: "OpenCall | None" = None
    # This names an injected fault, such as an outage or Ctrl-C, that has hit the current system call. It stays empty
    # for a plain injected errno.
    fault: str = ""
    idle_readings: int = 0  # Counts its readings of a clock that stands still, outside any call.
    resting: bool = False  # If true, the thread is only waiting for its next order.
    in_vfork: bool = False
    # The thread has just used a real server that the user allows. Until this `time.monotonic()` value, it may be
    # waiting for the answer, and so does not count as idle when it sleeps.
    awaits_server_until: float = 0.0

    def reset_spin_budget(self) -> None:
        """Refills the call's budget of system calls, because the thread has shown that it is not in a busy loop."""
        if call := self.call:
            call.syscalls_left = SYSCALLS_BEFORE_SPINNING

    @property
    def process(self) -> Process:
        assert self.worker
        # A forked child is unknown until it has introduced itself, and so are the descriptors that it has inherited.
        return self.worker.processes.get(self.pid) or Process(0, 0, {})

    @property
    def call(self) -> OpenCall | None:
        """Returns the lock call, such as an acquire, to which this thread's system calls belong.

        A thread or child process that the lock has started counts towards the call that its worker is making.
        """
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
    """A timer that a process has set, which the supervisor runs on the virtual clock instead of the kernel."""

    worker: "Worker"
    call: OpenCall | None  # This is the call that set the timer.
    deadline: int | None
    interval: int
    ring: Callable[[int], None]  # This function notifies the process, and is passed the number of expirations.

    def fire(self, now: int) -> None:
        assert self.deadline is not None
        times = 1 + max(0, now - self.deadline) // self.interval if self.interval else 1
        self.deadline = self.deadline + times * self.interval if self.interval else None
        self.ring(times)


class TimerName(NamedTuple):
    pid: int
    kind: str  # The kind is "itimer", "timer" or "timerfd".
    number: int = 0


@dataclass(eq=False, slots=True)
class WorkerThread:
    """A thread of a worker that takes orders from the supervisor."""

    worker: "Worker"
    number: int
    channel: AnyChannel
    task: Task | None = None
    line_address: int = 0
    call: OpenCall | None = None
    answer: Any = None


@dataclass(eq=False, slots=True)
class Worker:
    """The state of one worker process, and of the threads, child processes and timers that it has started."""

    name: str
    folder: str
    pid: int = 0
    number: int = 0  # Counts the workers of a run from 1, in the order of their start.
    seed: int = 0
    random: Random | None = None  # Answers all of the worker's requests for random bytes.
    processes: dict[int, Process] = field(default_factory=dict)
    processes_begun: int = 0
    status: int | None = None  # This is the exit status, or None while the process is alive.
    death_is_expected: bool = False  # If true, the worker is being ended on purpose, so its death is expected.
    holds: int = 0
    container: PidNamespace | None = None
    # If true, the worker is in a simulated container or on another or restarted machine. Its host name, PID or boot may
    # then differ from what the target saw when it was first imported.
    has_another_identity: bool = False
    # If true, the worker's machine is cut off from the NFS server, so its threads are not woken.
    is_frozen: bool = False
    shown_pid: int = 0  # This is the false PID that the worker sees as its own, or 0 if it sees the real one.
    has_asked_in_its_import: bool = False  # If true, the worker read its PID or host name while it imported the target.
    is_other_user: bool = False
    has_an_outage: bool = False
    has_held: bool = False
    lives_for_one_hold: bool = False  # If true, the worker exits when it releases the lock or is refused it.
    # If true, the worker runs one of the operations that `lockfuzz race` runs side by side, and then exits.
    runs_a_race: bool = False
    # If true, the target is a command. The worker's own process then runs only lockfuzz's code, and the lock's code
    # runs in its child processes.
    runs_a_command: bool = False
    is_a_driver: bool = False
    runs_programs: bool = False  # If true, all of the target's code runs in programs that the worker starts or execs.
    # This is true once the worker has opened one of the lock's files, or has used a socket or a timer.
    may_have_a_related_descriptor: bool = False
    # If the target is a driver program, these are its PIDs at the end of its startup. There can be several, such as a
    # wrapper script and the program that the script runs.
    program: frozenset[int] = frozenset()
    # A schedule can pause or fail a background thread, such as a heartbeat. Meanwhile this records what the thread does
    # between two sleeps, as if that were a lock call.
    beat: OpenCall | None = None
    fewest_descriptors: int = 0  # This is the fewest open file descriptors that the worker has had after any call.
    threads: dict[int, WorkerThread] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)
    # These are the PIDs of all processes that the worker has started, dead or alive.
    helpers: set[int] = field(default_factory=set)
    timers: dict[TimerName, Timer] = field(default_factory=dict)

    def count_a_hold(self, status: str) -> None:
        """Takes the status with which one of the worker's calls has ended."""
        self.holds += (status == "held") - (status == "released")
        self.has_held |= status == "held"

    def dies_with(self, pid: int) -> bool:
        """Returns whether a crash of the worker kills this process. The worker's other processes become orphans."""
        return pid == self.pid or pid in self.program or (self.is_a_driver and not self.program)

    @property
    def sleepers(self) -> list[Task | Timer]:
        everything: list[Task | Timer] = [*self.tasks.values(), *self.timers.values()]
        return [each for each in everything if each.deadline is not None]

    @property
    def paused(self) -> bool:
        calls = self.beat, *(worker_thread.call for worker_thread in self.threads.values())
        return self.is_frozen or any(call and call.paused_at for call in calls)
