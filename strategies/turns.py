"""The default search, after the sweep: the steered search, a short list of faults and the machine take turns."""

from collections import deque
from random import Random

from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.steered import corpus
from lockfuzz.strategies.steered.search import SteeredSearch
from lockfuzz.strategies.steered.steering import Steering
from lockfuzz.strategies.sweep import Sweep

# Sets of workers for each of the machine's schedules. Returning finds deep bugs sooner, and fresh schedules find
# new places to return to.
_STEERED_TURNS = 5
_FIRST_TURNS = 60  # before the machine's first. Starting Hypothesis takes as long as these
_SHARE_OF_A_COUNT = 4  # with a count of schedules, no turn has more than one in so many
_FAULTS_IN_A_TURN = 3  # of the sweep's short list, for as long as that lasts


class Turns:
    def __init__(self, search: SearchContext, sweep: Sweep) -> None:
        self.search = search
        self.sweep = sweep
        self.random = Random(search.settings.seed)
        self.steering = Steering(search.promised, enabled=search.settings.steer and bool(search.hazards))
        self._steered = SteeredSearch(search, self.steering, self.random)
        part, parts = search.settings.sweep_part or (0, 1)
        self._faults = deque(list(sweep.faults.values())[part::parts])

    def steer(self, turns: int = _STEERED_TURNS) -> None:
        search, count, schedules = self.search, self.search.settings.schedules, 0
        while turns and search.settings.search != "machine" and search.goes_on():
            is_new = self._steered.run_one()
            schedules += 1
            turns -= is_new
            for _ in range(_FAULTS_IN_A_TURN):
                if self._faults and search.goes_on():
                    self._faults += self.sweep.try_a_fault(self._faults.popleft())
                    schedules += 1
            if 0 < count <= schedules * _SHARE_OF_A_COUNT:
                return


def run_search(search: SearchContext, sweep: Sweep) -> tuple[str, ...]:
    """Return the examples that are worth keeping. The sweep's plan tells the machine what there is to draw."""
    turns, earlier = Turns(search, sweep), search.settings.examples
    corpus.load(turns.steering, earlier or ())
    turns.steer(_FIRST_TURNS)
    if search.goes_on():
        from lockfuzz.strategies.stateful import run_machine

        run_machine(search, sweep, turns.steering, turns.random, between=turns.steer)
    search.executor.dismiss()
    return () if earlier is None else corpus.dump(turns.steering)
