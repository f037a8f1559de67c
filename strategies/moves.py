"""A move of a search that walks a graph of states: an action, with the pauses and faults that fire during it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lockfuzz.data.history import Action, Change, Event, Schedule
from lockfuzz.oracle.state import CALL_KINDS


class Arm(NamedTuple):
    """A pause or a fault that fires during a move. It is for whichever call runs then, maybe one that was waiting."""

    worker: str
    thread: int
    field: str
    value: object


class Move(NamedTuple):
    action: Action
    arms: frozenset[Arm] = frozenset()

    @property
    def is_late(self) -> bool:
        """Whether it arms a call that has already begun."""
        return any(not is_on(arm, self.action) for arm in self.arms)


def is_on(arm: Arm, action: Action) -> bool:
    return action.kind in (*CALL_KINDS, "resume") and (action.worker, action.thread) == (arm.worker, arm.thread)


def carrier_of(arm: Arm, schedule: Schedule) -> int:
    """The position of the action that must carry this arm."""
    return max(position for position, action in enumerate(schedule) if is_on(arm, action))


def armed(schedule: Schedule, move: Move) -> Schedule:
    actions = [*schedule, move.action]
    for arm in move.arms:
        position = carrier_of(arm, tuple(actions))
        change: Change = {arm.field: arm.value}
        actions[position] = replace(actions[position], **change)
    return tuple(actions)


def positions_of_points(history: Sequence[Event]) -> list[int]:
    """Which system calls of the last step are points. A lock that is tried again is the point that it was."""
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
