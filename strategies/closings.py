"""Remembers the states from which the last steps of a race have run, so that they need not run from there again.

Those steps are `observe` and one more run of each operation. They do the same again if all that they looked at is the
same: each name, content and permission, and the order of the files' times.
"""

import hashlib
import os
import stat
from collections import defaultdict, deque
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from lockfuzz.data.history import Syscall
from lockfuzz.trial.footprints import Access, Footprint, accesses_in, listing_with
from lockfuzz.trial.trial import Trial
from lockfuzz.world.sandbox.baseline import walk

_MOST_KEPT = 8  # For each list of results.


class _Files(NamedTuple):
    contents: dict[str, Hashable]  # A path that ends in a slash has the names in that folder.
    times: dict[str, int]

    def at(self, paths: frozenset[str]) -> Hashable:
        by_age = sorted(paths & self.times.keys(), key=lambda path: (self.times[path], path))
        return frozenset((path, self.contents.get(path)) for path in paths), tuple(by_age)


class Closings:
    def __init__(self) -> None:
        self._known = defaultdict[Hashable, deque[tuple[frozenset[str], Hashable]]](lambda: deque(maxlen=_MOST_KEPT))
        # Of the latest race: what `note` needs if its last steps were run, or else the paths that they look at.
        self._pending: tuple[Hashable, _Files, int] | None = None
        self._looked: frozenset[str] = frozenset()

    def is_known(self, trial: Trial) -> bool:
        """Returns whether the last steps have passed after the same results, and on the same files."""
        world = trial.world
        if world.service or world.roster.present or not world.trace:
            return False
        results = tuple((step.action, step.results, step.batch) for step in trial.state.journal.steps)
        files = _files_of(trial)
        for paths, seen in self._known[results]:
            if files.at(paths) == seen:
                self._looked = paths
                return True
        self._pending = results, files, len(world.trace.steps)
        return False

    def note(self, trial: Trial) -> Access:
        """Takes a race that has been judged. If its last steps were left out, returns what they look at."""
        pending, looked, self._pending, self._looked = self._pending, self._looked, None, frozenset()
        if pending and trial.world.trace and not trial.cases:
            results, files, first = pending
            steps = trial.world.trace.steps[first:]
            calls = [entry.fact for step in steps for entry in step.entries if isinstance(entry.fact, Syscall)]
            if all(call.paths for call in calls):
                names = (each for each in Footprint(accesses_in(steps)).looks if isinstance(each, str))
                self._known[results].append((paths := frozenset(names), files.at(paths)))
        # Another run has other numbers for its inodes, so those that have one of the paths stand in for them.
        calls = [call for event in trial.history for call in event.syscalls] if looked else []
        return Access("", (*looked, *(call.inode for call in calls if not looked.isdisjoint(call.paths))), ())


def _files_of(trial: Trial) -> _Files:
    files, clock = _Files({}, {}), trial.world.clock
    listings = defaultdict[str, list[str]](list)
    for path, status in walk(trial.world.sandbox.box).items():
        listings[listing_with(path)].append(path)
        content: Hashable = None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode) and (time := clock.files.last_modified(status.st_ino)) is not None:
            files.times[path] = time
            is_readable = os.access(path, os.R_OK)
            content = status.st_nlink, hashlib.blake2b(Path(path).read_bytes()).digest() if is_readable else object()
        elif stat.S_ISREG(status.st_mode):
            content = status.st_nlink, status.st_size, status.st_mtime_ns  # It was prepared, but may have moved.
        files.contents[path] = status.st_mode, content
    files.contents.update({folder: frozenset(paths) for folder, paths in listings.items()})
    return files
