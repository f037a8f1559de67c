"""Tells which files of a race are temporary, so that one which is left behind is no difference.

A name is temporary if some call has made a file of that name and then removed or renamed it. The sandbox writes a star
for most random parts of a name. Where it misses one, a file is temporary if its name has the same form, no other call
has used it, and it was either made as random names are or its maker was cut short.
"""

from collections import defaultdict
from collections.abc import Iterable

from lockfuzz.data.history import File, Syscall
from lockfuzz.data.names import stable_name

_REMOVALS = ("unlink", "rmdir", "rename")


class Temporaries:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self._made: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)  # By the worker whose call is under way.
        self._suspects: set[tuple[str, int]] = set()

    def add(self, syscall: Syscall) -> None:
        file, own = (syscall.file, syscall.inode), self._made[syscall.worker]
        if syscall.writes and (syscall.name in ("mkdir", "symlink") or "O_CREAT" in syscall.detail):
            own.add(file)
            if syscall.name == "mkdir" or "O_EXCL" in syscall.detail:
                self._suspects.add(file)
        elif file not in own and syscall.name != "stat":
            self._suspects.discard(file)
        elif syscall.writes and syscall.name in _REMOVALS:
            self.names.add(syscall.file)

    def note_end(self, worker: str, *, is_cut_short: bool) -> None:
        made = self._made.pop(worker, set())
        if is_cut_short:
            self._suspects |= made

    def among(self, files: Iterable[File]) -> list[frozenset[int]]:
        """The inodes of those with a temporary name, and then also of those that are temporary by their form."""
        forms, sure, likely = set(map(stable_name, self.names)), set(), set()
        for each in files:
            if each.name in self.names:
                sure.add(each.inode)
            elif (each.name, each.inode) in self._suspects and stable_name(each.name) in forms:
                likely.add(each.inode)
        return [each for each in dict.fromkeys(map(frozenset, (sure, sure | likely))) if each]
