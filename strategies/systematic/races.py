"""Chooses the points at which a call is paused, and the states in which it is resumed.

The method is the backtracking rule of dynamic partial-order reduction (Flanagan and Godefroid, 2005), applied to one
call at a time. The call is first paused at its last point. Each step that another worker takes during a pause is
compared with the call's earlier system calls (see `conflicts`), and the latest one that conflicts becomes another pause
point. A point with no conflict needs no pause, since pausing there leads to the same states as pausing later. Likewise,
the call is resumed only in states where the steps during the pause could have affected it.

Unlike the paper, this module tracks no happens-before relation, and treats each step of another worker as atomic. It
also has heuristics that give up the paper's guarantee, but make a call with a hundred system calls affordable:

- Where the other workers only fail to get a kernel lock, as inside a transaction, a pause gets only one step of theirs.
- A call that takes a path that was explored before is paused only once for each way in which the earlier call went on.
- Of many reads or stats of one file in a row, only the last and the first get a pause.
- Of the states that look the same to the paused call, the call is resumed in only the first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from lockfuzz.strategies.conflicts import Footprint, conflict, is_locked_out, without_retry_conflicts
from lockfuzz.strategies.systematic.graph import PassedPoint

_REPEATED = ("stat", "read", "write")


@dataclass(eq=False)
class CallPath:
    """One path through one call, which tracks the points at which the call has been paused and chooses further ones."""

    worker: str
    thread: int
    points: tuple[PassedPoint, ...]
    # This is the index of the earliest point worth pausing at. An earlier pause would only delay the call's start,
    # repeat the pause that the call was resumed from, or come before an injected fault.
    first: int
    has_a_past: bool  # This says whether the call may have done or seen something before the first of `points`.
    is_reduced: bool  # If this is false, the call is paused at every point and resumed in every state.
    pause_at: Callable[["Stop"], None]  # This callback puts a pause on the search's agenda.
    earlier: "CallPath | None" = None  # This is an earlier call that took the same path, if there is one.
    # For each way in which the call went on when resumed, this has the index of the first pause that led to it.
    _pause_by_outcome: dict[object, int] = field(default_factory=dict)
    _offered: set[tuple[int, bool]] = field(default_factory=set)
    _firsts: dict[object, object] = field(default_factory=dict)

    def begin(self) -> None:
        """Queues the first pauses of the call.

        Normally the only one is at the last point. If an earlier call took the same path, there is instead one pause
        for each way in which that call went on.
        """
        indexes = range(len(self.points) - 1, self.first - 1, -1)
        chosen = self.earlier._pause_by_outcome.values() if self.earlier else indexes[:1]
        for index in indexes:
            # A second thread is also paused at its first point. It shares its worker's memory, and is most likely to
            # read that memory at the start of its call.
            if index in chosen or not self.is_reduced or (self.thread and index == self.first):
                self._offer(index, is_guarded=False)

    def note_step(self, stop: "Stop", footprint: Footprint) -> None:
        """Queues a pause at the latest earlier point that conflicts with a step taken during the given pause."""
        points, sooner, is_guarded = self.points, without_retry_conflicts(footprint), is_locked_out(footprint)
        # A guarded pause gets only one step, because rivals seemed to be locked out there. If this rival was not locked
        # out, queue the same pause again with the full number of steps.
        if stop.is_guarded and not is_guarded and any(conflict(each.footprint, sooner) for each in points):
            self._offer(stop.at, is_guarded=False)
        conflicts = [index for index in range(self.first, stop.at) if conflict(points[index].footprint, sooner)]
        # Of many reads or stats of one file in a row, only the last and the first are tried. The same goes for the
        # pieces of a long write, if the rival was locked out at the later piece.
        may_skip = is_guarded or not points[stop.at].changes_something
        while may_skip and len(conflicts) > 1 and _is_alike(points[stop.at], *(points[n] for n in conflicts[-2:])):
            conflicts.pop()
        if conflicts and not self.earlier:
            self._offer(conflicts[-1], is_guarded=is_guarded)

    def note_resume(self, stop: "Stop", rest: tuple[PassedPoint, ...], status: str) -> None:
        """Records how the call went on after the pause: the points that it passed, and the status of its worker."""
        path = tuple((each.point.syscall, each.outcome) for each in (*self.points[: stop.at], *rest))
        self._pause_by_outcome.setdefault((path, status), stop.at)

    def is_first(self, kind: object, one: object) -> bool:
        """Returns whether `one` is the first value that this method was given for the key `kind`."""
        return self._firsts.setdefault(kind, one) == one

    def _offer(self, index: int, *, is_guarded: bool) -> None:
        """Queues a pause at the point with this index, unless one that allows as many steps was queued before."""
        if self._offered.isdisjoint({(index, False), (index, is_guarded)}):
            self._offered.add((index, is_guarded))
            self.pause_at(Stop(self, index, is_guarded, conflicts_before_the_point=self.has_a_past))


class Stop(NamedTuple):
    """A pause in progress, with a summary of how the steps taken during the pause bear on the paused call."""

    call_path: CallPath
    at: int  # This is the index of the point before which the call is paused.
    # If this is true, the paused call probably has a kernel lock that keeps rivals out, so the pause gets one step.
    is_guarded: bool
    # This says whether a step has conflicted with the system call at the pause point. If none has, a pause at a later
    # point gives the same result.
    conflicts_at_the_point: bool = False
    # This says whether a step has conflicted with what the call did before the pause. If none has, making the whole
    # call after those steps gives the same result.
    conflicts_before_the_point: bool = False
    has_changed: bool = False  # This says whether the other workers have done more than fail or wait.
    # This says whether the latest acquire changed nothing, in which case another worker's would change nothing either.
    is_stalled: bool = False

    def after(self, footprint: Footprint, *, has_changed: bool, is_a_try: bool) -> "Stop":
        """Returns this pause updated for one more step, which has the given footprint. `is_a_try` marks an acquire."""
        points = self.call_path.points
        return self._replace(
            conflicts_at_the_point=self.conflicts_at_the_point
            or (has_changed and conflict(points[self.at].footprint, footprint)),
            conflicts_before_the_point=self.conflicts_before_the_point
            or any(conflict(each.footprint, footprint) for each in points[: self.at]),
            has_changed=self.has_changed or has_changed,
            is_stalled=not has_changed and (self.is_stalled or is_a_try),
        )

    def is_worth_resuming(self, state: str, surroundings: str, waiters: frozenset[str], shared: str) -> bool:
        """Returns whether resuming the call in this state could show something that no other schedule shows.

        `state` identifies the whole state, `surroundings` the part that can affect the paused worker, and `shared` the
        shared part. Waiting calls go on only once the paused call has ended or paused again, so each set of `waiters`
        is tried with one pause point and not with all of them.
        """
        call_path, one = self.call_path, (self.at, state)
        if not call_path.is_reduced:
            return True
        if not self.conflicts_before_the_point:
            return False
        if not self.has_changed:
            return bool(waiters) and call_path.is_first("only waiters", one)
        if not self.conflicts_at_the_point:
            return False
        return call_path.is_first((self.at, surroundings), one) or (
            bool(waiters) and call_path.is_first((waiters, shared), one)
        )


def _is_alike(*points: PassedPoint) -> bool:
    """Returns whether the points are all stats, all reads or all writes of one file."""
    return len({(each.point.syscall, each.file) for each in points}) == 1 and points[0].point.syscall in _REPEATED
