"""Starts the workers of one target, either as fresh interpreters or by forking a long-lived template process."""

import os
import resource
import shlex
import signal
import site
import struct
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import RESOURCES
from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import BY_EXITING, Recipe, Target
from lockfuzz.worker import CHANNELS, TRACEBACK_DESCRIPTOR
from lockfuzz.world.driver import DriverChannel
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.imports import watching_import
from lockfuzz.world.kernel import notifications, ptrace, seccomp
from lockfuzz.world.kernel.numbers import NUMBERS
from lockfuzz.world.kernel.requirements import TRACING_HELP, is_at_least
from lockfuzz.world.sandbox import LARGEST_FILE
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import AnyChannel, Channel, Worker

_SECONDS_BETWEEN_LOOKS = 0.5  # While an import runs, its time limit is checked at this interval.
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: LARGEST_FILE, resource.RLIMIT_DATA: 2**31}
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = "import sys; sys.path.insert(0, sys.argv.pop()); from lockfuzz.worker.serve import main; main()"
# This shell script waits for its input to close before it runs Python, so that the tracer can attach first.
_GATE = 'read -r _; exec "$@" </dev/null'


class Start(Enum):
    """How a worker's process is started: by a fork before or after the target's import, or as a new interpreter."""

    FORKED = "forked after the target's import"
    LATE = "forked before the target's import"
    FRESH = "a fresh interpreter"


@dataclass(frozen=True, slots=True)
class Calling:
    """The settings that a worker needs to call the target, such as the code that acquires and releases the lock."""

    recipe: Recipe = field(default_factory=Recipe)
    # If true, the user did not say which exceptions mean that the lock is taken, so lockfuzz guessed them.
    busy_was_learned: bool = False
    late_imports: tuple[str, ...] = ()  # These are the modules that the target imports only when it is called.
    uses_random: bool = False
    exits_quietly: bool = False  # If true, freeing a worker's objects at its exit was seen to make no system call.


class Greeting(NamedTuple):
    """The first message that a new worker thread sends to the supervisor."""

    pid: int
    tid: int
    line_address: int  # This is the address of the buffer in which the thread keeps its current source line, or 0.


class StartError(UsageError):
    """The target could not be started, imported or prepared.

    `missing` names a module that was not found, and `needs` is the server that the target was seen to declare.
    """

    def __init__(self, message: str, missing: str | None = None, needs: str = "") -> None:
        super().__init__(message)
        self.missing, self.needs = missing, needs


@dataclass(eq=False)
class _Interpreter:
    """A Python process from which workers are forked, or a fresh one that has not yet become a worker."""

    pid: int
    channel: Channel
    # These are the settings for calling the target that the process last got. They are not sent again if unchanged.
    setup: object = None


class Launcher:
    def __init__(
        self, host: Host, target: Target, workspace: Workspace, patience: float, service: Service | None = None
    ) -> None:
        """Sets up the launcher without starting a process. `patience` is the time limit for an import, in seconds.

        `service` is a server that was started before the import, so that the import may use it.
        """
        self.service = service
        self._runs_a_command = bool(target.command) and not target.is_a_driver
        self._runs_a_driver = target.is_a_driver
        # If every call runs an external program, no Python state matters, so workers can always be forked instead of
        # started as fresh interpreters.
        self.runs_only_programs = all(each.command for each in (target.routines if target.operations else [target]))
        self._runs_a_race = bool(target.operations)
        self.argv = tuple(shlex.split(target.argv))
        address = service.address if service else host.sandbox.path_for(RESOURCES[0], "", "")
        settings = (each.partition("=") for each in target.env)
        given = {name: value.replace("{path}", address) for name, _, value in settings}
        self._environment = service.environment | given if service else given
        self.host = host
        sandbox = self.sandbox = host.sandbox
        self.import_patience = patience
        self.has_prepare = False
        # This is true if the target reads its process's start time while it is imported. It sees the real time then, so
        # workers must be shown real start times too instead of virtual ones.
        self.keeps_real_start = False
        # If true, a worker in a container imports the target again, in case the import saves the PID or host name. That
        # stops once an import in the same kind of container is seen to read neither.
        self.imports_in_containers = False
        # This says whether importing the target read the PID or the host name. There is one entry for each of the
        # places where it was imported: a separate machine, a container, or a restarted machine.
        self._asks_in_its_import: dict[object, bool] = {}
        self._templates: dict[tuple[Start, bool], _Interpreter] = {}
        # This is true if importing the target starts threads. The seccomp filter must then be installed before the
        # import, so that they inherit it.
        self.has_threads = False
        self._has_a_server = bool(target.needs)
        self.allows_a_server = bool(target.allow)
        self._has_private_paths = bool(target.private)
        self._request = {
            **self._source_of(target),
            "operations": [self._source_of(each) for each in target.operations],
            "prepare": target.prepare and self._source_of(target.prepare),
            "observe": target.observe and self._source_of(target.observe),
            "ready": target.ready,
            "setup": target.setup,
            "argv": self.argv,
            "sys_path": list(workspace.sys_path),
            "is_a_driver": target.is_a_driver,
            "working_folder": workspace.working_folder,
            "scratch": sandbox.scratch,
            "first": False,
        }

    def load(self) -> dict[str, Any]:
        """Imports the target in a new process, from which workers will be forked. Returns facts about the target."""
        first = self._launch(traced=not self.host.denial)
        self._confine(first, seccomp.guard_filter(traced=True, looks=True))
        self.host.denial = self.host.denial or ptrace.why_unreadable(first.pid)
        if self.host.denial:  # This first attempt may have revealed that tracing is denied.
            self._end(first)
            first = self._launch_without_a_tracer()
        with watching_import(self.host, first.pid) as seen:
            facts = self._import(first, (), first=True)
        self.keeps_real_start = seen.reads_own_start
        self._has_a_server |= "needs" in facts["declared"]
        self.has_threads = facts["has_threads"]
        self._confine(first, self._trace_filter())
        self._keep(first, Start.FORKED, traced=not self.host.denial)
        self.sandbox.remember()
        self.has_prepare = facts["has_prepare"] and not self._has_a_server
        if self.has_prepare:
            self.prepare()
            self.sandbox.note_prepared()
        return facts

    def prepare(self) -> None:
        """Runs the target's `prepare` in the process from which workers are forked, to create a schedule's files."""
        first = next(iter(self._templates.values()))
        paths = [self.sandbox.path_for(name, "", "") for name in RESOURCES]
        if error := self._ask(first, "prepare", paths, self.sandbox.locks):
            raise StartError(f"its prepare {self.host.shareable(error)}")

    def prepare_once(self, service: Service | None, *, as_given: bool) -> None:
        """Runs --prepare, or else the target's `prepare`, in its own process, whose connections no worker inherits."""
        if service:
            service.before_preparing()
        self.service = service
        address = service.address if service else self.sandbox.path_for(RESOURCES[0], "", "")
        interpreter = self._launch(traced=not self.host.denial)
        try:
            self._guard(interpreter, traced=not self.host.denial)
            self._import(interpreter, ())
            if as_given:
                error = self._ask(interpreter, "prepare_as_given", address, self.sandbox.locks, doing="prepare")
            else:
                error = self._have_it_prepare(interpreter, address)
            if error:
                raise StartError(f"its prepare {self.host.shareable(error)}")
        finally:
            self._end(interpreter)

    def _have_it_prepare(self, interpreter: _Interpreter, address: str) -> Any:
        """Runs the target's `prepare`, and returns any error message.

        If the target is a driver program, the interpreter first replaces itself with that program.
        """
        if not self._runs_a_driver:
            return self._ask(interpreter, "prepare", [address], self.sandbox.locks, doing="prepare")
        worker = Worker("", self.sandbox.locks, interpreter.pid)
        with closing(DriverChannel(self.host, worker, interpreter.channel)) as driver:
            driver.send("prepare", address)
            try:
                while (complaint := self._answer(driver, "prepare")) is None:
                    pass
            except StartError as error:
                raise StartError(driver.with_output(f"{error}.")) from None
        return complaint and f"fails: {complaint}"

    def start_worker(
        self, calling: Calling, start: Start, number: int, worker: Worker, *, traced: bool, lines: bool
    ) -> tuple[AnyChannel, Greeting]:
        """Starts a worker's process, and returns its channel and its first message.

        `number` is the seed for the worker's `random` module. With `lines`, the worker keeps track of its source line.
        """
        host_name = worker.container.host_name if worker.container else ""
        container = (seccomp.identity_filter(), host_name) if worker.has_another_identity else None
        if self.runs_only_programs:
            start, lines = Start.FORKED, lines and not self._runs_a_driver
        elif container and start is Start.FORKED and self._imports_anew(worker):
            start = Start.LATE
        if start is not Start.FORKED or (start, traced) not in self._templates:
            self.host.shared_clock.allow(0)  # An import runs in real time, so it must not read the virtual clock.
        if start is Start.FRESH:
            fresh = self._start_interpreter(calling, traced=traced, imports=not container)
            self._configure(fresh, calling, traced, lines)
            channel, greeting = fresh.channel, Greeting(*self._ask(fresh, "begin", container))
        else:
            template = self._template(calling, start, traced)
            self._configure(template, calling, traced, lines)
            channel, greeting = self._fork(template, container)
        if container and start is not Start.FORKED:
            self._asks_in_its_import[self._kind_of_identity(worker)] = worker.has_asked_in_its_import
        worker.runs_programs = self.runs_only_programs
        worker.lives_for_one_hold = calling.recipe.release == BY_EXITING
        worker.runs_a_command, worker.runs_a_race = self._runs_a_command, self._runs_a_race
        if self._runs_a_driver:
            worker.folder = str(self._request["working_folder"])
            return DriverChannel(self.host, worker, channel), greeting
        if calling.uses_random:
            channel.send("seed", number)
        return channel, greeting

    def _imports_anew(self, worker: Worker) -> bool:
        """Returns whether a worker must import the target again, so that the import sees its new PID or host name.

        This concerns workers in a container or on a restarted machine.
        """
        return self.imports_in_containers and self._asks_in_its_import.get(self._kind_of_identity(worker), True)

    def _kind_of_identity(self, worker: Worker) -> object:
        """Returns where the worker seems to run: True on a separate machine, False in a container, otherwise None."""
        return worker.container and worker.container.is_a_machine

    def close(self) -> None:
        for template in self._templates.values():
            self.host.spared.discard(template.pid)
            self._end(template)
        self._templates.clear()

    def _template(self, calling: Calling, start: Start, traced: bool) -> _Interpreter:
        if (start, traced) not in self._templates:
            self._keep(
                self._start_interpreter(calling, traced=traced, imports=start is Start.FORKED), start, traced=traced
            )
        return self._templates[start, traced]

    def _keep(self, template: _Interpreter, start: Start, *, traced: bool) -> None:
        self._templates[start, traced] = template
        self.host.spared.add(template.pid)

    def _fork(self, template: _Interpreter, container: tuple[bytes, str] | None) -> tuple[Channel, Greeting]:
        channel = Channel()
        template.channel.hand_over(channel, "spawn", container)
        try:
            greeting = Greeting(*self._answer(channel))
        except BaseException:
            channel.close()
            raise
        self.host.reapers[greeting.pid] = partial(self._ask, template, "reap")
        return channel, greeting

    def _source_of(self, target: Target) -> dict[str, str]:
        """Returns what a worker needs to find the target: its source, its command, or the path of its pickle."""
        return {"source": target.source, "command": target.command, "pickle": self._store(target.pickled)}

    def _store(self, pickled: bytes) -> str:
        if not pickled:
            return ""
        with tempfile.NamedTemporaryFile(dir=self.sandbox.scratch, delete=False) as file:
            file.write(pickled)
        return file.name

    def _start_interpreter(self, calling: Calling, *, traced: bool, imports: bool) -> _Interpreter:
        """Starts an interpreter and installs its seccomp filters. With `imports`, it also imports the target."""
        interpreter = self._launch(traced=traced)
        try:
            # The seccomp filter that traces the lock's system calls is normally installed after the target's import. If
            # the import starts threads, it is installed first so that they inherit it.
            filters_first = self.has_threads or not imports
            if not (traced and filters_first):
                self._guard(interpreter, traced=traced)
            if imports and not filters_first:
                self._import(interpreter, calling.late_imports)
            if traced:
                self._confine(interpreter, self._trace_filter())
            if imports and filters_first:
                self._import(interpreter, calling.late_imports)
        except BaseException:
            self._end(interpreter)
            raise
        return interpreter

    def can_do_without_tracer(self) -> bool:
        """Returns whether this machine can confine a process to the sandbox without tracing the process."""
        if self.host.why_unguarded is None:
            probe = self._launch(traced=False)
            self._guard(probe, traced=False)
            self._end(probe)
        return not self.host.why_unguarded

    def _launch_without_a_tracer(self) -> _Interpreter:
        host = self.host
        host.guard.can_trace = False
        if self._has_private_paths:
            raise UsageError(
                f"--private needs tracing, which is denied here ({host.denial}). To mend that, {TRACING_HELP}."
            )
        if not self.can_do_without_tracer() and not host.guard.files.allows(""):
            raise UsageError(
                "this machine gives lockfuzz no way to keep the target from changing your files and servers, so the"
                f" target was not run ({host.denial}; {host.why_unguarded}). To mend that, {TRACING_HELP}."
                " On a machine that you can throw away, --allow / runs it unguarded."
            )
        interpreter = self._launch(traced=False)
        self._guard(interpreter, traced=False)
        return interpreter

    def _guard(self, interpreter: _Interpreter, *, traced: bool) -> None:
        """Installs a seccomp filter that lets the supervisor vet each system call that could reach outside the run."""
        host = self.host
        if traced:
            self._confine(interpreter, seccomp.guard_filter(traced=True, looks=host.guard.files.redirects_any_path))
        elif not host.why_unguarded:
            host.why_unguarded = self._listen_to(interpreter)

    def _listen_to(self, interpreter: _Interpreter) -> str:
        """Makes an untraced interpreter send seccomp notifications to the host. Returns why that failed, or ""."""
        if ptrace.MACHINE not in NUMBERS or not is_at_least(notifications.OLDEST_KERNEL):
            return "this kernel has no seccomp notifications"
        program, number = seccomp.guard_filter(traced=False), NUMBERS[ptrace.MACHINE]["seccomp"]
        interpreter.channel.send("confine_untraced", program, number)
        self._wait_for(interpreter.channel)
        error, listeners = interpreter.channel.receive_descriptors()
        for listener in listeners:
            self.host.notifications.listen_to(listener)
        try:
            ptrace.read(interpreter.pid, 0, 1)
        except PermissionError:
            return "the workers' memory may not be read"
        return str(error)

    def _trace_filter(self) -> bytes:
        return seccomp.trace_filter(sends=self._has_a_server or self.allows_a_server)

    def _launch(self, *, traced: bool) -> _Interpreter:
        """Spawns a Python interpreter that waits for the supervisor's commands.

        If the tracer cannot attach to it, the reason is stored in `host.denial`.
        """
        channel = Channel()
        gate, opener = os.pipe()
        environment = {"PYTHONUSERBASE": site.getuserbase(), **os.environ, **self.sandbox.environment()}
        environment |= self._environment
        traceback_file = self.host.guard.source_lines.traceback_file
        appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        os.chdir(self.sandbox.locks if os.path.isdir(self.sandbox.locks) else self.sandbox.scratch)
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _GATE, "sh", sys.executable, "-P", "-c", _BOOT, PACKAGE_PARENT],
            environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, gate, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
                (os.POSIX_SPAWN_DUP2, channel.far_end.fileno(), CHANNELS[0]),
                (os.POSIX_SPAWN_OPEN, TRACEBACK_DESCRIPTOR, traceback_file, appending, 0o600),
            ],
            setpgroup=0,
            setsigmask=[],
            setsigdef=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP],
        )
        os.chdir("/")
        channel.far_end.close()
        os.close(gate)
        for limit, most in _LIMITS.items():
            # Some builds of Python lack `resource.prlimit`. The call fails if the hard limit is lower already.
            ptrace.libc.prlimit(pid, limit, struct.pack("QQ", most, most), None)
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
        """Installs a seccomp filter in a traced interpreter. A failure is recorded in `host.denial`."""
        if not self.host.denial:
            self.host.denial = self._ask(interpreter, "confine", program)

    def _import(
        self, interpreter: _Interpreter, late_imports: tuple[str, ...], *, first: bool = False
    ) -> dict[str, Any]:
        facts: dict[str, Any] = self._ask(
            interpreter, "load", {**self._request, "first": first, "imports": late_imports}
        )
        if "error" in facts:
            raise StartError(self.host.shareable(facts["error"]), facts.get("missing"), facts.get("needs", ""))
        return facts

    def _configure(self, interpreter: _Interpreter, calling: Calling, traced: bool, lines: bool) -> None:
        """Sends a Python process the settings for calling the target, unless it already has the same ones."""
        if interpreter.setup == (calling, lines):
            return
        interpreter.setup, recipe = (calling, lines), calling.recipe
        parts = {"call": recipe.call, "acquire": recipe.acquire, "release": recipe.release, "work": recipe.work}
        parts["exit"] = recipe.release_after_an_error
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
            "exits_quietly": calling.exits_quietly,
            "imports": calling.late_imports,
            "untraced": not traced,
        }
        self._ask(interpreter, "configure", setup, interpreter in self._templates.values())

    def _ask(self, interpreter: _Interpreter, *order: object, doing: str = "import") -> Any:
        interpreter.channel.send(*order)
        return self._answer(interpreter.channel, doing)

    def _answer(self, channel: AnyChannel, doing: str = "import") -> Any:
        self._wait_for(channel, doing)
        received = channel.receive()
        self.host.guard.refusals.end_the_run_if_any()
        if received is None:
            raise StartError(
                "the process ended while it was starting or importing the target"
                if doing == "import"
                else f"the process ended in its {doing}"
            )
        return received[0]

    def _wait_for(self, channel: AnyChannel, doing: str = "import") -> None:
        """Waits until the channel is readable, serving the tracer and the server meanwhile. Raises on a timeout."""
        service = self.service
        give_up = time.monotonic() + self.import_patience
        watched = [channel.descriptor, *self.host.tracer.descriptors()]
        while True:
            ready = self.host.wait([*watched, *(service.descriptors() if service else ())], _SECONDS_BETWEEN_LOOKS)
            if channel.descriptor in ready:
                return
            if service:
                service.pump(ready)
            self.host.tracer.drain()
            if time.monotonic() > give_up:
                self.host.guard.refusals.end_the_run_if_any()
                raise StartError(
                    f"its {doing} did not finish within {self.import_patience:.0f} s. To give it longer, raise --budget"
                )
