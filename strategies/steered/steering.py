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

from lockfuzz.data.history import RESOURCES, Action, Point, Schedule
from lockfuzz.hazards import CALL_CHANGERS, HAZARDS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import CALL_KINDS, State

Option = TypeVar("Option")
Trace = tuple[tuple[Point, str], ...]
FaultKind = tuple[str, Hashable]  # a hazard, and a sort of its actions
STOP: FaultKind = "", None

_EARLY_TURNS, _EARLY_WEIGHT = 5, 8  # each hazard's first turns come as often as any, so that a short run tries it
_CANDIDATES = 6  # looked at for the least tried. More steer harder, and cost time at every step
LONGEST_OPENING = 8  # longer ones reach deeper, and each return to them costs more
_MOST_OPENINGS = 400
_FIRST_LOOKS_AT_A_RECOVERY = 2  # pauses in what a call does after a fault, before it is priced as any other
_MOST_POINTS_COUNTED = 16  # a longer call gets no more turns, or it would starve the rest
# An opening gets turns in inverse proportion to its price. These multiply the price, or add to it.
_PRICE_OF_AN_UNPROMISED_HAZARD = 6  # what it leads to can only be a limit
_PRICE_OF_NO_MARK = 3  # a plainer schedule leads to a situation that looks the same
_PRICE_OF_PAUSING_NO_EFFECT, _PRICE_OF_CHANGING_NO_EFFECT = 2, 4  # the call changed nothing
_LEAST_JITTER = 0.7  # a price is multiplied by this and up to 1 more, so that jobs differ
_HARSHNESS_OF_STOPPING, _HARSHNESS_JITTER = 0.5, 0.3
_MOST_TRACES, _MOST_TRIES = 3000, 15_000  # then they are forgotten, so that memory stays flat all night


@dataclass(slots=True)
class Opening:
    schedule: Schedule
    hazards: frozenset[str]
    trace: Trace = ()  # of the call that its last action starts; none for a situation
    has_effect: bool = False  # the call won, released or wrote, so a mishap in it leaves something behind
    looks: Hashable = None  # of a situation: what can be seen of it
    had_a_past: bool = False  # its workers had run other schedules, so it may not lead there from the very start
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
        self._injections: Counter[Hashable] = Counter()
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
        names = [hazard.name for hazard in CALL_CHANGERS if hazard.weight and hazard.name in allowed]
        if not names:
            return ""
        weights = [HAZARDS[name].weight if self._turns[name] >= _EARLY_TURNS else _EARLY_WEIGHT for name in names]
        [name] = random.choices(names, weights)
        self._turns[name] += 1
        return name

    def next_opening(self, random: Random, allowed: frozenset[str], hazard: str) -> Opening | None:
        """For changing its call by this hazard; without a hazard, a situation. The one with most left to try."""

        def turns_for_each_point(opening: Opening) -> float:
            points = min(_MOST_POINTS_COUNTED, len(opening.trace)) if hazard and HAZARDS[hazard].at_points else 1
            if opening.schedule[-1].fault and opening.picks[hazard] < min(
                len(opening.trace), _FIRST_LOOKS_AT_A_RECOVERY
            ):
                return 0  # few points follow a fault, so by price alone such a call would wait for long
            price = self._price(opening, hazard)
            return (opening.picks[hazard] + 1) / points * price * (_LEAST_JITTER + random.random())

        kept = self.openings if hazard else self.situations
        usable = [each for each in kept.values() if each.hazards <= allowed]
        if hazard:
            usable = [each for each in usable if CALL_KINDS[each.schedule[-1].kind] in HAZARDS[hazard].kinds_changed]
        if hazard != PAUSE:  # a call that is already failed is only paused
            usable = [each for each in usable if not (each.trace and each.schedule[-1].fault)]
        chosen = min(usable, key=turns_for_each_point, default=None)
        if chosen:
            chosen.picks[hazard] += 1
        return chosen

    def least_tried_first(self, random: Random, kinds: Sequence[FaultKind], situation: Hashable) -> list[FaultKind]:
        """Among equals, those first that seldom end a situation, so that their effects add up."""

        def rank(kind: FaultKind) -> tuple[int, float]:
            share_ended = (self._ended[kind] + 0.5) / (self._injections[kind] + 2)  # a quarter, until more is known
            harshness = _HARSHNESS_OF_STOPPING if kind == STOP else share_ended
            if kind[0] in self._blamed:
                harshness += 1
            return self._tried[hash((situation, kind))], harshness + _HARSHNESS_JITTER * random.random()

        return sorted(kinds, key=rank) if self.enabled else random.sample(kinds, len(kinds))

    def injected(self, kind: FaultKind, situation: Hashable) -> None:
        self._tried[hash((situation, kind))] += 1

    def note_break(self, hazards: frozenset[str]) -> None:
        """A hazard that breaks the lock by itself would hide what the others do, so from now on it comes last."""
        if len(beyond := hazards - self.promised) == 1:
            self._blamed |= beyond

    def note_harshness(self, kind: FaultKind, *, ended_it: bool) -> None:
        self._injections[kind] += 1
        self._ended[kind] += ended_it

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

    def _price(self, opening: Opening, hazard: str) -> int:
        """Low for what is simple and could show a bug."""
        unpromised = len(opening.hazards - self.promised)
        price = 1 + len(opening.hazards) + unpromised * (_PRICE_OF_AN_UNPROMISED_HAZARD if hazard else 1)
        if not hazard and self._cost(opening) > self._plainest[opening.looks]:
            price *= _PRICE_OF_NO_MARK
        if hazard == PAUSE:
            return price if opening.has_effect else price * _PRICE_OF_PAUSING_NO_EFFECT
        price *= len(opening.schedule)
        return price if opening.has_effect else price * _PRICE_OF_CHANGING_NO_EFFECT

    def _cost(self, opening: Opening) -> tuple[int, int, int]:
        length = len(opening.schedule) + (LONGEST_OPENING if opening.had_a_past else 0)
        return len(opening.hazards - self.promised), len(opening.hazards), length


def context_of(state: State, call: Action, mishaps: Hashable) -> tuple[Hashable, ...]:
    """What decides which path a call takes. `mishaps` are what has gone wrong since the last win."""
    hold = state.hold_of(call)
    rivals = len(state.holds_on(call.resource)) - bool(hold)
    kind = "acquire" if call.kind == "probe" else call.kind
    life = state.living.get(call.worker)
    is_beside = life.is_beside if life else call.beside
    return (kind, is_beside), (hold.depth if hold else 0, rivals, call.shared), len(state.files), mishaps


def situation_of(state: State) -> Hashable:
    """What can be seen of the lock, whatever led there. Not where a call is paused: its files tell enough."""
    holds = sorted((h.depth, h.doubt, h.by.alias, h.moved, h.by.shared, h.releasing) for h in state.holds)
    calls = sorted((call.kind, call.paused_at is not None) for call in state.calls.values())
    files = tuple((file.name, file.empty) for file in state.files)
    has_child = any(life.is_child for life in state.living.values())
    return tuple(holds), tuple(calls), files, has_child, not holds and bool(state.dead), bool(state.stalled)
