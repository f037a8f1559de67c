"""Which system calls can affect each other, and so where a pause can matter.

Each system call accesses a few resources: a file's name, its data, its kernel lock, a folder's listing, and so on. Two
calls conflict if they access one resource in ways that do not commute. Calls that do not conflict give the same result
in either order, so a search needs only one of the two orders. When in doubt, this module reports a conflict.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from pathlib import PurePath

from lockfuzz.data.history import STORE, File, Syscall
from lockfuzz.data.names import stable_name


class Mode(IntEnum):
    READ = 0
    WRITE = 1
    ADD = 2  # A change that commutes with others of its kind, such as two unlocks, or two new names in one folder.


Access = tuple[str, Mode]
Footprint = frozenset[Access]

_CONFLICTING = {Mode.READ: (Mode.WRITE, Mode.ADD), Mode.WRITE: tuple(Mode), Mode.ADD: (Mode.READ, Mode.WRITE)}
READS_TIME: Access = "time", Mode.READ
MOVES_TIME: Access = "time", Mode.WRITE
_IS_A_STEP: Access = "anything", Mode.READ
# An action whose effect no system call shows, such as one by another thread of the paused worker, has this footprint.
CHANGES_ANYTHING: Access = "anything", Mode.WRITE
_ELSEWHERE: Access = "elsewhere", Mode.WRITE  # A server, a port or a signal.
PROCESS_ENDS: Footprint = frozenset({("processes", Mode.WRITE)})

_AWAITED = "lock-awaited"
_UNLOCK: tuple[Access, ...] = ("lock-given-up", Mode.ADD), (_AWAITED, Mode.ADD)

REQUESTS = ("send", STORE)
_NAMES = ("mkdir", "symlink", "mknod", "unlink", "rmdir", "rename", "link")
_LOCKS = ("flock", "fcntl")
_CLOSES = ("close", "dup")
_WITHOUT_EFFECT = ("fsync", "thread")
_ON_A_DESCRIPTOR = ("read", "write", "seek", "allocate")


def conflict(first: Iterable[Access], second: Footprint) -> bool:
    return any((resource, other) in second for resource, mode in first for other in _CONFLICTING[mode])


def leaves_a_trace(footprint: Footprint) -> bool:
    """Whether it changes more than a kernel lock, which may have been given back."""
    return any(mode is not Mode.READ and not resource.startswith("lock") for resource, mode in footprint)


def is_locked_out(footprint: Footprint) -> bool:
    """Whether a step failed to get a kernel lock, and changed nothing."""
    has_failed = any(resource.startswith(_AWAITED) and mode is Mode.READ for resource, mode in footprint)
    return has_failed and not leaves_a_trace(footprint)


def as_it_could_be_sooner(footprint: Footprint) -> Footprint:
    """What could go another way if it came before more of the other call. A lock that was taken would still be."""
    return frozenset(each for each in footprint if not each[0].startswith(_AWAITED))


def net_footprint(footprint: Footprint, before: Sequence[File], after: Sequence[File], *, server: bool) -> Footprint:
    """A whole step only reads what it puts back as it was, such as a journal that it creates and deletes.

    `server` says that the step's requests have left the server as it was.
    """
    names = {stable_name(file.name) for file in (*before, *after)}
    is_listed_alike = [file.name for file in before] == [file.name for file in after]

    def is_put_back(resource: str) -> bool:
        what, _, name = resource.partition(" ")
        if what == "listing":
            return is_listed_alike
        return name not in names if what in ("name", "data") else server and what == _ELSEWHERE[0]

    return frozenset((resource, Mode.READ if is_put_back(resource) else mode) for resource, mode in footprint)


def reaches_elsewhere(syscall: Syscall) -> bool:
    """Whether it may change something that the sandbox's files and locks do not show."""
    if syscall.name in REQUESTS:
        return not syscall.is_private
    if syscall.file:
        return syscall.name == "watch"
    return syscall.name not in _WITHOUT_EFFECT and not _is_a_pid_probe(syscall)


def footprints_of(syscalls: Sequence[Syscall], files: Sequence[File]) -> list[Footprint]:
    """`files` are those of the sandbox around that time. They tell which names lead to the same file."""
    skipped = _what_a_runtime_adds(syscalls) | _looks_through_a_snapshot(syscalls, files)
    return [
        frozenset((_IS_A_STEP, *(() if position in skipped else _accesses(each, files))))
        for position, each in enumerate(syscalls)
    ]


def _what_a_runtime_adds(syscalls: Sequence[Syscall]) -> set[int]:
    """Between opening a file and using it, a runtime sizes its buffer. It also lists a folder until it gets nothing."""
    added, looks, last = set(), None, None
    for position, each in enumerate(syscalls):
        is_same_file = last is not None and (last.worker, last.file) == (each.worker, each.file)
        if is_same_file and looks is not None and each.name in ("stat", "seek", "ioctl"):
            looks.append(position)
        else:
            if is_same_file and looks and each.name in ("read", "write", "listdir"):
                added.update(looks)
            looks = list[int]() if each.name == "open" else None
        if is_same_file and last and last.name == each.name == "listdir":
            added.add(position)
        last = each
    return added


def _looks_through_a_snapshot(syscalls: Sequence[Syscall], files: Sequence[File]) -> set[int]:
    """In SQLite's WAL mode, what a transaction reads is fixed by the lock on the index with which it begins."""
    logs = {file.name for file in files if file.name.endswith("-wal")}
    names = logs | {name.removesuffix("-wal") for name in logs}
    return {
        position
        for position, each in enumerate(syscalls if names else ())
        if each.file in names and not (each.writes or "WRLCK" in each.detail or each.outcome == "EAGAIN")
    }


def footprint_of_a_death(files: Sequence[File]) -> Footprint:
    unlocks = ((f"{what} {stable_name(file.name)}", how) for file in files for what, how in _UNLOCK)
    return PROCESS_ENDS | {_ELSEWHERE, *unlocks}


def _is_a_pid_probe(syscall: Syscall) -> bool:
    return syscall.detail.endswith("signal 0") or syscall.name in ("pidfd_open", "getpgid", "getsid")


def _accesses(syscall: Syscall, files: Sequence[File]) -> Iterator[Access]:
    name = syscall.name
    if reaches_elsewhere(syscall):
        yield _ELSEWHERE
        if name == "send":  # A server keeps time for its clients.
            yield READS_TIME
    elif syscall.file.startswith("/proc/") or _is_a_pid_probe(syscall):
        yield "processes", Mode.READ
        yield from ((f"lock {stable_name(file.name)}", Mode.READ) for file in files)
    elif syscall.file and name != "send" and name not in _WITHOUT_EFFECT:
        yield from _accesses_to_files(syscall, files)


def _accesses_to_files(syscall: Syscall, files: Sequence[File]) -> Iterator[Access]:
    name, mode = syscall.name, Mode.WRITE if syscall.writes else Mode.READ
    paths = [syscall.file, *([syscall.detail.removeprefix("to ")] if syscall.detail.startswith("to ") else [])]
    aliases = {stable_name(each) for each in (*paths, *(file.name for file in files if file.inode == syscall.inode))}
    if name == "fcntl" and syscall.file.endswith("-shm"):  # This is where a transaction takes its snapshot.
        yield f"data {stable_name(syscall.file.removesuffix('-shm') + '-wal')}", Mode.READ
    if name in _LOCKS or name in _CLOSES:
        yield from ((f"{what} {alias}", how) for alias in aliases for what, how in _lock_accesses(syscall))
        # On NFS, these calls send the data that their machine has written.
        yield from ((f"data {alias}", Mode.WRITE) for alias in aliases if syscall.writes)
        return
    is_a_pipe = any(file.kind == "pipe" and file.inode == syscall.inode for file in files)  # A read empties it.
    if syscall.writes or is_a_pipe or name not in ("open", *_NAMES):
        yield from ((f"data {alias}", Mode.WRITE if is_a_pipe else mode) for alias in aliases)
    if name in _ON_A_DESCRIPTOR:
        return
    changes_a_name = syscall.writes and name in ("open", *_NAMES)
    for path in map(stable_name, paths):
        folders = _folders_of(path)
        yield f"name {path}", Mode.WRITE if changes_a_name else Mode.READ
        yield from ((f"name {folder}", Mode.READ) for folder in folders)
        if changes_a_name and folders:
            yield f"listing {folders[0]}", Mode.ADD
        if name in ("listdir", "stat", "rmdir", "rename"):
            yield f"listing {path}", Mode.READ


def _lock_accesses(syscall: Syscall) -> tuple[Access, ...]:
    """A try that failed is kept apart from one that won, since only a later unlock could change its result."""
    if syscall.name in _CLOSES or "UN" in syscall.detail:
        return _UNLOCK
    if syscall.outcome != "ok" or "GETLK" in syscall.detail:
        return ("lock", Mode.READ), (_AWAITED, Mode.READ)
    is_shared = "LOCK_SH" in syscall.detail or "F_RDLCK" in syscall.detail
    return ("lock", Mode.ADD if is_shared else Mode.WRITE), ("lock-given-up", Mode.READ)


@lru_cache(maxsize=4096)
def _folders_of(path: str) -> tuple[str, ...]:
    return tuple(map(str, PurePath(path).parents))
