"""Starts the workers of one target, either as fresh interpreters or by forking a long-lived template process."""

import shlex
import tempfile
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lockfuzz.data.history import RESOURCES
from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import BY_EXITING, Recipe, Target
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.imports import watching_import
from lockfuzz.world.kernel import ptrace, seccomp
from lockfuzz.world.launch.driver import DriverChannel
from lockfuzz.world.launch.spawner import Interpreter, Spawner, StartError
from lockfuzz.world.service import Service
from lockfuzz.world.state.channel import AnyChannel, Channel
from lockfuzz.world.state.tasks import Runs, Worker

PACKAGE_PARENT = str(Path(__file__).absolute().parents[3])


class Start(Enum):
    FORKED = "forked after the target's import"
    LATE = "forked before the target's import"
    FRESH = "a fresh interpreter"


@dataclass(frozen=True, slots=True)
class Calling:
    """What a worker needs to know to call the target."""

    recipe: Recipe = field(default_factory=Recipe)
    busy_was_learned: bool = False  # The user did not say which exceptions mean that the lock is taken.
    late_imports: tuple[str, ...] = ()  # The modules that the target imports only when it is called.
    exits_quietly: bool = False  # Freeing a worker's objects at its exit was seen to make no system call.


class Greeting(NamedTuple):
    """The first message that a new worker thread sends to the supervisor."""

    pid: int
    tid: int
    line_address: int  # Of the buffer in which the thread keeps its current source line, or 0.


class Launcher:
    def __init__(
        self, host: Host, target: Target, workspace: Workspace, patience: float, service: Service | None = None
    ) -> None:
        self.host = host
        sandbox = self.sandbox = host.sandbox
        address = service.address if service else sandbox.path_for(RESOURCES[0], "", "")
        settings = (each.partition("=") for each in target.env)
        given = {name: value.replace("{path}", address) for name, _, value in settings}
        environment = service.environment | given if service else given
        self.spawner = Spawner(host, service, environment, patience, PACKAGE_PARENT)
        self.runs = Runs(
            programs=all(each.command for each in (target.routines if target.operations else [target])),
            a_command=bool(target.command) and not target.is_a_driver,
            a_driver=target.is_a_driver,
            a_race=bool(target.operations),
        )
        self.argv = tuple(shlex.split(target.argv))
        self.has_prepare = False
        # An import that reads its process's start time sees the real one, so workers must be shown real ones too.
        self.keeps_real_start = False
        # If true, a worker with another identity imports the target again, in case the import saves the PID or host
        # name. That stops once an import in the same kind of place is seen to read neither.
        self.imports_in_containers = False
        self._asks_in_its_import: dict[object, bool] = {}
        self._templates: dict[Start, Interpreter] = {}
        self.has_threads = False  # True if importing the target starts threads.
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
        first = self.spawner.launch()
        self.spawner.confine(first, seccomp.guard_filter(traced=True, looks=True))
        self.host.denial = self.host.denial or ptrace.why_unreadable(first.pid)
        if self.host.denial:  # This first attempt may have revealed that tracing is denied.
            first.end()
            first = self.spawner.launch_without_a_tracer(has_private_paths=self._has_private_paths)
        with watching_import(self.host, first.pid) as seen:
            facts = self._import(first, (), first=True)
        self.keeps_real_start = seen.reads_own_start
        self._has_a_server |= "needs" in facts["declared"]
        self.has_threads = facts["has_threads"]
        self.spawner.confine(first, self._trace_filter())
        self._keep(first, Start.FORKED)
        self.sandbox.contents.remember()
        self.has_prepare = facts["has_prepare"] and not self._has_a_server
        if self.has_prepare:
            self.prepare()
            self.sandbox.contents.note_prepared()
        return facts

    def prepare(self) -> None:
        """Runs the target's `prepare` in the process from which workers are forked, to create a schedule's files."""
        first = next(iter(self._templates.values()))
        paths = [self.sandbox.path_for(name, "", "") for name in RESOURCES]
        if error := self.spawner.ask(first, "prepare", paths, self.sandbox.locks):
            raise StartError(f"its prepare {self.host.shareable(error)}")

    def prepare_once(self, service: Service | None, *, as_given: bool) -> None:
        """Runs --prepare, or else the target's `prepare`, in its own process, whose connections no worker inherits."""
        if service:
            service.before_preparing()
        self.spawner.service = service
        address = service.address if service else self.sandbox.path_for(RESOURCES[0], "", "")
        interpreter = self.spawner.launch()
        try:
            self.spawner.guard(interpreter)
            self._import(interpreter, ())
            if as_given:
                error = self.spawner.ask(interpreter, "prepare_as_given", address, self.sandbox.locks, doing="prepare")
            else:
                error = self._have_it_prepare(interpreter, address)
            if error:
                raise StartError(f"its prepare {self.host.shareable(error)}")
        finally:
            interpreter.end()

    def _have_it_prepare(self, interpreter: Interpreter, address: str) -> Any:
        """Returns any error message. For a driver, the interpreter first replaces itself with that program."""
        if not self.runs.a_driver:
            return self.spawner.ask(interpreter, "prepare", [address], self.sandbox.locks, doing="prepare")
        worker = Worker("", self.sandbox.locks, pid=interpreter.pid)
        with closing(DriverChannel(self.host, worker, interpreter.channel)) as driver:
            driver.send("prepare", address)
            try:
                while (complaint := self.spawner.answer(driver, "prepare")) is None:
                    pass
            except StartError as error:
                raise StartError(driver.with_output(f"{error}.")) from None
        return complaint and f"fails: {complaint}"

    def start_worker(
        self, calling: Calling, start: Start, number: int, worker: Worker, *, lines: bool
    ) -> tuple[AnyChannel, Greeting]:
        """Starts a worker's process, and returns its channel and its first message.

        `number` is the seed for the worker's `random` module. With `lines`, the worker keeps track of its source line.
        """
        host_name = worker.container.host_name if worker.container else ""
        container = (seccomp.identity_filter(), host_name) if worker.has_another_identity else None
        place = worker.container and worker.container.is_a_machine  # A machine, a container, or None after a restart.
        if self.runs.programs:  # No Python state matters, so a fork is as good as a fresh interpreter.
            start, lines = Start.FORKED, lines and not self.runs.a_driver
        elif container and start is Start.FORKED and self.imports_in_containers:
            start = Start.LATE if self._asks_in_its_import.get(place, True) else start
        if start is not Start.FORKED or start not in self._templates:
            self.host.shared_clock.allow(0)  # An import runs in real time, so it must not read the virtual clock.
        if start is Start.FRESH:
            fresh = self._start_interpreter(calling, imports=not container)
            self._configure(fresh, calling, lines)
            channel, greeting = fresh.channel, Greeting(*self.spawner.ask(fresh, "begin", container))
        else:
            template = self._template(calling, start)
            self._configure(template, calling, lines)
            channel, greeting = self._fork(template, container)
        if container and start is not Start.FORKED:
            self._asks_in_its_import[place] = worker.has_asked_in_its_import
        worker.runs = replace(self.runs, for_one_hold=True) if calling.recipe.release == BY_EXITING else self.runs
        if self.runs.a_driver:
            worker.folder = str(self._request["working_folder"])
            return DriverChannel(self.host, worker, channel), greeting
        channel.send("seed", number)
        return channel, greeting

    def close(self) -> None:
        for template in self._templates.values():
            self.host.spared.discard(template.pid)
            template.end()
        self._templates.clear()

    def _template(self, calling: Calling, start: Start) -> Interpreter:
        if start not in self._templates:
            self._keep(self._start_interpreter(calling, imports=start is Start.FORKED), start)
        return self._templates[start]

    def _keep(self, template: Interpreter, start: Start) -> None:
        self._templates[start] = template
        self.host.spared.add(template.pid)

    def _fork(self, template: Interpreter, container: tuple[bytes, str] | None) -> tuple[Channel, Greeting]:
        channel = Channel()
        template.channel.hand_over(channel, "spawn", container)
        try:
            greeting = Greeting(*self.spawner.answer(channel))
        except BaseException:
            channel.close()
            raise
        self.host.reapers[greeting.pid] = partial(self.spawner.ask, template, "reap")
        return channel, greeting

    def _source_of(self, target: Target) -> dict[str, str]:
        """Returns what a worker needs to find the target: its source, its command, or the path of its pickle."""
        source = {"source": target.source, "command": target.command, "pickle": ""}
        if target.pickled:
            with tempfile.NamedTemporaryFile(dir=self.sandbox.scratch, delete=False) as file:
                file.write(target.pickled)
            source["pickle"] = file.name
        return source

    def _start_interpreter(self, calling: Calling, *, imports: bool) -> Interpreter:
        """Starts an interpreter and installs its seccomp filters. With `imports`, it also imports the target."""
        interpreter = self.spawner.launch()
        try:
            # If the import starts threads, the filter that traces the lock comes first, so that they inherit it.
            filters_first = self.has_threads or not imports
            if not (self.host.can_trace and filters_first):
                self.spawner.guard(interpreter)
            if imports and not filters_first:
                self._import(interpreter, calling.late_imports)
            self.spawner.confine(interpreter, self._trace_filter())
            if imports and filters_first:
                self._import(interpreter, calling.late_imports)
        except BaseException:
            interpreter.end()
            raise
        return interpreter

    def _trace_filter(self) -> bytes:
        return seccomp.trace_filter(sends=self._has_a_server or self.allows_a_server)

    def _import(
        self, interpreter: Interpreter, late_imports: tuple[str, ...], *, first: bool = False
    ) -> dict[str, Any]:
        facts: dict[str, Any] = self.spawner.ask(
            interpreter, "load", {**self._request, "first": first, "imports": late_imports}
        )
        if "error" in facts:
            raise StartError(self.host.shareable(facts["error"]), facts.get("missing"), facts.get("needs", ""))
        return facts

    def _configure(self, interpreter: Interpreter, calling: Calling, lines: bool) -> None:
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
            "untraced": not self.host.can_trace,
        }
        self.spawner.ask(interpreter, "configure", setup, interpreter in self._templates.values())
