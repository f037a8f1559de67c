"""The default search: first the sweep, and then random walks and the deeper systematic search in turn.

Whose turn it is depends only on how many schedules each has had, and never on a clock. So with one seed and one number
of jobs, a short run is the beginning of a long one.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from lockfuzz.data.results import DEEPER, DEEPEST, LIMITS, RANDOM, SWEEP
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.paths import Paths
from lockfuzz.strategies.systematic import depth
from lockfuzz.strategies.systematic.agenda import PROMISED
from lockfuzz.strategies.systematic.search import SystematicSearch
from lockfuzz.trial.trial import Trial

_RANDOM_LIMITS = "random walks with hazards that are not promised"
# These are the shares of the turns after the sweep. Over a third are random, and under half look for limits.
_SHARES = {RANDOM: 4, DEEPER: 3, LIMITS: 5, _RANDOM_LIMITS: 1}
_MOST_TASKS = 300_000  # The systematic search ends after so many, so that memory stays flat all night.


class DefaultSearch:
    def __init__(self, search: SearchContext) -> None:
        self.paths = Paths()
        self.complete_depth = 0  # Every schedule up to this depth has been tried.
        self.by_depth: Counter[int] = Counter()  # The systematic runs with only promised hazards.
        self._search = search
        self._share = SWEEP  # That of the turn under way.
        self._turns: Counter[str] = Counter()  # By share.
        self._systematic = self._start_systematic()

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
        if self._share == SWEEP and self._systematic.traits.uses != self._search.executor.traits.uses:
            # The lock has asked for the time or for a PID at last, so states that were taken for one may differ.
            self._systematic = self._start_systematic()
            return True
        self.complete_depth = max(self.complete_depth, min(deepest, self._systematic.agenda.next_depth(PROMISED) - 1))
        return has_worked

    def _before_a_walk(self) -> bool:
        """Give the systematic search the turns that it is due. Return whether the next walk is to look for limits."""
        while self._search.goes_on():
            self._share = min(self._open_shares(), key=lambda share: self._turns[share] / _SHARES[share])
            if self._share in (RANDOM, _RANDOM_LIMITS):
                break
            before = self._turns[self._share]
            queue = PROMISED if self._share == DEEPER else self._systematic.agenda.next_of_the_limits()
            self._run_systematic(queue, DEEPEST)
            self._turns[self._share] = max(self._turns[self._share], before + 1)  # A turn may only look things up.
        return self._share == _RANDOM_LIMITS

    def _open_shares(self) -> Iterator[str]:
        search, agenda = self._search, self._systematic.agenda
        yield RANDOM
        if search.settings.search != "machine" and agenda.tasks < _MOST_TASKS:
            yield from (DEEPER if queue == PROMISED else LIMITS for queue in agenda.open_queues())
        if not search.hazards <= search.promised:
            yield _RANDOM_LIMITS

    def _hand_in(self, trial: Trial) -> None:
        self._turns[self._share] += 1
        if self._share == DEEPER:
            self.by_depth[self._systematic.agenda.depth] += 1
        self.paths.learn(trial)
        self._search.finished(trial, RANDOM if self._share == _RANDOM_LIMITS else self._share)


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
