"""The bounds that the systematic search takes on one after another, and those among them that a pass needs.

The *floor* is what every pass has covered. The *standard* is where a check with no budget stops.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lockfuzz.data.results import Claim
from lockfuzz.data.settings import Bounds
from lockfuzz.data.target import Traits
from lockfuzz.hazards.pause import PAUSE

# The model has all that these hazards do. Any other hides the store, so that nearly every schedule costs a real run.
MODELLED = frozenset((PAUSE, "crash", "clock", "reenter"))
_MOST_STEPS = 24  # Each step may need a new worker, and there are 26 names.
_FORGETS = True
_Size = tuple[int, int, int] | tuple[int, int, int, bool]

# Steps, pauses and faults, in the order in which they are searched. Cheap bounds come early, to find bugs soon.
_HIDDEN_FLOOR = ((3, 1, 0), (3, 0, 1))
_FLOOR = ((3, 1, 1), (4, 2, 0, _FORGETS), (5, 1, 1, _FORGETS), (5, 1, 1), (7, 1, 1, _FORGETS))
_STANDARD = ((8, 2, 2, _FORGETS), (10, 1, 0, _FORGETS), (7, 2, 2))
_WITH_ANOTHER_HAZARD = ((2, 0, 1), (3, 0, 1), (2, 1, 2), (3, 1, 1), (4, 0, 1), (4, 1, 1), (3, 1, 2), (5, 1, 1))
# Operations, pauses and faults. A kill needs a pause to strike in.
_RACE_FLOOR = ((2, 1, 0), (2, 1, 1))
_RACE_STANDARD = ((2, 2, 1), (2, 3, 0), (3, 1, 1), (3, 2, 2))


class Goals:
    def __init__(self, traits: Traits, hazards: Iterable[str]) -> None:
        self._traits, self._hazards = traits, tuple(sorted(hazards))

    def floor(self, *, is_hidden: bool) -> list[Claim]:
        if not MODELLED.issuperset(self._hazards):
            sizes: Sequence[_Size] = (
                [(1, 1, 1), (2, 0, 1)] if self._traits.is_race else _WITH_ANOTHER_HAZARD[: 1 if is_hidden else 2]
            )
        elif self._traits.is_race:
            sizes = _RACE_FLOOR
        else:
            sizes = _HIDDEN_FLOOR if is_hidden else (*_HIDDEN_FLOOR, *_FLOOR)
        return [self._claim(*size) for size in sizes]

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
