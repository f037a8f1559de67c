"""What a supervisor process does from its start to its end: job after job, each on a bench."""

import gc
import os
import re
import signal
import traceback
from contextlib import suppress
from typing import Any

from .bench import Bench
from .errors import CannotDrive, UsageError
from .supervisor import Job, SupervisorLost
from .world.stage import Controller, Stopped


class Server:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.controller = Controller(connection)
        self.bench: Bench | None = None

    def serve(self) -> None:
        os.setsid()  # Ctrl-C is the caller's to handle
        _keep_descriptors_to_ourselves()
        signal.signal(signal.SIGTERM, _stop)
        gc.set_threshold(20_000)  # a search makes many small objects, and few cycles
        try:
            while True:
                job = self.connection.recv()
                self.controller.news.clear()
                if isinstance(job, Job):  # anything else is news that came too late
                    self._send(*self._do(job))
        except (Stopped, EOFError, ConnectionError):
            pass
        finally:
            self._close_bench()

    def _do(self, job: Job) -> tuple[str, object]:
        os.environ.clear()
        os.environ.update({name: value for name, value in job.environment.items() if not _is_ambient(name)})
        if self.bench and not (job.keep_bench and (self.bench.target, self.bench.place) == (job.target, job.place)):
            self._close_bench()
        try:
            self.bench = self.bench or Bench(job.target, job.place, self.controller, job.import_patience)
            result = job.function(self.bench, lambda progress: self._send("progress", progress), *job.arguments)
        except Exception as error:
            self._close_bench()
            return "error", _for_the_caller(error)
        if not job.keep_bench:
            self._close_bench()
        return "result", result

    def _send(self, kind: str, value: object) -> None:
        try:
            self.connection.send((kind, value))
        except OSError:
            raise Stopped from None

    def _close_bench(self) -> None:
        bench, self.bench = self.bench, None
        if bench:
            bench.close()


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Stopped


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
