"""Answers the system calls of processes that have no tracer, which reach the supervisor as seccomp notifications."""

import fcntl
import os
import select
import struct
from collections.abc import Callable

from lockfuzz.world.kernel.ptrace import ARCHITECTURE, FOREIGN_CALL

OLDEST_KERNEL = (5, 5)  # From Linux 5.5 on, the answer to a notification can let the system call go ahead.
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_GO_AHEAD = 1
_REQUEST, _ANSWER = struct.Struct("QI4xiI8x6q"), struct.Struct("QqiI")
_BLANK = bytes(_REQUEST.size)


class Notifications:
    def __init__(self, answer: Callable[[int, tuple[int, ...]], int | None]) -> None:
        """`answer` takes a thread, and its call's number and arguments. It returns a result, or None to allow it."""
        self._answer = answer
        self._epoll = select.epoll()
        self._listeners: set[int] = set()
        self.descriptor = self._epoll.fileno()  # Readable when `serve` has work to do.

    def listen_to(self, listener: int) -> None:
        """Takes ownership of a filter's listener descriptor, and closes it once no process has that filter."""
        self._listeners.add(listener)
        self._epoll.register(listener, select.EPOLLIN)

    def serve(self) -> None:
        """Answers one waiting system call on each listener that has one."""
        for listener, events in self._epoll.poll(0, len(self._listeners) or 1):
            if not events & select.EPOLLIN:
                self._epoll.unregister(listener)
                self._listeners.remove(listener)
                os.close(listener)
                continue
            try:
                key, tid, number, architecture, *arguments = _REQUEST.unpack(fcntl.ioctl(listener, _RECEIVE, _BLANK))
                result = self._answer(tid, (number if architecture == ARCHITECTURE else FOREIGN_CALL, *arguments))
                answer = (0, 0, _GO_AHEAD) if result is None else (max(result, 0), min(result, 0), 0)
                fcntl.ioctl(listener, _SEND, _ANSWER.pack(key, *answer))
            except (FileNotFoundError, ProcessLookupError):
                pass  # A signal has interrupted the system call or killed its process, so no answer is needed.

    def close(self) -> None:
        for listener in self._listeners:
            os.close(listener)
        self._epoll.close()
