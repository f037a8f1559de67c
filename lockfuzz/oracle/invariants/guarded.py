"""What the lock guards stays right."""

from collections.abc import Iterator

from lockfuzz.data.history import Event
from lockfuzz.oracle.invariants.base import Invariant
from lockfuzz.oracle.state import State


def _guarded_data(state: State, event: Event) -> Iterator[str]:
    if event.complaint:
        yield f"The guarded data is wrong: {event.complaint}"


INVARIANTS = (
    Invariant(
        "guarded-data", "whenever nobody holds or is in a call, the target's verify passes", lambda: _guarded_data
    ),
)
