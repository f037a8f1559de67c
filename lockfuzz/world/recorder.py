"""Writes down system calls, and stops a call where its action says."""

import errno
import os
import socket
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

from lockfuzz.data.history import AWAIT, BACKGROUND, LINE, LOST_REPLY, LOST_REQUEST, OUTAGE, SENT_TWICE, Point, Syscall
from lockfuzz.data.target import WALL_CLOCK
from lockfuzz.worker import LINE_BYTES
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.file_calls import Storage
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import OpenCall, Script, Site, Step, Task, Trigger, Worker
from lockfuzz.world.triggers import FIRING_ORDER, InterruptTrigger, PauseTrigger

# A busy loop is made to sleep so long after so many system calls. A longer sleep may miss a short timeout.
_SPIN_SLEEP, _TURNS_WHILE_SPINNING = SECOND // 100, 40
_MOST_PER_STEP = 600  # system calls kept, so that a long wait does not fill a finding


class _Watched(NamedTuple):
    """A holder's request to the service. Whether it renews the lease shows only once the server has acted."""

    position: int
    revision: int
    since: float


class Recorder:
    def __init__(self, sandbox: Sandbox, clock: Clock, uses: set[str]) -> None:
        self.uses = uses
        self.sandbox = sandbox
        self.clock = clock
        self.syscalls: list[Syscall] = []
        self.workers: dict[int, Worker] = {}  # by PID, the dead too
        self.stand_ins: dict[int, int] = {}  # for a dead worker's PID, the live process that answers to it
        self.mapped: dict[int, Worker] = {}  # the first worker to map each file, by its label
        self.bound: dict[str, str] = {}  # the name or port of each socket that was bound
        self.sessions: set[str] = set()  # the sockets that are connected to the service
        self.allowed_sockets: set[str] = set()  # those that are connected to a server that the user allows
        self.always_failing: dict[str, str] = {}  # the error that each of these system calls gives
        self.argv: tuple[str, ...] = ()  # what /proc shows for a worker, if the user has said
        self.turn: socket.socket | None = None  # at the names that are the whole machine's
        self.clock_readers: dict[str, None] = {}  # the workers that have read the clock in this step
        self.has_a_service = False
        self.newborn: Worker | None = None  # This worker is being started in a container, or after a restart.
        self.storage: Storage | None = None  # It is None for a local disk with the power on.
        self._read_only: set[tuple[int, int]] = set()  # Each is a PID and a descriptor.
        self._labels: dict[int, int] = {}
        self._last_label = 0
        self._watched: _Watched | None = None
        self._readings: set[int] = set()
        self._last_reading = self._moment_of_readings()

    def take_readings(self) -> frozenset[int]:
        """The positions in this step of the system calls that came after a look at the clock, or after a sleep.

        The position past the last system call stands for the end of the step.
        """
        self._note_any_reading()
        readings, self._readings = frozenset(self._readings), set()
        return readings

    def _note_any_reading(self) -> None:
        if (moment := self._moment_of_readings()) != self._last_reading:
            self._last_reading = moment
            self._readings.add(len(self.syscalls))

    def _moment_of_readings(self) -> int:
        """Runtimes read the monotonic clock for their own mutexes, so it counts only if the lock has no other."""
        monotonic = self.clock.shared.taken if WALL_CLOCK in self.uses else 0
        return self.clock.now - self.clock.spent_on_file_times - monotonic

    def watch_request(self, task: Task, revision: int) -> None:
        """The one that is recorded next."""
        self._watched = _Watched(len(self.syscalls), revision, task.woke / SECOND)

    def settle_request(self, service: Service) -> None:
        watched, self._watched = self._watched, None
        if watched and service.revision() != watched.revision:
            request = self.syscalls[watched.position]
            self.syscalls[watched.position] = replace(request, writes=True, since=watched.since)

    def label(self, inode: int, *, new: bool = False) -> int:
        """Inodes are numbered as they appear, whether or not the file system reuses its numbers."""
        if inode and (new or inode not in self._labels):
            self._last_label += 1
            self._labels[inode] = self._last_label
        return self._labels.get(inode, 0)

    def owner_of(self, pid: int) -> Worker | None:
        """The worker that is this process, or has started it."""
        return self.workers.get(pid) or next((each for each in self.workers.values() if pid in each.helpers), None)

    def pids_to_stand_in_for(self, name: str) -> list[int]:
        """Of the last worker with this name that has died, unless a process answers to them already.

        Where the lock is a program, any of its processes may be the one whose PID it has written down.
        """
        dead = [each for each in self.workers.values() if each.name == name and each.status is not None]
        if not dead or dead[-1].pid in self.stand_ins:
            return []
        worker = dead[-1]
        living = {task.pid for task in worker.tasks.values()}
        return [worker.pid, *(worker.helpers - living - {worker.pid} if worker.runs_programs else ())]

    def real_pid(self, asker: Task, pid: int) -> int:
        return asker.worker.pid if asker.worker and pid and pid == asker.worker.shown_pid else pid

    def can_see(self, asker: Task, pid: int) -> bool:
        """A process of another PID namespace has no number in this one."""
        owner = None if self.clock.boots and pid in self.stand_ins else self.owner_of(pid)
        return not (owner and asker.worker) or owner.container is asker.worker.container

    def is_another_users(self, asker: Task, pid: int) -> bool:
        owner = self.owner_of(pid)
        return owner is not None and owner is not asker.worker and owner.is_other_user and owner.status is None

    def fail_as_always(self, task: Task, name: str) -> str:
        if call := task.call:
            call.faulted = True
        return self.always_failing[name]

    def fail_in_an_outage(self, task: Task, error: str) -> str:
        task.fault = OUTAGE
        if call := task.call:
            call.faulted = True
        return error

    def note_opening(self, task: Task, descriptor: int, *, is_read_only: bool) -> None:
        (self._read_only.add if is_read_only else self._read_only.discard)((task.pid, descriptor))

    def closes_a_read_only_file(self, task: Task, descriptor: int) -> bool:
        is_read_only = (task.pid, descriptor) in self._read_only
        self._read_only.discard((task.pid, descriptor))
        return is_read_only

    def at_a_line(self, task: Task) -> Script:
        if _has_counted_up_to(task.call, PauseTrigger, LINE):
            yield from self.before(task, LINE, "")

    def at_an_await(self, task: Task) -> Script:
        if _has_counted_up_to(task.call, InterruptTrigger, AWAIT):
            nth, _ = yield from self.before(task, AWAIT, "")
            self.record(task, AWAIT, "", "ok", nth)

    def is_stopped_by_signal(self, pid: int) -> bool:
        tasks = (worker.tasks.get(pid) for worker in self.workers.values())
        return any(task and task.stopped is Step.WAIT_FOR_SIGCONT for task in tasks)

    def as_point(self, task: Task, name: str, file: str, detail: str = "") -> Script:
        """Let a system call run as it is, as a pause point."""
        nth, _ = yield from self.before(task, name, file, can_fail=False)
        result = yield Step.RUN
        self.record(task, name, file, outcome(result), nth, detail=detail)

    def name_of_process(self, pid: int) -> str:
        worker = self.workers.get(pid) or next((each for each in self.workers.values() if pid in each.program), None)
        if worker is None:
            return "a stranger"
        return worker.name if worker.status is None else f"dead {worker.name}"

    def before(
        self, task: Task, name: str, file: str, detail: str = "", *, can_fail: bool = True
    ) -> Generator[Step, int, tuple[int, str]]:
        """Fire the call's triggers for this point. Return the position in the call, and any error to inject."""
        call = task.call
        if task.retrying is not None:
            return task.retrying, ""
        if call is None:
            return 0, ""
        yield from self.rest_if_spinning(task, call)
        nth = call.count(name, file)
        error = ""
        for kind in FIRING_ORDER if call.triggers else ():
            trigger = call.triggers.get(kind)
            if trigger and call.is_at(trigger.at, name, file) and trigger.can_fire(name if can_fail else "", detail):
                del call.triggers[kind]
                site = Site(Point(name, call.counts[name, file], file), self.line_of(task), task)
                task.paused_in = call
                error = (yield from trigger.fire(call, site)) or error
                task.paused_in = None
        return nth, error

    def rest_if_spinning(self, task: Task, call: OpenCall, turns: float = 1) -> Script:
        call.turns_left -= turns
        if call.turns_left < 0 and not call.extend_if_it_makes_progress():
            call.turns_left, call.is_spinning = _TURNS_WHILE_SPINNING, True
            task.deadline = self.clock.now + _SPIN_SLEEP
            yield Step.SLEEP

    def record(
        self,
        task: Task,
        name: str,
        file: str,
        result: str,
        nth: int,
        *,
        detail: str = "",
        inode: int = 0,
        writes: bool = False,
        error: str = "",
        is_private: bool = False,
        truth: str = "",
    ) -> None:
        assert task.worker
        if self.clock.delay_per_syscall:
            self.clock.advance_to(self.clock.now + self.clock.delay_per_syscall)
        if call := task.call:
            call.syscalls += 1
            sight = name, file, result, detail
            call.has_made_progress |= writes or sight not in call.seen
            call.refusals += result in ("EEXIST", "EAGAIN", "EACCES") and name != "mkdir"
            call.seen.add(sight)
        if len(self.syscalls) >= _MOST_PER_STEP and not (writes or self._watched):  # the model needs every write
            return
        fault, task.fault = task.fault or (error if error in (LOST_REQUEST, LOST_REPLY, SENT_TWICE) else ""), ""
        thread = task.worker_thread.number if task.worker_thread else 0
        if call and call is task.worker.beat:
            thread = BACKGROUND
        is_renewal = writes and (not nth or thread == BACKGROUND)
        now = self.clock.seconds
        self._note_any_reading()
        self.syscalls.append(
            Syscall(
                task.worker.name,
                name,
                file,
                result,
                nth,
                thread,
                detail,
                inode,
                now,
                writes,
                bool(error or fault),
                self.line_of(task),
                fault,
                task.woke / SECOND if is_renewal else 0.0,
                is_private,
                truth,
            )
        )
        if self.storage:
            self.storage.note(self.syscalls[-1])

    def line_of(self, task: Task) -> str:
        assert task.worker
        worker_thread = task.worker_thread or task.worker.threads[0]
        if worker_thread.line_address and task.pid != task.worker.pid and task.worker.runs_a_race:
            return f"the program {procfs.read(f'/proc/{task.pid}/comm').strip()}"
        if not worker_thread.line_address or task.pid != task.worker.pid:
            return ""
        address = worker_thread.line_address + (0 if task.worker_thread else LINE_BYTES)
        return os.fsdecode(ptrace.read(task.tid, address, LINE_BYTES).partition(b"\0")[0])


def _has_counted_up_to(call: OpenCall | None, kind: type[Trigger], name: str) -> bool:
    """A worker counts its own lines and awaits, and stops only at the one that a trigger names. Take its count."""
    if not call or kind not in call.triggers or call.triggers[kind].at.syscall != name:
        return False
    call.counts[name] = call.counts[name, ""] = call.triggers[kind].at.nth - 1
    return True


def outcome(result: int) -> str:
    if result == -errno.EDEADLK:  # Python calls it by its other name.
        return "EDEADLK"
    return errno.errorcode.get(-result, "interrupted") if result < 0 else "ok"
