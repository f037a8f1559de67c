"""What the world asks of a server that keeps a lock. The servers themselves are in `services/`."""

from collections.abc import Callable
from typing import Protocol


class Service(Protocol):
    @property
    def address(self) -> str:
        """What a target gets in place of a path."""

    def is_at(self, socket_name: str) -> bool:
        """Whether a worker that connects there reaches this service."""

    def begin(self, owner_of: Callable[[int], str]) -> None:
        """A schedule starts. `owner_of` names the worker that a PID belongs to."""

    def reset(self) -> None:
        """The schedule's workers have gone. Leave nothing of them."""

    def descriptors(self) -> list[int]:
        """Readable when `pump` has work."""

    def pump(self, ready: list[int]) -> None: ...

    def busy(self) -> bool:
        """Whether the server is sure to say more without anyone's doing anything."""

    def request_in(self, sent: bytes) -> str | None:
        """The request that these bytes from a worker begin, in words, if they begin one."""

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The workers whose session was lost since the last look, and those that have a lock."""

    def disrupt(self, how: str, worker: str) -> bool:
        """End or stall sessions, and say whether there were any."""

    def without_secrets(self, text: str) -> str: ...
