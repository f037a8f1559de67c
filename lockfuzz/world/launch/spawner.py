"""Spawns Python interpreters, confines them, and gives them orders until they become templates or workers."""

import os
import resource
import signal
import site
import struct
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lockfuzz.data.errors import UsageError
from lockfuzz.worker import CHANNELS, TRACEBACK_DESCRIPTOR
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import notifications, ptrace, seccomp
from lockfuzz.world.kernel.numbers import NUMBERS
from lockfuzz.world.kernel.requirements import TRACING_HELP, is_at_least
from lockfuzz.world.sandbox.sandbox import LARGEST_FILE
from lockfuzz.world.service import Service
from lockfuzz.world.state.channel import AnyChannel, Channel

_SECONDS_BETWEEN_LOOKS = 0.5  # How often an import's time limit is checked.
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: LARGEST_FILE, resource.RLIMIT_DATA: 2**31}
_BOOT = "import sys; sys.path.insert(0, sys.argv.pop()); from lockfuzz.worker.serve import main; main()"
# This shell script waits for its input to close before it runs Python, so that the tracer can attach first.
_GATE = 'read -r _; exec "$@" </dev/null'


class StartError(UsageError):
    """The target could not be started, imported or prepared.

    `missing` names a module that was not found, and `needs` is the server that the target was seen to declare.
    """

    def __init__(self, message: str, missing: str | None = None, needs: str = "") -> None:
        super().__init__(message)
        self.missing, self.needs = missing, needs


@dataclass(eq=False)
class Interpreter:
    pid: int
    channel: Channel
    setup: object = None  # The settings for calling the target that it last got, which are not sent again.

    def end(self) -> None:
        self.channel.close()
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


class Spawner:
    def __init__(
        self, host: Host, service: Service | None, environment: dict[str, str], patience: float, package_parent: str
    ) -> None:
        """`patience` is the time limit for an import, in seconds. The import may use the `service`."""
        self.host, self.sandbox, self.service = host, host.sandbox, service
        self._environment, self._patience, self._package_parent = environment, patience, package_parent

    def launch(self) -> Interpreter:
        """If the tracer cannot attach to the new interpreter, the reason is stored in `host.denial`."""
        channel = Channel()
        gate, opener = os.pipe()
        environment = {"PYTHONUSERBASE": site.getuserbase(), **os.environ, **self.sandbox.environment()}
        environment |= self._environment
        traceback_file = self.host.guard.source_lines.traceback_file
        appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        os.chdir(self.sandbox.locks if os.path.isdir(self.sandbox.locks) else self.sandbox.scratch)
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _GATE, "sh", sys.executable, "-P", "-c", _BOOT, self._package_parent],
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
            if self.host.can_trace:
                self.host.tracer.seize(pid)
        except OSError as error:
            self.host.denial = f"ptrace: {error.strerror}"
        os.close(opener)
        return Interpreter(pid, channel)

    def confine(self, interpreter: Interpreter, program: bytes) -> None:
        """Installs a seccomp filter in a traced interpreter. A failure is recorded in `host.denial`."""
        if not self.host.denial:
            self.host.denial = self.ask(interpreter, "confine", program)

    def launch_without_a_tracer(self, *, has_private_paths: bool) -> Interpreter:
        host = self.host
        self.sandbox.contents.knows_those_in_use = False
        if has_private_paths:
            raise UsageError(
                f"--private needs tracing, which is denied here ({host.denial}). To mend that, {TRACING_HELP}."
            )
        self.guard(interpreter := self.launch())
        if not host.why_unguarded:
            return interpreter
        interpreter.end()  # It may have the filter, although its calls cannot be examined.
        if not host.guard.files.allows(""):
            raise UsageError(
                "this machine gives lockfuzz no way to keep the target from changing your files and servers, so the"
                f" target was not run ({host.denial}; {host.why_unguarded}). To mend that, {TRACING_HELP}."
                " On a machine that you can throw away, --allow / runs it unguarded."
            )
        return self.launch()

    def guard(self, interpreter: Interpreter) -> None:
        """Installs a seccomp filter that lets the supervisor vet each system call that could reach outside the run."""
        host = self.host
        if host.can_trace:
            self.confine(interpreter, seccomp.guard_filter(traced=True, looks=host.guard.files.redirects_any_path))
        elif not host.why_unguarded:
            host.why_unguarded = self._listen_to(interpreter)

    def _listen_to(self, interpreter: Interpreter) -> str:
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

    def ask(self, interpreter: Interpreter, *order: object, doing: str = "import") -> Any:
        interpreter.channel.send(*order)
        return self.answer(interpreter.channel, doing)

    def answer(self, channel: AnyChannel, doing: str = "import") -> Any:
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
        give_up = time.monotonic() + self._patience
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
                    f"its {doing} did not finish within {self._patience:.0f} s. To give it longer, raise --budget"
                )
