"""Turns the name, class or function that a user gives into a `Target` that a worker process can load."""

import inspect
import os
import re
from collections.abc import Iterable
from pathlib import Path

from lockfuzz.data.errors import UsageError, unknown
from lockfuzz.data.target import Target
from lockfuzz.targets import BUNDLED


def locate(target: object, roots: Iterable[Path]) -> Target:
    """Takes a class, a function, a bundled name, `file.py:Name` or `package.module:Name`."""
    if not isinstance(target, str):
        return _from_object(target)
    if target in BUNDLED:
        return Target(target, target)
    location, _, name = target.rpartition(":")
    if not location or not name:
        if target.rstrip(":").endswith(".py") or "/" in target:
            raise UsageError(
                f"{target} does not say which class or function to check. Write {target.rstrip(':')}:Name."
            )
        raise UsageError(f"{unknown('target', target, BUNDLED)} Or write path/to/file.py:Name or package.module:Name.")
    if not location.endswith(".py"):
        if not all(part.isidentifier() for part in location.split(".")):
            raise UsageError(f"{location} is neither a .py file nor the name of a module.")
        return Target(target, target)
    for root in (Path.cwd(), *roots):
        if (root / location).is_file():
            return Target(target, f"{os.path.abspath(root / location)}:{name}")
    raise UsageError(f"there is no file {location}.")


def target_name(target: object) -> str:
    """Returns the name that a target has in reports, without looking for its file or pickling it."""
    return target if isinstance(target, str) else _by_reference(target).name


def race_name(operations: Iterable[object]) -> str:
    return " + ".join(map(target_name, operations))


def is_a_command(what: object) -> bool:
    """Returns whether an operation of a race is a shell command, as opposed to a function or a function's name.

    Any text is a command unless it looks like `file.py:name` or `package.module:name`. A bare `file.py` that is not
    executable is taken to be a function whose name the user forgot.
    """
    if not isinstance(what, str) or not what or re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", what):
        return False
    return not re.fullmatch(r"\S+\.py:?", what) or os.access(what, os.X_OK)


def command_target(command: str, *, is_a_driver: bool = False) -> Target:
    return Target(command, command=command, is_a_driver=is_a_driver)


def _by_reference(target: object) -> Target:
    """Names an object by its file or module. `source` is empty if a worker cannot import it, as with a closure."""
    if not callable(target):
        raise UsageError(f"a target is a class, a function or its name, not {type(target).__name__!r}.")
    name = getattr(target, "__qualname__", type(target).__name__)
    module = inspect.getmodule(target)
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not module or found is not target or module.__name__ == "__main__":
        return Target(name.replace(".<locals>", ""))
    file = getattr(module, "__file__", None) or ""
    if file.endswith(".py") and "-packages/" not in file:
        shown = os.path.relpath(file) if file.startswith(os.getcwd() + "/") else file
        return Target(f"{shown}:{name}", f"{file}:{name}")
    return Target(f"{module.__name__}:{name}", f"{module.__name__}:{name}")


def _from_object(target: object) -> Target:
    located = _by_reference(target)
    if located.source:
        return located
    import dill

    try:
        return Target(located.name, pickled=dill.dumps(target, recurse=True))
    except Exception as error:
        raise UsageError(
            f"cannot send {located.name} to a worker: {error}. Define it at the top of a module."
        ) from None
