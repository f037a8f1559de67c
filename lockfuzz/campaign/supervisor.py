"""The process that owns a target's workers: it alone traces and reaps them, and it runs the search."""

import gc
import os
import re
import signal
import traceback
from contextlib import suppress
from typing import Any

from lockfuzz.campaign.fixture import Fixture
from lockfuzz.campaign.messages import Inbox, Request, Stopped, SupervisorLost
from lockfuzz.data.errors import CannotDrive, UsageError

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # a search makes many small objects, and few cycles


class RequestLoop:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.inbox = Inbox(connection)
        self.fixture: Fixture | None = None

    def serve(self) -> None:
        os.setsid()  # Ctrl-C is the caller's to handle
        _keep_descriptors_to_ourselves()
        signal.signal(signal.SIGTERM, _stop)
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            while True:
                request = self.connection.recv()
                self.inbox.news.clear()
                if isinstance(request, Request):  # anything else is news that came too late
                    self._send(*self._do(request))
        except (Stopped, EOFError, ConnectionError):
            pass
        finally:
            self._close_fixture()

    def _do(self, request: Request) -> tuple[str, object]:
        os.environ.clear()
        os.environ.update({name: value for name, value in request.environment.items() if not _is_ambient(name)})
        if self.fixture and not (
            request.keep_fixture
            and (self.fixture.target, self.fixture.workspace) == (request.target, request.workspace)
        ):
            self._close_fixture()
        try:
            withheld = list(filter(_is_ambient, request.environment))
            self.fixture = self.fixture or Fixture(
                request.target, request.workspace, self.inbox, request.import_patience, withheld
            )
            result = request.function(
                self.fixture, lambda progress: self._send("progress", progress), *request.arguments
            )
        except Exception as error:
            self._close_fixture()
            return "error", _for_the_caller(error)
        if not request.keep_fixture:
            self._close_fixture()
        return "result", result

    def _send(self, kind: str, value: object) -> None:
        try:
            self.connection.send((kind, value))
        except OSError:
            raise Stopped from None

    def _close_fixture(self) -> None:
        fixture, self.fixture = self.fixture, None
        if fixture:
            fixture.close()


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
    if isinstance(error, CannotDrive):
        return error
    if isinstance(error, UsageError):
        return UsageError(str(error).encode(errors="backslashreplace").decode())
    if isinstance(error, OSError | MemoryError):
        return SupervisorLost(f"the run could not go on: {error}")
    return SupervisorLost(f"lockfuzz itself failed:\n{traceback.format_exc()}")


def _is_ambient(variable: str) -> bool:
    """Neither we nor a target may end up on a database that nobody named for this run."""
    return variable == "DATABASE_URL" or re.fullmatch("PG[A-Z]+", variable) is not None
