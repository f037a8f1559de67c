"""Starts one target's workers: from templates that have imported it, or in fresh interpreters."""

import os
import resource
import shlex
import signal
import site
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import RESOURCES
from lockfuzz.data.target import BY_EXITING, Recipe, Target
from lockfuzz.worker import CHANNELS
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.imports import watching_import
from lockfuzz.world.kernel import seccomp
from lockfuzz.world.kernel.requirements import why_unreadable
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Channel

_SECONDS_BETWEEN_LOOKS = 0.5  # at the time, while an import runs
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: 2**28, resource.RLIMIT_DATA: 2**31}
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = "import sys; sys.path.insert(0, sys.argv.pop()); from lockfuzz.worker.serve import main; main()"
# The shell waits for its input to close, so that the tracer is in place before Python starts.
_GATE = 'read -r _; exec "$@" </dev/null'


class Start(Enum):
    """How a worker comes to be."""

    FORKED = "forked after the target's import"
    LATE = "forked before the target's import"
    FRESH = "a fresh interpreter"


@dataclass(frozen=True, slots=True)
class Calling:
    """What a worker must be told before it can call the target."""

    recipe: Recipe = field(default_factory=Recipe)
    busy_was_learned: bool = False
    late_imports: tuple[str, ...] = ()  # what the target imports only when it is called
    uses_random: bool = False


class Greeting(NamedTuple):
    pid: int
    tid: int
    line_address: int  # where the thread keeps its current source line


class StartError(UsageError):
    def __init__(self, message: str, missing: str | None = None) -> None:
        super().__init__(message)
        self.missing = missing


@dataclass(eq=False)
class _Interpreter:
    pid: int
    channel: Channel
    setup: object = None


class Launcher:
    def __init__(
        self, host: Host, target: Target, sys_path: list[str], patience: float, service: Service | None = None
    ) -> None:
        """`service` is one that has started before the import, which may then use it."""
        self.service = service
        self.runs_a_command = bool(target.command)
        self.argv = tuple(shlex.split(target.argv))
        address = service.address if service else host.sandbox.spell(RESOURCES[0], "", "")
        settings = (each.partition("=") for each in target.env)
        self._environment = {name: value.replace("{path}", address) for name, _, value in settings}
        self.host = host
        sandbox = self.sandbox = host.sandbox
        self.import_patience = patience
        self.has_prepare = False
        self.keeps_real_start = False  # its import reads when its process started, and is shown the real time
        self._templates: dict[tuple[Start, bool], _Interpreter] = {}
        self.has_threads = False  # that its import starts. A filter must then be in place before that
        self._traces_sends = bool(target.needs)
        self._request = {
            "source": target.source,
            "command": target.command,
            "ready": target.ready,
            "setup": target.setup,
            "argv": self.argv,
            "pickle": self._store(target.pickled),
            "sys_path": sys_path,
            "scratch": sandbox.scratch,
            "first": False,
        }

    def load(self) -> dict[str, Any]:
        """Import the target for the first time, and return what it says of itself."""
        first = self._launch(traced=not self.host.denial)
        self._confine(first, seccomp.first_import_filter())
        self.host.denial = self.host.denial or why_unreadable(first.pid)
        if self.host.denial:  # only now known
            self._end(first)
            first = self._launch(traced=False)
        with watching_import(self.host, first.pid, self.service) as seen:
            facts = self._import(first, (), first=True)
        self.keeps_real_start = seen.reads_own_start
        self._traces_sends |= "needs" in facts["declared"]
        self.has_threads = facts["has_threads"]
        self._confine(first, seccomp.trace_filter(sends=self._traces_sends))
        self._keep(first, Start.FORKED, traced=not self.host.denial)
        self.sandbox.remember()
        self.has_prepare = facts["has_prepare"] and not self._traces_sends
        if self.has_prepare:
            self.prepare()
            self.sandbox.note_prepared()
        return facts

    def prepare(self) -> None:
        """Have the target make what must be in the sandbox when a schedule starts."""
        first = next(iter(self._templates.values()))
        if error := self._ask(first, "prepare", [self.sandbox.spell(name, "", "") for name in RESOURCES]):
            raise StartError(f"its prepare raised {error}")

    def prepare_service(self, service: Service) -> None:
        """Once, and in a process of its own, so that no worker inherits a connection."""
        service.before_preparing()
        interpreter = self._launch(traced=False)
        try:
            self._import(interpreter, ())
            interpreter.channel.send("prepare", [service.address])
            self.service = service
            if error := self._answer(interpreter.channel):
                raise StartError(f"its prepare raised {service.without_secrets(error)}")
        finally:
            self._end(interpreter)

    def start_worker(
        self, calling: Calling, start: Start, number: int, *, traced: bool, lines: bool
    ) -> tuple[Channel, Greeting]:
        """`number` counts the schedule's workers."""
        if start is not Start.FORKED or (start, traced) not in self._templates:
            self.host.shared_clock.allow(0)  # an import runs in real time
        if start is Start.FRESH:
            fresh = self._prepare(calling, traced=traced, imports=True)
            self._configure(fresh, calling, traced, lines)
            channel, greeting = fresh.channel, Greeting(*self._ask(fresh, "begin"))
        else:
            template = self._template(calling, start, traced)
            self._configure(template, calling, traced, lines)
            channel, greeting = self._fork(template)
        if calling.uses_random:
            channel.send("seed", number)
        return channel, greeting

    def close(self) -> None:
        for template in self._templates.values():
            self.host.spared.discard(template.pid)
            self._end(template)
        self._templates.clear()

    def _template(self, calling: Calling, start: Start, traced: bool) -> _Interpreter:
        if (start, traced) not in self._templates:
            self._keep(self._prepare(calling, traced=traced, imports=start is Start.FORKED), start, traced=traced)
        return self._templates[start, traced]

    def _keep(self, template: _Interpreter, start: Start, *, traced: bool) -> None:
        self._templates[start, traced] = template
        self.host.spared.add(template.pid)

    def _fork(self, template: _Interpreter) -> tuple[Channel, Greeting]:
        channel = Channel()
        template.channel.hand_over("spawn", channel)
        try:
            greeting = Greeting(*self._answer(channel))
        except BaseException:
            channel.close()
            raise
        self.host.reapers[greeting.pid] = partial(self._ask, template, "reap")
        return channel, greeting

    def _store(self, pickled: bytes) -> str:
        if not pickled:
            return ""
        with tempfile.NamedTemporaryFile(dir=self.sandbox.scratch, delete=False) as file:
            file.write(pickled)
        return file.name

    def _prepare(self, calling: Calling, *, traced: bool, imports: bool) -> _Interpreter:
        interpreter = self._launch(traced=traced)
        try:
            filters_first = self.has_threads or not imports
            if not traced:
                # A filter costs each worker as much as its fork. This one lets no signal pass, not even a worker's
                # to itself, and a lock that minds is run again with the tracer.
                self._confine(interpreter, seccomp.signal_guard_filter())
            elif not filters_first:
                self._confine(interpreter, seccomp.signal_trace_filter())
            if imports and not filters_first:
                self._import(interpreter, calling.late_imports)
            if traced:
                self._confine(interpreter, seccomp.trace_filter(sends=self._traces_sends))
            if imports and filters_first:
                self._import(interpreter, calling.late_imports)
        except BaseException:
            self._end(interpreter)
            raise
        return interpreter

    def _launch(self, *, traced: bool) -> _Interpreter:
        channel = Channel()
        gate, opener = os.pipe()
        environment = {"PYTHONUSERBASE": site.getuserbase(), **os.environ, **self.sandbox.environment()}
        environment |= self._environment
        os.chdir(self.sandbox.locks)
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _GATE, "sh", sys.executable, "-P", "-c", _BOOT, PACKAGE_PARENT],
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
                self.host.tracer.seize(pid)
        except OSError as error:
            self.host.denial = f"ptrace: {error.strerror}"
        os.close(opener)
        return _Interpreter(pid, channel)

    def _end(self, interpreter: _Interpreter) -> None:
        interpreter.channel.close()
        with suppress(ProcessLookupError):
            os.kill(interpreter.pid, signal.SIGKILL)

    def _confine(self, interpreter: _Interpreter, program: bytes) -> None:
        if not self.host.denial:
            self.host.denial = self._ask(interpreter, "confine", program)

    def _import(
        self, interpreter: _Interpreter, late_imports: tuple[str, ...], *, first: bool = False
    ) -> dict[str, Any]:
        facts: dict[str, Any] = self._ask(
            interpreter, "load", {**self._request, "first": first, "imports": late_imports}
        )
        if "error" in facts:
            raise StartError(facts["error"], facts.get("missing"))
        return facts

    def _configure(self, interpreter: _Interpreter, calling: Calling, traced: bool, lines: bool) -> None:
        if interpreter.setup == (calling, lines):
            return
        interpreter.setup, recipe = (calling, lines), calling.recipe
        parts = {"call": recipe.call, "acquire": recipe.acquire, "release": recipe.release, "work": recipe.work}
        setup: dict[str, object] = {
            **{part: code and compile(code, f"<{part}>", "eval") for part, code in parts.items()},
            "exits": recipe.release == BY_EXITING,
            "reusable": recipe.reusable,
            "busy": recipe.busy,
            "busy_was_learned": calling.busy_was_learned,
            "none_is_busy": recipe.none_is_busy,
            "request": self._request,
            "folder": self.sandbox.locks,
            "lines": lines,
            "imports": calling.late_imports,
        }
        if not traced:
            setup["guard"] = seccomp.signal_guard_filter() if self.host.denial else b"", seccomp.OWN_PID_PLACEHOLDER
        self._ask(interpreter, "configure", setup)

    def _ask(self, interpreter: _Interpreter, *order: object) -> Any:
        interpreter.channel.send(*order)
        return self._answer(interpreter.channel)

    def _answer(self, channel: Channel) -> Any:
        service = self.service
        give_up = time.monotonic() + self.import_patience
        watched = [channel.descriptor, *self.host.tracer.descriptors()]
        while True:
            ready = self.host.wait([*watched, *(service.descriptors() if service else ())], _SECONDS_BETWEEN_LOOKS)
            if channel.descriptor in ready:
                break
            if service:
                service.pump(ready)
            self.host.tracer.drain()
            if time.monotonic() > give_up:
                raise StartError(f"its import did not finish within {self.import_patience:.0f} s")
        received = channel.receive()
        if received is None:
            raise StartError("the process ended while starting or importing it")
        return received[0]
