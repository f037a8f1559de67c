"""Calls any kind of lock in four ways: acquire, release, check (is it held?) and work (the guarded code)."""

from __future__ import annotations

import os

from . import AWAIT_MARKER, ENDED_BY_ITSELF

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task
    from types import TracebackType
    from typing import Any

    from .awaits import OneTask


# A lock that refuses by raising often has a second exception for that, which it raises only in a race.
_ALSO_BUSY = (BlockingIOError, FileExistsError, TimeoutError)
_MISTAKES = (AttributeError, NameError, TypeError)  # If an expression raises one of these itself, it is wrong.


class ExpressionError(Exception):
    """An expression for calling the target, such as --acquire, is wrong. The lock's own code has raised nothing."""


class BodyError(Exception):
    """The exception that is passed to a lock's `__exit__`, to simulate a `with` body that fails."""


class Waiter:
    """Runs the awaitables of one worker thread, and waits between calls for the supervisor's next order.

    The event loop keeps running between calls, so that the lock's background tasks make progress.
    """

    loop: AbstractEventLoop | None = None
    running: Task[None] | None = None
    awaits = 0  # How often the current call has yielded to the event loop.
    cancel_at = 0  # The current call is cancelled when `awaits` reaches this number. 0 means never.
    program = -1  # The pidfd of the whole program that is the lock, while it runs.
    caller: object = None  # Which lock object was called last. Each is awaited in an asyncio task of its own.

    def __init__(self) -> None:
        self._tasks: dict[object, OneTask] = {}

    @property
    def rests(self) -> bool:
        return self.loop is None and self.program < 0

    def result(self, value: Any) -> Any:
        """Returns the value itself or, if it is awaitable, the result of awaiting it."""
        if not hasattr(type(value), "__await__"):
            return value
        from .awaits import OneTask, new_loop, watched

        if self.cancel_at:
            value = watched(value, self._count_an_await)
        if self.caller not in self._tasks or self._tasks[self.caller].task.done():
            self.loop = self.loop or new_loop()
            self._tasks[self.caller] = OneTask(self.loop)
        self.running = self._tasks[self.caller].task
        return self._tasks[self.caller].run(value)

    def _count_an_await(self) -> None:
        self.awaits += 1
        if self.awaits == self.cancel_at:
            os.access(AWAIT_MARKER, os.F_OK)  # The tracer cancels the call when it sees this system call.

    def idle_until_readable(self, descriptor: int) -> None:
        """Runs the event loop or watches the program, if there is either, until the descriptor is readable."""
        if self.program >= 0:
            import select

            if descriptor not in select.select([descriptor, self.program], [], [])[0]:
                os._exit(ENDED_BY_ITSELF)
        elif self.loop is not None:
            self.loop.add_reader(descriptor, self.loop.stop)
            self.loop.run_forever()
            self.loop.remove_reader(descriptor)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def abridged(text: str) -> str:
    """Leaves out the middle of a text that is too long for a message to the supervisor."""
    return text if len(text) <= 4000 else f"{text[:2000]} ... {text[-2000:]}"


def describe(error: BaseException) -> str:
    try:
        text = abridged(str(error))
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def innermost(error: BaseException) -> TracebackType:
    entry = error.__traceback__
    assert entry
    while entry.tb_next:
        entry = entry.tb_next
    return entry


def location_of(error: BaseException) -> str:
    """Returns " (at FILE, line N)" for the line of the target's code that raised the error, or an empty string."""
    location, entry = "", error.__traceback__
    while entry:
        file = entry.tb_frame.f_code.co_filename
        is_standard = file.startswith(os.path.dirname(os.__file__)) and "-packages/" not in file
        if not file.startswith(("<", os.path.dirname(__file__))) and not (location and is_standard):
            location = f" (at {file}, line {entry.tb_lineno})"
        entry = entry.tb_next
    return location


class Loaded:
    """An imported target, and the routine of --prepare."""

    def __init__(self, target: Any, module: Any, prepare: Any) -> None:
        self.prepare = prepare
        self.target = target
        self.module = module
        self.package = str(getattr(target, "__module__", "")).partition(".")[0]


class Adapter:
    """Calls one lock object by evaluating expressions such as `lock.acquire()`, which were given or learned."""

    def __init__(self, loaded: Loaded, setup: dict[str, Any], path: str) -> None:
        self.loaded = loaded
        self.setup = setup
        self.path = path
        self.lock: Any = None
        # For each thread, the (lock, handle) pairs of its unreleased acquires, innermost last.
        self.holds: tuple[list[tuple[Any, Any]], ...] = ([], [])

    def perform(
        self, kind: str, shared: bool, thread: int, waiter: Waiter, *, body_raises: bool
    ) -> tuple[str, str, str, int]:
        """Returns the call's status, a detail, the class of any exception, and the PID that a refusal named (or 0)."""
        holds = self.holds[thread]
        try:
            if kind == "acquire":
                return self._acquire(shared, holds, waiter) if self.setup["release"] else self._work_alone(waiter)
            lock, handle = holds[-1] if holds else (self.lock, None)
            if kind == "check":
                return "yes" if waiter.result(lock.held()) else "no", "", "", 0
            if kind == "work":
                return "refused" if self.evaluate("work", waiter, lock, handle) is False else "worked", "", "", 0
            if shared and hasattr(lock, "release_shared"):
                waiter.result(lock.release_shared())
            elif body_raises and self.setup["exit"]:
                self._leave_with_an_error(waiter, lock, handle)
            else:
                self.evaluate("release", waiter, lock, handle)
            del holds[-1:]
        except BaseException as error:
            return "raised", describe(error), class_name(type(error)), 0
        return "released", "", "", 0

    def evaluate(self, part: str, waiter: Waiter, lock: Any = None, handle: Any = None, **more: object) -> Any:
        """Evaluates the expression for `part`, such as "acquire", and returns its value, awaited if necessary."""
        code, module = self.setup[part], self.loaded.module
        own = {"os": os, "target": self.loaded.target, "module": module, "path": self.path}
        # The module's names are read again for each evaluation, because the target's calls may rebind them.
        names = {"Path": _as_path, **getattr(module, "__dict__", {}), **own, "lock": lock, "handle": handle, **more}
        try:
            value = eval(code, names)
        except _MISTAKES as error:
            if innermost(error).tb_frame.f_code.co_filename == code.co_filename:
                raise ExpressionError(f"{describe(error)}, in the expression for {part}") from None
            raise
        return waiter.result(value)

    def lock_object(self, waiter: Waiter) -> Any:
        """Returns the lock object, which is made on first use. A lock that is not reusable is made anew each time."""
        if self.lock is not None:
            return self.lock
        lock = self.evaluate("call", waiter)
        if not self.setup["reusable"]:
            return lock
        if self.lock is None:  # Another thread may have made a lock object while this thread was paused.
            self.lock = lock
        return self.lock

    def _leave_with_an_error(self, waiter: Waiter, lock: Any, handle: Any) -> None:
        """Releases a context manager as a `with` statement does when its body has raised an exception."""
        try:
            raise BodyError("the body of the with statement failed")
        except BodyError as error:
            try:  # noqa: SIM105
                self.evaluate("exit", waiter, lock, handle, raised=(BodyError, error, error.__traceback__))
            except BodyError:
                pass  # An `__exit__` method may raise the body's exception again.

    def _work_alone(self, waiter: Waiter) -> tuple[str, str, str, int]:
        """Calls the target's `work` method, for a target that locks inside that method and has no separate release."""
        try:
            answer = self.evaluate("work", waiter, self.lock_object(waiter))
        except BaseException as error:
            if not self._means_busy(error):
                raise
            return "busy", "", class_name(type(error)), 0
        return "busy" if answer is False else "worked", "", "", 0

    def _acquire(self, shared: bool, holds: list[Any], waiter: Waiter) -> tuple[str, str, str, int]:
        lock = self.lock
        try:
            lock = self.lock_object(waiter)
            if shared:
                handle = waiter.result(lock.acquire_shared())
            else:
                handle = self.evaluate("acquire", waiter, lock) if self.setup["acquire"] else lock
        except BaseException as error:
            if not self._means_busy(error):
                raise
            return "busy", "", class_name(type(error)), self._holder(lock, waiter)
        answer = handle[0] if type(handle) is tuple and handle else handle
        if answer is False or (answer is None and self.setup["none_is_busy"]):
            return "busy", "", "", self._holder(lock, waiter)
        holds.append((lock, handle))
        return "held", repr(answer) if answer is None or answer is True else "handle", "", 0

    def _means_busy(self, error: BaseException) -> bool:
        busy = self.setup["busy"]
        if isinstance(error, ExpressionError):
            return False
        if any(kind.__name__ in busy or class_name(kind) in busy for kind in type(error).__mro__):
            return True
        if not busy or not self.setup["busy_was_learned"]:
            return False
        own = type(error).__module__.partition(".")[0] == self.loaded.package
        return own or isinstance(error, _ALSO_BUSY)

    def _holder(self, lock: Any, waiter: Waiter) -> int:
        if not callable(getattr(lock, "holder", None)):
            return 0
        pid = waiter.result(lock.holder())
        return pid if type(pid) is int else 0


def _as_path(path: str) -> Any:
    from pathlib import Path

    return Path(path)
