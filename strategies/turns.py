"""The default search, after the sweep: the steered search, the short list and the machine take turns."""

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
# Of the short list, for as long as that lasts. A count of schedules is soon used up, so there the search gets more.
_LISTED_IN_A_TURN, _LISTED_WITHIN_A_COUNT = 8, 3


class Turns:
    def __init__(self, search: SearchContext, sweep: Sweep) -> None:
        self.search = search
        self.sweep = sweep
        self.random = Random(search.settings.seed)
        self.steering = Steering(search.promised, enabled=search.settings.steer and bool(search.hazards))
        self._steered = SteeredSearch(search, self.steering, self.random)

    def steer(self, turns: int = _STEERED_TURNS) -> None:
        search, count, schedules = self.search, self.search.settings.schedules, 0
        while turns and search.settings.search != "machine" and search.goes_on():
            short_list = self.sweep.short_list
            for _ in range(_LISTED_WITHIN_A_COUNT if count else max(_LISTED_IN_A_TURN, len(short_list.first_looks))):
                if short_list and search.goes_on():
                    short_list.run_one()
                    schedules += 1
            if search.goes_on():
                turns -= self._steered.run_one()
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
