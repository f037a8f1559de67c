"""Holds the engine's verdicts on one generated lock, or one pair of operations, against the interleaver's."""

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

# Workers, calls and pauses, from small to large. A broken lock is searched within the first that it breaks in, which
# leaves the search nothing to spare. Any other gets one of the first few.
BOUNDS = ((2, 1, 0), (2, 2, 0), (3, 2, 0), (2, 1, 1), (3, 1, 1), (2, 1, 2), (2, 2, 1), (3, 2, 1), (2, 2, 2))
TOO_LARGE_FOR_A_CRASH = BOUNDS[-2:]  # with one, a search takes minutes
SCHEDULES_FOR_A_BROKEN_LOCK, SCHEDULES_FOR_A_SOUND_ONE = 1000, 5  # After the sweep.


class Comparison(NamedTuple):
    fault: str  # What the interleaver breaks with three workers and no other bounds.
    fault_in_the_sweep: str  # What it breaks within the sweep's stated bounds.
    found_by: str  # The sweep, the search after it, or neither.
    disagreement: str


def lock_for(seed):
    """The first from this seed that anyone can acquire at all."""
    return next(filter(interleaver.can_be_acquired, (grammar.program(f"{seed} {n}") for n in itertools.count())))


def fault_in_the_sweep(seed):
    """Every other lock may crash."""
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
    found_by = "" if not result.bugs else "sweep" if set(result.spent) == {"sweep"} else "search"
    disagreement = ""
    if in_the_sweep and found_by != "sweep":
        disagreement = _described(seed, f"the sweep missed it: {in_the_sweep}", result)
    elif fault and not found_by:
        disagreement = _described(seed, f"the default search missed it: {fault}", result)
    elif not fault and not result.passed:
        disagreement = _described(seed, "it is sound", result)
    return Comparison(fault, in_the_sweep, found_by, disagreement)


def _limits(seed, fault):
    """Those for the exhaustive search, and what breaks within them."""
    crashes = seed % 2
    for bounds in BOUNDS if fault else ():
        limits = Limits(*bounds, 0 if bounds in TOO_LARGE_FOR_A_CRASH else crashes)
        if in_bounds := interleaver.fault_of(lock_for(seed), limits):
            return limits, in_bounds
    smallest = (BOUNDS[1], BOUNDS[3]) if crashes else BOUNDS[1:6]
    return Limits(*smallest[seed // 2 % len(smallest)], crashes), ""


def compare_exhaustive_search(seed, folder):
    """Return any disagreement. The sweep's pauses are left out, since they would find most bugs first."""
    fault = fault_of(seed)
    limits, in_bounds = _limits(seed, fault)
    bounds = Bounds(workers=limits.workers, calls=limits.calls, pauses=limits.pauses, faults=limits.crashes)
    plan = _plan(seed, folder, limits.crashes, search="exhaustive", bounds=bounds)
    result = run_check(replace(plan, settings=replace(plan.settings, sweep_part=None)))
    if in_bounds and not result.bugs:
        return _described(seed, f"the exhaustive search missed it in {limits}: {in_bounds}", result)
    return _described(seed, "it is sound", result) if not fault and (result.bugs or not result.exhausted) else ""


def compare_race(seed, folder):
    """Return what the interleaver breaks in a pair, and any disagreement. In every other pair, one may be killed."""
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
