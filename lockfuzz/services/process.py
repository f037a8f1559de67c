"""Manages a throwaway server's process and folder. It listens only on a Unix socket, and dies with the supervisor."""

import ctypes
import os
import pwd
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from lockfuzz.data.errors import UsageError
from lockfuzz.services.timekeeper import ServerClock
from lockfuzz.worker.pidfd import open_process, send_signal
from lockfuzz.world.host import Host
from lockfuzz.world.kernel.ptrace import libc
from lockfuzz.world.launch.launcher import PACKAGE_PARENT
from lockfuzz.world.sandbox.baseline import remove
from lockfuzz.world.sandbox.sandbox import claim_folder, clear_leftovers

_SET_PDEATHSIG = 1
_SECONDS_TO_ANSWER = 30
# A shorter interval takes processor time from the server, and a longer one delays every step that waits for it.
_SECONDS_BETWEEN_POLLS = 0.002
# A server's folder is made only under a short path of plain characters. A Unix socket's path has room for about 100
# bytes, and each server has its own rules for quotes, spaces and commas.
_FIT_FOR_SERVERS = re.compile(r"[\w./-]{1,49}", re.ASCII)
_BOOT = "import sys; sys.path.insert(0, sys.argv.pop(1)); from lockfuzz.services.timekeeper import main; main()"


@contextmanager
def server_folder() -> Iterator[str]:
    """The folder is outside the sandbox, since a socket's path must be short and the server's user must reach it."""
    parent = tempfile.gettempdir()
    parent = parent if _FIT_FOR_SERVERS.fullmatch(parent) and _is_public(parent) else "/tmp"
    clear_leftovers(parent)
    folder, claim = claim_folder(parent)
    try:
        yield folder
    finally:
        remove(folder)
        os.close(claim)


def _is_public(folder: str) -> bool:
    """Returns whether every user may enter this folder and all the folders above it."""
    parent = os.path.dirname(folder)
    return bool(os.stat(folder).st_mode & 0o001) and (parent == folder or _is_public(parent))


def wait_until(host: Host, is_so: Callable[[], object], what: str) -> None:
    """Polls for a change of state that a server has no way to announce."""
    give_up = time.monotonic() + _SECONDS_TO_ANSWER
    while not is_so():
        if time.monotonic() > give_up:
            raise TimeoutError(f"waited {_SECONDS_TO_ANSWER} s for {what}")
        host.wait([], _SECONDS_BETWEEN_POLLS)


class ServerProcess:
    """A server that runs for the length of a `with` block. Under root it runs as `nobody`, unless `may_be_root`."""

    def __init__(self, folder: str, host: Host, program: str, *, may_be_root: bool = False) -> None:
        self.program = program
        self.host = host
        self.home = f"{folder}/{os.path.basename(program)}"
        self._process: subprocess.Popen[bytes] | None = None
        self._ended = -1  # The server's pidfd, which becomes readable when the server has ended.
        os.mkdir(self.home, 0o700)
        self._as_user: dict[str, Any] = {}
        if os.geteuid() == 0 and not may_be_root:
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chmod(folder, 0o711)
            os.chown(self.home, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, number: int = signal.SIGQUIT) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                send_signal(self._ended, number)
            self._reap()

    def _launch(self, *command: str, clock: ServerClock | None = None) -> None:
        """Starts the command with its output in a log file. With `clock`, the command runs in virtual time."""

        def die_with_the_supervisor() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            # A process that a shell starts in the background inherits SIGQUIT as ignored.
            signal.signal(signal.SIGQUIT, signal.SIG_DFL)
            libc.prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGQUIT))

        options = self._as_user
        # The timekeeper keeps the supervisor's user, since the server's may not be able to read Python's files.
        if clock:
            numbers = clock.descriptor, options.get("user", os.geteuid()), options.get("group", os.getegid())
            command = (sys.executable, "-P", "-c", _BOOT, PACKAGE_PARENT, *map(str, numbers), *command)
            options = {"pass_fds": [clock.descriptor]}
        libraries = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
        with open(f"{self.home}/log", "wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.home,
                env={"PATH": os.defpath, "LC_ALL": "C", **libraries},
                preexec_fn=die_with_the_supervisor,
                **options,
            )
        self._ended = open_process(self._process.pid)
        self.host.spared.add(self._process.pid)

    def _reap(self) -> int:
        assert self._process
        select.select([self._ended], [], [])
        os.close(self._ended)
        self.host.spared.discard(self._process.pid)
        process, self._process = self._process, None
        return process.wait()

    def _check_alive(self) -> None:
        if select.select([self._ended], [], [], 0)[0]:
            raise self._failure()

    def _failure(self) -> UsageError:
        with open(f"{self.home}/log", errors="replace") as log:
            return UsageError(f"{os.path.basename(self.program)} did not start: {log.read()[-600:].strip()}")
