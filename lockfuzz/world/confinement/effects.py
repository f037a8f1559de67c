"""Works out what a system call would do to each file that it names."""

import os
from enum import Enum

from lockfuzz.data.constants import O_PATH, O_TMPFILE
from lockfuzz.data.exchange import (
    CHANGE_ATTRIBUTES,
    CHANGE_CONTENT,
    CHANGE_NAMES,
    MAKE_A_FILE,
    OFD_SETLK,
    OFD_SETLKW,
    SETLEASE,
    SETLK,
    SETLKW,
)
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.state.tasks import Entry

IOCTL_WRITES = 1 << 30  # The request passes data to the kernel, and so may change the file.
IOCTL_READS = 1 << 31  # An old request, such as one to a terminal, has neither bit, whatever it does.
_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400
# The position of the flags, in each call that takes AT_SYMLINK_NOFOLLOW.
_FLAGS_AT = {
    **dict.fromkeys(("statx", "setxattrat", "getxattrat", "listxattrat", "removexattrat"), 2),
    **dict.fromkeys(("newfstatat", "faccessat2", "fchmodat2", "utimensat"), 3),
    **dict.fromkeys(("fchownat", "execveat"), 4),
}
_SET_A_LOCK = (SETLK, SETLKW, OFD_SETLK, OFD_SETLKW, SETLEASE)
_ACT_ON_THE_NAME = MAKE_A_FILE | CHANGE_NAMES | {"readlink"}
_NEVER_FOLLOW = ("lstat", "lchown", "lsetxattr", "lgetxattr", "llistxattr", "lremovexattr")


class SideEffect(Enum):
    """Each value is the verb by which a message describes the attempt."""

    LOOKS = "look at"
    CREATES = "create"  # Fails if the name is taken.
    CREATES_IF_MISSING = "open"  # Opens an existing file only for reading.
    CREATES_INSIDE = "make a file in"  # As O_TMPFILE does.
    APPENDS = "append to"
    WRITES = "write to"
    CHANGES = "change"
    DELETES = "delete"
    RENAMES = "rename"
    REPLACES = "replace"
    LINKS = "make a hard link to"
    LOCKS = "lock"


# A call's effect on each of its files. `write` is not listed, because it was decided on when the file was opened.
EFFECTS = {
    **dict.fromkeys(MAKE_A_FILE, (SideEffect.CREATES,)),
    **dict.fromkeys((CHANGE_CONTENT | CHANGE_ATTRIBUTES) - {"write"}, (SideEffect.CHANGES,)),
    **dict.fromkeys(("unlink", "rmdir"), (SideEffect.DELETES,)),
    "rename": (SideEffect.RENAMES, SideEffect.REPLACES),
    "link": (SideEffect.LINKS, SideEffect.CREATES),
    "flock": (SideEffect.LOCKS,),
}


def effects_of(tid: int, spec: Spec, arguments: Entry) -> tuple[SideEffect, ...]:
    """Returns the system call's effect on each file that it names, in the order of `spec.files`."""
    if spec.name == "open":
        return (_of_opening(open_flags(tid, spec, arguments)),)
    if spec.name == "fcntl" and as_int(arguments[1]) in _SET_A_LOCK:
        return (SideEffect.LOCKS,)
    if spec.name == "ioctl" and arguments[1] & (IOCTL_READS | IOCTL_WRITES) != IOCTL_READS:
        return (SideEffect.CHANGES,)
    return EFFECTS.get(spec.name, (SideEffect.LOOKS,))


def open_flags(tid: int, spec: Spec, arguments: Entry) -> int:
    if spec.kernel_name == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    if spec.kernel_name == "openat2":
        return ptrace.read_pair(tid, arguments[spec.argument])[0]
    return as_int(arguments[spec.argument]) if spec.name == "open" else 0


def resolve_flags(tid: int, spec: Spec, arguments: Entry) -> int:
    """Returns the RESOLVE_ flags with which an openat2 limits where its path may lead, or 0 for any other call."""
    return ptrace.read_pair(tid, arguments[spec.argument] + 8)[1] if spec.kernel_name == "openat2" else 0


def follows_last_link(tid: int, spec: Spec, arguments: Entry) -> bool:
    """Returns whether the call follows a symlink at the end of its path, instead of acting on the symlink itself."""
    if spec.name == "open":
        flags = open_flags(tid, spec, arguments)
        return not flags & os.O_NOFOLLOW and not _is_exclusive(flags)
    if spec.kernel_name == "linkat":
        return bool(arguments[4] & _AT_SYMLINK_FOLLOW)
    if spec.kernel_name in _FLAGS_AT:
        return not arguments[_FLAGS_AT[spec.kernel_name]] & _AT_SYMLINK_NOFOLLOW
    return spec.name not in _ACT_ON_THE_NAME and spec.kernel_name not in _NEVER_FOLLOW


def _is_exclusive(flags: int) -> bool:
    return bool(flags & os.O_CREAT and flags & os.O_EXCL)


def _of_opening(flags: int) -> SideEffect:
    if flags & O_PATH:
        return SideEffect.LOOKS
    if flags & O_TMPFILE == O_TMPFILE:
        return SideEffect.CREATES_INSIDE
    if _is_exclusive(flags):
        return SideEffect.CREATES
    if flags & os.O_TRUNC:
        return SideEffect.WRITES
    if flags & os.O_ACCMODE != os.O_RDONLY:
        return SideEffect.APPENDS if flags & os.O_APPEND else SideEffect.WRITES
    return SideEffect.CREATES_IF_MISSING if flags & os.O_CREAT else SideEffect.LOOKS
