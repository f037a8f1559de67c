"""Turns a history into calls and accesses, and finds the change that gave each access its answer.

An *access* is a system call, a request to a server, or a statement on a SQLite database. A file that is changed from
outside, by a hazard's `Tamper`, counts as one too.
"""

import os
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from lockfuzz.data.history import BACKGROUND, STORE, Action, Event, History, Point, Reply, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.hazards import ACTION_KINDS, SEMANTICS
from lockfuzz.hazards.files import Tamper
from lockfuzz.oracle.checker import Checker
from lockfuzz.oracle.state import CALL_KINDS, Hold
from lockfuzz.trial.footprints import listing_with, names_on_the_way

BETWEEN_CALLS, OUTSIDE = "between calls", "outside"  # The kinds of a `TracedCall` that is no call of the target.
_TELL_NOTHING = ("write", "close", "dup", "fsync", "seek", "truncate", "utime", "chmod", STORE)
_SQLITE_SUFFIX = re.compile(r"-(journal|wal|shm)$")
_ONLY_READS = re.compile(r"(?i)(select|show|scan|type)\b(?!.*(advisory_\w*lock|for update))")
_ISOLATION = re.compile(r"(?i)watch |exec$|(begin|start|set) .*isolation")
_TOUCH_NO_DATA = ("BEGIN", "START", "COMMIT", "ROLLBACK", "EXEC", "DISCARD", "WATCH", "UNWATCH", "SCRIPT")
# A request that names no key or table may be about any. These stand for such requests, and for those that name one.
_UNNAMED, _NAMED = "requests with no subject", "requests with a subject"


@dataclass(eq=False)
class TracedCall:
    action: Action
    kind: str
    step: int  # Steps are counted from 1, as in a timeline.
    key: Hashable  # The same call has the same key in the history of a similar schedule.
    is_an_orphans: bool  # The worker was dead, so a process that it had started made the accesses.
    is_a_rerun: bool = False  # A new process has the letter of a dead worker.
    accesses: list["Access"] = field(default_factory=list)
    pauses: list[tuple[int, Point]] = field(default_factory=list)
    reply: Reply | None = None
    last_step: int = 0  # That of its reply, or of its worker's death.

    @property
    def worker(self) -> str:
        return self.action.worker

    @property
    def status(self) -> str:
        return self.reply.status if self.reply else ""


@dataclass(eq=False)
class Access:
    order: int
    step: int
    call: TracedCall
    syscall: Syscall
    database: str = ""
    creates: bool = False
    changes: bool = False  # A kernel lock that is taken or given up is a change too.
    is_incidental: bool = False  # A runtime makes such a system call by itself, and the caller learns nothing from it.
    giver: "Access | None" = None  # The latest earlier change to what it is about.

    @property
    def is_a_request(self) -> bool:
        return self.syscall.name in ("send", STORE)

    @property
    def is_a_probe(self) -> bool:
        """Says whether it asks if a process is alive."""
        whom = self.syscall.whom
        return self.syscall.name in ("kill", "pidfd_open") or bool(self.syscall.file and whom and whom.worker)

    @property
    def asks_for_a_lock(self) -> bool:
        return not self.database and (self.syscall.request.takes_a_lock or self.syscall.name == "bind")

    @property
    def is_on_a_lock(self) -> bool:
        return not self.database and (self.syscall.request.is_about_a_lock or self.syscall.name in ("close", "bind"))

    @property
    def alters(self) -> bool:
        """Says whether it changes more than a kernel lock."""
        return self.changes and not self.is_on_a_lock

    @property
    def sets_isolation(self) -> bool:
        """Says whether it tells a server how to keep a transaction apart from others."""
        return self.is_a_request and _ISOLATION.match(self.syscall.other) is not None

    @property
    def is_refused(self) -> bool:
        return self.syscall.answer.value < 0 or (bool(self.syscall.error) and self.syscall.name != "seek")

    @property
    def removes(self) -> bool:
        return self.changes and self.syscall.name in ("unlink", "rmdir", "rename")

    @property
    def destination(self) -> str:
        return self.syscall.other if self.syscall.name in ("rename", "link") else ""

    @property
    def name(self) -> str:
        """The file, folder, database, key or table."""
        call = self.syscall
        return call.subject if self.is_a_request else self.database or self.destination or call.file or call.other

    @property
    def tells(self) -> bool:
        """Says whether the caller learns something from it about what the workers share."""
        if self.is_incidental or self.is_a_probe or self.syscall.injected or self.syscall.request.unlocks:
            return False
        return bool(self.database) or self.is_refused or self.syscall.name not in _TELL_NOTHING

    @cached_property
    def things(self) -> frozenset[Hashable]:
        """The names and the inode that it uses. A name with a star may stand for many files, so an inode is better."""
        call = self.syscall
        if self.is_a_request or self.database:
            return frozenset([self.name or _UNNAMED])
        names = [name for name in (call.file, self.name) if name and not (call.inode and "*" in name)]
        return frozenset([*names, *[call.inode] * bool(call.inode)])

    @cached_property
    def about(self) -> frozenset[Hashable]:
        """All that its answer depends on."""
        call = self.syscall
        if self.is_a_request:
            return frozenset([] if self.is_incidental else [_UNNAMED, call.subject or _NAMED])
        if self.is_on_a_lock:
            return frozenset([("taken" if call.error else "lock", call.inode or self.name), self.name])
        folders = names_on_the_way(os.path.dirname(call.file))
        return self.things | {*folders, *[f"{call.file}/"] * (call.name in ("listdir", "rmdir"))}

    @cached_property
    def touches(self) -> frozenset[Hashable]:
        call = self.syscall
        if not self.changes:
            return frozenset()
        if self.is_a_request or self.database:
            return self.things | {_NAMED} if self.is_a_request else self.things
        if self.is_on_a_lock:
            return frozenset((each, call.inode or self.name) for each in ("lock", "taken")[: 1 + self.asks_for_a_lock])
        if not (self.creates or self.removes):
            return frozenset([call.inode or call.file])
        names = {call.file, self.name} if self.removes else {self.name}
        listings = map(listing_with, names)
        return frozenset([*names, *listings, *[call.inode] * bool(call.inode and (self.creates or self.destination))])

    @property
    def is_given(self) -> bool:
        """Says whether another call's change gave its answer."""
        return self.giver is not None and self.giver.call is not self.call


class AccessLog:
    def __init__(self, history: History, traits: Traits) -> None:
        self.history, self.traits = history, traits
        self.accesses: list[Access] = []
        self.calls: list[TracedCall] = []
        self.renewals: list[dict[str, float]] = []  # After each step, when each holder took or last renewed its lease.
        self.holding: list[set[str]] = []  # After each step, the workers that are sure to hold.
        self.parents = {event.action.child: event.action.worker for event in history if event.action.child}
        self.current: dict[tuple[str, int], TracedCall] = {}
        self._counts: Counter[Hashable] = Counter()
        self._rollback: Access | None = None
        self._dead: set[str] = set()
        self._inodes: set[int] = set()
        self._locked: set[tuple[str, int]] = set()
        files = (each.file for event in history for each in event.syscalls)
        self.databases = {_SQLITE_SUFFIX.sub("", file) for file in files if _SQLITE_SUFFIX.search(file)}
        checker, acquires = Checker(traits, SEMANTICS), dict[Hold, TracedCall]()
        self.model = checker.model
        for step, event in enumerate(history, 1):
            self._add(step, event)
            checker.add(event)
            acquires |= {hold: self.current[hold.by.worker, hold.by.thread] for hold in checker.state.step.entered}
            self.renewals.append({hold.by.worker: hold.renewed for hold in checker.state.holds})
            self.holding.append({hold.by.worker for hold in checker.state.holds if hold.is_sure})
        self.holders = [acquires[hold] for hold in checker.state.holds if hold.is_sure]
        self.first_break = next((each.code for each in checker.cases), "")
        latest: dict[Hashable, Access] = {}
        for access in self.accesses:
            earlier = (latest[each] for each in access.about if each in latest)
            access.giver = max(earlier, key=lambda each: each.order, default=None)
            if access.asks_for_a_lock and access.giver and access.giver.creates and not access.is_given:
                access.giver = access.giver.giver
            latest |= dict.fromkeys(access.touches, access)

    def _add(self, step: int, event: Event) -> None:
        action = event.action
        if action.kind in CALL_KINDS:
            is_a_rerun = any(e.worker == action.worker and e.last_step and not e.reply for e in self.calls)
            self._dead.discard(action.worker)
            kind = self.traits.entry if CALL_KINDS[action.kind] == "acquire" else CALL_KINDS[action.kind]
            call = self.current[action.worker, action.thread] = self._new_call(action, kind, step)
            call.is_a_rerun = is_a_rerun
        elif isinstance(ACTION_KINDS[action.kind], Tamper):
            tampering = _as_a_syscall(event, before=self.history[max(0, step - 2)])
            self._add_access(step, self._new_call(action, OUTSIDE, step), tampering)
        between: dict[str, TracedCall] = {}
        for syscall in event.syscalls:
            maker = self.current.get((syscall.worker, syscall.thread))
            if not maker or maker.last_step or not syscall.nth:
                own = action if action.worker == syscall.worker else Action("", syscall.worker, thread=BACKGROUND)
                maker = between[own.worker] = between.get(own.worker) or self._new_call(own, BETWEEN_CALLS, step)
            self._add_access(step, maker, syscall)
        for reply in event.replies:
            call = self.current[reply.worker, reply.thread]
            if reply.at:
                is_a_reminder = call.pauses and call.pauses[-1][1] == reply.at and action.kind != "resume"
                call.pauses += [] if is_a_reminder else [(step, reply.at)]
            elif reply.status != "waiting":
                call.reply, call.last_step = reply, step
        self._dead |= {death.worker for death in event.deaths}
        for call in self.current.values():
            call.last_step = call.last_step or step * (call.worker in self._dead)
        self._inodes |= {file.inode for file in event.files}

    def _new_call(self, action: Action, kind: str, step: int) -> TracedCall:
        self._counts[key := (action.worker, action.thread, kind)] += 1
        self.calls.append(TracedCall(action, kind, step, (key, self._counts[key]), action.worker in self._dead))
        return self.calls[-1]

    def _add_access(self, step: int, call: TracedCall, syscall: Syscall) -> None:
        access, request = Access(len(self.accesses), step, call, syscall, changes=syscall.writes), syscall.request
        previous = call.accesses[-1] if call.accesses else None
        database = _SQLITE_SUFFIX.sub("", syscall.file)
        is_no_statement = call.kind == OUTSIDE or (syscall.file == database and syscall.name in ("unlink", "rename"))
        if database in self.databases and not is_no_statement:
            access.database, access.changes = database, syscall.name == "write" and not syscall.file.endswith("-shm")
            access.is_incidental = not request.is_about_a_lock and syscall.name in ("open", "stat", "close")
            place = database, step, syscall.line
            if previous and (previous.database, previous.step, previous.syscall.line) == place and not syscall.injected:
                if syscall.name == "read" and syscall.file.endswith("-journal") and syscall.answer.value:
                    self._rollback = previous  # It undoes a dead worker's transaction, which is no change.
                previous.changes |= access.changes and previous is not self._rollback
                previous.is_incidental &= not request.is_about_a_lock
                return
        elif syscall.name == STORE and previous:  # It stands for the rest of a statement that was paused.
            if previous.step == step:
                return
            access.changes = True
        elif access.is_a_request:
            access.is_incidental = syscall.is_private or syscall.file in _TOUCH_NO_DATA
            may_write = not (access.is_incidental or request.flags or _ONLY_READS.match(syscall.other))
            is_refused = access.is_refused and not syscall.file.startswith(("EVAL", "FCALL"))
            access.changes = may_write and not is_refused
        elif access.is_on_a_lock:
            owner = self.parents.get(call.worker, call.worker), syscall.inode
            self._locked |= {owner} if access.asks_for_a_lock and not syscall.error else set()
            access.changes |= owner in self._locked and not (syscall.error or request.tests_a_lock)
            self._locked -= {owner} if request.unlocks and not request.span else set()
        else:
            is_new = request.creates and syscall.inode not in self._inodes
            access.creates = syscall.writes and (is_new or syscall.name in ("mkdir", "symlink", "link", "mknod"))
            is_at_the_end = previous and previous.syscall.name == syscall.name == "read" and not syscall.answer.value
            is_plain = {"open": not request.insists_on_creating, "stat": not request.path, "read": is_at_the_end}
            access.is_incidental = bool(is_plain.get(syscall.name)) and not (syscall.error or syscall.truth)
        self._inodes.add(syscall.inode)
        self.accesses.append(access)
        call.accesses.append(access)


def _as_a_syscall(tampering: Event, before: Event) -> Syscall:
    """A change from outside counts as a `write` if the name still leads to the same file, and else as an `unlink`."""
    action = tampering.action
    inodes = [file.inode for file in before.files if file.name == action.file]
    inode = next(iter(inodes[action.namesake :]), 0)
    found = {(file.name, file.inode) for file in tampering.files}
    # A waiting call may find the file, and remove it, within the same step.
    found |= {(each.file, each.inode) for each in tampering.syscalls if each.request.path and each.inode}
    name = "write" if (action.file, inode) in found else "unlink"
    return Syscall("", name, action.file, "", inode=inode, time=tampering.time, writes=True)
