"""Runs the target's `verify`, and the methods of the lock that the rules of a `LockMachine` call."""

import linecache
import pickle
from typing import Any

from . import MESSAGE_BYTES
from .adapter import Waiter, abridged, describe, innermost

MISTAKE = "verify cannot run: "  # `verify` itself is broken, and not the guarded data.


def verify(target: Any, waiter: Waiter, path: str, done: int, begun: int) -> str:
    """Returns what is wrong with the guarded data, if anything."""
    try:
        answer = waiter.result(target.verify(path, done, begun))
    except AssertionError as error:
        return abridged(str(error)) or _line_of(error) or "an assertion of verify fails."
    except (NameError, ImportError) as error:
        return f"{MISTAKE}{describe(error)}"
    except BaseException as error:
        return f"verify raises {describe(error)}"
    is_false = answer is False or (getattr(answer, "dtype", None) == "bool" and not answer.all())  # As from NumPy.
    return "verify returns False." if is_false else ""


def _line_of(error: BaseException) -> str:
    entry = innermost(error)
    return linecache.getline(entry.tb_frame.f_code.co_filename, entry.tb_lineno).strip()


def invoke(lock: Any, waiter: Waiter, request: bytes) -> tuple[str, bytes, str]:
    """Calls the method that `request` names on `lock()`. Returns its value or exception, pickled and as text."""
    try:
        name, arguments, keywords = pickle.loads(request)
        value = waiter.result(getattr(lock(), name)(*arguments, **keywords))
    except BaseException as error:
        return "raised", _pickled(error), describe(error)
    return "returned", _pickled(value), repr(value)[:2000]


def _pickled(value: object) -> bytes:
    try:
        pickled = pickle.dumps(value)
    except Exception:
        return b""
    return pickled if len(pickled) < MESSAGE_BYTES else b""
