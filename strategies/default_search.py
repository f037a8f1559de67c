"""Runs the default search: first a fixed set of short schedules (the sweep), and then two searches that take turns.

The two are the systematic search, which goes on to longer schedules, and random walks. Each runs both with only the
hazards that the lock must survive, and with the other hazards too. That makes four parts, called shares, between which
the turns are divided in fixed ratios. The share that is furthest behind its ratio goes next. Hypothesis owns the main
loop, so the systematic search takes its turns in a callback before each random walk.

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
# After the opening short schedules, the parts of the search get turns in these ratios. Over a third of the turns are
# random walks, and under half go to faults whose findings are only reported, and do not fail the run.
_SHARES = {RANDOM: 4, DEEPER: 3, LIMITS: 5, _RANDOM_LIMITS: 1}
# The systematic search ends once it has queued this many tasks, so that memory use stays flat in a long run.
_MOST_TASKS = 300_000


class DefaultSearch:
    """Runs a fixed set of short schedules (the sweep), and then alternates systematic search with random walks."""

    def __init__(self, search: SearchContext) -> None:
        self.paths = Paths()
        self.complete_depth = 0  # Every schedule up to this depth has been tried.
        # This counts the systematic search's runs at each depth, leaving out the opening short schedules (the sweep)
        # and the schedules with hazards that the lock need not survive.
        self.by_depth: Counter[int] = Counter()
        self._search = search
        self._share = SWEEP  # This names the part of the search, such as the random walks, whose turn it is.
        # This counts the turns used by each part of the search, such as the random walks.
        self._turns: Counter[str] = Counter()
        self._systematic = self._start_systematic()

    @property
    def applicable(self) -> set[str]:
        """Returns the hazards that could be applied to this lock in at least one state that the search has reached."""
        return self._systematic.applicable

    def sweep(self) -> bool:
        """Runs the short schedules that come first in every check, and returns whether all of them ran."""
        while self._run_systematic(PROMISED, depth.SWEEP):
            pass
        return self.complete_depth >= depth.SWEEP

    def go_on(self) -> None:
        """Alternates between random walks and the rest of the systematic search, until it is told to stop."""
        if self._search.should_continue():
            from lockfuzz.strategies.random_walks import RandomWalks  # Hypothesis takes a while to import.

            RandomWalks(self._search, self.paths, self._before_a_walk, self._hand_in).run()

    def _start_systematic(self) -> SystematicSearch:
        return SystematicSearch(self._search, self._search.hazards, self._hand_in)

    def _run_systematic(self, queue: str, deepest: int) -> bool:
        """Gives the named queue of the systematic search one turn. Returns whether there may be more work to do."""
        has_worked = self._systematic.take_a_turn(queue, deepest)
        if self._share == SWEEP and self._systematic.traits.uses != self._search.executor.traits.uses:
            # The lock has read the clock or a PID for the first time. States that were treated as equal may therefore
            # differ, so the systematic search starts again from the beginning.
            self._systematic = self._start_systematic()
            return True
        self.complete_depth = max(self.complete_depth, min(deepest, self._systematic.agenda.next_depth(PROMISED) - 1))
        return has_worked

    def _before_a_walk(self) -> bool:
        """Runs the systematic search until it is time for a random walk.

        Returns whether that walk may also use hazards that the lock need not survive.
        """
        while self._search.should_continue():
            self._share = min(self._open_shares(), key=lambda share: self._turns[share] / _SHARES[share])
            if self._share in (RANDOM, _RANDOM_LIMITS):
                break
            before = self._turns[self._share]
            queue = PROMISED if self._share == DEEPER else self._systematic.agenda.next_of_the_limits()
            self._run_systematic(queue, DEEPEST)
            # A turn that only looked up stored outcomes ran no schedule, but still counts as one turn.
            self._turns[self._share] = max(self._turns[self._share], before + 1)
        return self._share == _RANDOM_LIMITS

    def _open_shares(self) -> Iterator[str]:
        """Yields the parts of the search, such as the random walks, that still have work to do."""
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
    """Runs the systematic search's shortest schedules without pauses, and returns where the lock's calls can be paused.

    A user's state machine must name a system call in order to pause there, and runs no search of its own that would
    show which system calls the lock makes.
    """
    paths = Paths()

    def learn(trial: Trial) -> None:
        paths.learn(trial)
        on_run(trial)

    whole_calls = SystematicSearch(search, search.hazards - {PAUSE}, learn)
    while whole_calls.take_a_turn(PROMISED, depth.SWEEP):
        pass
    return paths
