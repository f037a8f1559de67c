"""A model says what a target's calls mean: how a worker begins to contend, and what must stay true.

The search, the hazards and the reducer are the same for every model.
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
        """What messages call the target."""

    def entries(self, worker: str, resource: str) -> list[Action]:
        """The calls with which a worker can begin to contend. A search knows each of them as an acquire."""

    def new_checks(self) -> list[tuple[str, Check]]:
        """The checks for one schedule, each with the name of its invariant."""


class LockModel:
    """Workers acquire and release a lock, or call a `work` that does both by itself."""

    noun = "lock"

    def __init__(self, traits: Traits) -> None:
        self._ways = (False, True) if traits.has_shared else (False,)

    def entries(self, worker: str, resource: str) -> list[Action]:
        return [Action("acquire", worker, resource, shared=shared) for shared in self._ways]

    def new_checks(self) -> list[tuple[str, Check]]:
        return [(name, each.new_check()) for name, each in INVARIANTS.items() if each.new_check]


class RaceModel:
    """Workers run operations that declare no lock. The same operations, run one at a time, are the specification.

    Those serial runs need real processes, so `trial.serial` makes them once a schedule has ended.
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
