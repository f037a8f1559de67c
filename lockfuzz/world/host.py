"""Holds what all workers share, whichever target they run, and what outlasts a schedule: the sandbox and the tracer."""

import ctypes
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from lockfuzz.data.points import Points
from lockfuzz.data.secrets import Secrets
from lockfuzz.data.target import Target
from lockfuzz.world.confinement.guard import Guard
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.capabilities import give_up_the_machine
from lockfuzz.world.kernel.cores import claim_core
from lockfuzz.world.kernel.notifications import Notifications
from lockfuzz.world.kernel.requirements import check_machine
from lockfuzz.world.kernel.syscalls import BY_NUMBER
from lockfuzz.world.kernel.vdso import SharedClock
from lockfuzz.world.sandbox.sandbox import Sandbox
from lockfuzz.world.watching.watchers import Observer, Tracer

_SET_CHILD_SUBREAPER = 36
_SECONDS_BETWEEN_KILLS = 0.05


class Listener(Protocol):
    """A source of outside messages, which the supervisor must read whenever it waits for workers."""

    def fileno(self) -> int: ...

    def hear(self) -> None:
        """Handles the pending input. It may raise an exception to end the run."""


class Host:
    def __init__(self, sandbox: Sandbox, listener: Listener, target: Target, secrets: Secrets) -> None:
        check_machine()
        give_up_the_machine()
        self.secrets = secrets
        self.began = time.time_ns()
        self.sandbox = sandbox
        self.uses: set[str] = set()  # What any worker has asked the system for, such as the time of day.
        self.points = Points()
        self.listener = listener
        self._listening = listener.fileno()
        self.spared: set[int] = set()  # Servers and template processes, which are not killed after a schedule.
        # Only a process's parent can reap it, so each forked worker's PID has a function that asks the parent to.
        self.reapers: dict[int, Callable[[int], int]] = {}
        self.tracer = Tracer()
        self.guard = Guard(sandbox, target.private, target.allow)
        self.blind_spots = self.guard.blind_spots
        self.tracer.intercept = self.guard.intercept
        self.tracer.on_unreadable = self.guard.answer_unreadable
        self.notifications = Notifications(self.guard.answer_untraced)
        self.shared_clock = SharedClock()
        self.tracer.on_exec = self.shared_clock.install
        self.observer = Observer(self.reap)
        # Why tracing is impossible, or "" if it works.
        self.denial = "" if BY_NUMBER else f"there is no system call table for {ptrace.MACHINE}"
        self.why_unguarded = ""  # Why an untraced process cannot be confined to the sandbox, once that has been tried.
        self._core = claim_core()
        ptrace.libc.prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    @property
    def can_trace(self) -> bool:
        return not self.denial

    def shareable(self, text: str) -> str:
        """Returns text from a target with secrets masked, and with bytes that are not valid text escaped."""
        service = self.guard.network.service
        text = service.without_secrets(text) if service else text
        return self.secrets.mask(text).encode(errors="backslashreplace").decode()

    def masked(self, text: str) -> str:
        """Returns the text as `shareable` does, and with short forms of the sandbox's paths."""
        return self.shareable(self.sandbox.shorten(text))

    def reap(self, pid: int) -> int:
        """Returns a worker's exit status. Until it is reaped, `kill(pid, 0)` reports a zombie as alive."""
        if reaper := self.reapers.pop(pid, None):
            return reaper(pid)
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0

    def wait(self, descriptors: list[int], timeout: float) -> list[int]:
        """Returns the descriptors that are ready. Meanwhile it serves the listener and the seccomp notifications."""
        notified = self.notifications.descriptor
        watched, end = [self._listening, notified, *descriptors], time.monotonic() + timeout
        while True:
            ready = select.select(watched, [], [], timeout)[0]
            if self._listening in ready:
                self.listener.hear()
                ready.remove(self._listening)
            if notified not in ready:
                return ready
            self.notifications.serve()
            timeout = end - time.monotonic()
            if len(ready) > 1 or timeout <= 0:
                # The seccomp descriptor stays in the list, so that the caller sees that a process has made progress.
                return ready

    def end_processes(self) -> None:
        """Kills every process of the run that is not `spared`, and waits until they are gone."""
        self.observer.forget_all()
        while True:
            traced = {task.pid for task in self.tracer.tasks.values()}
            doomed = {*traced, *self.tracer.strays, *procfs.children(os.getpid())} - self.spared
            if not doomed:
                break
            for pid in doomed:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            while not self.tracer.drain():
                if not select.select(self.tracer.descriptors(), [], [], _SECONDS_BETWEEN_KILLS)[0]:
                    break
        self.tracer.dead.clear()
        self.reapers.clear()

    def close(self) -> None:
        self.end_processes()
        self.tracer.close()
        self.notifications.close()
        self.guard.network.close()
        self.shared_clock.close()
        self._core.close()
