"""Keeps all that the real runs of one target have shown, and learns from them again when that has become void."""

from dataclasses import replace

from lockfuzz.data.target import Traits
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.explorer import model
from lockfuzz.strategies.explorer.comparison import Corrected
from lockfuzz.strategies.explorer.follower import Follower
from lockfuzz.strategies.explorer.renaming import Lesson
from lockfuzz.strategies.explorer.steps import Memory, Mode
from lockfuzz.strategies.explorer.stores import Store, Stores
from lockfuzz.strategies.explorer.tree import Tree
from lockfuzz.strategies.explorer.turns import Run
from lockfuzz.world.record.trace import Snapshot

# The first runs are kept, up to this many requests in all, so that a lesson does not cost what they have shown.
_MOST_KEPT = 20_000
_MOST_LESSONS = 20  # A target whose tokens still surprise after this many lessons has some that cannot be renamed.


class Knowledge:
    def __init__(self, traits: Traits) -> None:
        self.tree = Tree()
        self.tree.are_alike = not model_of(traits).tells_names
        self.memory = Memory(traits, self.tree)
        self.lessons = 0  # Counts the times that all which was worked out in memory has become void.
        self.corrections = 0  # Counts those, and the times that only a part has.
        self.gaps = 0  # Counts the steps that did not repeat, so that what follows them was not tried.
        self.latest: Run | None = None  # This job's own.
        self._start: tuple[Stores, int, Snapshot, Store] | None = None
        self._kept: list[Run] = []
        self._requests_kept = 0
        self._follower: Follower | None = None

    def use(self, traits: Traits) -> None:
        if traits != self.memory.traits:
            self.memory, self._follower = Memory(traits, self.tree, self.memory.stores), None
            self.lessons, self.corrections = self.lessons + 1, self.corrections + 1

    def _start_of(self, run: Run) -> Store:
        stores = self.memory.stores
        if not run.start:
            return stores.hidden("ticking", 0, 0)
        if self._start is None or self._start[:3] != (stores, run.origin, run.start):
            self._start = stores, run.origin, run.start, stores.modelled(model.start(run.start, run.origin))
        return self._start[3]

    def first_store(self, mode: Mode) -> Store:
        assert self.latest
        return self._start_of(replace(self.latest, start=None) if mode.ticks else self.latest)

    def add(self, run: Run, kind: type[Follower] = Follower) -> Follower:
        """Learns from a run, or from its continuation."""
        if not (run.is_foreign or run.is_random or run.mode.ticks):
            if self.latest and self.latest.start != run.start:
                self.lessons, self.corrections = self.lessons + (not run.start), self.corrections + 1
            self.latest = run
        earlier: list[Run] = []
        while True:
            try:
                while earlier:
                    Follower(self.memory, earlier[0], self._start_of(earlier[0])).go_on()
                    earlier.pop(0)
                if not self._follower or self._follower.run is not run:
                    self._follower = kind(self.memory, run, self._start_of(run))
                self._follower.go_on()
                return self._follower
            except Lesson:
                self._start_afresh()
                earlier = [each for each in self._kept if each is not run]
            except Corrected:
                self.memory.walks.clear()
            self._follower, self.corrections = None, self.corrections + 1

    def keep(self, run: Run) -> None:
        if self._requests_kept < _MOST_KEPT:
            self._kept.append(run)
            turns = (turn for step in run.steps for some in (step.turns or {}).values() for turn in some)
            self._requests_kept += sum(len(turn.items) for turn in turns)

    def _start_afresh(self) -> None:
        tree = self.tree
        tree.clear()
        self.memory, self.lessons, self.gaps = Memory(self.memory.traits, tree), self.lessons + 1, 0
        if self.lessons >= _MOST_LESSONS and tree.are_alike:
            tree.tell_workers_apart()
