"""The bounds that the systematic search takes on one after another, and those among them that a pass needs.

The *floor* is what every pass has covered. The *standard* is where a check with no budget stops.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from lockfuzz.data.results import Claim
from lockfuzz.data.settings import Bounds
from lockfuzz.data.target import Traits
from lockfuzz.hazards.clock import CLOCK
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.strategies.explorer.bounds import Cost, Goal, Scouting
from lockfuzz.strategies.explorer.runs import MODELLED

_MOST_STEPS = 24  # Each step may need a new worker, and there are 26 names.
_FORGETS = True

# Steps, pauses and faults, in the order in which they are searched.
_STANDARD = ((8, 2, 2, _FORGETS), (9, 1, 2, _FORGETS), (10, 1, 0, _FORGETS), (7, 2, 2))
# A pause and a fault in one call come first, because a random walk never draws both.
_WITH_ANOTHER_HAZARD = ((2, 1, 1), (3, 0, 1), (2, 1, 2), (3, 1, 1), (4, 0, 1), (4, 1, 1), (3, 1, 2), (5, 1, 1))
# Operations, pauses and faults. A kill needs a pause to strike in.
_RACE_FLOOR = ((2, 1, 0), (2, 1, 1))
_AFTER_A_SURVEY = ((2, 1, 1), (2, 2, 0))
_RACE_STANDARD = ((2, 2, 1), (2, 3, 0), (3, 1, 1), (3, 2, 2))


class Goals:
    def __init__(self, traits: Traits, hazards: Iterable[str]) -> None:
        self._traits, self._hazards = traits, tuple(sorted(hazards))

    def floor(self, cost: Cost) -> list[Goal]:
        """Returns the goals that a pass needs. Those of a costly lock are the first of those of a usual one."""
        goal, scout = self._goal, self._scout
        if not MODELLED.issuperset(self._hazards):
            sizes = ((1, 1, 1), (2, 0, 1)) if self._traits.is_race else ((2, 0, 1), (3, 0, 1))[: 1 if cost else 2]
            return [goal(*size) for size in sizes]
        if self._traits.is_race:
            return [goal(*size) for size in _RACE_FLOOR]
        rungs = {
            Cost.HIDDEN: [Goal(goal(2, 0, 0).claim, Scouting.TICKS), goal(3, 0, 1), goal(3, 1, 0), scout(3, "crash")],
            Cost.LONG_CALLS: [Goal(goal(4, 2, 0, _FORGETS).claim, Scouting.ALL), scout(4, CLOCK), scout(4, "crash")],
            Cost.KEEPS_TIME: [Goal(goal(2, 1, 0).claim, Scouting.TICKS), goal(3, 1, 1), goal(5, 1, 0, _FORGETS)],
            Cost.USUAL: [goal(5, 1, 1, _FORGETS), goal(4, 2, 0, _FORGETS), goal(5, 1, 1), goal(7, 1, 1, _FORGETS)],
        }
        return [each for kind, goals in rungs.items() if kind >= cost for each in goals]

    def after_a_survey(self) -> list[Goal]:
        return [self._goal(*size) for size in _AFTER_A_SURVEY]

    def up_to_the_highest_floor(self) -> list[Goal]:
        """Returns the order in which a costly lock takes on the goals that are above its floor."""
        if self._traits.is_race:
            return []
        first, holders = (self._scout(n if CLOCK in self._hazards else n - 4, CLOCK, Scouting.HOLDERS) for n in (5, 8))
        further = self._scout(6, "crash"), Goal(replace(self._scout(5, CLOCK).claim, forgets=False), Scouting.ALL)
        early = [*self.floor(Cost.HIDDEN), first, *self.floor(Cost.LONG_CALLS), holders, *self.floor(Cost.KEEPS_TIME)]
        return [*early, *further, self._scout(6, CLOCK), *self.floor(Cost.USUAL)]

    def standard(self) -> list[Goal]:
        """Returns the goals that follow the highest floor."""
        if not MODELLED.issuperset(self._hazards):
            return [self._goal(*((2, 1, 1) if self._traits.is_race else _WITH_ANOTHER_HAZARD[-1]))]
        return [self._goal(*size) for size in (_RACE_STANDARD if self._traits.is_race else _STANDARD)]

    def beyond(self) -> Iterator[Goal]:
        if self._traits.is_race:
            yield from (self._goal(size // 2 + 1, size - 1, size // 2) for size in range(2, _MOST_STEPS))
        elif not MODELLED.issuperset(self._hazards):
            yield from (self._goal(*size) for size in _WITH_ANOTHER_HAZARD)
            yield from (self._goal(steps, steps // 3, 2) for steps in range(4, _MOST_STEPS))
        else:
            for steps in range(9, _MOST_STEPS):
                yield self._goal(steps + 1, 1, 1, _FORGETS)
                yield self._goal(steps - 1, 2, 2)
                yield self._goal(steps, steps // 3, steps // 4, _FORGETS)

    def of_a_lane(self, cost: Cost, hazard: str, *more: str) -> list[Goal]:
        if more:  # Two different hazards can meet only in a schedule with two faults.
            return [self._goal(size, size // 3, 2) for size in range(1, _MOST_STEPS)]
        # A scout meets a modelled hazard sooner than the floor would.
        scouts = [self._scout(3, hazard)] if hazard in MODELLED and not self._traits.is_race else []
        return [*scouts, *self.floor(Cost.USUAL if scouts else cost), *self.beyond()]

    def within(self, bounds: Bounds) -> Goal:
        claim = self._goal(0, bounds.pauses, bounds.faults).claim
        return Goal(replace(claim, workers=bounds.workers, calls=1 if self._traits.is_race else bounds.calls))

    def _scout(self, steps: int, fault: str, scouting: Scouting = Scouting.ALL) -> Goal:
        alone = Goals(self._traits, {PAUSE, fault} & set(self._hazards))
        return Goal(alone._goal(steps, 1, 1, _FORGETS).claim, scouting)

    def _goal(self, size: int, pauses: int, faults: int, forgets: bool = False) -> Goal:
        traits = self._traits
        pauses, faults = pauses * (PAUSE in self._hazards), faults * any(name != PAUSE for name in self._hazards)
        hazards = tuple(name for name in self._hazards if (pauses if name == PAUSE else faults))
        if traits.is_race:
            return Goal(Claim(pauses=pauses, faults=faults, hazards=hazards, workers=size, calls=1))
        # A process that makes only one try has nothing to remember.
        forgets &= not traits.held_until_exit
        return Goal(Claim(steps=size, pauses=pauses, faults=faults, hazards=hazards, forgets=forgets))


class MainGoals:
    """The goals of one job's main lane. Every job reaches the floor, and the jobs take the other goals in turn."""

    def __init__(self, goals: Goals, job: tuple[int, int], *, is_surveyed: bool) -> None:
        """A survey stands in for the floor."""
        self._goals, self._job, self._is_surveyed = goals, job, is_surveyed
        self._after_the_floor = list(self._own(goals.after_a_survey())) if is_surveyed else []

    def floor(self, cost: Cost) -> list[Goal]:
        return [] if self._is_surveyed else self._goals.floor(cost)

    def if_cheap(self) -> list[Goal]:
        return [*self.floor(Cost.USUAL)[-1:], *self._after_the_floor]

    def standard(self) -> list[Goal]:
        return [*self.floor(Cost.USUAL), *self._after_the_floor, *self._own(self._goals.standard())]

    def in_order(self, cost: Callable[[], Cost]) -> Iterator[Goal]:
        given, above = set[Goal](), (*self._after_the_floor, *self._goals.up_to_the_highest_floor())
        # The kind of lock, and so its floor, may become known only on the way.
        while goal := next((each for each in (*self.floor(cost()), *above) if each not in given), None):
            given.add(goal)
            yield goal
        yield from self._own(self._goals.standard())
        yield from self._own(self._goals.beyond())

    def _own(self, goals: Iterable[Goal]) -> Iterator[Goal]:
        number, jobs = self._job
        return islice(goals, number, None, jobs)
