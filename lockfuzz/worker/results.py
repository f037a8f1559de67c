"""Writes what an operation returns as text that is equal whenever the values are."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from hashlib import sha256
from io import IOBase
from urllib.parse import quote

LONGEST_RESULT = 20_000  # In bytes. The rest of a longer result stands as its digest.
_TEXT = re.compile(rb"[ -~\n\t]{16,}")  # Fewer bytes could look like text by chance.
_NO_LISTS = str, bytes, bytearray, memoryview, range, IOBase
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def canonical(value: object) -> str:
    """This is `repr`, with sets and dictionaries sorted, iterators as lists, and without the addresses of objects."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{canonical(key)}: {canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(map(canonical, value))) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(canonical, value))})"
    if isinstance(value, Sequence | Iterator | ValuesView) and not isinstance(value, _NO_LISTS):
        return f"[{', '.join(map(canonical, value))}]"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.compare)
        return f"{type(value).__name__}({', '.join(f'{name}={canonical(getattr(value, name))}' for name in names)})"
    if isinstance(value, bytes | bytearray) and not _TEXT.fullmatch(value):
        return f"b'{quote(bytes(value), safe='')}'"  # Random bytes thereby make one word, whatever they are.
    return repr(value) if isinstance(value, str) else _ADDRESS.sub("", repr(value))


def bounded(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    if len(data) <= LONGEST_RESULT:
        return data.decode()
    return f"{data[:LONGEST_RESULT].decode(errors='ignore')} ... {sha256(data[LONGEST_RESULT:]).hexdigest()[:16]}"
