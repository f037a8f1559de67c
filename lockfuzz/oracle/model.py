"""Defines the two models of a target, a lock and a race.

A model says which calls a worker uses to begin contending, and which invariants must hold. The searches, the hazards
and the reducer are the same for both models.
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
        """Returns the calls with which a worker can begin to contend. A search treats each of them as an acquire."""

    def new_checks(self) -> list[tuple[str, Check]]:
        """Returns fresh checks for one schedule, each paired with the name of its invariant."""


class LockModel:
    """Models a lock, which workers acquire and release, or use through a `work` that does both by itself."""

    noun = "lock"

    def __init__(self, traits: Traits) -> None:
        self._ways = (False, True) if traits.has_shared else (False,)

    def entries(self, worker: str, resource: str) -> list[Action]:
        return [Action("acquire", worker, resource, shared=shared) for shared in self._ways]

    def new_checks(self) -> list[tuple[str, Check]]:
        return [(name, each.new_check()) for name, each in INVARIANTS.items() if each.new_check]


class RaceModel:
    """Models a race, in which workers run operations that declare no lock.

    The specification is what the same operations do when they run one at a time. Those serial runs need real processes,
    so `trial.serial` makes them after a schedule has ended.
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
