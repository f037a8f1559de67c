"""Turns the value that an operation returns into text, so that equal values give equal text."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from hashlib import sha256
from io import IOBase
from urllib.parse import quote

LONGEST_RESULT = 20_000  # A result is cut after this many bytes, and the rest is replaced by its digest.
# Bytes are shown as text only if there are at least 16 and all are printable. Fewer random bytes could look like text
# by chance.
_TEXT = re.compile(rb"[ -~\n\t]{16,}")
_NOT_SHOWN_AS_LISTS = str, bytes, bytearray, memoryview, range, IOBase
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def canonical(value: object) -> str:
    """Returns the value's `repr`, with sets and dictionaries sorted, iterators as lists, and no object addresses."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{canonical(key)}: {canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(map(canonical, value))) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(canonical, value))})"
    if isinstance(value, Sequence | Iterator | ValuesView) and not isinstance(value, _NOT_SHOWN_AS_LISTS):
        return f"[{', '.join(map(canonical, value))}]"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.compare)
        return f"{type(value).__name__}({', '.join(f'{name}={canonical(getattr(value, name))}' for name in names)})"
    if isinstance(value, bytes | bytearray) and not _TEXT.fullmatch(value):
        # Percent-encoding turns the bytes into one unbroken word. If they are random and so differ between runs, that
        # whole word can then be ignored when results are compared.
        return f"b'{quote(bytes(value), safe='')}'"
    return repr(value) if isinstance(value, str) else _ADDRESS.sub("", repr(value))


def bounded(text: str) -> str:
    """Returns the text cut to `LONGEST_RESULT` bytes, followed by a digest of whatever was cut off."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= LONGEST_RESULT:
        return data.decode()
    return f"{data[:LONGEST_RESULT].decode(errors='ignore')} ... {sha256(data[LONGEST_RESULT:]).hexdigest()[:16]}"
