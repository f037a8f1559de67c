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
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath

from lockfuzz.data.errors import UsageError
from lockfuzz.world.sandbox.baseline import remove
from lockfuzz.world.sandbox.contents import Contents

LARGEST_FILE = 2**28
MAKE_ROOM = "Make room on the sandbox's disk, or put the sandbox on another with --dir."
_LEAST_FREE_BYTES, _LEAST_FREE_INODES = 2**18, 4
_PREFIX = "lockfuzz-"
_MARKER = ".lockfuzz-sandbox"
_FOLDER_BY_ALIAS = {"": "/locks", "symlink": "", "dotdot": "/home/../locks", "parent": "/via"}
# The parts of a name that differ between runs: PIDs, timestamps, tokens, and what tempfile and sem_open make up.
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
        """`mask` removes secrets from a text. A race is given the whole `locks` folder instead of one path in it."""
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
        self.dropped = f"{self.scratch}/dropped"  # Receives what the lock tries to append to real files.
        self.pipes = f"{self.scratch}/pipes"
        personal_folders = [f"{self.box}/{name}" for name in _FOLDER_VARIABLES]
        self.fixed_folders = frozenset((self.box, self.locks, *personal_folders))
        self.folders_in_memory = tuple(f"{self.box}/{name}" for name in _IN_MEMORY)  # A restart empties them.
        # Each machine has its own copy of these folders, even on NFS.
        self.local_folders = tuple(f"{self.box}/{name}/" for name in (*_IN_MEMORY, *_TEMPORARY))
        self.ancestors = frozenset(map(str, PurePath(self.box).parents))
        for folder in (self.locks, *personal_folders, self.pipes):
            os.makedirs(folder, 0o700)
        self.contents = Contents(self.box, self.pipes)
        self.name_of = lru_cache(maxsize=2000)(self._name_of)
        self.used_logs: set[str] = set()  # A log that has been read, locked or examined counts as the lock's file.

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

    def contains(self, path: str) -> bool:
        return path.startswith(self.box)

    def is_only_a_log(self, path: str) -> bool:
        """Returns whether the path is a log file that the lock has only ever written to."""
        return path.endswith(".log") and self.name_of(path) not in self.used_logs

    def _name_of(self, path: str) -> str:
        """Returns a short name for the path, which is the same in every run and contains no secret."""
        short = path.removeprefix(f"{self.locks}/")
        if short == path or not short or os.path.normpath(short) != short:
            short = _PERSONAL_FOLDER.sub("~", os.path.relpath(path, self.locks))
        if path.startswith(self.outside):
            short = self.name_outside(path)
        return _VOLATILE.sub("*", self._mask(short))

    def name_outside(self, path: str) -> str:
        """Returns the outside path that the lock asked for, given the sandbox path that it was redirected to."""
        return path.removeprefix(self.outside).removeprefix(self.dropped) or "/"

    def make_room_for(self, folder: str) -> str:
        """Creates and returns the sandbox folder that mirrors an outside folder. It is kept for all later schedules."""
        mirror = PurePath(self.outside + folder)
        for each in map(str, (*reversed(mirror.parents), mirror)):
            if each.startswith(self.outside) and each not in self.contents.baseline:
                os.makedirs(each, exist_ok=True)
                self.contents.baseline.add_folder(each)
        return str(mirror)

    def shorten(self, text: str) -> str:
        """Returns the text with the sandbox's paths replaced by short forms that are the same in every run."""
        text = text.replace(self.locks + "/", "").replace(self.outside, "")
        if self._is_for_a_race:
            text = text.replace(self.locks, "{path}")
        for name in _FOLDER_VARIABLES:
            text = text.replace(f"{self.box}/{name}", "~")
        return text.replace(self.box, "..")

    def files(self) -> list[tuple[str, os.stat_result]]:
        """Returns the path and status of every file and folder that may belong to the lock."""
        found = self.contents.listed()
        return [
            (path, status) for path, status in found if not (path in self.fixed_folders or self.is_only_a_log(path))
        ]

    def close(self) -> None:
        remove(self.root)
        os.close(self._claim)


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
