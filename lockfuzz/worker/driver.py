"""Replaces a worker's process with a driver, which then speaks to the supervisor itself."""

import os
import signal
from collections.abc import Callable

from .command import expand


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
        os.execve("/bin/sh", ["sh", "-c", expand(command, {"path": path})], environment)

    return start
