"""Wraps a shell command as a lock class with `acquire` and `release`.

The command holds the lock for as long as it is running `{hold}`, a small script that lockfuzz provides.
"""

from __future__ import annotations

import os
import select

from .pidfd import open_process

# The script of `{hold}`. Each lock object has its own two named pipes.
_HOLD = """#!/bin/sh
echo >"$LOCKFUZZ_PIPES.holding"
read -r _ <"$LOCKFUZZ_PIPES.finish"
exit 0
"""
_HARMLESS = str.maketrans("", "", "/._-:")  # Deletes the punctuation that needs no quoting in a shell.
_NOT_RUNNABLE = (126, 127)  # A shell exits with these statuses when a program cannot be executed or is not found.
_CHILD_WAS_KILLED = range(129, 160)  # A shell exits with 128 plus the signal that killed its child.
_MISUSE = 2  # A shell exits with this status on a syntax error, but a lock may also use it to mean busy.


class CannotRunCommand(Exception):
    """The shell could not run the command, because a program is missing or the command has a syntax error."""


def expand(command: str, values: dict[str, str] | None = None) -> str:
    """Returns the command with `{path}` and similar placeholders filled in.

    A placeholder becomes a reference to an environment variable such as `LOCKFUZZ_PATH`, so that it stays one word
    inside any kind of quotes. A given value that needs no quoting is inserted directly instead, which also works inside
    a script for another interpreter.
    """
    quote, text, index = "", "", 0
    values = values or {"path": "", "hold": ""}
    while index < len(command):
        name = next((name for name in values if command.startswith(f"{{{name}}}", index)), "")
        if name:
            variable = f"${{LOCKFUZZ_{name.upper()}}}"
            if values[name].translate(_HARMLESS).isalnum():
                text += values[name]
            else:
                text += variable if quote == '"' else f'"{variable}"'
            index += len(name) + 2
            continue
        piece = command[index : index + (2 if command[index] == "\\" and quote != "'" else 1)]
        if piece in ("'", '"') and quote in ("", piece):
            quote = "" if quote else piece
        text += piece
        index += len(piece)
    return text


def command_lock(command: str, scratch: str) -> type:
    """Returns a lock class whose `acquire` runs the command, and whose `release` lets the command's `{hold}` end."""
    script = expand(command)
    hold = os.path.join(scratch, "hold")
    if not os.path.exists(hold):
        with open(os.open(hold, os.O_WRONLY | os.O_CREAT, 0o755), "w") as file:
            file.write(_HOLD)

    class CommandLock:
        def __init__(self, path: str) -> None:
            pipes = os.path.join(scratch, "pipes", f"{os.getpid()}-{id(self)}")
            self.environment = {**os.environ, "LOCKFUZZ_PATH": path, "LOCKFUZZ_HOLD": hold, "LOCKFUZZ_PIPES": pipes}
            self.holding, self.finish = (_open_pipe(f"{pipes}.{name}") for name in ("holding", "finish"))
            self.complaints = f"{pipes}.stderr"
            self.shell = 0

        def acquire(self) -> bool:
            stderr = (os.POSIX_SPAWN_OPEN, 2, self.complaints, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            self.shell = os.posix_spawn(
                "/bin/sh", ["sh", "-c", script], self.environment, file_actions=[stderr], setsigdef=[13]
            )
            ended = open_process(self.shell)
            ready = select.select([self.holding, ended], [], [])[0]
            os.close(ended)
            if self.holding in ready:
                os.read(self.holding, 64)
                return True
            status = os.waitstatus_to_exitcode(os.waitpid(self.shell, 0)[1])
            with open(self.complaints, errors="replace") as file:
                raise_unless_busy(status, script, file.read(), "ran {hold}")
            return False

        def release(self) -> None:
            if self.shell:
                os.write(self.finish, b"\n")
                os.waitpid(self.shell, 0)
                self.shell = 0

    return CommandLock


def raise_unless_busy(status: int, script: str, said: str, goal: str) -> None:
    """Raises if a command that ended before it did `goal` has failed, and was not refused. `said` is its output."""
    if status in _NOT_RUNNABLE or (status == _MISUSE and not _parses(script)):
        raise CannotRunCommand(f"it ended with status {status}: {' '.join(said.split())}")
    if status < 0 or status in _CHILD_WAS_KILLED:
        raise ChildProcessError(f"the command died of signal {abs(status) % 128} before it {goal}")


def _parses(script: str) -> bool:
    checker = os.posix_spawn("/bin/sh", ["sh", "-n", "-c", script], {})
    return os.waitpid(checker, 0)[1] == 0


def _open_pipe(path: str) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)
