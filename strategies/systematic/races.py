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
    """The system calls that one call made, and a record of where the search has paused it. It picks further pauses."""

    worker: str
    thread: int
    points: tuple[PassedPoint, ...]
    # This is the index in `points` of the earliest system call that is worth pausing before. An earlier pause would
    # only delay the call's start, repeat the pause that the call was resumed from, or come before an injected fault.
    first: int
    has_a_past: bool  # This says whether the call may have done or seen something before the first of `points`.
    is_reduced: bool  # If this is false, the call is paused at every point and resumed in every state.
    pause_at: Callable[["Stop"], None]  # This callback puts a pause on the search's agenda.
    # This is a call that made the same system calls and that the search began pausing first, if there is one.
    earlier: "CallPath | None" = None
    # A resumed call can turn out in several ways, which differ in its system calls, their results or its worker's
    # status. This maps each of those ways to the index in `points` of the first pause that produced it.
    _pause_by_outcome: dict[object, int] = field(default_factory=dict)
    _offered: set[tuple[int, bool]] = field(default_factory=set)
    _firsts: dict[object, object] = field(default_factory=dict)

    def begin(self) -> None:
        """Queues the first pauses to try in the call.

        Normally there is only one, before the last system call. If the search has already paused another call that made
        the same system calls, it instead repeats one of those pauses for each different result that they had.
        """
        indexes = range(len(self.points) - 1, self.first - 1, -1)
        chosen = self.earlier._pause_by_outcome.values() if self.earlier else indexes[:1]
        for index in indexes:
            # A call on a worker's second thread is also paused as early as possible. The two threads share memory, and
            # the call is most likely to read that memory at its start.
            if index in chosen or not self.is_reduced or (self.thread and index == self.first):
                self._offer(index, is_guarded=False)

    def note_step(self, stop: "Stop", footprint: Footprint) -> None:
        """Queues a pause at the latest earlier point that conflicts with a step taken during the given pause."""
        points, sooner, is_guarded = self.points, without_retry_conflicts(footprint), is_locked_out(footprint)
        # The other workers were given only one step during this pause, because the paused call seemed to have a kernel
        # lock that would keep them out. If one of them got in anyway, queue the pause again with all the usual steps.
        if stop.is_guarded and not is_guarded and any(conflict(each.footprint, sooner) for each in points):
            self._offer(stop.at, is_guarded=False)
        conflicts = [index for index in range(self.first, stop.at) if conflict(points[index].footprint, sooner)]
        # When a call reads or stats one file many times in a row, it is paused only before the first and the last of
        # those. The same goes for a series of writes to one file, if the other worker failed to get a kernel lock
        # during the pause before the later write.
        may_skip = is_guarded or not points[stop.at].changes_something
        while may_skip and len(conflicts) > 1 and _is_alike(points[stop.at], *(points[n] for n in conflicts[-2:])):
            conflicts.pop()
        if conflicts and not self.earlier:
            self._offer(conflicts[-1], is_guarded=is_guarded)

    def note_resume(self, stop: "Stop", rest: tuple[PassedPoint, ...], status: str) -> None:
        """Records how the call turned out when resumed from `stop`: its system calls, and its worker's status."""
        path = tuple((each.point.syscall, each.error) for each in (*self.points[: stop.at], *rest))
        self._pause_by_outcome.setdefault((path, status), stop.at)

    def is_first(self, kind: object, one: object) -> bool:
        """Remembers the first value of `one` that is passed for each `kind`, and returns whether this one equals it."""
        return self._firsts.setdefault(kind, one) == one

    def _offer(self, index: int, *, is_guarded: bool) -> None:
        """Queues a pause before `points[index]`, unless the same pause, or a longer one there, was queued before.

        With `is_guarded`, the pause is short: the other workers get only one step during it.
        """
        if self._offered.isdisjoint({(index, False), (index, is_guarded)}):
            self._offered.add((index, is_guarded))
            self.pause_at(Stop(self, index, is_guarded, conflicts_before_the_point=self.has_a_past))


class Stop(NamedTuple):
    """A pause in progress, with a summary of how the steps taken during the pause bear on the paused call."""

    call_path: CallPath
    at: int  # This is the index of the point before which the call is paused.
    # If this is true, the paused call probably has a kernel lock that keeps the other workers out, so they get only one
    # step during the pause.
    is_guarded: bool
    # This says whether a step has conflicted with the system call at the pause point. If none has, a pause at a later
    # point gives the same result.
    conflicts_at_the_point: bool = False
    # This says whether a step has conflicted with what the call did before the pause. If none has, making the whole
    # call after those steps gives the same result.
    conflicts_before_the_point: bool = False
    # This says whether a step during the pause has changed anything, as opposed to only being refused or waiting.
    has_changed: bool = False
    # This says whether another worker has tried to acquire during the pause, and nothing has changed in that step or
    # since. A further worker's acquire would then change nothing either.
    is_stalled: bool = False

    def after(self, footprint: Footprint, *, has_changed: bool, is_a_try: bool) -> "Stop":
        """Returns a copy of this pause that takes account of one more step made while the call is paused.

        `footprint` is what the step accessed, `has_changed` says whether it changed anything, and `is_a_try` says
        whether it was an acquire.
        """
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

        The arguments describe the state: `state` all of it, `surroundings` the part that can affect the paused worker,
        `waiters` the calls that are waiting, and `shared` the files, locks and holders. A waiting call goes on only
        once the paused call has ended or paused again, so it matters little where that call was paused. Each set of
        waiters is therefore tried with only one of the pause points.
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
