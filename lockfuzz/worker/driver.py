"""Replaces a worker's process with a driver, which then speaks to the supervisor itself."""

import os
import re
import signal
from collections.abc import Callable

from .command import expand

_WORD = r"""(?:[^\s'"\\;&|()`#]|\\.|'[^']*'|"(?:[^"\\`(]|\\.)*")++"""
# This is one program with its arguments, perhaps after some assignments.
_SIMPLE_COMMAND = re.compile(
    rf"\s*((?:\w+=(?:{_WORD})?[ \t]+)*+)(?!(?:exec|eval|command)\s|\.\s|[!{{])({_WORD}(?:[ \t]+{_WORD})*)\s*"
)


def _in_the_place_of_the_shell(script: str) -> str:
    """The driver then has its worker's PID, which is what a container or a reused PID acts on."""
    simple = _SIMPLE_COMMAND.fullmatch(script)
    return f"{simple[1]}exec {simple[2]}" if simple else script


def driver_starter(command: str, scratch: str, working_folder: str) -> Callable[[str, int, int], None]:
    def start(path: str, calls: int, answers: int) -> None:
        errors = os.open(f"{scratch}/pipes/{os.getpid()}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for number, descriptor in enumerate((calls, answers, errors)):
            os.dup2(descriptor, number)
            os.close(descriptor)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.chdir(working_folder)
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, "LOCKFUZZ_PATH": path, "PWD": working_folder}
        os.execve("/bin/sh", ["sh", "-c", _in_the_place_of_the_shell(expand(command, {"path": path}))], environment)

    return start
