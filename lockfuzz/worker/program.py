"""Wraps a whole program as a lock class. The program holds the lock from printing a certain line until it ends."""

import fcntl
import os
import re
import select
import signal

from .command import expand, raise_unless_busy
from .pidfd import open_process

_PIPE_BYTES = 2**20  # So that a program that goes on printing does not block while nobody reads.
_F_SETPIPE_SZ = 1031  # Some builds of Python lack the name.
_LONGEST_LINE = 65536


def program_lock(command: str, ready: str) -> type:
    """Returns a lock class that starts the program and waits for a line that matches `ready`. SIGTERM releases it."""
    script, pattern = expand(command), re.compile(ready)

    class ProgramLock:
        def __init__(self, path: str) -> None:
            self.environment = {"PYTHONUNBUFFERED": "1", **os.environ, "LOCKFUZZ_PATH": path}
            self.program = 0
            # `lockfuzz_ended` is a pidfd for the program, which the worker also watches between calls.
            self.output = self.lockfuzz_ended = -1

        def acquire(self) -> bool:
            self.output, writing = os.pipe()
            try:  # noqa: SIM105
                fcntl.fcntl(writing, _F_SETPIPE_SZ, _PIPE_BYTES)
            except OSError:
                pass
            actions = [(os.POSIX_SPAWN_DUP2, writing, stream) for stream in (1, 2)]
            self.program = os.posix_spawn(
                "/bin/sh", ["sh", "-c", script], self.environment, file_actions=actions, setpgroup=0, setsigdef=[13]
            )
            os.close(writing)
            self.lockfuzz_ended, said = open_process(self.program), b""
            while piece := self._read():
                said = said[-_LONGEST_LINE:] + piece
                os.write(1, piece)  # The user is shown this if no worker ever acquires the lock.
                if any(map(pattern.search, said.decode(errors="replace").splitlines())):
                    return True
            raise_unless_busy(self._reap(), script, said.decode(errors="replace"), "said that it was ready")
            return False

        def release(self) -> None:
            if self.program:
                os.killpg(self.program, signal.SIGTERM)
                while self._read():
                    pass
                # The shell may end before the program that it started. The pipe closes only when both have ended.
                while os.read(self.output, _LONGEST_LINE):
                    pass
                self._reap()

        def _read(self) -> bytes:
            """Returns the program's next output, or no bytes once the program has ended or closed its output."""
            ready = select.select([self.output, self.lockfuzz_ended], [], [])[0]
            return os.read(self.output, _LONGEST_LINE) if self.output in ready else b""

        def _reap(self) -> int:
            status = os.waitstatus_to_exitcode(os.waitpid(self.program, 0)[1])
            os.close(self.output)
            os.close(self.lockfuzz_ended)
            self.program, self.lockfuzz_ended = 0, -1
            return status

    return ProgramLock
