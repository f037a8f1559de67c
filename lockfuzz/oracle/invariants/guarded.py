"""The data that the lock guards must stay correct."""

from collections.abc import Iterator

from lockfuzz.data.history import Event
from lockfuzz.oracle.invariants.base import Invariant
from lockfuzz.oracle.state import State


def _guarded_data(state: State, event: Event) -> Iterator[str]:
    if event.complaint:
        yield f"The guarded data is wrong: {event.complaint}"


INVARIANTS = (
    Invariant(
        "guarded-data",
        "the data that the lock guards passes the target's verify() whenever nobody is using the lock",
        lambda: _guarded_data,
    ),
)
