"""Declares the keywords of `check`, `race`, `replay` and `campaigns`, with the types in which a caller gives them.

Each keyword is a field of `Options`, and None means that it is not given.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import ParamSpec, TypedDict, TypeVar, get_args

from lockfuzz.data.finding import Accepted

Lock = str | Callable[..., object]  # A class, a function, or its name as on the command line.
Routine = str | Callable[..., object]  # A function, a function's name, or a shell command.
Names = str | Iterable[str]
Folder = str | os.PathLike[str]
Paths = Folder | Sequence[Folder]
Refusal = str | int | type[BaseException]  # An exception's class or name, or an exit status, that means "busy".

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


class WorkerKeywords(TypedDict, total=False):
    prepare: Routine | None
    busy: Refusal | Sequence[Refusal] | None
    needs: str | None
    env: Names | Mapping[str, str] | None
    setup: str | None
    private: Paths | None
    allow: Paths | None
    dsn: str | None
    pooler: bool | None


class LockKeywords(WorkerKeywords, total=False):
    command: str | None
    driver: str | None
    call: str | None
    acquire: str | None
    release: str | None
    lease: float | None
    ready: str | None
    argv: str | None
    beside: Lock | None
    beside_path: Folder | None


class HazardKeywords(TypedDict, total=False):
    hazards: Names | None
    promise: Names | None
    no_promise: Names | None
    accepted: Iterable[Accepted] | None
    schedules: int | None


class SearchKeywords(HazardKeywords, total=False):
    budget: float | None
    until_bug: bool | None
    seed: int | None
    jobs: int | None
    search: str | None
    dir: Folder | None
    reports: Folder | None


class CheckKeywords(SearchKeywords, LockKeywords): ...


class RaceKeywords(SearchKeywords, WorkerKeywords, total=False):
    observe: Routine | None
    focus: Paths | None


class LockOrRaceKeywords(LockKeywords, total=False):
    race: Routine | Sequence[Routine] | None
    observe: Routine | None


class ReplayKeywords(LockOrRaceKeywords, total=False):
    dir: Folder | None


class CampaignKeywords(HazardKeywords, LockOrRaceKeywords, total=False):
    focus: Paths | None


def spelled_out(function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """Makes a function with `**keywords: Unpack[...]` refuse any other keyword, and show its own in `help()`."""
    written = inspect.signature(function)
    *parameters, keywords = written.parameters.values()
    for name, kind in get_args(keywords.annotation)[0].__annotations__.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
    signature = written.replace(parameters=parameters)

    @wraps(function)
    def checked(*arguments: Arguments.args, **given: Arguments.kwargs) -> Outcome:
        try:
            signature.bind(*arguments, **given)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        return function(*arguments, **given)

    vars(checked)["__signature__"] = signature
    return checked
