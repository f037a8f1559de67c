"""Says what the sandbox holds at the start of each schedule, and which of its files the lock has added or used."""

import os
import stat
from contextlib import suppress

from lockfuzz.data.history import RESOURCES
from lockfuzz.world.sandbox.baseline import Baseline, walk

_MOST_LISTED = 100  # If schedules start from more entries than this, only the files in use are listed.
_USUAL_FOLDERS = (".cache", ".config", ".local/share", ".local/state")


class Contents:
    def __init__(self, box: str, pipes: str) -> None:
        self._box, self._pipes = box, pipes
        self._links = {f"{box}/via": "locks", **{f"{box}/{name}": f"locks/{name}" for name in RESOURCES}}
        for link, destination in self._links.items():
            os.symlink(destination, link)
        self.baseline = Baseline(box)
        # The paths on which this schedule has made a system call. One that is in the baseline stays once it is used.
        self.in_use: set[str] = set()
        self.knows_those_in_use = True  # False without a tracer.
        self._layout = "missing", False
        self._prepared: set[str] = set()
        self.remember()

    def remember(self) -> None:
        """Saves the current contents as the state that each schedule starts from."""
        self.baseline.remember()

    def reset(self) -> None:
        self.baseline.restore()
        self.in_use = {path for path in self.in_use if path in self.baseline}
        for name in os.listdir(self._pipes):
            os.unlink(f"{self._pipes}/{name}")

    def note_prepared(self) -> None:
        """Notes the folders that exist after `prepare`, so that they are not listed among the lock's files."""
        self._prepared = {path for path, status in walk(self._box).items() if stat.S_ISDIR(status.st_mode)}

    def lay_out(self, path_is: str, *, usual_folders: bool) -> None:
        """Makes each schedule start with the resources missing, as files or as folders, as `path_is` says."""
        if self._layout == (path_is, usual_folders):
            return
        was_laid_out, self._layout = self._layout[0] != "missing", (path_is, usual_folders)
        paths = [f"{self._box}/locks/{resource}" for resource in RESOURCES]
        for path in paths if was_laid_out or path_is != "missing" else ():
            self.baseline.forget(path)
        self.reset()
        for path in paths:
            if path_is == "folder":
                os.mkdir(path)
            elif path_is == "file":
                os.close(os.open(path, os.O_CREAT, 0o644))
        for folder in _USUAL_FOLDERS if usual_folders else ():
            os.makedirs(f"{self._box}/home/{folder}", exist_ok=True)
        self.remember()

    def listed(self) -> list[tuple[str, os.stat_result]]:
        """Returns the paths and statuses, without the folders and symlinks that were set up beforehand."""
        is_large = len(self.baseline) > _MOST_LISTED and self.knows_those_in_use
        found = self._files_in_use() if is_large else walk(self._box)
        return [(path, status) for path, status in found.items() if not self._is_ours(path, status)]

    def _files_in_use(self) -> dict[str, os.stat_result]:
        found = {}
        for path in sorted(path for path in self.in_use if path.startswith(self._box)):
            with suppress(OSError):
                found[path] = os.lstat(path)
        return found

    def _is_ours(self, path: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return path in self.baseline or path in self._prepared
        return path in self._links and stat.S_ISLNK(status.st_mode)
