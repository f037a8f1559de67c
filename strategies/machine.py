"""The stateful search: a Hypothesis state machine picks the moves and who makes them.

A broken invariant is handed to the arena and never raised. That lets the search go on past it, and leaves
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

from . import corpus
from .arena import Arena
from .steering import Steering
from .themes import choose_theme
from .walk import Walk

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
_SHARE_OF_SITUATIONS, _SHARE_OF_OPENINGS = 0.3, 0.5
_RULES_IN_A_WALK, _RULES_WITHOUT_HAZARDS, _RULES_AFTER_A_RETURN = 8, 3, 1
_TURNS = st.binary(min_size=9, max_size=9)  # a worker for each byte


class _Halt(BaseException):
    """Ends the search. Hypothesis would take an ordinary exception for a failing example, and run it again."""


class Search:
    """What the examples of one search share."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.steering = Steering(arena.promised, enabled=arena.settings.steer and bool(arena.hazards))
        self.random = Random(arena.settings.seed)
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
        self.search = search
        self.arena = search.arena
        self.world = ExitStack()
        self.walk: Walk | None = None
        self.rules_left = 0

    @rule(turns=_TURNS)
    def call(self, turns: bytes) -> None:
        self._apply(Walk.call, turns, times=2)

    @rule(turns=_TURNS)
    def race(self, turns: bytes) -> None:
        self._apply(Walk.race, turns)

    @rule(turns=_TURNS)
    def disturb(self, turns: bytes) -> None:
        self._apply(Walk.disturb, turns)

    def teardown(self) -> None:
        with self.search.halting(), self.world:
            self._finish()

    def _apply(self, move: Callable[[Walk, str], None], turns: bytes, times: int = 1) -> None:
        walk, self.walk = self.walk, None  # one that is cut off by an error is not to be finished
        with self.search.halting():
            walk = walk or self._open()
            if not walk.theme.hazards:  # calls are all that there is, and many of them cost less than one rule
                move, times = Walk.call, len(turns)
            for turn in turns[:times]:
                # Hypothesis favours zero, and one worker alone meets no contention.
                move(walk, walk.workers[(turn + len(walk.trial.history)) % len(walk.workers)])
            self.walk, self.rules_left = walk, self.rules_left - 1
            if not self.rules_left or walk.is_over or not self.arena.goes_on():
                self._finish()

    def _open(self) -> Walk:
        arena, random, steering = self.arena, self.search.random, self.search.steering
        if not arena.goes_on():
            raise _Halt
        theme = choose_theme(arena, random)
        draw = random.random()
        hazard = steering.next_change(random, arena.hazards) if draw < _SHARE_OF_OPENINGS else ""
        returns = hazard or draw > 1 - _SHARE_OF_SITUATIONS
        opening = steering.next_opening(random, arena.hazards, hazard) if returns else None
        self.rules_left = _RULES_IN_A_WALK if theme.hazards else _RULES_WITHOUT_HAZARDS
        if opening:
            theme = replace(theme, hazards=tuple(sorted({*theme.hazards, *opening.hazards, hazard} - {""})))
            self.rules_left = _RULES_AFTER_A_RETURN
        quick = not any(HAZARDS[name].needs_tracer for name in arena.hazards)
        walk = Walk(self.world.enter_context(arena.lab.trial(quick=quick)), theme, steering, random)
        if opening and hazard:
            walk.open_with(opening, hazard, sorted(arena.hazards))
        elif opening:
            walk.revisit(opening, sorted(arena.hazards))
        if theme.first:
            walk.disturb(theme.workers[0], theme.first)
        return walk

    def _finish(self) -> None:
        walk, self.walk = self.walk, None
        if walk:
            walk.wrap_up()
            self.world.close()
            self.arena.finished(walk.trial)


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
