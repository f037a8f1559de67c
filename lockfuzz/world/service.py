"""Defines the interface to a server that stores a lock, such as Redis. The implementations are in `services/`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from lockfuzz.data.exchange import Answer
from lockfuzz.data.target import Medium
from lockfuzz.world.time.clock import Clock

# Resumes an SQL statement that is paused inside the server.
ResumeStatement = Callable[[], None]
OnStore = Callable[[ResumeStatement | None], None]


class ServerRequest(NamedTuple):
    command: str  # One word, such as SET, by which a pause point can refer to it.
    text: str
    length: int  # In bytes if another request follows in the same send, and otherwise 0.
    is_private: bool  # True if it affects only the sender's own session.
    subject: str = ""  # What it is about, such as "the key jobs", if the request shows that.
    only_reads: bool = False  # True if it is sure to leave the server as it is.


class Service(Protocol):
    medium: Medium
    address: str  # What a target is given instead of a path.
    environment: dict[str, str]  # The variables that some clients need in order to reach the server.

    @property
    def has_waiters(self) -> bool:
        """Returns whether any request is waiting inside the server, possibly with a timeout."""

    def is_at(self, socket_name: str) -> bool:
        """Returns whether a worker that connects to the named socket reaches this server."""

    def before_preparing(self) -> None:
        """Raises UsageError if the data that the target's `prepare` creates could not be restored for each schedule."""

    def remember(self) -> None:
        """Saves the server's current data as the state that each schedule starts from."""

    def begin(self, clock: Clock) -> None: ...

    def reset(self) -> None:
        """Clears everything that a schedule's workers left behind. It is called after the workers have ended."""

    def expect(self, worker: str) -> None:
        """Notes that the next connection to the server comes from the given worker."""

    def descriptors(self) -> list[int]:
        """Returns the file descriptors that become readable when `pump` has work to do."""

    def pump(self, ready: list[int]) -> None:
        """Passes data between the workers and the server, for the file descriptors that are ready."""

    def catch_up(self) -> None:
        """Tells the server the workers' virtual time, which may have advanced."""

    def busy(self) -> bool:
        """Returns whether the server is certain to send more data without any further request."""

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        """Returns the request that starts the bytes a worker sends, or None if the bytes do not start a request."""

    def follow_stores(self, worker: str, pause_at: int, on_store: OnStore) -> None:
        """Calls `on_store` before each write of the next request, and pauses before number `pause_at`, unless 0."""

    def listen(self, worker: str, on_reply: Callable[[Answer], None]) -> None:
        """Calls back with the gist of the reply to the worker's next request, which has none of the stored data.

        Its `value` is 1 for a yes, -1 if the request was refused or found nothing, and 0 if that is not known.
        """

    def revision(self) -> int:
        """Returns a number that changes whenever a worker's request changes the server's data."""

    def lose_next_message(self, worker: str, how: str) -> None:
        """Drops the worker's next request or the reply to it, as `how` says."""

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the workers that lost their lock since the last call, and the workers that may hold a lock."""

    def disrupt(self, how: str, worker: str) -> bool:
        """Ends, stalls or resumes the worker's connections to the server. Returns whether there was any to affect."""

    def without_secrets(self, text: str) -> str: ...
