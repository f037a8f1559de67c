"""What the systematic search has yet to do, in order."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable

from lockfuzz.data.results import DEEPEST
from lockfuzz.strategies.systematic.depth import SWEEP, Cost

Task = Callable[[], None]
PROMISED = ""  # The name of the queue whose schedules use only promised hazards.
_SEVERAL = "several"


class Agenda:
    """Each hazard that is not promised has a queue of its own, so that one with many actions starves no other."""

    def __init__(self, promised: frozenset[str]) -> None:
        self._promised = promised
        self._queues: defaultdict[str, list[tuple[int, int, int, Task]]] = defaultdict(list)
        self.tasks = 0  # All that were ever added.
        self._costs: dict[object, list[tuple[Cost, frozenset[str]]]] = {}
        self._ranks: Counter[object] = Counter()
        self.turns: Counter[str] = Counter()  # By queue.
        self.depth = SWEEP  # That of the latest promised task.

    def add(self, task: Task, depth: int, hazards: frozenset[str], *, size: int = 0, sort: object = None) -> None:
        """Within one depth the smallest tasks come first. Each earlier task of the same `sort` adds 1 to the size.

        A sort that no shallower depth has had is something new about the lock, so its first task goes to the front.
        """
        beyond = hazards - self._promised
        queue = _SEVERAL if len(beyond) > 1 else next(iter(beyond), PROMISED)
        if depth <= DEEPEST:
            rank = self._ranks[queue, depth, sort] if sort else 0
            if sort and depth > SWEEP and not any(self._ranks[queue, each, sort] for each in range(depth + 1)):
                size = 0
            self._ranks[queue, depth, sort] += 1
            depth = max(depth, self.depth) if queue == PROMISED else depth
            self.tasks += 1
            heapq.heappush(self._queues[queue], (depth, size + rank, self.tasks, task))

    def next_depth(self, queue: str) -> int:
        return self._queues[queue][0][0] if self._queues[queue] else DEEPEST + 1

    def open_queues(self) -> list[str]:
        return [name for name, tasks in self._queues.items() if tasks]

    def next_of_the_limits(self) -> str:
        """The deeper a queue has got, the fewer turns it gets."""
        names = sorted(name for name in self.open_queues() if name != PROMISED)
        return min(names, key=lambda name: self.turns[name] * self.next_depth(name) ** 2)

    def pop(self, queue: str) -> Task:
        depth, *_, task = heapq.heappop(self._queues[queue])
        if queue == PROMISED:
            self.depth = depth
        return task

    def is_new(self, key: object, cost: Cost, hazards: frozenset[str]) -> bool:
        """Whether nothing with this key came before at the same cost or less. If so, it has come now."""
        earlier, beyond = self._costs.setdefault(key, []), hazards - self._promised
        if any(other.is_within(cost) and others <= beyond for other, others in earlier):
            return False
        earlier.append((cost, beyond))
        return True
