"""When two pause points of a call are sure to lead to the same, so that one schedule can stand for both.

If the caller only looks at files between them, and the others write nothing during the pause, it sees the same
wherever it waits. If it is killed during the pause, what it did between them counts only if that outlasts it.
"""

from collections.abc import Callable, Sequence

from lockfuzz.data.history import Point, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.trial.trial import Trial

FINDS_A_PATH = ("stat", "access", "readlink")
_LOOKS = (*FINDS_A_PATH, "listdir", "getxattr", "seek", "read", "open", "mkdir")  # unless they write
_END_WITH_THE_PROCESS = ("flock", "fcntl", "close", "fsync", "thread")


def _no_sleep(traits: Traits) -> float:
    """Seconds. Reading the clock moves it less, even as often as a command's runtime does when it starts."""
    return 0.05 if traits.is_command else 0.001


def is_a_look(syscall: Syscall) -> bool:
    is_on_a_file = syscall.name in _LOOKS and not syscall.file.startswith("/proc/")
    return syscall.is_private or (is_on_a_file and not syscall.writes)


def leaves_nothing_behind(syscall: Syscall) -> bool:
    return is_a_look(syscall) or (syscall.name in _END_WITH_THE_PROCESS and not syscall.writes)


def is_private(syscall: Syscall) -> bool:
    return syscall.is_private


def runs_of_points(
    syscalls: Sequence[Syscall], traits: Traits, may_lie_between: Callable[[Syscall], bool]
) -> list[list[Point]]:
    runs: list[list[Point]] = []
    seen, last = set(), None
    for each in syscalls:
        point = Point(each.name, each.nth)
        if not (last and may_lie_between(last) and each.time - last.time < _no_sleep(traits)):
            runs.append([])
        if point not in seen:  # a lock that is tried again is the point that it was
            runs[-1].append(point)
        seen.add(point)
        last = each
    return [run for run in runs if run]


class PauseUnderWay:
    """Made when a call has paused, and asked when the others have acted."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._has_paused = trial.state.any_paused
        self._steps, self._began = len(trial.history), trial.state.time

    def stands_for_its_run(self) -> bool:
        trial, state = self.trial, self.trial.state
        others = [each for event in trial.history[self._steps :] for each in event.syscalls]
        if not self._has_paused:
            return False
        if not state.traits.medium.files:  # only private requests lie between its points
            return True
        if any(each.writes for each in others) or state.time - self._began >= _no_sleep(state.traits):
            return False
        reading_takes_away = any(file.kind == "pipe" for file in state.files)
        has_helpers = any(worker.helpers - {worker.pid} for worker in trial.world.recorder.workers.values())
        helpers_may_outlive = has_helpers and not state.traits.is_command  # which dies as a whole
        return not reading_takes_away and not (helpers_may_outlive and state.dead)

    def only_refused(self) -> bool:
        events = self.trial.history[self._steps :]
        is_on_files = all(leaves_nothing_behind(each) for event in events for each in event.syscalls)
        return is_on_files and [reply.status for event in events for reply in event.replies] == ["busy"]
