"""Reads `[tool.lockfuzz]` from the nearest pyproject.toml."""

import tomllib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockfuzz.config.locate import race_name
from lockfuzz.config.options import DECLARATIONS, Options, Where, declared_for, with_absolute_paths
from lockfuzz.config.values import FOLDER, list_in, read_table, table_in, text_in
from lockfuzz.data.codec import loosely, read_bytes
from lockfuzz.data.errors import UsageError


@dataclass(frozen=True)
class TargetEntry:
    target: str  # or its command, or the name of its race
    options: Options
    name: str  # in reports: a second entry for one target has a number


@dataclass(frozen=True)
class Config:
    root: Path = field(default_factory=Path.cwd)
    options: Options = field(default_factory=Options)
    targets: tuple[TargetEntry, ...] = ()


def load_config() -> Config:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").is_file():
            return read_config(folder / "pyproject.toml")
    return Config()


def read_config(path: Path) -> Config:
    data = read_bytes(path)
    try:
        text = data.decode("utf-8-sig")
        table = table_in("[tool.lockfuzz]", _our_table(tomllib.loads(text)))
        options, others = _options(table, Where.TABLE, {"targets": _targets})
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (line {line}), as TOML must be. Save it as UTF-8.") from None
    except (UsageError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    folders: dict[str, Any] = {
        name: str(path.parent / value)
        for name, each in DECLARATIONS.items()
        if each.kind is FOLDER and (value := getattr(options, name))
    }
    targets = (
        replace(each, options=with_absolute_paths(each.options, path.parent)) for each in others.get("targets", ())
    )
    return Config(path.parent, with_absolute_paths(replace(options, **folders), path.parent), tuple(targets))


def _our_table(project: dict[str, Any]) -> object:
    found: object = {}
    for outer, tools in project.items():
        for inner in tools if loosely(outer) == "tool" and isinstance(tools, dict) else ():
            if (outer, inner) == ("tool", "lockfuzz"):
                found = tools[inner]
            elif loosely(inner) == "lockfuzz":
                raise UsageError(f"[{outer}.{inner}] would be ignored. Write [tool.lockfuzz].")
    return found


def _options(
    table: dict[str, Any], where: Where, other_readers: dict[str, Callable[[str, Any], Any]]
) -> tuple[Options, dict[str, Any]]:
    """The options in a table, and what else it has."""
    names = {each.key or name.replace("_", "-"): name for name, each in declared_for(where).items()}
    kinds = {key: DECLARATIONS[name].kind for key, name in names.items()}
    said = read_table(table, {key: kind.from_config or kind.check for key, kind in kinds.items()} | other_readers)
    options = Options(**{names[key]: value for key, value in said.items() if key in names})
    return options, {key: value for key, value in said.items() if key not in names}


def _targets(key: str, entries: object) -> tuple[TargetEntry, ...]:
    counts: Counter[str] = Counter()
    found = []
    for target, options in dict.fromkeys(
        map(_target, [entries] if isinstance(entries, str) else list_in(key, entries))
    ):
        counts[target] += 1
        found.append(TargetEntry(target, options, target if counts[target] == 1 else f"{target} #{counts[target]}"))
    return tuple(found)


def _target(entry: object) -> tuple[str, Options]:
    table = {"target": entry} if isinstance(entry, str) else table_in("each of targets", entry)
    options, others = _options(table, Where.TARGET, {"target": text_in})
    if sum(map(bool, (others.get("target"), options.command, options.driver, options.race))) != 1:
        raise UsageError("each of targets needs either a target or a command, or else a driver or a race.")
    return options.program or others.get("target") or race_name(options.race or ()), options
