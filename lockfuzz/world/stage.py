"""What outlasts a schedule: the sandbox, the tracer, and the templates that workers are forked from."""

import ctypes
import os
import resource
import select
import signal
import site
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..errors import UsageError
from ..history import RESOURCES
from ..target import Recipe, Target
from ..worker import CHANNELS
from . import procfs, ptrace, seccomp
from .changes import Changes
from .cores import claim_core
from .parts import Channel
from .sandbox import Sandbox
from .signals import guard_bystanders
from .syscalls import BY_NUMBER
from .watchers import Onlooker, Tracer

_SET_CHILD_SUBREAPER = 36
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 2**28, resource.RLIMIT_DATA: 2**31}
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = "import sys; sys.path.insert(0, sys.argv.pop()); from lockfuzz.worker.serve import main; main()"
# The shell waits for its input to close, so that the tracer is in place before Python starts.
_GATE = 'read -r _; exec "$@" </dev/null'


class Start(Enum):
    """How a worker comes to be."""

    FORKED = "forked after the target's import"
    LATE = "forked before the target's import"
    FRESH = "a fresh interpreter"


class Stopped(BaseException):
    """The controller asked us to stop, or has gone."""


class Controller:
    """The supervisor's end of its pipe. During a job, all that comes is news from the other searches, or the end."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.fileno: Callable[[], int] = connection.fileno
        self.news: list[Any] = []

    def hear(self) -> None:
        try:
            self.news.append(self.connection.recv())
        except (EOFError, OSError):
            raise Stopped from None


class StartError(UsageError):
    def __init__(self, message: str, missing: str | None = None) -> None:
        super().__init__(message)
        self.missing = missing


@dataclass(eq=False)
class _Interpreter:
    pid: int
    channel: Channel
    setup: object = None


class Stage:
    def __init__(
        self, target: Target, sandbox: Sandbox, sys_path: list[str], controller: Controller, patience: float
    ) -> None:
        self.sandbox = sandbox
        self.controller = controller
        self.import_patience = patience
        self.recipe = Recipe()
        self.busy_was_learned = False
        self.late_imports: tuple[str, ...] = ()  # what the target imports only when it is called
        self.uses_random = False
        self.needs = ""
        self.spared: set[int] = set()  # our children that are no workers
        self.tracer = Tracer()
        self.tracer.intercept = guard_bystanders
        self.onlooker = Onlooker(self.reap)
        self.denial = "" if BY_NUMBER else f"there is no system call table for {ptrace.MACHINE}"
        self._templates: dict[tuple[Start, bool], _Interpreter] = {}
        self._parents: dict[int, _Interpreter] = {}
        self._filters_first = False
        self._changes: Changes | None = None
        self._request = {
            "source": target.source,
            "command": target.command,
            "pickle": self._store(target.pickled),
            "sys_path": sys_path,
            "scratch": sandbox.scratch,
            "resources": [sandbox.spell(name, "", "") for name in RESOURCES],
            "first": False,
        }
        self._core = claim_core()
        ptrace.libc.prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    @property
    def changes(self) -> Changes:
        """Made only when needed, since closing it takes the kernel some milliseconds."""
        self._changes = self._changes or Changes()
        return self._changes

    def load(self) -> dict[str, Any]:
        """Import the target for the first time, and return what it says of itself."""
        first = self._launch(traced=not self.denial)
        self._confine(first, seccomp.signal_trace_filter())
        if self.denial:  # only now known
            self._end(first)
            first = self._launch(traced=False)
        facts = self._import(first, first=True)
        self.needs = facts["declared"].get("needs", "")
        self._filters_first = facts["has_threads"]
        self._confine(first, seccomp.trace_filter(sends=bool(self.needs)))
        self._templates[Start.FORKED, not self.denial] = first
        self.sandbox.remember()
        return facts

    def new_worker(self, start: Start, *, traced: bool, lines: bool) -> tuple[Channel, tuple[int, int, int]]:
        """A worker's channel, and its greeting: PID, thread ID and the address of its source line."""
        if start is Start.FRESH:
            fresh = self._prepare(traced=traced, imports=True)
            self._configure(fresh, traced, lines)
            return fresh.channel, self._ask(fresh, "begin")
        template = self._templates.get((start, traced))
        if template is None:
            template = self._prepare(traced=traced, imports=start is Start.FORKED)
            self._templates[start, traced] = template
        self._configure(template, traced, lines)
        channel = Channel()
        template.channel.hand_over("spawn", channel)
        try:
            greeting = self._answer(channel)
        except BaseException:
            channel.close()
            raise
        self._parents[greeting[0]] = template
        return channel, greeting

    def reap(self, pid: int) -> int:
        """A zombie is alive to `kill(pid, 0)`, so a death is not over before this."""
        if template := self._parents.pop(pid, None):
            return int(self._ask(template, "reap", pid))
        with suppress(ChildProcessError):
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0

    def wait(self, descriptors: list[int], timeout: float) -> list[int]:
        ready = select.select([self.controller.fileno(), *descriptors], [], [], timeout)[0]
        if self.controller.fileno() in ready:
            self.controller.hear()
            ready.remove(self.controller.fileno())
        return ready

    def sweep(self) -> None:
        """End every process of the run but the templates, and wait until each has gone."""
        keep = {template.pid for template in self._templates.values()} | self.spared
        self.onlooker.forget_all()
        while True:
            traced = {task.pid for task in self.tracer.tasks.values()}
            doomed = {*traced, *self.tracer.strays(), *procfs.children(os.getpid())} - keep
            if not doomed:
                break
            for pid in doomed:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            while not self.tracer.drain() and select.select(self.tracer.descriptors(), [], [], 0.05)[0]:
                pass
        self.tracer.dead.clear()
        self._parents.clear()

    def close(self) -> None:
        for template in self._templates.values():
            template.channel.close()
            with suppress(ProcessLookupError):
                os.kill(template.pid, signal.SIGKILL)
        self._templates.clear()
        self.sweep()
        self.tracer.close()
        if self._changes:
            self._changes.close()
        self._core.close()

    def _store(self, pickled: bytes) -> str:
        if not pickled:
            return ""
        with open(f"{self.sandbox.scratch}/target", "wb") as file:
            file.write(pickled)
        return file.name

    def _prepare(self, *, traced: bool, imports: bool) -> _Interpreter:
        interpreter = self._launch(traced=traced)
        try:
            filters_first = self._filters_first or not imports
            if not traced:
                # A filter costs each worker as much as its fork. This one lets no signal pass, not even a worker's
                # to itself, and a lock that minds is run again with the tracer.
                self._confine(interpreter, seccomp.signal_guard_filter())
            elif not filters_first:
                self._confine(interpreter, seccomp.signal_trace_filter())
            if imports and not filters_first:
                self._import(interpreter)
            if traced:
                self._confine(interpreter, seccomp.trace_filter(sends=bool(self.needs)))
            if imports and filters_first:
                self._import(interpreter)
        except BaseException:
            self._end(interpreter)
            raise
        return interpreter

    def _launch(self, *, traced: bool) -> _Interpreter:
        channel = Channel()
        gate, opener = os.pipe()
        environment = {"PYTHONUSERBASE": site.getuserbase(), **os.environ, **self.sandbox.environment()}
        os.chdir(self.sandbox.locks)
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _GATE, "sh", sys.executable, "-P", "-c", _BOOT, _PACKAGE_PARENT],
            environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, gate, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
                (os.POSIX_SPAWN_DUP2, channel.far_end.fileno(), CHANNELS[0]),
            ],
            setpgroup=0,
            setsigmask=[],
            setsigdef=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP],
        )
        os.chdir("/")
        channel.far_end.close()
        os.close(gate)
        for limit, most in _LIMITS.items():
            with suppress(OSError, ValueError):  # already lower
                resource.prlimit(pid, limit, (most, most))
        try:
            if traced:
                self.tracer.seize(pid)
        except OSError as error:
            self.denial = f"ptrace: {error.strerror}"
        os.close(opener)
        return _Interpreter(pid, channel)

    def _end(self, interpreter: _Interpreter) -> None:
        interpreter.channel.close()
        with suppress(ProcessLookupError):
            os.kill(interpreter.pid, signal.SIGKILL)

    def _confine(self, interpreter: _Interpreter, program: bytes) -> None:
        if not self.denial:
            self.denial = self._ask(interpreter, "confine", program)

    def _import(self, interpreter: _Interpreter, *, first: bool = False) -> dict[str, Any]:
        facts: dict[str, Any] = self._ask(
            interpreter, "load", {**self._request, "first": first, "imports": self.late_imports}
        )
        if "error" in facts:
            raise StartError(facts["error"], facts.get("missing"))
        return facts

    def _configure(self, interpreter: _Interpreter, traced: bool, lines: bool) -> None:
        recipe = self.recipe
        if interpreter.setup == (recipe, self.busy_was_learned, self.late_imports, lines):
            return
        interpreter.setup = recipe, self.busy_was_learned, self.late_imports, lines
        parts = {"call": recipe.call, "acquire": recipe.acquire, "release": recipe.release}
        setup: dict[str, object] = {
            **{part: code and compile(code, f"<{part}>", "eval") for part, code in parts.items()},
            "reusable": recipe.reusable,
            "busy": recipe.busy,
            "busy_was_learned": self.busy_was_learned,
            "none_is_busy": recipe.none_is_busy,
            "request": self._request,
            "folder": self.sandbox.locks,
            "lines": lines,
            "imports": self.late_imports,
        }
        if not traced:
            setup["guard"] = seccomp.signal_guard_filter() if self.denial else b"", seccomp.OWN_PID_PLACEHOLDER
        self._ask(interpreter, "configure", setup)

    def _ask(self, interpreter: _Interpreter, *order: object) -> Any:
        interpreter.channel.send(*order)
        return self._answer(interpreter.channel)

    def _answer(self, channel: Channel) -> Any:
        give_up = time.monotonic() + self.import_patience
        watched = [channel.descriptor, *self.tracer.descriptors()]
        while channel.descriptor not in self.wait(watched, 0.5):
            self.tracer.drain()
            if time.monotonic() > give_up:
                raise StartError(f"its import did not finish within {self.import_patience:.0f} s")
        received = channel.receive()
        if received is None:
            raise StartError("the process ended while starting or importing it")
        return received[0]
