"""Saves the contents of a folder and restores them before each schedule, rewriting only the files that changed."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lockfuzz.data.errors import UsageError

# Every file is checked before each schedule, and its content is kept in memory.
MOST_FILES, MOST_BYTES = 10_000, 200 * 2**20


@dataclass(slots=True)
class _Saved:
    mode: int
    content: bytes = b""  # Of a regular file, or the destination of a symlink.
    modified: int = 0  # In nanoseconds.
    linked_to: str = ""  # The path of a hard link to the same file that was saved earlier.
    stamp: tuple[int, ...] = ()  # The fields of its status that differ once the file is changed or replaced.


class Baseline:
    def __init__(self, root: str) -> None:
        self._root = root
        self._saved: dict[str, _Saved] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._saved

    def __len__(self) -> int:
        return len(self._saved)

    def add_folder(self, path: str) -> None:
        self._saved[path] = _Saved(os.lstat(path).st_mode)

    def forget(self, path: str) -> None:
        self._saved.pop(path, None)

    def remember(self) -> None:
        present = walk(self._root)
        if len(present) > MOST_FILES or sum(status.st_size for status in present.values()) > MOST_BYTES:
            raise UsageError(
                f"each schedule would start from more than {MOST_FILES:,} files or {MOST_BYTES // 2**20} MB, which is"
                " too much to restore. Prepare less, or keep what the target only reads outside its folder."
            )
        self._saved, first_names = {}, dict[int, str]()
        for path, status in present.items():
            # File times are coarse, so a quick write might leave the modification time unchanged. Each file is
            # backdated by a second so that any write is detected.
            saved = _Saved(status.st_mode, modified=status.st_mtime_ns - 10**9)
            if stat.S_ISLNK(status.st_mode):
                saved.content = os.fsencode(os.readlink(path))
            elif stat.S_ISREG(status.st_mode) and first_names.setdefault(status.st_ino, path) != path:
                saved.linked_to = first_names[status.st_ino]
            elif stat.S_ISREG(status.st_mode):
                saved.content = Path(path).read_bytes()
            elif not stat.S_ISDIR(status.st_mode):
                continue
            self._saved[path] = saved
        self._set_times(self._saved)

    def restore(self) -> None:
        """Removes every file that is new or changed, and recreates every saved file that is then missing."""
        os.makedirs(self._root, exist_ok=True)
        present, made_writable = walk(self._root), []
        for path, status in list(present.items()):
            saved = self._saved.get(path)
            # A folder is kept instead of recreated, because it may be the working folder of a template process.
            if saved and stat.S_ISDIR(saved.mode) and stat.S_ISDIR(status.st_mode):
                if saved.mode != status.st_mode or not saved.mode & stat.S_IWUSR:
                    os.chmod(path, stat.S_IRWXU)
                    made_writable.append(path)
            elif not saved or saved.mode != status.st_mode or saved.stamp != _stamp(status):
                remove(path)
                del present[path]
        for path in present:
            _clear_attributes(path)
        missing = [path for path in self._saved if path not in present]
        for path in missing:
            _put_back(path, self._saved[path])
        self._set_times(missing)
        # Folders get their saved modes last, because a read-only folder could not be filled.
        for path in reversed([*made_writable, *missing]):
            if stat.S_ISDIR(mode := self._saved[path].mode):
                os.chmod(path, stat.S_IMODE(mode))

    def _set_times(self, paths: Iterable[str]) -> None:
        """Gives the files their saved modification times, and records their status so that a later change shows."""
        files = {path: self._saved[path] for path in paths if not stat.S_ISDIR(self._saved[path].mode)}
        for path, saved in files.items():
            os.utime(path, ns=(saved.modified, saved.modified), follow_symlinks=False)
        for path, saved in files.items():
            saved.stamp = _stamp(os.lstat(path))


def _put_back(path: str, saved: _Saved) -> None:
    if stat.S_ISDIR(saved.mode):
        os.mkdir(path, stat.S_IRWXU)
    elif stat.S_ISLNK(saved.mode):
        os.symlink(os.fsdecode(saved.content), path)
    elif saved.linked_to:
        os.link(saved.linked_to, path)
    else:
        with open(path, "xb") as file:
            file.write(saved.content)
        os.chmod(path, stat.S_IMODE(saved.mode))


def walk(root: str) -> dict[str, os.stat_result]:
    """Returns the status of every path under `root`, with parents before children. Symlinks are never followed."""
    found: dict[str, os.stat_result] = {}
    folders = [root]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                status = found[entry.path] = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
    return found


def _clear_attributes(path: str) -> None:
    """Setting an extended attribute changes nothing that `restore` could detect, so they are always removed."""
    try:
        for name in os.listxattr(path, follow_symlinks=False):
            if name.startswith(("user.", "trusted.")):
                os.removexattr(path, name, follow_symlinks=False)
    except OSError:
        pass  # The file system may not support extended attributes.


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return ()
    return status.st_ino, status.st_nlink, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remove(path: str) -> None:
    """Removes a file or a tree, whatever its permissions, without following symlinks."""
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except IsADirectoryError:
        os.chmod(path, 0o700)
        for parent, folders, _ in os.walk(path):
            for folder in (f"{parent}/{name}" for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(path, ignore_errors=True)
