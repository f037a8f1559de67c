"""The orders that turn a fresh interpreter into a template or a worker, and that fork and reap workers."""

from __future__ import annotations

import _thread
import gc
import os
import sys

from . import CHANNELS
from .adapter import Waiter
from .errands import chdir
from .process import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .calls import Calls
    from .channel import Channel


class Lifecycle:
    def __init__(self, channel: Channel, calls: Calls) -> None:
        self._channel, self._calls = channel, calls
        self.tid = _thread.get_native_id()

    def load(self, request: dict[str, Any]) -> dict[str, Any]:
        from .loading import load

        process.loaded, facts = load(request)
        process.import_ahead(request.get("imports", ()))
        return facts

    def configure(self, setup: dict[str, Any], is_a_template: bool) -> bool:
        process.setup = setup
        # These are imported before workers are forked, so that each worker need not import them again.
        if setup["untraced"]:
            from . import confine  # noqa: F401
        if setup["work"]:
            from . import extras  # noqa: F401
        process.import_ahead(setup["imports"])
        if is_a_template and process.loaded:
            from .exits import QuickExit

            gc.unfreeze()
            process.quick_exit = QuickExit()
        # The garbage collector never visits frozen objects, so a forked worker copies fewer pages and exits sooner.
        gc.freeze()
        return True

    def confine(self, program: bytes) -> str:
        from .confine import confine

        return confine(program)

    def confine_untraced(self, program: bytes, seccomp_number: int) -> str | None:
        """Returns an error message, or else answers by sending the descriptor that gets the filter's notifications."""
        from .confine import confine_with_a_listener

        listener = confine_with_a_listener(program, seccomp_number)
        if isinstance(listener, str):
            return listener
        self._channel.give_away(listener)
        return None

    def spawn(self, container: tuple[bytes, str] | None) -> tuple[int, int, int] | None:
        """Forks a worker from the template. Only the worker answers, on the socket that came with this order."""
        self.reap(-1)
        if os.fork():
            self._channel.close_received()
            return None
        self._channel.move_received_to(CHANNELS[0])
        # The previous schedule may have replaced the inherited folder, and the new one may soon remove it.
        chdir(process.setup["folder"])
        return self.begin(container)

    def reap(self, pid: int) -> int:
        """Waits for the child and returns its exit status. With -1, reaps all children that have ended."""
        try:
            if pid > 0:
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            pass
        return 0

    def begin(self, container: tuple[bytes, str] | None = None) -> tuple[int, int, int]:
        """Turns this process into a worker. `container` is a filter that stops at getpid and uname, and a host name."""
        process.pid = self.tid = _thread.get_native_id()
        if os.getpgrp() != process.pid:
            os.setpgid(0, 0)
        if process.setup["untraced"]:
            from .confine import die_with_the_parent

            die_with_the_parent()
        if container:
            program, host_name = container
            if platform := sys.modules.get("platform"):
                vars(platform)["_uname_cache"] = None
            if host_name:
                os.environ["HOSTNAME"] = host_name
            self.confine(program)
        if process.loaded is None:
            self.load(process.setup["request"])
        return self.greeting()

    def greeting(self) -> tuple[int, int, int]:
        """Returns the thread's first message: the PID, the thread ID, and the address of its line buffer (or 0)."""
        if process.setup["lines"]:
            from .lines import Lines

            self._calls.lines = Lines()
            self._calls.lines.follow()
        return process.pid, _thread.get_native_id(), self._calls.lines.address if self._calls.lines else 0

    def become_a_driver(self, path: str) -> None:
        process.target(path, *self._channel.received)

    def fork(self) -> Any:
        """Forks a worker from this worker twice over, so that the supervisor adopts it and can reap it at any time."""
        middle = os.fork()
        if middle:
            self._channel.close_received()
            try:  # noqa: SIM105
                os.waitpid(middle, 0)
            except ChildProcessError:
                pass
            return True
        middle = os.getpid()
        if os.fork():
            os._exit(0)
        # An untraced worker dies with its parent, so it must not begin until the process in the middle has exited.
        if process.setup["untraced"]:
            from .confine import wait_for_the_end_of

            wait_for_the_end_of(middle)
        self._channel.move_received_to(CHANNELS[0])
        os.closerange(CHANNELS[1], CHANNELS[1] + 1)
        # The inherited event loop shares its epoll set with the parent, so the child neither uses nor frees it.
        process.retired.append(self._calls.waiter)
        self._calls.waiter = Waiter()
        return self.begin()
