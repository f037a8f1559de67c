"""Records the workers' system calls, and pauses or fails a call at the point that its action names."""

import errno
import os
import socket
from collections import deque
from collections.abc import Callable, Generator, Hashable
from signal import SIGTERM
from typing import NamedTuple

from lockfuzz.data.exchange import NO_REQUEST, OK, Answer, Request, detail_text, outcome, result_text
from lockfuzz.data.history import (
    AWAIT,
    BACKGROUND,
    LINE,
    LOST_REPLY,
    LOST_REQUEST,
    OUTAGE,
    SENT_TWICE,
    Point,
    Reply,
    Syscall,
    Whom,
)
from lockfuzz.data.target import SIGNALS
from lockfuzz.worker import LINE_BYTES
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.file_calls import Storage
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.sandbox import LARGEST_FILE, MAKE_ROOM, Sandbox
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import SYSCALLS_BEFORE_SPINNING, OpenCall, Script, Site, Step, Task, Trigger, Worker
from lockfuzz.world.trace import LOST, MOST_BYTES, Happening, How, Reading, Shown, Trace
from lockfuzz.world.triggers import FIRING_ORDER, InterruptTrigger, PauseTrigger

# A call that is in a busy loop is put to sleep for `_SPIN_SLEEP` nanoseconds after every `_SYSCALLS_WHILE_SPINNING`
# system calls. With a longer sleep, the call might miss a short timeout.
_SPIN_SLEEP, _SYSCALLS_WHILE_SPINNING = SECOND // 100, 40
# These errors say that the machine has run out of something, which is no fault of the lock.
_SHORTAGES = {
    errno.ENOSPC: MAKE_ROOM,
    errno.EDQUOT: MAKE_ROOM,
    errno.EFBIG: f"A worker's file may have at most {LARGEST_FILE // 2**20} MB.",
    errno.ENFILE: "The whole machine has too many open files.",
}


class _Watched(NamedTuple):
    """A lock holder's request to the server. Whether the request renews a lease is known only after the server acts."""

    position: int  # This is the request's index in `Recorder.syscalls`.
    revision: int  # This is the value of `Service.revision` before the request. It changes if the request writes.
    since: float  # This is the virtual time, in seconds, at which the thread that sent the request last woke up.


class Recorder:
    """Records the system calls of one schedule, and holds the state that the handlers in `intercept/` share."""

    def __init__(self, sandbox: Sandbox, clock: Clock, uses: set[str]) -> None:
        """`uses` outlasts the schedule."""
        self.uses = uses
        self.sandbox = sandbox
        self.clock = clock
        self.syscalls: list[Syscall] = []
        self.workers: dict[int, Worker] = {}  # This maps a PID to its worker, and includes dead workers.
        # This maps a dead worker's PID to the unrelated process that appears to have the PID now.
        self.stand_ins: dict[int, int] = {}
        # For each memory-mapped file, this holds the first worker that mapped it. The key is the number that stands for
        # the file's inode in the history.
        self.mapped: dict[int, Worker] = {}
        # This maps each socket that a worker has bound to its address, such as a file name or a port.
        self.bound: dict[str, str] = {}
        self.sessions: set[str] = set()  # These sockets are connected to the server that stores the lock.
        self.allowed_sockets: set[str] = set()  # These sockets are connected to a real server that the user allows.
        self.always_failing: dict[str, str] = {}  # This maps a system call's name to the error that it always gives.
        self.argv: tuple[str, ...] = ()  # This is the command line that /proc shows for a worker, if the user gave one.
        # While open, this socket holds the machine-wide mutex for binding ports and abstract sockets.
        self.turn: socket.socket | None = None
        self.has_a_service = False
        self.hears_the_server = False  # If true, each request to a server gets the gist of its reply as its answer.
        # While a worker starts in a simulated container or on a restarted machine, this is that worker. It lets the
        # worker's import see the simulated PID and host name.
        self.starting_worker: Worker | None = None
        # This is the storage model, or None for a local disk that never loses power.
        self.storage: Storage | None = None
        # The entries of a folder that a process has yet to be given, by its PID and file descriptor.
        self.listings: dict[tuple[int, int], deque[bytes]] = {}
        self.trace: Trace | None = None
        # If set, it is asked about each call that could be paused, with the worker and the short names of its files.
        self.wants_a_pause: Callable[[str, Request, str, str], bool] | None = None
        self._labels: dict[int, int] = {}
        self._last_label = 0
        self.shortage = ""  # Says which call first failed because the machine ran out of something.
        self._watched: _Watched | None = None
        self._readings = self._readings_at_the_last_budget = clock.readings
        self.spare_syscalls_used = 0

    def note(
        self,
        how: How,
        worker: Worker | None,
        request: Request = NO_REQUEST,
        answer: Answer = OK,
        fact: Syscall | Reply | None = None,
        cause: Hashable = None,
    ) -> None:
        """Adds an entry to the run's trace, if it has one."""
        if self.trace:
            readings, (monotonic, wall) = self.clock.readings, self._readings
            reading = Reading.WALL if readings[1] != wall else Reading(readings[0] != monotonic)
            self._readings, name = readings, worker.name if worker else ""
            self.trace.add(worker, Happening(how, name, self.clock.now, request, answer, fact, reading, cause))
            if self.trace.size > MOST_BYTES and not self.trace.is_whole:
                self.trace = None

    def note_rests(self) -> None:
        for worker, rest in self.trace.rests() if self.trace else ():
            # The tracer sees each handler being set, except for one that a forked worker has inherited from its import.
            if worker.status is None and procfs.catches(worker.pid, SIGTERM):
                self.uses.add(SIGNALS)
            self.note(How.RESTS, worker, rest)

    def lose(self, worker: Worker | None) -> None:
        """Notes that the worker may be told things that the trace does not have."""
        if worker:
            self.note(How.ASKS, worker, LOST)

    def watch_request(self, task: Task, revision: int) -> None:
        """Notes that the next system call to be recorded is a holder's request to the server, which may renew a lease.

        `settle_request` later checks whether the request changed the server's data.
        """
        self._watched = _Watched(len(self.syscalls), revision, task.woke / SECOND)

    def settle_request(self, service: Service) -> None:
        """Marks a holder's latest request as a write, if the server's data has changed since the request was sent."""
        watched, self._watched = self._watched, None
        if watched and service.revision() != watched.revision:
            request = self.syscalls[watched.position]
            request.writes, request.since = True, watched.since

    def label(self, inode: int, *, new: bool = False) -> int:
        """Returns the number by which a history refers to an inode. Inodes are numbered in order of appearance.

        With `new`, the inode gets a fresh number, so that it makes no difference whether the file system reuses inodes.
        """
        if inode and (new or inode not in self._labels):
            self._last_label += 1
            self._labels[inode] = self._last_label
        return self._labels.get(inode, 0)

    def owner_of(self, pid: int) -> Worker | None:
        """Returns the worker that has this PID or that started the process, or None."""
        return self.workers.get(pid) or next((each for each in self.workers.values() if pid in each.helpers), None)

    def pids_to_stand_in_for(self, name: str) -> list[int]:
        """Returns the PIDs that an unrelated process could reuse after the death of the worker with this name.

        The list is empty if that worker is not dead or its PID is already reused. If the lock is an external program,
        it may have stored the PID of any of its processes, so the PIDs of all its dead processes are included.
        """
        dead = [each for each in self.workers.values() if each.name == name and each.status is not None]
        if not dead or dead[-1].pid in self.stand_ins:
            return []
        worker = dead[-1]
        if not worker.runs_programs:
            return [worker.pid]
        living = {task.pid for task in worker.tasks.values()}
        return [worker.pid, *(worker.helpers - living - {worker.pid})]

    def real_pid(self, asker: Task, pid: int) -> int:
        """Returns the real PID for a PID that a thread uses. A worker in a container may see a false PID as its own."""
        return asker.worker.pid if asker.worker and pid and pid == asker.worker.shown_pid else pid

    def can_see(self, asker: Task, pid: int) -> bool:
        """Returns whether the asking thread can see the process. A process in another PID namespace is invisible."""
        owner = None if self.clock.boots and pid in self.stand_ins else self.owner_of(pid)
        return not (owner and asker.worker) or owner.container is asker.worker.container

    def is_another_users(self, asker: Task, pid: int) -> bool:
        owner = self.owner_of(pid)
        return owner is not None and owner is not asker.worker and owner.is_other_user and owner.status is None

    def fail_as_always(self, task: Task, name: str) -> str:
        """Returns the error of a system call that is set to always fail, and notes the fault on the lock call."""
        if call := task.call:
            call.faulted = True
        return self.always_failing[name]

    def fail_in_an_outage(self, task: Task, error: str) -> str:
        """Marks the thread's system call as failed by an outage, and returns `error`."""
        task.fault = OUTAGE
        if call := task.call:
            call.faulted = True
        return error

    def forget_paths(self) -> None:
        """Is called when an open file may have got another name."""
        for worker in self.workers.values():
            for process in worker.processes.values():
                for handle in process.handles.values():
                    handle.path = ""

    def note_failure(self, name: str, file: str, number: int) -> None:
        """Takes the errno of a system call that failed without an injected fault."""
        # For setxattr, ENOSPC also means that the value is too large for any disk.
        if number in _SHORTAGES and name != "setxattr" and not self.shortage:
            self.shortage = f"the target's {name} of {file} really failed: {os.strerror(number)}. {_SHORTAGES[number]}"

    def at_a_line(self, task: Task) -> Script:
        """Pauses a lock call before a chosen source line. The worker signals when it has reached that line."""
        if _has_counted_up_to(task.call, PauseTrigger, LINE):
            yield from self.before(task, Request(LINE), Shown(""))

    def at_an_await(self, task: Task) -> Script:
        """Cancels an async call whose worker signals that it has reached the await at which it was told to stop."""
        if _has_counted_up_to(task.call, InterruptTrigger, AWAIT):
            nth, _ = yield from self.before(task, Request(AWAIT), Shown(""))
            self.record(task, Request(AWAIT), OK, Shown(""), nth)

    def is_stopped_by_signal(self, pid: int) -> bool:
        tasks = (worker.tasks.get(pid) for worker in self.workers.values())
        return any(task and task.stopped is Step.WAIT_FOR_SIGCONT for task in tasks)

    def as_point(self, task: Task, name: str, shown: Shown) -> Script:
        """Runs a system call unchanged and records it. A schedule can pause before it, but cannot make it fail."""
        self.lose(task.worker)
        nth, _ = yield from self.before(task, Request(name), shown, can_fail=False)
        result = yield Step.RUN
        self.record(task, Request(name), outcome(result), shown, nth)

    def whom(self, pid: int) -> Whom:
        worker = self.workers.get(pid) or next((each for each in self.workers.values() if pid in each.program), None)
        return Whom(worker.name, worker.status is not None) if worker else Whom()

    def before(
        self, task: Task, request: Request, shown: Shown, *, can_fail: bool = True
    ) -> Generator[Step, int, tuple[int, str]]:
        """Counts a system call that is about to run, and fires any pause or fault that is set for this point.

        Returns the system call's number among those of the same name in the lock call, and the error to inject, if any.
        """
        name, file = request.name, shown.file
        call = task.call
        if task.retrying is not None:
            return task.retrying, ""
        if call is None:
            return 0, ""
        yield from self.rest_if_spinning(task, call)
        nth = call.count(name, file)
        asks = self.wants_a_pause if not call.paused_at else None
        if asks and task.worker and asks(task.worker.name, request, file, shown.other):
            call.triggers[PauseTrigger] = PauseTrigger(Point(name, nth))
        if not call.triggers:
            return nth, ""
        error = ""
        for kind in FIRING_ORDER:
            trigger = call.triggers.get(kind)
            if trigger and call.is_at(trigger.at, name, file) and trigger.can_fire(request if can_fail else NO_REQUEST):
                del call.triggers[kind]
                site = Site(Point(name, call.counts[name, file], file), self.line_of(task), task)
                task.paused_in = call
                if kind is PauseTrigger:
                    self.note(How.PAUSES, task.worker, request)
                error = (yield from trigger.fire(call, site)) or error
                task.paused_in = None
        return nth, error

    def rest_if_spinning(self, task: Task, call: OpenCall, cost: float = 1) -> Script:
        """Charges `cost` system calls to the call's budget, and puts the thread to sleep if it is in a busy loop."""
        call.syscalls_left -= cost
        if call.syscalls_left < 0 < call.spare_syscalls:
            self._renew_the_budget(call)
        elif call.syscalls_left < 0 and not call.extend_if_it_makes_progress():
            call.syscalls_left, call.is_spinning = _SYSCALLS_WHILE_SPINNING, True
            task.deadline = self.clock.now + _SPIN_SLEEP
            self.lose(task.worker)
            yield Step.SLEEP

    def _renew_the_budget(self, call: OpenCall) -> None:
        """A call that only reads the clock and sees nothing new may be waiting for a time, so some time passes."""
        if not call.has_made_progress and self.clock.readings != self._readings_at_the_last_budget:
            self.clock.advance_to(self.clock.now + _SPIN_SLEEP * SYSCALLS_BEFORE_SPINNING // _SYSCALLS_WHILE_SPINNING)
        self._readings_at_the_last_budget, call.has_made_progress, call.refusals = self.clock.readings, False, 0
        call.syscalls_left = SYSCALLS_BEFORE_SPINNING
        call.spare_syscalls -= SYSCALLS_BEFORE_SPINNING
        self.spare_syscalls_used += SYSCALLS_BEFORE_SPINNING

    def record(
        self,
        task: Task,
        request: Request,
        answer: Answer,
        shown: Shown,
        nth: int,
        *,
        how: How = How.ASKS,
        inode: int = 0,
        error: str = "",
        is_private: bool = False,
        truth: str = "",
        subject: str = "",
        whom: Whom | None = None,
        paths: tuple[str, ...] = (),
    ) -> None:
        """Records a finished system call in the current step, and notes whether it got its lock call any further."""
        assert task.worker
        if self.clock.delay_per_syscall:
            self.clock.advance_to(self.clock.now + self.clock.delay_per_syscall)
        fault, task.fault, call = task.fault, "", task.call
        if not fault and error in (LOST_REQUEST, LOST_REPLY, SENT_TWICE):
            fault = error
        thread = task.worker_thread.number if task.worker_thread else 0
        if call and call is task.worker.beat:
            thread = BACKGROUND
        is_renewal = shown.writes and (not nth or thread == BACKGROUND)
        syscall = Syscall(
            task.worker.name,
            request.name,
            shown.file,
            result_text(request, answer),
            nth,
            thread,
            detail_text(request, shown.other),
            inode,
            self.clock.seconds,
            shown.writes,
            bool(error or fault),
            self.line_of(task),
            fault,
            task.woke / SECOND if is_renewal else 0.0,
            is_private,
            truth,
            subject,
            False,
            request,
            answer,
            shown.other,
            whom,
            paths,
        )
        self.syscalls.append(syscall)
        self.note(how, task.worker, request, answer, syscall)
        if call:
            call.syscalls += 1
            gist = syscall.gist
            call.has_made_progress |= shown.writes or gist not in call.seen
            call.refusals += answer.error in ("EEXIST", "EAGAIN", "EACCES") and request.name != "mkdir"
            call.seen.add(gist)
        if self.storage:
            self.storage.note(syscall)

    def line_of(self, task: Task) -> str:
        """Returns the source line that the thread is running, or "" if it is unknown.

        For a child process that one of the racing operations has started, it returns the program's name instead.
        """
        assert task.worker
        worker_thread = task.worker_thread or task.worker.threads[0]
        if worker_thread.line_address and task.pid != task.worker.pid and task.worker.runs_a_race:
            return f"the program {procfs.read(f'/proc/{task.pid}/comm').strip()}"
        if not worker_thread.line_address or task.pid != task.worker.pid:
            return ""
        # A worker keeps its current source line in a buffer. Threads that the lock itself has started use the buffer's
        # second half.
        address = worker_thread.line_address + (0 if task.worker_thread else LINE_BYTES)
        return os.fsdecode(ptrace.read(task.tid, address, LINE_BYTES).partition(b"\0")[0])


def _has_counted_up_to(call: OpenCall | None, kind: type[Trigger], name: str) -> bool:
    """Returns whether the call is set to stop at a source line or an await, and if so updates the call's counts.

    To stop at its nth line or await, a worker counts them itself and reports only the nth. The supervisor never sees
    the earlier ones, so its count is set to n - 1 here.
    """
    if not call or kind not in call.triggers or call.triggers[kind].at.syscall != name:
        return False
    call.counts[name] = call.counts[name, ""] = call.triggers[kind].at.nth - 1
    return True
