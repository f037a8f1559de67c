"""The orders that need nothing of the thread that takes them."""

import gc
import os
import sys

from .adapter import Waiter, class_name, describe, location_of
from .process import process


def prepare(paths: list[str], folder: str) -> str:
    """Calls the target's `prepare` for each path. Returns an error message, if any."""
    chdir(folder)  # The last schedule may have replaced the working folder.
    try:
        for path in paths:
            process.target.prepare(path)
    except BaseException as error:
        return f"raised {describe(error)}{location_of(error)}"
    return ""


def prepare_as_given(path: str, folder: str) -> str:
    """Runs the function or command of --prepare. Returns an error message, if any."""
    assert process.loaded
    chdir(folder)
    result = process.loaded.prepare(path, "", Waiter())
    return f"{result.text}. {result.complaint}".strip() if result.failure else ""


def unknown_exceptions(names: tuple[str, ...], modules: tuple[str, ...] = ()) -> list[str]:
    """Returns those of the given names that belong to no exception class, even once `modules` are imported."""
    process.import_ahead(modules)
    known, kinds = set[str](), [BaseException]
    while kinds:
        kind = kinds.pop()
        known |= {kind.__name__, class_name(kind)}
        kinds += type.__subclasses__(kind)
    return [name for name in names if name not in known]


def has_imported_from(folder: str) -> bool:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return any(str(file).startswith(folder + "/") for file in files)


def peek(path: str) -> bool:
    """Opens and closes a file, as unrelated code in the process might. Returns whether the file could be opened."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def chdir(path: str) -> bool:
    try:
        os.chdir(path)
    except OSError:
        return False
    return True


def write_output_to(path: str) -> bool:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for number, stream in enumerate((sys.stdout, sys.stderr), 1):
        os.dup2(descriptor, number)
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(line_buffering=True)
    os.close(descriptor)
    return True


def seed(number: int) -> None:
    """Seeds `random`, so that a lock that backs off at random does the same in every run of a schedule."""
    if random := sys.modules.get("random"):
        random.seed(number)


def modules() -> list[str]:
    return list(sys.modules)


def collect() -> int:
    return gc.collect()
