"""What a user can set. Each option is declared once, here: its flag, its key and the check of its value follow."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from typing import Any

from lockfuzz.config import values
from lockfuzz.data.finding import Accepted
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import SEARCHES, Bounds
from lockfuzz.services import PROVIDERS

# Each profile's seconds for one target.
PROFILES = {"quick": 30.0, "nightly": 600.0}
QUICK_SEED = 0


class Where(Flag):
    """Where an option can be given, beside the Python functions that have a keyword for it."""

    SEARCH_FLAGS = auto()  # of `check` and `race`
    DRIVE_FLAGS = auto()  # of every command that runs a lock
    RACE_FLAGS = auto()  # of every command that runs a race
    REPORT_FLAGS = auto()  # of every command that keeps runs
    TABLE = auto()  # [tool.lockfuzz]
    TARGET = auto()  # an entry of its targets


@dataclass(frozen=True)
class Declaration:
    kind: values.ValueKind
    where: Where
    help: str
    metavar: str
    key: str  # in the configuration, if it is not the flag's name


def _option(
    kind: values.ValueKind, where: Where, help: str = "", *, metavar: str = "", key: str = "", default: object = None
) -> Any:
    return field(default=default, metadata={"declaration": Declaration(kind, where, help, metavar, key)})


_SEARCH = Where.SEARCH_FLAGS
_SEARCH_OR_TABLE = _SEARCH | Where.TABLE
_SEARCH_OR_ANY_KEY = _SEARCH_OR_TABLE | Where.TARGET
_DRIVE = Where.DRIVE_FLAGS | Where.RACE_FLAGS
_DRIVE_OR_TARGET = _DRIVE | Where.TARGET
_OF_A_LOCK = Where.DRIVE_FLAGS | Where.TARGET
_OF_A_RACE = Where.RACE_FLAGS | Where.TARGET


@dataclass(frozen=True, kw_only=True)
class Options:
    """None, or empty, where nothing was said."""

    hazards: frozenset[str] | None = _option(
        values.HAZARD_LIST, _SEARCH_OR_ANY_KEY, "the hazards to try (default: all that apply)", metavar="A,B|none"
    )
    promise: frozenset[str] = _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "hazards that it must survive too",
        key="promises",
        default=frozenset(),
    )
    no_promise: frozenset[str] = _option(
        values.HAZARD_LIST,
        _SEARCH_OR_ANY_KEY,
        "hazards that it need not survive",
        key="no-promises",
        default=frozenset(),
    )
    accepted: tuple[Accepted, ...] = _option(values.ACCEPTED_LIST, Where.TABLE | Where.TARGET, default=())
    budget: float | None = _option(
        values.SECONDS, _SEARCH_OR_ANY_KEY, "for each target, shrinking included (default: 30; nightly: 600)"
    )
    schedules: int | None = _option(values.COUNT, _SEARCH_OR_ANY_KEY, "stop after this many schedules")
    until_bug: bool | None = _option(values.SWITCH, _SEARCH, "stop at a target's first bug")
    seed: int | None = _option(values.WHOLE_NUMBER, _SEARCH_OR_TABLE, "repeat a search")
    profile: str | None = _option(
        values.one_of(PROFILES), _SEARCH_OR_TABLE, "quick has a fixed seed; nightly a fresh one, and remembers examples"
    )
    shard: tuple[int, int] | None = _option(
        values.SHARD, _SEARCH, "be one of N machines that search different schedules"
    )
    jobs: int | None = _option(values.COUNT, _SEARCH_OR_TABLE, "searches side by side (default: one for each core)")
    search: str | None = _option(values.one_of(SEARCHES), _SEARCH, "default: stateful; machine is Hypothesis alone")
    bounds: Bounds | None = _option(  # noqa: RUF009 (it returns a field)
        values.BOUNDS, _SEARCH, "of the exhaustive search (default: workers=3,calls=2,pauses=2,faults=1)"
    )
    reports: str | None = _option(
        values.FOLDER, Where.REPORT_FLAGS | Where.TABLE, "where runs are kept (default: reports)"
    )
    command: str | None = _option(
        values.ONE_TEXT,
        _OF_A_LOCK,
        "a shell command that takes the lock on {path} and runs {hold} while it has it",
    )
    driver: str | None = _option(
        values.ONE_TEXT,
        _OF_A_LOCK,
        "a program for the lock on {path} that stays running, and takes one call a line",
        metavar="COMMAND",
    )
    ready: str | None = _option(
        values.PATTERN,
        _OF_A_LOCK,
        "for a command without {hold}: it holds from printing such a line until it ends",
    )
    call: str | None = _option(
        values.TEXT, _OF_A_LOCK, "how to make the lock, such as 'target(path, timeout=0)'", metavar="EXPRESSION"
    )
    acquire: str | None = _option(
        values.TEXT,
        _OF_A_LOCK,
        "a method's name, or an expression such as 'lock.create(os.getpid())'",
        metavar="METHOD",
    )
    release: str | None = _option(
        values.TEXT, _OF_A_LOCK, "likewise, with `handle` for what acquire returned; or exit", metavar="METHOD"
    )
    race: tuple[object, ...] | None = _option(values.ROUTINES, Where.TARGET)
    prepare: object = _option(values.A_ROUTINE, _OF_A_RACE, "makes what is there when a race starts; it runs once")
    observe: object = _option(values.A_ROUTINE, _OF_A_RACE, "shows what the operations of a race have left")
    busy: str | None = _option(
        values.REFUSALS,
        _DRIVE_OR_TARGET,
        "the exceptions that mean a refusal, or None; in a race, exit statuses too",
        metavar="EXCEPTION,...",
    )
    lease: float | None = _option(values.SECONDS, _OF_A_LOCK, "the lock runs out after this long")
    needs: str | None = _option(
        values.one_of(PROVIDERS), _DRIVE_OR_TARGET, "start this server, and give its address for {path}"
    )
    env: tuple[str, ...] | None = _option(
        values.ENVIRONMENT,
        _DRIVE_OR_TARGET,
        "for the workers; {path} is the resource or the folder, or the server's address",
    )
    setup: str | None = _option(values.EXPRESSION, _DRIVE_OR_TARGET, "runs once after the import, as django.setup()")
    argv: str | None = _option(values.WORDS, _OF_A_LOCK, "the command line that workers show in /proc")
    private: tuple[str, ...] | None = _option(
        values.PATHS, _DRIVE_OR_TARGET | Where.TABLE, "the workers find an empty folder there, or no file"
    )
    allow: tuple[str, ...] | None = _option(
        values.PATHS_OR_ADDRESSES,
        _DRIVE_OR_TARGET | Where.TABLE,
        "the workers really reach this, which has no part in what is tested",
    )
    beside: object = _option(values.A_LOCK, _OF_A_LOCK, "a second lock, or a command")
    beside_path: str | None = _option(
        values.FOLDER, _OF_A_LOCK, "comes first on the second lock's import path, for another version"
    )
    dir: str | None = _option(
        values.FOLDER, _DRIVE | Where.TABLE, "where sandboxes are made (default: the temporary folder)"
    )
    dsn: str | None = _option(values.TEXT, _DRIVE, "your own PostgreSQL server (default: a throwaway one)")
    pooler: bool | None = _option(
        values.SWITCH, _DRIVE_OR_TARGET | Where.TABLE, "put PgBouncer in transaction mode before the server"
    )

    @property
    def program(self) -> str | None:
        """The lock's shell command, in either form."""
        return self.driver if self.command is None else self.command

    def over(self, weaker: "Options") -> "Options":
        """Promises, accepted findings, and private and allowed paths add up. For the rest, ours win."""
        said = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        said["promise"] = (weaker.promise - self.no_promise) | self.promise
        said["no_promise"] = (weaker.no_promise - self.promise) | self.no_promise
        said["accepted"] = self.accepted + weaker.accepted
        for name in ("private", "allow"):
            said[name] = tuple(dict.fromkeys((*(getattr(weaker, name) or ()), *(getattr(self, name) or ())))) or None
        if self.env:  # NAME=*** stands for the value that is given elsewhere.
            elsewhere = {without_value(each): each for each in weaker.env or ()}
            said["env"] = tuple(elsewhere.get(each, each) for each in self.env)
        return replace(weaker, **said)

    def with_seed(self) -> "Options":
        if self.seed is not None:
            return self
        return replace(self, seed=secrets.randbelow(2**31) if self.profile == "nightly" else QUICK_SEED)


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata["declaration"] for each in fields(Options)}


def declared_for(where: Where) -> dict[str, Declaration]:
    return {name: each for name, each in DECLARATIONS.items() if where & each.where}


def options_from(**given: Any) -> Options:
    """Check a caller's arguments, and put them as the engine wants them."""
    said = {name: DECLARATIONS[name].kind.check(name, value) for name, value in given.items() if value is not None}
    return Options(**said)


def options_among(arguments: Mapping[str, Any]) -> Options:
    """Those of a function's or a command's arguments that are options."""
    return options_from(**{name: value for name, value in arguments.items() if name in DECLARATIONS})


def with_absolute_paths(options: Options, folder: str | os.PathLike[str]) -> Options:
    """Takes the relative paths of `private` and `allow` from that folder."""
    private = tuple(values.absolute(each, folder) for each in options.private or ())
    allow = tuple(each if values.is_address(each) else values.absolute(each, folder) for each in options.allow or ())
    return replace(options, private=private or None, allow=allow or None)
