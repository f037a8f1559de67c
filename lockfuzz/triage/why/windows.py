"""Finds where the window of a pause begins, by moving the pause earlier until the schedule no longer breaks."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import replace

from lockfuzz.data.history import LINE, STORE, History, Point, Schedule
from lockfuzz.oracle.checker import Case
from lockfuzz.triage.why.accesses import Access, AccessLog, TracedCall
from lockfuzz.trial.trial import Trial

_MOST_PAUSES = 4  # A schedule with more was not shrunk, so there is no time for the runs that windows take.


class Window:
    """The stretch of a call in which a pause breaks the invariant."""

    def __init__(
        self, case: Case, log: AccessLog, call: TracedCall, pause: tuple[int, Point], run: Callable[[Schedule], Trial]
    ) -> None:
        self._case, self.call, (self.step, self.point) = case, call, pause
        self._set_at = max(
            n for n, each in enumerate(case.schedule[: self.step]) if each.pause and each.is_by(call.action)
        )
        self.later = [each for each in call.accesses if each.step > self.step]
        self.is_fatal = bool(call.last_step) and not (call.reply or self.later)
        others = [each for each in log.accesses if each.step >= self.step and each.call is not call]
        self.meanwhile = [each for each in others if not self.later or each.order < self.later[0].order]
        shared = frozenset[Hashable]().union(*(each.things | each.about for each in others))
        changed = frozenset[Hashable]().union(*(each.things | each.touches for each in others if each.changes))
        own = (each for each in reversed(call.accesses) if self._set_at < each.step <= self.step)
        # What a killed call has changed may be seen only by `observe` or `verify`, which are not in the history.
        earlier = [e for e in own if e.about & changed or e.touches & shared or (self.is_fatal and e.changes)]
        # A pause before this access does no harm. It is either a look that goes stale, or a change left half done.
        self.opens = (
            self._find_the_start(earlier, run) if self.point.syscall != LINE and case.pauses <= _MOST_PAUSES else None
        )
        self.locks_it_next = any(e.asks_for_a_lock and self.opens and e.name == self.opens.name for e in self.later[:1])

    @property
    def is_stale(self) -> bool:
        if not self.opens or self.is_fatal:
            return False
        is_under_way = self.point.syscall == STORE and self.opens.syscall.file == self.point.file
        return not self.opens.changes or is_under_way or (self.opens.is_incidental and self.locks_it_next)

    def paused_before(self, access: Access | None) -> Schedule:
        point, steps = Point(access.syscall.name, access.syscall.nth) if access else None, self._case.schedule
        return (*steps[: self._set_at], replace(steps[self._set_at], pause=point), *steps[self._set_at + 1 :])

    def _find_the_start(self, earlier: list[Access], run: Callable[[Schedule], Trial]) -> Access | None:
        """A window is usually short, so the search takes ever longer strides back from the pause."""

        def is_harmless(access: Access) -> bool:
            again = run(self.paused_before(access)).first_case([self._case.code])
            return not again or _course(again.history) != _course(self._case.history)

        end = 1
        while end < len(earlier) and not is_harmless(earlier[end - 1]):
            end *= 2
        start = bisect_left(earlier, True, end // 2, min(end, len(earlier)), key=is_harmless)
        return earlier[start] if start < len(earlier) else None


def _course(history: History) -> list[set[tuple[str, str, str]]]:
    """A schedule that breaks by another course shows another race."""
    return [{(each.worker, each.status, each.error) for each in event.replies} for event in history]
