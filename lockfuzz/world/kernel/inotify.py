"""Detects changes to folders through inotify. Without a tracer, this saves listing the sandbox after every step."""

import os
import select

from lockfuzz.world.kernel.ptrace import libc

_MODIFY, _MOVED, _CREATE, _DELETE, _DELETE_SELF, _MOVE_SELF = 0x2, 0xC0, 0x100, 0x200, 0x400, 0x800
_EVENTS = _MODIFY | _MOVED | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF


class Changes:
    def __init__(self) -> None:
        self._descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        # inotify can fail, for example when the user's quota of instances or watches is used up.
        self._may_miss_changes = self._descriptor < 0
        self._poll = select.poll()
        if not self._may_miss_changes:
            self._poll.register(self._descriptor, select.POLLIN)

    def watch(self, folder: str) -> None:
        self._may_miss_changes |= libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _EVENTS) < 0

    def happened(self) -> bool:
        """Returns whether a folder has changed since the previous call. If inotify has failed, always returns True."""
        return self._may_miss_changes or bool(self._poll.poll(0) and os.read(self._descriptor, 65536))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
