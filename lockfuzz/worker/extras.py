"""Runs the target's code other than the lock's usual calls.

That code is the target's `verify` method, which checks the data that the lock guards, and any method of the lock that a
user's Hypothesis state machine calls.
"""

import linecache
import pickle
from typing import Any

from . import MESSAGE_BYTES
from .adapter import Waiter, abridged, describe

# A message that starts with this text means that `verify` itself is broken, and not the guarded data.
MISTAKE = "verify cannot run: "


def verify(target: Any, waiter: Waiter, path: str, done: int, begun: int) -> str:
    """Runs the target's `verify`. Returns a message that says what is wrong, or an empty string if it passes."""
    try:
        answer = waiter.result(target.verify(path, done, begun))
    except AssertionError as error:
        return abridged(str(error)) or _line_of(error)
    except (NameError, ImportError) as error:
        return f"{MISTAKE}{describe(error)}"
    except BaseException as error:
        return f"verify raises {describe(error)}"
    is_false = answer is False or (getattr(answer, "dtype", None) == "bool" and not answer.all())  # As from NumPy.
    return "verify returns False." if is_false else ""


def _line_of(error: BaseException) -> str:
    """Returns the source text of the line that raised the error, for an assertion that has no message."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    line = linecache.getline(entry.tb_frame.f_code.co_filename, entry.tb_lineno).strip() if entry else ""
    return line or "an assertion of verify fails."


def invoke(lock: Any, waiter: Waiter, request: bytes) -> tuple[str, bytes, str]:
    """Calls the method that the pickled request names, on the object that `lock()` returns.

    Returns "returned" or "raised", then the pickled value or exception, and then that value or exception as text.
    """
    try:
        name, arguments, keywords = pickle.loads(request)
        value = waiter.result(getattr(lock(), name)(*arguments, **keywords))
    except BaseException as error:
        return "raised", _pickled(error), describe(error)
    return "returned", _pickled(value), repr(value)[:2000]


def _pickled(value: object) -> bytes:
    """Returns the pickled value, or no bytes if it cannot be pickled or is too large for a message."""
    try:
        pickled = pickle.dumps(value)
    except Exception:
        return b""
    return pickled if len(pickled) < MESSAGE_BYTES else b""
