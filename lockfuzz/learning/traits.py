"""Holds the experiments that show what kind of lock a target is, once lockfuzz knows how to call it."""

import math
from dataclasses import replace

from lockfuzz.data.history import AWAIT, BACKGROUND, CANCEL, LINE, WORKERS, Action, Fault, Point
from lockfuzz.data.target import PythonCalls
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.learning.steps import finish, reply_to, win
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.trial.executor import Executor
from lockfuzz.world.state.containers import KINDS

_LEASES_TO_OUTLAST = 3
_CONTAINER = next(iter(KINDS))
# These are never reached. Asking for them only makes the worker count the lines and awaits of a call.
_BEYOND_THE_LAST_LINE = Point(LINE, 10**6)
_BEYOND_THE_LAST_AWAIT = Fault(Point(AWAIT, 10**6), CANCEL)
_JUST_PAST = 0.01  # Added to each wait, so that a lease of exactly 5 s has run out when 5 s is tried.


def counts_nested_holds(executor: Executor, again: Action) -> bool:
    """Returns whether a whole nested hold works, with `again` as its second acquire.

    A rival must be kept out after the first release, and get in after the second. A lock that makes no claim to be
    reentrant may pass the first half by accident.
    """
    with executor.trial() as trial:
        win(trial, "A")
        if reply_to(trial, again).status != "held":
            return False
        released = finish(trial, replace(again, kind="release")).status == "released"
        if not released or reply_to(trial, Action("acquire", "B")).status not in ("busy", "waiting"):
            return False
        return finish(trial, Action("release", "A")).status == "released" and win(trial, "B").status == "held"


def measure_lease(executor: Executor) -> float:
    """Returns the whole seconds after which a dead holder's lock becomes free, or 0 if it does so at once or never."""
    if not executor.can_trace or _frees_after(executor, 0) or not (tries := _frees_after(executor, JUMPS[-1])):
        return 0
    low, high = 0, 1
    while high < JUMPS[-1] and not _frees_after(executor, high + _JUST_PAST, tries):
        low, high = high, high * 4
    while high - low > 1:
        middle = math.ceil((low + high) / 2)
        low, high = (low, middle) if _frees_after(executor, middle + _JUST_PAST, tries) else (middle, high)
    return high


def inspect_calls(executor: Executor) -> PythonCalls:
    """Returns whether acquire and release are async, and how many lines and awaits each of them runs.

    The calls run in containers, so that the tracer also sees whether the lock reads its PID or host name, or checks
    whether a dead holder is alive. A lock that is not in Python is run only for that.
    """
    traits, lines, awaits, is_async = executor.traits, {}, {}, False
    if not traits.is_in_python:
        with executor.trial() as trial:
            for name in "AB":
                trial.step(Action("acquire", name, container=_CONTAINER))
        return PythonCalls()
    with executor.trial() as trial:
        for kind in ("acquire", "release"):
            call = Action(kind, "A", pause=_BEYOND_THE_LAST_LINE, fault=_BEYOND_THE_LAST_AWAIT, container=_CONTAINER)
            finish(trial, call)
            if "A" in trial.state.idle_workers:
                lines[kind] = trial.ask("A", "count_lines") or 0
                awaits[kind] = trial.ask("A", "count_awaits") or 0
                is_async |= bool(trial.ask("A", "is_async"))
        win(trial, "A")
        trial.step(Action("crash", "A", how="SIGKILL"))
        trial.step(Action("acquire", "B", container=_CONTAINER))
    return PythonCalls(is_async, tuple(lines.items()), tuple(awaits.items()))


def acts_between_calls(executor: Executor) -> bool:
    """Returns whether a holder has a background thread that makes system calls while no call is under way."""
    with executor.trial() as trial:
        win(trial, "A")
        event = trial.step(Action("beat", "A"))
        return event is not None and any(each.thread == BACKGROUND for each in event.syscalls)


def outlasts_its_lease(executor: Executor) -> bool:
    """Returns whether a holder that makes no calls still keeps a rival out after several leases have passed."""
    traits = executor.traits
    with executor.trial() as trial:
        *holders, rival = WORKERS[: traits.capacity + 1]
        for holder in holders:
            win(trial, holder)
        # Many leases end later than declared. The margin is small if each heartbeat in it would cost real time.
        margin = JUMPS[1] if traits.has_background else JUMPS[-1]
        # There are several jumps of at least one lease, because a thread that wakes very often may cut one short.
        for _ in range(_LEASES_TO_OUTLAST):
            trial.step(Action("clock", seconds=traits.lease.seconds + margin / _LEASES_TO_OUTLAST))
        return win(trial, rival).status in ("busy", "waiting")


def _frees_after(executor: Executor, seconds: float, most_tries: int = TRIES) -> int:
    """Kills a holder, lets `seconds` pass, and returns how many tries a contender then needs, or 0 if all fail."""
    with executor.trial() as trial:
        win(trial, "A")
        trial.step(Action("crash", "A", how="SIGKILL"))
        trial.step(Action("clock", seconds=seconds))
        for tries in range(1, most_tries + 1):
            trial.step(Action("acquire", "B"))
            if trial.state.holds:
                return tries
        return 0
