"""The orders that run the target's code."""

from __future__ import annotations

import gc
import sys

from .adapter import Waiter
from .process import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .lines import Lines


class Calls:
    """Runs the target's code on one thread."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.waiter = Waiter()
        self.lines: Lines | None = None

    def call(
        self,
        kind: str,
        resource: str,
        slot: int,
        path: str,
        shared: bool,
        line: int,
        fault: str,
        cancel_at: int,
        body_raises: bool,
    ) -> tuple[Any, ...]:
        """Makes one call on the worker's first or second lock object (`slot`) for `resource`. See `Adapter.perform`.

        Unless they are 0, the tracer can pause the call before its `line`-th source line, and cancels it at its
        `cancel_at`-th await. `fault` names the fault that the tracer will inject, if any.
        """
        self.waiter.awaits, self.waiter.cancel_at, self.waiter.caller = 0, cancel_at, (resource, slot)
        lock = process.locks.get((resource, slot))
        if lock is None or (kind == "acquire" and lock.path != path):
            process.retired.append(lock)
            lock = process.locks[resource, slot] = process.new_lock(path)
        if fault in ("interrupt", "cancel") and not self.thread:
            from .interrupts import expect_interrupt

            expect_interrupt(self.waiter, cancels=fault == "cancel")
        if line and not self.lines:
            from .lines import Lines

            self.lines = Lines()
        if self.lines:
            self.lines.follow(line)
        if kind == "release" and process.setup["exits"]:
            del lock
            self.exit(has_descriptors=True)
        answer = lock.perform(kind, shared, self.thread, self.waiter, body_raises=body_raises)
        self.waiter.program = getattr(lock.lock, "lockfuzz_ended", -1) if process.setup["request"]["ready"] else -1
        return answer

    def operate(self, number: int, path: str, worker: str) -> Any:
        if self.lines:
            self.lines.follow()
        return process.target(number, path, worker, self.waiter, process.setup["busy"])

    def look(self, path: str) -> Any:
        return process.target.observe(path, self.waiter)

    def verify(self, path: str, done: int, begun: int) -> str:
        from .extras import verify

        return verify(process.target, self.waiter, path, done, begun)

    def invoke(self, resource: str, path: str, request: bytes) -> tuple[str, bytes, str]:
        """Calls a method of this worker's lock object, for a rule of a user's `LockMachine`."""
        from .extras import invoke

        adapter = process.locks.setdefault((resource, 0), process.new_lock(path))
        holds = adapter.holds[0]
        return invoke(lambda: holds[-1][0] if holds else adapter.lock_object(self.waiter), self.waiter, request)

    def inspect(self, path: str) -> tuple[Any, ...]:
        from .shapes import inspect_lock_object

        lock = process.locks["", 0] = process.new_lock(path)
        return inspect_lock_object(lock, self.waiter)

    def exit(self, has_descriptors: bool) -> None:
        """Ends the worker as a Python program ends. `has_descriptors` is true if it may have opened some of its own."""
        from .exits import run_exit_handlers

        if self.lines:
            self.lines.follow()
        run_exit_handlers()
        if process.quick_exit and not (has_descriptors or self.lines):
            process.quick_exit.exit_if_safe(is_known_to_be=process.setup["exits_quietly"])
        # As in a real program, lock objects are freed while the modules that their finalizers use are still intact.
        process.locks.clear()
        process.retired.clear()
        gc.unfreeze()
        sys.exit(0)

    def count_lines(self) -> int:
        return self.lines.count if self.lines else 0

    def count_awaits(self) -> int:
        return self.waiter.awaits

    def is_async(self) -> bool:
        return self.waiter.loop is not None
