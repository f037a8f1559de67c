"""Runs the functions and commands of a race, and gives each one's result as text."""

import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from .adapter import PrepareFailed, Waiter, class_name, describe, place_of
from .command import expand
from .exits import run_exit_handlers
from .results import bounded, canonical

_LONGEST_COMPLAINT = 2000  # In characters.
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class RoutineResult(NamedTuple):
    text: str
    failure: str = ""  # The class of the exception, or the exit status, if it failed.
    complaint: str = ""  # What it said, if it failed.
    names: tuple[str, ...] = ()  # With any of these in --busy, it was refused.
    output: str = ""


Routine = Callable[[str, str, Waiter], RoutineResult]  # It is given the path and the worker's letter.


class RaceTarget:
    """All the code of a race. It is called with the number of an operation."""

    def __init__(self, operations: list[Routine], prepare: Routine | None, observe: Routine | None) -> None:
        self._operations, self._prepare, self._observe = operations, prepare, observe

    def __call__(self, number: int, path: str, worker: str, waiter: Waiter, busy: tuple[str, ...]) -> tuple[Any, ...]:
        result = self._operations[number](path, worker, waiter)
        status = "worked" if set(result.names).isdisjoint(busy) else "busy"
        return status, result.complaint, result.failure, 0, bounded(result.text)

    def prepare(self, path: str) -> None:
        assert self._prepare
        if (result := self._prepare(path, "", Waiter())).failure:
            raise PrepareFailed(f"{result.text}. {result.complaint}".strip())

    def observe(self, path: str, waiter: Waiter) -> tuple[str, str]:
        """Return its result, which includes what it prints, and its complaint if it fails."""
        assert self._observe
        result = self._observe(path, "", waiter)
        parts = [f"prints {result.output!r}"] if result.output else []
        if not parts or result.text not in ("returns None", "exits with 0"):
            parts.append(result.text)
        return bounded(" and ".join(parts)), result.complaint


def command_routine(command: str, folder: str) -> Routine:
    """`folder` is for the command's output."""

    def run(path: str, worker: str, waiter: Waiter) -> RoutineResult:
        values = {"path": path, "worker": worker}
        environment = {**os.environ, **{f"LOCKFUZZ_{name.upper()}": value for name, value in values.items()}}
        files = _output_files(folder)
        actions = [(os.POSIX_SPAWN_OPEN, number, file, _NEW_FILE, 0o600) for number, file in enumerate(files, 1)]
        arguments = ["sh", "-c", expand(command, values)]
        shell = os.posix_spawn("/bin/sh", arguments, environment, file_actions=actions, setsigdef=[13])
        status = os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
        output, errors = map(_read, files)
        return _exit_result(status, errors.strip()[-_LONGEST_COMPLAINT:])._replace(output=output)

    return run


def function_routine(function: Callable[..., Any], folder: str) -> Routine:
    arguments_for = _way_to_call(function)

    def run(path: str, worker: str, waiter: Waiter) -> RoutineResult:
        files = _output_files(folder)
        for number, file in enumerate(files, 1):
            os.dup2(descriptor := os.open(file, _NEW_FILE, 0o600), number)
            os.close(descriptor)
        try:
            text = canonical(waiter.result(function(*arguments_for(path, worker))))
            result = RoutineResult(f"returns {text}", names=(text,) if text in ("False", "None") else ())
        except SystemExit as end:
            code = end.code or 0
            result = (
                _exit_result(code, "") if isinstance(code, int) else _exit_result(1, str(code)[:_LONGEST_COMPLAINT])
            )
            result = result._replace(names=(*result.names, "SystemExit") if code else ())
        except BaseException as error:
            names = tuple(name for kind in type(error).__mro__ for name in (kind.__name__, class_name(kind)))
            text = f"raises {type(error).__name__}"
            result = RoutineResult(text, class_name(type(error)), describe(error) + place_of(error), names)
        run_exit_handlers()  # They and the threads that an operation leaves running are part of it, and can race too.
        return result._replace(output=_read(files[0]))

    return run


def _exit_result(status: int, complaint: str) -> RoutineResult:
    text = f"exits with {status}" if status >= 0 else f"dies of signal {-status}"
    return RoutineResult(text, str(status), complaint, (str(status),)) if status else RoutineResult(text)


def _way_to_call(function: Callable[..., Any]) -> Callable[[str, str], list[object]]:
    """A second parameter gets the worker's letter, unless it has a default and another name."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some of Python's own functions have none.
        return lambda path, worker: [path]
    every = signature.parameters.values()
    positional = [each for each in every if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    second = positional[1] if positional[1:] and positional[1].kind is not positional[1].VAR_POSITIONAL else None
    count = 2 if second and (second.default is second.empty or second.name == "worker") else min(1, len(positional))
    try:
        signature.bind(*[""] * count)
    except TypeError:
        name = getattr(function, "__name__", "it")
        raise TypeError(f"{name} takes {signature}, but it is called with (path) or (path, worker)") from None
    annotation = str(positional[0].annotation) if positional else ""
    kind: Callable[[str], object] = str
    if "Path" in annotation and "str" not in annotation:
        from pathlib import Path

        kind = Path
    return lambda path, worker: [kind(path), worker][:count]


def _output_files(folder: str) -> list[str]:
    return [f"{folder}/{os.getpid()}.{stream}" for stream in ("stdout", "stderr")]


def _read(path: str) -> str:
    with open(path, errors="backslashreplace") as file:
        return file.read()
