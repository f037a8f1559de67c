"""Holds the engine's verdicts on one generated lock against the interleaver's."""

import itertools
import time
from typing import NamedTuple

from helpers import SUITE

from generated import grammar, interleaver
from generated.interleaver import Limits
from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_check, run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.settings import Bounds, Settings
from lockfuzz.strategies.sweep import Sweep

# Workers, calls and pauses, from small to large. A broken lock is searched within the first that it breaks in, which
# leaves the search nothing to spare. Any other gets one of the first few.
BOUNDS = ((2, 1, 0), (2, 2, 0), (3, 2, 0), (2, 1, 1), (3, 1, 1), (2, 1, 2), (2, 2, 1), (3, 2, 1), (2, 2, 2))
TOO_LARGE_FOR_A_CRASH = BOUNDS[-2:]  # with one, a search takes minutes
SCHEDULES_AFTER_THE_SWEEP = 5


class Comparison(NamedTuple):
    fault_in_bounds: str
    fault: str  # with no bounds
    disagreement: str
    swept: bool  # whether the sweep alone breaks it
    beyond_bounds: bool  # the exhaustive search found a real fault by the probes that it adds to its bounds


def lock_for(seed):
    """The first from this seed that anyone can acquire at all."""
    return next(filter(interleaver.can_be_acquired, (grammar.program(f"{seed} {n}") for n in itertools.count())))


class _SweepAlone:
    """The context of a sweep, without triage."""

    settings = Settings()

    def __init__(self, executor, hazards):
        self.executor, self.hazards, self.promised, self.is_broken = executor, hazards, hazards, False

    def goes_on(self):
        return True

    def finished(self, trial):
        self.is_broken |= bool(trial.cases)

    discovered = finished


def _sweep_alone(fixture, report, hazards):
    sweep = Sweep(search := _SweepAlone(fixture.executor, hazards))
    for plot in sweep.plan():
        done = 0
        while plot[done:] and not search.is_broken:
            done += sweep.run(plot[done:])
    return search.is_broken


def _default_search(fixture, report, settings):
    class Short(Campaign):
        def goes_on(self):
            return super().goes_on() and self.counts.schedules < self.sweep.of + SCHEDULES_AFTER_THE_SWEEP

    return Short(fixture, settings, time.monotonic(), report).run()


def _limits(lock, crashes, seed):
    """Those for the search, what breaks within them, and what breaks at all."""
    fault = interleaver.fault_of(lock, Limits(3, None, None, None if crashes else 0))
    for bounds in BOUNDS if fault else ():
        limits = Limits(*bounds, 0 if bounds in TOO_LARGE_FOR_A_CRASH else crashes)
        if in_bounds := interleaver.fault_of(lock, limits):
            return limits, in_bounds, fault
    smallest = (BOUNDS[1], BOUNDS[3]) if crashes else BOUNDS[1:6]
    return Limits(*smallest[seed // 2 % len(smallest)], crashes), "", fault


def compare(seed, folder):
    lock, crashes = lock_for(seed), seed % 2
    (path := folder / f"lock_{seed}.py").write_text(grammar.source(lock))
    limits, in_bounds, fault = _limits(lock, crashes, seed)

    def plan(hazards, **options):
        options = options_from(hazards=hazards, until_bug=True, jobs=1, budget=600, seed=seed, dir=folder, **options)
        return plan_check(f"{path}:Lock", options, Config(SUITE))

    hazards = frozenset(["pause", "crash"] if crashes else ["pause"])
    bounds = Bounds(workers=limits.workers, calls=limits.calls, pauses=limits.pauses, faults=limits.crashes)
    within = hazards if limits.crashes else ["pause"]
    exhaustive = run_check(plan(within, search="exhaustive", bounds=bounds), keep_fixture=True)
    default, disagreement, swept = plan(hazards), "", False
    if in_bounds and not exhaustive.bugs:
        disagreement = f"the exhaustive search missed it: {in_bounds}\n{exhaustive}"
    elif not fault and (exhaustive.bugs or not exhaustive.exhausted):
        disagreement = f"it is sound, but the exhaustive search says:\n{exhaustive}"
    if fault:
        swept = run_request(_sweep_alone, default, hazards, keep_fixture=True)
    elif not (result := run_request(_default_search, default, default.settings, keep_fixture=True)).passed:
        disagreement = f"it is sound, but the default search says:\n{result}"
    if disagreement:
        disagreement = f"Seed {seed}, {limits}: {disagreement}\n{grammar.source(lock)}"
    return Comparison(in_bounds, fault, disagreement, swept, bool(exhaustive.bugs) and not in_bounds)
