"""The folder in which a lock lives, emptied before each schedule.

    box/locks/   the resources, and the workers' working folder
    box/home/    HOME and the XDG folders
    box/tmp/, box/run/   TMPDIR and XDG_RUNTIME_DIR. Reports write ~ for these too
    box/outside/ what the lock creates elsewhere, under its whole path
    box/via, box/app.db, ...   symlinks, for naming a resource another way
    scratch/     our own files, out of the lock's sight

The path stays the same from one schedule to the next, because a target may remember it from its import.
"""

import fcntl
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import RESOURCES
from lockfuzz.world.baseline import Baseline, remove, walk

_PREFIX = "lockfuzz-"
_MARKER = ".lockfuzz-sandbox"
_MOST_LISTED = 100
_MOST_NAMES = 2000  # then they are forgotten, so that memory stays flat
_FOLDER_BY_ALIAS = {"": "/locks", "symlink": "", "dotdot": "/home/../locks", "parent": "/via"}
_USUAL_FOLDERS = (".cache", ".config", ".local/share", ".local/state")
# PIDs, timestamps, tokens, and the names that tempfile and sem_open make up differ from run to run.
_VOLATILE = re.compile(r"(?<=tmp|mp-)[a-z0-9_]{8,}|(?<=/sem\.)\w{6}$|[0-9a-f]{8}(?:-?[0-9a-f])*|\d{3,}")
_FOLDER_VARIABLES = {
    "home": ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
    "tmp": ("TMPDIR", "TEMP", "TMP"),
    "run": ("XDG_RUNTIME_DIR",),
}
_PERSONAL_FOLDER = re.compile(rf"^\.\./({'|'.join(_FOLDER_VARIABLES)})\b")
_IN_MEMORY = ("run", "outside/run", "outside/var/run", "outside/var/lock", "outside/dev/shm")
_TEMPORARY = ("tmp", "outside/tmp", "outside/var/tmp")


class Sandbox:
    def __init__(self, parent: str, mask: Callable[[str], str] = str, *, is_for_a_race: bool = False) -> None:
        """`mask` takes the secrets out of a text. A race is given the whole folder in the place of a resource."""
        self._mask = mask
        self._is_for_a_race = is_for_a_race
        parent = os.path.realpath(parent or tempfile.gettempdir())
        try:
            clear_leftovers(parent)
            self.root, self._claim = claim_folder(parent)
        except OSError as error:
            raise UsageError(f"cannot make a sandbox in {parent}: {error.strerror}. Try --dir.") from None
        self.box = f"{self.root}/box"
        self.locks = f"{self.box}/locks"
        self.home = f"{self.box}/home"
        self.outside = f"{self.box}/outside"
        self.scratch = f"{self.root}/scratch"
        self.dropped = f"{self.scratch}/dropped"  # This folder takes what the lock appends to real files.
        self.pipes = f"{self.scratch}/pipes"
        self._personal_folders = [f"{self.box}/{name}" for name in _FOLDER_VARIABLES]
        self.fixed_folders = frozenset((self.box, self.locks, *self._personal_folders))
        # A restart empties the first of these, and two machines share none of the second.
        self.folders_in_memory = tuple(f"{self.box}/{name}" for name in _IN_MEMORY)
        self.local_folders = tuple(f"{self.box}/{name}/" for name in (*_IN_MEMORY, *_TEMPORARY))
        self.ancestors = frozenset(map(str, PurePath(self.box).parents))
        for folder in (self.locks, *self._personal_folders, self.pipes):
            os.makedirs(folder, 0o700)
        self._links = {f"{self.box}/via": "locks", **{f"{self.box}/{r}": f"locks/{r}" for r in RESOURCES}}
        for link, destination in self._links.items():
            os.symlink(destination, link)
        self._baseline = Baseline(self.box)
        self._written: set[str] = set()  # The paths that this schedule has changed, and the baseline's that any has.
        self._names: dict[str, str] = {}
        self._layout = "missing", False
        self._prepared: set[str] = set()
        self._used_logs: set[str] = set()
        self.remember()

    def environment(self) -> dict[str, str]:
        folders = {each: f"{self.box}/{name}" for name, variables in _FOLDER_VARIABLES.items() for each in variables}
        return folders | {"PWD": self.locks}

    def spell(self, resource: str, alias: str, working_folder: str) -> str:
        if self._is_for_a_race:
            return self.locks
        if alias == "relative":
            return os.path.relpath(f"{self.locks}/{resource}", working_folder)
        return f"{self.box}{_FOLDER_BY_ALIAS[alias]}/{resource}"

    def contains(self, path: str) -> bool:
        return path.startswith(self.box)

    def is_only_a_log(self, path: str) -> bool:
        return is_log(path) and self.name_of(path) not in self._used_logs

    def note_used(self, log: str) -> None:
        """A log that is read, locked or looked at is one of the lock's files, in this and every later schedule."""
        self._used_logs.add(self.name_of(log))

    def stand_in_file(self, text: str) -> str:
        """The path of a new file, out of the lock's sight, that lasts for this schedule."""
        descriptor, path = tempfile.mkstemp(dir=self.pipes)
        with open(descriptor, "w") as file:
            file.write(text)
        return path

    def stand_in_link(self, name: str) -> str:
        """The path of a symlink to a file of this name. Both are the same for the whole schedule."""
        link = f"{self.pipes}/link to {name}"
        if not os.path.lexists(link):
            os.close(os.open(f"{self.pipes}/{name}", os.O_CREAT, 0o600))
            os.symlink(name, link)
        return link

    def note_written(self, *paths: str) -> None:
        self._written.update(paths)

    def note_prepared(self) -> None:
        """Folders that `prepare` has made are no more the lock's than those of the start."""
        self._prepared = {path for path, status in walk(self.box).items() if stat.S_ISDIR(status.st_mode)}

    def name_of(self, path: str) -> str:
        """A short name that is the same in every run."""
        name = self._names.get(path)
        if name is None:
            if len(self._names) > _MOST_NAMES:
                self._names.clear()
            short = _PERSONAL_FOLDER.sub("~", os.path.relpath(path, self.locks))
            if path.startswith(self.outside):
                short = self.name_outside(path)
            name = self._names[path] = _VOLATILE.sub("*", self._mask(short))
        return name

    def name_outside(self, path: str) -> str:
        """The path that the lock asked for, given the file that it got instead."""
        return path.removeprefix(self.outside).removeprefix(self.dropped) or "/"

    def make_room_for(self, folder: str) -> str:
        """Make the place in the sandbox for files of this outside folder, in this schedule and all later ones."""
        place = PurePath(self.outside + folder)
        for each in map(str, (*reversed(place.parents), place)):
            if each.startswith(self.outside) and each not in self._baseline:
                os.makedirs(each, exist_ok=True)
                self._baseline.add_folder(each)
        return str(place)

    def shorten(self, text: str) -> str:
        text = text.replace(self.locks + "/", "").replace(self.outside, "")
        if self._is_for_a_race:
            text = text.replace(self.locks, "{path}")
        for folder in self._personal_folders:
            text = text.replace(folder, "~")
        return text.replace(self.box, "..")

    def files(self, on_folder: Callable[[str], None] | None = None) -> list[tuple[str, os.stat_result]]:
        """All that a lock may own. `on_folder` hears of each folder before it is listed, where no tracer runs.

        Of a large tree that `prepare` has made, only the files that some call has changed are listed.
        """
        fixed = self.fixed_folders
        is_large = len(self._baseline) > _MOST_LISTED and not on_folder
        return [
            (path, status)
            for path, status in (self._written_files() if is_large else walk(self.box, on_folder)).items()
            if path not in fixed and not self.is_only_a_log(path) and not self._is_ours(path, status)
        ]

    @contextmanager
    def hiding(self, paths: list[str]) -> Iterator[None]:
        """These files and folders are out of the workers' sight meanwhile."""
        moves = [(path, f"{self.scratch}/hidden-{number}") for number, path in enumerate(sorted(paths, reverse=True))]
        for path, aside in moves:
            os.rename(path, aside)
        try:
            yield
        finally:
            for path, aside in reversed(moves):
                with suppress(OSError):
                    os.rename(aside, path)
                remove(aside)

    def lay_out(self, path_is: str, *, usual_folders: bool) -> None:
        """Start each schedule with the resources as the target wants them: missing, files or folders."""
        if self._layout == (path_is, usual_folders):
            return
        self._layout = path_is, usual_folders
        paths = [f"{self.locks}/{resource}" for resource in RESOURCES]
        for path in paths:
            self._baseline.forget(path)
        self.reset()
        for path in paths:
            if path_is == "folder":
                os.mkdir(path)
            elif path_is == "file":
                os.close(os.open(path, os.O_CREAT, 0o644))
        for folder in _USUAL_FOLDERS if usual_folders else ():
            os.makedirs(f"{self.home}/{folder}", exist_ok=True)
        self.remember()

    def remember(self) -> None:
        """Make what is there now the start of each schedule."""
        self._baseline.remember()

    def reset(self) -> None:
        self._baseline.restore()
        self._written = {path for path in self._written if path in self._baseline}
        for name in os.listdir(self.pipes):
            os.unlink(f"{self.pipes}/{name}")

    def close(self) -> None:
        remove(self.root)
        os.close(self._claim)

    def _written_files(self) -> dict[str, os.stat_result]:
        found = {}
        for path in sorted(filter(self.contains, self._written)):
            with suppress(OSError):
                found[path] = os.lstat(path)
        return found

    def _is_ours(self, path: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return path in self._baseline or path in self._prepared
        return path in self._links and stat.S_ISLNK(status.st_mode)


def is_log(path: str) -> bool:
    return path.endswith(".log")


def claim_folder(parent: str) -> tuple[str, int]:
    """A new folder, and the descriptor whose lock tells other runs that it is in use."""
    root = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    claim = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(claim, fcntl.LOCK_EX)
        os.close(os.open(f"{root}/{_MARKER}", os.O_CREAT, 0o600))
    except OSError:
        os.close(claim)
        os.rmdir(root)
        raise
    return root, claim


def clear_leftovers(parent: str) -> None:
    """Remove the folders of runs that were killed."""
    for name in os.listdir(parent):
        root = f"{parent}/{name}"
        if name.startswith(_PREFIX) and os.path.exists(f"{root}/{_MARKER}"):
            with suppress(OSError):
                claim = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(root)
                finally:
                    os.close(claim)
