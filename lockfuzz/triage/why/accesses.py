"""Turns a history into a list of accesses, and says which accesses concern the same thing.

An access is one system call or server request, together with the lock call that made it. A file that is deleted or
overwritten from outside counts as an access too.
"""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property

from lockfuzz.data.history import BACKGROUND, STORE, Action, Event, Point, Reply, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.hazards import SEMANTICS
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.oracle.state import CALL_KINDS

BETWEEN_CALLS, OUTSIDE = "between calls", "outside"  # These are the kinds of a `TracedCall` that is no lock call.
_REMOVALS = ("unlink", "rmdir", "rename")
_LOOKS = ("stat", "access", "read", "readlink", "listdir", "getxattr", "listxattr")
_PROBES = ("kill", "pidfd_open")
_SQLITE_SUFFIX = re.compile(r"-(journal|wal|shm)$")
# A request that matches changes nothing in the server. A SELECT that calls a locking function does not match.
_ONLY_READS = re.compile(
    r"(?i)(select(?!.*(advisory_\w*lock|for update))|[mh]?get|hgetall|h?exists|p?ttl|lrange|llen|smembers|sismember"
    r"|scard|zrange|zscore|zcard|zrank|keys|scan|type|time)\b"
)
_TOUCH_NO_DATA = ("BEGIN", "START", "COMMIT", "ROLLBACK", "EXEC", "DISCARD", "WATCH", "UNWATCH", "SCRIPT")


@dataclass(frozen=True)
class PauseRecord:
    step: int
    point: Point


@dataclass(eq=False)
class TracedCall:
    """Records one lock call or operation: what it accessed, where it was paused, and how it ended."""

    action: Action
    kind: str
    step: int  # The call began in this step. Steps are counted from 1, as in a timeline.
    accesses: list["Access"] = field(default_factory=list)
    pauses: list[PauseRecord] = field(default_factory=list)
    reply: Reply | None = None  # This is the reply with which the call ended, if it did.
    last_step: int = 0  # The call ended in this step, by its reply or by its worker's death.
    is_an_orphans: bool = False  # The worker was already dead, so a process that it had started made the accesses.
    parent: str = ""  # If the worker is a forked child, this is the worker that forked it.
    is_a_retry: bool = False  # This release follows a release by the same worker that raised an exception.
    is_a_rerun: bool = False  # The worker had died, and this call starts a new process with the same letter.

    @property
    def worker(self) -> str:
        return self.action.worker

    @property
    def was_killed(self) -> bool:
        return bool(self.last_step) and not self.reply

    @property
    def status(self) -> str:
        return self.reply.status if self.reply else ""


@dataclass(eq=False)
class Access:
    order: int  # This is the access's position among all accesses of the history.
    step: int
    call: TracedCall
    syscall: Syscall
    creates: bool = False  # The access makes a new file or a new name.
    # The access is a stat of a file that its call already has open, or a read at the end of a file. Runtimes make such
    # system calls by themselves, and the lock learns nothing new from them.
    is_incidental: bool = False
    # If true, this is a temporary file, which a call writes and then renames or links to its final name.
    is_temporary: bool = False
    database: str = ""  # If the file belongs to a SQLite database, this is the name of the database's main file.

    @property
    def is_ok(self) -> bool:
        return not self.syscall.error

    @property
    def is_a_request(self) -> bool:
        syscall = self.syscall
        is_routine = syscall.is_private or syscall.file in _TOUCH_NO_DATA
        return syscall.name in ("send", STORE) and not is_routine

    @property
    def is_a_probe(self) -> bool:
        """Says whether the access asks if another process is alive."""
        return self.syscall.name in _PROBES or bool(
            self.syscall.file and self.syscall.whom and self.syscall.whom.worker
        )

    @property
    def asks_for_a_lock(self) -> bool:
        return self.syscall.request.takes_a_lock or self.syscall.name == "bind"

    @property
    def takes_a_lock(self) -> bool:
        return self.asks_for_a_lock and self.is_ok

    @property
    def unlocks(self) -> bool:
        return self.syscall.request.unlocks

    @property
    def removes(self) -> bool:
        return self.is_ok and self.syscall.name in _REMOVALS

    @property
    def changes_a_name(self) -> bool:
        return self.creates or self.removes

    @property
    def changes(self) -> bool:
        """Says whether the access changes what other workers can see, or is a request that may do so."""
        syscall = self.syscall
        if self.is_a_request:
            return not _ONLY_READS.match(syscall.other)
        return syscall.writes and (not self.database or syscall.name == "write")

    @property
    def looks(self) -> bool:
        """Says whether the access tells its call something about the shared state."""
        syscall = self.syscall
        if self.database:  # In WAL mode a transaction may read nothing from disk, but it begins by locking the index.
            shares = syscall.request.takes_a_lock and not syscall.request.is_exclusive
            return syscall.name == "read" or (syscall.file.endswith("-shm") and shares)
        if syscall.injected or self.is_incidental or self.is_a_probe:
            return False
        if self.is_a_request:
            return syscall.name == "send"
        return syscall.name in _LOOKS or syscall.error in ("ENOENT", "EEXIST", "ENOTEMPTY")

    @property
    def destination(self) -> str:
        """Returns the new name that a rename or a link gives its file, or an empty string for any other access."""
        is_a_move = self.syscall.name in ("rename", "link")
        return self.syscall.other if is_a_move else ""

    @property
    def names(self) -> set[str]:
        """Returns the names that the access uses. A name with a star is left out, since it may stand for many files."""
        return {name for name in (self.syscall.file, self.destination) if name and "*" not in name}

    def concerns(self, other: "Access") -> bool:
        """Returns whether two accesses are about the same file, folder, database, key or table."""
        own, theirs = self.syscall, other.syscall
        if self.is_a_request or other.is_a_request:
            may_be_the_same = own.subject == theirs.subject or not (own.subject and theirs.subject)
            return self.is_a_request and other.is_a_request and may_be_the_same
        if self.database or other.database:
            return self.database == other.database
        is_one_file = bool(own.inode and own.inode == theirs.inode) or bool(self.names & other.names)
        is_one_file |= self.call is other.call and own.file == theirs.file != ""
        return is_one_file or self._covers(other) or other._covers(self)

    def _covers(self, other: "Access") -> bool:
        """Returns whether this access lists, moves or deletes a folder that contains the other access's file."""
        folder, paths = self.syscall.file, {other.syscall.file, other.destination} - {""}
        if self.syscall.name == "listdir":
            return other.changes_a_name and any((os.path.dirname(path) or ".") == folder for path in paths)
        return self.removes and any(path.startswith(f"{name}/") for name in self.names for path in paths)


class AccessLog:
    """Holds the accesses and calls of a case's history, in order."""

    def __init__(self, case: Case, traits: Traits) -> None:
        self.case, self.traits, self.history, self.hazards = case, traits, case.history, case.hazards
        self.has_two_holders = case.code.startswith("one-holder")
        self.loses_data = case.code in ("guarded-data", "serializable")
        self.accesses: list[Access] = []
        self.calls: list[TracedCall] = []
        # These are the acquire calls of the workers that are sure to hold the lock after the last step.
        self.holders: list[TracedCall] = []
        self._current: dict[tuple[str, int], TracedCall] = {}
        self._dead: set[str] = set()
        self._inodes: set[int] = set()
        files = (each.file for event in case.history for each in event.syscalls)
        self._databases = {_SQLITE_SUFFIX.sub("", file) for file in files if _SQLITE_SUFFIX.search(file)}
        checker, acquires = Checker(traits, SEMANTICS), {}
        for step, event in enumerate(case.history, 1):
            self._add(step, event)
            checker.add(event)
            for hold in checker.state.entered:
                acquires[hold] = self._current[hold.by.worker, hold.by.thread]
        self.holders = [acquires[hold] for hold in checker.state.holds if hold.is_sure]
        temporary = {name for call in self.calls for name in _temporary_names(call)}
        for access in self.accesses:
            access.is_temporary = access.syscall.file in temporary

    def event(self, step: int) -> Event:
        return self.history[step - 1]

    def has_step(self, kind: str) -> bool:
        return any(event.action.kind == kind for event in self.history)

    def latest_call(self, worker: str, thread: int = 0) -> TracedCall | None:
        return self._current.get((worker, thread))

    def death_after(self, access: Access) -> Event | None:
        """Returns the step in which the worker that made this access died, or None if the worker is still alive."""
        later = self.history[access.step - 1 :]
        return next((event for event in later if any(each.worker == access.call.worker for each in event.deaths)), None)

    def lock_call_of(self, access: Access) -> TracedCall:
        """Returns the access's own call or, for an access between calls, the latest earlier call of its worker."""
        call = access.call
        if call.kind != BETWEEN_CALLS or call.is_an_orphans:
            return call
        own = [each for each in self.calls if each.worker == call.worker and each.kind != BETWEEN_CALLS]
        return next((each for each in reversed(own) if each.step <= access.step), call)

    def parent_of(self, worker: str) -> str:
        """Returns the worker that forked this worker, or an empty string."""
        return next((event.action.worker for event in self.history if worker and event.action.child == worker), "")

    def last_change_to(self, access: Access) -> Access | None:
        """Returns the latest earlier access by another call that changed what this access is about."""
        earlier = reversed(self.accesses[: access.order])
        return next((each for each in earlier if each.call is not access.call and is_change_to(each, access)), None)

    def is_shared(self, access: Access) -> bool:
        """Returns False for an access to a temporary file, or to a file with a random name that nobody else sees."""
        if access.is_temporary and not access.destination:
            return False
        is_random = "*" in access.syscall.file and not access.names
        return not is_random or any(each.call is not access.call and each.concerns(access) for each in self.accesses)

    def shared_changes(self, accesses: list[Access]) -> list[Access]:
        return [each for each in accesses if each.changes and self.is_shared(each)]

    @cached_property
    def surprises(self) -> list[Access]:
        """Returns the accesses that got another answer on NFS than a local disk would have given."""
        return [each for each in self.accesses if each.syscall.truth]

    def _add(self, step: int, event: Event) -> None:
        action = event.action
        if action.kind in CALL_KINDS:
            is_a_rerun = action.worker in self._dead
            self._dead.discard(action.worker)
            kind = self.traits.entry if CALL_KINDS[action.kind] == "acquire" else CALL_KINDS[action.kind]
            previous = self._current.get((action.worker, action.thread))
            started = self._current[action.worker, action.thread] = self._new_call(action, kind, step)
            started.is_a_rerun = is_a_rerun
            started.is_a_retry = (
                previous is not None and previous.kind == kind == "release" and previous.status == "raised"
            )
        elif action.kind in ("unlink", "corrupt"):
            self._add_tampering(step, action)
        between_calls: dict[str, TracedCall] = {}
        for syscall in event.syscalls:
            call = self._current.get((syscall.worker, syscall.thread))
            if not call or call.last_step or not syscall.nth:
                if syscall.worker not in between_calls:
                    own = action if action.worker == syscall.worker else Action("", syscall.worker, thread=BACKGROUND)
                    between_calls[syscall.worker] = self._new_call(own, BETWEEN_CALLS, step)
                call = between_calls[syscall.worker]
            self._add_access(step, call, syscall)
        for reply in event.replies:
            call = self._current[reply.worker, reply.thread]
            if reply.at:
                call.pauses.append(PauseRecord(step, reply.at))
            elif reply.status != "waiting":
                call.reply, call.last_step = reply, step
        self._dead |= {death.worker for death in event.deaths}
        for call in self._current.values():
            if call.worker in self._dead and not call.last_step:
                call.last_step = step
        self._inodes |= {file.inode for file in event.files}

    def _new_call(self, action: Action, kind: str, step: int) -> TracedCall:
        call = TracedCall(action, kind, step, is_an_orphans=action.worker in self._dead)
        call.parent = self.parent_of(action.worker)
        self.calls.append(call)
        return call

    def _add_tampering(self, step: int, action: Action) -> None:
        files = self.event(max(1, step - 1)).files
        inode = next(iter([file.inode for file in files if file.name == action.file][action.namesake :]), 0)
        syscall = Syscall("", action.kind, action.file, "ok", inode=inode, writes=True)
        self._add_access(step, self._new_call(action, OUTSIDE, step), syscall)

    def _add_access(self, step: int, call: TracedCall, syscall: Syscall) -> None:
        access = Access(len(self.accesses), step, call, syscall)
        is_new_file = syscall.name == "open" and syscall.request.creates and syscall.inode not in self._inodes
        access.creates = syscall.writes and (is_new_file or syscall.name in ("mkdir", "symlink", "link", "mknod"))
        successes = (each.syscall for each in call.accesses if each.is_ok and each.syscall.inode)
        on_this_file = [each.name for each in successes if each.inode == syscall.inode]
        access.is_incidental = (syscall.name == "stat" and "open" in on_this_file and not syscall.truth) or (
            syscall.name == "read" and not (syscall.error or syscall.answer.value) and "read" in on_this_file
        )
        if (main_file := _SQLITE_SUFFIX.sub("", syscall.file)) in self._databases:
            access.database = main_file
        self._inodes.add(syscall.inode)
        self.accesses.append(access)
        call.accesses.append(access)


def _temporary_names(call: TracedCall) -> set[str]:
    """Returns the files that a call creates or empties, and then renames or links to another name.

    A rename or link counts even if the call is paused just before it.
    """
    written, moved = set(), set()
    for access in call.accesses:
        if access.destination and access.syscall.file in written:
            moved.add(access.syscall.file)
        elif not access.destination and (access.creates or access.syscall.request.empties):
            written.add(access.syscall.file)
    about_to_move = {pause.point.file for pause in call.pauses if pause.point.syscall in ("rename", "link")}
    return moved | (written & about_to_move if not call.reply else set())


def is_change_to(change: Access, other: Access) -> bool:
    return change.changes and change.concerns(other)


def last(accesses: list[Access]) -> Access | None:
    return accesses[-1] if accesses else None
