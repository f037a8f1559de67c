"""Decides whose turn it is: first the survey's, then the lanes' up to the floor, and then also the random walks'.

Beyond the floor, turns are divided in fixed ratios, and whoever is furthest behind goes next, except that walks get a
third of the real runs. Hypothesis owns the main loop, so the lanes take their turns in a callback before each walk.

Whose turn it is depends only on how many turns each has had, and never on a clock. So a short run is the beginning of a
long one.
"""

from collections import Counter
from collections.abc import Iterator

from lockfuzz.data.results import FLOOR, FURTHER, OTHER_HAZARDS, RANDOM
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.explorer.runs import Runner
from lockfuzz.strategies.explorer.search import Search
from lockfuzz.strategies.goals import Goals
from lockfuzz.strategies.lanes import Lane, Lanes
from lockfuzz.strategies.paths import Paths
from lockfuzz.strategies.survey import Survey
from lockfuzz.trial.trial import Trial
from lockfuzz.world.kernel import procfs

_SHARES = {RANDOM: 1, FURTHER: 3, OTHER_HAZARDS: 7}
_RANDOM_WALKS = 100  # In a check with no budget.
_HURRIED_RUNS = 400  # This many real runs go only to what the standard needs, which a costly lock never reaches.
MOST_CALLS_IN_MEMORY = 1000  # The model's cost grows faster than the calls of an operation.
MOST_MEGABYTES = 400  # The systematic search of a job ends once the job has grown by this much.


class DefaultSearch:
    def __init__(self, search: SearchContext) -> None:
        self._search, self._traits, self._paths = search, search.executor.traits, Paths()
        self.runner = Runner(search, self._hand_in)
        self.survey = Survey(search, self._finish)
        self.lanes = Lanes(search, self.runner, is_surveyed=self.survey.applies)
        self.rules: Counter[str] = Counter()  # How often Hypothesis has drawn each.
        self.is_too_long_for_memory = model_of(self._traits).race.calls_alone > MOST_CALLS_IN_MEMORY
        self.is_out_of_memory = False
        self._megabytes = 0.0
        self._share, self._lane = FLOOR, self.lanes.main
        self._turns: Counter[str] = Counter()

    @property
    def has_the_floor(self) -> bool:
        return not self.lanes.below_the_floor() and self.survey.has_the_floor

    @property
    def is_done(self) -> bool:
        """Says whether this job has done its part of a check that has no budget."""
        return self.has_the_floor and not list(self._open_shares(only_the_standard=True))

    def seconds_to_the_floor(self) -> float:
        return (self.lanes if self.survey.has_the_floor else self.survey).seconds_to_the_floor()

    def reach_the_floor(self) -> bool:
        share, self._share = self._share, FLOOR
        if closings := self.survey.go_on():
            self.runner.closings = closings
        while (lane := self._next_for_the_floor()) and self._may_go_on() and lane.has_work:
            self._give_a_turn(lane)
        self._share = share
        return self.has_the_floor

    def exhaust(self) -> Search | None:
        """Tries every schedule within the user's bounds. Returns the search if it has come to its end."""
        search, self._share = self._search, FURTHER
        goal = Goals(self._traits, search.hazards).within(search.settings.bounds)
        lane = Lane(self.runner, lambda: [goal], set())
        while lane.has_work and self._may_go_on():
            self._give_a_turn(lane)
        return None if lane.has_work else lane.search

    def go_on(self) -> tuple[str, ...]:
        """Searches beyond the floor for as long as it may. Returns the examples from which the next run can start."""
        if not self._search.should_continue():
            return self._search.settings.examples or ()
        from lockfuzz.strategies.random_walks import RandomWalks  # Hypothesis takes a while to import.

        walks = RandomWalks(self._search, self._paths, self._before_a_walk, self._hand_in_a_walk)
        self.rules = walks.rules
        walks.run(is_costly=bool(self.lanes.cost))
        return walks.saved.texts()

    def _next_for_the_floor(self) -> Lane | None:
        goes_further = self._search.settings.schedules != 0 and not self.is_too_long_for_memory
        lanes = self.lanes.below_the_floor() or (self.lanes.within_reach() if goes_further else [])
        return lanes[0] if lanes else None

    def _may_go_on(self) -> bool:
        return not self.is_out_of_memory and self._search.should_continue()

    def _give_a_turn(self, lane: Lane) -> None:
        self._lane = lane
        self._turns[self._share] += 1
        self.runner.knowledge.use(self._search.executor.traits)
        lane.take_a_turn()
        self._take_stock()

    def _take_stock(self) -> None:
        self._megabytes = self._megabytes or procfs.megabytes_in_memory()
        self.is_out_of_memory |= procfs.megabytes_in_memory() - self._megabytes > MOST_MEGABYTES
        self.lanes.drop_void_claims()

    def _before_a_walk(self) -> None:
        """Gives the lanes their turns."""
        search, settings, spent = self._search, self._search.settings, self._search.counts.spent
        while search.should_continue():
            if settings.has_a_floor:
                self.reach_the_floor()
            is_early = search.counts.schedules * settings.job[1] < _HURRIED_RUNS
            is_hurried = is_early or (settings.ends_when_done and not self.lanes.cost)
            shares = dict(self._open_shares(only_the_standard=is_hurried))
            shares = shares or dict(self._open_shares(only_the_standard=False))
            self._share = min(shares, key=lambda share: self._turns[share] / _SHARES[share])
            # Walks make at least a third of the real runs after the floor, even if one more lane's turn makes two.
            if not shares[self._share] or 2 * spent[RANDOM] < spent[FURTHER] + spent[OTHER_HAZARDS] + 2:
                break
            lane = min(shares[self._share], key=lambda each: each.turns << each.depth * (self._share != FURTHER))
            lane.turns += len(lane.hazard.split()) or 1
            self._give_a_turn(lane)

    def _open_shares(self, *, only_the_standard: bool) -> Iterator[tuple[str, list[Lane]]]:
        """Yields each share that has work to do, with its lanes. The share of random walks has none."""
        settings = self._search.settings
        if not only_the_standard or settings.job[1] * self._turns[RANDOM] < _RANDOM_WALKS:
            yield RANDOM, []
        if not (settings.search == "machine" or self.is_out_of_memory or self.is_too_long_for_memory):
            yield from self.lanes.with_work(only_the_standard=only_the_standard)

    def _hand_in(self, trial: Trial) -> None:
        self._lane.count(trial)
        self._finish(trial)

    def _hand_in_a_walk(self, trial: Trial) -> None:
        self._share = RANDOM
        self._turns[RANDOM] += 1
        if not (self.is_out_of_memory or self.is_too_long_for_memory):
            self.runner.check(trial)
            self._take_stock()
        self._finish(trial)

    def _finish(self, trial: Trial) -> None:
        self.runner.may_need_ticks |= bool(trial.cases) and not trial.is_still
        self._paths.learn(trial)
        self._search.finished(trial, self._share)
