"""Lists the orders in which the steps of a race could have run one at a time, the likeliest first.

The likeliest order sorts the operations by their last writes, and leaves out the optional steps. The other orders are
sorted by how often they depart from that one, as in limited discrepancy search (Harvey and Ginsberg, 1995).
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from lockfuzz.oracle.journal import SerialStep

Order = tuple[SerialStep, ...]
Precedes = Callable[[SerialStep, SerialStep], bool]

# At most this many partial orders are examined for one race, which takes a fraction of a second.
_MOST_PREFIXES = 20_000


class TooManyOrders(Exception):
    """Signals that there were too many serial orders to try them all."""


def in_real_time(first: SerialStep, second: SerialStep) -> bool:
    """Returns whether `first` must precede `second` under the strict rule: `first` ended before `second` began.

    This rule leaves few orders to try.
    """
    return first.ended < second.began


def in_any_order(first: SerialStep, second: SerialStep) -> bool:
    """Returns whether `first` must precede `second` under the loose rule.

    Two steps keep their order only if there was a moment between them at which nothing was under way.
    """
    return first.batch < second.batch


def orders_of(steps: Sequence[SerialStep], precedes: Precedes, is_refuted: Callable[[Order], bool]) -> Iterator[Order]:
    """Yields the serial orders of the steps that respect `precedes`, the likeliest first.

    `is_refuted` is called with a prefix of an order, and rules out every order that begins that way. Its answers may
    change between one order and the next, as the caller learns from serial runs.
    """
    numbers = count()
    likeliest = tuple(sorted(steps, key=lambda step: step.took_effect))
    # Each entry holds the number of departures from the likeliest order, a key that puts longer prefixes first, a
    # counter that breaks ties, the prefix itself, and the steps that are left.
    heap: list[tuple[int, int, int, Order, Order]] = [(0, 0, next(numbers), (), likeliest)]
    for _ in range(_MOST_PREFIXES):
        if not heap:
            return
        departures, _, _, order, left = heapq.heappop(heap)
        if is_refuted(order):
            continue
        required = [step for step in left if not step.is_optional]
        if not required:
            yield order
            continue
        ready = [step for step in left if not any(precedes(other, step) for other in required)]
        usual = next(step for step in ready if not step.is_optional)
        for step in ready:
            rest = tuple(other for other in left if other is not step and not precedes(other, step))
            heapq.heappush(heap, (departures + (step is not usual), -len(order), next(numbers), (*order, step), rest))
    raise TooManyOrders
