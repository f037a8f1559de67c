"""Turns the operations that a user gives for a race into a `Target` that a worker process can load."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockfuzz.config.locate import command_target, is_a_command, locate, race_name
from lockfuzz.config.options import Options, Where, declared_for
from lockfuzz.data.errors import UsageError
from lockfuzz.data.finding import Finding
from lockfuzz.data.target import Target
from lockfuzz.data.words import count

_FOR_LOCKS = declared_for(Where.LOCK | Where.LOCK_SEARCH).keys()
_FOR_RACES = declared_for(Where.RACE | Where.RACE_SEARCH).keys()


def race_target(operations: Sequence[object], roots: Iterable[Path]) -> Target:
    return Target(race_name(operations), operations=tuple(_routine(each, roots) for each in operations))


def with_race_options(target: Target, options: Options, roots: Sequence[Path]) -> Target:
    """Adds --prepare and --observe to the target, and refuses each option that is for the other kind of target."""
    if target.operations:
        misplaced, why = _FOR_LOCKS - _FOR_RACES, "is for a lock, and not for a race"
    else:
        misplaced, why = _FOR_RACES - _FOR_LOCKS, "is for a race, and not for a lock"
    if name := min(misplaced & options.keys(), default=""):
        raise UsageError(f"--{name.replace('_', '-')} {why}.")
    if target.operations and options["search"] == "exhaustive":
        raise UsageError("--search exhaustive is for a lock, and not for a race.")
    routines: dict[str, Any] = {
        name: _routine(each, roots) for name, each in options.only("prepare", "observe").items()
    }
    return replace(target, **routines)


def operations_to_replay(finding: Finding, given: Sequence[object]) -> tuple[object, ...]:
    """Returns the operations with which to replay a race's finding, in the order that the finding has them.

    A finding names its functions, but a replay takes no command from it. So `given` must have either just the commands,
    or all of the operations.
    """
    stored = finding.operations
    commands = [each for each in given if is_a_command(each)]
    functions = [each for each in given if not is_a_command(each)]
    if not functions:
        functions = [each for each in stored if each and not is_a_command(each)]
    has_every_command = len(commands) == sum(map(is_a_command, stored))
    if has_every_command and len(commands) + len(functions) == len(stored):
        return tuple((commands if is_a_command(each) else functions).pop(0) for each in stored)
    if len(given) != len(stored):
        raise UsageError(
            f"this race has {count(len(stored), 'operation')}, and its finding does not store all of them."
            f" Give each command with --command, and each function with --target. It was: {finding.target!r}"
        )
    return tuple(given)


def _routine(what: object, roots: Iterable[Path]) -> Target:
    if isinstance(what, str) and is_a_command(what):
        if "{hold}" in what:
            raise UsageError("{hold} is for `lockfuzz check`. An operation of a race runs to its end.")
        return command_target(what)
    return locate(what, roots)
