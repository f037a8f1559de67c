"""Experiments that show what kind of lock a target is, once it can be called."""

import math
from dataclasses import replace
from typing import Any

from lockfuzz.data.history import AWAIT, BACKGROUND, CANCEL, LINE, WORKERS, Action, Fault, Point
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.steps import finish, reply_to, win
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.trial.executor import Executor
from lockfuzz.world.containers import KINDS

_LEASES_TO_OUTLAST = 3
_BEYOND_THE_LAST_LINE = Point(LINE, 10**6)
_BEYOND_THE_LAST_AWAIT = Fault(Point(AWAIT, 10**6), CANCEL)
_JUST_PAST = 0.01  # seconds


def counts(executor: Executor, again: Action) -> bool:
    """Whether this second acquire succeeds, and its release leaves the first in force."""
    with executor.trial() as trial:
        win(trial, "A")
        if reply_to(trial, again).status != "held":
            return False
        released = finish(trial, replace(again, kind="release")).status == "released"
        return released and reply_to(trial, Action("acquire", "B")).status in ("busy", "waiting")


def measure_lease(executor: Executor) -> float:
    """The whole seconds after which a dead holder's lock frees. 0 if it does so at once, or never."""
    if not executor.can_trace or _frees_after(executor, 0) or not (tries := _frees_after(executor, JUMPS[-1])):
        return 0
    low, high = 0, 1
    while high < JUMPS[-1] and not _frees_after(executor, high + _JUST_PAST, tries):
        low, high = high, high * 4
    while high - low > 1:
        middle = math.ceil((low + high) / 2)
        low, high = (low, middle) if _frees_after(executor, middle + _JUST_PAST, tries) else (middle, high)
    return high


def look_inside(executor: Executor) -> dict[str, Any]:
    """Whether its calls are async, and how many lines and awaits they run.

    A worker in a container also shows whether the lock asks who it is, or whether a dead holder is alive.
    """
    traits, lines, awaits, is_async = executor.traits, {}, {}, False
    if not traits.is_in_python:
        with executor.trial() as trial:
            for name in "AB":
                trial.step(Action("acquire", name, container=next(iter(KINDS))))
        return {}
    with executor.trial() as trial:
        for kind in ("acquire", "release"):
            call = Action(kind, "A", pause=_BEYOND_THE_LAST_LINE, fault=_BEYOND_THE_LAST_AWAIT)
            finish(trial, replace(call, container=next(iter(KINDS))))
            if "A" in trial.state.idle_workers:
                lines[kind] = trial.world.workers.order("A", "count_lines") or 0
                awaits[kind] = trial.world.workers.order("A", "count_awaits") or 0
                is_async |= bool(trial.world.workers.order("A", "is_async"))
        win(trial, "A")
        trial.step(Action("crash", "A", how="SIGKILL"))
        trial.step(Action("acquire", "B", container=next(iter(KINDS))))
    return {"lines": tuple(lines.items()), "awaits": tuple(awaits.items()), "is_async": is_async}


def acts_between_calls(executor: Executor) -> bool:
    with executor.trial() as trial:
        win(trial, "A")
        event = trial.step(Action("beat", "A"))
        return event is not None and any(each.thread == BACKGROUND for each in event.syscalls)


def outlasts_its_lease(executor: Executor) -> bool:
    """Whether a holder that is left alone keeps the lock."""
    traits = executor.traits
    with executor.trial() as trial:
        *holders, rival = WORKERS[: traits.capacity + 1]
        for holder in holders:
            win(trial, holder)
        # Many leases end some time after they say so. A heartbeat makes each second dear.
        margin = JUMPS[1] if traits.has_background else JUMPS[-1]
        for _ in range(_LEASES_TO_OUTLAST):  # a restless thread may cut a jump short, but not below one lease
            trial.step(Action("clock", seconds=traits.lease_seconds + margin / _LEASES_TO_OUTLAST))
        return win(trial, rival).status in ("busy", "waiting")


def _frees_after(executor: Executor, seconds: float, most_tries: int = TRIES) -> int:
    """The tries that a contender then needs, or 0."""
    with executor.trial() as trial:
        win(trial, "A")
        trial.step(Action("crash", "A", how="SIGKILL"))
        trial.step(Action("clock", seconds=seconds))
        for tries in range(1, most_tries + 1):
            trial.step(Action("acquire", "B"))
            if trial.state.holds:
                return tries
        return 0
