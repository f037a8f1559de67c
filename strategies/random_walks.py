"""The machine as a part of the default search: random walks over the same actions, short ones and long ones.

Here a broken invariant is handed to triage and never raised. That lets the search go on past it, and leaves shrinking
to our own reducer, which needs far fewer runs than Hypothesis's.
"""

import gc
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test

from lockfuzz.data.history import WORKERS, Action, Event
from lockfuzz.hazards import OPERATIONS
from lockfuzz.strategies.actions import next_actions
from lockfuzz.strategies.context import SearchContext, can_be_quick
from lockfuzz.strategies.endings import conclude, let_go, take_step
from lockfuzz.strategies.machine import (
    MOST_WORKERS,
    NUMBER_BITS,
    LockRules,
    without_constants_from_the_source,
    without_near_copies,
)
from lockfuzz.strategies.paths import Paths, SavedStart
from lockfuzz.strategies.walk import Walk
from lockfuzz.trial.trial import Trial

_LENGTHS = (6, 12, 24)  # In steps. Some races are only in a lock's first use, and short walks have more of those.
_WALKS_IN_A_ROW = (1, 1, 1, 2, 4, 16)  # With the same workers and files, which makes one long history.
_LONGEST_ROW_WITH_EXITS = 2  # A longer one is for what builds up in a process, and each exit would undo that.
_CHANCE_OF_A_SAVED_START = 0.25
_CHANCE_OF_EACH_PROMISED = 0.8  # It is high so that hazards meet, and below 1 so that an easy one hides nothing.
_MOST_HAZARDS = 4  # In one walk, of each kind: promised and not.
_SEEDS = st.binary(min_size=8, max_size=8)

# Every setting is spelled out. With CI set, Hypothesis's defaults would repeat the same examples each night.
_SETTINGS = settings(
    stateful_step_count=100,
    max_examples=100,  # Hypothesis remembers every example of a batch.
    phases=[Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)


class _Halt(BaseException):
    """Ends the search. Hypothesis would take an ordinary exception for a failing example, and run it again."""


class _Steps:
    def __init__(self, trial: Trial) -> None:
        self._trial, self.state = trial, trial.state

    def step(self, action: Action) -> Event | None:
        return take_step(self._trial, action)


class RandomWalks:
    """`before_a_walk` lets the other searches have their turn, and says whether this walk is to look for limits."""

    def __init__(
        self,
        search: SearchContext,
        paths: Paths,
        before_a_walk: Callable[[], bool],
        on_run: Callable[[Trial], None],
    ) -> None:
        self._search, self._paths, self._before_a_walk, self._on_run = search, paths, before_a_walk, on_run
        self._random = Random(search.settings.seed)
        self._from_last_night = paths.load(search.settings.examples or ())

    def run(self) -> None:
        """Until the search ends."""
        configuration.set_hypothesis_home_dir(f"{self._search.executor.host.sandbox.scratch}/hypothesis")
        with closing(self._walk_of_each_step()) as walks, without_near_copies(), without_constants_from_the_source():
            stream = _Stream(walks)
            while not stream.ended_by:
                factory: Any = seed(self._random.getrandbits(64))(lambda: _StreamMachine(stream))
                with suppress(_Halt, Flaky):  # Hypothesis may take an example that was broken off for a flaky one.
                    run_state_machine_as_test(factory, settings=_SETTINGS)
                gc.collect()  # The batch's examples would otherwise pile up for many minutes.
        self._search.executor.dismiss()
        if not isinstance(stream.ended_by, StopIteration):
            raise stream.ended_by

    def _walk_of_each_step(self) -> Generator[Walk, None, None]:
        """Yield the walk under way once for each of its steps."""
        search, random = self._search, self._random
        for turn in itertools.count(1):
            is_for_limits = self._before_a_walk()
            search.executor.dismiss()
            hazards = self._choose_hazards(with_limits=is_for_limits)
            workers = WORKERS[: random.randint(2, MOST_WORKERS) + search.executor.traits.capacity - 1]
            start = self._choose_a_start(with_limits=is_for_limits)
            # The first rows are short, so that a short run has some of each search.
            row = 1 if is_for_limits else min(turn, random.choice(_WALKS_IN_A_ROW))
            for _ in range(row):
                if not search.goes_on():
                    return
                with search.executor.trial(quick=can_be_quick(search), keep=True) as trial:
                    for action in start.schedule if start and not trial.past else ():
                        take_step(trial, action)
                    self._choose_a_setting(trial, workers, hazards)
                    walk = Walk(_Steps(trial), workers, hazards, self._paths, with_exits=row <= _LONGEST_ROW_WITH_EXITS)
                    for _ in range(random.choice(_LENGTHS)):
                        yield walk
                    conclude(trial, hazards)
                    let_go(trial)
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
        """A setting can only be a schedule's first action, where a random draw would seldom put it."""
        offers = next_actions(trial.state, workers, hazards) if not (trial.history or trial.past) else []
        if found := [each.action for each in offers if OPERATIONS[each.action.kind].is_a_setting]:
            take_step(trial, self._random.choice(found))

    def _choose_a_start(self, *, with_limits: bool) -> SavedStart | None:
        """Each of last night's schedules gets a turn first. After that, a walk now and then starts from tonight's."""
        allowed = self._search.hazards if with_limits else self._search.hazards & self._search.promised
        if start := next((each for each in self._from_last_night if allowed.issuperset(each.hazards)), None):
            self._from_last_night.remove(start)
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
        """The cause of the end is kept here, because Hypothesis may raise something else when an example breaks off."""
        try:
            if not self.ended_by:
                step()
                self.walk = next(self._walks)
        except BaseException as cause:
            self.ended_by = cause
        if self.ended_by:
            raise _Halt


class _StreamMachine(LockRules):
    def __init__(self, stream: _Stream) -> None:
        self._stream, self.walk = stream, stream.walk
        self._random: Random | None = None
        super().__init__()

    def draw_numbers(self, draw: st.DrawFn) -> tuple[int, int, int]:
        """Nothing here is shrunk by Hypothesis, so one draw serves a whole example. A draw costs more than a call."""
        self._random = self._random or Random(draw(_SEEDS))
        bits = self._random.getrandbits
        return bits(NUMBER_BITS), bits(NUMBER_BITS), bits(NUMBER_BITS)

    def check_invariants(self, *_: Any, **__: Any) -> None:
        """The trial has checked each of them already, and keeps what broke for triage."""

    def make(self, rule: str, arguments: dict[str, object]) -> None:
        self._stream.do(lambda: self.walk.make(rule, **arguments))
        self.walk = self._stream.walk
