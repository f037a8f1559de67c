"""What the engine asks of an invariant, and the wording that their messages share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lockfuzz.data.history import Action, Event
from lockfuzz.data.words import joined
from lockfuzz.oracle.state import Call, Hold, State

# Looks at the model after a step, and gives a message for each break.
Check = Callable[[State, Event], Iterable[str]]

# Seconds after which a call that still waits is taken to wait for ever. Time is virtual, so more would cost only polls.
LONG_WAIT = 60.0


@dataclass(frozen=True)
class Invariant:
    name: str
    summary: str
    new_check: Callable[[], Check] | None = None  # called for each schedule, so that a check may keep count
    is_overlap: bool = False  # a break is too many holders
    is_growth: bool = False  # a break is a trend, which more repeats may end
    shows_locks: bool = False  # the kernel's locks help to explain a break
    stands_for: tuple[str, ...] = ()  # it has no check, and is the name for a break of these
    under: str = ""  # when that takes this hazard


def who(action: Action) -> str:
    extras = joined(", ", ("second thread" if action.thread == 1 else "", "second lock object" if action.slot else ""))
    return f"{action.worker} ({extras})" if extras else action.worker


def listed(holds: list[Hold]) -> str:
    *others, last = dict.fromkeys(who(hold.by) for hold in holds)
    return f"{', '.join(others)} and {last}" if others else last


def waited_in_vain(state: State, event: Event) -> Call | None:
    """The call that this step gave all the time it could need."""
    call = state.call_of(event.action) if event.action.kind == "wait" else None
    if call is None or call.excused or state.ended or state.any_paused:
        return None
    return call if state.elapsed >= LONG_WAIT or not state.traits.virtual_time else None
