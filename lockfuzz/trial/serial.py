"""Judges a race by running the same operations one at a time, for real. That is the idea of Lincheck and Line-Up.

Each order is run once, and its results are kept for every schedule that follows. An order is run again only to tell
noise from a real difference: with other PIDs and seeds, and with a clock that runs at another pace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lockfuzz.data.history import LOOK, Action, Schedule
from lockfuzz.oracle import noise
from lockfuzz.oracle.journal import Journal, SerialStep
from lockfuzz.oracle.orders import Order, Precedes, TooManyOrders, in_any_order, in_real_time, orders_of

_MOST_NEW_ORDERS = 30  # A schedule that needs more runs than these is not judged. Only a long random one does.
_MOST_NEW_ORDERS_TO_CONFIRM = 120
_MOST_KEPT = 50_000  # The results of so many beginnings of orders are kept, so that memory stays flat all night.
# So many further samples of a result are taken before it counts as different: in the search, and to confirm a finding.
# The second of each pair is for an operation that has shown noise before.
_SAMPLES, _SAMPLES_TO_CONFIRM = (0, 3), (2, 12)
_SHORTEST_STRETCH = 0.001  # In seconds.


class Variation(NamedTuple):
    """How a serial run departs from the plain one."""

    stretch: float = 0.0  # Each system call takes so many seconds.
    number: int = 0  # It chooses the random seeds.
    is_fresh: bool = False  # Each operation has an interpreter of its own.


class Alternative(NamedTuple):
    """A serial order, and each result in which it differs from the race."""

    order: Order
    differences: dict[SerialStep, str]


Samples = dict[Variation, str]
RunSerially = Callable[[Schedule, Variation], list[str]]  # It returns the result of each action.


class SerialRuns:
    def __init__(self, run: RunSerially) -> None:
        self._run = run
        self._samples: dict[Schedule, Samples] = {}  # The results of the last action, after those before it.
        self.noise: dict[int | None, str] = {}  # An example for each operation that has any. None stands for observe.
        self.unjudged = 0  # So many schedules had too many orders.

    def sample(self, actions: Schedule, variation: Variation) -> list[str]:
        """Return all the results that the last action has given so far."""
        if variation not in self._samples.get(actions, ()):
            self._keep(actions, self._run(actions, variation), variation)
        return list(self._samples[actions].values())

    def take_in(self, journal: Journal) -> None:
        """A schedule that was serial anyway spares a run."""
        steps = [step for step in journal.steps if not step.is_optional]
        if steps and _actions(steps) not in self._samples:
            self._keep(_actions(steps), [step.results[0] if step.results else "" for step in steps], Variation())

    def explain(self, steps: Sequence[SerialStep], seconds: float, *, thorough: bool) -> bool:
        """Whether some order gives the results of these steps, which took so many seconds together.

        The search runs only the orders that agree with real time. All others are run before a finding is confirmed.
        """
        if len(self._samples) > _MOST_KEPT:
            self._samples.clear()
        comparison = _Comparison(self, seconds, _SAMPLES_TO_CONFIRM if thorough else _SAMPLES)
        try:
            most = _MOST_NEW_ORDERS_TO_CONFIRM if thorough else _MOST_NEW_ORDERS
            if comparison.finds_an_order(steps, in_real_time, most):
                return True
        except TooManyOrders:
            self.unjudged += 1
            return True
        with suppress(TooManyOrders):
            comparison = _Comparison(self, seconds, _SAMPLES)
            return comparison.finds_an_order(steps, in_any_order, _MOST_NEW_ORDERS_TO_CONFIRM if thorough else None)
        return False

    def alternatives(self, steps: Sequence[SerialStep], seconds: float) -> Iterator[Alternative]:
        """What each order gives in the place of these steps' results, the likeliest first."""
        comparison, seen = _Comparison(self, seconds, _SAMPLES), set()
        for order in orders_of(steps, in_any_order, lambda _: False):
            if _actions(order) not in seen:
                seen.add(_actions(order))
                self.sample(_actions(order), Variation())
                yield Alternative(order, {step: noise.with_stars(got) for step, got in comparison.differences(order)})

    def samples_of(self, actions: Schedule) -> Samples:
        return self._samples.get(actions, {})

    def _keep(self, actions: Schedule, results: list[str], variation: Variation) -> None:
        """A slower run can end another way, as by a timeout. From there on it shows nothing about noise."""
        has_diverged = False
        for end, result in enumerate(results, 1):
            samples = self._samples.setdefault(actions[:end], {})
            plain = samples.get(Variation(), result)
            has_diverged |= not noise.ends_alike(plain, result)
            samples.setdefault(variation, plain if has_diverged else result)
            if len(set(samples.values())) > 1:
                self.noise.setdefault(_subject(actions[end - 1]), noise.with_stars(samples.values()))


class _Comparison:
    """Holds one schedule's results against serial runs."""

    def __init__(self, runs: SerialRuns, seconds: float, samples: tuple[int, int]) -> None:
        self._runs, self._samples = runs, samples
        # A result that tells the time differs in a serial run that takes at least as long as the schedule did.
        self._stretch = _SHORTEST_STRETCH
        while self._stretch < seconds:
            self._stretch *= 4

    def finds_an_order(self, steps: Sequence[SerialStep], precedes: Precedes, most_new: int | None) -> bool:
        """With None for `most_new`, only the orders that have been run are looked at."""

        def is_refuted(order: Order) -> bool:
            is_unknown = bool(order) and not self._runs.samples_of(_actions(order))
            return (is_unknown and most_new is None) or not all(self._open_doubts(order))

        new = 0
        for order in orders_of(steps, precedes, is_refuted):
            if not order:
                return True
            new += not self._runs.samples_of(_actions(order))
            if most_new is not None and new > most_new:
                raise TooManyOrders
            self._runs.sample(_actions(order), Variation())
            while (doubts := list(self._open_doubts(order))) and all(doubts):
                self._runs.sample(_actions(order), doubts[0][0])
            if not doubts:
                return True
        return False

    def differences(self, order: Order) -> Iterator[tuple[SerialStep, list[str]]]:
        """Each step whose result is not what this order is known to give, with what that is."""
        actions = _actions(order)
        for end, step in enumerate(order, 1):
            samples = self._runs.samples_of(actions[:end]) if step.results else {}
            texts = [text for variation, text in samples.items() if variation.stretch <= self._stretch]
            if texts and not any(noise.fits(result, texts) for result in step.results):
                yield step, texts

    def _open_doubts(self, order: Order) -> Iterator[list[Variation]]:
        """For each difference, the runs that have yet to show whether it is noise."""
        for step, _ in self.differences(order):
            count = self._samples[_subject(step.action) in self._runs.noise]
            is_fresh = self._samples is _SAMPLES_TO_CONFIRM
            wanted = (Variation(self._stretch, number, is_fresh and number == 1) for number in range(1, count + 1))
            taken = self._runs.samples_of(_actions(order[: order.index(step) + 1]))
            yield [each for each in wanted if each not in taken]


def _actions(steps: Sequence[SerialStep]) -> Schedule:
    return tuple(step.action for step in steps)


def _subject(action: Action) -> int | None:
    return None if action.kind == LOOK else action.operation
