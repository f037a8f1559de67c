"""The default search: the machine and the steered search take turns. The machine's schedules are the fresh ones.

Here a broken invariant is handed to triage and never raised. That lets the search go on past it, and leaves
shrinking to our own reducer, which needs far fewer runs than Hypothesis's.
"""

import gc
from collections import deque
from collections.abc import Iterator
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
from lockfuzz.strategies.steered import corpus
from lockfuzz.strategies.steered.generator import ScheduleGenerator
from lockfuzz.strategies.steered.search import SteeredSearch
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
# For each of the machine's schedules. Returning finds deep bugs sooner, and fresh ones find new places to return to.
_STEERED_TURNS = 5
_FAULTS_IN_A_TURN = 3  # of the sweep's short list, for as long as that lasts


class _Halt(BaseException):
    """Ends the search. Hypothesis would take an ordinary exception for a failing example, and run it again."""


class Turns:
    """What the examples of one search share."""

    def __init__(self, search: SearchContext, sweep: Sweep) -> None:
        self.search = search
        self.random = Random(search.settings.seed)
        self.steering = Steering(search.promised, enabled=search.settings.steer and bool(search.hazards))
        self.steered = SteeredSearch(search, self.steering, self.random)
        self.changes = changes_for(search.executor.traits, search.hazards, sweep.points)
        self.files = sweep.files
        part, parts = search.settings.sweep_part or (0, 1)
        self.sweep, self.faults = sweep, deque(list(sweep.faults.values())[part::parts])
        self.ended_by: BaseException | None = None

    def let_the_steered_search_run(self) -> None:
        for _ in range(0 if self.search.settings.search == "machine" else _STEERED_TURNS):
            if self.search.goes_on():
                self.steered.run_one()
            for _ in range(_FAULTS_IN_A_TURN):
                if self.faults and self.search.goes_on():
                    self.faults += self.sweep.try_a_fault(self.faults.popleft())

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

    def __init__(self, turns: Turns) -> None:
        super().__init__()
        search, self.turns, self.world = turns.search, turns, ExitStack()
        with turns.halting():
            if turns.ended_by or not search.goes_on():
                raise _Halt
            trial = self.world.enter_context(search.executor.trial(quick=can_be_quick(search)))
        swarm = choose_swarm(search, turns.random)
        self.generator = ScheduleGenerator(trial, swarm, turns.steering, turns.random)
        self.state = trial.state
        self.moves = Moves(self, search.hazards, turns.changes, turns.files)

    def step(self, action: Action) -> Event | None:
        with self.turns.halting():
            return self.generator.step(action)

    def teardown(self) -> None:
        trial = self.generator.trial
        with self.turns.halting():
            with self.world:
                if self.turns.ended_by or not trial.history:
                    return
                self.generator.wrap_up()
            self.turns.search.finished(trial)
            self.turns.let_the_steered_search_run()


def run_search(search: SearchContext, sweep: Sweep) -> tuple[str, ...]:
    """Return the examples that are worth keeping. The sweep's plan tells the machine what there is to draw."""
    configuration.set_hypothesis_home_dir(f"{search.executor.host.sandbox.scratch}/hypothesis")
    turns, earlier = Turns(search, sweep), search.settings.examples
    corpus.load(turns.steering, earlier or ())
    turns.let_the_steered_search_run()
    machine: Any = type("Machine", (SearchMachine,), {})  # Hypothesis keeps the rules of each class
    machine.keep_only_rules_for(search.executor.traits, search.hazards)
    while not turns.ended_by:
        factory: Any = seed(turns.random.getrandbits(64))(lambda: machine(turns))
        # A lock that acts by chance offers other choices when Hypothesis repeats the start of an example.
        with suppress(_Halt, Flaky, Unsatisfiable):
            run_state_machine_as_test(factory, settings=_SETTINGS)
        if not turns.ended_by:
            gc.collect()  # the batch's examples, which would otherwise pile up for many minutes
    if not isinstance(turns.ended_by, _Halt):
        raise turns.ended_by
    return () if earlier is None else corpus.dump(turns.steering)
