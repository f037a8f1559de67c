"""What passes between a caller and its supervisor."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import Target


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]  # one of `requests.py`: it gets a fixture, a way to report progress, and the arguments
    target: Target
    workspace: Workspace
    arguments: tuple[Any, ...] = ()
    import_patience: float = 60.0
    keep_fixture: bool = False  # share the target's import with neighbouring requests that also say so
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class SupervisorLost(Exception):
    """It died, or the machine ran out of something. Nothing can be said of the target."""


class Stopped(BaseException):
    """The caller asked the supervisor to stop, or has gone."""


class Inbox:
    """The supervisor's end of its pipe. During a request, only the orders of a machine come, or the end."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.news: list[Any] = []

    def fileno(self) -> int:
        return int(self.connection.fileno())

    def next_order(self) -> Any:
        """For a request that its caller drives. The first order may have come while the target was loading."""
        if not self.news:
            self.hear()
        return self.news.pop(0)

    def hear(self) -> None:
        try:
            self.news.append(self.connection.recv())
        except (EOFError, OSError):
            raise Stopped from None
