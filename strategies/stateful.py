"""The machine as a part of the default search. Its schedules are the fresh ones.

Here a broken invariant is handed to triage and never raised. That lets the search go on past it, and leaves
shrinking to our own reducer, which needs far fewer runs than Hypothesis's.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, seed, settings
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.stateful import run_state_machine_as_test

from lockfuzz.data.history import Action, Event
from lockfuzz.strategies.context import SearchContext, can_be_quick
from lockfuzz.strategies.machine import LockRules
from lockfuzz.strategies.offers import Moves, changes_for
from lockfuzz.strategies.steered.generator import ScheduleGenerator
from lockfuzz.strategies.steered.steering import Steering
from lockfuzz.strategies.steered.swarm import choose_swarm
from lockfuzz.strategies.sweep import Sweep

# Every setting is spelled out: with CI set, Hypothesis's defaults would repeat the same examples each night.
_SETTINGS = settings(
    stateful_step_count=16,
    max_examples=200,  # it remembers every example of a batch
    phases=[Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)


class _Halt(BaseException):
    """Ends the search. Hypothesis would take an ordinary exception for a failing example, and run it again."""


class Examples:
    """What the examples of one search share."""

    def __init__(
        self, search: SearchContext, sweep: Sweep, steering: Steering, random: Random, between: Callable[[], None]
    ) -> None:
        self.search = search
        self.random = random
        self.steering = steering
        self.between = between
        self.changes = changes_for(search.executor.traits, search.hazards, sweep.points)
        self.files = sweep.files
        self.ended_by: BaseException | None = None

    @contextmanager
    def halting(self) -> Iterator[None]:
        """The cause is kept here, because Hypothesis may raise something else when an example breaks off."""
        try:
            yield
        except BaseException as cause:
            self.ended_by = self.ended_by or cause
            raise _Halt from None


class SearchMachine(LockRules):
    """It is its own driver. Its steps go through a generator, so that the steering learns from them."""

    def __init__(self, examples: Examples) -> None:
        super().__init__()
        search, self.examples, self.world = examples.search, examples, ExitStack()
        with examples.halting():
            if examples.ended_by or not search.goes_on():
                raise _Halt
            trial = self.world.enter_context(search.executor.trial(quick=can_be_quick(search)))
        swarm = choose_swarm(search, examples.random)
        self.generator = ScheduleGenerator(trial, swarm, examples.steering, examples.random)
        self.state = trial.state
        self.moves = Moves(self, search.hazards, examples.changes, examples.files)

    def step(self, action: Action) -> Event | None:
        with self.examples.halting():
            return self.generator.step(action)

    def teardown(self) -> None:
        trial = self.generator.trial
        with self.examples.halting():
            with self.world:
                if self.examples.ended_by or not trial.history:
                    return
                self.generator.wrap_up()
            self.examples.search.finished(trial)
            self.examples.between()


def run_machine(
    search: SearchContext, sweep: Sweep, steering: Steering, random: Random, *, between: Callable[[], None]
) -> None:
    """Until the search ends. `between` is called after each example."""
    configuration.set_hypothesis_home_dir(f"{search.executor.host.sandbox.scratch}/hypothesis")
    examples = Examples(search, sweep, steering, random, between)
    machine: Any = type("Machine", (SearchMachine,), {})  # Hypothesis keeps the rules of each class
    machine.keep_only_rules_for(search.executor.traits, search.hazards)
    while not examples.ended_by:
        factory: Any = seed(examples.random.getrandbits(64))(lambda: machine(examples))
        # A lock that acts by chance offers other choices when Hypothesis repeats the start of an example.
        with suppress(_Halt, Flaky, Unsatisfiable):
            run_state_machine_as_test(factory, settings=_SETTINGS)
        if not examples.ended_by:
            gc.collect()  # the batch's examples, which would otherwise pile up for many minutes
    if not isinstance(examples.ended_by, _Halt):
        raise examples.ended_by
