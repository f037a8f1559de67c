"""A resource must never have more holders than it allows."""

from collections.abc import Iterator

from lockfuzz.data.history import Event, KernelLock
from lockfuzz.oracle.invariants.base import Invariant, listed
from lockfuzz.oracle.state import Hold, State


def significant_locks(event: Event) -> list[KernelLock]:
    """Every connection to a SQLite database in WAL mode keeps kernel locks on it, so those do not show who holds."""
    databases = {file.name.removesuffix("-shm") for file in event.files if file.name.endswith("-shm")}
    always_locked = {file.inode for file in event.files if file.name.removesuffix("-shm") in databases}
    return [lock for lock in event.locks if lock.inode not in always_locked]


def _one_holder(state: State, event: Event) -> Iterator[str]:
    for resource, holders in _new_overlaps(state):
        allowed = f", which allows {state.traits.capacity}" if state.traits.capacity > 1 else ""
        writing = ", one of them as a writer" if any(hold.by.shared for hold in holders) else ""
        yield f"{listed(holders)} hold {resource} at once{allowed}{writing}."


def _one_holder_per_inode(state: State, event: Event) -> Iterator[str]:
    for resource, holders in _new_overlaps(state):
        if pair := _on_one_inode(state, event, holders):
            yield f"{listed(pair)} both hold {resource}, with their kernel locks on the same inode."


def _new_overlaps(state: State) -> list[tuple[str, list[Hold]]]:
    if len(state.holds) < 2:
        return []
    resources = dict.fromkeys(hold.by.resource for hold in state.step.entered)
    return [(resource, holders) for resource in resources if (holders := state.overlap(resource))]


def _on_one_inode(state: State, event: Event, holders: list[Hold]) -> list[Hold]:
    # The kernel shows which process has a lock, but not which acquire took it or whether it was inherited.
    simple = [h for h in holders if sum(other.by.worker == h.by.worker for other in state.holds) == 1]
    simple = [hold for hold in simple if not state.living[hold.by.worker].is_child]
    locks = significant_locks(event)
    inodes = {h: {lock.inode for lock in locks if lock.worker == h.by.worker} for h in simple}
    for first in simple:
        for second in simple:
            both_read = first.by.shared and second.by.shared
            if first is not second and not both_read and inodes[first] and inodes[first] <= inodes[second]:
                return [first, second]
    return []


INVARIANTS = (
    Invariant(
        "one-holder",
        "a resource has at most one holder at a time (or N for a semaphore, or any number of readers)",
        lambda: _one_holder,
        is_overlap=True,
        shows_locks=True,
    ),
    Invariant(
        "one-holder-per-inode",
        "two workers never hold at once while their kernel locks (flock or fcntl) are on the same file",
        lambda: _one_holder_per_inode,
        is_overlap=True,
        shows_locks=True,
    ),
    Invariant(
        "last-release",
        "a lock that its holder has acquired several times stays held until the last release, which frees it",
        is_overlap=True,
        stands_for=("one-holder", "frees-up"),
        under="reenter",
    ),
)
