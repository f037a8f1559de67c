"""Records the workers' system calls, and pauses or fails a call at the point that its action names."""

import os
from collections.abc import Callable, Generator, Hashable
from signal import SIGINT

from lockfuzz.data.exchange import NO_REQUEST, OK, Answer, Request, detail_text, outcome, result_text
from lockfuzz.data.history import (
    BACKGROUND,
    CANCEL,
    CTRL_C,
    LOST_REPLY,
    LOST_REQUEST,
    SENT_TWICE,
    Point,
    Reply,
    Syscall,
    Whom,
)
from lockfuzz.worker import LINE_BYTES
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.record.trace import LOST, MOST_BYTES, Happening, How, Reading, Shown, Trace
from lockfuzz.world.state.tasks import SYSCALLS_BEFORE_SPINNING, OpenCall, Script, Step, Task, Worker
from lockfuzz.world.time.clock import SECOND, Clock

# A call that is in a busy loop is put to sleep for `_SPIN_SLEEP` nanoseconds after every `_SYSCALLS_WHILE_SPINNING`
# system calls. With a longer sleep, the call might miss a short timeout.
_SPIN_SLEEP, _SYSCALLS_WHILE_SPINNING = SECOND // 100, 40


class Recorder:
    def __init__(self, clock: Clock, trace: Trace | None) -> None:
        self.clock = clock
        self.trace = trace
        self.syscalls: list[Syscall] = []  # Those of the current step.
        self.on_record: Callable[[Syscall], None] | None = None
        # If set, it is asked about each call that could be paused, with the worker and the short names of its files.
        self.wants_a_pause: Callable[[str, Request, str, str], bool] | None = None
        self.delay_per_syscall = 0  # Each recorded system call advances the clock by this many nanoseconds.
        self.spare_syscalls_used = 0
        self._labels: dict[int, int] = {}
        self._last_label = 0
        self._readings = self._readings_at_the_last_budget = clock.readings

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
            self.note(How.RESTS, worker, rest)

    def lose(self, worker: Worker | None) -> None:
        """Notes that the worker may be told things that the trace does not have."""
        if worker:
            self.note(How.ASKS, worker, LOST)

    def label(self, inode: int, *, new: bool = False) -> int:
        """Returns the number by which a history refers to an inode. Inodes are numbered in order of appearance.

        With `new`, the inode gets a fresh number, so that it makes no difference whether the file system reuses inodes.
        """
        if inode and (new or inode not in self._labels):
            self._last_label += 1
            self._labels[inode] = self._last_label
        return self._labels.get(inode, 0)

    def as_point(self, task: Task, name: str, shown: Shown) -> Script:
        """Runs a system call unchanged and records it. A schedule can pause before it, but cannot make it fail."""
        self.lose(task.worker)
        nth, _ = yield from self.before(task, Request(name), shown, can_fail=False)
        result = yield Step.RUN
        self.record(task, Request(name), outcome(result), shown, nth)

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
        call.syscalls_left -= 1
        if call.syscalls_left < 0:
            yield from self.rest_if_spinning(task, call)
        nth = call.count(name, file)
        asks = self.wants_a_pause if not call.paused_at else None
        if asks and task.worker and asks(task.worker.name, request, file, shown.other):
            call.pause = Point(name, nth)
        # The pause comes first, so that the action which resumes the call can still add a fault for this system call.
        if call.pause and call.is_at(call.pause, name, file):
            call.pause, call.paused_at = None, Point(name, call.counts[name, file], file)
            call.line, task.paused_in = self.line_of(task), call
            self.note(How.PAUSES, task.worker, request)
            yield Step.PAUSE
            task.paused_in = None
        fault = call.fault
        if not (can_fail and fault and call.is_at(fault.at, name, file) and fault.error in errors_for(request)):
            return nth, ""
        call.fault = None
        if fault.error in (CTRL_C, CANCEL):
            return nth, (yield from _interrupt(task, call, fault.error))
        call.faulted = True
        return nth, fault.error

    def rest_if_spinning(self, task: Task, call: OpenCall) -> Script:
        """Renews a budget of system calls that is used up, or puts the thread to sleep if it is in a busy loop."""
        if call.spare_syscalls > 0:
            self._renew_the_budget(call)
        elif not call.extend_if_it_makes_progress():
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
        if self.delay_per_syscall:
            self.clock.advance_to(self.clock.now + self.delay_per_syscall)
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
            self.clock.now / SECOND,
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
        if self.on_record:
            self.on_record(syscall)

    def line_of(self, task: Task) -> str:
        """Returns the source line that the thread is running, if known, or the program that an operation started."""
        assert task.worker
        worker_thread = task.worker_thread or task.worker.threads[0]
        if worker_thread.line_address and task.pid != task.worker.pid and task.worker.runs.a_race:
            return f"the program {procfs.read(f'/proc/{task.pid}/comm').strip()}"
        if not worker_thread.line_address or task.pid != task.worker.pid:
            return ""
        # Threads that the lock itself has started keep their line in the second half of the worker's buffer.
        address = worker_thread.line_address + (0 if task.worker_thread else LINE_BYTES)
        return os.fsdecode(ptrace.read(task.tid, address, LINE_BYTES).partition(b"\0")[0])


def _interrupt(task: Task, call: OpenCall, how: str) -> Generator[Step, int, str]:
    """Sends SIGINT, whose handler raises KeyboardInterrupt or cancels an async call. Returns the error to inject."""
    first = task.worker.threads[0] if task.worker else None
    if not first or not first.task or first.call is not call or not procfs.heeds(first.task.tid, SIGINT):
        return ""
    if how == CTRL_C and task is not first.task:
        return ""
    call.faulted, task.fault = True, how
    ptrace.send_signal(first.task.pid, first.task.tid, SIGINT, None)
    # A helper thread of an async call waits until the event loop has handled the cancellation.
    if task is not first.task:
        task.paused_in = call
        yield Step.GIVE_WAY
        task.paused_in = None
    return "EINTR" if how == CTRL_C else ""
