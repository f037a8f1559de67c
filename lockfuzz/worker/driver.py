"""Replaces a worker's process with a driver, which then talks to the supervisor directly."""

import os
import re
import signal
from collections.abc import Callable

from .command import expand

_WORD = r"""(?>(?:[^\s'"\\;&|()`#]|\\.|'[^']*'|"(?:[^"\\`(]|\\.)*")+)"""
# Optional variable assignments (group 1), and then one program with its arguments (group 2).
_SIMPLE_COMMAND = re.compile(
    rf"\s*((?>(?:\w+=(?:{_WORD})?[ \t]+)*))(?!(?:exec|eval|command)\s|\.\s|[!{{])({_WORD}(?:[ \t]+{_WORD})*)\s*"
)


def _with_exec(script: str) -> str:
    """Makes a simple command replace the shell and keep the worker's PID, on which containers and PID reuse act."""
    simple = _SIMPLE_COMMAND.fullmatch(script)
    return f"{simple[1]}exec {simple[2]}" if simple else script


def driver_starter(command: str, scratch: str, working_folder: str) -> Callable[[str, int, int], None]:
    """Returns a function that becomes the driver, given the lock's path and the driver's standard input and output."""

    def start(path: str, calls: int, answers: int) -> None:
        errors = os.open(f"{scratch}/pipes/{os.getpid()}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for number, descriptor in enumerate((calls, answers, errors)):
            os.dup2(descriptor, number)
            os.close(descriptor)
        # Python ignores SIGPIPE and SIGXFSZ, and the driver would otherwise inherit that setting.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(working_folder)
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, "LOCKFUZZ_PATH": path, "PWD": working_folder}
        os.execve("/bin/sh", ["sh", "-c", _with_exec(expand(command, {"path": path}))], environment)

    return start
