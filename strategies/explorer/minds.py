"""All that one worker knows, which is called its *mind*, and how that changes as it goes through its tree."""

import os
from collections.abc import Hashable
from sys import intern
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from lockfuzz.data.exchange import OK, Answer, Request
from lockfuzz.strategies.explorer import model
from lockfuzz.strategies.explorer.renaming import MOST_ATOMS, atom, atoms_in, is_a_pid, maker_of, number_of, placeholder
from lockfuzz.strategies.explorer.stores import Store, Stores, lockers, mentions
from lockfuzz.strategies.explorer.tree import SLEEP, Fact, Node, Tree
from lockfuzz.world.record.trace import SLEEPS

# These requests have no answer, and change nothing that workers share.
_TOLD_NOTHING = frozenset(("reply", "death", "lost session", "verdict", "thread", "log", "nothing", SLEEP))
_UNNOTICED = frozenset(("fsync", "share", "log"))
_CLOSES = ("close", "dup", "exit")


class Mind(Struct, frozen=True, cache_hash=True, gc=False):
    slot: int
    node: Node
    made: int  # The number of its next new inode.
    atoms: str = ""  # The atoms that it has met, in order.
    inodes: tuple[int, ...] = ()
    mentions: int = 0
    time: int | None = None  # When it last knew the time.
    mark: Node | None = None  # Where it last changed a hidden store.
    helpers: int = 0  # How many of its processes would outlive a crash.
    is_paused: bool = False


class Stop(NamedTuple):
    """The end of a worker's turn, at a pause or at rest."""

    mind: Mind
    store: Store
    facts: tuple[Fact, ...]


class Names:
    """Translates between the model and a worker's tree, which numbers atoms and inodes in the order of meeting them."""

    def __init__(self, mind: Mind) -> None:
        self._slot, self.atoms, self.inodes = mind.slot, mind.atoms, mind.inodes

    def own_atom(self, *, is_a_pid: bool) -> str:
        self.atoms += atom(self._slot, len(self.atoms), is_a_pid=is_a_pid)
        return self.atoms[-1]

    def with_placeholders(self, text: str) -> str:
        for each in atoms_in(text):
            if each not in self.atoms:
                self.atoms += each
            text = text.replace(each, placeholder(self.atoms.index(each)))
        return intern(text)

    def in_the_tree(self, answer: Answer) -> Answer:
        if status := answer.status:
            if status.inode not in self.inodes:
                self.inodes += (status.inode,)
            return Answer(status=status._replace(inode=self.inodes.index(status.inode)))
        return replace(answer, data=self.with_placeholders(answer.data)) if answer.data else answer

    def in_the_model(self, request: Request) -> Request:
        """Replaces a request's placeholders with atoms, and makes up those that are new."""
        path, data = request.path, request.data
        found = atoms_in(path) + atoms_in(data)
        for each in found:
            while number_of(each) >= len(self.atoms):
                self.own_atom(is_a_pid=request.name == "begin")
            path, data = (text.replace(each, self.atoms[number_of(each)]) for text in (path, data))
        return replace(request, path=path, data=intern(data)) if found else request


class Cursor:
    """One worker during one turn, in which it alone moves."""

    def __init__(self, tree: Tree, stores: Stores, mind: Mind, store: Store) -> None:
        self._tree, self._stores, self._mind, self._began = tree, stores, mind, store.now
        self.node, self.names = mind.node, Names(mind)
        self._time, self._mark, self._helpers, self._made = mind.time, mind.mark, mind.helpers, mind.made
        self._store: Store | None = store  # None while the model's state has moved on from it.
        self.shared = store.shared and replace(store.shared, made=mind.made)
        self.now = store.now
        self.facts: dict[Fact, None] = {}
        self.answer = OK  # The model's latest answer.
        self.was_noticed = False  # Whether another worker could tell when the latest request was made.
        self._named: int | None = None  # The slot of the worker that the latest reply names.
        self._has_written = False

    @property
    def store(self) -> Store:
        if self._store is None:
            assert self.shared
            self._store = self._stores.modelled(self.shared)
        return self._store

    def stop(self, *, is_paused: bool = False) -> Stop:
        mind, facts, atoms, inodes = self._mind, tuple(self.facts), self.names.atoms, self.names.inodes
        if is_paused:
            facts += (Fact("reply", "paused", self.node.site.thread if self.node.site else 0),)
        is_same = atoms is mind.atoms and inodes is mind.inodes
        slots = (mind.mentions if is_same else mentions(atoms, inodes)) | 1 << mind.slot
        time = mind.time if self.node is mind.node else self._time
        known = atoms, inodes, slots, time, self._mark, self._helpers
        return Stop(Mind(mind.slot, self.node, self._made, *known, is_paused), self.store, facts)

    def set_going(self, cause: Hashable) -> Hashable:
        """Returns the label of the edge by which the worker leaves its rest.

        A worker with sleeping threads may have woken in between without making a request, so it knows the time.
        """
        elapsed = self._elapsed() if self.node.flags & SLEEPS else None
        return (cause, elapsed) if self.shared else (cause, elapsed, self._view())

    def ask(self) -> Hashable:
        """Makes the request at the node, and returns the label of the edge that it takes."""
        request = self.node.request
        assert request
        is_a_plain_seek = request.name == "seek" and request.flags != os.SEEK_END
        self.was_noticed = not (request.name in _UNNOTICED or is_a_plain_seek or self.node.is_private)
        if request.name == "clock":
            return self._elapsed(), request.flags and (self.now if self.shared else self._view())
        if request.name == SLEEP:
            self._store = self._stores.later(self.store, request.size)
            self.now, self.shared = self._store.now, self.shared and replace(self.shared, now=self._store.now)
        if request.name in _TOLD_NOTHING:
            if request.name == "reply" and self.shared and request.data:
                named = self.names.in_the_model(request).data[0]
                self._named = maker_of(named) if is_a_pid(named) else -1
            self.answer = OK
            return None
        self._helpers += (request.name == "begin") - (request.name == "exit")
        if before := self.shared:
            try:
                return self._ask_the_model(before, request)
            except model.Opaque:
                self._store, self.shared = self._stores.frozen(self.store), None
        return self._view()

    def go_to(self, child: Node) -> None:
        request, self.node = self.node.request, child
        for fact in child.facts:
            if self.shared and request and request.creates and fact.kind != "fault":
                # An `open` has the same answer whether or not it has made its file, so only the model can tell.
                fact = replace(fact, kind="write" if self._has_written else "open")
            if self._named is not None or self.now != self._began:
                fact, self._named = replace(fact, names=self._named, delay=self.now - self._began), None
            self.facts[fact] = None
        if self.shared or not (child.changes and request):
            return
        # A worker that has changed nothing has no lock that closing a file could release.
        if request.name not in _CLOSES or self._mark or self.store.named >> self._mind.slot & 1:
            self._store, self._mark = self._stores.changed(self.store, child), child

    @property
    def has_a_kernel_lock(self) -> bool:
        return bool(self.shared and lockers(self.shared) >> self._mind.slot & 1)

    def _elapsed(self) -> int | None:
        before, self._time = self._time, self.now
        return None if before is None else self.now - before

    def _view(self) -> Hashable:
        """Returns all that decides a hidden store's answer, apart from the worker's node."""
        store, slot = self.store, self._mind.slot
        return (store, slot, self._mind.atoms, self._mind.inodes) if store.named >> slot & 1 else store

    def _ask_the_model(self, before: model.Shared, request: Request) -> Answer:
        if request.name in self._tree.wrong_answers or len(self.names.atoms) >= MOST_ATOMS // 2:
            raise model.Opaque(request.name)
        answer, after = model.step(before, self._mind.slot, self.names.in_the_model(request))
        self._has_written = after.inodes is not before.inodes
        if after is not before:
            self.shared, self._store, self._made = after, None, after.made
        if request.name == "close":
            self.was_noticed = (
                after.locks != before.locks or before.open_files[self._mind.slot, request.handle].flock > 0
            )
        self.answer = answer
        return self.names.in_the_tree(answer)
