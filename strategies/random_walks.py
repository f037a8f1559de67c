"""Runs the state machine as a part of the default search, in short and long random walks.

Each walk gets a random subset of the hazards (as in swarm testing), a random number of workers and a random length.
Some walks begin with a saved schedule that once reached a new path through the lock's calls. Some run in a row with the
same workers and files, to reach bugs that need a long history. Walks are independent of Hypothesis's examples:
Hypothesis supplies one endless stream of steps, which `_Stream` deals out to one walk after another.

A broken invariant is handed to triage and never raised. That lets the search go on past it, and leaves shrinking to
lockfuzz's own reducer, which needs far fewer runs than Hypothesis's shrinker.
"""

import gc
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test

from lockfuzz.data.history import WORKERS
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.strategies.actions import MOST_WORKERS, next_actions
from lockfuzz.strategies.context import SearchContext, can_be_quick
from lockfuzz.strategies.endings import conclude, release_all, take_step
from lockfuzz.strategies.machine import NUMBER_BITS, LockRules, without_constants_from_the_source, without_near_copies
from lockfuzz.strategies.paths import Paths, SavedStart
from lockfuzz.strategies.walk import Walk
from lockfuzz.trial.trial import Trial

_LENGTHS = (6, 12, 24)  # Short walks start afresh more often, which finds bugs that show only in a lock's first use.
_WALKS_IN_A_ROW = (1, 1, 1, 2, 4, 16)  # These share their workers and files, and so make one long history.
# A longer row looks for state that builds up in a process, which an exit would discard.
_LONGEST_ROW_WITH_EXITS = 2
_CHANCE_OF_A_SAVED_START = 0.25
# Each hazard that the lock must survive has this chance of being used in a random walk. The chance is high so that
# hazards occur together, and below 1 so that a hazard that breaks the lock easily does not hide the others.
_CHANCE_OF_EACH_PROMISED = 0.8
_MOST_HAZARDS = 4  # One walk uses at most this many promised hazards, and at most as many others.
_SEEDS = st.binary(min_size=8, max_size=8)

# Every setting is spelled out, because under CI Hypothesis's defaults would repeat the same examples in every run.
_SETTINGS = settings(
    stateful_step_count=100,
    max_examples=100,  # Batches are small, because Hypothesis keeps every example of a batch in memory.
    phases=[Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)


class _Halt(BaseException):
    """Ends the search from inside a rule.

    Hypothesis would take an ordinary `Exception` for a failing example, and run the example again.
    """


class RandomWalks:
    """Runs random walks of the state machine, and passes each finished walk to `on_run`.

    `before_a_walk` is called before each row of walks, and returns whether they may use hazards that are not promised.
    """

    def __init__(
        self, search: SearchContext, paths: Paths, before_a_walk: Callable[[], bool], on_run: Callable[[Trial], None]
    ) -> None:
        self._search, self._paths, self._before_a_walk, self._on_run = search, paths, before_a_walk, on_run
        self._random = Random(search.settings.seed)
        self._stored_starts = paths.load(search.settings.examples or ())

    def run(self) -> None:
        configuration.set_hypothesis_home_dir(f"{self._search.executor.host.sandbox.scratch}/hypothesis")
        with closing(self._walk_of_each_step()) as walks, without_near_copies(), without_constants_from_the_source():
            stream = _Stream(walks)
            while not stream.ended_by:
                factory: Any = seed(self._random.getrandbits(64))(lambda: _StreamMachine(stream))
                # Hypothesis may report an example as flaky when the end of the search has cut the example short.
                with suppress(_Halt, Flaky):
                    run_state_machine_as_test(factory, settings=_SETTINGS)
                gc.collect()  # Without a collection here, the examples of old batches would pile up for many minutes.
        self._search.executor.dismiss()
        if not isinstance(stream.ended_by, StopIteration):
            raise stream.ended_by

    def _walk_of_each_step(self) -> Generator[Walk, None, None]:
        """Runs one random walk after another, and yields the current walk each time that it needs a next step."""
        search, random = self._search, self._random
        for turn in itertools.count(1):
            is_for_limits = self._before_a_walk()
            search.executor.dismiss()
            hazards = self._choose_hazards(with_limits=is_for_limits)
            workers = WORKERS[: random.randint(2, MOST_WORKERS) + search.executor.traits.capacity - 1]
            start = self._choose_a_start(with_limits=is_for_limits)
            # The nth series of walks with the same workers has at most n walks. A long series at the start would use up
            # a short run before the systematic search had its turns.
            row = 1 if is_for_limits else min(turn, random.choice(_WALKS_IN_A_ROW))
            for _ in range(row):
                if not search.should_continue():
                    return
                # A still clock hides the bugs that need two readings to differ, so only every other series has one.
                with search.executor.trial(quick=can_be_quick(search), keep=True, still=turn % 2 == 0) as trial:
                    if start and not trial.past:
                        for action in start.schedule:
                            take_step(trial, action)
                    self._choose_a_setting(trial, workers, hazards)
                    walk = Walk(trial.state, partial(take_step, trial), workers, hazards, self._paths)
                    walk.with_exits = row <= _LONGEST_ROW_WITH_EXITS
                    for _ in range(random.choice(_LENGTHS)):
                        yield walk
                    conclude(trial, hazards)
                    release_all(trial)
                self._on_run(trial)

    def _choose_hazards(self, *, with_limits: bool) -> list[str]:
        search, random = self._search, self._random
        promised = [
            name for name in sorted(search.hazards & search.promised) if random.random() < _CHANCE_OF_EACH_PROMISED
        ]
        others = sorted(search.hazards - search.promised) if with_limits else []
        some = random.sample(others, min(len(others), random.randint(1, _MOST_HAZARDS)))
        return [*random.sample(promised, min(len(promised), _MOST_HAZARDS)), *some]

    def _choose_a_setting(self, trial: Trial, workers: Sequence[str], hazards: list[str]) -> None:
        """Begins a new schedule with a random setting, such as an NFS mount, if one of the walk's hazards offers any.

        A setting can only be a schedule's first action, where a random draw would seldom put it.
        """
        if trial.history or trial.past:
            return
        # A hazard that can also strike single system calls would seldom do so if each of its walks had its setting.
        offers = next_actions(trial.state, workers, [name for name in hazards if not HAZARDS[name].at_points])
        if found := [each.action for each in offers if ACTION_KINDS[each.action.kind].is_a_setting]:
            take_step(trial, self._random.choice(found))

    def _choose_a_start(self, *, with_limits: bool) -> SavedStart | None:
        """Returns a saved schedule for the next walk to begin with, or None if the walk begins from nothing.

        First, each schedule that an earlier run stored is used once. After that, a walk sometimes begins with a
        schedule that this run has saved, without its last step.
        """
        allowed = self._search.hazards if with_limits else self._search.hazards & self._search.promised
        if start := next((each for each in self._stored_starts if allowed.issuperset(each.hazards)), None):
            self._stored_starts.remove(start)
            return start
        usable = [each for each in self._paths.saved.values() if allowed.issuperset(each.hazards)]
        if not usable or self._random.random() >= _CHANCE_OF_A_SAVED_START:
            return None
        start = self._random.choice(usable)
        return SavedStart(start.schedule[:-1], start.hazards)


class _Stream:
    """Hands Hypothesis's steps to one walk after another, wherever its examples begin and end."""

    def __init__(self, walks: Iterator[Walk]) -> None:
        self._walks = walks
        self.ended_by: BaseException | None = None
        self.walk: Walk
        with suppress(_Halt):
            self.do(lambda: None)

    def do(self, step: Callable[[], None]) -> None:
        """Runs the step, and moves on to the walk that takes the next one. Raises `_Halt` at the search's end.

        The exception that ended the search is kept in `ended_by`, because Hypothesis may raise a different one when an
        example is cut short.
        """
        try:
            if not self.ended_by:
                step()
                self.walk = next(self._walks)
        except BaseException as cause:
            self.ended_by = cause
        if self.ended_by:
            raise _Halt


class _StreamMachine(LockRules):
    """The state machine for one Hypothesis example. It applies each rule to whichever random walk is under way."""

    def __init__(self, stream: _Stream) -> None:
        self._stream, self.walk = stream, stream.walk
        self._random: Random | None = None
        super().__init__()

    def draw_numbers(self, draw: st.DrawFn) -> tuple[int, int, int]:
        """Hypothesis draws only a seed. Drawing each number would take longer than the lock's calls."""
        self._random = self._random or Random(draw(_SEEDS))
        bits = self._random.getrandbits
        return bits(NUMBER_BITS), bits(NUMBER_BITS), bits(NUMBER_BITS)

    def check_invariants(self, *_: Any, **__: Any) -> None:
        """Does nothing, because `Trial` has already checked every invariant and keeps the violations for later."""

    def make(self, rule: str, arguments: dict[str, object]) -> None:
        self._stream.do(lambda: self.walk.make(rule, **arguments))
        self.walk = self._stream.walk
