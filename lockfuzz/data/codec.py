"""Frozen dataclasses to and from JSON values. Reading checks every type, and says where one is wrong."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from lockfuzz.data.errors import UsageError

Record = TypeVar("Record")

MOST_BYTES = 8 * 2**20
MOST_DEPTH = 20
_LARGEST_NUMBER = 1e300  # a whole number beyond this may not fit a float
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def encode(value: Any, *, keep: tuple[str, ...] = ()) -> Any:
    """Fields that have their default are left out, except those in `keep`."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(item) for field, item in fields if item != field.default or field.name in keep}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return round(value, 6) if isinstance(value, float) else value


def decode(kind: type[Record], value: Any, where: str = "") -> Record:
    return typing.cast(Record, _decode(kind, value, where))


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _decode(kind: Any, value: Any, where: str) -> Any:
    def expect(is_right: bool, wanted: str) -> None:
        if not is_right:
            raise UsageError(f"{where or 'it'} must be {wanted}, not {json.dumps(value, default=str)[:40]}")

    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple:
        expect(isinstance(value, list), "a list")
        return tuple(_decode(arguments[0], item, f"{where}[{n}]") for n, item in enumerate(value))
    if origin is dict:
        expect(isinstance(value, dict), "an object")
        return {name: _decode(arguments[1], item, f"{where}.{name}") for name, item in value.items()}
    if kind is float:
        expect(type(value) in (int, float) and abs(value) < _LARGEST_NUMBER and math.isfinite(value), _KINDS[kind])
        return float(value)
    if kind in _KINDS:
        expect(type(value) is kind, _KINDS[kind])
        return value
    expect(isinstance(value, dict), "an object")
    fields = {}
    _refuse_miscased(value, _hints(kind), where)
    for field in dataclasses.fields(kind):
        place = f"{where}.{field.name}".removeprefix(".")
        if field.name in value:
            fields[field.name] = _decode(_hints(kind)[field.name], value[field.name], place)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{place} is missing")
    return kind(**fields)


def loosely(key: object) -> str:
    """A key as it may have been meant, whatever its case or its dashes."""
    return str(key).strip().casefold().replace("-", "").replace("_", "")


def _refuse_miscased(value: dict[str, Any], names: Collection[str], where: str) -> None:
    """Other keys are the user's own. One that is ours but for its case would be dropped without a word."""
    for key in value.keys() - names:
        for name in names:
            if loosely(key) == loosely(name) and name not in value:
                raise UsageError(f"{where or 'it'} has the key {key!r}. Write {name!r}")


def read_text(path: Path) -> str:
    """As any editor may have saved it: UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} is larger than {MOST_BYTES // 2**20} MB.")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    text = read_text(path)
    too_deep = UsageError(f"{path} is nested more than {MOST_DEPTH} deep.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    if containers:
        raise too_deep
    if not isinstance(value, dict) or type(value.get("format")) is not int or value["format"] < 1:
        raise UsageError(f"{path} is not a lockfuzz file: it has no format number.")
    if value["format"] > newest_format:
        raise UsageError(
            f"{path} has format {value['format']}, and this lockfuzz reads up to {newest_format}. Upgrade lockfuzz."
        )
    return value
