"""Judges a race by really running the same operations one at a time, as Lincheck and Line-Up do.

Each order is run once, and its results are cached for all later schedules. An order is run again only to tell a real
difference from noise, which is any part of a result that varies by itself, such as a PID or a timestamp. Such a rerun
has other PIDs and random seeds, and a clock that runs at another pace.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lockfuzz.data.history import LOOK, Action, Schedule
from lockfuzz.oracle import noise
from lockfuzz.oracle.journal import Journal, SerialStep
from lockfuzz.oracle.orders import Order, Precedes, TooManyOrders, in_any_order, in_real_time, orders_of

# If this many new orders do not explain a schedule, the search passes it on as a suspect, which is then shrunk.
_MOST_NEW_ORDERS = 30
# If this many do not settle a shrunk suspect either, it is neither a finding nor a pass, but a doubt.
_MOST_NEW_ORDERS_TO_CONFIRM = 120
# The cache is cleared beyond about this many bytes, so that memory use stays flat in a long run.
_MOST_KEPT, _BYTES_OF_AN_ENTRY = 100_000_000, 2000
_CONTEXT_OF_A_STAR = re.compile(r"([^*]{30})[^*]{60,}([^*]{30})")
_SHORTEST_STRETCH = 0.001
UNDECIDED = (
    "No serial order that was tried gives the results of one schedule, but it has too many orders to try them all."
    f" At most {_MOST_NEW_ORDERS_TO_CONFIRM} new ones are run."
)


class _SampleCounts(NamedTuple):
    """How many times to rerun operations one at a time, to see whether a result that differs just varies by chance."""

    usual: int
    if_noisy: int  # This many reruns are made for an operation whose result is already known to vary by chance.
    is_fresh: bool = False  # If true, the first rerun has fresh interpreters.


_SAMPLES = _SampleCounts(usual=0, if_noisy=3)  # These counts apply during the search.
_SAMPLES_TO_CONFIRM = _SampleCounts(usual=2, if_noisy=12)


class Variation(NamedTuple):
    """What is changed when the same operations are run again, to reveal results that vary with time or by chance."""

    stretch: float = 0.0  # Each system call takes this many seconds of virtual time.
    number: int = 0  # Reruns with different numbers give their workers different random seeds.
    is_fresh: bool = False  # If true, each operation runs in a fresh interpreter.


class Alternative(NamedTuple):
    """One order of running a race's operations one at a time, with the results in which it differs from the race."""

    order: Order
    differences: dict[SerialStep, str]  # The results are masked, and have a star for each part that is noise.


Samples = dict[Variation, str]
RunSerially = Callable[[Schedule, Variation], list[str]]  # Gives the result of each action.


class SerialRuns:
    """Makes and caches the serial runs of a race, and searches them for an order that explains a schedule."""

    def __init__(self, run: RunSerially, mask: Callable[[str], str] = str) -> None:
        self._run, self._mask = run, mask
        self._size = 0
        self._results_when_forked: set[Hashable] = set()
        self._samples: dict[Schedule, Samples] = {}  # The result of the last action in each run of these actions.
        # An example of each result that varies by itself, by the operation's number, or under None for `observe`.
        self.noise: dict[int | None, str] = {}

    def sample(self, actions: Schedule, variation: Variation) -> list[str]:
        """Makes this run unless it is cached. Returns the last action's result in every run of the actions so far."""
        if variation not in self._samples.get(actions, ()):
            self.keep(actions, self._run(actions, variation), variation)
        return list(self._samples[actions].values())

    def add_serial_schedule(self, journal: Journal) -> None:
        """Caches the results of a schedule whose operations did not overlap, so that their order is not run again."""
        steps = [step for step in journal.steps if not step.is_optional]
        if steps and _actions(steps) not in self._samples:
            self.keep(_actions(steps), [step.results[0] if step.results else "" for step in steps], Variation())

    def explain(self, steps: Sequence[SerialStep], seconds: float, *, thorough: bool, is_fresh: bool = False) -> bool:
        """Returns whether running the steps one at a time, in some order, gives the results that they had in the race.

        `seconds` is how long the race took. Normally an order is run only if it keeps each step after those that ended
        before it began. With `thorough`, which is for confirming a finding, other orders are run too, and
        TooManyOrders is raised if some are left untried. Without it, False means only that no order was found.
        `is_fresh` says that the race ran in fresh interpreters, where more may vary by chance than in forked ones.
        """
        if self._size > _MOST_KEPT:
            self._samples, self._size = {}, 0
        usual = _Comparison(self, seconds, _SAMPLES)
        if thorough:
            results = tuple((step.action, step.results) for step in steps)
            counts = _SAMPLES_TO_CONFIRM._replace(is_fresh=is_fresh and results not in self._results_when_forked)
            self._results_when_forked.update([] if is_fresh else [results])
            careful, most = _Comparison(self, seconds, counts), _MOST_NEW_ORDERS_TO_CONFIRM
            return careful.finds_an_order(steps, in_real_time, most) or usual.finds_an_order(steps, in_any_order, most)
        with suppress(TooManyOrders):
            if usual.finds_an_order(steps, in_any_order, None):
                return True
        with suppress(TooManyOrders):
            return usual.finds_an_order(steps, in_real_time, _MOST_NEW_ORDERS)
        return False

    def alternatives(self, steps: Sequence[SerialStep], seconds: float) -> Iterator[Alternative]:
        """Yields each order in which the steps could run one at a time, the likeliest first."""
        comparison, seen = _Comparison(self, seconds, _SAMPLES), set()
        for order in orders_of(steps, in_any_order, lambda _: False):
            if _actions(order) not in seen:
                seen.add(_actions(order))
                self.sample(_actions(order), Variation())
                yield Alternative(order, {step: self._shown(got) for step, got in comparison.differences(order)})

    def samples_of(self, actions: Schedule) -> Samples:
        return self._samples.get(actions, {})

    def _shown(self, samples: Iterable[str]) -> str:
        # Masking comes first, because a secret with a star in it would no longer be recognized.
        return noise.with_stars([self._mask(each) for each in samples])

    def keep(self, actions: Schedule, results: list[str], variation: Variation) -> None:
        """Caches each action's result under the actions up to that one, and notes operations whose results vary.

        A slowed rerun can take another course than the run at normal speed, for example by timing out. From there on
        its results do not show what varies by chance, so those of the normal run are stored instead.
        """
        has_diverged = False
        for end, result in enumerate(results, 1):
            samples = self._samples.setdefault(actions[:end], {})
            plain = samples.get(Variation(), result)
            has_diverged |= not noise.ends_alike(plain, result)
            samples.setdefault(variation, plain if has_diverged else result)
            self._size += len(result) + _BYTES_OF_AN_ENTRY
            if (subject := _subject(actions[end - 1])) not in self.noise and len(set(samples.values())) > 1:
                self.noise[subject] = _CONTEXT_OF_A_STAR.sub(r"\1 ... \2", self._shown(samples.values()))


class _Comparison:
    """Compares the results of one schedule with those of serial runs."""

    def __init__(self, runs: SerialRuns, seconds: float, samples: _SampleCounts) -> None:
        self._runs, self._samples = runs, samples
        # Reruns are slowed to take at least as long as the schedule did, so that a result that tells the time varies.
        self._stretch = _SHORTEST_STRETCH
        while self._stretch < seconds:
            self._stretch *= 4

    def finds_an_order(self, steps: Sequence[SerialStep], precedes: Precedes, most_new: int | None) -> bool:
        """Returns whether running the steps one at a time, in an order that `precedes` allows, gives the same results.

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
        """Yields each step whose result in the race is none that it gives in this order, with those that it gives."""
        actions = _actions(order)
        for end, step in enumerate(order, 1):
            samples = self._runs.samples_of(actions[:end]) if step.results else {}
            texts = [text for variation, text in samples.items() if variation.stretch <= self._stretch]
            if texts and not any(noise.fits(result, texts) for result in step.results):
                yield step, texts

    def _missing_samples(self, order: Order) -> Iterator[list[Variation]]:
        """Yields, for each difference, the reruns still needed to tell it from noise. With none left, it is real."""
        for step, texts in self.differences(order):
            is_noisy = _subject(step.action) in self._runs.noise
            count = self._samples.if_noisy if is_noisy else self._samples.usual
            # A rerun that ends in another way is not kept, so none could explain a result that does.
            count *= any(noise.ends_alike(text, result) for text in texts for result in step.results)
            wanted = (Variation(self._stretch, n, self._samples.is_fresh and n == 1) for n in range(1, count + 1))
            taken = self._runs.samples_of(_actions(order[: order.index(step) + 1]))
            yield [each for each in wanted if each not in taken]


def _actions(steps: Sequence[SerialStep]) -> Schedule:
    return tuple(step.action for step in steps)


def _subject(action: Action) -> int | None:
    return None if action.kind == LOOK else action.operation
