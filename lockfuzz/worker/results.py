"""Turns the value that an operation returns into text, so that two values give equal text only if they are equal.

A `repr` is made for people, and may leave out any part of a value. So an object is written as the state that `pickle`
would save, unless it is a plain value of the standard library, or an operation's handle, such as a client or a lock.
"""

import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from io import IOBase
from types import SimpleNamespace

_NOT_SHOWN_AS_LISTS = str, bytes, bytearray, range, IOBase
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Incomparable(Exception):
    """The contents of a returned object cannot be read. The argument is the name of its class."""


def canonical(result: object, *, has_handles: bool = True) -> str:
    """Returns the whole value as text, with sets and dictionaries sorted, iterators as lists, and no addresses.

    With `has_handles`, an object that equals only itself is taken for a handle, unless it is part of another object's
    state. Its insides are not read, because a rival may harmlessly change things there, such as a count of retries.
    """
    opened: dict[int, object] = {}

    def text_of(value: object) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(sorted(f"{text_of(key)}: {text_of(item)}" for key, item in value.items())) + "}"
        if isinstance(value, Set):
            return "{" + ", ".join(sorted(map(text_of, value))) + "}"
        if isinstance(value, tuple):
            return f"({', '.join(map(text_of, value))})"
        if isinstance(value, Sequence | Iterator | ValuesView) and not isinstance(value, _NOT_SHOWN_AS_LISTS):
            return f"[{', '.join(map(text_of, value))}]"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value) if field.compare)
            return f"{type(value).__name__}({', '.join(f'{name}={text_of(getattr(value, name))}' for name in names)})"
        if isinstance(value, bytes | bytearray):  # The added quote makes `repr` use the same quotes for any bytes.
            return "b'" + repr(b'"' + value)[3:]
        if isinstance(value, str | type | Enum):
            return repr(value)
        # An array is saved as bytes, in which one time would make every number look like noise.
        if hasattr(type(value), "__array_interface__") and hasattr(value, "tolist"):
            return text_of(value.tolist())
        return text_of_an_object(value)

    def text_of_an_object(value: object) -> str:
        kind, shown = type(value), _ADDRESS.sub("", repr(value))
        is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names and kind is not SimpleNamespace
        has_a_value = kind.__eq__ is not object.__eq__ and not is_standard
        is_cut = "..." in shown and not is_standard
        is_a_handle = has_handles and not (opened or has_a_value or is_cut)
        if is_a_handle or (is_standard and not shown.startswith("<")):
            return shown
        if id(value) in opened:
            return f"<the same {kind.__name__}>"
        parts = _state_of(value)
        if parts is None and (has_a_value or is_cut or (kind.__repr__ is object.__repr__ and not has_handles)):
            raise Incomparable(kind.__name__)
        if parts is None:
            return shown
        opened[id(value)] = value
        text = f"{kind.__name__}({', '.join(map(text_of, parts))})"
        if has_a_value:  # Whether two equal values are one object must make no difference.
            del opened[id(value)]
        return text

    return text_of(result)


def _state_of(value: object) -> list[object] | None:
    """Returns what `pickle` would save of an object, or None if it would save nothing but a name, or would fail."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str) or type(value) is object:
        return None
    return [part for part in (*reduced[1], *reduced[2:5]) if part is not None and part is not type(value)]
