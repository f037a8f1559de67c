"""The `corrupt` hazard: something outside the lock overwrites one of the lock's files, which keeps its inode."""

import json
import os
import re
import stat
from collections.abc import Callable

from lockfuzz.data.history import Action
from lockfuzz.hazards.files import FileHazard, Tamper, content_of, file_label
from lockfuzz.world.world import World


def _wrong_types(content: bytes) -> bytes:
    """Returns a JSON object with the same keys as `content` (or else the key "pid"), and values of a wrong type."""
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
# No process can have the PID 2**22 + 1, which is above the kernel's limit.
_PIDS = {"pid-zero": 0, "pid-negative": -1, "pid-init": 1, "pid-unused": 2**22 + 1, "pid-huge": 10**20}


class Overwrite(Tamper):
    kind = "corrupt"
    hows = (*_CONTENTS, *_PIDS)

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        names_here = sum(other.st_ino == status.st_ino for _, other in world.sandbox.files())
        # A file that has a hard link outside the sandbox is left alone, since a write would change it there too.
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > names_here:
            return False
        content = content_of(path)
        if how in _CONTENTS:
            content = _CONTENTS[how](content)
        else:
            pids = b"|".join(b"%d" % pid for pid in world.pids.workers) or b"0"
            content, count = re.subn(rb"(?<![\d.])(?:%s)(?!\d)" % pids, b"%d" % _PIDS[how], content)
            content = content if count else b"%d\n" % _PIDS[how]
        os.chmod(path, status.st_mode | stat.S_IWUSR)
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
            file.write(content)
        os.chmod(path, status.st_mode)
        world.clock.files.modified(status.st_ino)
        return True

    def label(self, action: Action) -> str:
        return f"corrupt {file_label(action)}: {action.how}"

    def told(self, action: Action) -> str:
        return f"overwrites {action.file}"


class Corrupt(FileHazard):
    name = "corrupt"
    summary = "something outside the lock empties one of its files, or overwrites it with garbage or a wrong PID"
    action_kinds = (Overwrite(),)


HAZARD = Corrupt()
