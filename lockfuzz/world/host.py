"""What all workers share, whichever target they run, and what outlasts a schedule: the sandbox and the tracer."""

import ctypes
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from lockfuzz.data.secrets import Secrets
from lockfuzz.data.target import Target
from lockfuzz.world.confinement.guard import Guard
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.cores import claim_core
from lockfuzz.world.kernel.inotify import Changes
from lockfuzz.world.kernel.notifications import Notifications
from lockfuzz.world.kernel.requirements import check_machine
from lockfuzz.world.kernel.syscalls import BY_NUMBER
from lockfuzz.world.kernel.vdso import SharedClock
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.watchers import Observer, Tracer

_SET_CHILD_SUBREAPER = 36
_SECONDS_BETWEEN_KILLS = 0.05


class Listener(Protocol):
    """Something outside the world that must be heard whenever the world waits. It may raise to end the run."""

    def fileno(self) -> int: ...

    def hear(self) -> None: ...


class Host:
    def __init__(self, sandbox: Sandbox, listener: Listener, target: Target, secrets: Secrets) -> None:
        check_machine()
        self.secrets = secrets
        self.sandbox = sandbox
        self.machine_wide_names: set[str] = set()  # the ports and abstract sockets that workers have bound
        self.uses: set[str] = set()  # what any worker has asked the machine, such as the time of day
        self.listener = listener
        self._listening = listener.fileno()
        self.spared: set[int] = set()  # our children that outlast a schedule: templates and servers
        self.reapers: dict[int, Callable[[int], int]] = {}  # for a worker that is a template's child, by its PID
        self.tracer = Tracer()
        self.guard = Guard(sandbox, target.private, target.allow)
        self.blind_spots = self.guard.blind_spots
        self.tracer.intercept = self.guard.intercept
        self.tracer.on_unreadable = self.guard.answer_unreadable
        self.notifications = Notifications(self.guard.answer_untraced)
        self.shared_clock = SharedClock()
        self.tracer.on_exec = self.shared_clock.install
        self.observer = Observer(self.reap)
        self.denial = "" if BY_NUMBER else f"there is no system call table for {ptrace.MACHINE}"
        self.why_unguarded: str | None = None  # why a process with no tracer cannot be guarded; None until tried
        self._changes: Changes | None = None
        self._core = claim_core()
        ptrace.libc.prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    @property
    def changes(self) -> Changes:
        """Made only when needed, since closing it takes the kernel some milliseconds."""
        self._changes = self._changes or Changes()
        return self._changes

    def shareable(self, text: str) -> str:
        """A target's words without any secret, and without the stray bytes that cannot be sent or stored as text."""
        service = self.guard.network.service
        text = service.without_secrets(text) if service else text
        return self.secrets.mask(text).encode(errors="backslashreplace").decode()

    def reap(self, pid: int) -> int:
        """A zombie is alive to `kill(pid, 0)`, so a death is not over before this."""
        if reaper := self.reapers.pop(pid, None):
            return reaper(pid)
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0

    def wait(self, descriptors: list[int], timeout: float) -> list[int]:
        """Return the descriptors that are ready. Meanwhile, the calls of processes with no tracer are answered."""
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
                return ready  # A list that is not empty tells the caller that a process has moved.

    def end_processes(self) -> None:
        """End every process of the run that is not spared, and wait until each has gone."""
        self.observer.forget_all()
        while True:
            traced = {task.pid for task in self.tracer.tasks.values()}
            doomed = {*traced, *self.tracer.strays(), *procfs.children(os.getpid())} - self.spared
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
        if self._changes:
            self._changes.close()
        self._core.close()
