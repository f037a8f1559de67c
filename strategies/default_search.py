"""Runs the default search: first the sweep, and then random walks and the deeper systematic search in turn.

After the sweep, the turns are divided in fixed ratios between four shares: the systematic search and the random walks,
each with only promised hazards or with the other hazards too. The share that is furthest behind its ratio goes next.
Hypothesis owns the main loop, so the systematic search takes its turns in a callback before each random walk.

Whose turn it is depends only on how many turns each share has had, and never on a clock. So with one seed and one
number of jobs, a short run is the beginning of a long one.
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
# These numbers are the ratios in which the turns after the sweep are divided. Over a third of the turns are random
# walks, and under half look for limits.
_SHARES = {RANDOM: 4, DEEPER: 3, LIMITS: 5, _RANDOM_LIMITS: 1}
# The systematic search ends once it has queued this many tasks, so that memory use stays flat in a long run.
_MOST_TASKS = 300_000


class DefaultSearch:
    """Runs the sweep, and then divides the remaining schedules between the systematic search and random walks."""

    def __init__(self, search: SearchContext) -> None:
        self.paths = Paths()
        self.complete_depth = 0  # Every schedule up to this depth has been tried.
        # This counter has the number of systematic runs at each depth after the sweep, with only promised hazards.
        self.by_depth: Counter[int] = Counter()
        self._search = search
        self._share = SWEEP  # The current turn is charged to this share of the search.
        self._turns: Counter[str] = Counter()  # This counter has the number of turns that each share has had.
        self._systematic = self._start_systematic()

    @property
    def applicable(self) -> set[str]:
        """Returns the hazards that were seen to have something to act on."""
        return self._systematic.applicable

    def sweep(self) -> bool:
        """Runs the sweep, and returns whether it ran to its end."""
        while self._run_systematic(PROMISED, depth.SWEEP):
            pass
        return self.complete_depth >= depth.SWEEP

    def go_on(self) -> None:
        """Alternates between random walks and the deeper systematic search until the campaign says to stop."""
        if self._search.should_continue():
            from lockfuzz.strategies.random_walks import RandomWalks  # Hypothesis takes a while to import.

            RandomWalks(self._search, self.paths, self._before_a_walk, self._hand_in).run()

    def _start_systematic(self) -> SystematicSearch:
        return SystematicSearch(self._search, self._search.hazards, self._hand_in)

    def _run_systematic(self, queue: str, deepest: int) -> bool:
        """Gives the named queue of the systematic search one turn. Returns whether there may be more work to do."""
        has_worked = self._systematic.take_a_turn(queue, deepest)
        if self._share == SWEEP and self._systematic.traits.uses != self._search.executor.traits.uses:
            # The lock has read the clock or a PID for the first time. States that were treated as equal may
            # therefore differ, so the sweep starts again.
            self._systematic = self._start_systematic()
            return True
        self.complete_depth = max(self.complete_depth, min(deepest, self._systematic.agenda.next_depth(PROMISED) - 1))
        return has_worked

    def _before_a_walk(self) -> bool:
        """Gives the systematic search the turns that it is due. Returns whether the next walk is to look for limits."""
        while self._search.should_continue():
            self._share = min(self._open_shares(), key=lambda share: self._turns[share] / _SHARES[share])
            if self._share in (RANDOM, _RANDOM_LIMITS):
                break
            before = self._turns[self._share]
            queue = PROMISED if self._share == DEEPER else self._systematic.agenda.next_of_the_limits()
            self._run_systematic(queue, DEEPEST)
            # A turn that only looked steps up in the graph ran no schedule, but still counts as one turn.
            self._turns[self._share] = max(self._turns[self._share], before + 1)
        return self._share == _RANDOM_LIMITS

    def _open_shares(self) -> Iterator[str]:
        """Yields the shares of the search that still have work to do."""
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
    """Runs the sweep without pauses, and returns the pause points that the lock's calls passed.

    A user's state machine needs this, because it has no sweep of its own from which to learn the points.
    """
    paths = Paths()

    def learn(trial: Trial) -> None:
        paths.learn(trial)
        on_run(trial)

    whole_calls = SystematicSearch(search, search.hazards - {PAUSE}, learn)
    while whole_calls.take_a_turn(PROMISED, depth.SWEEP):
        pass
    return paths
