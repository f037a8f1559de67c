"""Turns a target back into the command-line flags that a replay command needs."""

import os
from collections.abc import Iterator

from lockfuzz.data.secrets import MASK, Secrets, without_value
from lockfuzz.data.target import TEXT_FLAGS, Target


def flags_to_show(target: Target, working_folder: str) -> tuple[str, ...]:
    """These flags work when pasted, so they may contain secrets."""
    pairs = _pairs(target, working_folder)
    return tuple(word for flag, value in pairs for word in (flag, env_to_show(value) if flag == "--env" else value))


def flags_to_store(target: Target, working_folder: str) -> tuple[str, ...]:
    pairs, mask = _pairs(target, working_folder), Secrets(target.env).mask
    return tuple(word for flag, value in pairs for word in (flag, (without_value if flag == "--env" else mask)(value)))


def env_to_show(setting: str) -> str:
    """Masks a value that the environment already has, since `--env NAME=***` takes it from there."""
    name, _, value = setting.partition("=")
    return f"{name}={MASK}" if os.environ.get(name) == value else setting


def relative_to_folder(path: str, working_folder: str) -> str:
    if not path.startswith(working_folder + "/"):
        return path
    return path.removeprefix(working_folder + "/") or "."


def _pairs(target: Target, working_folder: str) -> Iterator[tuple[str, str]]:
    given = [(each.command_flag, each.command) for each in (target, *target.operations)]
    routines = {"prepare": target.prepare, "observe": target.observe}
    given += [(name, _to_name(each, working_folder)) for name, each in routines.items() if each]
    given += [(name, getattr(target, name)) for name in TEXT_FLAGS]
    given += [("env", each) for each in target.env]
    given += [("beside", target.beside.command or target.beside.name)] if target.beside else []
    paths = {"beside-path": (target.beside_path,), "private": target.private, "allow": target.allow}
    given += [(name, relative_to_folder(path, working_folder)) for name in paths for path in paths[name]]
    return ((f"--{name}", value) for name, value in given if value)


def _to_name(routine: Target, working_folder: str) -> str:
    return routine.command or relative_to_folder(routine.source, working_folder) or "FILE.py:NAME"
