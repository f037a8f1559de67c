"""The sandbox: the temporary folder in which a lock keeps its files, and which is reset before each schedule.

    box/locks/           holds the resources, and is the workers' working folder.
    box/home/            is HOME and the XDG folders.
    box/tmp/, box/run/   are TMPDIR and XDG_RUNTIME_DIR. Reports write ~ for both, as they do for HOME.
    box/outside/         holds the files that the lock tries to create elsewhere, each under its full path.
    box/via, box/app.db  are symlinks that give a resource a second path.
    scratch/             holds lockfuzz's own files, out of the lock's sight.

The sandbox's path stays the same from one schedule to the next, because a target may remember it from its import.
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

LARGEST_FILE = 2**28
MAKE_ROOM = "Make room on the sandbox's disk, or put the sandbox on another with --dir."
_LEAST_FREE_BYTES, _LEAST_FREE_INODES = 2**18, 4
_PREFIX = "lockfuzz-"
_MARKER = ".lockfuzz-sandbox"
_MOST_LISTED = 100  # If the saved tree has more entries than this, `Sandbox.files` lists only the files in use.
_MOST_NAMES = 2000  # The cache of short names is cleared beyond this size, so that memory use stays flat.
_FOLDER_BY_ALIAS = {"": "/locks", "symlink": "", "dotdot": "/home/../locks", "parent": "/via"}
_USUAL_FOLDERS = (".cache", ".config", ".local/share", ".local/state")
# This matches the parts of a name that differ from run to run: PIDs, timestamps, tokens, and the random names that
# tempfile and sem_open make up.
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
        """Creates a sandbox in the folder `parent`. `mask` removes secrets from a text.

        With `is_for_a_race`, the target is given the whole `locks` folder instead of the path of one file in it.
        """
        self._mask = mask
        self._is_for_a_race = is_for_a_race
        parent = os.path.realpath(parent or tempfile.gettempdir())
        try:
            clear_leftovers(parent)
            self.root, self._claim = claim_folder(parent)
        except OSError as error:
            raise UsageError(f"cannot make a sandbox in {parent}: {error.strerror}. Try --dir.") from None
        try:
            self.check_room()
        except UsageError:
            self.close()
            raise
        self.box = f"{self.root}/box"
        self.locks = f"{self.box}/locks"
        self.home = f"{self.box}/home"
        self.outside = f"{self.box}/outside"
        self.scratch = f"{self.root}/scratch"
        self.dropped = f"{self.scratch}/dropped"  # This folder receives what the lock tries to append to real files.
        self.pipes = f"{self.scratch}/pipes"
        self._personal_folders = [f"{self.box}/{name}" for name in _FOLDER_VARIABLES]
        self.fixed_folders = frozenset((self.box, self.locks, *self._personal_folders))
        # A restart of the machine empties these folders.
        self.folders_in_memory = tuple(f"{self.box}/{name}" for name in _IN_MEMORY)
        # Each machine has its own copy of these folders, even on NFS.
        self.local_folders = tuple(f"{self.box}/{name}/" for name in (*_IN_MEMORY, *_TEMPORARY))
        self.ancestors = frozenset(map(str, PurePath(self.box).parents))
        for folder in (self.locks, *self._personal_folders, self.pipes):
            os.makedirs(folder, 0o700)
        self._links = {f"{self.box}/via": "locks", **{f"{self.box}/{r}": f"locks/{r}" for r in RESOURCES}}
        for link, destination in self._links.items():
            os.symlink(destination, link)
        self._baseline = Baseline(self.box)
        # The paths on which this schedule has made a system call. A path that exists at the start of every schedule
        # stays in the set once any schedule has used it.
        self._in_use: set[str] = set()
        self._names: dict[str, str] = {}
        self._layout = "missing", False
        self._prepared: set[str] = set()
        self._used_logs: set[str] = set()
        self.remember()

    def environment(self) -> dict[str, str]:
        folders = {each: f"{self.box}/{name}" for name, variables in _FOLDER_VARIABLES.items() for each in variables}
        return folders | {"PWD": self.locks}

    def path_for(self, resource: str, alias: str, working_folder: str) -> str:
        """Returns the path that a target is given for a resource. `alias` chooses another path to the same file."""
        if self._is_for_a_race:
            return self.locks
        if alias == "relative":
            return os.path.relpath(f"{self.locks}/{resource}", working_folder)
        return f"{self.box}{_FOLDER_BY_ALIAS[alias]}/{resource}"

    def check_room(self) -> None:
        """Raises UsageError if the sandbox's disk is full, since a lock cannot be judged on it."""
        disk = os.statvfs(self.root)
        blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
        # A file system with no fixed size or number of inodes reports a total of 0.
        has_no_blocks = disk.f_blocks and blocks * disk.f_frsize < _LEAST_FREE_BYTES
        if has_no_blocks or (disk.f_files and disk.f_ffree < _LEAST_FREE_INODES):
            raise UsageError(f"the disk of {os.path.dirname(self.root)} is nearly full. {MAKE_ROOM}")

    @property
    def size(self) -> int:
        """Gives the number of files and folders that each schedule starts from."""
        return len(self._baseline)

    def contains(self, path: str) -> bool:
        return path.startswith(self.box)

    def is_only_a_log(self, path: str) -> bool:
        """Returns whether the path is a log file that the lock has only ever written to."""
        return is_log(path) and self.name_of(path) not in self._used_logs

    def note_used(self, log: str) -> None:
        """Notes that a log file was read, locked or examined. From then on it counts as one of the lock's files."""
        self._used_logs.add(self.name_of(log))

    def stand_in_file(self, text: str) -> str:
        """Writes the text to a new file that the lock cannot see, and returns its path. It lasts for this schedule."""
        descriptor, path = tempfile.mkstemp(dir=self.pipes)
        with open(descriptor, "w") as file:
            file.write(text)
        return path

    def stand_in_link(self, name: str) -> str:
        """Returns the path of a symlink to an empty file called `name`, to be used instead of /proc/PID/ns/pid.

        The symlink and the file stay the same for the whole schedule.
        """
        link = f"{self.pipes}/link to {name}"
        if not os.path.lexists(link):
            os.close(os.open(f"{self.pipes}/{name}", os.O_CREAT, 0o600))
            os.symlink(name, link)
        return link

    def note_in_use(self, *paths: str) -> None:
        self._in_use.update(paths)

    def note_prepared(self) -> None:
        """Notes the folders that exist after `prepare`, so that they are not listed among the lock's files."""
        self._prepared = {path for path, status in walk(self.box).items() if stat.S_ISDIR(status.st_mode)}

    def name_of(self, path: str) -> str:
        """Returns a short name for the path, which is the same in every run and contains no secret."""
        name = self._names.get(path)
        if name is None:
            if len(self._names) > _MOST_NAMES:
                self._names.clear()
            short = path.removeprefix(f"{self.locks}/")
            if short == path or not short or os.path.normpath(short) != short:
                short = _PERSONAL_FOLDER.sub("~", os.path.relpath(path, self.locks))
            if path.startswith(self.outside):
                short = self.name_outside(path)
            name = self._names[path] = _VOLATILE.sub("*", self._mask(short))
        return name

    def name_outside(self, path: str) -> str:
        """Returns the outside path that the lock asked for, given the sandbox path that it was redirected to."""
        return path.removeprefix(self.outside).removeprefix(self.dropped) or "/"

    def make_room_for(self, folder: str) -> str:
        """Creates and returns the sandbox folder that mirrors an outside folder. It is kept for all later schedules."""
        mirror = PurePath(self.outside + folder)
        for each in map(str, (*reversed(mirror.parents), mirror)):
            if each.startswith(self.outside) and each not in self._baseline:
                os.makedirs(each, exist_ok=True)
                self._baseline.add_folder(each)
        return str(mirror)

    def shorten(self, text: str) -> str:
        """Returns the text with the sandbox's paths replaced by short forms that are the same in every run."""
        text = text.replace(self.locks + "/", "").replace(self.outside, "")
        if self._is_for_a_race:
            text = text.replace(self.locks, "{path}")
        for folder in self._personal_folders:
            text = text.replace(folder, "~")
        return text.replace(self.box, "..")

    def files(self, on_folder: Callable[[str], None] | None = None) -> list[tuple[str, os.stat_result]]:
        """Returns the path and status of every file and folder that may belong to the lock.

        If schedules start from a large tree of files, only those that a call has used are listed. Without a tracer
        those are unknown, so the caller passes `on_folder`. The whole tree is then read, and `on_folder` is
        called with each folder before the folder is listed.
        """
        fixed = self.fixed_folders
        is_large = len(self._baseline) > _MOST_LISTED and not on_folder
        return [
            (path, status)
            for path, status in (self._files_in_use() if is_large else walk(self.box, on_folder)).items()
            if path not in fixed and not self.is_only_a_log(path) and not self._is_ours(path, status)
        ]

    @contextmanager
    def hiding(self, paths: list[str]) -> Iterator[None]:
        """Moves the given files and folders out of the workers' sight for the duration of the `with` block."""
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
        """Makes each schedule start with the resources missing, as files or as folders, as `path_is` says.

        With `usual_folders`, the home folder also starts with folders such as `.cache`.
        """
        if self._layout == (path_is, usual_folders):
            return
        was_laid_out, self._layout = self._layout[0] != "missing", (path_is, usual_folders)
        paths = [f"{self.locks}/{resource}" for resource in RESOURCES]
        for path in paths if was_laid_out or path_is != "missing" else ():
            self._baseline.forget(path)
        self.reset()
        for path in paths:
            if path_is == "folder":
                os.mkdir(path)
            elif path_is == "file":
                os.close(os.open(path, os.O_CREAT, 0o644))
        if usual_folders:
            for folder in _USUAL_FOLDERS:
                os.makedirs(f"{self.home}/{folder}", exist_ok=True)
        self.remember()

    def remember(self) -> None:
        """Saves the sandbox's current contents as the state that each schedule starts from."""
        self._baseline.remember()

    def reset(self) -> None:
        self._baseline.restore()
        self._in_use = {path for path in self._in_use if path in self._baseline}
        for name in os.listdir(self.pipes):
            os.unlink(f"{self.pipes}/{name}")

    def close(self) -> None:
        remove(self.root)
        os.close(self._claim)

    def _files_in_use(self) -> dict[str, os.stat_result]:
        found = {}
        for path in sorted(filter(self.contains, self._in_use)):
            with suppress(OSError):
                found[path] = os.lstat(path)
        return found

    def _is_ours(self, path: str, status: os.stat_result) -> bool:
        """Returns whether the path is a folder or symlink that was set up beforehand, and so is not the lock's."""
        if stat.S_ISDIR(status.st_mode):
            return path in self._baseline or path in self._prepared
        return path in self._links and stat.S_ISLNK(status.st_mode)


def is_log(path: str) -> bool:
    return path.endswith(".log")


def claim_folder(parent: str) -> tuple[str, int]:
    """Creates a folder, and returns its path and a file descriptor whose `flock` tells other runs that it is in use."""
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
    """Removes the sandboxes that killed runs have left in `parent`."""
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
