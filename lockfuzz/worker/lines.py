"""Keeps the target's current source line in a buffer that the tracer can read from a stopped thread."""

import os
import sys
from array import array
from types import FrameType
from typing import Any

from . import LINE_BYTES

_STANDARD = os.path.dirname(os.__file__)
_OURS = os.path.dirname(__file__)


def follow_lines() -> int:
    """Start on this thread, and return the buffer's address."""
    buffer = array("B", bytes(LINE_BYTES))
    view = memoryview(buffer)

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        current = frame.f_back if event == "return" else frame
        while current and not _is_targets(current.f_code.co_filename):
            current = current.f_back
        place = f"{current.f_code.co_filename}:{current.f_lineno}" if current else ""
        text = os.fsencode(place)[1 - LINE_BYTES :] + b"\0"
        view[: len(text)] = text
        return on_line

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        return on_line if _is_targets(frame.f_code.co_filename) else None

    sys.settrace(on_call)
    return buffer.buffer_info()[0]


def _is_targets(file: str) -> bool:
    return not file.startswith(("<", _OURS)) and ("-packages" in file or not file.startswith(_STANDARD))
