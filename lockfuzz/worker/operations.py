"""Runs the Python functions and shell commands that `lockfuzz race` tests, and returns the result of each as text."""

import _thread
import dis
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import INCOMPARABLE, LATE_IMPORTS
from .adapter import Waiter, abridged, class_name, describe, location_of
from .command import expand
from .exits import run_exit_handlers
from .results import Incomparable, canonical

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class RoutineResult(NamedTuple):
    """The result of an operation, of `prepare` or of `observe`."""

    text: str  # Such as "returns 3" or "exits with 1".
    failure: str = ""  # The exception's class or the exit status, if it failed.
    complaint: str = ""  # Its error message, if it failed.
    names: tuple[str, ...] = ()  # What --busy can match, such as the exit status or the exception's classes.
    output: str = ""  # Its standard output.


# Runs a function or a shell command, given the path of the resource and the name of the worker, such as "A".
Routine = Callable[[str, str, Waiter], RoutineResult]


class RaceTarget:
    """The competing operations of `lockfuzz race`, and the `observe` that reads their effects."""

    def __init__(self, operations: list[Routine], observe: Routine | None, folder: str) -> None:
        self._operations, self._observe, self._folder = operations, observe, folder

    def __call__(self, number: int, path: str, worker: str, waiter: Waiter, busy: tuple[str, ...]) -> tuple[Any, ...]:
        """Runs an operation. Returns the four values of `Adapter.perform`, and the name of the file with its result."""
        modules = len(sys.modules)
        result = self._operations[number](path, worker, waiter)
        if len(sys.modules) > modules:
            with open(f"{self._folder}/{LATE_IMPORTS}", "a") as file:
                print(*list(sys.modules)[modules:], file=file)
        status = "worked" if set(result.names).isdisjoint(busy) else "busy"
        return status, result.complaint, result.failure, 0, self._saved(result.text)

    def observe(self, path: str, waiter: Waiter) -> tuple[str, str]:
        """Returns the name of the file with the result, which includes what was printed, and any error message."""
        assert self._observe
        result = self._observe(path, "", waiter)
        parts = [f"prints {result.output!r}"] if result.output and not result.text.startswith(INCOMPARABLE) else []
        if not parts or result.text not in ("returns None", "raises nothing", "exits with 0"):
            parts.append(result.text)
        return self._saved(" and ".join(parts)), result.complaint

    def _saved(self, result: str) -> str:
        """Writes a result to a file, because it may not fit in a message, and returns the file's name."""
        name = f"{_thread.get_native_id()}.result"
        with open(f"{self._folder}/{name}", "wb") as file:
            file.write(result.encode(errors="surrogatepass"))
        return name


def command_routine(command: str, folder: str) -> Routine:
    def run(path: str, worker: str, waiter: Waiter) -> RoutineResult:
        values = {"path": path, "worker": worker}
        environment = {**os.environ, **{f"LOCKFUZZ_{name.upper()}": value for name, value in values.items()}}
        files = _output_files(folder)
        actions = [(os.POSIX_SPAWN_OPEN, number, file, _NEW_FILE, 0o600) for number, file in enumerate(files, 1)]
        arguments = ["sh", "-c", expand(command, values)]
        shell = os.posix_spawn("/bin/sh", arguments, environment, file_actions=actions, setsigdef=[13])
        status = os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
        output, errors = map(_read, files)
        return _exit_result(status, abridged(errors.strip()))._replace(output=output)

    return run


def function_routine(function: Callable[..., Any], folder: str, *, observes: bool = False) -> Routine:
    """Returns a routine that calls `function` as if it were a whole program, with its output in files in `folder`."""
    arguments_for = _way_to_call(function)
    is_a_check = observes and _can_raise(function)

    def run(path: str, worker: str, waiter: Waiter) -> RoutineResult:
        files = _output_files(folder)
        for number, file in enumerate(files, 1):
            os.dup2(descriptor := os.open(file, _NEW_FILE, 0o600), number)
            os.close(descriptor)
        try:
            text = canonical(waiter.result(function(*arguments_for(path, worker))), has_handles=not observes)
            said = "raises nothing" if is_a_check and text == "None" else f"returns {text}"
            result = RoutineResult(said, names=(text,) if text in ("False", "None") else ())
        except Incomparable as error:
            result = RoutineResult(f"{INCOMPARABLE}{error}")
        except SystemExit as end:
            code = end.code or 0
            result = _exit_result(code, "") if isinstance(code, int) else _exit_result(1, abridged(str(code)))
            result = result._replace(names=(*result.names, "SystemExit") if code else ())
        except BaseException as error:
            names = tuple(name for kind in type(error).__mro__ for name in (kind.__name__, class_name(kind)))
            text = f"raises {type(error).__name__}"
            result = RoutineResult(text, class_name(type(error)), describe(error) + location_of(error), names)
        # An operation's exit handlers and the threads that it leaves running are part of it, and can race too.
        run_exit_handlers()
        return result._replace(output=_read(files[0]))

    return run


def _can_raise(function: Callable[..., Any]) -> bool:
    """Returns whether the function has an `assert` or a `raise` of its own, so that its returning at all tells much."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and any(each.opname == "RAISE_VARARGS" for each in dis.get_instructions(code))


def _exit_result(status: int, complaint: str) -> RoutineResult:
    text = f"exits with {status}" if status >= 0 else f"dies of signal {-status}"
    return RoutineResult(text, str(status), complaint, (str(status),)) if status else RoutineResult(text)


def _way_to_call(function: Callable[..., Any]) -> Callable[[str, str], list[object]]:
    """Returns a function that builds the arguments for `function` from a resource's path and a worker's name."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return lambda path, worker: [path]
    every = signature.parameters.values()
    positional = [each for each in every if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    count = min(1, len(positional))
    if len(positional) > 1:
        second = positional[1]
        if second.kind is not second.VAR_POSITIONAL and (second.default is second.empty or second.name == "worker"):
            count = 2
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
    with open(path, errors="backslashreplace", newline="") as file:
        return file.read()
