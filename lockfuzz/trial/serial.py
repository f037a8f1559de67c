"""Judges a race by really running the same operations one at a time, as Lincheck and Line-Up do.

Each order is run once, and its results are cached for all later schedules. An order is run again only to tell a real
difference from noise, which is any part of a result that varies by itself, such as a PID or a timestamp. Such a rerun
has other PIDs and random seeds, and a clock that runs at another pace.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lockfuzz.data.history import LOOK, Action, Schedule
from lockfuzz.oracle import noise
from lockfuzz.oracle.journal import Journal, SerialStep
from lockfuzz.oracle.orders import Order, Precedes, TooManyOrders, in_any_order, in_real_time, orders_of

# A schedule that needs more new serial runs than this is not judged. Only long random schedules do.
_MOST_NEW_ORDERS = 30
_MOST_NEW_ORDERS_TO_CONFIRM = 120
# The cache is cleared when it has results for more prefixes of orders than this, so that memory use stays flat in a
# long run.
_MOST_KEPT = 50_000
_SHORTEST_STRETCH = 0.001  # In a slowed serial run, each system call takes at least this many seconds.


class _SampleCounts(NamedTuple):
    """How many extra serial runs are made before a differing result counts as a real difference instead of noise."""

    usual: int
    if_noisy: int  # This count applies to an operation whose results have varied between serial runs before.


_SAMPLES = _SampleCounts(usual=0, if_noisy=3)  # These counts apply during the search.
_SAMPLES_TO_CONFIRM = _SampleCounts(usual=2, if_noisy=12)


class Variation(NamedTuple):
    """How a repeated serial run differs from the first, plain run of the same order."""

    stretch: float = 0.0  # Each system call takes this many seconds of virtual time.
    number: int = 0  # This number chooses the set of random seeds.
    is_fresh: bool = False  # If true, each operation runs in a fresh interpreter.


class Alternative(NamedTuple):
    """A serial order, with the result that it gives for each step whose result differs from the race."""

    order: Order
    differences: dict[SerialStep, str]


Samples = dict[Variation, str]
# A function of this type runs the actions one at a time, and returns the result of each.
RunSerially = Callable[[Schedule, Variation], list[str]]


class SerialRuns:
    """Makes and caches the serial runs of a race, and searches them for an order that explains a schedule."""

    def __init__(self, run: RunSerially) -> None:
        self._run = run
        # This maps a sequence of actions to the results that its last action has given.
        self._samples: dict[Schedule, Samples] = {}
        # For each operation whose results vary between serial runs, this holds an example. The key None stands for
        # `observe`.
        self.noise: dict[int | None, str] = {}
        self.unjudged = 0  # This counts the schedules that were not judged because they had too many orders.

    def sample(self, actions: Schedule, variation: Variation) -> list[str]:
        """Runs the actions serially unless this variation is cached. Returns all known results of the last action."""
        if variation not in self._samples.get(actions, ()):
            self._keep(actions, self._run(actions, variation), variation)
        return list(self._samples[actions].values())

    def add_serial_schedule(self, journal: Journal) -> None:
        """Caches the results of a schedule whose operations happened to run one at a time, which saves a serial run."""
        steps = [step for step in journal.steps if not step.is_optional]
        if steps and _actions(steps) not in self._samples:
            self._keep(_actions(steps), [step.results[0] if step.results else "" for step in steps], Variation())

    def explain(self, steps: Sequence[SerialStep], seconds: float, *, thorough: bool) -> bool:
        """Returns whether some serial order gives the results of the steps, which took `seconds` in all.

        During the search, only the orders that agree with real time are run. With `thorough`, which is for confirming a
        finding, other orders are run too. If too many orders agree with real time, the schedule counts as explained.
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
        """Yields each serial order of the steps, the likeliest first, with its results that differ from the race."""
        comparison, seen = _Comparison(self, seconds, _SAMPLES), set()
        for order in orders_of(steps, in_any_order, lambda _: False):
            if _actions(order) not in seen:
                seen.add(_actions(order))
                self.sample(_actions(order), Variation())
                yield Alternative(order, {step: noise.with_stars(got) for step, got in comparison.differences(order)})

    def samples_of(self, actions: Schedule) -> Samples:
        return self._samples.get(actions, {})

    def _keep(self, actions: Schedule, results: list[str], variation: Variation) -> None:
        """Caches the result of each prefix of a serial run, and notes the operations whose results vary.

        A slower run can take another course, for example by timing out. Its results from there on say nothing about
        noise, so the plain run's results are stored instead.
        """
        has_diverged = False
        for end, result in enumerate(results, 1):
            samples = self._samples.setdefault(actions[:end], {})
            plain = samples.get(Variation(), result)
            has_diverged |= not noise.ends_alike(plain, result)
            samples.setdefault(variation, plain if has_diverged else result)
            if len(set(samples.values())) > 1:
                self.noise.setdefault(_subject(actions[end - 1]), noise.with_stars(samples.values()))


class _Comparison:
    """Compares the results of one schedule with those of serial runs."""

    def __init__(self, runs: SerialRuns, seconds: float, samples: _SampleCounts) -> None:
        self._runs, self._samples = runs, samples
        # Reruns are slowed until they take at least as long as the schedule did, so that a result which depends on the
        # time varies and is recognised as noise.
        self._stretch = _SHORTEST_STRETCH
        while self._stretch < seconds:
            self._stretch *= 4

    def finds_an_order(self, steps: Sequence[SerialStep], precedes: Precedes, most_new: int | None) -> bool:
        """Returns whether some order that `precedes` allows gives the results of the steps.

        Raises TooManyOrders if more than `most_new` orders would have to be run for the first time. If `most_new` is
        None, only the orders that have already been run are considered.
        """

        def is_refuted(order: Order) -> bool:
            is_unknown = bool(order) and not self._runs.samples_of(_actions(order))
            return (is_unknown and most_new is None) or not all(self._missing_samples(order))

        new = 0
        for order in orders_of(steps, precedes, is_refuted):
            if not order:
                return True
            new += not self._runs.samples_of(_actions(order))
            if most_new is not None and new > most_new:
                raise TooManyOrders
            self._runs.sample(_actions(order), Variation())
            while (missing := list(self._missing_samples(order))) and all(missing):
                self._runs.sample(_actions(order), missing[0][0])
            if not missing:
                return True
        return False

    def differences(self, order: Order) -> Iterator[tuple[SerialStep, list[str]]]:
        """Yields each step whose result does not fit this order, with the results that the order is known to give."""
        actions = _actions(order)
        for end, step in enumerate(order, 1):
            samples = self._runs.samples_of(actions[:end]) if step.results else {}
            texts = [text for variation, text in samples.items() if variation.stretch <= self._stretch]
            if texts and not any(noise.fits(result, texts) for result in step.results):
                yield step, texts

    def _missing_samples(self, order: Order) -> Iterator[list[Variation]]:
        """Yields, for each differing result, the reruns still needed to tell whether the difference is noise.

        An empty list means that the difference is real.
        """
        for step, _ in self.differences(order):
            is_noisy = _subject(step.action) in self._runs.noise
            count = self._samples.if_noisy if is_noisy else self._samples.usual
            is_fresh = self._samples is _SAMPLES_TO_CONFIRM
            wanted = (Variation(self._stretch, number, is_fresh and number == 1) for number in range(1, count + 1))
            taken = self._runs.samples_of(_actions(order[: order.index(step) + 1]))
            yield [each for each in wanted if each not in taken]


def _actions(steps: Sequence[SerialStep]) -> Schedule:
    return tuple(step.action for step in steps)


def _subject(action: Action) -> int | None:
    """Returns the action's key in `SerialRuns.noise`: the number of its operation, or None for `observe`."""
    return None if action.kind == LOOK else action.operation
