"""What an invariant is, and the helpers that several of them share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lockfuzz.data.history import Action, Event
from lockfuzz.data.words import joined
from lockfuzz.oracle.state import Call, Hold, State

DESCRIPTORS, FILES = "descriptors", "files"


class Leak(NamedTuple):
    message: str
    of: str  # DESCRIPTORS or FILES.


# Looks at the state after a step, and gives a message for each violation. That of a leak comes with what piles up.
Check = Callable[[State, Event], Iterable[str | Leak]]

LONG_WAIT = 60.0  # Seconds after which a call is taken to wait for ever. Virtual time costs only the extra polls.


@dataclass(frozen=True)
class Invariant:
    name: str
    summary: str  # Users see this clause in `lockfuzz list`.
    new_check: Callable[[], Check] | None = None  # Each schedule gets its own, since a check may keep count.
    is_overlap: bool = False
    is_growth: bool = False  # A growing count might level off if the call were repeated more often.
    shows_locks: bool = False  # Its findings list the kernel's locks.
    # Instead of having a check, it may be the name for violations of these invariants that need the hazard `under`.
    stands_for: tuple[str, ...] = ()
    under: str = ""


def who(action: Action) -> str:
    extras = joined(", ", ("second thread" if action.thread == 1 else "", "second lock object" if action.slot else ""))
    return f"{action.worker} ({extras})" if extras else action.worker


def listed(holds: list[Hold]) -> str:
    *others, last = dict.fromkeys(who(hold.by) for hold in holds)
    return f"{', '.join(others)} and {last}" if others else last


def waited_in_vain(state: State, event: Event) -> Call | None:
    """Returns the call that this step waited for, if it had all the time it could need and still has not ended."""
    call = state.call_of(event.action) if event.action.kind == "wait" else None
    if call is None or call.excused or state.step.ended or state.any_paused:
        return None
    return call if state.step.elapsed >= LONG_WAIT or not state.traits.virtual_time else None
