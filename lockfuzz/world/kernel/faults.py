"""The resource and I/O errors that each system call's manual page allows.

None misreports state, as ENOENT, EEXIST, ESRCH or EBADF would, or EAGAIN from a lock.
"""

from lockfuzz.data.history import AWAIT, CANCEL, CTRL_C, LOST_REPLY, LOST_REQUEST

SHORT_WRITE = "short"
# Where Python raises at once, and nothing has happened yet. No code can be safe at a close, and Python passes over
# an error of stat or access.
_INTERRUPTIBLE = (
    *("open", "read", "write", "readlink", "listdir", "flock", "fcntl", "fsync", "truncate", "unlink", "rmdir"),
    *("mkdir", "mknod", "rename", "link", "symlink", "chmod", "utime", "allocate", "setxattr", "kill", "send"),
)
_ERRORS = {
    "open": ("EMFILE",),
    "close": ("EIO",),
    "read": ("EIO", "EINTR"),
    "write": ("ENOSPC", "EIO", "EINTR", SHORT_WRITE),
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
    "utime": ("EIO",),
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


def errors_for(name: str, detail: str) -> tuple[str, ...]:
    interruptions = (CTRL_C, CANCEL) if name in _INTERRUPTIBLE else (CANCEL,) if name in (*_ERRORS, AWAIT) else ()
    return (*_failures_of(name, detail), *interruptions)


def _failures_of(name: str, detail: str) -> tuple[str, ...]:
    if name == "send":
        return LOST_REQUEST, LOST_REPLY
    errors = _ERRORS.get(name, ())
    if name == "open" and "O_CREAT" in detail:
        return (*errors, "ENOSPC")
    if name == "fcntl" and "SETLK" not in detail:
        return ()
    return (*errors, "EINTR") if blocks(name, detail) else errors


ERRNOS = frozenset(error for errors in _ERRORS.values() for error in errors)
EVERY_ERROR = ERRNOS | {LOST_REQUEST, LOST_REPLY, CTRL_C, CANCEL}
