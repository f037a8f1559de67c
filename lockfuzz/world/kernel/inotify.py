"""Says whether any of some folders has changed, through inotify. Without a tracer, that saves a look at every step."""

import os
import select

from lockfuzz.world.kernel.ptrace import libc

_MODIFY, _MOVED, _CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 0x2, 0xC0, 0x100, 0x200, 0x400, 0x800
_EVENTS = _MODIFY | _MOVED | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF


class Changes:
    def __init__(self) -> None:
        self._descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_blind = self._descriptor < 0  # as when the user's share of watches is used up
        self._poll = select.poll()
        if not self._is_blind:
            self._poll.register(self._descriptor, select.POLLIN)

    def watch(self, folder: str) -> None:
        self._is_blind |= libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _EVENTS) < 0

    def happened(self) -> bool:
        """Since the last time that this was asked. In doubt, yes."""
        return self._is_blind or bool(self._poll.poll(0) and os.read(self._descriptor, 65536))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
