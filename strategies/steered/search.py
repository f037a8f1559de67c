"""The steered search: each schedule returns to an opening or a situation, and goes on from there."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.base import BirthHazard
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.strategies.context import SearchContext, can_be_quick
from lockfuzz.strategies.steered.generator import ScheduleGenerator
from lockfuzz.strategies.steered.steering import Opening, Steering
from lockfuzz.strategies.steered.swarm import choose_swarm

# Of its schedules. The rest return to the very start, for a long walk that a single new step would not lead to.
_SHARE_OF_OPENINGS, _SHARE_OF_SITUATIONS = 0.55, 0.33
_HAZARDS_FOR_A_FULL_SHARE = 4  # fewer have less to try, and get fewer turns between calls
_CHANCE_OF_NEW_WORKERS = 0.02  # where the old ones would do. Some races are only in a lock's first use
# More moves share one start of the workers, and make what fails longer to shrink.
_MOVES_OF_A_WALK, _MOVES_AFTER_A_RETURN = 8, 1
_ROWS_WITHOUT_HAZARDS, _CALLS_IN_A_ROW = 9, 3  # the budget is looked at after each row


class SteeredSearch:
    def __init__(self, search: SearchContext, steering: Steering, random: Random) -> None:
        self.search = search
        self.steering = steering
        self.random = random

    def run_one(self) -> bool:
        """Say whether it took new workers."""
        search, swarm = self.search, choose_swarm(self.search, self.random)
        opening, hazard = self._choose_a_return()
        if opening:
            swarm = replace(swarm, hazards=tuple(sorted({*swarm.hazards, *opening.hazards, hazard} - {""})))
        needs_newcomers = any(isinstance(HAZARDS[name], BirthHazard) for name in swarm.hazards)
        if swarm.first or needs_newcomers or (swarm.hazards and self.random.random() < _CHANCE_OF_NEW_WORKERS):
            search.executor.dismiss()
        with search.executor.trial(quick=can_be_quick(search), keep=True) as trial:
            generator = ScheduleGenerator(trial, swarm, self.steering, self.random)
            if opening and hazard:
                generator.open_with(opening, hazard, sorted(search.hazards))
            elif opening:
                generator.revisit(opening, sorted(search.hazards))
            if swarm.first:
                generator.disturb(swarm.workers[0], swarm.first)
            self._walk(generator, _MOVES_AFTER_A_RETURN if opening else _MOVES_OF_A_WALK)
            generator.wrap_up()
            generator.let_go()
        search.finished(trial)
        return not trial.past

    def _choose_a_return(self) -> tuple[Opening | None, str]:
        """And the hazard that is to change its call, if it is an opening."""
        draw, hazards = self.random.random(), self.search.hazards
        hazard = self.steering.next_change(self.random, hazards) if draw < _SHARE_OF_OPENINGS else ""
        if hazard or draw > 1 - _SHARE_OF_SITUATIONS * self._variety():
            return self.steering.next_opening(self.random, hazards, hazard), hazard
        return None, ""

    def _variety(self) -> float:
        return min(1, len(self.search.hazards - {PAUSE}) / _HAZARDS_FOR_A_FULL_SHARE)

    def _walk(self, generator: ScheduleGenerator, length: int) -> None:
        moves: list[list[Callable[[str], None]]] = [[generator.call] * 2, [generator.race], [generator.disturb]]
        weights = [1, 1, self._variety()]
        if not generator.swarm.hazards:
            moves, weights, length = [[generator.call] * _CALLS_IN_A_ROW], [1], _ROWS_WITHOUT_HAZARDS
        for _ in range(length):
            for move in self.random.choices(moves, weights)[0]:
                move(self.random.choice(generator.workers))
            if generator.is_over or not self.search.goes_on():
                return
