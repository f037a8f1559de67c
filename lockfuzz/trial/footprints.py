"""Says which calls of two workers *conflict*, which means that their order could make a difference to either.

A call's *footprint* has what it looks at and what it changes. Two calls conflict if one changes what the other looks
at. A pause can be moved past a call that conflicts with nothing that runs during the pause, and each worker is still
told the same. That is the idea of dynamic partial-order reduction (Flanagan and Godefroid, POPL 2005).

A worker could still tell the difference from the clock, or from the times or size that `stat` gives for a folder.
"""

import os
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from lockfuzz.data.exchange import CHANGE_ATTRIBUTES, CHANGE_CONTENT
from lockfuzz.data.history import Syscall
from lockfuzz.world.intercept.table import TELL_MORE
from lockfuzz.world.record.trace import LOST, Happening, How, TracedStep

# A footprint has paths, for names in folders, paths with a slash at the end, for the lists of names in folders, and
# numbers, for the contents of inodes. It may also have these, and a `_Locks` for an inode.
_ALL_LOCKS, _TIME = "any kernel lock", "the time"
ELSEWHERE = "servers, sockets and processes"
_KEEP_THE_NAMES = CHANGE_CONTENT | CHANGE_ATTRIBUTES


class _Locks(NamedTuple):
    inode: int


class Access(NamedTuple):
    worker: str
    looks: tuple[Hashable, ...]
    changes: tuple[Hashable, ...]
    point: Syscall | None = None  # Set if a schedule can pause before it.

    @property
    def outlasts_a_kill(self) -> bool:
        """Says whether it changes more than a kernel lock, which a kill would release."""
        return any(each != _ALL_LOCKS and not isinstance(each, _Locks) for each in self.changes)


class Footprint:
    def __init__(self, accesses: Iterable[Access]) -> None:
        self.looks: set[Hashable] = {_TIME}
        self.changes: set[Hashable] = set()
        for each in accesses:
            self.looks.update(each.looks)
            self.changes.update(each.changes)

    def notices(self, access: Access) -> bool:
        return not self.looks.isdisjoint(access.changes)

    def conflicts_with(self, access: Access) -> bool:
        return self.notices(access) or not self.changes.isdisjoint(access.looks)


def accesses_in(steps: Iterable[TracedStep]) -> Iterator[Access]:
    previous = ""
    for entry in (entry for step in steps for entry in step.entries):
        # After some calls the trace only says that it lacks their answers, which changes nothing.
        if not (entry.request is LOST and previous in TELL_MORE) and (access := _access(entry)):
            yield access
        previous = entry.request.name


def _access(entry: Happening) -> Access | None:
    fact, request = entry.fact, entry.request
    if isinstance(fact, Syscall):
        return Access(entry.worker, *footprint_of(fact), fact if entry.how is How.ASKS and fact.nth else None)
    if entry.how is How.WAKES:
        return Access(entry.worker, (), (_TIME,))
    if entry.how is How.ASKS and (request is LOST or request.name in ("exit", "close")):
        return Access(entry.worker, (ELSEWHERE,) * (request is LOST), (ELSEWHERE, _ALL_LOCKS))
    return None


def footprint_of(call: Syscall) -> tuple[tuple[Hashable, ...], tuple[Hashable, ...]]:
    """Returns what the call looks at, and what it changes. Whatever it overwrites is in both."""
    request, paths = call.request, call.paths
    if not paths:
        only_looks = request.flags if call.name == "send" else call.name == "kill" and not request.flags
        only_looks |= call.file.startswith("/proc/")
        return ((), ()) if call.is_private else ((ELSEWHERE,), () if only_looks else (ELSEWHERE,))
    if request.is_about_a_lock:
        return (_Locks(call.inode), _ALL_LOCKS), (_Locks(call.inode),)
    if call.name in ("close", "dup", "fsync"):
        return (), () if call.name == "fsync" else (_Locks(call.inode),)
    looks: tuple[Hashable, ...] = (call.inode,) * bool(call.inode)
    if request.path or call.name == "stat":  # An open file's count of links tells whether it still has its name.
        looks += tuple(name for path in paths for name in names_on_the_way(path))
    if call.name in ("listdir", "rmdir", "rename"):
        looks += (f"{paths[0]}/", f"{paths[1]}/")
    if not call.writes or call.name in _KEEP_THE_NAMES:
        return looks, (call.inode,) * call.writes
    named = changed_names(call)
    return looks, (call.inode, *named, *map(listing_with, named))


def changed_names(call: Syscall) -> tuple[str, ...]:
    """Returns the paths at which the call has made, removed or replaced a name, or may have."""
    if not call.writes or call.name in _KEEP_THE_NAMES:
        return ()
    return call.paths[:2] if call.name == "rename" else call.paths[1:2]


def listing_with(path: str) -> str:
    """Returns what stands for the list of names in the path's folder."""
    return f"{os.path.dirname(path) or '.'}/"


@lru_cache(maxsize=1024)
def names_on_the_way(path: str) -> tuple[str, ...]:
    folder = os.path.dirname(path)
    return (*names_on_the_way(folder), path) if folder != path else ()
