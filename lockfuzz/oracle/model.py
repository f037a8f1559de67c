"""What tells the two kinds of target apart: a lock, and a race of operations.

Searching, hazards and shrinking are the same for both. That a race's results match those of some serial order is not
among its checks, because that takes real processes. `trial.serial` sees to it after a schedule has ended.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from lockfuzz.data.history import Action, Change
from lockfuzz.data.target import Traits
from lockfuzz.oracle.invariants import INVARIANTS, operations
from lockfuzz.oracle.invariants.base import Check


class Model(NamedTuple):
    noun: str
    ways_in: list[Change]
    new_checks: Callable[[], list[tuple[str, Check]]]  # Each comes with the name of its invariant.

    def entries(self, worker: str, resource: str) -> list[Action]:
        """Returns the calls that an idle worker can start with. A search treats each of them as an acquire."""
        return [Action("acquire", worker, resource, **way) for way in self.ways_in]


def _checks_of_a_lock() -> list[tuple[str, Check]]:
    return [(name, each.new_check()) for name, each in INVARIANTS.items() if each.new_check]


@lru_cache(maxsize=16)
def model_of(traits: Traits) -> Model:
    if traits.is_race:
        return Model("race", [{"operation": number} for number in range(len(traits.operations))], operations.new_checks)
    return Model("lock", [{}, {"shared": True}] if traits.has_shared else [{}], _checks_of_a_lock)
