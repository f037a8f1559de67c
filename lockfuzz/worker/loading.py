"""Imports a target in a worker or a template, and describes it to the supervisor in plain data."""

from __future__ import annotations

import os
import sys

from .adapter import Loaded, describe, location_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from .operations import Routine

_MODULES: dict[str, ModuleType] = {}  # Those that have been imported so far, by file path or module name.


class LoadError(Exception):
    """The target cannot be loaded. The message gives the reason in words for the user."""

    needs = ""  # The server that the target declares, if it was found before the failure.


def load(request: dict[str, Any]) -> tuple[Loaded | None, dict[str, Any]]:
    """Returns the target, with its description if `request["first"]`. On failure, returns None and an "error"."""
    sys.path[:] = request["sys_path"]
    try:
        if request["argv"]:
            sys.argv = list(request["argv"])
        _MODULES.clear()
        target, module = _find_and_set_up(request)
        given = request.get("prepare") and _routine(request, request["prepare"])
        if not callable(target):
            raise LoadError(f"it is {type(target).__name__!r}, not a class or a function")
        facts: dict[str, Any] = {}
        if request["first"]:
            from .shapes import inspect_target

            facts = inspect_target(target, module)
    except LoadError as error:
        return None, {"error": str(error), "needs": error.needs}
    except BaseException as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        return None, {"error": describe(error) + location_of(error), "missing": missing}
    return Loaded(target, module, given), facts


def _find_and_set_up(request: dict[str, Any]) -> tuple[Any, ModuleType | None]:
    if not request["setup"]:
        return _find(request)
    try:
        target, module = _find(request)
    except LoadError:
        raise
    except Exception:  # Some modules, such as Django's models, cannot be imported until --setup has run.
        _set_up(request["setup"], None)
        _MODULES.clear()
        return _find(request)
    try:
        _set_up(request["setup"], module)
    except LoadError as error:
        error.needs = str(getattr(target, "needs", ""))
        raise
    return target, module


def _set_up(expression: str, module: ModuleType | None) -> None:
    """Evaluates the --setup expression with the module's names. Any unknown name in it is imported as a module."""

    class Names(dict[str, object]):
        def __missing__(self, name: str) -> Any:
            if hasattr(sys.modules["builtins"], name):
                raise KeyError(name)
            try:
                return _import(name)
            except ModuleNotFoundError as error:
                if error.name != name:
                    raise
                raise NameError(f"{name!r} is neither a name in the target's module nor a module") from None

    try:
        eval(compile(expression, "<setup>", "eval"), {}, Names({**getattr(module, "__dict__", {}), "module": module}))
    except Exception as error:
        raise LoadError(f"--setup raised {describe(error)}{location_of(error)}") from None


def _find(request: dict[str, Any]) -> tuple[Any, ModuleType | None]:
    if request["operations"]:
        return _find_a_race(request)
    if request["is_a_driver"]:
        from .driver import driver_starter

        return driver_starter(request["command"], request["scratch"], request["working_folder"]), None
    if request["ready"]:
        from .program import program_lock

        return program_lock(request["command"], request["ready"]), None
    if request["command"]:
        from .command import command_lock

        return command_lock(request["command"], request["scratch"]), None
    return _find_in_python(request)


def _find_a_race(request: dict[str, Any]) -> tuple[Any, ModuleType | None]:
    from .operations import RaceTarget

    operations = [_routine(request, each) for each in request["operations"]]
    observe = request["observe"] and _routine(request, request["observe"], observes=True)
    if request["prepare"]:  # Its module may be the only one whose names --setup can use.
        _routine(request, request["prepare"])
    target = RaceTarget(operations, observe, os.path.join(request["scratch"], "pipes"))
    return target, next(iter(_MODULES.values()), None)


def _routine(request: dict[str, Any], definition: dict[str, Any], *, observes: bool = False) -> Routine:
    from .operations import command_routine, function_routine

    folder = os.path.join(request["scratch"], "pipes")
    if definition["command"]:
        return command_routine(definition["command"], folder)
    function, _ = _find_in_python(definition)
    if not callable(function):
        raise LoadError(f"{definition['source']} is {type(function).__name__!r}, not a function")
    try:
        return function_routine(function, folder, observes=observes)
    except TypeError as error:
        raise LoadError(str(error)) from None


def _find_in_python(request: dict[str, Any]) -> tuple[Any, ModuleType | None]:
    """Returns the Python object that the request names and its module, which is None for a pickled object."""
    if request["pickle"]:
        import dill

        with open(request["pickle"], "rb") as file:
            return dill.load(file), None
    location, _, name = request["source"].rpartition(":")
    if location not in _MODULES:
        _MODULES[location] = _import_file(location) if location.endswith(".py") else _import(location)
    target: Any = _MODULES[location]
    for part in name.split("."):
        if not hasattr(target, part):
            import difflib

            close = difflib.get_close_matches(part, dir(target), n=1)
            raise LoadError(f"it has no {part!r}" + (f". Did you mean {close[0]!r}?" if close else ""))
        target = getattr(target, part)
    return target, _MODULES[location]


def _import(name: str) -> ModuleType:
    __import__(name)
    return sys.modules[name]


def _import_file(path: str) -> ModuleType:
    """Imports a source file. A file inside a package is imported under its full name in that package."""
    folder, parts = os.path.dirname(path), [os.path.basename(path).removesuffix(".py")]
    while os.path.exists(os.path.join(folder, "__init__.py")) and os.path.basename(folder).isidentifier():
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    sys.path.insert(0, folder)
    if len(parts) > 1:
        return _import(".".join(parts).removesuffix(".__init__"))
    try:
        return _import_alone(path, parts[0])
    except ImportError as error:
        package_folder, package = os.path.split(folder)
        if error.name not in (None, package):  # A relative import outside a package fails with no module name.
            raise
        # The file's folder may be a package without an __init__.py, so the file is imported again as part of it.
        sys.path[0] = package_folder
        return _import(f"{package}.{parts[0]}")


def _import_alone(path: str, name: str) -> ModuleType:
    """Imports a source file as a top-level module, under another name if its own is already taken."""
    from importlib.machinery import SourceFileLoader

    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_under_test"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    # A lock is often edited and run again within one second, which Python's check of cached bytecode could miss.
    loader = SourceFileLoader(name, path)
    exec(loader.source_to_code(loader.get_data(path), path), module.__dict__)
    return module
