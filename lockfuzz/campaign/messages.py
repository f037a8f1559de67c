"""Defines the messages and errors that pass between a caller and its supervisor process."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lockfuzz.data.settings import LONGEST_ALONE, Workspace
from lockfuzz.data.target import Target


@dataclass(frozen=True)
class Request:
    """A message that asks a supervisor to load a target, and then to call a function such as `check` or `replay`."""

    # This is a function from `requests.py`. Its arguments are the loaded target (a `Fixture`), a callback for progress
    # reports, and then the items of `arguments`.
    function: Callable[..., Any]
    target: Target
    workspace: Workspace
    arguments: tuple[Any, ...] = ()
    patience: float = LONGEST_ALONE  # The target's import, and an operation that runs alone, may take so many seconds.
    # If this is true, the supervisor keeps the target loaded afterwards. The next request reuses it if that request is
    # for the same target and also sets this flag.
    keep_fixture: bool = False
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class SupervisorLost(Exception):
    """The supervisor died or failed, or the machine ran out of a resource. This says nothing about the target."""


class Stopped(BaseException):
    """Raised in a supervisor when the caller has asked it to stop, or has gone."""


class Inbox:
    """The supervisor's end of the pipe from its caller.

    While a request is running, the pipe carries only the orders of a `LockMachine`, or closes because the caller has
    gone.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.pending: list[Any] = []

    def fileno(self) -> int:
        return int(self.connection.fileno())

    def next_order(self) -> Any:
        """Returns the next order of a `LockMachine`, and waits for one if none has arrived.

        The first order may already have been queued while the target was loading.
        """
        if not self.pending:
            self.hear()
        return self.pending.pop(0)

    def hear(self) -> None:
        """Reads one message from the pipe and queues it. Raises Stopped if the caller has closed the pipe."""
        try:
            self.pending.append(self.connection.recv())
        except (EOFError, OSError):
            raise Stopped from None
