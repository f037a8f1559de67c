"""Defines a move, which is one edge in the state graph of the systematic or the exhaustive search.

A move is an action together with its triggers: the pauses and faults that fire while the action runs. A trigger need
not fire in the action's own call. For example, a release can wake a waiting acquire, which is then paused. A schedule
stores a pause or a fault on the action that started or resumed the call, so adding a move to a schedule may change an
earlier action.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lockfuzz.data.history import Action, Change, Event, Schedule
from lockfuzz.oracle.state import CALL_KINDS


class MoveTrigger(NamedTuple):
    """A pause or a fault that fires during a move, in the call that the given worker and thread are making.

    The call may be one that was already waiting before the move.
    """

    worker: str
    thread: int
    field: str  # This names the field of `Action` to set, which is "pause" or "fault".
    value: object


class Move(NamedTuple):
    """An action, together with the pauses and faults that fire while it runs."""

    action: Action
    triggers: frozenset[MoveTrigger] = frozenset()

    @property
    def is_late(self) -> bool:
        """Returns whether the move pauses or fails a call that began in an earlier step."""
        return any(not fires_in(trigger, self.action) for trigger in self.triggers)


def fires_in(trigger: MoveTrigger, action: Action) -> bool:
    """Returns whether the action starts or resumes a call on the trigger's worker and thread."""
    return action.kind in (*CALL_KINDS, "resume") and (action.worker, action.thread) == (trigger.worker, trigger.thread)


def position_of_call(trigger: MoveTrigger, schedule: Schedule) -> int:
    """Returns the position of the last action that starts or resumes a call on the trigger's worker and thread."""
    return max(position for position, action in enumerate(schedule) if fires_in(trigger, action))


def with_move(schedule: Schedule, move: Move) -> Schedule:
    """Returns the schedule with the move's action appended, and with each pause and fault set on its call's action."""
    actions = [*schedule, move.action]
    for trigger in move.triggers:
        position = position_of_call(trigger, tuple(actions))
        change: Change = {trigger.field: trigger.value}
        actions[position] = replace(actions[position], **change)
    return tuple(actions)


def positions_of_points(history: Sequence[Event]) -> list[int]:
    """Returns the positions, among the last step's system calls, of those at which a call can be paused or failed.

    A system call that the same call already made in an earlier step, such as a blocking lock that is tried again, is
    not a new point and is left out.
    """
    event = history[-1]
    old: defaultdict[tuple[str, int], set[tuple[str, int]]] = defaultdict(set)
    for step in history:
        if step.action.kind in CALL_KINDS:
            old[step.action.worker, step.action.thread].clear()
        if step is not event:
            for each in step.syscalls:
                old[each.worker, each.thread].add((each.name, each.nth))
    calls = enumerate(event.syscalls)
    return [n for n, each in calls if each.nth and (each.name, each.nth) not in old[each.worker, each.thread]]
