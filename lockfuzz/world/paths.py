"""Which file a system call means."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import FileArguments, as_int
from lockfuzz.world.tasks import Entry

_AT_FDCWD = -100
_DELETED = " (deleted)"
_OWN_DESCRIPTOR = re.compile(r"/(?:dev|proc/self|proc/thread-self)/fd/(\d+)(/.+)?")


class Located(NamedTuple):
    path: str  # absolute, or what /proc calls a pipe or a socket
    handle: str  # a path through which we reach that very file
    given: str = ""  # for a file that a call names: the absolute path, with any ".." still in it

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


def locate(tid: int, place: FileArguments, arguments: Entry) -> Located:
    descriptor_at, path_at = place
    path = "" if path_at is None or not arguments[path_at] else ptrace.read_text(tid, arguments[path_at])
    if not path.startswith("/"):
        descriptor = _AT_FDCWD if descriptor_at is None else as_int(arguments[descriptor_at])
        base = _behind(f"/proc/{tid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{tid}/fd/{descriptor}")
        if not path or not base.path:
            return base
        path = f"{base.path}/{path}"
    elif not path.startswith(("/proc/", "/dev/")):
        return _by_name(path)
    elif own := _OWN_DESCRIPTOR.fullmatch(path):  # as when a file without a name is linked into place
        base = _behind(f"/proc/{tid}/fd/{own[1]}")
        if not own[2] or not base.path:
            return base
        path = base.path + own[2]
    return _by_name(path)


@lru_cache(maxsize=4096)
def _by_name(path: str) -> Located:
    normal = os.path.normpath(path)
    return Located(normal, normal, path)


def _behind(handle: str) -> Located:
    try:
        return Located(os.readlink(handle).removesuffix(_DELETED), handle)
    except (FileNotFoundError, ProcessLookupError):
        return Located("", handle)
