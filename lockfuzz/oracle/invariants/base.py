"""Defines the `Invariant` class, and the helpers that several invariants and their messages share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lockfuzz.data.history import Action, Event
from lockfuzz.data.words import joined
from lockfuzz.oracle.state import Call, Hold, State

# A check looks at the state after a step, and returns a message for each violation that it finds.
Check = Callable[[State, Event], Iterable[str]]

# A call that is still waiting after this many seconds is taken to wait for ever. Time is virtual, so a longer wait
# would cost only the extra polls.
LONG_WAIT = 60.0


@dataclass(frozen=True)
class Invariant:
    name: str
    summary: str  # Users see this clause in `lockfuzz list`.
    # This makes a fresh check for each schedule, so that a check can keep state, such as a count of tries.
    new_check: Callable[[], Check] | None = None
    is_overlap: bool = False  # This is true if a violation means that a resource has too many holders.
    # This is true if a violation is a growing number of files or descriptors. Such growth might level off if the call
    # were repeated more often.
    is_growth: bool = False
    shows_locks: bool = False  # This is true if a finding should list the kernel's locks, which help to explain it.
    # If this lists other invariants, this invariant has no check of its own, and is only another name for their
    # violations. For example, a violation of `one-holder` is reported as `last-release` if it needs `reenter`.
    stands_for: tuple[str, ...] = ()
    # Violations of the invariants in `stands_for` are reported under this invariant's name only if they need this
    # hazard.
    under: str = ""


def who(action: Action) -> str:
    """Returns the caller's name for a message, such as "A" or "A (second thread)"."""
    extras = joined(", ", ("second thread" if action.thread == 1 else "", "second lock object" if action.slot else ""))
    return f"{action.worker} ({extras})" if extras else action.worker


def listed(holds: list[Hold]) -> str:
    """Returns the holders' names for a message, such as "A, B and C"."""
    *others, last = dict.fromkeys(who(hold.by) for hold in holds)
    return f"{', '.join(others)} and {last}" if others else last


def waited_in_vain(state: State, event: Event) -> Call | None:
    """Returns the call that this step waited for, if it had all the time it could need and still has not ended."""
    call = state.call_of(event.action) if event.action.kind == "wait" else None
    if call is None or call.excused or state.ended or state.any_paused:
        return None
    return call if state.elapsed >= LONG_WAIT or not state.traits.virtual_time else None
