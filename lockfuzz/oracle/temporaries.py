"""Works out which files are temporary, so that `lockfuzz race` does not take a leftover one for a wrong result.

A file is temporary if the call that made it tried to rename it, or removed it before a power cut brought it back. Any
other file that a call leaves behind when it succeeds is meant to stay, whatever it is called.

A call that was cut short never got to show what it meant. Each of its files is judged by what finished calls have done
with the files that they made by the same system call, under the same name or one that differs only in a random part.
"""

from collections import defaultdict
from collections.abc import Iterable

from lockfuzz.data.history import File, Syscall
from lockfuzz.data.names import stable_name
from lockfuzz.data.target import Fate

FileKey = tuple[str, int]  # A file's name and inode.


class Temporaries:
    def __init__(self, fates: Iterable[Fate]) -> None:
        self.fates = set(fates)
        # The files of each worker's current call, and of calls that were cut short, with the system call that made
        # each.
        self._made: defaultdict[str, dict[FileKey, str]] = defaultdict(dict)
        self._abandoned: dict[FileKey, str] = {}
        self._removed: set[FileKey] = set()
        self._used_by_others: set[FileKey] = set()

    def add(self, syscall: Syscall) -> None:
        file, own = (syscall.file, syscall.inode), self._made[syscall.worker]
        if syscall.writes and (syscall.name in ("mkdir", "symlink") or syscall.request.creates):
            own[file] = syscall.name
            self._abandoned.pop(file, None)
        elif file not in own and syscall.name != "stat":
            self._used_by_others.add(file)
        elif syscall.name == "rename" or (syscall.writes and syscall.name in ("unlink", "rmdir")):
            self._removed.add(file)
            self.fates.add(Fate(own.pop(file), syscall.file, is_kept=False))

    def note_end(self, worker: str, *, is_cut_short: bool) -> None:
        made = self._made.pop(worker, {})
        if is_cut_short:
            self._abandoned |= made
        else:
            self.fates |= {Fate(syscall, name, is_kept=True) for (name, _), syscall in made.items()}

    def note_power_cut(self, files: Iterable[File]) -> None:
        """Recognizes the removed files that a power cut has brought back, which may have new inodes."""
        names = {name for name, _ in self._removed}
        self._removed |= {(each.name, each.inode) for each in files if each.name in names}

    def among(self, files: Iterable[File]) -> list[frozenset[FileKey]]:
        """Returns up to two guesses. The second adds the files whose names only resemble that of a temporary file."""
        forms = {(fate.made_by, stable_name(fate.name)) for fate in self.fates if not fate.is_kept}
        # A process that outlives its operation may still be at work on its files.
        unfinished = self._abandoned | {file: syscall for own in self._made.values() for file, syscall in own.items()}
        sure, likely = set(), set()
        for each in files:
            file = each.name, each.inode
            made_by = unfinished.get(file, "")
            is_meant_to_stay = file in self._used_by_others or Fate(made_by, each.name, is_kept=True) in self.fates
            if file in self._removed or Fate(made_by, each.name, is_kept=False) in self.fates:
                sure.add(file)
            elif (made_by, stable_name(each.name)) in forms and not is_meant_to_stay:
                likely.add(file)
        return [each for each in dict.fromkeys(map(frozenset, (sure, sure | likely))) if each]
