"""Starts supervisor processes, and lets the caller (the command line or a test) talk to them.

The search runs in a separate process so that the caller's own threads, signal handlers and Hypothesis settings are not
touched. However the caller ends, the pipe between the two closes, and the supervisor then cleans up.
"""

import pickle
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
from lockfuzz.campaign.supervisor import serve

_SECONDS_TO_CLEAN_UP = 20
_MOST_IDLE = 4
_STARTING = threading.Lock()


class Supervisor:
    """The caller's handle on one supervisor process, which carries out one request at a time."""

    def __init__(self) -> None:
        # A fork would show the user's command line in /proc, where a lock that looks for its rivals would find it.
        context = multiprocess.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.is_working = False
        self._process = context.Process(target=serve, args=(far_end,), daemon=True)
        resource_tracker.ensure_running()  # Starting it unblocks signals, so that must not happen below.
        # The main module is hidden while the process starts, so that `spawn` does not run the user's script again.
        with _STARTING:
            main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main
                far_end.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(self, request: Request) -> None:
        self.is_working = True
        with suppress(OSError):  # If the supervisor has died, the next `receive` will report that.
            self.connection.send(request)

    def tell(self, order: object) -> None:
        """An order is plain data, for which `pickle` is many times faster than the connection's own `dill`."""
        with suppress(OSError):
            self.connection.send_bytes(pickle.dumps(order))

    def receive(self) -> Any:
        """Returns a progress report or the final result, or raises the error that the supervisor has sent."""
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            self.close()
            raise SupervisorLost(f"the supervisor process ended with status {self._process.exitcode}") from None
        self.is_working = kind == "progress"
        if kind == "error":
            raise value
        return value

    def close(self) -> None:
        self.connection.close()
        self._process.join(_SECONDS_TO_CLEAN_UP)
        if self._process.is_alive():
            self._process.kill()
            self._process.join()


class Pool:
    """Lends out supervisor processes. Each is shut down after use, except that a few are kept if `keeps` is true."""

    def __init__(self) -> None:
        self.keeps = False  # A pytest session sets this to keep idle supervisors for its next test.
        self._idle: list[Supervisor] = []

    @contextmanager
    def lease(self) -> Iterator[Supervisor]:
        supervisor = self._idle.pop() if self._idle else Supervisor()
        try:
            yield supervisor
        finally:
            has_room = self.keeps and len(self._idle) < _MOST_IDLE
            if has_room and not supervisor.is_working and not supervisor.connection.closed:
                self._idle.append(supervisor)
            else:
                supervisor.close()

    def close(self) -> None:
        self.keeps = False
        while self._idle:
            self._idle.pop().close()


POOL = Pool()
