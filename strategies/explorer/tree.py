"""What a process does, for each answer that it has had.

A node is the worker's next request, and an edge is an answer, together with the time that has passed since the last.
A worker at rest "asks" to be set going, so an order, a signal and the end of a sleep are edges too. A pause is none,
because a process cannot tell that it was paused, except by the time.

The tree starts by assuming that all workers are alike once their atoms are renamed. Where two differ, it tries in turn:

1. that they have come up with a new shape of token;
2. that they depend on their random numbers or their time of birth, which then become the first edge;
3. that the process differs by itself, as racing threads do. Such a node is marked, and nothing is predicted past it.

The first two change what the nodes mean, so they raise `Lesson`, and the tree is grown again.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar, cast

from lockfuzz.data.exchange import Request
from lockfuzz.strategies.explorer.renaming import Lesson, Vocabulary
from lockfuzz.world.trace import Shown, Sleeper

MOST_BYTES = 50 * 2**20  # A tree of about this size is still compared with each run, but grows no more.
_BYTES_OF_A_NODE = 500
# A target whose tokens still surprise after this many lessons has some that cannot be renamed.
_MOST_LESSONS = 20


Edge = tuple[int, Hashable]
Value = TypeVar("Value")


class Birth(NamedTuple):
    """All that tells one new worker from another."""

    number: int  # Seeds its random numbers.
    time: int
    digits: int  # The length of its PID.


class Node:
    __slots__ = ("birth", "edges", "is_erratic", "request", "shown", "sleepers")

    def __init__(self, birth: Birth) -> None:
        self.birth = birth  # Of the worker that first came here.
        self.request: Request | None = None  # None until a worker has been seen to go on from here.
        self.shown: Shown | None = None
        self.sleepers: tuple[Sleeper, ...] = ()
        self.edges: dict[Edge, Node] = {}
        self.is_erratic = False


class Tree:
    def __init__(self) -> None:
        self.vocabulary = Vocabulary()
        self.are_alike = True
        self.has_erratic_sleeps = False  # As a runtime's garbage collector has. Its sleeps are then left out.
        self.lessons = 0
        # Two requests that one process has made after the same answers, if any has.
        self.variation: tuple[Request, Request] | None = None
        self.clear()

    def clear(self) -> None:
        self.root = Node(Birth(0, 0, 0))
        self.size = self._bytes = 0
        self._kept: dict[Any, Any] = {}
        # The number of the only worker that has made each request, or 0 once there are two.
        self._askers: dict[tuple[Request, tuple[Sleeper, ...]], int] = {}

    def first_edge(self, birth: Birth) -> Edge:
        return birth.digits * self.vocabulary.has_pids, None if self.are_alike else birth[:2]

    def grow(self, node: Node, edge: Edge, birth: Birth) -> Node | None:
        """Returns the node to which the edge leads, which is added if it is new. Returns None if the tree is full."""
        if (child := node.edges.get(edge)) is None and self._bytes < MOST_BYTES:
            passed, cause = edge
            child = node.edges[passed, self._once(cause)] = Node(birth)
            self.size, self._bytes = self.size + 1, self._bytes + _BYTES_OF_A_NODE
        return child

    def meet(
        self, node: Node, birth: Birth, request: Request, shown: Shown | None, sleepers: tuple[Sleeper, ...]
    ) -> bool:
        """Compares what a worker does at a node with what others did there. Returns whether it can be followed on."""
        sleepers = () if self.has_erratic_sleeps else sleepers
        if node.request is None:
            node.request, node.shown, node.sleepers, node.birth = self._once(request), shown, sleepers, birth
        elif node.is_erratic:
            return False
        elif node.request != request:
            if self.lessons < _MOST_LESSONS:
                self.vocabulary.learn_from(node.request, request)
            self._tell_apart(node.birth, birth)
            node.is_erratic = True
            return False
        elif node.sleepers != sleepers:
            self._tell_apart(node.birth, birth)
            self.has_erratic_sleeps, self.are_alike, self.lessons = True, True, 0
            raise Lesson
        if self._askers.setdefault((node.request, sleepers), birth.number) not in (0, birth.number):
            self._askers[node.request, sleepers] = 0
        return True

    def is_sure_of(self, node: Node, birth: Birth) -> bool:
        """Returns whether the node says what this worker does. One other worker's request may have its token in it."""
        if node.request is None or node.is_erratic:
            return False
        return not self.are_alike or self._askers[node.request, node.sleepers] in (0, birth.number)

    def note_a_lesson(self) -> None:
        """Forgets all nodes, and gives up renaming tokens if the lessons show no sign of ending."""
        self.lessons += 1
        if self.lessons == _MOST_LESSONS:
            self.are_alike, self.vocabulary = False, Vocabulary(self.vocabulary.has_pids)
        self.variation = None
        self.clear()

    def _once(self, value: Value) -> Value:
        """Returns the one copy that the tree keeps of a request or an answer, however many nodes have its bytes."""
        if value not in self._kept:
            self._kept[value] = value
            self._bytes += 2 * len(getattr(value, "data", ""))
        return cast(Value, self._kept[value])

    def _tell_apart(self, first: Birth, second: Birth) -> None:
        if self.are_alike and first[:2] != second[:2]:
            self.are_alike, self.vocabulary = False, Vocabulary(self.vocabulary.has_pids)
            raise Lesson
