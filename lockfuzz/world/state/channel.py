"""The connection over which one thread of a worker takes orders from the supervisor."""

import marshal
import os
import socket
from contextlib import suppress
from typing import Any, Protocol

from lockfuzz.worker import MESSAGE_BYTES

# All channels can share one receive buffer, because the supervisor has only one thread.
_INBOX = memoryview(bytearray(8 * MESSAGE_BYTES))


class AnyChannel(Protocol):
    """Either a `Channel` or the pipes of a driver."""

    descriptor: int  # Becomes readable when `receive` has something to read.

    def send(self, *order: Any) -> None: ...

    def receive(self) -> tuple[Any, bool] | None:
        """Returns the thread's answer and whether the thread is now idle, or None once the channel has closed."""

    def close(self) -> None: ...


class Channel:
    """The supervisor's end of the socket to one thread of a Python worker."""

    def __init__(self) -> None:
        self.socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.descriptor = self.socket.fileno()

    def send(self, *order: object) -> None:
        try:  # noqa: SIM105 (This is a hot path, and `suppress` is slower.)
            self.socket.send(marshal.dumps(order))  # type: ignore[arg-type]
        except OSError:
            pass  # If the worker has died, the code that watches processes reports the death.

    def hand_over(self, channel: "Channel", *order: Any) -> None:
        """Sends an order together with the far end of another channel, for a new thread or process to use."""
        self.send_descriptors([channel.far_end.fileno()], *order)
        channel.far_end.close()

    def send_descriptors(self, descriptors: list[int], *order: Any) -> None:
        with suppress(OSError):
            socket.send_fds(self.socket, [marshal.dumps(order)], descriptors)

    def receive_descriptors(self) -> tuple[Any, list[int]]:
        message, descriptors, _, _ = socket.recv_fds(self.socket, MESSAGE_BYTES, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return marshal.loads(message)[0] if message else "the process ended", descriptors

    def receive(self) -> tuple[Any, bool] | None:
        try:
            answer, rests = marshal.loads(_INBOX[: self.socket.recv_into(_INBOX)])
        except (OSError, EOFError, ValueError, TypeError):
            return None
        return answer, rests

    def close(self) -> None:
        self.socket.close()
        self.far_end.close()
