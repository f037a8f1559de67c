"""What the search has learned of a target: which system calls its calls make, and what has been tried.

A call that makes system calls in an order not seen before is on a new path through the lock's code.
The schedule that led there is kept as an *opening*, and later schedules start from it, to pause and fail
that call at each of its points in turn. A *situation* not seen before (who holds, who is paused, what the
files look like) is kept too, and later schedules return to it to try each hazard there.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TypeVar

from lockfuzz.history import RESOURCES, Action, Point, Schedule
from lockfuzz.model import CALL_KINDS, State

Option = TypeVar("Option")
Trace = tuple[tuple[Point, str], ...]
Blow = tuple[str, Hashable]  # a hazard, and a sort of its actions
STOP: Blow = "", None

_CHANGES = {"pause": 8, "errno": 4, "alias": 2, "thread": 1}  # and their shares
_EARLY_TURNS = 5
_CANDIDATES = 6
LONGEST_OPENING = 8
_MOST_OPENINGS = 400
_MOST_TRACES, _MOST_TRIES = 3000, 15_000  # then they are forgotten, so that memory stays flat all night


@dataclass(slots=True)
class Opening:
    schedule: Schedule
    hazards: frozenset[str]
    trace: Trace = ()  # of the call that its last action starts; none for a situation
    has_effect: bool = False  # the call won, released or wrote, so a mishap in it leaves something behind
    looks: Hashable = None  # of a situation: what can be seen of it
    picks: Counter[str] = field(default_factory=Counter)  # by hazard


class Steering:
    def __init__(self, promised: frozenset[str], *, enabled: bool) -> None:
        self.promised = promised
        self.enabled = enabled
        self.openings: dict[Hashable, Opening] = {}
        self.situations: dict[Hashable, Opening] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._tried: Counter[int] = Counter()
        self._plainest: dict[Hashable, tuple[int, int, int]] = {}  # the lowest cost of each look
        self._turns: Counter[str] = Counter()
        self._blamed: set[str] = set()
        self._struck: Counter[Hashable] = Counter()
        self._ended: Counter[Hashable] = Counter()

    def expect(self, context: tuple[Hashable, ...]) -> Trace:
        """The trace last seen in this context, or in the nearest one. A context runs from coarse to fine."""
        for length in range(len(context), 0, -1):
            if trace := self._traces.get(context[:length]):
                return trace
        return ()

    def saw(self, context: tuple[Hashable, ...], trace: Trace) -> None:
        if len(self._traces) > _MOST_TRACES:
            self._traces.clear()
        for length in range(1, len(context) + 1):
            self._traces[context[:length]] = trace

    def offer(self, novelty: Hashable, opening: Opening) -> None:
        """Keep the simplest way to each path and each situation."""
        if not self.enabled or len(opening.schedule) > LONGEST_OPENING or len(opening.hazards - self.promised) > 1:
            return
        if any(action.resource != RESOURCES[0] for action in opening.schedule):
            return
        kept = self.openings if opening.trace else self.situations
        known, cost = kept.get(novelty), self._cost(opening)
        if known and cost < self._cost(known):
            opening.picks = known.picks if opening.hazards == known.hazards else Counter()
            kept[novelty] = opening
        elif not known and len(kept) < _MOST_OPENINGS:
            kept[novelty] = opening
        else:
            return
        self._plainest[opening.looks] = min(cost, self._plainest.get(opening.looks, cost))

    def next_change(self, random: Random, allowed: frozenset[str]) -> str:
        """The hazard to change an opening by, if any can. Each gets its first few turns early."""
        names = [name for name in _CHANGES if name in allowed]
        if not names:
            return ""
        weights = [_CHANGES[name] if self._turns[name] >= _EARLY_TURNS else 8 for name in names]
        [name] = random.choices(names, weights)
        self._turns[name] += 1
        return name

    def next_opening(self, random: Random, allowed: frozenset[str], hazard: str) -> Opening | None:
        """For changing its call by this hazard; without a hazard, a situation. The one with most left to try."""

        def wear(opening: Opening) -> float:
            """Turns taken for each point, times a price that favours what is simple and could show a bug."""
            price = 1 + len(opening.hazards) + (6 if hazard else 1) * len(opening.hazards - self.promised)
            if not hazard and self._cost(opening) > self._plainest[opening.looks]:
                price *= 3  # its hazard left no mark
            if hazard == "pause":
                price *= 1 if opening.has_effect else 2
            else:
                price *= len(opening.schedule) * (1 if opening.has_effect else 4)
            points = min(16, len(opening.trace)) if hazard in ("pause", "errno") else 1
            return (opening.picks[hazard] + 1) / points * price * (0.7 + random.random())

        kept = self.openings if hazard else self.situations
        usable = (each for each in kept.values() if each.hazards <= allowed)
        if hazard == "alias":
            usable = (each for each in usable if CALL_KINDS[each.schedule[-1].kind] == "acquire")
        chosen = min(usable, key=wear, default=None)
        if chosen:
            chosen.picks[hazard] += 1
        return chosen

    def least_tried_first(self, random: Random, blows: Sequence[Blow], situation: Hashable) -> list[Blow]:
        """Among equals, those first that seldom end a situation, so that their effects add up."""

        def rank(blow: Blow) -> tuple[int, float]:
            harshness = 0.5 if blow == STOP else (self._ended[blow] + 0.5) / (self._struck[blow] + 2)
            return self._tried[hash((situation, blow))], harshness + (blow[0] in self._blamed) + 0.3 * random.random()

        return sorted(blows, key=rank) if self.enabled else random.sample(blows, len(blows))

    def struck(self, blow: Blow, situation: Hashable) -> None:
        self._tried[hash((situation, blow))] += 1

    def note_break(self, hazards: frozenset[str]) -> None:
        """A hazard that breaks the lock by itself would hide what the others do, so from now on it comes last."""
        if len(beyond := hazards - self.promised) == 1:
            self._blamed |= beyond

    def note_harshness(self, blow: Blow, *, ended_it: bool) -> None:
        self._struck[blow] += 1
        self._ended[blow] += ended_it

    def choose(self, random: Random, options: Sequence[Option], key: Callable[[Option], Hashable]) -> Option:
        """Of a few random options, the one that was taken least often."""
        if not self.enabled or len(options) == 1:
            return random.choice(options)
        if len(self._tried) > _MOST_TRIES:
            self._tried.clear()
        some = random.sample(options, min(len(options), _CANDIDATES))
        candidates = [(hash(key(option)), option) for option in some]
        chosen, option = min(candidates, key=lambda candidate: self._tried[candidate[0]])
        self._tried[chosen] += 1
        return option

    def _cost(self, opening: Opening) -> tuple[int, int, int]:
        return len(opening.hazards - self.promised), len(opening.hazards), len(opening.schedule)


def context_of(state: State, call: Action, mishaps: Hashable) -> tuple[Hashable, ...]:
    """What decides which path a call takes. `mishaps` are what has gone wrong since the last win."""
    hold = state.hold_of(call)
    rivals = len(state.holds_on(call.resource)) - bool(hold)
    kind = "acquire" if call.kind == "probe" else call.kind
    return kind, (hold.depth if hold else 0, rivals, call.shared), len(state.files), mishaps


def situation_of(state: State) -> Hashable:
    """What can be seen of the lock, whatever led there. Not where a call is paused: its files tell enough."""
    holds = sorted((h.depth, h.doubt, h.by.alias, h.moved, h.by.shared, h.releasing) for h in state.holds)
    calls = sorted((call.kind, call.paused_at is not None) for call in state.calls.values())
    files = tuple((file.name, file.empty) for file in state.files)
    has_child = any(life.is_child for life in state.living.values())
    return tuple(holds), tuple(calls), files, has_child, not holds and bool(state.dead), bool(state.stalled)
