"""Works out which file a system call refers to, from its path and file descriptor arguments."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import FileArguments, as_int
from lockfuzz.world.state.tasks import Entry, OpenHandle

_AT_FDCWD = -100
_DELETED = " (deleted)"
_OWN_DESCRIPTOR = re.compile(r"/(?:dev|proc/self|proc/thread-self)/fd/(\d+)(/.+)?")


class Located(NamedTuple):
    path: str  # The absolute path, or the name that /proc gives to a pipe or a socket.
    handle: str  # The path by which the supervisor reaches the same file. For a descriptor it is in /proc.
    given: str = ""  # The path that the call names, made absolute, with any ".." still in it.
    is_absolute: bool = False  # True if the call gave an absolute path, which means the same to the supervisor.

    @property
    def is_by_name(self) -> bool:
        return self.handle == self.path

    def status(self, *, follow: bool = False) -> os.stat_result | None:
        try:
            return os.stat(self.handle, follow_symlinks=follow or self.handle != self.path)
        except OSError:
            return None

    def inode(self) -> int:
        return status.st_ino if (status := self.status()) else 0


def locate(tid: int, positions: FileArguments, arguments: Entry, handles: Mapping[int, OpenHandle] = {}) -> Located:
    descriptor_at, path_at = positions
    path = "" if path_at is None or not arguments[path_at] else ptrace.read_text(tid, arguments[path_at])
    if not path.startswith("/"):
        descriptor = _AT_FDCWD if descriptor_at is None else as_int(arguments[descriptor_at])
        link = f"/proc/{tid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{tid}/fd/{descriptor}"
        known = handles.get(descriptor)
        base = Located(known.path, link) if known and known.path else _behind(link)
        if known:
            known.path = base.path
        if not path or not base.path:
            return base
        path = f"{base.path}/{path}"
    elif not path.startswith(("/proc/", "/dev/fd/")):
        return _by_name(path, True)
    # A process uses a path such as /proc/self/fd/3 to link a nameless file into a folder, for example.
    elif own := _OWN_DESCRIPTOR.fullmatch(path):
        base = _behind(f"/proc/{tid}/fd/{own[1]}")
        if not own[2] or not base.path:
            return base
        path = base.path + own[2]
    return _by_name(path)


@lru_cache(maxsize=4096)
def _by_name(path: str, is_absolute: bool = False) -> Located:
    normal = os.path.normpath(path)
    return Located(normal, normal, path, is_absolute)


def _behind(handle: str) -> Located:
    """Returns the file that a symlink in /proc leads to. The path is empty if the symlink has gone."""
    try:
        return Located(os.readlink(handle).removesuffix(_DELETED), handle)
    except (FileNotFoundError, ProcessLookupError):
        return Located("", handle)
