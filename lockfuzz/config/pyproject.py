"""Reads `[tool.lockfuzz]` from the nearest pyproject.toml."""

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockfuzz.config.locate import race_name
from lockfuzz.config.options import DECLARATIONS, Options, Where, declared_for
from lockfuzz.config.values import FOLDER, Validator, list_in, read_table, table_in, text_in
from lockfuzz.data.codec import normalized_key, read_bytes
from lockfuzz.data.errors import UsageError


@dataclass(frozen=True)
class TargetEntry:
    target: str  # The lock's name as the user wrote it, or its shell command, or the name of a race.
    options: Options
    name: str  # The name in reports. A second entry for the same target is named `TARGET #2`.


@dataclass(frozen=True)
class Config:
    root: Path = field(default_factory=Path.cwd)  # The folder of pyproject.toml.
    options: Options = field(default_factory=Options)
    targets: tuple[TargetEntry, ...] = ()
    other_roots: tuple[Path, ...] = ()

    @property
    def roots(self) -> tuple[Path, ...]:
        """The folders in which a target's file is looked for, after the working folder."""
        return self.root, *self.other_roots


def load_config() -> Config:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").is_file():
            return read_config(folder / "pyproject.toml")
    return Config()


def reports_folder(given: str | None) -> str:
    return given or load_config().options["reports"] or "reports"


def read_config(path: Path) -> Config:
    """Reads and validates [tool.lockfuzz] in a file. Relative folders and paths start from the file's own folder."""
    data = read_bytes(path)
    try:
        text = data.decode("utf-8-sig")
        table = table_in("[tool.lockfuzz]", _lockfuzz_table(tomllib.loads(text)))
        options, others = _options(table, Where.TABLE, {"targets": _targets})
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (line {line}), as TOML must be. Save it as UTF-8.") from None
    except (UsageError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    folders = {name: str(path.parent / value) for name, value in options.items() if DECLARATIONS[name].kind is FOLDER}
    targets = (
        replace(each, options=each.options.with_absolute_paths(path.parent)) for each in others.get("targets", ())
    )
    return Config(path.parent, Options(options, **folders).with_absolute_paths(path.parent), tuple(targets))


def _lockfuzz_table(project: dict[str, Any]) -> object:
    """Returns the [tool.lockfuzz] table, or an empty one. A near miss such as [tool.LockFuzz] raises `UsageError`."""
    found: object = {}
    for outer, tools in project.items():
        if normalized_key(outer) != "tool" or not isinstance(tools, dict):
            continue
        for inner in tools:
            if (outer, inner) == ("tool", "lockfuzz"):
                found = tools[inner]
            elif normalized_key(inner) == "lockfuzz":
                raise UsageError(f"[{outer}.{inner}] would be ignored. Write [tool.lockfuzz].")
    return found


def _options(table: dict[str, Any], where: Where, others: dict[str, Validator]) -> tuple[Options, dict[str, Any]]:
    """Validates a table. Returns its `Options`, and the values of the keys in `others`, which are not options."""
    names = {each.key or name.replace("_", "-"): name for name, each in declared_for(where).items()}
    kinds = {key: DECLARATIONS[name].kind for key, name in names.items()}
    said = read_table(table, {key: kind.from_config or kind.check for key, kind in kinds.items()} | others)
    options = Options({names[key]: value for key, value in said.items() if key in names})
    return options, {key: value for key, value in said.items() if key not in names}


def _targets(key: str, entries: object) -> tuple[TargetEntry, ...]:
    """Reads the `targets` list. Identical entries count once, and further entries for one target are numbered."""
    found: list[TargetEntry] = []
    for target, options in map(_target, [entries] if isinstance(entries, str) else list_in(key, entries)):
        earlier = [each.options for each in found if each.target == target]
        if options not in earlier:
            found.append(TargetEntry(target, options, f"{target} #{len(earlier) + 1}" if earlier else target))
    return tuple(found)


def _target(entry: object) -> tuple[str, Options]:
    table = {"target": entry} if isinstance(entry, str) else table_in("each of targets", entry)
    options, others = _options(table, Where.TARGET, {"target": text_in})
    if sum(map(bool, (others.get("target"), *options.only("command", "driver", "race").values()))) != 1:
        raise UsageError("each of targets needs exactly one of the keys target, command, driver and race.")
    return options.program or others.get("target") or race_name(options["race"]), options
