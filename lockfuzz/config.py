"""Reads `[tool.lockfuzz]` from the nearest pyproject.toml."""

import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .codec import read_text
from .errors import UsageError, unknown
from .hazards import hazard_names
from .invariants import INVARIANTS
from .options import PROFILES, Options
from .results import Accepted


@dataclass(frozen=True)
class Config:
    root: Path = field(default_factory=Path.cwd)
    options: Options = field(default_factory=Options)
    targets: dict[str, Options] = field(default_factory=dict)  # by target or command


def load_config() -> Config:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").is_file():
            return read_config(folder / "pyproject.toml")
    return Config()


def read_config(path: Path) -> Config:
    text = read_text(path)
    try:
        tools = tomllib.loads(text).get("tool", {})
        table = dict(_table("[tool.lockfuzz]", tools.get("lockfuzz", {}) if isinstance(tools, dict) else {}))
        entries = table.pop("targets", [])
        targets = dict(map(_target, [entries] if isinstance(entries, str) else _list("targets", entries)))
        options = _options(table, {**_ANYWHERE, **_FOR_THE_RUN, "targets": _list})
    except (UsageError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    folders = {name: str(path.parent / value) for name in ("dir", "reports") if (value := getattr(options, name))}
    return Config(path.parent, replace(options, **folders), targets)  # type: ignore[arg-type]


def check_accepted(accepted: Accepted) -> Accepted:
    if accepted.invariant not in INVARIANTS:
        raise unknown("invariant", accepted.invariant, INVARIANTS)
    if not accepted.reason.strip():
        raise UsageError(f"the accepted {accepted.invariant} finding needs a reason.")
    return replace(accepted, hazards=tuple(sorted(hazard_names(accepted.hazards))))


def _expect(is_right: bool, key: str, wanted: str, value: object) -> Any:
    if not is_right:
        raise UsageError(f"{key} must be {wanted}, not {value!r}.")
    return value


def _table(key: str, value: object) -> Any:
    return _expect(isinstance(value, dict), key, "a table", value)


def _list(key: str, value: object) -> Any:
    return _expect(isinstance(value, list), key, "a list", value)


def _text(key: str, value: object) -> Any:
    return _expect(isinstance(value, str), key, "text in quotes", value).strip()


def _seconds(key: str, value: Any) -> Any:
    return _expect(type(value) in (int, float) and 0 < value < math.inf, key, "a number of seconds above 0", value)


def _count(key: str, value: Any) -> Any:
    return _expect(type(value) is int and value > 0, key, "a whole number above 0", value)


def _hazards(key: str, value: Any) -> frozenset[str]:
    return hazard_names(value if isinstance(value, str) else [_text(key, each) for each in _list(key, value)])


def _profile(key: str, value: Any) -> Any:
    if _text(key, value) not in PROFILES:
        raise unknown("profile", value, PROFILES)
    return value


def _accepted(key: str, value: Any) -> tuple[Accepted, ...]:
    accepted = []
    for entry in _list(key, value):
        fields = _fields(
            _table(f"each of {key}", entry), {"invariant": _text, "hazards": _hazards, "reason": _text, "target": _text}
        )
        for name in ("invariant", "hazards", "reason"):
            if name not in fields:
                raise UsageError(f"an accepted finding has no {name}. Each needs invariant, hazards and reason.")
        accepted.append(check_accepted(Accepted(**fields)))
    return tuple(accepted)


Readers = dict[str, Callable[[str, Any], Any]]
_ANYWHERE: Readers = {
    "hazards": _hazards,
    "promises": _hazards,
    "no-promises": _hazards,
    "budget": _seconds,
    "schedules": _count,
    "accepted": _accepted,
    "pooler": lambda key, value: _expect(isinstance(value, bool), key, "true or false", value),
}
_FOR_THE_RUN: Readers = {
    "seed": lambda key, value: _expect(type(value) is int, key, "a whole number", value),
    "jobs": _count,
    "profile": _profile,
    "dir": _text,
    "reports": _text,
}
_FOR_A_TARGET: Readers = {
    **dict.fromkeys(("target", "command", "call", "acquire", "release", "busy"), _text),
    "lease": _seconds,
}
_FIELD_NAMES = {"promises": "promise", "no-promises": "no_promise"}


def _fields(table: dict[str, Any], readers: Readers) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            raise unknown("key", key, readers)
    return {_FIELD_NAMES.get(key, key): readers[key](key, value) for key, value in table.items()}


def _options(table: dict[str, Any], readers: Readers) -> Options:
    return Options(**_fields(table, readers))


def _target(entry: object) -> tuple[str, Options]:
    table = {"target": entry} if isinstance(entry, str) else _table("each of targets", entry)
    fields = _fields(table, {**_ANYWHERE, **_FOR_A_TARGET})
    if bool(fields.get("target")) == bool(fields.get("command")):
        raise UsageError("each of targets needs either a target or a command.")
    return fields.pop("target", "") or fields["command"], Options(**fields)
