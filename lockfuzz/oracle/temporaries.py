"""Tells which files of a race are temporary, so that one which is left behind is no difference.

A name is temporary if some call has made a file of that name and then removed or renamed it. Since such names are often
random, a name of the same form counts too, if that file looks as if it had a random name or its maker was cut short.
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
        if not syscall.writes:
            return
        file = syscall.file, syscall.inode
        if syscall.name in ("mkdir", "symlink") or "O_CREAT" in syscall.detail:
            self._made[syscall.worker].add(file)
            if syscall.name == "mkdir" or "O_EXCL" in syscall.detail or "*" in syscall.file:
                self._suspects.add(file)
        elif syscall.name in _REMOVALS and file in self._made[syscall.worker]:
            self.names.add(syscall.file)

    def note_end(self, worker: str, *, is_cut_short: bool) -> None:
        made = self._made.pop(worker, set())
        if is_cut_short:
            self._suspects |= made

    def among(self, files: Iterable[File]) -> set[int]:
        """The inodes of those that still have the temporary name with which they were made."""
        forms = set(map(stable_name, self.names))
        return {
            each.inode
            for each in files
            if (each.name, each.inode) in self._suspects and stable_name(each.name) in forms
        }
