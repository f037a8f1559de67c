"""From what a user names or passes, to a target that a worker can load."""

import inspect
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from lockfuzz.data.errors import UsageError, unknown
from lockfuzz.data.settings import Workspace
from lockfuzz.data.target import Target
from lockfuzz.targets import BUNDLED


def locate(target: object, roots: Iterable[Path] = ()) -> Target:
    """A file is looked for in the working folder, then in `roots`."""
    if not isinstance(target, str):
        return _from_object(target)
    if target in BUNDLED:
        return Target(target, target)
    place, _, name = target.rpartition(":")
    if not place or not name:
        if target.rstrip(":").endswith(".py") or "/" in target:
            raise UsageError(
                f"{target} does not say which class or function to check. Write {target.rstrip(':')}:Name."
            )
        raise UsageError(f"{unknown('target', target, BUNDLED)} Or write path/to/file.py:Name or package.module:Name.")
    if not place.endswith(".py"):
        if not all(part.isidentifier() for part in place.split(".")):
            raise UsageError(f"{place} is neither a .py file nor the name of a module.")
        return Target(target, target)
    for root in (Path.cwd(), *roots):
        if (root / place).is_file():
            return Target(target, f"{os.path.abspath(root / place)}:{name}")
    raise UsageError(f"there is no file {place}.")


def target_name(target: object) -> str:
    """Without looking for its file, or packing it."""
    return target if isinstance(target, str) else _by_reference(target).name


def race_name(operations: Iterable[object]) -> str:
    return " + ".join(map(target_name, operations))


def is_a_command(what: object) -> bool:
    """In a race, any text is one unless it looks like `file.py:name` or `package.module:name`.

    A bare `file.py` that cannot be executed is taken for a function whose name was left out.
    """
    if not isinstance(what, str) or not what or re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", what):
        return False
    return not re.fullmatch(r"\S+\.py:?", what) or os.access(what, os.X_OK)


def command_target(command: str, *, is_a_driver: bool = False) -> Target:
    return Target(command, command=command, is_a_driver=is_a_driver)


def workspace_here(
    folder: str | os.PathLike[str] | None = None, dsn: str = "", *, pooler: bool = False, roots: Iterable[Path] = ()
) -> Workspace:
    """Workers import what the caller can, and what is in its project."""
    here = os.getcwd()
    if folder and not os.path.isdir(folder):
        raise UsageError(f"the folder for sandboxes, {folder}, does not exist.")
    projects = [here, *map(str, roots)]
    entries = [*projects, *map(os.path.abspath, sys.path), *(f"{project}/src" for project in projects)]
    return Workspace(
        folder=os.path.abspath(folder) if folder else "",
        sys_path=tuple(dict.fromkeys(entries)),
        working_folder=here,
        dsn=dsn,
        pooler=pooler,
    )


def _by_reference(target: object) -> Target:
    """It has no source if no import can reach it."""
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
