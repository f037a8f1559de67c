"""The stateful search: a Hypothesis state machine picks the moves and who makes them.

A broken invariant is handed to the search and never raised. That lets the search go on past it, and leaves
shrinking to our own reducer, which needs far fewer runs than Hypothesis's. Since Hypothesis shrinks nothing,
one example can run schedule after schedule, and they share what it costs to set up.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from lockfuzz.hazards import HAZARDS
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.steered import corpus
from lockfuzz.strategies.steered.generator import ScheduleGenerator
from lockfuzz.strategies.steered.steering import Steering
from lockfuzz.strategies.steered.swarm import choose_swarm

# Every setting is spelled out: with CI set, Hypothesis's defaults would repeat the same examples each night.
_SETTINGS = settings(
    stateful_step_count=40,
    max_examples=50,  # it remembers every example of a batch
    phases=[Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)
# Of all schedules. Returning finds deep bugs sooner, and the fresh rest is what finds new places to return to.
_SHARE_OF_SITUATIONS, _SHARE_OF_OPENINGS = 0.3, 0.5
# More rules share one start of the workers, and make what fails longer to shrink.
_RULES_IN_A_SCHEDULE, _RULES_WITHOUT_HAZARDS, _RULES_AFTER_A_RETURN = 8, 3, 1
_TURNS = st.binary(min_size=9, max_size=9)  # a worker for each byte


class _Halt(BaseException):
    """Ends the search. Hypothesis would take an ordinary exception for a failing example, and run it again."""


class Search:
    """What the examples of one search share."""

    def __init__(self, context: SearchContext) -> None:
        self.context = context
        self.steering = Steering(context.promised, enabled=context.settings.steer and bool(context.hazards))
        self.random = Random(context.settings.seed)
        self.ended_by: BaseException | None = None

    @contextmanager
    def halting(self) -> Iterator[None]:
        """The cause is kept here, because Hypothesis may raise something else when an example breaks off."""
        try:
            yield
        except BaseException as cause:
            self.ended_by = self.ended_by or cause
            raise _Halt from None


class LockMachine(RuleBasedStateMachine):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.shared = search
        self.search = search.context
        self.world = ExitStack()
        self.generator: ScheduleGenerator | None = None
        self.rules_left = 0

    @rule(turns=_TURNS)
    def call(self, turns: bytes) -> None:
        self._apply(ScheduleGenerator.call, turns, times=2)

    @rule(turns=_TURNS)
    def race(self, turns: bytes) -> None:
        self._apply(ScheduleGenerator.race, turns)

    @rule(turns=_TURNS)
    def disturb(self, turns: bytes) -> None:
        self._apply(ScheduleGenerator.disturb, turns)

    def teardown(self) -> None:
        with self.shared.halting(), self.world:
            self._finish()

    def _apply(self, move: Callable[[ScheduleGenerator, str], None], turns: bytes, times: int = 1) -> None:
        generator, self.generator = self.generator, None  # one that is cut off by an error is not to be finished
        with self.shared.halting():
            generator = generator or self._open()
            if not generator.swarm.hazards:  # calls are all that there is, and many of them cost less than one rule
                move, times = ScheduleGenerator.call, len(turns)
            for turn in turns[:times]:
                # Hypothesis favours zero, and one worker alone meets no contention.
                move(generator, generator.workers[(turn + len(generator.trial.history)) % len(generator.workers)])
            self.generator, self.rules_left = generator, self.rules_left - 1
            if not self.rules_left or generator.is_over or not self.search.goes_on():
                self._finish()

    def _open(self) -> ScheduleGenerator:
        search, random, steering = self.search, self.shared.random, self.shared.steering
        if not search.goes_on():
            raise _Halt
        swarm = choose_swarm(search, random)
        draw = random.random()
        hazard = steering.next_change(random, search.hazards) if draw < _SHARE_OF_OPENINGS else ""
        returns = hazard or draw > 1 - _SHARE_OF_SITUATIONS
        opening = steering.next_opening(random, search.hazards, hazard) if returns else None
        self.rules_left = _RULES_IN_A_SCHEDULE if swarm.hazards else _RULES_WITHOUT_HAZARDS
        if opening:
            swarm = replace(swarm, hazards=tuple(sorted({*swarm.hazards, *opening.hazards, hazard} - {""})))
            self.rules_left = _RULES_AFTER_A_RETURN
        quick = not any(HAZARDS[name].needs_tracer for name in search.hazards)
        generator = ScheduleGenerator(
            self.world.enter_context(search.executor.trial(quick=quick)), swarm, steering, random
        )
        if opening and hazard:
            generator.open_with(opening, hazard, sorted(search.hazards))
        elif opening:
            generator.revisit(opening, sorted(search.hazards))
        if swarm.first:
            generator.disturb(swarm.workers[0], swarm.first)
        return generator

    def _finish(self) -> None:
        generator, self.generator = self.generator, None
        if generator:
            generator.wrap_up()
            self.world.close()
            self.search.finished(generator.trial)


def _ignore_local_constants() -> None:
    """Hypothesis would parse our source for numbers to try. That is slow, and ties a seed to how we are installed."""
    if hasattr(providers, "_get_local_constants") and hasattr(providers, "_local_constants"):
        providers._get_local_constants = lambda: providers._local_constants


def run_search(search: SearchContext) -> tuple[str, ...]:
    """Return the examples that are worth keeping."""
    _ignore_local_constants()
    configuration.set_hypothesis_home_dir(f"{search.executor.host.sandbox.scratch}/hypothesis")
    shared, earlier = Search(search), search.settings.examples
    corpus.load(shared.steering, earlier or ())
    while not shared.ended_by:
        factory: Any = seed(shared.random.getrandbits(64))(lambda: LockMachine(shared))
        try:
            run_state_machine_as_test(factory, settings=_SETTINGS)
        except (_Halt, Flaky):
            if not shared.ended_by:
                raise
        if not shared.ended_by:
            gc.collect()  # the batch's examples, which would otherwise pile up for many minutes
    if not isinstance(shared.ended_by, _Halt):
        raise shared.ended_by
    return () if earlier is None else corpus.dump(shared.steering)
