"""The resource and I/O errors that each system call can give for a file on a disk.

None misreports state, as ENOENT, EEXIST, ESRCH or EBADF would, or EAGAIN from a lock.
"""

from lockfuzz.data.history import AWAIT, CANCEL, CTRL_C, LOST_REPLY, LOST_REQUEST, SENT_TWICE

SHORT_WRITE = "short"
# Where Python raises at once, and nothing has happened yet. No code can be safe at a close, and Python passes over
# an error of stat or access.
_INTERRUPTIBLE = (
    *("open", "read", "write", "readlink", "listdir", "flock", "fcntl", "fsync", "truncate", "unlink", "rmdir"),
    *("mkdir", "mknod", "rename", "link", "symlink", "chmod", "utime", "allocate", "setxattr", "kill", "send"),
)
_CHANGE_A_FILE = (
    *("write", "truncate", "allocate", "utime", "chmod", "chown", "setxattr", "removexattr"),
    *("unlink", "rmdir", "rename", "link"),
)
_NOT_IDEMPOTENT = ("mkdir", "symlink", "link", "unlink", "rmdir", "rename")
_ERRORS = {
    "open": ("EMFILE",),
    "close": ("EIO",),
    "read": ("EIO",),
    "write": ("ENOSPC", "EIO", SHORT_WRITE),
    "stat": ("ENOMEM",),
    "readlink": ("EIO",),
    "flock": ("ENOLCK",),
    "fcntl": ("ENOLCK",),
    "fsync": ("EIO",),
    "truncate": ("EIO",),
    "unlink": ("EIO",),
    "rmdir": ("ENOMEM",),
    "mkdir": ("ENOSPC",),
    "mknod": ("ENOSPC",),
    "rename": ("ENOSPC",),
    "link": ("ENOSPC", "EIO"),
    "symlink": ("ENOSPC", "EIO"),
    "chmod": ("EIO",),
    "utime": ("EROFS",),
    "allocate": ("ENOSPC",),
    "setxattr": ("ENOSPC",),
    "pidfd_open": ("EMFILE",),
    "thread": ("EAGAIN",),
}


def blocks(name: str, detail: str) -> bool:
    """Whether this is a request for a lock that sleeps until it is granted."""
    if name == "flock":
        return detail in ("LOCK_EX", "LOCK_SH")
    return name == "fcntl" and "SETLKW" in detail and "UNLCK" not in detail


def needs_a_writable_disk(name: str, detail: str, *, exists: bool) -> bool:
    """Whether the call gives EROFS once its file system has turned read-only. `exists` is said of its first path."""
    if name == "open":
        return not (exists and "O_EXCL" in detail) and (exists or "O_CREAT" in detail) and detail != "O_RDONLY"
    return name in _CHANGE_A_FILE or (name in ("mkdir", "mknod", "symlink") and not exists)


def errors_for(name: str, detail: str) -> tuple[str, ...]:
    interruptions = (CTRL_C, CANCEL) if name in _INTERRUPTIBLE else (CANCEL,) if name in (*_ERRORS, AWAIT) else ()
    return (*_failures_of(name, detail), *interruptions, *[SENT_TWICE] * (name in _NOT_IDEMPOTENT))


def _failures_of(name: str, detail: str) -> tuple[str, ...]:
    if name == "send":
        return LOST_REQUEST, LOST_REPLY
    errors = _ERRORS.get(name, ())
    if name == "open" and "O_CREAT" in detail:
        return (*errors, "ENOSPC")
    # An unlock needs no new record, and a descriptor that only reads has nothing to write back when it is closed.
    if (name == "fcntl" and "SETLK" not in detail) or (name in ("flock", "fcntl") and "UN" in detail):
        return ()
    if name == "close" and detail == "O_RDONLY":
        return ()
    return (*errors, "EINTR") if blocks(name, detail) else errors


ERRNOS = frozenset(error for errors in _ERRORS.values() for error in errors) | {"EINTR"}
EVERY_ERROR = ERRNOS | {LOST_REQUEST, LOST_REPLY, CTRL_C, CANCEL, SENT_TWICE}
