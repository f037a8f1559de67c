"""The stateful search: a Hypothesis state machine picks the moves and who makes them.

A broken invariant is handed to the arena and never raised. That lets the search go on past it, within
the example too, and leaves shrinking to our own reducer, which needs far fewer runs than Hypothesis's.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from lockfuzz.hazards import HAZARDS

from . import corpus
from .arena import Arena
from .steering import Steering
from .themes import choose_theme
from .walk import Walk

# Every setting is spelled out: with CI set, Hypothesis's defaults would repeat the same examples each night.
_SETTINGS = settings(
    stateful_step_count=9,
    phases=[Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    verbosity=Verbosity.quiet,
    suppress_health_check=list(HealthCheck),
)
_SHARE_OF_SITUATIONS, _SHARE_OF_OPENINGS = 0.3, 0.5
_CHANGES_TO_AN_OPENING = (*["pause"] * 4, "errno", "errno", "alias")
_MOVES_AFTER_AN_OPENING = 1
# Hypothesis remembers every example of a batch, and runs it to its end. So batches start small and stay modest.
_BATCHES = (2, 2, 4, 8, 16)
_LARGEST_BATCH = 40
_WORKER = st.sampled_from(range(12))  # a fixed list, which 2, 3 and 4 all divide


class Search:
    """What the examples of one search share."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.steering = Steering(arena.promised, enabled=arena.settings.steer)
        self.random = Random(arena.settings.seed)
        self.error: BaseException | None = None

    def goes_on(self) -> bool:
        return self.error is None and self.arena.goes_on()

    def attempt(self, work: Callable[..., object], *arguments: object) -> None:
        """Hypothesis would take an exception for a failing example. So it is kept, and the batch runs out idle."""
        try:
            work(*arguments)
        except BaseException as error:
            self.error = self.error or error


class LockMachine(RuleBasedStateMachine):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search
        self.world = ExitStack()
        self.walk: Walk | None = None
        self.moves_left = math.inf

    @initialize(workers=st.sampled_from((3, 2, 3, 3, 2, 4)))
    def begin(self, workers: int) -> None:
        if self.search.goes_on():
            self.search.attempt(self._open, workers)

    @rule(worker=_WORKER, other=_WORKER)
    def call(self, worker: int, other: int) -> None:
        self._move(Walk.call, worker)
        self._move(Walk.call, other)

    @rule(worker=_WORKER)
    def race(self, worker: int) -> None:
        self._move(Walk.race, worker)

    @rule(worker=_WORKER)
    def disturb(self, worker: int) -> None:
        self._move(Walk.disturb, worker)

    def teardown(self) -> None:
        search, walk = self.search, self.walk
        if walk and not search.error:
            search.attempt(walk.wrap_up)
        search.attempt(self.world.close)
        if walk and not search.error:
            search.attempt(search.arena.finished, walk.trial)

    def _open(self, workers: int) -> None:
        arena, random, steering = self.search.arena, self.search.random, self.search.steering
        theme = choose_theme(arena, random, workers)
        inside = [name for name in _CHANGES_TO_AN_OPENING if name in arena.hazards]
        draw = random.random()
        hazard = random.choice(inside) if inside and draw >= _SHARE_OF_SITUATIONS else ""
        returns = draw < _SHARE_OF_SITUATIONS + _SHARE_OF_OPENINGS * bool(inside)
        opening = steering.next_opening(random, arena.hazards, hazard) if returns else None
        if opening:
            theme = replace(theme, hazards=tuple(sorted({*theme.hazards, *opening.hazards, hazard} - {""})))
            self.moves_left = _MOVES_AFTER_AN_OPENING
        quick = not any(HAZARDS[name].needs_tracer for name in arena.hazards)
        self.walk = Walk(self.world.enter_context(arena.lab.trial(quick=quick)), theme, steering, random)
        if opening and hazard:
            self.walk.open_with(opening, hazard, sorted(arena.hazards))
        elif opening:
            self.walk.revisit(opening, sorted(arena.hazards))
        if theme.first:
            self.walk.disturb(theme.workers[0], theme.first)

    def _move(self, move: Callable[[Walk, str], None], worker: int) -> None:
        walk = self.walk
        self.moves_left -= 1
        if walk and self.moves_left >= 0 and not walk.is_over and self.search.goes_on():
            # Hypothesis favours zero, and one worker alone meets no contention.
            self.search.attempt(move, walk, walk.workers[(worker + len(walk.trial.history)) % len(walk.workers)])


def _ignore_local_constants() -> None:
    """Hypothesis would parse our source for numbers to try. That is slow, and ties a seed to how we are installed."""
    if hasattr(providers, "_get_local_constants") and hasattr(providers, "_local_constants"):
        providers._get_local_constants = lambda: providers._local_constants


def search(arena: Arena) -> tuple[str, ...]:
    """Return the examples that are worth keeping."""
    _ignore_local_constants()
    configuration.set_hypothesis_home_dir(f"{arena.lab.stage.sandbox.scratch}/hypothesis")
    shared, earlier = Search(arena), arena.settings.examples
    corpus.load(shared.steering, earlier or ())
    batches = iter(_BATCHES)
    while shared.goes_on():
        factory: Any = seed(shared.random.getrandbits(64))(lambda: LockMachine(shared))
        run_state_machine_as_test(factory, settings=settings(_SETTINGS, max_examples=next(batches, _LARGEST_BATCH)))
    if shared.error:
        raise shared.error
    return () if earlier is None else corpus.dump(shared.steering)
