"""Declares every option that a user can set.

Each option is declared once, as a row of `DECLARATIONS`. Its command-line flag, its key in pyproject.toml and the
validation of its value are all derived from that row. Its keyword in Python is typed in `keywords.py`. Its value ends
up in the field of the same name of a `Target`, a `Workspace` or the `Settings`, which also has its default.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from lockfuzz.config import values
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import MOST_SECONDS, SEARCHES, Settings
from lockfuzz.services import PROVIDERS

PROFILES = {"quick": MOST_SECONDS, "nightly": 600.0}  # The default number of seconds for which a target is searched.


class Where(Flag):
    """The commands and the parts of the configuration that accept an option."""

    LOCK_SEARCH = auto()  # A flag of `check`.
    RACE_SEARCH = auto()  # A flag of `race`.
    LOCK = auto()  # A flag of every command that runs a lock, such as `check` or `replay`.
    RACE = auto()  # A flag of every command that runs a race.
    REPORTS = auto()  # A flag of `check`, `race`, `merge` and `prune`.
    TABLE = auto()  # A key of the [tool.lockfuzz] table.
    TARGET = auto()  # A key of an entry in that table's `targets` list.


@dataclass(frozen=True)
class Declaration:
    kind: values.ValueKind
    where: Where
    flag: dict[str, Any]  # The keywords for argparse's `add_argument`.
    key: str  # The key in pyproject.toml, if it differs from the flag's name.


def _option(kind: values.ValueKind, where: Where, help: str = "", *, key: str = "", **flag: str) -> Declaration:
    return Declaration(kind, where, kind.flag | flag | {"help": help}, key)


_SEARCH = Where.LOCK_SEARCH | Where.RACE_SEARCH
_SEARCH_OR_TABLE = _SEARCH | Where.TABLE
_SEARCH_OR_ANY_KEY = _SEARCH_OR_TABLE | Where.TARGET
_DRIVE = Where.LOCK | Where.RACE
_OF_A_LOCK = Where.LOCK | Where.TARGET
_OF_A_RACE = Where.RACE | Where.TARGET
_OF_EITHER = _OF_A_LOCK | _OF_A_RACE

DECLARATIONS = {
    "hazards": _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "the hazards to try; `lockfuzz list` shows them (default: all that apply)",
        metavar="A,B|none",
    ),
    "promise": _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "more hazards that the target must survive, so that a break under them is a bug",
        key="promises",
    ),
    "no_promise": _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "hazards that the target need not survive, so that a break under them fails nothing",
        key="no-promises",
    ),
    "accepted": _option(values.ACCEPTED_LIST, Where.TABLE | Where.TARGET),
    "budget": _option(
        values.SECONDS,
        _SEARCH_OR_ANY_KEY,
        "how long to search each target, including the time to shrink findings (default: until done; nightly: 600)",
    ),
    "schedules": _option(
        values.COUNT_OR_ZERO,
        _SEARCH_OR_ANY_KEY,
        "stop after this many real schedules beyond the floor, which is the bounds that a pass needs",
    ),
    "until_bug": _option(values.SWITCH, _SEARCH, "stop at each target's first bug, and try only promised hazards"),
    "seed": _option(
        values.WHOLE_NUMBER, _SEARCH_OR_TABLE, "the random seed; give an earlier run's seed to repeat its search"
    ),
    "profile": _option(
        values.one_of(PROFILES),
        _SEARCH_OR_TABLE,
        "quick (the default) uses a fixed seed; nightly uses a fresh seed and a longer budget,"
        " and starts from the schedules that the last nightly run saved",
    ),
    "shard": _option(values.SHARD, _SEARCH, "run as machine I of N, where each machine searches different schedules"),
    "jobs": _option(values.COUNT, _SEARCH_OR_TABLE, "how many searches run in parallel (default: one for each core)"),
    "search": _option(
        values.one_of(SEARCHES),
        _SEARCH,
        "what follows the floor: stateful (the default) mixes systematic and random schedules,"
        " machine runs only random ones, and exhaustive tries every schedule within --bounds",
    ),
    "bounds": _option(
        values.BOUNDS,
        Where.LOCK_SEARCH,
        "the maximum size of a schedule in --search exhaustive (default: workers=3,calls=2,pauses=2,faults=1)",
    ),
    "reports": _option(
        values.FOLDER, Where.REPORTS | Where.TABLE, "the folder that holds each run's report (default: reports)"
    ),
    "command": _option(
        values.COMMAND,
        _OF_A_LOCK,
        "a shell command that takes the lock on {path}, and runs {hold} while it holds the lock",
    ),
    "driver": _option(
        values.COMMAND,
        _OF_A_LOCK,
        "a program that is given {path}, reads calls from its input, and makes them on a lock in any language;"
        " `lockfuzz init --language` writes such a program",
    ),
    "ready": _option(
        values.PATTERN,
        _OF_A_LOCK,
        "for a --command without {hold}: the program holds the lock from when it prints a matching line until it ends",
    ),
    "call": _option(
        values.TEXT,
        _OF_A_LOCK,
        "a Python expression that makes the lock object, such as 'target(path, timeout=0)'",
        metavar="EXPRESSION",
    ),
    "acquire": _option(
        values.METHOD,
        _OF_A_LOCK,
        "the name of the method that acquires, or an expression such as 'lock.create(os.getpid())'",
    ),
    "release": _option(
        values.METHOD,
        _OF_A_LOCK,
        "the name of the method that releases, or an expression in which `handle` is what acquire returned;"
        " `exit` says that the lock is held until its process ends",
    ),
    "race": _option(values.ROUTINES, Where.TARGET),
    "prepare": _option(
        values.A_ROUTINE,
        _OF_EITHER,
        "a function or command that makes the files or data from which every schedule starts",
    ),
    "focus": _option(values.GLOBS, Where.RACE_SEARCH | Where.TARGET, "pause and kill only at calls on these paths"),
    "observe": _option(
        values.A_ROUTINE,
        _OF_A_RACE,
        "a function or command that returns or prints what the operations of a race left behind",
    ),
    "busy": _option(
        values.REFUSALS,
        _OF_EITHER,
        "the exceptions with which a call says that it is busy, or None if a lock returns None for that",
    ),
    "lease": _option(values.SECONDS, _OF_A_LOCK, "the time after which the lock expires"),
    "needs": _option(
        values.one_of(PROVIDERS),
        _OF_EITHER,
        "start a throwaway server of this kind, and give the target its URL instead of a path",
    ),
    "env": _option(
        values.ENVIRONMENT,
        _OF_EITHER,
        "set an environment variable in the workers; {path} in the value is the path or URL that the target is given",
    ),
    "setup": _option(
        values.EXPRESSION,
        _OF_EITHER,
        "a Python expression to run once after the target is imported, such as 'django.setup()'",
    ),
    "argv": _option(values.WORDS, _OF_A_LOCK, "the command line that the workers show in /proc and sys.argv"),
    "private": _option(
        values.PATHS,
        _OF_EITHER | Where.TABLE,
        "hide this real path from the workers, which find an empty folder there, or no file",
    ),
    "allow": _option(
        values.PATHS_OR_ADDRESSES,
        _OF_EITHER | Where.TABLE,
        "let the workers really use this path or server outside the sandbox; it must have no part in what is tested",
    ),
    "beside": _option(
        values.A_LOCK,
        _OF_A_LOCK,
        "a second lock or command that some workers run on the same resource, to test an upgrade",
    ),
    "beside_path": _option(
        values.FOLDER,
        _OF_A_LOCK,
        "a folder with another version of the lock, which some workers import instead, to test an upgrade",
    ),
    "dir": _option(
        values.FOLDER,
        _DRIVE | Where.TABLE,
        "the folder in which to make the sandboxes, whose file system is thus tested (default: the temporary folder)",
    ),
    "dsn": _option(
        values.TEXT, _DRIVE, "the address of your own PostgreSQL server (default: start a throwaway server)"
    ),
    "pooler": _option(
        values.SWITCH,
        _OF_EITHER | Where.TABLE,
        "put PgBouncer, in transaction mode, between the workers and PostgreSQL",
    ),
}


class Options(dict[str, Any]):
    """The options that one source, such as the command line, has given. Any other declared option reads as None."""

    def __init__(self, given: Mapping[str, Any] = {}, /, **changes: Any) -> None:
        super().__init__({name: value for name, value in {**given, **changes}.items() if value is not None})

    def __missing__(self, name: str) -> None:
        if name not in DECLARATIONS:
            raise KeyError(name)

    @property
    def program(self) -> str | None:
        program: str | None = self.get("command", self["driver"])
        return program

    def only(self, *names: str) -> "Options":
        return Options({name: self[name] for name in names})

    def over(self, weaker: "Options") -> "Options":
        """Returns these options, filled in from `weaker`. Promises, acceptances and paths are merged from both."""
        merged, nothing = Options(weaker, **self), frozenset[str]()
        for name, opposite in (("promise", "no_promise"), ("no_promise", "promise")):
            merged[name] = (weaker.get(name, nothing) - self.get(opposite, nothing)) | self.get(name, nothing)
        merged["accepted"] = self.get("accepted", ()) + weaker.get("accepted", ())
        for name in ("private", "allow"):
            merged[name] = tuple(dict.fromkeys(weaker.get(name, ()) + self.get(name, ())))
        if self["env"]:  # Reports hide a value as NAME=***. If `weaker` sets that variable, its value is used.
            elsewhere = {without_value(each): each for each in weaker.get("env", ())}
            merged["env"] = tuple(elsewhere.get(each, each) for each in self["env"])
        return merged

    def for_a_run(self, project: "Options", fresh_seed: int, usual_reports: str = "reports") -> "Options":
        """Returns these options with the seed, the profile and the reports folder that a run's targets share."""
        options = self.over(project)
        usual_seed = fresh_seed if options["profile"] == "nightly" else Settings().seed
        usual = {"seed": usual_seed, "profile": "quick", "reports": usual_reports}
        return Options(self, **usual | options.only(*usual))

    def with_absolute_paths(self, folder: str | os.PathLike[str]) -> "Options":
        """Returns these options with each relative path in `private` and `allow` taken to start from `folder`."""
        private = tuple(values.absolute(each, folder) for each in self.get("private", ()))
        allow = (each if values.is_address(each) else values.absolute(each, folder) for each in self.get("allow", ()))
        return Options(self, private=private, allow=tuple(allow))


def declared_for(where: Where) -> dict[str, Declaration]:
    return {name: each for name, each in DECLARATIONS.items() if where & each.where}


def options_from(**given: Any) -> Options:
    """Validates the options that a caller gives. One that is None is left out."""
    return Options({name: DECLARATIONS[name].kind.check(name, value) for name, value in Options(given).items()})
