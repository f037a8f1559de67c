"""A state of the exhaustive search, and what a move from it uses up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lockfuzz.data.history import Action, Event, Point, Schedule, Syscall
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.moves import Move, armed, positions_of_points
from lockfuzz.strategies.naming import Renaming, sign_of

COUNTS_AS_A_CALL = (*(kind for kind in CALL_KINDS if kind != "work"), "exit")  # a holder's work has its own bound
_SHORTEST_SLEEP = 0.005  # seconds. Reading the clock moves it far less
_LOOKS_KEPT = 2  # of a waiter's identical looks in one step, the first so many and the last are points


class ReachedPoint(NamedTuple):
    """A point that a call passed during a move."""

    sign: str
    thread: int
    point: Point
    detail: str
    injected: bool


@dataclass(slots=True)
class ProofNode:
    schedule: Schedule
    own: dict[str, str]  # each worker's state; empty for one that has not started
    shared: str
    pauses: int = 0
    faults: int = 0
    hazards: frozenset[str] = frozenset()
    views: dict[tuple[str, str], Renaming] = field(default_factory=dict)

    def calls_of(self, worker: str) -> int:
        return sum(action.worker == worker and action.kind in COUNTS_AS_A_CALL for action in self.schedule)

    def after(self, move: Move, own: dict[str, str], shared: str, hazards: frozenset[str]) -> "ProofNode":
        pauses = sum(arm.field == "pause" for arm in move.arms)
        faults = len(move.arms) - pauses + int(is_a_fault(move.action, hazards))
        return ProofNode(
            armed(self.schedule, move), own, shared, self.pauses + pauses, self.faults + faults, self.hazards | hazards
        )


def is_a_fault(action: Action, hazards: frozenset[str]) -> bool:
    """A release has its acquire's alias or thread, and that is no second fault."""
    if any(action.kind == each.kind for name in hazards - {PAUSE} for each in HAZARDS[name].operations):
        return True
    return action.kind not in ("release", "check", "work", "resume") and any(
        not HAZARDS[name].at_points for name in hazards
    )


def points_passed(history: Sequence[Event]) -> list[ReachedPoint]:
    """In the last step, and for the first time."""
    *earlier, event = history
    new = [event.syscalls[position] for position in positions_of_points(history)]
    if earlier and event.time - earlier[-1].time > _SHORTEST_SLEEP:  # someone has slept, and may have polled
        new = _without_repeats(new)
    return list(
        dict.fromkeys(
            ReachedPoint(sign_of(s.worker), s.thread, Point(s.name, s.nth), s.detail, s.injected) for s in new
        )
    )


def _without_repeats(syscalls: list[Syscall]) -> list[Syscall]:
    alike = defaultdict(list)
    for number, each in enumerate(syscalls):
        alike[each.worker, each.thread, each.name, each.file, each.detail, each.result, each.injected].append(number)
    kept = {number for numbers in alike.values() for number in (*numbers[:_LOOKS_KEPT], numbers[-1])}
    return [syscalls[number] for number in sorted(kept)]
