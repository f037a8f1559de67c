"""Follows the workers' threads: `Tracer` uses ptrace, and `Observer` is for when ptrace is denied."""

import ctypes
import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from lockfuzz.worker.pidfd import open_process
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.state.tasks import Script, Step, Task, TimerName, Worker

# The tracer returns to its caller after this many stops, so that a flood of system calls cannot hide a hang.
_STOPS_AT_A_TIME = 200
_ANY_READY = os.WNOHANG | ptrace.WAIT_ALL
# What waitpid reports for a thread that has stopped before or after a system call.
_BEFORE_A_CALL, _AFTER_A_CALL = ptrace.SECCOMP << 16 | signal.SIGTRAP << 8 | 0x7F, ptrace.SYSCALL_STOP << 8 | 0x7F


class Watcher(Protocol):
    dead: list[Worker]  # Those that have yet to be cleaned up.

    def descriptors(self) -> list[int]:
        """Returns the file descriptors that become readable when `drain` has work to do."""

    def drain(self) -> bool:
        """Handles the pending stops and deaths, and returns whether there were any."""

    def adopt(self, worker: Worker, tid: int) -> Task:
        """Starts to follow a new thread as part of the worker."""

    def awake(self, worker: Worker) -> list[int]:
        """Returns the IDs of the worker's threads that the supervisor has not stopped."""

    def processes(self, worker: Worker) -> list[int]: ...


class Family(Protocol):
    """Hears what becomes of the workers' processes."""

    def forked(self, parent: Task, pid: int) -> None: ...

    def executed(self, task: Task) -> None: ...

    def exited(self, task: Task) -> None: ...


class Tracer:
    """Traces processes with ptrace, and runs a handler for each system call at which the seccomp filter stops them."""

    def __init__(self) -> None:
        self.tasks: dict[int, Task] = {}
        self.dead: list[Worker] = []
        self.intercept: Callable[[Task, tuple[int, ...]], Script | None] = lambda task, entry: None
        # Gives the result for a system call whose arguments cannot be read, or None to let it run.
        self.on_unreadable: Callable[[int, tuple[int, ...]], int | None] = lambda tid, entry: None
        self.family: Family | None = None
        self.on_exec: Callable[[int], object] = ptrace.hide_vdso
        self.giving_way: list[Task] = []  # Threads that stay stopped until every other thread is at rest.
        # Children that stopped before their parent's fork was reported. The parent may have been killed meanwhile.
        self.strays: set[int] = set()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        mask = (ctypes.c_ulong * 16)(1 << (signal.SIGCHLD - 1))
        self._signals: int = ptrace.libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)

    def close(self) -> None:
        os.close(self._signals)

    def seize(self, pid: int) -> None:
        ptrace.seize(pid)
        self.tasks[pid] = Task(pid, pid)

    def descriptors(self) -> list[int]:
        return [self._signals]

    def drain(self) -> bool:
        try:  # noqa: SIM105 (This is the hottest path, and `suppress` is slower.)
            os.read(self._signals, 128)
        except BlockingIOError:
            pass
        handled, may_follow = 0, False
        while handled < _STOPS_AT_A_TIME:
            try:
                tid, status = os.waitpid(-1, _ANY_READY)
            except ChildProcessError:
                tid = 0
            if tid:
                handled, may_follow = handled + 1, True
                try:
                    self._handle(tid, status)
                except ProcessLookupError:
                    pass  # The thread has just been killed, and waitpid will report its death next.
                except PermissionError:
                    self._let_go(tid)
            # Stops come in bursts, and yielding the processor is the cheapest way to wait for the next stop.
            elif may_follow:
                may_follow = False
                os.sched_yield()
            else:
                return handled > 0
        os.kill(os.getpid(), signal.SIGCHLD)  # More stops may be pending, so keep the signalfd readable.
        return True

    def adopt(self, worker: Worker, tid: int) -> Task:
        for task in self.tasks.values():
            if task.pid == worker.pid and task.worker is not worker:
                if task.worker:
                    del task.worker.tasks[task.tid]
                task.worker = worker
                worker.tasks[task.tid] = task
        if tid not in worker.tasks:  # The thread died before it could be adopted.
            worker.status = -signal.SIGKILL
            self.dead.append(worker)
        return worker.tasks.get(tid) or Task(tid, worker.pid)

    def awake(self, worker: Worker) -> list[int]:
        return [task.tid for task in worker.tasks.values() if not task.stopped]

    def processes(self, worker: Worker) -> list[int]:
        return list(dict.fromkeys(task.pid for task in worker.tasks.values()))

    def wake(self, task: Task, *, by_signal: bool = False) -> None:
        """Resumes a thread that is paused, sleeping or waiting for a lock, or times out its wait in the kernel."""
        if task.stopped is Step.WAIT_FOR_SIGCONT:
            return
        task.deadline = None
        with suppress(ProcessLookupError):
            if task.stopped:
                task.stopped = None
                self._advance(task, by_signal)
            elif task.script and not by_signal:
                task.timed_out = True
                ptrace.interrupt(task.tid)

    def _addressee(self, threads: list[Task], number: int) -> Task | None:
        """Returns the thread of a process to which the kernel would give the signal, if none were stopped."""
        first_thread_first = sorted(threads, key=lambda task: task.tid != task.pid)
        return next((task for task in first_thread_first if procfs.heeds(task.tid, number)), None)

    def send(self, pid: int, number: int, *, tid: int = 0, timer_value: int | None = None) -> None:
        """Sends a signal from the supervisor to a process, or to its thread `tid`, and wakes the receiving thread."""
        threads = [task for task in self.tasks.values() if task.pid == pid and tid in (0, task.tid)]
        if not tid and len(threads) > 1 and (chosen := self._addressee(threads, number)):
            tid = chosen.tid
        ptrace.send_signal(pid, tid, number, timer_value)
        self.deliver(threads, number)

    def deliver(self, threads: list[Task], number: int) -> None:
        """Wakes the thread in each process that should receive a signal that has just been sent to the process."""
        for task in threads:
            task.resting = False
            if number == signal.SIGKILL or (number == signal.SIGCONT and task.stopped is Step.WAIT_FOR_SIGCONT):
                task.stopped = None
        for pid in dict.fromkeys(task.pid for task in threads if task.stopped):
            chosen = self._addressee([task for task in threads if task.pid == pid], number)
            if chosen and chosen.stopped in (Step.SLEEP, Step.WAIT_FOR_LOCK):
                self.wake(chosen, by_signal=True)

    def _handle(self, tid: int, status: int) -> None:
        task = self.tasks.get(tid)
        if task and status == _BEFORE_A_CALL:  # Most stops are system call entries, so they are tested for first.
            task.in_vfork, task.stopped = False, None
            script = task.script = self.intercept(task, ptrace.syscall_entry(tid))
            if script:
                self._advance(task, None)
            else:
                ptrace.resume(tid)
            return
        if task and status == _AFTER_A_CALL and task.script:
            task.in_vfork = False
            self._advance(task, ptrace.syscall_result(tid))
            return
        if not os.WIFSTOPPED(status):
            self.strays.discard(tid)
            if task:
                self._forget(task, os.waitstatus_to_exitcode(status))
            return
        if task is None:
            self.strays.add(tid)
            return
        event, number = status >> 16, os.WSTOPSIG(status)
        task.in_vfork = event == ptrace.VFORK
        if event == ptrace.STOP and number in procfs.STOP_SIGNALS:
            task.stopped = Step.WAIT_FOR_SIGCONT
            ptrace.listen(tid)
            return
        if task.stopped is Step.WAIT_FOR_SIGCONT:
            task.stopped = None
        if event in (ptrace.FORK, ptrace.VFORK, ptrace.CLONE):
            self._add_child(task, ptrace.event_message(tid), event)
        elif event == ptrace.EXEC:
            former = ptrace.event_message(tid)
            if former != tid and former in self.tasks:
                self._forget(self.tasks[former], 0)
                task.script = task.stopped = task.deadline = None
            if task.worker:  # An exec deletes POSIX timers, but an alarm survives it.
                _end_timers(task.worker, lambda name: name.pid == tid and name.kind == "timer")
            if task.worker and self.family:
                self.family.executed(task)
            self.on_exec(tid)
        is_signal = event == 0 and number != ptrace.SYSCALL_STOP
        ptrace.resume(tid, number if is_signal else 0, until_exit=task.script is not None)

    def _let_go(self, tid: int) -> None:
        """Resumes a thread whose system call cannot be examined, because its process has made its memory unreadable."""
        self.tasks[tid].script = None
        with suppress(ProcessLookupError):
            if (result := self.on_unreadable(tid, ptrace.syscall_entry(tid))) is not None:
                ptrace.skip(tid, result)
            ptrace.resume(tid)

    def _advance(self, task: Task, value: int | None) -> None:
        assert task.script
        try:
            step = task.script.send(value)  # type: ignore[arg-type]
        except StopIteration:
            task.script = None
            ptrace.resume(task.tid)
            return
        if step is Step.RUN:
            ptrace.resume(task.tid, until_exit=True)
        else:
            task.stopped = step
            if step is Step.GIVE_WAY:
                self.giving_way.append(task)

    def _add_child(self, parent: Task, tid: int, event: int) -> None:
        pid = procfs.process_of(tid) if event == ptrace.CLONE else tid
        child = self.tasks[tid] = Task(tid, pid, parent.worker)
        if parent.worker:
            parent.worker.tasks[tid] = child
            parent.worker.helpers.add(pid)
            if pid == tid and self.family:
                self.family.forked(parent, pid)
        if tid in self.strays:
            self.strays.remove(tid)
            with suppress(ProcessLookupError):
                ptrace.resume(tid)

    def _forget(self, task: Task, status: int) -> None:
        del self.tasks[task.tid]
        task.script = task.stopped = task.deadline = None
        if worker := task.worker:
            del worker.tasks[task.tid]
            _end_timers(worker, lambda name: name.pid == task.tid)
            if task.tid == task.pid and self.family:
                self.family.exited(task)
            if task.tid == worker.pid:
                worker.status = status
                self.dead.append(worker)


def _end_timers(worker: Worker, ends: Callable[[TimerName], bool]) -> None:
    worker.timers = {name: timer for name, timer in worker.timers.items() if not ends(name)}


class Observer:
    """Follows workers without stopping them. It sees deaths through pidfds, and threads through /proc."""

    def __init__(self, reap: Callable[[int], int]) -> None:
        self.dead: list[Worker] = []
        self._reap = reap
        self._living: dict[int, Worker] = {}

    def descriptors(self) -> list[int]:
        return list(self._living)

    def drain(self) -> bool:
        ended = select.select(self._living, [], [], 0)[0] if self._living else []
        for descriptor in ended:
            worker = self._living.pop(descriptor)
            os.close(descriptor)
            worker.tasks.clear()
            worker.status = self._reap(worker.pid)
            self.dead.append(worker)
        return bool(ended)

    def adopt(self, worker: Worker, tid: int) -> Task:
        if tid == worker.pid:
            self._living[open_process(tid)] = worker
        task = worker.tasks[tid] = Task(tid, worker.pid, worker)
        return task

    def awake(self, worker: Worker) -> list[int]:
        return [tid for pid in self.processes(worker) for tid in procfs.threads(pid)]

    def processes(self, worker: Worker) -> list[int]:
        return procfs.family(worker.pid) if worker.status is None else []

    def forget_all(self) -> None:
        """Waits for the workers, which must have been killed, to exit. Their template reaps them at its next fork."""
        for descriptor in self._living:
            select.select([descriptor], [], [])
            os.close(descriptor)
        self._living.clear()
        self.dead.clear()
