"""The skeleton of a relay, which passes traffic between the workers and a server.

A relay listens on a TCP port, because many clients cannot use a Unix socket. Any local user can reach that port, so
either the relay or its server must ask for a password.

It runs in the supervisor, so it must never block while it sends to a worker. The worker that would make room by
reading may itself be waiting for the supervisor, which is its tracer.

Each server's relay has its own faults, because the protocols differ. To lose a reply, Redis's cuts the link as soon as
the reply begins. PostgreSQL's waits until the server owes nothing more, and then leaves the server to close its end.
"""

import select
import socket
import ssl
import struct
from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Protocol, TypeVar

from lockfuzz.world.time.clock import SECOND, Clock

FINEST_TIME = SECOND // 1000  # The servers' timeouts are in milliseconds, so a smaller step has no effect.
_NO_LINGERING = struct.pack("ii", 1, 0)


class Link(Protocol):
    """One connection of a worker, with the relay's sockets to the worker and to the server."""

    worker: str

    @property
    def client(self) -> socket.socket | None: ...

    def readable(self) -> list[socket.socket]: ...

    def close(self) -> None: ...


L = TypeVar("L", bound=Link)


class Relay(ABC, Generic[L]):
    def __init__(self) -> None:
        self.links: list[L] = []
        self.clock: Clock | None = None  # None between schedules, as during the target's `prepare`.
        self._waiters_time = 0
        self._expected: deque[str] = deque()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    @abstractmethod
    def _open(self, worker: str, client: socket.socket) -> L:
        """Connects a new client to the server."""

    @abstractmethod
    def _carry(self, ready: list[int]) -> None:
        """Reads the links' sockets that are ready, and passes on what no fault holds back."""

    def is_at(self, socket_name: str) -> bool:
        return socket_name == f"port {self.port}"

    def expect(self, worker: str) -> None:
        self._expected.append(worker)

    def links_of(self, worker: str) -> list[L]:
        """An empty name stands for all workers."""
        return [link for link in self.links if worker in ("", link.worker)]

    def descriptors(self) -> list[int]:
        return [self._listener.fileno(), *(end.fileno() for link in self.links for end in link.readable())]

    def pump(self, ready: list[int]) -> None:
        self._carry(ready)
        if self._listener.fileno() in ready:
            client, _ = self._listener.accept()
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.links.append(self._open(self._expected.popleft() if self._expected else "", client))

    def drain(self) -> bool:
        """Relays traffic until no socket is readable. Returns whether there was any."""
        has_pumped = False
        while ready := select.select(self.descriptors(), [], [], 0)[0]:
            self.pump(ready)
            has_pumped = True
        return has_pumped

    def has_time_passed(self) -> bool:
        """Returns whether the clock has moved far enough, since the last yes, for a timeout in the server to be due."""
        if not self.clock or self.clock.now - self._waiters_time < FINEST_TIME:
            return False
        self._waiters_time = self.clock.now
        return True

    def reset(self) -> None:
        while select.select([self._listener], [], [], 0)[0]:
            self._listener.accept()[0].close()
        for link in self.links:
            if link.client:  # Without this, a long run would use up the ports in TIME_WAIT.
                link.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGERING)
            link.close()
        self.links.clear()
        self._expected.clear()
        self.clock, self._waiters_time = None, 0

    def close(self) -> None:
        self.reset()
        self._listener.close()


def receive(end: socket.socket) -> bytes | None:
    """Returns what has arrived, which is empty if the connection has ended, or None if nothing is there yet."""
    try:
        data = end.recv(65536)
        while isinstance(end, ssl.SSLSocket) and end.pending():
            data += end.recv(65536)
    except (ssl.SSLWantReadError, BlockingIOError):
        return None
    except OSError:
        return b""
    return data


def send_some(end: socket.socket | None, buffer: bytearray) -> bool:
    """Sends as much of the buffer as the socket accepts, and removes that. Returns whether the buffer shrank."""
    before = len(buffer)
    try:
        while end and buffer:
            del buffer[: end.send(buffer)]
    except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
        pass
    except OSError:  # The connection is broken, and the next receive will report that.
        buffer.clear()
    return len(buffer) < before
