"""Works out which system calls can affect each other, and so where a pause can matter.

Each system call accesses a few resources: a file's name, its data, its kernel lock, a folder's listing, and so on. The
set of these accesses is the call's footprint. Two calls conflict if they access one resource in ways that do not
commute. Calls that do not conflict give the same result in either order, so a search needs only one of the two orders.
This is the dependence relation on which `systematic.races` bases its partial-order reduction. When in doubt, this
module reports a conflict, because a false conflict costs only time and a missed conflict can hide a bug.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from pathlib import PurePath

from lockfuzz.data.history import STORE, File, Syscall
from lockfuzz.data.names import stable_name


class Mode(IntEnum):
    """The way in which a system call accesses a resource."""

    READ = 0
    WRITE = 1
    # An ADD is a change that commutes with other ADDs, such as two unlocks, or two new names in one folder.
    ADD = 2


# An access is the name of a resource, such as "data app.db", and the mode in which the resource is used.
Access = tuple[str, Mode]
Footprint = frozenset[Access]  # A footprint is the set of all accesses of one system call or one step.

_CONFLICTING = {Mode.READ: (Mode.WRITE, Mode.ADD), Mode.WRITE: tuple(Mode), Mode.ADD: (Mode.READ, Mode.WRITE)}
READS_TIME: Access = "time", Mode.READ
MOVES_TIME: Access = "time", Mode.WRITE
# Every system call has this access, so that every system call conflicts with CHANGES_ANYTHING.
_IS_A_STEP: Access = "anything", Mode.READ
# This access stands for effects that no system call shows, such as those of another thread on a paused worker's memory.
CHANGES_ANYTHING: Access = "anything", Mode.WRITE
# This access stands for any effect outside the sandbox's files, such as on a server or a port, or by a signal.
_ELSEWHERE: Access = "elsewhere", Mode.WRITE
PROCESS_ENDS: Footprint = frozenset({("processes", Mode.WRITE)})

# A failed attempt on a kernel lock reads this resource and an unlock changes it, which makes the two conflict.
_AWAITED = "lock-awaited"
_UNLOCK: tuple[Access, ...] = ("lock-given-up", Mode.ADD), (_AWAITED, Mode.ADD)

REQUESTS = ("send", STORE)
_NAMES = ("mkdir", "symlink", "mknod", "unlink", "rmdir", "rename", "link")
_LOCKS = ("flock", "fcntl")
_CLOSES = ("close", "dup")
_WITHOUT_EFFECT = ("fsync", "thread")
_ON_A_DESCRIPTOR = ("read", "write", "seek", "allocate")


def conflict(first: Iterable[Access], second: Footprint) -> bool:
    """Returns whether the two sets of accesses use some resource in ways that do not commute."""
    return any((resource, other) in second for resource, mode in first for other in _CONFLICTING[mode])


def changes_more_than_locks(footprint: Footprint) -> bool:
    """Returns whether the footprint changes anything other than kernel locks.

    Kernel locks do not count, because a step that took one may also have released it.
    """
    return any(mode is not Mode.READ and not resource.startswith("lock") for resource, mode in footprint)


def is_locked_out(footprint: Footprint) -> bool:
    """Returns whether the step with this footprint failed to get a kernel lock, and changed nothing else."""
    has_failed = any(resource.startswith(_AWAITED) and mode is Mode.READ for resource, mode in footprint)
    return has_failed and not changes_more_than_locks(footprint)


def without_retry_conflicts(footprint: Footprint) -> Footprint:
    """Returns the accesses without those that make a failed attempt on a kernel lock conflict with an unlock.

    The search uses the result to ask whether another worker's step could go differently if the call were paused
    earlier. A failed attempt could not: if it failed after the paused call's unlock, it would also have failed before.
    """
    return frozenset(each for each in footprint if not each[0].startswith(_AWAITED))


def net_footprint(footprint: Footprint, before: Sequence[File], after: Sequence[File], *, server: bool) -> Footprint:
    """Returns the footprint of a whole step, in which changes that the step itself undid count only as reads.

    An example is a journal file that the step creates and deletes. `before` and `after` are the sandbox's files before
    and after the step. `server` says that the step's requests have left the server unchanged.
    """
    names = {stable_name(file.name) for file in (*before, *after)}
    is_listed_alike = [file.name for file in before] == [file.name for file in after]

    def is_put_back(resource: str) -> bool:
        what, _, name = resource.partition(" ")
        if what == "listing":
            return is_listed_alike
        if what in ("name", "data"):
            return name not in names
        return server and what == _ELSEWHERE[0]

    return frozenset((resource, Mode.READ if is_put_back(resource) else mode) for resource, mode in footprint)


def reaches_elsewhere(syscall: Syscall) -> bool:
    """Returns whether the system call may change something that the sandbox's files and kernel locks do not show."""
    if syscall.name in REQUESTS:
        return not syscall.is_private
    if syscall.file:
        return syscall.name == "watch"
    return syscall.name not in _WITHOUT_EFFECT and not _is_a_pid_probe(syscall)


def footprints_of(syscalls: Sequence[Syscall], files: Sequence[File]) -> list[Footprint]:
    """Returns the footprint (the set of resources accessed) of each system call, in order.

    `files` are the sandbox's files around the time of the calls. They tell which names lead to the same inode.
    """
    skipped = _what_a_runtime_adds(syscalls) | _snapshot_reads(syscalls, files)
    return [
        frozenset((_IS_A_STEP, *(() if position in skipped else _accesses(each, files))))
        for position, each in enumerate(syscalls)
    ]


def _what_a_runtime_adds(syscalls: Sequence[Syscall]) -> set[int]:
    """Returns the positions of the system calls that a language runtime makes for itself, and that the lock never sees.

    Between opening a file and using it, a runtime calls stat, seek or ioctl to set up its buffer. A runtime also
    repeats a folder listing until it gets no more entries.
    """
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


def _snapshot_reads(syscalls: Sequence[Syscall], files: Sequence[File]) -> set[int]:
    """Returns the positions of the system calls that only read a SQLite database in WAL mode, or its log.

    Such reads conflict with nothing. What a transaction reads is fixed when the transaction begins, by its lock on the
    WAL index (the `-shm` file).
    """
    logs = {file.name for file in files if file.name.endswith("-wal")}
    if not logs:
        return set()
    names = logs | {name.removesuffix("-wal") for name in logs}
    return {
        position
        for position, each in enumerate(syscalls)
        if each.file in names and not (each.writes or each.request.is_exclusive or each.error == "EAGAIN")
    }


def footprint_of_a_death(files: Sequence[File]) -> Footprint:
    """Returns the accesses of a worker's death, which may release a kernel lock on any file, or end a session."""
    unlocks = ((f"{what} {stable_name(file.name)}", how) for file in files for what, how in _UNLOCK)
    return PROCESS_ENDS | {_ELSEWHERE, *unlocks}


def _is_a_pid_probe(syscall: Syscall) -> bool:
    return syscall.whom is not None and not syscall.request.sends_a_signal


def _accesses(syscall: Syscall, files: Sequence[File]) -> Iterator[Access]:
    """Yields the resources that one system call accesses, whether it acts on a server, on processes or on a file."""
    name = syscall.name
    if reaches_elsewhere(syscall):
        yield _ELSEWHERE
        if name == "send":  # A request may depend on the time, because a server keeps time for its clients.
            yield READS_TIME
    elif syscall.file.startswith("/proc/") or _is_a_pid_probe(syscall):
        yield "processes", Mode.READ
        yield from ((f"lock {stable_name(file.name)}", Mode.READ) for file in files)
    elif syscall.file and name != "send" and name not in _WITHOUT_EFFECT:
        yield from _accesses_to_files(syscall, files)


def _accesses_to_files(syscall: Syscall, files: Sequence[File]) -> Iterator[Access]:
    """Yields the accesses of a system call on a file: to kernel locks, data, names and folder listings."""
    name, mode = syscall.name, Mode.WRITE if syscall.writes else Mode.READ
    paths = [syscall.file, *([syscall.other] if syscall.other and name in ("rename", "link") else [])]
    aliases = {stable_name(each) for each in (*paths, *(file.name for file in files if file.inode == syscall.inode))}
    # A SQLite transaction takes its snapshot of the write-ahead log when it locks the -shm file.
    if name == "fcntl" and syscall.file.endswith("-shm"):
        yield f"data {stable_name(syscall.file.removesuffix('-shm') + '-wal')}", Mode.READ
    if name in _LOCKS or name in _CLOSES:
        yield from ((f"{what} {alias}", how) for alias in aliases for what, how in _lock_accesses(syscall))
        # On NFS, a lock, an unlock or a close also sends the server the data that the client has cached.
        yield from ((f"data {alias}", Mode.WRITE) for alias in aliases if syscall.writes)
        return
    # Reading from a pipe consumes its data, so a read of a pipe counts as a write.
    is_a_pipe = any(file.kind == "pipe" and file.inode == syscall.inode for file in files)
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
    """Returns the accesses of a system call that takes, tests or releases a kernel lock.

    A failed attempt and a successful one conflict with an unlock through different resources. Only a later unlock could
    change the result of a failed attempt, so the search must be able to ignore that conflict alone.
    """
    if syscall.name in _CLOSES or syscall.request.unlocks:
        return _UNLOCK
    if syscall.error or syscall.request.tests_a_lock:
        return ("lock", Mode.READ), (_AWAITED, Mode.READ)
    is_shared = syscall.request.takes_a_lock and not syscall.request.is_exclusive
    return ("lock", Mode.ADD if is_shared else Mode.WRITE), ("lock-given-up", Mode.READ)


@lru_cache(maxsize=4096)
def _folders_of(path: str) -> tuple[str, ...]:
    return tuple(map(str, PurePath(path).parents))
