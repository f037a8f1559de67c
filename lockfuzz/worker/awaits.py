"""Runs the awaitables of an async lock."""

from asyncio import AbstractEventLoop, CancelledError, Future, new_event_loop, set_event_loop
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from types import coroutine
from typing import Any


def new_loop() -> AbstractEventLoop:
    loop = new_event_loop()
    set_event_loop(loop)
    return loop


class _NextAwaitable(Future[Awaitable[Any]]):
    """Hands a task the next thing to await. It refuses to be cancelled, so the task goes on waiting between calls."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class OneTask:
    """Awaits all calls of one lock object in one asyncio task, and so in one context, as `async with` does."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._next = _NextAwaitable(loop=loop)
        self._outcome: Future[tuple[Any, BaseException | None]] = loop.create_future()
        self.task = loop.create_task(self._serve())

    def run(self, awaitable: Awaitable[Any]) -> Any:
        """Runs the event loop until the task has awaited `awaitable`, and returns its value or raises its exception."""
        self._outcome = self._loop.create_future()
        self._next.set_result(awaitable)
        value, error = self._loop.run_until_complete(self._outcome)
        if error:
            raise error
        return value

    async def _serve(self) -> None:
        while True:
            with suppress(CancelledError):
                await self._next
            awaitable, self._next = self._next.result(), _NextAwaitable(loop=self._loop)
            while self.task.uncancel():  # Any pending cancellation was meant for an earlier call, so it is dropped.
                pass
            try:
                self._outcome.set_result((await awaitable, None))
            except GeneratorExit:
                raise
            except BaseException as error:
                self._outcome.set_result((None, error))


async def watched(awaitable: Awaitable[Any], before_waiting: Callable[[], None]) -> Any:
    """Awaits `awaitable`, and calls `before_waiting` each time that it yields to the event loop."""
    return await _step_by_step(awaitable.__await__(), before_waiting)


@coroutine
def _step_by_step(steps: Generator[Any, Any, Any], before_waiting: Callable[[], None]) -> Generator[Any, Any, Any]:
    given: Any = None
    resume: Any = steps.send
    while True:
        try:
            waited_for = resume(given)
        except StopIteration as end:
            return end.value
        before_waiting()
        try:
            resume, given = steps.send, (yield waited_for)
        except BaseException as error:
            resume, given = steps.throw, error
