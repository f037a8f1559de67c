"""Lists the orders in which concurrent operations could have run one at a time, the likeliest first.

The likeliest order sorts the operations by their last writes, and leaves out the steps that may have had no effect,
such as killed operations. The other orders are sorted by how often they depart from that one, as in limited discrepancy
search (Harvey and Ginsberg, 1995).
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from lockfuzz.oracle.journal import SerialStep

Order = tuple[SerialStep, ...]
Precedes = Callable[[SerialStep, SerialStep], bool]

# The search for a one-at-a-time order of a schedule's operations gives up after examining this many incomplete orders,
# which takes a fraction of a second.
_MOST_PREFIXES = 20_000


class TooManyOrders(Exception):
    """Signals that there are too many one-at-a-time orders of the operations to try them all."""


def in_real_time(first: SerialStep, second: SerialStep) -> bool:
    """Returns whether `first` ended before `second` began, and so must come first when they are replayed.

    This is stricter than `in_any_order`, and leaves few orders to try.
    """
    return first.ended < second.began


def in_any_order(first: SerialStep, second: SerialStep) -> bool:
    """Returns whether `first` must come before `second` when they are replayed one at a time.

    It must only if there was a moment between them at which no operation was running or awaiting a retry. This allows
    more orders than `in_real_time` does.
    """
    return first.batch < second.batch


def orders_of(steps: Sequence[SerialStep], precedes: Precedes, is_refuted: Callable[[Order], bool]) -> Iterator[Order]:
    """Yields the orders in which the steps could run one at a time without violating `precedes`, the likeliest first.

    `is_refuted` is called with the first steps of an order, and returns True to rule out every order that begins that
    way. Its answers may change from one order to the next, as the caller learns from running them.
    """
    numbers = count()
    likeliest = tuple(sorted(steps, key=lambda step: step.took_effect))
    # Each entry is an incomplete order. It holds how often that order departs from the likeliest one, a key that puts
    # longer orders first, a counter that breaks ties, the steps chosen so far, and the steps that are left.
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
