"""Files beyond the sandbox. One that the workers use as a lock is used can be neither paused nor reset."""

import os
import re

_CLAIMS = ("flock", "fcntl", "link", "rename", "symlink", "mkdir", "mknod", "setxattr")
_LOOKS = ("stat", "access", "readlink")
# What any program may touch, lock or no lock.
_NOBODYS_LOCK = re.compile(
    r"^/(proc|sys|var/lib/libuuid)/|^/dev/(?!shm/|mqueue/)|/__pycache__(/|$)|\.pyc\.\d+$|^/tmp/hsperfdata_"
)
_MOST_REMEMBERED = 1000


class Outside:
    def __init__(self, root: str) -> None:
        self._root = root
        self._written: dict[str, bool] = {}  # and whether it was only appended to

    def matters(self, path: str) -> bool:
        return path.startswith("/") and not path.startswith(self._root) and not _NOBODYS_LOCK.search(path)

    def is_claim(self, name: str, flags: int) -> bool:
        """Whether a call that succeeds leaves something that can keep another process out."""
        return name in _CLAIMS or (name == "open" and flags & (os.O_CREAT | os.O_EXCL) == os.O_CREAT | os.O_EXCL)

    def is_read_back(self, name: str, flags: int, path: str) -> bool:
        """A file that is only ever written, such as a log, shares nothing."""
        mode = flags & os.O_ACCMODE
        if name == "open":
            is_read_back = path in self._written and mode != os.O_WRONLY
        else:  # a logger looks at its file's size
            is_read_back = name in _LOOKS and self._written.get(path) is False
        writes = name == "truncate" or (name == "open" and (mode != os.O_RDONLY or flags & os.O_CREAT))
        if writes and len(self._written) < _MOST_REMEMBERED:
            self._written[path] = bool(flags & os.O_APPEND) and self._written.get(path, True)
        return is_read_back
