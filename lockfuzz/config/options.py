"""Declares every option that a user can set.

Each option is declared once, as a field of `Options`. Its command-line flag, its key in pyproject.toml and the
validation of its value are all derived from that declaration. Its keyword in Python is typed in `keywords.py`.
"""

import os
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from typing import Any

from lockfuzz.config import values
from lockfuzz.data.finding import Accepted
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import MOST_SECONDS, SEARCHES, Bounds
from lockfuzz.services import PROVIDERS

PROFILES = {"quick": MOST_SECONDS, "nightly": 600.0}  # The default number of seconds for which a target is searched.
QUICK_SEED = 0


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


def _option(
    kind: values.ValueKind, where: Where, help: str = "", *, key: str = "", default: object = None, **flag: str
) -> Any:
    declaration = Declaration(kind, where, kind.flag | flag | {"help": help}, key)
    return field(default=default, metadata={"declaration": declaration})


_SEARCH = Where.LOCK_SEARCH | Where.RACE_SEARCH
_SEARCH_OR_TABLE = _SEARCH | Where.TABLE
_SEARCH_OR_ANY_KEY = _SEARCH_OR_TABLE | Where.TARGET
_DRIVE = Where.LOCK | Where.RACE
_OF_A_LOCK = Where.LOCK | Where.TARGET
_OF_A_RACE = Where.RACE | Where.TARGET
_OF_EITHER = _OF_A_LOCK | _OF_A_RACE


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the options from one source, such as the command line. An option that was not given is None or empty."""

    hazards: frozenset[str] | None = _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "the hazards to try; `lockfuzz list` shows them (default: all that apply)",
        metavar="A,B|none",
    )
    promise: frozenset[str] = _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "more hazards that the target must survive, so that a break under them is a bug",
        key="promises",
        default=frozenset(),
    )
    no_promise: frozenset[str] = _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "hazards that the target need not survive, so that a break under them fails nothing",
        key="no-promises",
        default=frozenset(),
    )
    accepted: tuple[Accepted, ...] = _option(values.ACCEPTED_LIST, Where.TABLE | Where.TARGET, default=())
    budget: float | None = _option(
        values.SECONDS,
        _SEARCH_OR_ANY_KEY,
        "how long to search each target, including the time to shrink findings (default: until done; nightly: 600)",
    )
    schedules: int | None = _option(
        values.COUNT_OR_ZERO,
        _SEARCH_OR_ANY_KEY,
        "stop after this many real schedules beyond the floor, which is the bounds that a pass needs",
    )
    until_bug: bool | None = _option(
        values.SWITCH, _SEARCH, "stop at each target's first bug, and try only promised hazards"
    )
    seed: int | None = _option(
        values.WHOLE_NUMBER, _SEARCH_OR_TABLE, "the random seed; give an earlier run's seed to repeat its search"
    )
    profile: str | None = _option(
        values.one_of(PROFILES),
        _SEARCH_OR_TABLE,
        "quick (the default) uses a fixed seed; nightly uses a fresh seed and a longer budget,"
        " and starts from the schedules that the last nightly run saved",
    )
    shard: tuple[int, int] | None = _option(
        values.SHARD, _SEARCH, "run as machine I of N, where each machine searches different schedules"
    )
    jobs: int | None = _option(
        values.COUNT, _SEARCH_OR_TABLE, "how many searches run in parallel (default: one for each core)"
    )
    search: str | None = _option(
        values.one_of(SEARCHES),
        _SEARCH,
        "what follows the floor: stateful (the default) mixes systematic and random schedules,"
        " machine runs only random ones, and exhaustive tries every schedule within --bounds",
    )
    bounds: Bounds | None = _option(  # noqa: RUF009 (`_option` returns a dataclass field.)
        values.BOUNDS,
        Where.LOCK_SEARCH,
        "the maximum size of a schedule in --search exhaustive (default: workers=3,calls=2,pauses=2,faults=1)",
    )
    reports: str | None = _option(
        values.FOLDER, Where.REPORTS | Where.TABLE, "the folder that holds each run's report (default: reports)"
    )
    command: str | None = _option(
        values.COMMAND,
        _OF_A_LOCK,
        "a shell command that takes the lock on {path}, and runs {hold} while it holds the lock",
    )
    driver: str | None = _option(
        values.COMMAND,
        _OF_A_LOCK,
        "a program that is given {path}, reads calls from its input, and makes them on a lock in any language;"
        " `lockfuzz init --language` writes such a program",
    )
    ready: str | None = _option(
        values.PATTERN,
        _OF_A_LOCK,
        "for a --command without {hold}: the program holds the lock from when it prints a matching line until it ends",
    )
    call: str | None = _option(
        values.TEXT,
        _OF_A_LOCK,
        "a Python expression that makes the lock object, such as 'target(path, timeout=0)'",
        metavar="EXPRESSION",
    )
    acquire: str | None = _option(
        values.METHOD,
        _OF_A_LOCK,
        "the name of the method that acquires, or an expression such as 'lock.create(os.getpid())'",
    )
    release: str | None = _option(
        values.METHOD,
        _OF_A_LOCK,
        "the name of the method that releases, or an expression in which `handle` is what acquire returned;"
        " `exit` says that the lock is held until its process ends",
    )
    race: tuple[object, ...] | None = _option(values.ROUTINES, Where.TARGET)
    prepare: object = _option(
        values.A_ROUTINE,
        _OF_EITHER,
        "a function or command that makes the files or data from which every schedule starts",
    )
    focus: tuple[str, ...] | None = _option(
        values.GLOBS, Where.RACE_SEARCH | Where.TARGET, "pause and kill only at calls on these paths"
    )
    observe: object = _option(
        values.A_ROUTINE,
        _OF_A_RACE,
        "a function or command that returns or prints what the operations of a race left behind",
    )
    busy: str | None = _option(
        values.REFUSALS,
        _OF_EITHER,
        "the exceptions with which a call says that it is busy, or None if a lock returns None for that",
    )
    lease: float | None = _option(values.SECONDS, _OF_A_LOCK, "the time after which the lock expires")
    needs: str | None = _option(
        values.one_of(PROVIDERS),
        _OF_EITHER,
        "start a throwaway server of this kind, and give the target its URL instead of a path",
    )
    env: tuple[str, ...] | None = _option(
        values.ENVIRONMENT,
        _OF_EITHER,
        "set an environment variable in the workers; {path} in the value is the path or URL that the target is given",
    )
    setup: str | None = _option(
        values.EXPRESSION,
        _OF_EITHER,
        "a Python expression to run once after the target is imported, such as 'django.setup()'",
    )
    argv: str | None = _option(values.WORDS, _OF_A_LOCK, "the command line that the workers show in /proc and sys.argv")
    private: tuple[str, ...] | None = _option(
        values.PATHS,
        _OF_EITHER | Where.TABLE,
        "hide this real path from the workers, which find an empty folder there, or no file",
    )
    allow: tuple[str, ...] | None = _option(
        values.PATHS_OR_ADDRESSES,
        _OF_EITHER | Where.TABLE,
        "let the workers really use this path or server outside the sandbox; it must have no part in what is tested",
    )
    beside: object = _option(
        values.A_LOCK,
        _OF_A_LOCK,
        "a second lock or command that some workers run on the same resource, to test an upgrade",
    )
    beside_path: str | None = _option(
        values.FOLDER,
        _OF_A_LOCK,
        "a folder with another version of the lock, which some workers import instead, to test an upgrade",
    )
    dir: str | None = _option(
        values.FOLDER,
        _DRIVE | Where.TABLE,
        "the folder in which to make the sandboxes, whose file system is thus tested (default: the temporary folder)",
    )
    dsn: str | None = _option(
        values.TEXT, _DRIVE, "the address of your own PostgreSQL server (default: start a throwaway server)"
    )
    pooler: bool | None = _option(
        values.SWITCH,
        _OF_EITHER | Where.TABLE,
        "put PgBouncer, in transaction mode, between the workers and PostgreSQL",
    )

    @property
    def program(self) -> str | None:
        return self.driver if self.command is None else self.command

    def over(self, weaker: "Options") -> "Options":
        """Returns these options, filled in from `weaker`. Promises, acceptances and paths are merged from both."""
        said = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        said["promise"] = (weaker.promise - self.no_promise) | self.promise
        said["no_promise"] = (weaker.no_promise - self.promise) | self.no_promise
        said["accepted"] = self.accepted + weaker.accepted
        for name in ("private", "allow"):
            said[name] = tuple(dict.fromkeys((*(getattr(weaker, name) or ()), *(getattr(self, name) or ())))) or None
        if self.env:  # Reports hide a variable's value as NAME=***. If `weaker` sets that variable, its value is used.
            elsewhere = {without_value(each): each for each in weaker.env or ()}
            said["env"] = tuple(elsewhere.get(each, each) for each in self.env)
        return replace(weaker, **said)

    def for_a_run(self, project: "Options", fresh_seed: int, usual_reports: str = "reports") -> "Options":
        """Returns these options with the seed, the profile and the reports folder that a run's targets share."""
        options = self.over(project)
        usual_seed = fresh_seed if options.profile == "nightly" else QUICK_SEED
        seed = usual_seed if options.seed is None else options.seed
        return replace(self, seed=seed, profile=options.profile or "quick", reports=options.reports or usual_reports)


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata["declaration"] for each in fields(Options)}


def declared_for(where: Where) -> dict[str, Declaration]:
    return {name: each for name, each in DECLARATIONS.items() if where & each.where}


def options_from(**given: Any) -> Options:
    """Validates the options that a caller gives. One that is None is left out."""
    said = {name: DECLARATIONS[name].kind.check(name, value) for name, value in given.items() if value is not None}
    return Options(**said)


def with_absolute_paths(options: Options, folder: str | os.PathLike[str]) -> Options:
    """Returns the options with each relative path in `private` and `allow` made absolute, starting from `folder`."""
    private = tuple(values.absolute(each, folder) for each in options.private or ())
    allow = tuple(each if values.is_address(each) else values.absolute(each, folder) for each in options.allow or ())
    return replace(options, private=private or None, allow=allow or None)
