"""Tells a leak of files or file descriptors from growth that stops, such as a fixed number of rotated log files."""

from lockfuzz.data.history import Action, Schedule
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.oracle.checker import Case
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial

_MOST_REPEATS = 300  # A higher limit would cost more real calls for every leak that is confirmed.
_REPEATS_WITHOUT_GROWTH = 4


def is_bounded(executor: Executor, case: Case) -> bool:
    """Repeats the last call or pair of calls. If growth goes on, a lock may still clean up after a day has passed."""
    if not case.leak:
        return False
    last, before_it = case.schedule[-1], case.schedule[-2]
    cycle = (last,) if last.kind == before_it.kind else (before_it, last)
    with executor.trial() as trial:
        for action in case.schedule:
            trial.step(action)
        sizes = [_repeat(trial, cycle)]
        while len(sizes) < _MOST_REPEATS and not trial.has_hung:
            sizes.append(_repeat(trial, cycle))
            if sizes[-1] < 0:  # The repeated calls did not finish, so nothing shows that the growth stops.
                return False
            if len(sizes) > _REPEATS_WITHOUT_GROWTH and sizes[-1] <= sizes[-1 - _REPEATS_WITHOUT_GROWTH]:
                return True
        if not trial.world.traced or not executor.traits.medium.clock:
            return False
        trial.step(Action("clock", seconds=JUMPS[-1]))
        return 0 <= _repeat(trial, cycle) < sizes[-1] // 2


def _repeat(trial: Trial, cycle: Schedule) -> int:
    """Returns the worker's descriptors plus the sandbox's files after one cycle, or -1 if its last call is stuck."""
    event = [trial.step(action) for action in cycle][-1]
    if event is None or not trial.state.step.ended:
        return -1
    return trial.state.step.ended[0][1].descriptors + len(event.files)
