"""Lets something happen each time that a call waits for its event loop."""

from collections.abc import Awaitable, Callable, Generator
from types import coroutine
from typing import Any


async def watched(awaitable: Awaitable[Any], before_waiting: Callable[[], None]) -> Any:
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
