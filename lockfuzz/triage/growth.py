"""Tells a leak from growth that ends, as a ring of log files does."""

from lockfuzz.data.history import Action, Schedule
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial

# A larger ring is taken for a leak. Each repeat costs a real call, for every leak that is confirmed.
_MOST_REPEATS = 300
_REPEATS_WITHOUT_GROWTH = 4


def is_bounded(executor: Executor, case: Case) -> bool:
    """Go on repeating the case's call, and see whether the growth stops, or is cleared away in time."""
    if not INVARIANTS[case.code].is_growth:
        return False
    last, before_it = case.schedule[-1], case.schedule[-2]
    cycle = (last,) if last.kind == before_it.kind else (before_it, last)
    with executor.trial() as trial:
        for action in case.schedule:
            trial.step(action)
        sizes = [_repeat(trial, cycle)]
        while len(sizes) < _MOST_REPEATS and not trial.has_hung:
            sizes.append(_repeat(trial, cycle))
            if sizes[-1] < 0:  # it went another way, which says nothing
                return False
            if len(sizes) > _REPEATS_WITHOUT_GROWTH and sizes[-1] <= sizes[-1 - _REPEATS_WITHOUT_GROWTH]:
                return True
        if not trial.world.traced or not executor.traits.medium.clock:
            return False
        trial.step(Action("clock", seconds=JUMPS[-1]))
        return 0 <= _repeat(trial, cycle) < sizes[-1] // 2


def _repeat(trial: Trial, cycle: Schedule) -> int:
    """The worker's descriptors and the folder's files afterwards, or -1 if the calls did not end."""
    event = [trial.step(action) for action in cycle][-1]
    if event is None or not trial.state.ended:
        return -1
    return trial.state.ended[0][1].descriptors + len(event.files)
