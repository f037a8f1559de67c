"""Writes down system calls, and stops a call where its action says."""

import errno
import os
from collections.abc import Generator

from ..history import Point, Syscall
from ..worker import LINE_BYTES
from . import ptrace
from .clock import SECOND, Clock
from .faults import errors_for
from .parts import OpenCall, Script, Step, Task, Worker
from .sandbox import Sandbox

_SPIN_SLEEP = SECOND // 100
_TURNS_WHILE_SPINNING = 40
_MOST_PER_STEP = 600


class Recorder:
    def __init__(self, sandbox: Sandbox, clock: Clock) -> None:
        self.sandbox = sandbox
        self.clock = clock
        self.syscalls: list[Syscall] = []
        self.workers: dict[int, Worker] = {}  # by PID, the dead too
        self.stand_ins: dict[int, int] = {}  # for a dead worker's PID, the live process that answers to it
        self.outside: list[str] = []  # files beyond the sandbox that were used as a lock is
        self._labels: dict[int, int] = {}
        self._last_label = 0

    def label(self, inode: int, *, new: bool = False) -> int:
        """Inodes are numbered as they appear, whether or not the file system reuses its numbers."""
        if inode and (new or inode not in self._labels):
            self._last_label += 1
            self._labels[inode] = self._last_label
        return self._labels.get(inode, 0)

    def is_of_the_run(self, pid: int) -> bool:
        return pid in self.workers or any(pid in worker.helpers for worker in self.workers.values())

    def name_of_process(self, pid: int) -> str:
        worker = self.workers.get(pid)
        if worker is None:
            return "a stranger"
        return worker.name if worker.status is None else f"dead {worker.name}"

    def before(self, task: Task, name: str, file: str, detail: str = "") -> Generator[Step, int, tuple[int, str]]:
        """Pause if this is the place. Return the position in the call, and any error to inject."""
        call = task.call
        if task.retrying is not None:
            return task.retrying, ""
        if call is None:
            return 0, ""
        yield from self.rest_if_spinning(task, call)
        nth = call.count(name, file)
        if call.pause and call.is_at(call.pause, name, file):
            call.paused_at = Point(name, call.counts[name, file], file)
            call.pause, call.line = None, self._line(task)
            yield Step.PAUSE
        fault = call.fault
        if fault and call.is_at(fault.at, name, file) and fault.error in errors_for(name, detail):
            call.fault, call.faulted = None, True
            return nth, fault.error
        return nth, ""

    def rest_if_spinning(self, task: Task, call: OpenCall, turns: float = 1) -> Script:
        call.turns_left -= turns
        if call.turns_left < 0:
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
        injected: bool = False,
    ) -> None:
        assert task.worker
        if call := task.call:
            call.syscalls += 1
            call.seen.add((name, file, result, detail))
        if len(self.syscalls) >= _MOST_PER_STEP and not writes:  # the model needs every write
            return
        thread = task.lane.thread if task.lane else 0
        now = self.clock.seconds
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
                injected,
                self._line(task),
            )
        )

    def _line(self, task: Task) -> str:
        if not task.lane or not task.lane.line_address:
            return ""
        return os.fsdecode(ptrace.read(task.tid, task.lane.line_address, LINE_BYTES).partition(b"\0")[0])


def outcome(result: int) -> str:
    return errno.errorcode.get(-result, "interrupted") if result < 0 else "ok"
