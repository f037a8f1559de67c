"""The bounds that the systematic search takes on one after another, and those among them that a pass needs.

The *floor* is what every pass has covered. The *standard* is where a check with no budget stops.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum

from lockfuzz.data.results import Claim
from lockfuzz.data.settings import Bounds
from lockfuzz.data.target import Traits
from lockfuzz.hazards.pause import PAUSE

# The model has all that these hazards do. Any other hides the store, so that nearly every schedule costs a real run.
MODELLED = frozenset((PAUSE, "crash", "clock", "reenter"))
LONG_CALL = 24  # A call with more system calls than this is long.
_MOST_STEPS = 24  # Each step may need a new worker, and there are 26 names.
_FORGETS = True

# Steps, pauses and faults, in the order in which they are searched. Cheap bounds come early, to find bugs soon.
_LOWEST_FLOOR = ((3, 1, 0), (3, 0, 1))
_NARROW_FLOOR, _NARROW = ((6, "clock"), (6, "crash")), ((10, "clock"),)
_FLOOR = ((3, 1, 1), (4, 2, 0, _FORGETS), (5, 1, 1, _FORGETS), (5, 1, 1), (7, 1, 1, _FORGETS))
_STANDARD = ((8, 2, 2, _FORGETS), (10, 1, 0, _FORGETS), (7, 2, 2))
_WITH_ANOTHER_HAZARD = ((2, 0, 1), (3, 0, 1), (2, 1, 2), (3, 1, 1), (4, 0, 1), (4, 1, 1), (3, 1, 2), (5, 1, 1))
# Operations, pauses and faults. A kill needs a pause to strike in.
_RACE_FLOOR = ((2, 1, 0), (2, 1, 1))
_RACE_STANDARD = ((2, 2, 1), (2, 3, 0), (3, 1, 1), (3, 2, 2))


class Cost(IntEnum):
    """How many real runs a kind of target needs, which decides how high its floor is."""

    USUAL = 0
    HIGH = 1  # Its calls are long, or it keeps time under the hazard `clock`, so few of its paths repeat.
    HIDDEN = 2  # The model lacks its store.


class Goals:
    def __init__(self, traits: Traits, hazards: Iterable[str]) -> None:
        self._traits, self._hazards = traits, tuple(sorted(hazards))

    def floor(self, cost: Cost) -> list[Claim]:
        """Returns the goals that a pass needs. Those for a costly target are the first of those for a usual one."""
        if not MODELLED.issuperset(self._hazards):
            sizes = ((1, 1, 1), (2, 0, 1)) if self._traits.is_race else _WITH_ANOTHER_HAZARD[: 1 if cost else 2]
            return [self._claim(*size) for size in sizes]
        if self._traits.is_race:
            return [self._claim(*size) for size in _RACE_FLOOR]
        goals = [self._claim(*size) for size in _LOWEST_FLOOR]
        if cost < Cost.HIDDEN:
            goals += self._narrow(_NARROW_FLOOR)
        if cost < Cost.HIGH:
            goals += (*self._narrow(_NARROW), *(self._claim(*size) for size in _FLOOR))
        return goals

    def standard(self) -> list[Claim]:
        """Returns the goals that follow the highest floor."""
        if not MODELLED.issuperset(self._hazards):
            return [self._claim(*((2, 1, 1) if self._traits.is_race else _WITH_ANOTHER_HAZARD[-1]))]
        return [self._claim(*size) for size in (_RACE_STANDARD if self._traits.is_race else _STANDARD)]

    def beyond(self) -> Iterator[Claim]:
        if self._traits.is_race:
            yield from (self._claim(size // 2 + 1, size - 1, size // 2) for size in range(2, _MOST_STEPS))
        elif not MODELLED.issuperset(self._hazards):
            yield from (self._claim(*size) for size in _WITH_ANOTHER_HAZARD)
            yield from (self._claim(steps, steps // 3, 2) for steps in range(4, _MOST_STEPS))
        else:
            for steps in range(9, _MOST_STEPS):
                yield self._claim(steps + 1, 1, 1, _FORGETS)
                yield self._claim(steps - 1, 2, 2)
                yield self._claim(steps, steps // 3, steps // 4, _FORGETS)

    def _narrow(self, sizes: Iterable[tuple[int, str]]) -> Iterator[Claim]:
        """Waiting calls and jumps of many lengths cost most real runs, so a search without them goes deeper."""
        for steps, fault in sizes:
            alone = Goals(self._traits, {PAUSE, fault} & set(self._hazards))
            yield replace(alone._claim(steps, 1, 1, _FORGETS), is_narrow=True)

    def within(self, bounds: Bounds) -> Claim:
        claim = self._claim(0, bounds.pauses, bounds.faults)
        return replace(claim, workers=bounds.workers, calls=1 if self._traits.is_race else bounds.calls)

    def _claim(self, size: int, pauses: int, faults: int, forgets: bool = False) -> Claim:
        traits = self._traits
        pauses, faults = pauses * (PAUSE in self._hazards), faults * any(name != PAUSE for name in self._hazards)
        hazards = tuple(name for name in self._hazards if (pauses if name == PAUSE else faults))
        if traits.is_race:
            return Claim(pauses=pauses, faults=faults, hazards=hazards, workers=size, calls=1)
        # A process that makes only one try has nothing to remember.
        forgets &= not traits.held_until_exit
        return Claim(steps=size, pauses=pauses, faults=faults, hazards=hazards, forgets=forgets)
