"""The bounds that the systematic search takes on one after another, and those among them that a pass needs.

The *floor* is what every pass has covered. The *standard* is where a check with no budget stops.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

from lockfuzz.data.results import Claim
from lockfuzz.data.settings import Bounds
from lockfuzz.data.target import Traits
from lockfuzz.hazards.clock import CLOCK
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.explorer.bounds import Cost, Goal, Scouting
from lockfuzz.strategies.explorer.runs import MODELLED

_MOST_STEPS = 24  # Each step may need a new worker, and there are 26 names.
_FORGETS = True


class _Rung(NamedTuple):
    """A goal, before it is fitted to a target and its hazards."""

    size: int  # Steps for a lock, and operations for a race.
    pauses: int
    faults: int
    forgets: bool = False
    scouting: Scouting = Scouting.NONE
    only: str = ""  # If this names a hazard, all others but `pause` are left out.
    size_without_it: int = 0  # Replaces `size` if that hazard is not being tried.


def _scout(steps: int, fault: str) -> _Rung:
    return _Rung(steps, 1, 1, _FORGETS, Scouting.ALL, only=fault)


def _holders_scout(steps: int) -> _Rung:
    return _Rung(steps, 1, 1, _FORGETS, Scouting.HOLDERS, only=CLOCK, size_without_it=steps - 4)


def _rungs(*sizes: tuple[int, int, int]) -> tuple[_Rung, ...]:
    return tuple(_Rung(*size) for size in sizes)


class _Ladder(NamedTuple):
    """The goals of one kind of search, each list in the order in which it is searched."""

    floor: dict[Cost, tuple[_Rung, ...]]  # A target needs those of its own cost, and of each higher one.
    standard: tuple[_Rung, ...]
    beyond: tuple[_Rung, ...]
    climb: tuple[_Rung, ...] = ()  # Takes a costly lock from its own floor to the highest.
    steps_of_a_scout: int = 0  # A lane of a modelled hazard begins with a scout, which meets it sooner than the floor.


def _beyond_a_lock() -> Iterator[_Rung]:
    for steps in range(9, _MOST_STEPS):
        yield _Rung(steps + 1, 1, 1, _FORGETS)
        yield _Rung(steps - 1, 2, 2)
        yield _Rung(steps, steps // 3, steps // 4, _FORGETS)


_FLOOR = {
    Cost.HIDDEN: (_Rung(2, 0, 0, scouting=Scouting.TICKS), _Rung(3, 0, 1), _Rung(3, 1, 0), _scout(3, "crash")),
    Cost.LONG_CALLS: (_Rung(4, 2, 0, _FORGETS, Scouting.ALL), _scout(4, CLOCK), _scout(4, "crash")),
    Cost.KEEPS_TIME: (_Rung(2, 1, 0, scouting=Scouting.TICKS), _Rung(3, 1, 1), _Rung(5, 1, 0, _FORGETS)),
    Cost.USUAL: (_Rung(5, 1, 1, _FORGETS), _Rung(4, 2, 0, _FORGETS), _Rung(5, 1, 1), _Rung(7, 1, 1, _FORGETS)),
}
_LOCK = _Ladder(
    _FLOOR,
    standard=(_Rung(8, 2, 2, _FORGETS), _Rung(9, 1, 2, _FORGETS), _Rung(10, 1, 0, _FORGETS), _Rung(7, 2, 2)),
    beyond=tuple(_beyond_a_lock()),
    climb=(
        *_FLOOR[Cost.HIDDEN],
        _holders_scout(5),
        *_FLOOR[Cost.LONG_CALLS],
        _holders_scout(8),
        *_FLOOR[Cost.KEEPS_TIME],
        _scout(6, "crash"),
        _scout(5, CLOCK)._replace(forgets=False),
        _scout(6, CLOCK),
        *_FLOOR[Cost.USUAL],
    ),
    steps_of_a_scout=3,
)
_LOCK_WITH_ANOTHER_HAZARD = _Ladder(
    {Cost.HIDDEN: _rungs((2, 0, 1)), Cost.USUAL: _rungs((3, 0, 1))},
    standard=_rungs((5, 1, 1)),
    beyond=(
        # A pause and a fault in one call come first, because a random walk never draws both.
        *_rungs((2, 1, 1), (3, 0, 1), (2, 1, 2), (3, 1, 1), (4, 0, 1), (4, 1, 1), (3, 1, 2), (5, 1, 1)),
        *(_Rung(steps, steps // 3, 2) for steps in range(4, _MOST_STEPS)),
    ),
    steps_of_a_scout=3,
)
# In a race, a kill needs a pause to strike in.
_RACE = _Ladder(
    {Cost.HIDDEN: _rungs((2, 1, 0), (2, 1, 1))},
    standard=_rungs((2, 2, 1), (2, 3, 0), (3, 1, 1), (3, 2, 2)),
    beyond=tuple(_Rung(size // 2 + 1, size - 1, size // 2) for size in range(2, _MOST_STEPS)),
)
_RACE_WITH_ANOTHER_HAZARD = _Ladder({Cost.HIDDEN: _rungs((1, 1, 1), (2, 0, 1))}, _rungs((2, 1, 1)), _RACE.beyond)
_AFTER_A_SURVEY = _rungs((2, 1, 1), (2, 2, 0))
_LADDERS = {"lock": (_LOCK, _LOCK_WITH_ANOTHER_HAZARD), "race": (_RACE, _RACE_WITH_ANOTHER_HAZARD)}


class Goals:
    def __init__(self, traits: Traits, hazards: Iterable[str]) -> None:
        self._traits, self._model, self._hazards = traits, model_of(traits), tuple(sorted(hazards))
        usual, with_another_hazard = _LADDERS[self._model.noun]
        self._ladder = usual if MODELLED.issuperset(self._hazards) else with_another_hazard
        self._goal = cache(self._fitted)  # The floor is asked for before every step of a long random schedule.

    def floor(self, cost: Cost) -> list[Goal]:
        """Returns the goals that a pass needs. Those of a costly lock are the first of those of a usual one."""
        return [self._goal(rung) for kind, rungs in self._ladder.floor.items() if kind >= cost for rung in rungs]

    def after_a_survey(self) -> list[Goal]:
        return list(map(self._goal, _AFTER_A_SURVEY))

    def up_to_the_highest_floor(self) -> list[Goal]:
        return list(map(self._goal, self._ladder.climb))

    def standard(self) -> list[Goal]:
        """Returns the goals that follow the highest floor."""
        return list(map(self._goal, self._ladder.standard))

    def beyond(self) -> Iterator[Goal]:
        return map(self._goal, self._ladder.beyond)

    def of_a_lane(self, cost: Cost, hazard: str, *more: str) -> list[Goal]:
        if more:  # Two different hazards can meet only in a schedule with two faults.
            return [self._goal(_Rung(size, size // 3, 2)) for size in range(1, _MOST_STEPS)]
        if hazard in MODELLED and (steps := self._ladder.steps_of_a_scout):
            return [self._goal(_scout(steps, hazard)), *self.floor(Cost.USUAL), *self.beyond()]
        return [*self.floor(cost), *self.beyond()]

    def within(self, bounds: Bounds) -> Goal:
        claim = self._goal(_Rung(0, bounds.pauses, bounds.faults)).claim
        return Goal(replace(claim, workers=bounds.workers, calls=claim.calls or bounds.calls))

    def _fitted(self, rung: _Rung) -> Goal:
        usable = [name for name in self._hazards if not rung.only or name in (PAUSE, rung.only)]
        size = rung.size if rung.only in usable else rung.size_without_it or rung.size
        pauses, faults = rung.pauses * (PAUSE in usable), rung.faults * any(name != PAUSE for name in usable)
        hazards = tuple(name for name in usable if (pauses if name == PAUSE else faults))
        if self._model.is_one_call_each:
            return Goal(Claim(pauses=pauses, faults=faults, hazards=hazards, workers=size, calls=1))
        # A process that makes only one try has nothing to remember.
        forgets = rung.forgets and not self._traits.held_until_exit
        return Goal(Claim(steps=size, pauses=pauses, faults=faults, hazards=hazards, forgets=forgets), rung.scouting)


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
