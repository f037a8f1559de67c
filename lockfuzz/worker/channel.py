"""A thread's socket to the supervisor."""

from __future__ import annotations

import _socket
import marshal
import os
import sys

from . import MESSAGE_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DESCRIPTOR_SPACE = _socket.CMSG_SPACE(8)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, descriptor)
        self.received: list[int] = []  # The descriptors from the latest order that carried any.

    def receive(self) -> Any:
        message, extra, _, _ = self.socket.recvmsg(MESSAGE_BYTES, _DESCRIPTOR_SPACE)
        if not message:
            os._exit(0)
        if extra:
            self.received = memoryview(extra[0][2]).cast("i").tolist()
        return marshal.loads(message)

    def send(self, answer: Any, *, rests: bool = True) -> None:
        """`rests` tells the supervisor that the thread will be completely idle until its next order."""
        self.socket.send(marshal.dumps((answer, rests)))

    def give_away(self, descriptor: int) -> None:
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder)
        self.socket.sendmsg([marshal.dumps(("", True))], [rights])
        os.close(descriptor)

    def move_received_to(self, descriptor: int) -> None:
        os.dup2(self.received[0], descriptor, inheritable=False)
        self.close_received()

    def close_received(self) -> None:
        # The tracer stops a worker at `close`, but not at a `close_range` of one.
        os.closerange(self.received[0], self.received[0] + 1)
