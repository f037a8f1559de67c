"""Handles a simulated Ctrl-C or task cancellation inside a worker. The tracer sends SIGINT for both."""

import os
import signal
from types import FrameType

from .adapter import Waiter

_OURS = os.path.dirname(__file__)


def expect_interrupt(waiter: Waiter, *, cancels: bool) -> None:
    """Makes SIGINT raise KeyboardInterrupt or cancel the running task, unless the lock has a handler of its own."""

    def handle(number: int, frame: FrameType | None) -> None:
        if cancels and waiter.loop and waiter.running:
            waiter.loop.call_soon_threadsafe(waiter.running.cancel)
        elif not cancels and frame and not frame.f_code.co_filename.startswith((_OURS, "<acquire>", "<release>")):
            raise KeyboardInterrupt  # Not in lockfuzz's own code, where it would be too late for the lock to react.

    installed = signal.getsignal(signal.SIGINT)
    if installed is signal.default_int_handler or getattr(installed, "__module__", "") == __name__:
        signal.signal(signal.SIGINT, handle)
