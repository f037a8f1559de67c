"""Lists the faults that can be injected into each system call.

The errnos are the resource and I/O errors that the call can really give for a file on a disk. None of them misreports
the state of a file or a process, as ENOENT, EEXIST, ESRCH or EBADF would, or EAGAIN from a request for a lock.
"""

from lockfuzz.data.exchange import CHANGE_ATTRIBUTES, CHANGE_CONTENT, CHANGE_NAMES, MAKE_A_FILE, Request
from lockfuzz.data.history import AWAIT, CANCEL, CTRL_C, LOST_REPLY, LOST_REQUEST, SENT_TWICE, SHORT_WRITE

# Ctrl-C can be injected at these calls, where Python raises at once and before the call has had any effect. `close` is
# left out because no code can be safe from an interrupt there. `stat` and `access` are left out because Python ignores
# an error from them.
_INTERRUPTIBLE = (
    *("open", "read", "write", "readlink", "listdir", "flock", "fcntl", "fsync", "truncate", "unlink", "rmdir"),
    *("mkdir", "mknod", "rename", "link", "symlink", "chmod", "utime", "allocate", "setxattr", "kill", "send"),
)
_CHANGE_A_FILE = CHANGE_CONTENT | CHANGE_ATTRIBUTES | CHANGE_NAMES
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


def needs_a_writable_disk(request: Request, *, exists: bool) -> bool:
    """Returns whether the call gives EROFS on a read-only file system. `exists` is about its first path."""
    if request.name == "open":
        writes = not request.is_read_only or request.creates or request.empties
        return writes and not request.insists_on_creating if exists else request.creates
    return request.name in _CHANGE_A_FILE or (request.name in MAKE_A_FILE and not exists)


def errors_for(request: Request) -> tuple[str, ...]:
    name, errors = request.name, _failures_of(request)
    if name in _INTERRUPTIBLE:
        errors += (CTRL_C, CANCEL)
    elif name in _ERRORS or name == AWAIT:
        errors += (CANCEL,)
    if name in _NOT_IDEMPOTENT:
        errors += (SENT_TWICE,)
    return errors


def _failures_of(request: Request) -> tuple[str, ...]:
    name = request.name
    if name == "send":
        return LOST_REQUEST, LOST_REPLY
    errors = _ERRORS.get(name, ())
    if request.creates:
        return (*errors, "ENOSPC")
    # Only taking a lock can fail with ENOLCK, because an unlock or a query needs no new lock record in the kernel.
    if name in ("flock", "fcntl") and not request.takes_a_lock:
        return ()
    # Closing a read-only descriptor cannot fail, because it has no data to write back.
    if name == "close" and request.is_read_only:
        return ()
    return (*errors, "EINTR") if request.blocks else errors


ERRNOS = frozenset(error for errors in _ERRORS.values() for error in errors) | {"EINTR"}
EVERY_ERROR = ERRNOS | {LOST_REQUEST, LOST_REPLY, CTRL_C, CANCEL, SENT_TWICE}
