"""The main loop of a supervisor: the process that runs the search, and alone traces and reaps a target's workers."""

import gc
import os
import re
import signal
import traceback
from contextlib import closing, suppress
from functools import partial
from typing import Any, NoReturn

from lockfuzz.campaign.fixture import Fixture
from lockfuzz.campaign.messages import Caller, Request, Stopped, SupervisorLost
from lockfuzz.data.errors import CannotDrive, UsageError

# The garbage collector runs only after this many allocations, because a search makes many small objects and few cycles.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def serve(connection: Any) -> NoReturn:
    """Carries out the caller's requests one at a time, until the caller closes the pipe or sends SIGTERM."""
    os.setsid()  # A new session keeps Ctrl-C away from the supervisor. The caller handles it.
    _keep_descriptors_to_ourselves()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    caller = Caller(connection)
    with suppress(Stopped), closing(_Session(caller)) as session:
        signal.signal(signal.SIGHUP, _stop)
        signal.signal(signal.SIGTERM, _stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        while True:
            caller.send(*session.do(caller.receive()))
    os._exit(0)  # The caller is waiting, and freeing every object of a search takes a while.


class _Session:
    """Keeps a target loaded from one request to the next, if both of them allow that."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._fixture: Fixture | None = None

    def do(self, request: Request) -> tuple[str, object]:
        """Runs one request in the caller's environment. Returns "result" and its value, or "error" and an exception."""
        os.environ.clear()
        os.environ.update({name: value for name, value in request.environment.items() if not _selects_a_database(name)})
        loaded = self._fixture and (self._fixture.target, self._fixture.workspace)
        if not request.keep_fixture or loaded != (request.target, request.workspace):
            self.close()
        try:
            withheld = list(filter(_selects_a_database, request.environment))
            self._fixture = self._fixture or Fixture(
                request.target, request.workspace, self._caller, request.patience, withheld
            )
            result = request.function(self._fixture, partial(self._caller.send, "progress"), *request.arguments)
        except Exception as error:
            self.close()
            return "error", _for_the_caller(error)
        if not request.keep_fixture:
            self.close()
        return "result", result

    def close(self) -> None:
        fixture, self._fixture = self._fixture, None
        if fixture:
            fixture.close()


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Stopped


def _keep_descriptors_to_ourselves() -> None:
    """A worker that inherited one of multiprocessing's pipes would hide the supervisor's death from the caller."""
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


def _selects_a_database(variable: str) -> bool:
    """Such a variable is withheld, so that neither lockfuzz nor a target reaches a database that nobody has named."""
    return variable == "DATABASE_URL" or re.fullmatch("PG[A-Z]+", variable) is not None
