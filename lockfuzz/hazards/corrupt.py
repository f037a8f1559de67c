"""Something outside the lock overwrites one of its files."""

import json
import os
import re
import stat
from collections.abc import Callable

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import View
from lockfuzz.hazards.files import MOST_FILES, FileHazard, Tamper, read_start
from lockfuzz.world.world import World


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


class Overwrite(Tamper):
    kind = "corrupt"
    hows = (*_CONTENTS, *_PIDS)

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        names_here = sum(other.st_ino == status.st_ino for _, other in world.sandbox.files())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > names_here:  # a hard link leads outside
            return False
        content = read_start(path)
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


class Corrupt(FileHazard):
    name = "corrupt"
    summary = "a file of the lock is overwritten in place, inode kept"
    operations = (Overwrite(),)

    def actions(self, view: View) -> list[Action]:
        names = [file.name for file in view.state.files[:MOST_FILES] if file.kind == "file"]
        return [Action("corrupt", file=name, how=how) for name in names for how in Overwrite.hows]


HAZARD = Corrupt()
