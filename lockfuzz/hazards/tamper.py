"""Something outside the lock overwrites, deletes or replaces one of its files."""

import json
import os
import re
import stat
from collections.abc import Callable
from dataclasses import replace

from ..history import Action
from ..model import State
from ..target import Traits
from ..world.sandbox import remove
from ..world.world import World
from .base import Hazard, Move, View

_LARGEST_READ = 65536


def _wrong_types(content: bytes) -> bytes:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        fields = None
    return json.dumps({name: [None] for name in (fields if isinstance(fields, dict) else ["pid"])}).encode()


_CONTENTS: dict[str, Callable[[bytes], bytes]] = {
    "empty": lambda content: b"",
    "cut-off": lambda content: content[: len(content) // 2],
    "text": lambda content: b"not a lock\n",
    "binary": lambda content: b"\xff\xfe\x00\x80" * 8,
    "json-list": lambda content: b"[]",
    "json-null": lambda content: b"null",
    "json-wrong-types": _wrong_types,
    "deep-nesting": lambda content: b"[" * 50000,
}
# No process has the PID 2**22 + 1, which is past the kernel's largest.
_PIDS = {"pid-zero": 0, "pid-negative": -1, "pid-init": 1, "pid-unused": 2**22 + 1, "pid-huge": 10**20}


def find_file(world: World, name: str) -> tuple[str, os.stat_result] | None:
    """By its short name. Failing that, a file whose name differs as two random names would."""
    files = sorted(world.sandbox.files(), key=lambda file: world.recorder.label(file[1].st_ino))
    named = [(world.sandbox.name_of(path), (path, status)) for path, status in files]
    alike = [
        (other != name, file)
        for other, file in named
        if len(other) == len(name) and sum(a != b for a, b in zip(other, name, strict=True)) in (0, 5, 6, 7, 8)
    ]
    return min(alike, key=lambda each: each[0])[1] if alike else None


def _read(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        return file.read(_LARGEST_READ)


class _Tamper(Move):
    def perform(self, world: World, state: State, action: Action) -> Action | None:
        found = find_file(world, action.file)
        try:
            if not found or not self.tamper(world, action.how, *found):
                return None
        except PermissionError:
            return None
        world.files_changed()
        return replace(action, file=world.sandbox.name_of(found[0]))

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        raise NotImplementedError

    def mark(self, state: State, action: Action) -> None:
        state.tampered = state.unclean = True


class Overwrite(_Tamper):
    kind = "corrupt"
    hows = (*_CONTENTS, *_PIDS)

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        names_here = sum(other.st_ino == status.st_ino for _, other in world.sandbox.files())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > names_here:  # a hard link leads outside
            return False
        content = _read(path)
        if how in _CONTENTS:
            content = _CONTENTS[how](content)
        else:
            pids = b"|".join(b"%d" % pid for pid in world.recorder.workers) or b"0"
            content, count = re.subn(rb"(?<![\d.])(?:%s)(?!\d)" % pids, b"%d" % _PIDS[how], content)
            content = content if count else b"%d\n" % _PIDS[how]
        os.chmod(path, status.st_mode | stat.S_IWUSR)
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
            file.write(content)
        os.chmod(path, status.st_mode)
        world.clock.modified(status.st_ino)
        return True

    def label(self, action: Action) -> str:
        return f"corrupt {action.file}: {action.how}"


class Delete(_Tamper):
    kind = "unlink"
    hows = ("", "replace")

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        if how != "replace":
            remove(path)
        elif stat.S_ISREG(status.st_mode):
            with open(f"{world.sandbox.scratch}/copy", "wb") as copy:
                copy.write(_read(path))
            os.rename(copy.name, path)
            inode = os.lstat(path).st_ino
            world.recorder.label(inode, new=True)
            world.clock.modified(inode)
        else:
            return False
        world.clock.modified(os.lstat(os.path.dirname(path)).st_ino)
        return True

    def label(self, action: Action) -> str:
        return f"rename a copy over {action.file}" if action.how else f"unlink {action.file}"


class _OnFiles(Hazard):
    def fits(self, traits: Traits) -> bool:
        return not traits.needs


class Corrupt(_OnFiles):
    name = "corrupt"
    summary = "a file of the lock is overwritten in place, inode kept"
    moves = (Overwrite(),)

    def actions(self, view: View) -> list[Action]:
        names = [file.name for file in view.state.files[:8] if file.kind == "file"]
        return [Action("corrupt", file=name, how=how) for name in names for how in Overwrite.hows]


class Unlink(_OnFiles):
    name = "unlink"
    summary = "a file of the lock is deleted, or another is renamed over it"
    moves = (Delete(),)

    def actions(self, view: View) -> list[Action]:
        files = view.state.files[:8]
        return [
            Action("unlink", file=f.name, how=how) for f in files for how in Delete.hows if not how or f.kind == "file"
        ]
