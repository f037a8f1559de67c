"""Runs the state machine as a part of a check. Each Hypothesis example is one *walk*: a random schedule in new workers.

The walks do what the search in memory cannot. They make long histories, they mix many faults, and they assume nothing
of a process. Hypothesis runs them in batches, each with its own number of steps, and is rewarded for each new path
through the lock's calls. It keeps the examples that earn most in its database, from which the next night starts.

A broken invariant is handed to triage and never raised. That lets the search go on past it, and leaves shrinking to
lockfuzz's own reducer, which needs far fewer runs than Hypothesis's shrinker.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import chain, cycle
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from hypothesis import HealthCheck, Phase, Verbosity, assume, configuration, seed, settings, target
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test

from lockfuzz.data.history import WORKERS
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.actions import MOST_WORKERS, next_actions
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.endings import conclude, release_all, take_step
from lockfuzz.strategies.machine import LockRules, can, possible
from lockfuzz.strategies.pace import Pace
from lockfuzz.strategies.paths import Paths, paths_in
from lockfuzz.strategies.saved import SavedExamples, saved_schedules
from lockfuzz.strategies.walk import HAZARD_RULES, Walk
from lockfuzz.trial.trial import Trial


class _Batch(NamedTuple):
    steps: int
    examples: int

    @property
    def is_long(self) -> bool:
        return self.steps > 50


# Hypothesis mutates and optimises only from the tenth example of a batch on, so the first batches are all fresh draws.
_BATCHES = (_Batch(12, 6), _Batch(80, 9), _Batch(24, 6), _Batch(80, 9), _Batch(24, 19), _Batch(400, 2), _Batch(12, 19))
# In a race, every further operation multiplies the serial orders. The campaign of one hazard leaves long walks to the
# campaign that reaches the floor.
_SHORT_BATCHES = (_Batch(8, 9), _Batch(12, 19))
_BATCHES_BETWEEN_FULL_COLLECTIONS = 100
_MOST_LIMITS = 4  # One walk uses at most this many of the hazards that are not promised.
# Hypothesis parses every module that is not in site-packages for its constants. In a clone of lockfuzz, that takes
# longer than a short search, so what it finds is kept with the bytecode. It needs no home for anything else.
_HYPOTHESIS_HOME = Path(__file__).parent / "__pycache__" / "hypothesis"

# Every setting is spelled out, because under CI Hypothesis's defaults would repeat the same examples in every run.
_SETTINGS = settings(
    phases=[Phase.reuse, Phase.generate, Phase.target],
    database=None,
    derandomize=False,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)


class _Halt(BaseException):
    """Ends the search from inside an example. Hypothesis would take an `Exception` for a failure, and shrink it."""


class RandomWalks:
    """Calls `before_a_walk` before each walk, and `on_run` with each one that has ended."""

    def __init__(
        self, search: SearchContext, paths: Paths, before_a_walk: Callable[[], None], on_run: Callable[[Trial], None]
    ) -> None:
        self.search, self.paths, self.on_run, self._before_a_walk = search, paths, on_run, before_a_walk
        self.rules: Counter[str] = Counter()
        self.saved = SavedExamples(search.settings.examples or ())
        self.is_due = False  # The other searches have had their turns since the last walk.
        self._ended_by: BaseException | None = None

    def run(self, *, is_costly: bool) -> None:
        """The walks of a costly lock are short at first, because its systematic search needs the time."""
        search, random = self.search, Random(self.search.settings.seed)
        configuration.set_hypothesis_home_dir(_HYPOTHESIS_HOME)
        for schedule in saved_schedules(search.settings.examples or (), search.hazards):
            if search.should_continue():
                self.on_run(search.executor.run(schedule, still=True))
        has_long_walks = search.settings.has_a_floor and not model_of(search.executor.traits).is_judged_at_the_end
        batches = chain(_SHORT_BATCHES * is_costly, cycle(_BATCHES if has_long_walks else _SHORT_BATCHES))
        for number, batch in enumerate(batches):
            _collect_garbage(everywhere=not number % _BATCHES_BETWEEN_FULL_COLLECTIONS)
            factory: Any = seed(random.getrandbits(64))(self._factory(batch))
            database = self.saved.of(batch.steps)
            examples = batch.examples + len(database.unread)
            own = settings(_SETTINGS, stateful_step_count=batch.steps + 1, max_examples=examples, database=database)
            # The same draws may lead elsewhere once more pause points are known, or if the lock acts at random.
            with suppress(_Halt, Flaky, Unsatisfiable):
                run_state_machine_as_test(factory, settings=own)
            if isinstance(self._ended_by, _Halt):
                return
            if self._ended_by:
                raise self._ended_by

    def _factory(self, batch: _Batch) -> Callable[[], LockRules]:
        known = frozenset(self.paths.seen)
        hazards = self.search.executor.may_use
        machine = _machine_for(hazards & self.search.promised if batch.is_long else hazards)
        return lambda: machine(self, batch, known)

    def wait_for_a_turn(self) -> None:
        if not self.is_due:
            self._before_a_walk()
            self.is_due = True
        self.stop_if_over()

    def stop_if_over(self) -> None:
        if self._ended_by or not self.search.should_continue():
            raise _Halt

    @contextmanager
    def halting(self) -> Iterator[None]:
        """Keeps an exception of lockfuzz's own from Hypothesis, which could replace it with another."""
        try:
            yield
        except BaseException as cause:
            self._ended_by = self._ended_by or cause
            raise _Halt from None


class _Example(LockRules):
    def __init__(self, walks: RandomWalks, batch: _Batch, known: frozenset[object]) -> None:
        super().__init__()
        self._walks, self._batch, self._known = walks, batch, known
        self._stack = ExitStack()
        self._trial: Trial | None = None

    @initialize(data=st.data())
    def begin(self, data: st.DataObject) -> None:
        walks, search, batch = self._walks, self._walks.search, self._batch
        count = data.draw(st.integers(2, MOST_WORKERS - batch.is_long))
        # A still clock hides the bugs that need two readings to differ.
        ticks = data.draw(st.sampled_from((False, False, True)))
        picks = data.draw(st.lists(st.integers(0, 255), max_size=_MOST_LIMITS))
        # Hypothesis begins each batch with its simplest example, which would be the same walk every time.
        assume(setting := data.draw(st.integers(0, 255)))
        with walks.halting():
            walks.wait_for_a_turn()
            hazards = sorted(search.hazards & search.promised)
            if (limits := sorted(search.hazards - search.promised)) and not batch.is_long:
                hazards += dict.fromkeys(limits[pick % len(limits)] for pick in picks)
            workers = WORKERS[: count + search.executor.traits.capacity - 1]
            trial = self._trial = self._stack.enter_context(search.executor.trial(still=not ticks))
            self.walk = Walk(trial.state, partial(take_step, trial), workers, hazards, walks.paths)
            self.walk.pace = Pace(is_long=batch.is_long)
            # A setting, such as an NFS mount, can only be a schedule's first action, where a rule would seldom put it.
            # A hazard that can also strike single system calls would seldom do so if each of its walks had its setting.
            offers = next_actions(trial.state, workers, [name for name in hazards if not HAZARDS[name].at_points])
            if found := [each.action for each in offers if ACTION_KINDS[each.action.kind].is_a_setting]:
                self.walk.take(found[setting % len(found)])

    @precondition(can("work"))
    @rule(worker=possible("work"), operation=possible("work", "operation"))
    def work(self, worker: str, operation: int) -> None:
        self.make("work", worker=worker, operation=operation)

    def make(self, name: str, **arguments: object) -> None:
        assert self._trial
        steps = len(self._trial.history)
        with self._walks.halting():
            super().make(name, **arguments)
            self._walks.rules[name] += 1
            if self._batch.is_long:
                self._walks.stop_if_over()
        assume(len(self._trial.history) > steps)

    def teardown(self) -> None:
        trial, walks = self._trial, self._walks
        with walks.halting():
            with self._stack:
                if not (trial and trial.history):
                    return
                conclude(trial, self.walk.hazards)
                release_all(trial)
            walks.is_due = False
            walks.on_run(trial)
        if new := len(set(paths_in(trial)) - self._known):
            target(new, label="new paths")


@cache
def _machine_for(hazards: frozenset[str]) -> type[_Example]:
    """Hypothesis asks every precondition at every step, so a walk has no rule or invariant that it cannot use."""
    unused = [name for name, each in HAZARD_RULES.items() if each.hazard.name not in hazards]
    return type("Walk", (_Example,), dict.fromkeys((*unused, *(code.replace("-", "_") for code in INVARIANTS))))


def _collect_garbage(*, everywhere: bool) -> None:
    """Frees the last batch's examples, which would otherwise pile up for many minutes.

    What survives is frozen, because visiting the trees after every batch would take longer than its walks.
    """
    if everywhere:
        gc.unfreeze()
    gc.collect()
    gc.freeze()
