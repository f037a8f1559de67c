"""Lists the orders in which the steps of a race could have run one at a time, the likeliest first.

The likeliest order is that of the operations' last writes, without the optional steps. The others follow by how often
they depart from it, as in limited discrepancy search (Harvey and Ginsberg, 1995).
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from lockfuzz.oracle.journal import SerialStep

Order = tuple[SerialStep, ...]
Precedes = Callable[[SerialStep, SerialStep], bool]

_MOST_BEGINNINGS = 20_000  # So many beginnings of orders are looked at, which takes a fraction of a second.


class TooManyOrders(Exception):
    """The list was broken off."""


def in_real_time(first: SerialStep, second: SerialStep) -> bool:
    """With this rule, an operation that ended before another began stays before it. Few orders are left."""
    return first.ended < second.began


def in_any_order(first: SerialStep, second: SerialStep) -> bool:
    """With this rule, only a moment at which nothing was under way keeps two steps in their order."""
    return first.batch < second.batch


def orders_of(steps: Sequence[SerialStep], precedes: Precedes, is_refuted: Callable[[Order], bool]) -> Iterator[Order]:
    """`is_refuted` is asked about the beginning of an order, and may learn between one order and the next."""
    numbers = count()
    likeliest = tuple(sorted(steps, key=lambda step: step.took_effect))
    heap: list[tuple[int, int, int, Order, Order]] = [(0, 0, next(numbers), (), likeliest)]
    for _ in range(_MOST_BEGINNINGS):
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
