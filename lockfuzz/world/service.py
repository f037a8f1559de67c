"""What the world asks of a server that keeps a lock. The servers themselves are in `services/`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from lockfuzz.data.target import Medium
from lockfuzz.world.clock import Clock

LetGo = Callable[[], None]  # It lets a statement go on that is paused inside the server.


class ServerRequest(NamedTuple):
    command: str  # one word, which a pause point can name
    text: str
    length: int  # in bytes, if another request follows it; otherwise 0
    is_private: bool  # it concerns only its own session


class Service(Protocol):
    @property
    def medium(self) -> Medium: ...

    @property
    def address(self) -> str:
        """What a target gets in place of a path."""

    @property
    def has_waiters(self) -> bool:
        """Whether a request waits in the server, perhaps with a timeout."""

    def is_at(self, socket_name: str) -> bool:
        """Whether a worker that connects there reaches this service."""

    def before_preparing(self) -> None:
        """Raise UsageError if what the target's `prepare` does could not be restored."""

    def remember(self) -> None:
        """Make what the server has now the start of each schedule."""

    def begin(self, clock: Clock) -> None:
        """A schedule starts."""

    def reset(self) -> None:
        """The schedule's workers have gone. Leave nothing of them."""

    def expect(self, worker: str) -> None:
        """The next connection is this worker's."""

    def descriptors(self) -> list[int]:
        """Readable when `pump` has work."""

    def pump(self, ready: list[int]) -> None: ...

    def catch_up(self) -> None:
        """The workers' clock may have moved."""

    def busy(self) -> bool:
        """Whether the server is sure to say more without anyone's doing anything."""

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        """The request that these bytes from a worker begin, if they begin one."""

    def follow_stores(self, worker: str, pause_at: int, on_store: Callable[[LetGo | None], None]) -> None:
        """Tell of each store of the worker's next request, and pause it at the one numbered `pause_at`, if any."""

    def revision(self) -> int:
        """A number that moves when a worker's request changes what the server stores."""

    def spoil(self, worker: str, how: str) -> None:
        """Lose the worker's next request, or its reply."""

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The workers whose lock was lost since the last look, and those that may have one."""

    def disrupt(self, how: str, worker: str) -> bool:
        """End or stall sessions, and say whether there were any."""

    def without_secrets(self, text: str) -> str: ...
