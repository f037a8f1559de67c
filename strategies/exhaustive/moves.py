"""A state of the exhaustive search, and a move from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lockfuzz.data.history import Action, Change, Event, Point, Schedule, Syscall
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import CALL_KINDS
from lockfuzz.strategies.exhaustive.naming import Renaming, sign_of

COUNTS_AS_A_CALL = (*(kind for kind in CALL_KINDS if kind != "work"), "exit")  # a holder's work has its own bound
_SHORTEST_SLEEP = 0.005  # seconds. Reading the clock moves it far less
_LOOKS_KEPT = 2  # of a waiter's identical looks in one step, the first so many and the last are points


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


class Passed(NamedTuple):
    """A point that a call passed during a move."""

    sign: str
    thread: int
    point: Point
    detail: str
    injected: bool


@dataclass(slots=True)
class Node:
    schedule: Schedule
    own: dict[str, str]  # each worker's state; empty for one that has not started
    shared: str
    pauses: int = 0
    faults: int = 0
    hazards: frozenset[str] = frozenset()
    views: dict[tuple[str, str], Renaming] = field(default_factory=dict)

    def calls_of(self, worker: str) -> int:
        return sum(action.worker == worker and action.kind in COUNTS_AS_A_CALL for action in self.schedule)

    def after(self, move: Move, own: dict[str, str], shared: str, hazards: frozenset[str]) -> "Node":
        pauses = sum(arm.field == "pause" for arm in move.arms)
        faults = len(move.arms) - pauses + int(is_a_fault(move.action, hazards))
        return Node(
            armed(self.schedule, move), own, shared, self.pauses + pauses, self.faults + faults, self.hazards | hazards
        )


def is_a_fault(action: Action, hazards: frozenset[str]) -> bool:
    """A release has its acquire's alias or thread, and that is no second fault."""
    if any(action.kind == each.kind for name in hazards - {PAUSE} for each in HAZARDS[name].operations):
        return True
    return action.kind not in ("release", "check", "work", "resume") and any(
        not HAZARDS[name].at_points for name in hazards
    )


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


def points_passed(history: Sequence[Event]) -> list[Passed]:
    """In the last step, and for the first time: a lock that is tried again is the point that it was."""
    *earlier, event = history
    old: defaultdict[tuple[str, int], set[tuple[str, int]]] = defaultdict(set)
    for step in history:
        if step.action.kind in CALL_KINDS:
            old[step.action.worker, step.action.thread].clear()
        for each in step.syscalls if step is not event else ():
            old[each.worker, each.thread].add((each.name, each.nth))
    new = [each for each in event.syscalls if each.nth and (each.name, each.nth) not in old[each.worker, each.thread]]
    if earlier and event.time - earlier[-1].time > _SHORTEST_SLEEP:  # someone has slept, and may have polled
        new = _without_repeats(new)
    return list(
        dict.fromkeys(Passed(sign_of(s.worker), s.thread, Point(s.name, s.nth), s.detail, s.injected) for s in new)
    )


def _without_repeats(syscalls: list[Syscall]) -> list[Syscall]:
    alike = defaultdict(list)
    for number, each in enumerate(syscalls):
        alike[each.worker, each.thread, each.name, each.file, each.detail, each.result, each.injected].append(number)
    kept = {number for numbers in alike.values() for number in (*numbers[:_LOOKS_KEPT], numbers[-1])}
    return [syscalls[number] for number in sorted(kept)]
