"""Defines a state of the exhaustive search, and how a move from it counts against the bounds.

The bounds limit each worker's calls, and the pauses and faults of the whole schedule. This module also picks the system
calls of a step at which the search may pause or fail a call.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import Action, Event, Point, Schedule, Syscall
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.moves import Move, positions_of_points, with_move
from lockfuzz.strategies.naming import Renaming, sign_of

# These kinds of action count against the bound on a worker's calls. A holder's `work` has a bound of its own.
COUNTS_AS_A_CALL = (*(kind for kind in CALL_KINDS if kind != "work"), "exit")
# A step that takes more seconds than this has had a sleep in it. Reading the clock advances it far less.
_SHORTEST_SLEEP = 0.005
# Of a waiter's identical system calls in one step, this many at the start are pause points, and so is the last.
_POLLS_KEPT = 2


class ReachedPoint(NamedTuple):
    """A pause point that a call passed during a move."""

    sign: str  # This is the placeholder character for the call's worker.
    thread: int
    point: Point
    request: Request
    injected: bool


@dataclass(slots=True)
class ProofNode:
    """A state of the exhaustive search, with a schedule that leads to it and the pauses and faults used on the way."""

    schedule: Schedule
    own: dict[str, str]  # This describes each worker. The text is empty for a worker that has not started.
    shared: str
    pauses: int = 0
    faults: int = 0
    hazards: frozenset[str] = frozenset()
    views: dict[tuple[str, str], Renaming] = field(default_factory=dict)  # This caches `Explorer._view`.

    def calls_of(self, worker: str) -> int:
        return sum(action.worker == worker and action.kind in COUNTS_AS_A_CALL for action in self.schedule)

    def after(self, move: Move, own: dict[str, str], shared: str, hazards: frozenset[str]) -> "ProofNode":
        """Returns the node that the move leads to, given the new descriptions and the hazards that the move used."""
        pauses = sum(trigger.field == "pause" for trigger in move.triggers)
        faults = len(move.triggers) - pauses + int(is_a_fault(move.action, hazards))
        return ProofNode(
            with_move(self.schedule, move),
            own,
            shared,
            self.pauses + pauses,
            self.faults + faults,
            self.hazards | hazards,
        )


def is_a_fault(action: Action, hazards: frozenset[str]) -> bool:
    """Returns whether the action counts towards the maximum number of faults in a schedule.

    `hazards` are those that the action's step used. If an acquire used a hazard, such as another path to the lock or a
    second thread, its release uses the same one, and that is not a second fault. Errors injected into system calls are
    counted separately.
    """
    if any(action.kind == each.kind for name in hazards - {PAUSE} for each in HAZARDS[name].action_kinds):
        return True
    return action.kind not in ("release", "check", "work", "resume") and any(
        not HAZARDS[name].at_points for name in hazards
    )


def points_passed(history: Sequence[Event]) -> list[ReachedPoint]:
    """Returns the pause points that calls passed for the first time in the last step of the history."""
    *earlier, event = history
    new = [event.syscalls[position] for position in positions_of_points(history)]
    # If time has passed in the step, a call has slept and may have polled many times.
    if earlier and event.time - earlier[-1].time > _SHORTEST_SLEEP:
        new = _without_repeats(new)
    return list(
        dict.fromkeys(
            ReachedPoint(sign_of(s.worker), s.thread, Point(s.name, s.nth), s.request.outline, s.injected) for s in new
        )
    )


def _without_repeats(syscalls: list[Syscall]) -> list[Syscall]:
    """Returns the system calls in order, keeping only the first few and the last of those that are identical."""
    alike = defaultdict(list)
    for number, each in enumerate(syscalls):
        alike[each.worker, each.thread, each.gist, each.injected].append(number)
    kept = {number for numbers in alike.values() for number in (*numbers[:_POLLS_KEPT], numbers[-1])}
    return [syscalls[number] for number in sorted(kept)]
