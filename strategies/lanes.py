"""Divides the systematic search into *lanes*, and says which of them have work to do.

A lane takes on one goal after another. The *main* lane has the promised hazards that the model has. Each other hazard
has a lane of its own, and further lanes combine them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from lockfuzz.data.results import FURTHER, OTHER_HAZARDS, Claim, strongest
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.clock import CLOCK
from lockfuzz.strategies.actions import keeps_time
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.explorer.bounds import Cost, Goal, Scouting
from lockfuzz.strategies.explorer.runs import MODELLED, Runner
from lockfuzz.strategies.explorer.search import Search
from lockfuzz.strategies.explorer.steps import Mode
from lockfuzz.strategies.goals import Goals, MainGoals
from lockfuzz.trial.trial import Trial

_SHORT_LOOK = 8  # A check with no budget runs this many schedules with each hazard that is not promised.
_CHEAP_RUNS = 300  # This many real runs take a few seconds, and are spent even if the floor needs fewer.
_STEPS_TO_MEET_A_HAZARD = 4  # A hazard that no schedule of this length can use has nothing to affect.


class Lane:
    """Adds each goal that it has reached to `claims`. A lane that combines hazards has spaces between their names."""

    def __init__(self, runner: Runner, goals: Callable[[], Iterable[Goal]], claims: set[Goal], hazard: str = ""):
        self.hazard = hazard
        self.runs, self.turns, self.depth, self.cost, self.is_over = 0, 0, 0, Cost.USUAL, False
        self.search: Search | None = None
        self._runner, self._goals, self._claims = runner, goals, claims
        self._corrections = -1
        self._turns: Iterator[None]

    @property
    def has_work(self) -> bool:
        return not self.is_over or self._corrections != self._runner.knowledge.corrections

    def count(self, trial: Trial) -> None:
        """A run counts for the lane of one hazard only if it has used that hazard."""
        self.runs += self.hazard not in HAZARDS or self.hazard in trial.hazards

    def take_a_turn(self) -> None:
        """Starts again from the first goal if a node has been corrected. What was learned makes that quick."""
        if self._corrections != self._runner.knowledge.corrections:
            self._corrections, self._turns = self._runner.knowledge.corrections, self._all_turns()
        self.is_over = next(self._turns, True) is True

    def _all_turns(self) -> Iterator[None]:
        done: list[Goal] = []
        for goal in self._goals():
            if any(each.covers(goal) for each in done):
                continue
            claim = replace(goal.claim, forgets=False) if self._runner.knowledge.tree.remembers else goal.claim
            is_on_a_disk = any(HAZARDS[name].sees_the_disk for name in claim.hazards)
            counts = bool(claim.workers) or not MODELLED.issuperset(claim.hazards)
            mode = Mode(claim.forgets, counts, is_on_a_disk, goal.scouting is Scouting.TICKS)
            search = self.search = Search(self._runner, goal._replace(claim=claim), mode)
            for _ in search.turns():
                self._note(search)
                yield
            done.append(goal)
            self._note(search)
            yield

    def _note(self, search: Search) -> None:
        if self._corrections != self._runner.knowledge.corrections:
            return
        self.depth, self.cost = max(self.depth, search.depth), max(self.cost, search.cost)
        if search.is_complete:
            self._claims.add(Goal(search.goal, search.scouting))
        elif search.depth and search.goal.steps:
            self._claims.add(Goal(replace(search.goal, steps=search.depth), search.scouting))


class Lanes:
    def __init__(self, search: SearchContext, runner: Runner, *, is_surveyed: bool) -> None:
        self._search, self._runner, self._traits = search, runner, search.executor.traits
        self._claims: set[Goal] = set()
        self._covered: set[Goal] = set()  # Those that have been found to lie within a claim.
        self._lessons = 0
        self._modelled = search.hazards & search.promised & MODELLED
        self._goals = MainGoals(Goals(self._traits, self._modelled), search.settings.job, is_surveyed=is_surveyed)
        self.main = Lane(runner, lambda: self._goals.in_order(lambda: self.cost), self._claims)
        self._others: dict[str, Lane] = {}
        self._goals_of = cache(partial(Goals, self._traits))

    @property
    def claims(self) -> tuple[Claim, ...]:
        return strongest(each.claim for each in self._claims if not each.scouting)

    @property
    def cost(self) -> Cost:
        traits = self._search.executor.traits
        meets_jumps = traits.lease.seconds_to_expire or (CLOCK in self._modelled and keeps_time(traits))
        return max(self.main.cost, Cost.KEEPS_TIME if meets_jumps else Cost.USUAL)

    @property
    def inapplicable(self) -> frozenset[str]:
        """The hazards that have found nothing to affect in any state."""
        lanes = {**dict.fromkeys(self._modelled, self.main), **self._others}
        deep = {name for name, lane in lanes.items() if lane.depth >= _STEPS_TO_MEET_A_HAZARD or lane.is_over}
        return frozenset(deep & HAZARDS.keys()).difference(self._search.counts.tried)

    def drop_void_claims(self) -> None:
        if self._lessons != self._runner.knowledge.lessons:  # A lesson makes every claim void.
            self._lessons = self._runner.knowledge.lessons
            self._claims.clear()
            self._covered.clear()

    def below_the_floor(self) -> list[Lane]:
        """Lists a lane once for each goal that it lacks."""
        wanted = [(self.main, goal) for goal in self._goals.floor(self.cost)]
        for name in self._promised_others:
            wanted += [(self._lane_of(name), goal) for goal in self._goals_with(name).floor(self.cost)]
        missing = [lane for lane, goal in wanted if not self._has(goal)]
        # A hazard may need a longer schedule before it can strike at all, as the reuse of a PID needs a death.
        shallow = (lane for lane, _ in wanted if lane.has_work and lane.depth < _STEPS_TO_MEET_A_HAZARD)
        return missing or [lane for lane in shallow if lane.hazard and lane.hazard not in self._search.counts.tried]

    def seconds_to_the_floor(self) -> float:
        missing = self.below_the_floor()
        search = missing[0].search if missing else None
        return search.seconds_left(missing.count(missing[0]) - 1) if search else 0.0

    def within_reach(self) -> list[Lane]:
        """A low floor is for locks that need it, so one that turns out to be cheap is taken further at once."""
        runs = self._search.counts.schedules * self._search.settings.job[1]
        if runs >= _CHEAP_RUNS // (1 + (self.cost > Cost.KEEPS_TIME)):
            return []
        wanted = [(self._lane_of(name), self._goals_with(name).standard()[0]) for name in self._promised_others]
        wanted += [(self.main, goal) for goal in self._goals.if_cheap()]
        return sorted((lane for lane, goal in wanted if not self._has(goal)), key=lambda lane: lane.runs)

    def with_work(self, *, only_the_standard: bool) -> Iterator[tuple[str, list[Lane]]]:
        """Yields the lanes that have work beyond the floor, by the purpose of their runs."""
        search, (number, jobs) = self._search, self._search.settings.job
        promised, rest = self._promised_others, sorted(search.hazards - MODELLED)
        further = [self.main, *map(self._lane_of, [*promised, *[" ".join(promised)] * (len(promised) > 1)])]
        if rest and not search.settings.has_a_floor:  # Another campaign has the floor, and what lies beyond it.
            further.remove(self.main)
        unpromised = sorted(search.hazards - search.promised)
        mixed = [" ".join(rest)] * (len(rest) > 1 and rest != promised)
        others = [self._lane_of(name) for name in [*unpromised, *mixed][number::jobs]]
        for purpose, lanes in ((FURTHER, further), (OTHER_HAZARDS, others)):
            wanted = filter(self._is_below_the_standard, lanes) if only_the_standard else lanes
            if busy := [lane for lane in wanted if lane.has_work]:
                yield purpose, busy

    def _is_below_the_standard(self, lane: Lane) -> bool:
        if lane is self.main:
            return self._search.settings.has_a_floor and not all(map(self._has, self._goals.standard()))
        if lane.hazard in self._search.promised:
            return not all(map(self._has, self._goals_with(lane.hazard).standard()))
        return lane.runs < _SHORT_LOOK and lane.depth < _STEPS_TO_MEET_A_HAZARD

    @property
    def _promised_others(self) -> list[str]:
        return sorted(self._search.hazards & self._search.promised - MODELLED)

    def _lane_of(self, name: str) -> Lane:
        if name not in self._others:
            goals = self._goals_with(name).of_a_lane
            self._others[name] = Lane(self._runner, lambda: goals(self.cost, *name.split()), self._claims, name)
        return self._others[name]

    def _goals_with(self, name: str) -> Goals:
        needed = {each for one in name.split() for each in (one, *HAZARDS[one].requires)}
        return self._goals_of((self._modelled | needed) & self._search.hazards)

    def _has(self, goal: Goal) -> bool:
        if goal not in self._covered and any(each.covers(goal) for each in self._claims):
            self._covered.add(goal)
        return goal in self._covered
