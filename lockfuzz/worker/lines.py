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
# These database clients and event loops say nothing about a lock, except in a `lock.py` of theirs.
_CLIENT_LIBRARIES = ("redis/", "valkey/", "psycopg", "asyncpg/", "pg8000/", "sqlalchemy/", "django/db/", "uvloop/")
_MOST_EVENTS = 100_000  # Following every line of a long call would slow it down until it looked hung.


class Lines:
    def __init__(self) -> None:
        # The first half has the line of the thread that calls the lock, and the second that of any thread that it
        # starts.
        self._buffer = array("B", bytes(2 * LINE_BYTES))
        self._thread = _thread.get_ident()
        self._view = memoryview(self._buffer)
        self._events_left = 0
        self._stop_at = 0
        self.count = 0  # The source lines that the latest call has run.
        self.address = self._buffer.buffer_info()[0]

    def follow(self, stop_at: int = 0) -> None:
        """Follows this thread's next call. Unless `stop_at` is 0, the tracer can pause it before that line."""
        self._stop_at, self.count = stop_at, 0
        self._events_left = _MOST_EVENTS
        sys.settrace(self._on_event)
        if threading := sys.modules.get("threading"):
            threading.settrace(self._on_event)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        self._events_left -= 1
        if self._events_left < 0:
            sys.settrace(None)
            self._view[0] = self._view[LINE_BYTES] = 0
            return None
        if event == "call":
            return self._on_event if is_target_source(frame.f_code.co_filename) else None
        current = frame.f_back if event == "return" else frame
        while current and not is_target_source(current.f_code.co_filename):
            current = current.f_back
        location = f"{current.f_code.co_filename}:{current.f_lineno}" if current else ""
        text = os.fsencode(location)[1 - LINE_BYTES :] + b"\0"
        start = 0 if _thread.get_ident() == self._thread else LINE_BYTES
        self._view[start : start + len(text)] = text
        if event == "line" and not start and not _is_in_an_import(frame):
            self.count += 1
            if self.count == self._stop_at:
                # This system call releases the GIL, so other threads can run while the tracer pauses this one in it.
                os.access(LINE_MARKER, os.F_OK)
        return self._on_event


def _is_in_an_import(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def is_target_source(file: str) -> bool:
    """Returns whether a source file belongs to the target, and not to Python, a database client or lockfuzz."""
    if "-packages/" in file:
        inside = file.rpartition("-packages/")[2]
        return not file.startswith(_OURS) and (not inside.startswith(_CLIENT_LIBRARIES) or inside.endswith("/lock.py"))
    return not file.startswith(("<", _OURS, _STANDARD))
