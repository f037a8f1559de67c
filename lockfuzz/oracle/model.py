"""Defines the two kinds of target: a lock, and a set of operations that `lockfuzz race` runs concurrently.

A `Model` says which calls a worker can start with, and which invariants must hold. Searching, hazards and shrinking are
the same for both kinds.
"""

from functools import lru_cache
from typing import Protocol

from lockfuzz.data.history import Action
from lockfuzz.data.target import Traits
from lockfuzz.oracle.invariants import INVARIANTS, operations
from lockfuzz.oracle.invariants.base import Check


class Model(Protocol):
    @property
    def noun(self) -> str:
        """Gives the word that messages use for the target: "lock" or "race"."""

    def entries(self, worker: str, resource: str) -> list[Action]:
        """Returns the calls that an idle worker can start with: an acquire, or any operation given to `lockfuzz race`.

        A search treats each of them as an acquire.
        """

    def new_checks(self) -> list[tuple[str, Check]]:
        """Returns fresh checks for one schedule, each paired with the name of its invariant."""


class LockModel:
    """Describes a target that is a lock. Workers acquire and release it, or call a `work` function that does both."""

    noun = "lock"

    def __init__(self, traits: Traits) -> None:
        self._ways = (False, True) if traits.has_shared else (False,)

    def entries(self, worker: str, resource: str) -> list[Action]:
        return [Action("acquire", worker, resource, shared=shared) for shared in self._ways]

    def new_checks(self) -> list[tuple[str, Check]]:
        return [(name, each.new_check()) for name, each in INVARIANTS.items() if each.new_check]


class RaceModel:
    """Describes the target of `lockfuzz race`: operations that workers run concurrently, with no declared lock.

    Their results must match what the same operations give when they run one at a time. Finding that out needs real
    processes, so `trial.serial` does it after a schedule has ended.
    """

    noun = "race"

    def __init__(self, traits: Traits) -> None:
        self._count = len(traits.operations)

    def entries(self, worker: str, resource: str) -> list[Action]:
        return [Action("acquire", worker, resource, operation=number) for number in range(self._count)]

    def new_checks(self) -> list[tuple[str, Check]]:
        return operations.new_checks()


@lru_cache(maxsize=16)
def model_of(traits: Traits) -> Model:
    return RaceModel(traits) if traits.is_race else LockModel(traits)
