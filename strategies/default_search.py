"""Runs the systematic search up to the floor, and then lets it take turns with random walks.

The systematic search has several *lanes*, each of which takes on one goal after another: one lane for the promised
hazards that the model has, and one for each other hazard. Turns are divided in fixed ratios, and whoever is furthest
behind goes next, except that walks get a third of the real runs. Hypothesis owns the main loop, so the lanes take their
turns in a callback before each walk.

Whose turn it is depends only on how many turns each has had, and never on a clock. So a short run is the beginning of a
long one.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from lockfuzz.data.results import FLOOR, FURTHER, OTHER_HAZARDS, RANDOM, Claim, strongest
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.clock import CLOCK
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.strategies.actions import keeps_time
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.explorer.runs import MODELLED, Runner
from lockfuzz.strategies.explorer.search import Cost, Goal, Scouting, Search
from lockfuzz.strategies.explorer.steps import Mode
from lockfuzz.strategies.goals import Goals
from lockfuzz.strategies.paths import Paths
from lockfuzz.strategies.survey import Survey
from lockfuzz.trial.trial import Trial
from lockfuzz.world.kernel import procfs

_SHARES = {RANDOM: 1, FURTHER: 3, OTHER_HAZARDS: 7}
# A check with no budget runs this many random walks, and this many schedules with each hazard that is not promised.
_RANDOM_WALKS, _SHORT_LOOK = 100, 8
_CHEAP_RUNS = 300  # This many real runs take a few seconds, and are spent even if the floor needs fewer.
_HURRIED_RUNS = 400  # This many real runs go only to what the standard needs, which a costly lock never reaches.
_STEPS_TO_MEET_A_HAZARD = 4  # A hazard that no schedule of this length can use has nothing to affect.
MOST_CALLS_IN_MEMORY = 1000  # The model's cost grows faster than the calls of an operation.
MOST_MEGABYTES = 400  # The systematic search of a job ends once the job has grown by this much.


class _Lane:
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


class DefaultSearch:
    def __init__(self, search: SearchContext) -> None:
        self.paths = Paths()
        self.runner = Runner(search, self._hand_in)
        self.is_out_of_memory = False
        self._search, self._traits = search, search.executor.traits
        self._claims: set[Goal] = set()
        self._lessons = self._runs = 0
        self._share = FLOOR
        self._turns: Counter[str] = Counter()
        self._megabytes = 0.0
        self._modelled = search.hazards & search.promised & MODELLED
        self._goals = Goals(self._traits, self._modelled)
        self._main = self._lane = _Lane(self.runner, self._main_goals, self._claims)
        self._others: dict[str, _Lane] = {}
        self._used: set[str] = set()
        self._runs_of: Counter[str] = Counter()
        self.rules: Counter[str] = Counter()  # How often Hypothesis has drawn each.
        self.examples = search.settings.examples or ()
        self.survey = Survey(search, self._finish) if self._traits.is_race and PAUSE in self._modelled else None

    @property
    def claims(self) -> tuple[Claim, ...]:
        return strongest(each.claim for each in self._claims if not each.scouting)

    @property
    def cost(self) -> Cost:
        traits = self._search.executor.traits
        meets_jumps = traits.seconds_to_expire or (CLOCK in self._modelled and keeps_time(traits))
        return max(self._main.cost, Cost.KEEPS_TIME if meets_jumps else Cost.USUAL)

    @property
    def _promised_others(self) -> list[str]:
        return sorted(self._search.hazards & self._search.promised - MODELLED)

    @property
    def has_the_floor(self) -> bool:
        return not self._below_the_floor() and (not self.survey or self.survey.has_the_floor)

    @property
    def is_surveying(self) -> bool:
        return bool(self.survey and not self.survey.is_over)

    @property
    def is_too_long_for_memory(self) -> bool:
        return self._traits.calls_alone > MOST_CALLS_IN_MEMORY

    @property
    def is_done(self) -> bool:
        """Says whether this job has done its part of a check that has no budget."""
        return self.has_the_floor and not list(self._open_shares(only_the_standard=True))

    @property
    def inapplicable(self) -> frozenset[str]:
        """The hazards that have found nothing to affect in any state."""
        lanes = {**dict.fromkeys(self._modelled, self._main), **self._others}
        is_deep = {name for name, lane in lanes.items() if lane.depth >= _STEPS_TO_MEET_A_HAZARD or lane.is_over}
        return frozenset(is_deep & HAZARDS.keys()) - self._used

    def seconds_to_the_floor(self) -> float:
        if self.survey and not self.survey.has_the_floor:
            runs = self.survey.runs_to_the_floor / self._search.settings.job[1]
            return runs * self._search.executor.timing.slowest_schedule
        if not (missing := self._below_the_floor()):
            return 0.0
        lane = missing[0][0]
        return lane.search.seconds_left(sum(each is lane for each, _ in missing) - 1) if lane.search else 0.0

    def reach_the_floor(self) -> bool:
        """A low floor is for locks that need it, so one that turns out to be cheap is taken further at once."""
        share, self._share = self._share, FLOOR
        while self.survey and self.is_surveying and self._search.should_continue():
            self.survey.take_a_turn()
            self.runner.closings = self.survey.closings if self.survey.is_over else None
        while (missing := self._below_the_floor() or self._within_reach()) and self._may_go_on():
            if not missing[0][0].has_work:
                break
            self._give_a_turn(missing[0][0])
        self._share = share
        return self.has_the_floor

    def _within_reach(self) -> list[tuple[_Lane, Goal]]:
        if self.is_too_long_for_memory:
            return []
        if self._runs * self._search.settings.job[1] >= _CHEAP_RUNS // (1 + (self.cost > Cost.KEEPS_TIME)):
            return []
        wanted = [(self._lane_of(name), self._goals_with(name).standard()[0]) for name in self._promised_others]
        wanted += [(self._main, goal) for goal in self._first_goals(Cost.USUAL)[-2 if self.survey else -1 :]]
        return sorted((each for each in wanted if not self._has(each[1])), key=lambda each: each[0].runs)

    def exhaust(self) -> Search | None:
        """Tries every schedule within the user's bounds. Returns the search if it has come to its end."""
        search, self._share = self._search, FURTHER
        goal = Goals(self._traits, search.hazards).within(search.settings.bounds)
        lane = _Lane(self.runner, lambda: [goal], set())
        while lane.has_work and self._may_go_on():
            self._give_a_turn(lane)
        return None if lane.has_work else lane.search

    def go_on(self) -> None:
        if self._search.should_continue():
            from lockfuzz.strategies.random_walks import RandomWalks  # Hypothesis takes a while to import.

            walks = RandomWalks(self._search, self.paths, self._before_a_walk, self._hand_in_a_walk)
            self.rules = walks.rules
            walks.run(is_costly=bool(self.cost))
            self.examples = walks.saved.texts()

    def _own(self, goals: Iterable[Goal]) -> Iterator[Goal]:
        """Beyond the floor, the jobs take the goals in turn."""
        number, jobs = self._search.settings.job
        return islice(goals, number, None, jobs)

    def _first_goals(self, cost: Cost) -> list[Goal]:
        return list(self._own(self._goals.after_a_survey())) if self.survey else self._goals.floor(cost)

    def _main_goals(self) -> Iterator[Goal]:
        given, above = set[Goal](), self._goals.up_to_the_highest_floor()
        # The kind of lock, and so its floor, may become known only on the way.
        while goal := next((each for each in (*self._first_goals(self.cost), *above) if each not in given), None):
            given.add(goal)
            yield goal
        yield from self._own(self._goals.standard())
        yield from self._own(self._goals.beyond())

    def _lane_of(self, name: str) -> _Lane:
        if name not in self._others:
            goals = self._goals_with(name).of_a_lane
            self._others[name] = _Lane(self.runner, lambda: goals(self.cost, *name.split()), self._claims, name)
        return self._others[name]

    def _goals_with(self, name: str) -> Goals:
        """`name` may be several names with spaces between them, for the lane that combines those hazards."""
        needed = {each for one in name.split() for each in (one, *HAZARDS[one].requires)}
        return Goals(self._traits, {*needed, *self._modelled} & self._search.hazards)

    def _below_the_floor(self) -> list[tuple[_Lane, Goal]]:
        wanted = [] if self.survey else [(self._main, goal) for goal in self._goals.floor(self.cost)]
        for name in self._promised_others:
            wanted += [(self._lane_of(name), goal) for goal in self._goals_with(name).floor(self.cost)]
        missing = [(lane, goal) for lane, goal in wanted if not self._has(goal)]
        # A hazard may need a longer schedule before it can strike at all, as the reuse of a PID needs a death.
        shallow = (pair for pair in wanted if pair[0].has_work and pair[0].depth < _STEPS_TO_MEET_A_HAZARD)
        return missing or [(lane, goal) for lane, goal in shallow if lane.hazard and lane.hazard not in self._used]

    def _has(self, goal: Goal) -> bool:
        return any(each.covers(goal) for each in self._claims)

    def _may_go_on(self) -> bool:
        return not self.is_out_of_memory and self._search.should_continue()

    def _give_a_turn(self, lane: _Lane) -> None:
        self._lane = lane
        self._turns[self._share] += 1
        self.runner.knowledge.use(self._search.executor.traits)
        lane.take_a_turn()
        self._take_stock()

    def _take_stock(self) -> None:
        self._megabytes = self._megabytes or procfs.megabytes_in_memory()
        self.is_out_of_memory |= procfs.megabytes_in_memory() - self._megabytes > MOST_MEGABYTES
        if self._lessons != self.runner.knowledge.lessons:  # A lesson makes every claim void.
            self._lessons = self.runner.knowledge.lessons
            self._claims.clear()

    def _before_a_walk(self) -> None:
        """Gives the lanes their turns."""
        search, settings = self._search, self._search.settings
        while search.should_continue():
            if settings.has_a_floor:
                self.reach_the_floor()
            is_hurried = self._runs * settings.job[1] < _HURRIED_RUNS or (settings.ends_when_done and not self.cost)
            shares = dict(self._open_shares(only_the_standard=is_hurried))
            shares = shares or dict(self._open_shares(only_the_standard=False))
            self._share = min(shares, key=lambda share: self._turns[share] / _SHARES[share])
            if not shares[self._share] or self._is_short_of_walks:
                break
            lane = min(shares[self._share], key=lambda each: each.turns << each.depth * (self._share != FURTHER))
            lane.turns += len(lane.hazard.split()) or 1
            self._give_a_turn(lane)

    @property
    def _is_short_of_walks(self) -> bool:
        """Walks make at least a third of the real runs after the floor, even if one more lane's turn makes two."""
        return 2 * self._runs_of[RANDOM] < self._runs_of[FURTHER] + self._runs_of[OTHER_HAZARDS] + 2

    def _open_shares(self, *, only_the_standard: bool) -> Iterator[tuple[str, list[_Lane]]]:
        """Yields each share that has work to do, with its lanes. The share of random walks has none."""
        search, (number, jobs) = self._search, self._search.settings.job
        unpromised = sorted(search.hazards - search.promised)
        if not only_the_standard or jobs * self._turns[RANDOM] < _RANDOM_WALKS:
            yield RANDOM, []
        if search.settings.search == "machine" or self.is_out_of_memory or self.is_too_long_for_memory:
            return
        promised, rest = self._promised_others, sorted(search.hazards - MODELLED)
        further = [self._main, *map(self._lane_of, [*promised, *[" ".join(promised)] * (len(promised) > 1)])]
        if rest and not search.settings.has_a_floor:  # Another campaign has the floor, and what lies beyond it.
            further.remove(self._main)
        mixed = [" ".join(rest)] * (len(rest) > 1 and rest != promised)
        others = [self._lane_of(name) for name in [*unpromised, *mixed][number::jobs]]
        if only_the_standard:
            standard = (*self._first_goals(Cost.USUAL), *self._own(self._goals.standard()))
            is_wanted = search.settings.has_a_floor and not all(map(self._has, standard))
            further = [each for each in further if (is_wanted if each is self._main else self._needs_a_look(each))]
            others = list(filter(self._needs_a_look, others))
        for share, lanes in ((FURTHER, further), (OTHER_HAZARDS, others)):
            if lanes := [lane for lane in lanes if lane.has_work]:
                yield share, lanes

    def _needs_a_look(self, lane: _Lane) -> bool:
        if lane.hazard in self._search.promised:
            return not all(map(self._has, self._goals_with(lane.hazard).standard()))
        return lane.runs < _SHORT_LOOK and lane.depth < _STEPS_TO_MEET_A_HAZARD

    def _hand_in(self, trial: Trial) -> None:
        self._lane.runs += self._lane.hazard not in HAZARDS or self._lane.hazard in trial.hazards
        self._finish(trial)

    def _hand_in_a_walk(self, trial: Trial) -> None:
        self._share = RANDOM
        self._turns[RANDOM] += 1
        if not (self.is_out_of_memory or self.is_too_long_for_memory):
            self.runner.check(trial)
            self._take_stock()
        self._finish(trial)

    def _finish(self, trial: Trial) -> None:
        self._used, self._runs = self._used | trial.hazards, self._runs + 1
        self._runs_of[self._share] += 1
        self.runner.may_need_ticks |= bool(trial.cases) and not trial.world.clock.is_still
        self.paths.learn(trial)
        self._search.finished(trial, self._share)


def learn_paths(search: SearchContext, on_run: Callable[[Trial], None]) -> Paths:
    """Runs the shortest schedules without pauses, and returns where the lock's calls can be paused.

    A user's state machine must name a system call in order to pause there, and runs no search of its own that would
    show which system calls the lock makes.
    """
    paths = Paths()

    def learn(trial: Trial) -> None:
        paths.learn(trial)
        on_run(trial)

    goals = Goals(search.executor.traits, search.hazards & MODELLED - {PAUSE}).floor(Cost.HIDDEN)
    lane = _Lane(Runner(search, learn), lambda: goals, set())
    while lane.has_work:
        lane.take_a_turn()
    return paths
