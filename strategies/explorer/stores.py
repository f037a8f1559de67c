"""All that the workers share at one moment, which is called a *store*. Equal stores are the same object.

A store is either a state of the model, or *hidden*. It becomes hidden at the first request or action that the model
lacks, and is from then on known only by its past: the last state of the model, and each change since. So an answer from
a hidden store cannot be worked out. It can only be remembered, and at worst each schedule costs a real run.

Workers are told apart by their *slots*, which are small numbers. A set of slots is an integer with a bit for each.
"""

from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import WORKERS
from lockfuzz.oracle.state import Sight
from lockfuzz.strategies.explorer.model import Shared, step
from lockfuzz.strategies.explorer.renaming import atoms_in, is_a_pid, maker_of

VERIFIERS_SLOT = len(WORKERS)
# The *mentions* of a store or a worker are the slots whose atoms or inodes it has. A slot whose PID it has is also in a
# second set, which is shifted by this many bits.
PIDS = 32
ALL_SLOTS = (1 << PIDS) - 1
INODES_OF_A_SLOT = 10**7  # Each worker numbers its own inodes, so that they do not depend on what others have made.


def mentions(atoms: Iterable[str], inodes: Iterable[int]) -> int:
    slots = 0
    for each in atoms:
        slots |= (1 | is_a_pid(each) << PIDS) << maker_of(each)
    for number in inodes:
        slots |= 1 << number // INODES_OF_A_SLOT >> 1
    return slots


class Store:
    __slots__ = ("mentions", "named", "now", "past", "shared", "sight")

    def __init__(self, shared: Shared | None, past: Hashable, named: int, now: int, mentions: int) -> None:
        self.shared = shared  # None if the store is hidden.
        self.past = past
        self.named = named  # The slots that a hidden store tells apart. To it, all other new workers are alike.
        self.now = now
        self.mentions = mentions
        self.sight: Sight | None = None


class Stores:
    def __init__(self) -> None:
        self._all: dict[Hashable, Store] = {}
        self._later: dict[tuple[Store, int], Store] = {}
        self._tidied: dict[tuple[Store, int, int], Store] = {}

    def modelled(self, shared: Shared) -> Store:
        inodes = frozenset(
            (number, each.mode, each.modified, each.changed, each.links, each.content, frozenset(each.entries.items()))
            for number, each in shared.inodes.items()
        )
        tables = frozenset(shared.open_files.items()), frozenset(shared.waits.items()), tuple(shared.lives.items())
        key = shared.now, inodes, shared.locks, tables
        if (store := self._all.get(key)) is None:
            texts = (text for each in shared.inodes.values() for text in (each.content or "", *each.entries))
            slots = mentions("".join(map(atoms_in, texts)), shared.inodes) | lockers(shared)
            store = self._all[key] = Store(shared, None, 0, shared.now, slots)
        return store

    def hidden(self, past: Hashable, named: int, now: int) -> Store:
        if (store := self._all.get(key := (past, named, now))) is None:
            store = self._all[key] = Store(None, past, named, now, named | ALL_SLOTS << PIDS)
        return store

    def frozen(self, store: Store) -> Store:
        """Returns the store as a hidden one."""
        if not store.shared:
            return store
        living = sum({1 << life.worker for life in store.shared.lives.values()})
        return self.hidden(store, (living | store.mentions) & ALL_SLOTS, store.now)

    def changed(self, store: Store, change: Hashable, named: int = 0) -> Store:
        store = self.frozen(store)
        return self.hidden((store, change), store.named | named, store.now)

    def after_a_kill(self, store: Store, slot: int, mark: Hashable) -> Store:
        """`mark` is where the worker last changed a hidden store, if it ever has."""
        if not (shared := store.shared):
            is_named = store.named >> slot & 1
            return self.changed(store, ("killed", mark, is_named and slot + 1)) if is_named or mark else store
        for life in store.shared.lives.values():
            if life.worker == slot and not life.is_over:
                shared = step(shared, slot, Request("exit", process=life.process))[1]
        return store if shared is store.shared else self.modelled(shared)

    def later(self, store: Store, delay: int) -> Store:
        if not delay:
            return store
        if not store.shared:
            return self.hidden(store.past, store.named, store.now + delay)
        if (store, delay) not in self._later:
            self._later[store, delay] = self.modelled(replace(store.shared, now=store.now + delay))
        return self._later[store, delay]

    def tidied(self, store: Store, present: int, known: int) -> Store:
        """Drops what no worker can notice any more. `known` has the slots whose PIDs the present workers know."""
        if not (shared := store.shared):
            return store
        if (tidy := self._tidied.get(key := (store, present, known))) is None:
            present |= lockers(shared)
            known |= present | store.mentions >> PIDS
            lives = {pid: life for pid, life in shared.lives.items() if known >> life.worker & 1}
            files = {key: file for key, file in shared.open_files.items() if present >> key[0] & 1}
            used = {file.inode for file in files.values()}
            inodes = {number: inode for number, inode in shared.inodes.items() if inode.links or number in used}
            tidy = self._tidied[key] = self.modelled(replace(shared, lives=lives, open_files=files, inodes=inodes))
        return tidy


def lockers(shared: Shared) -> int:
    """Returns the slots that have a kernel lock."""
    owners = (each.owner[0] for each in shared.locks)
    slots = {owner[0] if isinstance(owner, tuple) else owner for owner in owners}
    slots.update(slot for (slot, _), file in shared.open_files.items() if file.flock)
    return sum(1 << slot for slot in slots if isinstance(slot, int))
