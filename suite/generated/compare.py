"""Compares the verdict of lockfuzz on a generated lock, or pair of operations, with a brute-force interleaver's.

In this package, a "fault" is the interleaver's description of what breaks, such as "two holders". It is empty for a
sound lock. Workers may crash only if the seed is odd.
"""

import itertools
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from helpers import SUITE

from generated import grammar, interleaver, pairs
from generated.interleaver import Limits
from lockfuzz.campaign.parallel import run_check
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.settings import Bounds

# Each entry limits the workers, calls and pauses of an exhaustive search, and the entries go from small to large. A
# broken lock is searched within the first bounds in which it breaks, so the search cannot afford to skip a schedule.
# Any other lock gets one of the first few bounds.
BOUNDS = ((2, 1, 0), (2, 2, 0), (3, 2, 0), (2, 1, 1), (3, 1, 1), (2, 1, 2), (2, 2, 1), (3, 2, 1), (2, 2, 2))
TOO_LARGE_FOR_A_CRASH = BOUNDS[-2:]  # With a crash, a search within these bounds would take minutes.
# The default search may run this many schedules after the sweep.
SCHEDULES_FOR_A_BROKEN_LOCK, SCHEDULES_FOR_A_SOUND_ONE = 1000, 5


class Comparison(NamedTuple):
    """Holds what the interleaver and the default search each found in one generated lock."""

    fault: str  # This says what the interleaver breaks, within the sweep's bounds or with three unbounded workers.
    fault_in_the_sweep: str  # This says what the interleaver breaks within the documented bounds of the sweep.
    found_by: str  # This is "sweep" or "search" for the phase of lockfuzz that found a bug, and is empty if none did.
    disagreement: str


def lock_for(seed):
    """Generates locks from the seed, and returns the first that can be acquired at all."""
    return next(filter(interleaver.can_be_acquired, (grammar.program(f"{seed} {n}") for n in itertools.count())))


def fault_in_the_sweep(seed):
    """Returns what the interleaver breaks within the sweep's bounds. One crash is allowed if the seed is odd."""
    return interleaver.fault_of(lock_for(seed), Limits(4, None, 1, seed % 2, steps=4))


@cache
def fault_of(seed, most_states=None):
    unbounded = Limits(3, None, None, None if seed % 2 else 0)
    return fault_in_the_sweep(seed) or interleaver.fault_of(lock_for(seed), unbounded, most_states)


def _plan(seed, folder, crashes, **options):
    (path := folder / f"lock_{seed}.py").write_text(grammar.source(lock_for(seed)))
    hazards = ["pause", "crash"] if crashes else ["pause"]
    options = options_from(hazards=hazards, until_bug=True, jobs=1, budget=600, seed=seed, dir=folder, **options)
    return plan_check(f"{path}:Lock", options, Config(SUITE))


def _described(seed, what, result):
    return f"Seed {seed}: {what}\n{result}\n{grammar.source(lock_for(seed))}"


def compare_default_search(seed, folder):
    in_the_sweep, fault = fault_in_the_sweep(seed), fault_of(seed)
    schedules = SCHEDULES_FOR_A_BROKEN_LOCK if fault else SCHEDULES_FOR_A_SOUND_ONE
    result = run_check(_plan(seed, folder, seed % 2, schedules=schedules))
    found_by = ""
    if result.bugs:
        found_by = "sweep" if set(result.spent) == {"sweep"} else "search"
    disagreement = ""
    if in_the_sweep and found_by != "sweep":
        disagreement = _described(seed, f"the sweep missed it: {in_the_sweep}", result)
    elif fault and not found_by:
        disagreement = _described(seed, f"the default search missed it: {fault}", result)
    elif not fault and not result.passed:
        disagreement = _described(seed, "it is sound", result)
    return Comparison(fault, in_the_sweep, found_by, disagreement)


def _limits(seed, fault):
    """Returns the limits for the seed's exhaustive search, and what the interleaver breaks within those limits."""
    crashes = seed % 2
    if fault:
        for bounds in BOUNDS:
            limits = Limits(*bounds, 0 if bounds in TOO_LARGE_FOR_A_CRASH else crashes)
            if in_bounds := interleaver.fault_of(lock_for(seed), limits):
                return limits, in_bounds
    smallest = (BOUNDS[1], BOUNDS[3]) if crashes else BOUNDS[1:6]
    return Limits(*smallest[seed // 2 % len(smallest)], crashes), ""


def compare_exhaustive_search(seed, folder):
    """Runs the exhaustive search on the seed's lock, and returns any disagreement with the interleaver as text.

    The sweep is turned off, since its pauses would find most bugs before the exhaustive search starts.
    """
    fault = fault_of(seed)
    limits, in_bounds = _limits(seed, fault)
    bounds = Bounds(workers=limits.workers, calls=limits.calls, pauses=limits.pauses, faults=limits.crashes)
    plan = _plan(seed, folder, limits.crashes, search="exhaustive", bounds=bounds)
    result = run_check(replace(plan, settings=replace(plan.settings, sweep_part=None)))
    if in_bounds and not result.bugs:
        return _described(seed, f"the exhaustive search missed it in {limits}: {in_bounds}", result)
    return _described(seed, "it is sound", result) if not fault and (result.bugs or not result.exhausted) else ""


def compare_race(seed, folder):
    """Returns what the interleaver breaks in the seed's pair of operations, and any disagreement with lockfuzz.

    If the seed is odd, an operation may be killed.
    """
    operations = pairs.pair(seed)
    fault = pairs.fault_of(operations, may_kill=seed % 2)
    (path := folder / f"pair_{seed}.py").write_text(pairs.source(operations))
    options = options_from(
        race=[f"{path}:first", f"{path}:second"],
        observe=f"{path}:observe",
        busy="Refused",
        hazards=["pause", "crash"] if seed % 2 else ["pause"],
        schedules=SCHEDULES_FOR_A_BROKEN_LOCK if fault else SCHEDULES_FOR_A_SOUND_ONE,
        until_bug=True,
        jobs=1,
        budget=600,
        seed=seed,
        dir=folder,
    )
    result = run_check(plan_check(None, options, Config(SUITE)))
    agrees = result.verdict == ("failed" if fault else "passed")
    return fault, "" if agrees else f"Seed {seed}: {fault or 'it is sound'}\n{result}\n{pairs.source(operations)}"
