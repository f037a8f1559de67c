"""The default search: first the sweep, and then random walks and the deeper systematic search in turn.

Whose turn it is depends only on how many schedules each has had, and never on a clock. So with one seed and one number
of jobs, a short run is the beginning of a long one.
"""

from collections import Counter
from collections.abc import Callable

from lockfuzz.data.results import DEEPER, DEEPEST, LIMITS, RANDOM, SWEEP
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.paths import Paths
from lockfuzz.strategies.systematic import depth
from lockfuzz.strategies.systematic.agenda import PROMISED
from lockfuzz.strategies.systematic.search import SystematicSearch
from lockfuzz.trial.trial import Trial

_SYSTEMATIC_TURNS_FOR_EACH_WALK = 2  # So at least a third of the schedules after the sweep are random.
_SHARE_FOR_LIMITS = 0.45  # Of the runs after the sweep, those that shrink a limit included.
_MOST_TASKS = 300_000  # The systematic search ends after so many, so that memory stays flat all night.


class DefaultSearch:
    def __init__(self, search: SearchContext) -> None:
        self.paths = Paths()
        self.complete_depth = 0  # Every schedule up to this depth has been tried.
        self.by_depth: Counter[int] = Counter()  # The systematic runs with only promised hazards.
        self._search = search
        self._purpose = SWEEP
        self._runs: Counter[str] = Counter()
        self._for_limits = 0
        self._systematic = self._start_systematic()
        self._turns = 0

    @property
    def applicable(self) -> set[str]:
        """The hazards that were seen to have something to act on."""
        return self._systematic.applicable

    def sweep(self) -> bool:
        """Return whether it ran to its end."""
        while self._run_systematic(PROMISED, depth.SWEEP):
            pass
        return self.complete_depth >= depth.SWEEP

    def go_on(self) -> None:
        """Until the search ends."""
        if self._search.goes_on():
            from lockfuzz.strategies.random_walks import RandomWalks  # Hypothesis takes a while to import.

            RandomWalks(self._search, self.paths, self._before_a_walk, self._hand_in).run()

    def _start_systematic(self) -> SystematicSearch:
        return SystematicSearch(self._search, self._search.hazards, self._hand_in)

    def _run_systematic(self, queue: str, deepest: int) -> bool:
        has_worked = self._systematic.take_a_turn(queue, deepest)
        if self._systematic.traits.uses != self._search.executor.traits.uses:
            # The lock has asked for the time or for a PID at last, so states that were taken for one may differ.
            self._systematic = self._start_systematic()
            return True
        self.complete_depth = max(self.complete_depth, min(deepest, self._systematic.agenda.next_depth(PROMISED) - 1))
        return has_worked

    def _before_a_walk(self) -> bool:
        may_run = self._search.settings.search != "machine"
        while may_run and self._turns < _SYSTEMATIC_TURNS_FOR_EACH_WALK * self._runs[RANDOM]:
            self._turns += 1
            may_run = self._systematic.agenda.tasks < _MOST_TASKS and (self._run_for_limits() or self._run_deeper())
        self._purpose = RANDOM
        return self._is_the_limits_turn()

    def _run_deeper(self) -> bool:
        self._purpose = DEEPER
        return self._run_systematic(PROMISED, DEEPEST)

    def _run_for_limits(self) -> bool:
        self._purpose = LIMITS
        agenda = self._systematic.agenda
        queue = agenda.next_of_the_limits() if self._is_the_limits_turn() else None
        return queue is not None and self._run_systematic(queue, agenda.next_depth(queue))

    def _is_the_limits_turn(self) -> bool:
        shrinking = self._search.runs_to_shrink_limits
        everything = self._runs.total() - self._runs[SWEEP] + shrinking
        has_any = not self._search.hazards <= self._search.promised
        return has_any and self._for_limits + shrinking < _SHARE_FOR_LIMITS * everything

    def _hand_in(self, trial: Trial) -> None:
        self._runs[self._purpose] += 1
        if self._purpose == DEEPER:
            self.by_depth[self._systematic.agenda.depth] += 1
        self._for_limits += self._purpose == LIMITS or (
            self._purpose == RANDOM and not trial.hazards <= self._search.promised
        )
        self.paths.learn(trial)
        self._search.finished(trial, self._purpose)


def learn_paths(search: SearchContext, on_run: Callable[[Trial], None]) -> Paths:
    """Run the whole calls of the sweep, for a machine that has no sweep of its own to learn the lock's points from."""
    paths = Paths()

    def learn(trial: Trial) -> None:
        paths.learn(trial)
        on_run(trial)

    whole_calls = SystematicSearch(search, search.hazards - {PAUSE}, learn)
    while whole_calls.take_a_turn(PROMISED, depth.SWEEP):
        pass
    return paths
