"""Keeps the tasks that the systematic search has yet to do, in priority queues.

A task is a function that does one small piece of the search, such as taking one move, and that usually adds further
tasks. Within a queue, tasks run in order of depth, then of size, then of arrival. The agenda also remembers the cost at
which each state was reached, so that a state is explored again only if a schedule reaches it more cheaply.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable

from lockfuzz.data.results import DEEPEST
from lockfuzz.strategies.systematic.depth import SWEEP, Cost

Task = Callable[[], None]
PROMISED = ""  # This is the name of the queue for the schedules that use only hazards that the lock must survive.
# This is the name of the queue for the schedules that use two or more hazards that the lock need not survive.
_SEVERAL = "several"


class Agenda:
    """Holds the pending tasks of the systematic search, in several queues.

    One queue is for the schedules that use only hazards that the lock must survive. Every other hazard has a queue of
    its own, so that a hazard with many actions starves no other.
    """

    def __init__(self, promised: frozenset[str]) -> None:
        self._promised = promised
        # Each queue is a heap of (depth, size, serial number, task).
        self._queues: defaultdict[str, list[tuple[int, int, int, Task]]] = defaultdict(list)
        self.tasks = 0  # This counts all tasks that were ever added, including those that have run.
        self._costs: dict[object, list[tuple[Cost, frozenset[str]]]] = {}
        self._ranks: Counter[object] = Counter()
        self.turns: Counter[str] = Counter()  # This counter has the number of turns that each queue has had.
        # This is the depth of the task that was last taken from the main queue, whose schedules use only hazards that
        # the lock must survive.
        self.depth = SWEEP

    def add(self, task: Task, depth: int, hazards: frozenset[str], *, size: int = 0, group: object = None) -> None:
        """Queues a task whose schedule uses these hazards, unless `depth` is greater than the search ever goes.

        Among tasks of one depth, those with the smallest `size` run first. Similar tasks share a `group`, and each
        earlier task of the same group adds 1 to the size, so that the groups take turns. If a group has had no task at
        any lower depth, it tests something new about the lock, so its first task goes to the front of its depth.
        """
        beyond = hazards - self._promised
        queue = _SEVERAL if len(beyond) > 1 else next(iter(beyond), PROMISED)
        if depth <= DEEPEST:
            rank = self._ranks[queue, depth, group] if group else 0
            if group and depth > SWEEP and not any(self._ranks[queue, each, group] for each in range(depth + 1)):
                size = 0
            self._ranks[queue, depth, group] += 1
            depth = max(depth, self.depth) if queue == PROMISED else depth
            self.tasks += 1
            heapq.heappush(self._queues[queue], (depth, size + rank, self.tasks, task))

    def next_depth(self, queue: str) -> int:
        """Returns the depth of the queue's next task, or a depth beyond the deepest if the queue is empty."""
        return self._queues[queue][0][0] if self._queues[queue] else DEEPEST + 1

    def open_queues(self) -> list[str]:
        return [name for name, tasks in self._queues.items() if tasks]

    def next_of_the_limits(self) -> str:
        """Returns the name of the queue to run next, among those for hazards that the lock need not survive.

        The greater the depth of a queue's next task, the fewer turns the queue gets.
        """
        names = sorted(name for name in self.open_queues() if name != PROMISED)
        return min(names, key=lambda name: self.turns[name] * self.next_depth(name) ** 2)

    def pop(self, queue: str) -> Task:
        depth, *_, task = heapq.heappop(self._queues[queue])
        if queue == PROMISED:
            self.depth = depth
        return task

    def is_new(self, key: object, cost: Cost, hazards: frozenset[str]) -> bool:
        """Returns whether the state or piece of work that `key` identifies needs exploring, and if so records it.

        It needs no exploring if an earlier schedule reached it at least as cheaply. That means that no count in the
        earlier cost was greater, and that each hazard which that schedule used is either in `hazards` or one that the
        lock must survive.
        """
        earlier, beyond = self._costs.setdefault(key, []), hazards - self._promised
        if any(other.is_within(cost) and others <= beyond for other, others in earlier):
            return False
        earlier.append((cost, beyond))
        return True
