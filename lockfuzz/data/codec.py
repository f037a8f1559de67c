"""Converts frozen dataclasses to and from JSON values. Decoding checks every type, and says where one is wrong."""

import dataclasses
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from lockfuzz.data.errors import UsageError

Record = TypeVar("Record")

MOST_BYTES = 8 * 2**20
MOST_DEPTH = 20
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def encode(value: Any, *, keep: tuple[str, ...] = ()) -> Any:
    """A field that has its default is left out, unless it is one of the outermost dataclass that `keep` names."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: encode(item) for field, item in fields if item != field.default or field.name in keep}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return round(value, 6) if isinstance(value, float) else value


def decode(kind: type[Record], value: Any) -> Record:
    try:
        _refuse_miscased(_type_info(kind), value, "")
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(str(error).replace("`$.", "`")) from None


def to_text(value: Any) -> str:
    """Returns the value as JSON in plain ASCII, which pytest-xdist can transfer whatever bytes a file name has."""
    return json.dumps(encode(value))


def from_text(kind: type[Record], text: str) -> Record:
    return decode(kind, json.loads(text))


def normalized_key(key: object) -> str:
    return str(key).strip().casefold().replace("-", "").replace("_", "")


def _refuse_miscased(kind: inspect.Type, value: Any, where: str) -> None:
    """Decoding ignores unknown keys, since users may add their own. So a misspelled field would vanish silently."""
    if isinstance(kind, inspect.UnionType):
        _refuse_miscased(kind.types[0], value, where)
    elif isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        for number, item in enumerate(value):
            _refuse_miscased(kind.item_type, item, f"{where}[{number}]")
    elif isinstance(kind, inspect.DataclassType) and isinstance(value, dict):
        foreign = {normalized_key(key): key for key in value.keys() - {field.name for field in kind.fields}}
        for field in kind.fields:
            if field.name in value:
                _refuse_miscased(field.type, value[field.name], f"{where}.{field.name}".removeprefix("."))
            elif foreign and normalized_key(field.name) in foreign:
                raise UsageError(
                    f"{where or 'it'} has the key {foreign[normalized_key(field.name)]!r}. Write {field.name!r}"
                )


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path} is larger than {MOST_BYTES // 2**20} MB.")
    return data


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    data = read_bytes(path)
    too_deep = UsageError(f"{path} is nested more than {MOST_DEPTH} deep.")
    try:
        value = json.loads(data)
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
