"""The process that owns a target's workers: it alone traces and reaps them, and it runs the search.

The caller may have threads, signal handlers and Hypothesis settings of its own, and none of that is
touched. Whatever ends the caller closes the pipe between the two, and the supervisor then cleans up.
"""

import gc
import os
import re
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import multiprocess
from multiprocess import resource_tracker

from .errors import CannotDrive, UsageError
from .settings import Place
from .target import Target

_SECONDS_TO_CLEAN_UP = 20
_STARTING = threading.Lock()


class SupervisorLost(Exception):
    """It died, or the machine ran out of something. Nothing can be said of the target."""


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]  # called with a bench, a way to report progress, and the arguments
    target: Target
    place: Place
    arguments: tuple[Any, ...] = ()
    import_patience: float = 60.0
    keep_bench: bool = False  # share the target's import with neighbouring jobs that also say so
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class Supervisor:
    def __init__(self) -> None:
        context = multiprocess.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.is_working = False
        self._process = context.Process(target=_serve, args=(far_end,), daemon=True)
        resource_tracker.ensure_running()
        # Without a main module to see, spawn does not run the user's script a second time.
        with _STARTING:
            main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main
                far_end.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(self, job: Job) -> None:
        self.is_working = True
        self.tell(job)

    def tell(self, message: object) -> None:
        with suppress(OSError):  # the next receive will say so
            self.connection.send(message)

    def receive(self) -> Any:
        """Progress, or the job's result, after which `is_working` is false."""
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            self.close()
            raise SupervisorLost(f"the supervisor process ended with status {self._process.exitcode}") from None
        self.is_working = kind == "progress"
        if kind == "error":
            raise value
        return value

    def run(self, job: Job) -> Any:
        self.start(job)
        while True:
            value = self.receive()
            if not self.is_working:
                return value

    def close(self) -> None:
        self.connection.close()
        self._process.join(_SECONDS_TO_CLEAN_UP)
        if self._process.is_alive():
            self._process.kill()
            self._process.join()


class Pool:
    """Supervisors end with their job, unless a pytest session keeps one for its next test."""

    def __init__(self) -> None:
        self.keeps = False
        self._idle: list[Supervisor] = []

    @contextmanager
    def lease(self) -> Iterator[Supervisor]:
        supervisor = self._idle.pop() if self._idle else Supervisor()
        try:
            yield supervisor
        finally:
            if self.keeps and not self._idle and not supervisor.is_working and not supervisor.connection.closed:
                self._idle.append(supervisor)
            else:
                supervisor.close()

    def close(self) -> None:
        self.keeps = False
        while self._idle:
            self._idle.pop().close()


POOL = Pool()


def _serve(connection: Any) -> None:
    from .bench import Bench
    from .world.stage import Controller, Stopped

    bench: Bench | None = None

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Stopped

    def send(kind: str, value: object) -> None:
        try:
            connection.send((kind, value))
        except OSError:
            raise Stopped from None

    def close_bench() -> None:
        nonlocal bench
        old, bench = bench, None
        if old:
            old.close()

    gc.set_threshold(20_000)  # a search makes many small objects, and few cycles
    os.setsid()  # Ctrl-C is the caller's to handle
    os.set_inheritable(connection.fileno(), False)
    _keep_descriptors_to_ourselves()
    signal.signal(signal.SIGTERM, stop)
    controller = Controller(connection)
    try:
        while True:
            job = connection.recv()
            controller.news.clear()
            if not isinstance(job, Job):  # news that came too late
                continue
            os.environ.clear()
            os.environ.update({name: value for name, value in job.environment.items() if not _is_ambient(name)})
            if bench and not (job.keep_bench and (bench.target, bench.place) == (job.target, job.place)):
                close_bench()
            try:
                bench = bench or Bench(job.target, job.place, controller, job.import_patience)
                answer = (
                    "result",
                    job.function(bench, lambda progress: send("progress", progress), *job.arguments),
                )
            except Exception as error:
                answer = "error", _for_the_caller(error)
            if bench and (answer[0] == "error" or not job.keep_bench):
                close_bench()
            send(*answer)
    except (Stopped, EOFError, ConnectionError):
        pass
    finally:
        close_bench()


def _keep_descriptors_to_ourselves() -> None:
    """A worker that inherited one of spawn's pipes would hide our death from the caller."""
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            with suppress(OSError):
                os.set_inheritable(int(name), False)


def _for_the_caller(error: Exception) -> Exception:
    if isinstance(error, UsageError):
        return (CannotDrive if isinstance(error, CannotDrive) else UsageError)(str(error))
    if isinstance(error, OSError | MemoryError):
        return SupervisorLost(f"the run could not go on: {error}")
    return SupervisorLost(f"lockfuzz itself failed:\n{traceback.format_exc()}")


def _is_ambient(variable: str) -> bool:
    """Neither we nor a target may end up on a database that nobody named for this run."""
    return variable == "DATABASE_URL" or re.fullmatch("PG[A-Z]+", variable) is not None
