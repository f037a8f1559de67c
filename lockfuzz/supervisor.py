"""The process that owns a target's workers: it alone traces and reaps them, and it runs the search.

The caller may have threads, signal handlers and Hypothesis settings of its own, and none of that is
touched. Whatever ends the caller closes the pipe between the two, and the supervisor then cleans up.
"""

import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import multiprocess
from multiprocess import resource_tracker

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
    from .serving import Server  # here, so that the caller never imports the engine for it

    Server(connection).serve()
