"""Compares the verdict of lockfuzz on a generated lock, or pair of operations, with a brute-force interleaver's.

In this package, a "fault" is the interleaver's description of what breaks, such as "two holders". It is empty for a
sound lock. Workers may crash only if the seed is odd.
"""

import itertools
import time
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from helpers import SUITE, run_briefly

from generated import grammar, interleaver, pairs
from generated.interleaver import Limits
from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_check, run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.results import Claim
from lockfuzz.data.settings import Bounds
from lockfuzz.strategies.explorer.bounds import Goal
from lockfuzz.strategies.explorer.runs import Runner
from lockfuzz.strategies.explorer.search import MOST_WAITING, Search
from lockfuzz.strategies.explorer.steps import Mode

# Each entry limits the workers, calls and pauses of an exhaustive search, and the entries go from small to large. A
# broken lock is searched within the first bounds in which it breaks, so the search cannot afford to skip a schedule.
# Any other lock gets one of the first few bounds.
BOUNDS = ((2, 1, 0), (2, 2, 0), (3, 2, 0), (2, 1, 1), (3, 1, 1), (2, 1, 2), (2, 2, 1), (3, 2, 1), (2, 2, 2))
TOO_LARGE_FOR_A_CRASH = BOUNDS[-2:]  # With a crash, a search within these bounds would take minutes.
SCHEDULES_FOR_A_BROKEN_LOCK, SCHEDULES_FOR_A_SOUND_ONE = 1000, 5  # Beyond the floor.
# The steps, pauses and crashes within which the search and the interleaver must find the same shortest break.
GOALS = Limits(6, None, 1, 1, 6), Limits(6, None, 2, 0, 6), Limits(8, None, 1, 1, 8, forgets=True)
GOALS_IF_IT_POLLS = Limits(4, None, 1, 1, 4), Limits(5, None, 1, 0, 5, forgets=True)
STEPS_TO_SHOW_IT_IS_STUCK = 3


class Comparison(NamedTuple):
    fault: str  # What the interleaver breaks within the bounds of the floor, or with three unbounded workers.
    lengths: tuple  # For each of the `GOALS`, the fewest steps to two holders, or None.
    disagreement: str


def lock_for(seed):
    """Generates locks from the seed, and returns the first that can be acquired at all."""
    return next(filter(interleaver.can_be_acquired, (grammar.program(f"{seed} {n}") for n in itertools.count())))


def fault_in_the_floor(seed):
    """One crash is allowed if the seed is odd."""
    return interleaver.fault_of(lock_for(seed), Limits(5, None, 1, seed % 2, steps=5))


@cache
def fault_of(seed, most_states=5000):
    """Counters give three unbounded workers millions of states, so the interleaver stops early."""
    unbounded = Limits(3, None, None, None if seed % 2 else 0)
    return fault_in_the_floor(seed) or interleaver.fault_of(lock_for(seed), unbounded, most_states)


def _plan(seed, folder, crashes, **options):
    (path := folder / f"lock_{seed}.py").write_text(grammar.source(lock_for(seed)))
    hazards = ["pause", "crash"] if crashes else ["pause"]
    options = options_from(hazards=hazards, until_bug=True, jobs=1, budget=600, seed=seed, dir=folder, **options)
    return plan_check(f"{path}:Lock", options, Config(SUITE))


def _described(seed, what, result):
    return f"Seed {seed}: {what}\n{result}\n{grammar.source(lock_for(seed))}"


def _shortest_breaks(fixture, report, settings, goals):
    """Searches within each of the limits, and returns the fewest steps to a real break of each invariant."""
    campaign, found = Campaign(fixture, settings, time.monotonic(), report), []

    class Measuring(Runner):
        def confirm(self, moves, code, mode, hazards):
            super().confirm(moves, code, mode, hazards)
            if self._confirmed[code]:
                found[-1].setdefault(code, len(moves))

    runner = Measuring(campaign, lambda trial: None)
    for limits in goals:
        hazards = ("crash", "pause") if limits.crashes else ("pause",)
        claim = Claim(steps=limits.steps, pauses=limits.pauses, faults=limits.crashes, hazards=hazards)
        found.append({})
        corrections = None
        while corrections != runner.knowledge.corrections:
            corrections, found[-1] = runner.knowledge.corrections, {}
            runner._confirmed.clear()
            for _ in Search(runner, Goal(claim), Mode(limits.forgets)).turns():
                if corrections != runner.knowledge.corrections or "one-holder" in found[-1]:
                    break
    return found


def compare_searches(seed, folder):
    """Returns the fewest steps to two holders within each of the `GOALS`, and any disagreement about them."""
    lock, plan = lock_for(seed), _plan(seed, folder, 1)
    polls = any(each.on_failure == grammar.WAIT for code in lock for each in code)
    goals = [
        each._replace(waiting=MOST_WAITING)
        for each in (GOALS_IF_IT_POLLS if polls else GOALS)
        if not (each.forgets and lock.at_exit)
    ]
    lengths, problems = [], []
    for limits, ours in zip(goals, run_request(_shortest_breaks, plan, plan.settings, goals), strict=True):
        theirs = {}
        for fault, steps in interleaver.breaks(lock, limits):
            theirs.setdefault(fault, steps)
            if fault == interleaver.TWO_HOLDERS:
                break
        lengths.append(theirs.get(interleaver.TWO_HOLDERS))
        is_stuck = any(steps + STEPS_TO_SHOW_IT_IS_STUCK <= limits.steps for steps in theirs.values())
        if ours.get("one-holder") != lengths[-1] or (is_stuck and not ours) or (ours and not theirs):
            problems.append(f"within {limits}, the search has {ours} and the interleaver {theirs}")
    return tuple(lengths), _described(seed, "; ".join(problems), "") if problems else ""


def compare_default_search(seed, folder):
    """Compares the searches, and then the verdict of a whole check."""
    lock, fault, (lengths, disagreement) = lock_for(seed), fault_of(seed), compare_searches(seed, folder)
    schedules = SCHEDULES_FOR_A_BROKEN_LOCK if fault else SCHEDULES_FOR_A_SOUND_ONE
    plan = _plan(seed, folder, seed % 2, schedules=schedules)
    result = run_check(plan) if fault else run_request(run_briefly, plan, plan.settings)
    if fault and not result.bugs:
        disagreement += _described(seed, f"the default search missed it: {fault}", result)
    elif not fault and result.bugs:
        longest = max(len(bug.schedule) for bug in result.bugs)
        if not interleaver.fault_of(lock, Limits(longest, None, 3, 3 * (seed % 2), longest)):
            disagreement += _described(seed, "it is sound", result)
    elif not fault and not result.passed:
        disagreement += _described(seed, "it is sound", result)
    return Comparison(fault, lengths, disagreement)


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

    The floor is left out, since its pauses would find most bugs before the exhaustive search starts.
    """
    fault = fault_of(seed)
    limits, in_bounds = _limits(seed, fault)
    bounds = Bounds(workers=limits.workers, calls=limits.calls, pauses=limits.pauses, faults=limits.crashes)
    plan = _plan(seed, folder, limits.crashes, search="exhaustive", bounds=bounds)
    result = run_check(replace(plan, settings=replace(plan.settings, has_a_floor=False)))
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
    plan = plan_check(None, options, Config(SUITE))
    result = run_check(plan) if fault else run_request(run_briefly, plan, plan.settings)
    agrees = result.verdict == ("failed" if fault else "passed")
    return fault, "" if agrees else f"Seed {seed}: {fault or 'it is sound'}\n{result}\n{pairs.source(operations)}"
