"""The caller's handle on a supervisor process.

The caller may have threads, signal handlers and Hypothesis settings of its own, and none of that is
touched. Whatever ends the caller closes the pipe between the two, and the supervisor then cleans up.
"""

import signal
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import multiprocess
from multiprocess import resource_tracker

from lockfuzz.campaign.messages import Request, SupervisorLost

_SECONDS_TO_CLEAN_UP = 20
_STARTING = threading.Lock()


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

    def start(self, request: Request) -> None:
        self.is_working = True
        self.tell(request)

    def tell(self, message: object) -> None:
        with suppress(OSError):  # the next receive will say so
            self.connection.send(message)

    def receive(self) -> Any:
        """Progress, or the request's result, after which `is_working` is false."""
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            self.close()
            raise SupervisorLost(f"the supervisor process ended with status {self._process.exitcode}") from None
        self.is_working = kind == "progress"
        if kind == "error":
            raise value
        return value

    def run(self, request: Request) -> Any:
        self.start(request)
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
    """Supervisors end with their request, unless a pytest session keeps one for its next test."""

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
    from lockfuzz.campaign.supervisor import RequestLoop

    RequestLoop(connection).serve()
