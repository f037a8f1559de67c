"""The target's own code that runs outside a lock call: `verify`, and a method that a user's rule calls."""

import linecache
import pickle
from typing import Any

from . import MESSAGE_BYTES
from .adapter import Waiter, describe

MISTAKE = "verify cannot run: "


def verify(target: Any, waiter: Waiter, path: str, done: int, begun: int) -> str:
    """Return its complaint, if it has one."""
    try:
        answer = waiter.result(target.verify(path, done, begun))
    except AssertionError as error:
        return str(error)[:2000] or _line_of(error)
    except (NameError, ImportError) as error:
        return f"{MISTAKE}{describe(error)}"
    except BaseException as error:
        return f"verify raises {describe(error)}"
    return "verify returns False." if answer is False else ""


def _line_of(error: BaseException) -> str:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    line = linecache.getline(entry.tb_frame.f_code.co_filename, entry.tb_lineno).strip() if entry else ""
    return line or "an assertion of verify fails."


def invoke(lock: Any, waiter: Waiter, request: bytes) -> tuple[str, bytes, str]:
    """Whether it `returned` or `raised`, that value pickled if it can be, and the same in words."""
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
