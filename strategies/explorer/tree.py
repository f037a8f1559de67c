"""What a process does, for each answer that it has had.

A node is the worker's next request, and an edge is an answer. A worker at rest "asks" to be set going, so an order, a
signal and the end of a sleep are edges too. A pause is none, because a process cannot tell that it was paused, except
by reading the clock, which is a request of its own.

Which of the waiting or sleeping workers the supervisor wakes next, and when, depends only on where each is in its tree.
So that is learned as well, as a tree of *plans*.
"""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct

from lockfuzz.data.exchange import Request
from lockfuzz.strategies.explorer.renaming import Vocabulary

# Readings of the monotonic clock, which tells only how much time has passed since the last, and of the wall clock.
CLOCKS = Request("clock"), Request("clock", flags=1)
SLEEP = "sleep"  # The name of a request for `size` nanoseconds to pass, in which no other worker moves.
AT_REST = ("rest", "gone")


class Unknown(Exception):
    """No real run has shown yet what happens next."""


class Site(NamedTuple):
    """Where in its call a request is, as a pause or a fault names it."""

    name: str
    nth: int
    thread: int


class Fact(Struct, frozen=True, cache_hash=True, gc=False):
    """Something that a worker does and that the oracle cares about."""

    kind: str  # "write", "open", "fault", "reply", "death", "lost session" or "complaint".
    text: str = ""  # A write's file, a fault's name, or a reply's status.
    thread: int = 0
    number: int = 0  # Whether a system call is in a call, a reply's count of descriptors, or an exit status.
    is_faulted: bool = False  # For a death, whether it was unexpected.
    is_granted: bool = False
    result: str = ""
    names: int | None = None  # The slot of the worker that a refusal names.
    delay: int = 0  # Nanoseconds since the worker's turn began.


class Node:
    __slots__ = ("changes", "edges", "facts", "flags", "is_a_point", "is_private", "request", "site", "witness")

    def __init__(self) -> None:
        self.request: Request | None = None  # None until a worker has been seen to go on from here.
        self.edges: dict[Hashable, Node] = {}
        self.site: Site | None = None
        self.is_a_point = self.is_private = False
        self.flags = 0  # SLEEPS and IS_WAITING, for a worker that stops here.
        self.witness: Witness | None = None
        # These two are about the request that led here.
        self.facts: tuple[Fact, ...] = ()
        self.changes = False


class Witness(NamedTuple):
    """The worker that was first seen at a node or in a plan."""

    seed: int
    is_foreign: bool  # True if another job ran it.
    tokens: tuple[str, ...] = ()


class Plan(NamedTuple):
    """After `delay` nanoseconds, the supervisor sets one of a group of workers going, or else the step ends."""

    delay: int
    member: int | None
    cause: str
    edges: "dict[Hashable, Plan]"  # The key is the node at which the member stops, and whether it is paused there.
    witness: Witness


class Tree:
    def __init__(self) -> None:
        self.vocabulary = Vocabulary()
        # Workers are taken to be alike once their PIDs and tokens are renamed, until two are seen to act on their
        # random numbers. From then on, each worker's number is its first edge.
        self.are_alike = True
        self.digits = 0  # The length of the latest PIDs.
        self.remembers = False  # True once a worker has acted between two of its tries.
        self.wrong_answers: set[str] = set()  # The names of the requests about which the model has been wrong.
        self.answers_compared = 0
        self.trusts_other_jobs = True
        # Where a worker has come up with some text. Only a second worker there can show whether it has a token.
        self.writers: set[Hashable] = set()
        self.has_a_new_writer = False
        self.clear()

    def tell_workers_apart(self) -> None:
        self.are_alike, self.vocabulary = False, Vocabulary(self.vocabulary.has_pids)

    def clear(self) -> None:
        self.root = Node()
        self.varies = False  # True once a process has differed by itself.
        self.plans: dict[Hashable, Plan] = {}
        self.idle_actions: set[Hashable] = set()  # Actions that had nothing to act on, each with its store.
        self.judged: set[Hashable] = set()  # The ends of races that a real run has compared with the serial orders.
