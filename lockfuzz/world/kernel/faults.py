"""The resource and I/O errors that each system call's manual page allows.

None misreports state, as ENOENT, EEXIST, ESRCH, EAGAIN or EBADF would.
"""

SHORT_WRITE = "short"
LOST_REQUEST, LOST_REPLY = "lost-request", "lost-reply"  # the connection is cut before the server acts, or after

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
}


def blocks(name: str, detail: str) -> bool:
    """Whether this is a request for a lock that sleeps until it is granted."""
    if name == "flock":
        return detail in ("LOCK_EX", "LOCK_SH")
    return name == "fcntl" and "SETLKW" in detail and "UNLCK" not in detail


def errors_for(name: str, detail: str) -> tuple[str, ...]:
    if name == "send":
        return LOST_REQUEST, LOST_REPLY
    errors = _ERRORS.get(name, ())
    if name == "open" and "O_CREAT" in detail:
        return (*errors, "ENOSPC")
    if name == "fcntl" and "SETLK" not in detail:
        return ()
    return (*errors, "EINTR") if blocks(name, detail) else errors


ERRNOS = frozenset(error for errors in _ERRORS.values() for error in errors)
EVERY_ERROR = ERRNOS | {LOST_REQUEST, LOST_REPLY}
