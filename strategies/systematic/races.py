"""Chooses the points at which a call is paused, and the states in which it is resumed.

This is dynamic partial-order reduction (Flanagan and Godefroid, 2005), applied to one call at a time. The call is first
paused at its last point. An earlier point is needed only if its system call conflicts with something that the others
did during a later pause, since otherwise the two pauses lead to the same states.

Two rules go beyond that paper, and make a call with a hundred system calls affordable.

- Where the others only fail to get a kernel lock, as inside a transaction, a pause gets one step of theirs and no more.
- Where a call takes a path that was raced before, it is paused once for each way in which that race could go on.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from lockfuzz.strategies.conflicts import Footprint, as_it_could_be_sooner, conflict, is_locked_out
from lockfuzz.strategies.systematic.graph import Passed

_REPEATED = ("stat", "read", "write")


@dataclass(eq=False)
class Race:
    """One path through one call, with the points at which it has been paused so far."""

    worker: str
    thread: int
    points: tuple[Passed, ...]
    first: int  # The earliest point at which a pause is more than a later start.
    has_a_past: bool  # The call had done or seen something before these points.
    is_reduced: bool
    pause_at: Callable[["Stop"], None]
    model: "Race | None" = None  # An earlier race along the same path.
    _turns: dict[object, int] = field(default_factory=dict)
    _offered: set[tuple[int, bool]] = field(default_factory=set)
    _firsts: dict[object, object] = field(default_factory=dict)

    def begin(self) -> None:
        indexes = range(len(self.points) - 1, self.first - 1, -1)
        turns = self.model._turns.values() if self.model else indexes[:1]
        for index in indexes:
            # A second thread also shares its worker's memory, which it is most likely to read at its start.
            if index in turns or not self.is_reduced or (self.thread and index == self.first):
                self._offer(index, is_guarded=False)

    def note_step(self, stop: "Stop", footprint: Footprint) -> None:
        """The others did this during the pause. Pause at the latest earlier point that conflicts with it."""
        points, sooner, is_guarded = self.points, as_it_could_be_sooner(footprint), is_locked_out(footprint)
        if stop.is_guarded and not is_guarded and any(conflict(each.footprint, sooner) for each in points):
            self._offer(stop.at, is_guarded=False)
        conflicts = [index for index in range(self.first, stop.at) if conflict(points[index].footprint, sooner)]
        # Of many looks at one file in a row, only the last and the first are tried. So it is with the pieces of a long
        # write, if the last did not change the rival's mind.
        may_skip = is_guarded or not points[stop.at].changes_something
        while may_skip and len(conflicts) > 1 and _is_alike(points[stop.at], *(points[n] for n in conflicts[-2:])):
            conflicts.pop()
        if conflicts and not self.model:
            self._offer(conflicts[-1], is_guarded=is_guarded)

    def note_resume(self, stop: "Stop", rest: tuple[Passed, ...], status: str) -> None:
        """The call went on along these points, and left its worker with this status."""
        path = tuple((each.point.syscall, each.outcome) for each in (*self.points[: stop.at], *rest))
        self._turns.setdefault((path, status), stop.at)

    def is_first(self, kind: object, one: object) -> bool:
        """Whether this is the one of its kind that came first."""
        return self._firsts.setdefault(kind, one) == one

    def _offer(self, index: int, *, is_guarded: bool) -> None:
        if self._offered.isdisjoint({(index, False), (index, is_guarded)}):
            self._offered.add((index, is_guarded))
            self.pause_at(Stop(self, index, is_guarded, meets_the_past=self.has_a_past))


class Stop(NamedTuple):
    """A pause under way, and how what the others have done since bears on the paused call."""

    race: Race
    at: int
    is_guarded: bool  # The call probably has a kernel lock here that keeps the others out.
    meets_the_point: bool = False  # If not, a pause at a later point gives the same result.
    meets_the_past: bool = False  # If not, so does the whole call, made after the others' steps.
    has_changed: bool = False  # The others have done more than to fail or to wait.
    is_stalled: bool = False  # The latest acquire changed nothing, as another newcomer's would.

    def after(self, footprint: Footprint, *, has_changed: bool, is_a_try: bool) -> "Stop":
        points = self.race.points
        return self._replace(
            meets_the_point=self.meets_the_point or (has_changed and conflict(points[self.at].footprint, footprint)),
            meets_the_past=self.meets_the_past
            or any(conflict(each.footprint, footprint) for each in points[: self.at]),
            has_changed=self.has_changed or has_changed,
            is_stalled=not has_changed and (self.is_stalled or is_a_try),
        )

    def is_worth_resuming(self, state: str, surroundings: str, waiters: frozenset[str], shared: str) -> bool:
        """Waiters go on only once the call has ended or paused, so they are not tried with every point."""
        race, one = self.race, (self.at, state)
        if not race.is_reduced:
            return True
        if not self.meets_the_past:
            return False
        if not self.has_changed:
            return bool(waiters) and race.is_first("only waiters", one)
        if not self.meets_the_point:
            return False
        return race.is_first((self.at, surroundings), one) or (bool(waiters) and race.is_first((waiters, shared), one))


def _is_alike(*points: Passed) -> bool:
    return len({(each.point.syscall, each.file) for each in points}) == 1 and points[0].point.syscall in _REPEATED
