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

_MOST_PREFIXES = 20_000  # Examining this many incomplete orders takes a fraction of a second.


class TooManyOrders(Exception):
    """There are too many orders to try them all."""


def in_real_time(first: SerialStep, second: SerialStep) -> bool:
    """Is stricter than `in_any_order`, and leaves few orders to try."""
    return first.ended < second.began


def in_any_order(first: SerialStep, second: SerialStep) -> bool:
    """Keeps two steps in order only if, at some moment between them, no operation was running or awaiting a retry."""
    return first.batch < second.batch


def orders_of(steps: Sequence[SerialStep], precedes: Precedes, is_refuted: Callable[[Order], bool]) -> Iterator[Order]:
    """`is_refuted` rules out every order that begins with some steps. It may learn from the orders yielded so far."""
    numbers = count()
    likeliest = tuple(sorted(steps, key=lambda step: step.took_effect))
    # An entry has the departures so far, a key that puts longer orders first, a tie-breaker, the steps chosen and the
    # rest.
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
