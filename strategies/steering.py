"""What the search has learned of a target: which system calls its calls make, and what has been tried.

A call that makes system calls in an order not seen before is on a new path through the lock's code.
The schedule that led there is kept as an *opening*, and later examples start from it, to pause and fail
that call at each of its points in turn.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from lockfuzz.history import Action, Point, Schedule
from lockfuzz.model import State

Option = TypeVar("Option")
Trace = tuple[tuple[Point, str], ...]

_CANDIDATES = 4
_LONGEST_OPENING = 9
_MOST_OPENINGS = 400
_MOST_REMEMBERED = 200_000


@dataclass(slots=True)
class Opening:
    schedule: Schedule  # its last action starts the call
    hazards: frozenset[str]
    trace: Trace
    picks: int = 0


class Steering:
    def __init__(self, promised: frozenset[str], *, enabled: bool) -> None:
        self.promised = promised
        self.enabled = enabled
        self.openings: dict[Hashable, Opening] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._tried: Counter[int] = Counter()

    def expect(self, context: tuple[Hashable, ...]) -> Trace:
        """The trace last seen in this context, or in the nearest one. A context runs from coarse to fine."""
        for length in range(len(context), 0, -1):
            if trace := self._traces.get(context[:length]):
                return trace
        return ()

    def saw(self, context: tuple[Hashable, ...], trace: Trace) -> None:
        if len(self._traces) > _MOST_REMEMBERED // 20:
            self._traces.clear()
        for length in range(1, len(context) + 1):
            self._traces[context[:length]] = trace

    def offer(self, path: Hashable, opening: Opening) -> None:
        if not self.enabled or len(opening.schedule) > _LONGEST_OPENING or not opening.trace:
            return
        known = self.openings.get(path)
        if known and self._cost(opening) < self._cost(known):
            opening.picks = known.picks if opening.hazards == known.hazards else 0
            self.openings[path] = opening
        elif not known and len(self.openings) < _MOST_OPENINGS:
            self.openings[path] = opening

    def next_opening(self, random: Random, allowed: frozenset[str]) -> Opening | None:
        """The one with most points left to try, those that could show a bug before the others."""
        openings = [each for each in self.openings.values() if each.hazards <= allowed]
        if not openings:
            return None

        def wear(opening: Opening) -> float:
            price = 1 + 0.5 * len(opening.hazards) + 4 * len(opening.hazards - self.promised)
            return (opening.picks + 1) / min(20, len(opening.trace)) * price * (0.5 + random.random())

        chosen = min(openings, key=wear)
        chosen.picks += 1
        return chosen

    def choose(self, random: Random, options: Sequence[Option], key: Callable[[Option], Hashable]) -> Option:
        """Of a few random options, the one that was taken least often."""
        if not self.enabled or len(options) == 1:
            return random.choice(options)
        if len(self._tried) > _MOST_REMEMBERED:
            self._tried.clear()
        candidates = [(hash(key(option)), option) for option in random.choices(options, k=_CANDIDATES)]
        chosen, option = min(candidates, key=lambda candidate: self._tried[candidate[0]])
        self._tried[chosen] += 1
        return option

    def _cost(self, opening: Opening) -> tuple[int, int, int]:
        return len(opening.hazards - self.promised), len(opening.hazards), len(opening.schedule)


def context_of(state: State, call: Action, trail: Hashable) -> tuple[Hashable, ...]:
    """What decides which path a call takes. `trail` is what has gone wrong since the last win."""
    hold = state.hold_of(call)
    rivals = len(state.holds_on(call.resource)) - bool(hold)
    kind = "acquire" if call.kind == "probe" else call.kind
    return kind, (hold.depth if hold else 0, rivals, call.shared), len(state.files), trail
