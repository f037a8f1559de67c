"""Works out which files are temporary, so that `lockfuzz race` does not take a leftover one for a wrong result.

A name is temporary if some call has created a file of that name and then removed or renamed it. That covers most random
names, because the sandbox replaces their random parts with a star.

If the sandbox misses a random part, a file still counts as temporary when three things are true. Its name matches a
temporary name, apart from the parts that could be random. No call but its creator has used the file. And either it was
created exclusively (by `mkdir` or with O_EXCL), as files with random names are, or the call that created it was cut
short.
"""

from collections import defaultdict
from collections.abc import Iterable

from lockfuzz.data.history import File, Syscall
from lockfuzz.data.names import stable_name

_REMOVALS = ("unlink", "rmdir", "rename")


class Temporaries:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        # This maps each worker to the files (name and inode) that its current call has created.
        self._made: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
        # No call but its creator has used any of these files, and each was created exclusively or by a call that was
        # cut short. Such a file counts as temporary if its name resembles that of a known temporary file.
        self._candidates: set[tuple[str, int]] = set()

    def add(self, syscall: Syscall) -> None:
        file, own = (syscall.file, syscall.inode), self._made[syscall.worker]
        if syscall.writes and (syscall.name in ("mkdir", "symlink") or "O_CREAT" in syscall.detail):
            own.add(file)
            if syscall.name == "mkdir" or "O_EXCL" in syscall.detail:
                self._candidates.add(file)
        elif file not in own and syscall.name != "stat":
            self._candidates.discard(file)
        elif syscall.writes and syscall.name in _REMOVALS:
            self.names.add(syscall.file)

    def note_end(self, worker: str, *, is_cut_short: bool) -> None:
        made = self._made.pop(worker, set())
        if is_cut_short:
            self._candidates |= made

    def among(self, files: Iterable[File]) -> list[frozenset[int]]:
        """Returns up to two guesses at which of `files` are temporary, each as a set of inodes.

        The first has the files whose names are known to be temporary. The second adds those whose names only resemble
        such a name. A guess that is empty, or that repeats the other, is left out.
        """
        forms, sure, likely = set(map(stable_name, self.names)), set(), set()
        for each in files:
            if each.name in self.names:
                sure.add(each.inode)
            elif (each.name, each.inode) in self._candidates and stable_name(each.name) in forms:
                likely.add(each.inode)
        return [each for each in dict.fromkeys(map(frozenset, (sure, sure | likely))) if each]
