"""Defines the kinds of value that an option can have, such as a number of seconds or a list of hazards.

A validator takes an option's name and the value that the user gave. It returns the value in the form that `Options`
stores, or raises a `UsageError` that names the option.
"""

import argparse
import numbers
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from lockfuzz.data.errors import UsageError, check_among, check_expression, unknown
from lockfuzz.data.finding import Accepted
from lockfuzz.data.settings import Bounds
from lockfuzz.hazards import hazard_names
from lockfuzz.oracle.invariants import INVARIANTS

Validator = Callable[[str, Any], Any]

_MOST_OPERATIONS = 8
_MOST_SHARDS = 10_000
_BOUNDS = {"workers": range(2, 9), "calls": range(1, 9), "pauses": range(9), "faults": range(9)}


@dataclass(frozen=True)
class ValueKind:
    check: Validator
    flag: dict[str, Any] = field(default_factory=dict)  # The keywords for argparse's `add_argument`.
    from_config: Validator | None = None  # Used instead of `check` in pyproject.toml, where the rules are stricter.


def _expect(is_right: bool, name: str, wanted: str, value: Any) -> Any:
    if not is_right:
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")
    return value


def _typed(kind: Any, wanted: str) -> Validator:
    """Returns a validator for which msgspec checks the type. `wanted` says that type in a user's words."""

    def check(name: str, value: Any) -> Any:
        try:
            return msgspec.convert(value, kind)
        except (msgspec.ValidationError, UnicodeError):
            raise UsageError(f"{name} must be {wanted}, not {value!r}.") from None

    return check


_Count = Annotated[int, Meta(gt=0)]
_seconds = _typed(_Count | Annotated[float, Meta(gt=0, le=sys.float_info.max)], "a number of seconds above 0")
table_in = _typed(dict, "a table")
list_in = _typed(list, "a list")


def text_in(name: str, value: Any) -> Any:
    return _text(name, value).strip()


def read_table(table: dict[str, Any], readers: Mapping[str, Validator]) -> dict[str, Any]:
    """Validates a TOML table. `readers` has a validator for each allowed key."""
    for key in table:
        if key not in readers:
            raise unknown("key", key, readers)
    return {key: readers[key](key, value) for key, value in table.items()}


def _text(name: str, value: Any) -> Any:
    return _expect(isinstance(value, str), name, "text in quotes", value)


def _whole_number(name: str, value: Any) -> int:
    is_whole = type(value) is not bool and isinstance(value, numbers.Integral)
    return int(_expect(is_whole, name, "a whole number", value))


def _folder(name: str, value: Any) -> str | None:
    return os.fspath(_expect(isinstance(value, str | os.PathLike), name, "a folder's path", value)) or None


def _routine(name: str, value: Any) -> Any:
    is_right = callable(value) or (isinstance(value, str) and bool(value.strip()) and "\0" not in value)
    _expect(is_right, name, "a function, FILE.py:NAME or a command", value)
    return value.strip() if isinstance(value, str) else value


def _routines(name: str, value: Any) -> tuple[object, ...]:
    routines = tuple(_routine(name, each) for each in (value if isinstance(value, list | tuple) else [value]))
    is_right = 0 < len(routines) <= _MOST_OPERATIONS
    _expect(is_right, f"the number of operations in a {name}", f"from 1 to {_MOST_OPERATIONS}", len(routines))
    return routines


def _refusals(name: str, value: Any) -> str:
    """Returns the exception classes, names and exit statuses of `busy` as comma-separated text."""
    if isinstance(value, list | tuple):
        return ",".join(_refusals(name, each) for each in value)
    if isinstance(value, type):
        return value.__name__
    return str(value) if type(value) is int else str(text_in(name, value))


def _hazards_in(name: str, value: Any) -> frozenset[str]:
    return hazard_names(value if isinstance(value, str) else [text_in(name, each) for each in list_in(name, value)])


def _pattern(name: str, value: Any) -> Any:
    try:
        re.compile(_text(name, value))
    except re.error as error:
        raise UsageError(f"{name} {value!r} is not a regular expression: {error}.") from None
    return _expect(bool(value), name, "a regular expression", value)


def _expression(name: str, value: Any) -> Any:
    check_expression(name, text_in(name, value))
    return value.strip()


def _words(name: str, value: Any) -> Any:
    try:
        shlex.split(_text(name, value))
    except ValueError as error:
        raise UsageError(f"{name} {value!r} is not a command line: {error}.") from None
    return value


def _environment(name: str, value: Any) -> tuple[str, ...]:
    """Returns environment variables as NAME=VALUE strings. The user may give one such string, a list, or a mapping."""
    if isinstance(value, Mapping):
        value = [f"{key}={_text(f'{name}.{key}', each)}" for key, each in value.items()]
    _expect(isinstance(value, str | list | tuple), name, "NAME=VALUE, a list of those, or a table", value)
    settings = (value,) if isinstance(value, str) else tuple(value)
    for each in settings:
        _expect(re.fullmatch(r"(?s)[^=\0\s]+=[^\0]*", _text(name, each)) is not None, name, "NAME=VALUE", each)
    return settings


def _paths(name: str, value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str | os.PathLike) else value
    _expect(isinstance(items, list | tuple | set | frozenset), name, "a path or a list of paths", value)
    paths = tuple(os.fspath(_expect(isinstance(each, str | os.PathLike), name, "a path", each)) for each in items)
    return tuple(_expect(bool(path.strip()) and "\0" not in path, name, "a path", path) for path in paths)


def _paths_or_addresses(name: str, value: Any) -> tuple[str, ...]:
    given = _paths(name, value)
    for each in given:
        if "://" in each:  # The message leaves the URL out, since it may have a password.
            raise UsageError(f"{name} takes a server as HOST:PORT, such as localhost:6379, and not as a URL.")
        port = each.rpartition(":")[2]
        _expect(not is_address(each) or each[0] == "@" or 0 < int(port) < 2**16, name, "at a port below 65536", each)
    return given


def is_address(text: str) -> bool:
    """Returns whether the text is HOST:PORT, or @NAME for an abstract Unix socket."""
    return re.fullmatch(r"[^/]+:\d{1,9}|@.+", text, re.ASCII) is not None


def absolute(text: str, folder: str | os.PathLike[str]) -> str:
    """Returns the path made absolute, starting from `folder`. A trailing slash is kept, because it marks a folder."""
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(text)))
    return path.rstrip("/") + "/" if text.endswith("/") else path


def _shard(name: str, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise UsageError(f"a shard is I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(found[1]), int(found[2])


def _bounds(_: str, given: str | Bounds) -> Bounds:
    if isinstance(given, Bounds):
        return given
    bounds: dict[str, Any] = {}
    for part in given.split(","):
        name, _, value = (word.strip() for word in part.partition("="))
        check_among("bound", name, _BOUNDS)
        if not value.isdecimal() or int(value) not in _BOUNDS[name]:
            raise UsageError(f"the bound {name} must be from {_BOUNDS[name][0]} to {_BOUNDS[name][-1]}, not {value!r}.")
        bounds[name] = int(value)
    return Bounds(**bounds)


def _checked(accepted: Accepted) -> Accepted:
    check_among("invariant", accepted.invariant, INVARIANTS)
    if not accepted.reason.strip():
        raise UsageError(f"the accepted {accepted.invariant} finding needs a reason.")
    return replace(accepted, hazards=tuple(sorted(hazard_names(accepted.hazards))))


def _accepted_in(name: str, value: Any) -> tuple[Accepted, ...]:
    readers = {each.name: text_in for each in fields(Accepted)} | {"hazards": _hazards_in}
    accepted = []
    for entry in list_in(name, value):
        said = read_table(table_in(f"each of {name}", entry), readers)
        for key in ("invariant", "hazards", "reason"):
            if key not in said:
                raise UsageError(f"an accepted finding has no {key}. Each needs invariant, hazards and reason.")
        accepted.append(_checked(Accepted(**said)))
    return tuple(accepted)


class _Once(argparse.Action):
    """Refuses a flag that is given twice, where argparse would keep only the last value."""

    def __call__(self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, flag: Any = "") -> None:
        if getattr(given, self.dest) is not None:
            parser.error(f"{flag} is given twice. For two locks on one resource, give the second with --beside.")
        setattr(given, self.dest, value)


def one_of(choices: Collection[str]) -> ValueKind:
    def check(name: str, value: Any) -> Any:
        check_among(name, _text(name, value), choices)
        return value

    return ValueKind(check, {"choices": tuple(choices)})


TEXT = ValueKind(_text, from_config=text_in)
METHOD = ValueKind(_text, {"metavar": "METHOD"}, text_in)
COMMAND = ValueKind(_text, {"action": _Once, "metavar": "COMMAND"}, text_in)
A_LOCK = ValueKind(lambda _, value: value, {"action": _Once, "metavar": "TARGET"}, text_in)
A_ROUTINE = ValueKind(_routine, {"metavar": "FUNCTION|COMMAND"})
ROUTINES = ValueKind(_routines)
REFUSALS = ValueKind(_refusals, {"metavar": "EXCEPTION,..."})
PATTERN = ValueKind(_pattern, {"metavar": "REGEX"})
EXPRESSION = ValueKind(_expression, {"metavar": "EXPRESSION"})
WORDS = ValueKind(_words, {"metavar": "'WORD ...'"})
ENVIRONMENT = ValueKind(_environment, {"action": "append", "metavar": "NAME=VALUE"})
PATHS = ValueKind(_paths, {"action": "append", "metavar": "PATH"})
GLOBS = ValueKind(_paths, {"action": "append", "metavar": "GLOB"})
PATHS_OR_ADDRESSES = ValueKind(_paths_or_addresses, {"action": "append", "metavar": "PATH|HOST:PORT"})
FOLDER = ValueKind(_folder, {"metavar": "FOLDER"}, lambda name, value: text_in(name, value) or None)
SECONDS = ValueKind(_seconds, {"type": float, "metavar": "SECONDS"})
COUNT = ValueKind(_typed(_Count, "a whole number above 0"), {"type": int, "metavar": "N"})
COUNT_OR_ZERO = ValueKind(
    _typed(Annotated[int, Meta(ge=0)], "a whole number, 0 or above"), {"type": int, "metavar": "N"}
)
WHOLE_NUMBER = ValueKind(_whole_number, {"type": int, "metavar": "N"})
SWITCH = ValueKind(
    lambda _, value: bool(value), {"action": "store_true", "default": None}, _typed(bool, "true or false")
)
HAZARD_LIST = ValueKind(lambda _, value: hazard_names(value), {"action": "append", "metavar": "A,B"}, _hazards_in)
SHARD = ValueKind(_shard, {"metavar": "I/N"})
BOUNDS = ValueKind(_bounds, {"metavar": "NAME=N,..."})
ACCEPTED_LIST = ValueKind(lambda _, value: tuple(map(_checked, value)), from_config=_accepted_in)
