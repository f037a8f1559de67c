"""Keeps the target's current source line in a buffer that the tracer can read from a stopped thread."""

import _thread
import os
import sys
from array import array
from types import FrameType
from typing import Any

from . import LINE_BYTES, LINE_MARKER

_STANDARD = os.path.dirname(os.__file__)
_OURS = os.path.dirname(__file__)
# Their lines say nothing about a lock, unless they are those of a lock that comes with the driver.
_DRIVERS = ("redis/", "valkey/", "psycopg", "asyncpg/", "pg8000/", "sqlalchemy/", "django/db/", "uvloop/")
_MOST_EVENTS = 100_000  # in one call. Following every line of a long one would make it look hung


class Lines:
    def __init__(self) -> None:
        self._buffer = array("B", bytes(2 * LINE_BYTES))  # the second half is for the threads that the lock starts
        self._thread = _thread.get_ident()
        self._view = memoryview(self._buffer)
        self._left = 0
        self._stop_at = 0
        self.count = 0  # of the lines that the latest call has run
        self.address = self._buffer.buffer_info()[0]

    def follow(self, stop_at: int = 0) -> None:
        """On this thread, for the next call. Before the line with that count, it gives the tracer a turn."""
        self._stop_at, self.count = stop_at, 0
        self._left = _MOST_EVENTS
        sys.settrace(self._on_event)
        if threading := sys.modules.get("threading"):
            threading.settrace(self._on_event)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        self._left -= 1
        if self._left < 0:
            sys.settrace(None)
            self._view[0] = self._view[LINE_BYTES] = 0
            return None
        if event == "call":
            return self._on_event if is_targets(frame.f_code.co_filename) else None
        current = frame.f_back if event == "return" else frame
        while current and not is_targets(current.f_code.co_filename):
            current = current.f_back
        place = f"{current.f_code.co_filename}:{current.f_lineno}" if current else ""
        text = os.fsencode(place)[1 - LINE_BYTES :] + b"\0"
        start = 0 if _thread.get_ident() == self._thread else LINE_BYTES
        self._view[start : start + len(text)] = text
        if event == "line" and not start and not _is_in_an_import(frame):
            self.count += 1
            if self.count == self._stop_at:
                os.access(LINE_MARKER, os.F_OK)  # like any blocking call, it lets the other threads run
        return self._on_event


def _is_in_an_import(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def is_targets(file: str) -> bool:
    """Whether this source file is the lock's own, and not Python's, a database driver's or ours."""
    if "-packages/" in file:
        inside = file.rpartition("-packages/")[2]
        return not file.startswith(_OURS) and (not inside.startswith(_DRIVERS) or inside.endswith("/lock.py"))
    return not file.startswith(("<", _OURS, _STANDARD))
