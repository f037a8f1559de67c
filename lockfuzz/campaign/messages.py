"""Defines the messages and errors that pass between a caller and its supervisor process."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lockfuzz.data.settings import LONGEST_ALONE, Workspace
from lockfuzz.data.target import Target


@dataclass(frozen=True)
class Request:
    """Asks a supervisor to load a target, and then to call one of the functions in `requests`."""

    function: Callable[..., Any]
    target: Target
    workspace: Workspace
    arguments: tuple[Any, ...] = ()
    patience: float = LONGEST_ALONE  # The target's import, and an operation that runs alone, may take so many seconds.
    keep_fixture: bool = False  # The target stays loaded for the next request, if that sets this flag too.
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class SupervisorLost(Exception):
    """The supervisor died or failed, or the machine ran out of a resource. This says nothing about the target."""


class Stopped(BaseException):
    """Raised in a supervisor when the caller has asked it to stop, or has gone."""


class Caller:
    """The supervisor's end of the pipe. The caller sends nothing until its last message has been answered."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def fileno(self) -> int:
        return int(self._connection.fileno())

    def send(self, kind: str, value: object) -> None:
        try:
            self._connection.send_bytes(pickle.dumps((kind, value)))
        except OSError:
            raise Stopped from None

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise Stopped from None

    def hear(self) -> None:
        """A pipe that becomes readable while the supervisor is at work has been closed."""
        raise Stopped
