"""The mutable state of one schedule: its workers, their threads and channels, and the calls under way."""

import os
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from random import Random
from typing import Any, NamedTuple

from lockfuzz.data.constants import O_PATH
from lockfuzz.data.history import ANY, STORE, Fault, Point
from lockfuzz.data.ranges import LockedRange
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.state.channel import AnyChannel
from lockfuzz.world.state.containers import PidNamespace

# A call that makes this many system calls without sleeping is taken to be a busy loop, and is made to sleep.
SYSCALLS_BEFORE_SPINNING = 600
_MOST_EXTENSIONS = 30  # A call that is making progress has its budget of system calls renewed at most this often.
# A call is in a busy loop if it finds a file name or a kernel lock taken this many times within one budget.
_REFUSALS_OF_A_SPINNER = 3


class Step(Enum):
    """What a script asks the tracer to do next. Every value but RUN leaves the thread stopped."""

    RUN = auto()
    PAUSE = auto()
    SLEEP = auto()
    WAIT_FOR_LOCK = auto()
    GIVE_WAY = auto()  # The thread stays stopped until no other thread is running.
    WAIT_FOR_SIGCONT = auto()  # A stop signal has stopped the thread. Only the tracer sets this.


# A script is a generator that handles one system call. It yields `Step.RUN` to let the system call run, and is sent the
# result. It yields any other `Step` to keep the thread stopped, and is later sent whether a signal woke the thread.
Script = Generator[Step, int, None]
Entry = tuple[int, ...]  # A system call's arguments, in some functions preceded by its number.


def run_with(tid: int, index: int, value: int, arguments: Entry) -> Generator[Step, int, int]:
    """Runs the system call with the argument at `index` replaced by `value`, and returns its result."""
    ptrace.set_argument(tid, index, value)
    result = yield Step.RUN
    ptrace.restore_argument(tid, index, arguments[index])
    return result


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
    """A call to the target, such as an acquire, that has begun and not yet ended."""

    kind: str
    pause: Point | None  # This and the fault are cleared when they strike.
    fault: Fault | None
    ends_its_process: bool = False  # True for a release that works by exiting.
    faulted: bool = False
    paused_at: Point | None = None
    line: str = ""  # The source line at which it is paused.
    reported: object = None  # What the history last said about it: the point at which it is paused, or "waiting".
    # Counts its system calls by name, by (name, file), and in all under ANY.
    counts: dict[object, int] = field(default_factory=dict)
    # The gist of each system call so far. A call that polls again without adding to this set has made no progress.
    seen: set[object] = field(default_factory=set)
    syscalls: int = 0
    is_spinning: bool = False
    syscalls_left: float = SYSCALLS_BEFORE_SPINNING  # Its budget, until it sleeps or is suspected of a busy loop.
    spare_syscalls: int = 0  # It may make this many before those, with no suspicion.
    extensions: int = 0  # How often its budget was renewed because it was making progress.
    has_made_progress: bool = False  # Within this budget, it has written something or got a new result.
    refusals: int = 0  # How often, within this budget, it found a file name or a kernel lock taken.
    on_resuming: Callable[[], None] | None = None  # Resumes a call that is paused inside a server.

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
    script: Script | None = None  # Handles the system call under way.
    stopped: Step | None = None
    deadline: int | None = None  # The virtual time at which its sleep or timeout ends.
    timed_out: bool = False
    retrying: int | None = None  # The `nth` of a blocking call such as `flock`, which keeps it when it is tried again.
    wanted_range: LockedRange | None = None  # The record lock that it is waiting for.
    partly_sent: tuple[Entry, int] = (), 0  # A send that is being split into requests, and the bytes sent so far.
    woke: int = 0  # The virtual time at which it last woke.
    paused_in: "OpenCall | None" = None  # While a pause or a fault strikes it, the call that this was set for.
    fault: str = ""  # The fault that has hit the current system call, such as an outage, unless it is a plain errno.
    idle_readings: int = 0  # Counts its readings of a clock that stands still, outside any call.
    resting: bool = False  # It is only waiting for its next order.
    in_vfork: bool = False
    # Until this `time.monotonic()`, it may be waiting for a real server that the user allows, and is not idle.
    awaits_server_until: float = 0.0

    def fail_with(self, error: str, fault: str = "") -> str:
        """Notes that a lasting fault has failed the thread's system call, and returns `error`."""
        self.fault = fault or self.fault
        if call := self.call:
            call.faulted = True
        return error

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
        """The call to which its system calls belong. What the lock has started counts towards its worker's call."""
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
    call: OpenCall | None  # The call that set it.
    deadline: int | None
    interval: int
    ring: Callable[[int], None]  # Notifies the process, and is passed the number of expirations.

    def fire(self, now: int) -> None:
        assert self.deadline is not None
        times = 1 + max(0, now - self.deadline) // self.interval if self.interval else 1
        self.deadline = self.deadline + times * self.interval if self.interval else None
        self.ring(times)


class TimerName(NamedTuple):
    pid: int
    kind: str  # "itimer", "timer" or "timerfd".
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


@dataclass(frozen=True, slots=True)
class Runs:
    """What kind of target a worker runs."""

    programs: bool = False  # All of the target's code is in programs that the worker starts or execs.
    a_command: bool = False  # The worker's own process runs only lockfuzz's code, and the lock is in its children.
    a_driver: bool = False
    a_race: bool = False  # It runs one of the racing operations, and then exits.
    for_one_hold: bool = False  # It exits when it releases the lock or is refused it.


@dataclass(eq=False, slots=True)
class Worker:
    """One worker process, and the threads, child processes and timers that it has started."""

    name: str
    folder: str
    runs: Runs = Runs()
    pid: int = 0
    number: int = 0  # Counts the workers of a run from 1, in the order of their start.
    seed: int = 0
    random: Random | None = None  # Answers all of the worker's requests for random bytes.
    processes: dict[int, Process] = field(default_factory=dict)
    processes_begun: int = 0
    status: int | None = None  # The exit status, or None while the process is alive.
    death_is_expected: bool = False
    holds: int = 0
    has_held: bool = False
    container: PidNamespace | None = None
    # In a container, or on another or a restarted machine, its host name, PID or boot differ from the first import's.
    has_another_identity: bool = False
    has_asked_in_its_import: bool = False  # For its PID or host name.
    shown_pid: int = 0  # The false PID that it sees as its own, if any.
    is_frozen: bool = False  # Its machine is cut off from the NFS server, so its threads are not woken.
    is_other_user: bool = False
    has_an_outage: bool = False
    may_have_a_related_descriptor: bool = False  # It has opened one of the lock's files, or used a socket or a timer.
    program: frozenset[int] = frozenset()  # A driver's PIDs after its startup, such as a script's and its child's.
    beat: OpenCall | None = None  # What a background thread does between two sleeps, as if that were a call.
    fewest_descriptors: int = 0  # The fewest that it has had open after any call.
    threads: dict[int, WorkerThread] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)
    helpers: set[int] = field(default_factory=set)  # The PIDs of all processes that it has started, dead or alive.
    timers: dict[TimerName, Timer] = field(default_factory=dict)

    @property
    def sleepers(self) -> list[Task | Timer]:
        everything: list[Task | Timer] = [*self.tasks.values(), *self.timers.values()]
        return [each for each in everything if each.deadline is not None]

    @property
    def paused(self) -> bool:
        calls = self.beat, *(worker_thread.call for worker_thread in self.threads.values())
        return self.is_frozen or any(call and call.paused_at for call in calls)
