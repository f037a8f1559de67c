"""Describes the state of a run as text, in which workers and files are known only by their roles.

The systematic search treats two states as the same if their texts are equal after renaming (see `naming`). A state has
one text for each worker, and one for what the workers share. A worker's text is a status letter, marks for what has
happened to the worker, a semicolon, its open files, and digests of its calls in progress. The shared text is a list of
parts joined by "|": holders, waiters, files, kernel locks, the server's contents and ages.

The description is coarse on purpose, so that a sound lock comes back to states that were seen before. An idle worker is
known by whether it has held and whether it was refused. A call under way is known by what it has seen. A file's content
is known by the write that made it, so a counter or a token does not make each state new. The exhaustive search, which
claims a proof, has a finer description of its own in `exhaustive.fingerprint`.
"""

import os
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lockfuzz.data.history import RESOURCES, Action, Event, Syscall
from lockfuzz.data.names import stable_name
from lockfuzz.data.target import PROBES
from lockfuzz.hazards import ACTION_KINDS, CALL_CHANGERS
from lockfuzz.hazards.base import Reach
from lockfuzz.hazards.clock import JUMPS
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.state import Call, Hold
from lockfuzz.strategies.actions import keeps_time
from lockfuzz.strategies.conflicts import REQUESTS, reaches_elsewhere
from lockfuzz.strategies.naming import Abbreviations, anonymous, inode_sign, sign_of
from lockfuzz.trial.trial import Trial

# A worker's description starts with one of these status letters. A worker that has not started has an empty one.
IDLE, HOLDS, WAITS, PAUSED, GONE = "ihwpx"
# This status marks a paused worker whose call may have changed something outside the sandbox, such as a server. The
# text of the shared state does not show such a change, so other workers' steps depend on this worker's own text.
PAUSED_ELSEWHERE = "e"
HAS_HELD, WAS_REFUSED = "+held", "+refused"
# The shared state has this mark if a fault, a kill or a needless refusal has happened since the lock was last won.
ABANDONED = "abandoned"

_END_OF_MEMORY, _SHOWN, _A_HOLDER, _A_WAITER = ";", "=>", "holder ", "waiter "
_AGE, _SETTING, _STORAGE = "aged ", "setting ", "storage "
_SERVER = 0  # All that a server stores is treated as one file, which has this inode number.
_CHANGES_ONLY_NAMES = ("unlink", "rmdir", "rename", "link")
_SHOWS_CONTENT = ("read", "readlink", "stat", "seek", "getxattr", "listxattr")
_NEGLIGIBLE_AGE = 0.25  # An age of less than this fraction of the lease counts as no age at all.
_shorten = Abbreviations(workers_in_order=False)


class _Content(NamedTuple):
    """Identifies a file's content by the write that made it, instead of by its bytes."""

    writer: str = ""
    origin: str = ""  # This says which kind of call made the write, and which of that call's writes it was.
    version: int = 0  # Each write of a run gets its own number, and 0 means that no write was seen.


@dataclass
class _Progress:
    """Records what one call under way has done and seen so far."""

    kind: str
    seen: dict[str, None] = field(default_factory=dict)  # This ordered set has each system call and what it showed.
    writes: Counter[int] = field(default_factory=Counter)  # This counts writes by inode, since the call last waited.
    has_waited: bool = False
    has_reached_elsewhere: bool = False
    requests: int = 0  # This counts the requests that the call sent to a server before it first waited.


def memory_in(own: str) -> str:
    """Returns the part of a worker's description that records its past, such as whether it has held or was refused."""
    return own[1:].partition(_END_OF_MEMORY)[0]


def calls_in(own: str) -> str:
    """Returns the part of a worker's description that covers its open files and its calls in progress."""
    return own.partition(_END_OF_MEMORY)[2]


def path_in(own: str) -> str:
    """Returns a digest of the system calls that a worker's call has made, without the data that they returned."""
    return anonymous(calls_in(own)).partition(">")[0]


def has_aged(shared: str) -> bool:
    return f"|{_AGE}" in shared


def setting_in(shared: str) -> str:
    """Returns the setting, such as the options of an NFS mount, that a description of the shared state names."""
    return shared.partition(f"|{_SETTING}")[2].partition("|")[0]


def without_waiters(shared: str) -> str:
    return "|".join(part for part in shared.split("|") if not part.startswith(_A_WAITER))


def holders_and_waiters(shared: str, caller: str) -> tuple[str, ...]:
    """Returns the distinct descriptions of holders and waiters in the shared state, without the workers' names.

    Each description starts with "1" if the worker is `caller`, and with "0" otherwise.
    """
    parts = (part for part in shared.split("|") if part.startswith((_A_HOLDER, _A_WAITER)))
    return tuple(sorted({f"{sign_of(caller) in part:d}{anonymous(part)}" for part in parts}))


class Roles:
    """Follows the events of one real run, and describes each worker's state and the shared state as coarse text."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._state = trial, trial.state
        self._memory: defaultdict[str, set[str]] = defaultdict(set)
        self._calls: dict[tuple[str, int], _Progress] = {}
        self._contents: defaultdict[int, _Content] = defaultdict(_Content)
        self._signs: dict[object, str] = {}
        self.server_is_as_it_was = False  # This says whether there is a server and the latest step left it unchanged.
        self._versions = 0
        self._outside = ""  # This lists the actions so far that affect every worker or the whole disk.
        self._is_abandoned = False
        # This counts the refused "probe" actions: acquires that first let time pass, so that a dead holder's lease can
        # run out. The count is part of the state, because a sound lock may need several before it lets a worker in.
        self._failed_probes = 0
        self._last_write = 0.0
        self._granted: tuple[str, ...] = ()
        service = trial.world.service
        self._revision = service.revision() if service else 0

    def add(self, event: Event) -> None:
        """Updates the description with the event of one more step."""
        state, action = self._state, event.action
        self._add_action(action, event)
        for syscall in event.syscalls:
            self._add_syscall(syscall, event)
        revision, granted = self._revision, tuple(filter(state.holds_or_calls, event.granted))
        self._add_any_change_in_the_server(event)
        is_unchanged = (revision, self._granted) == (self._revision, granted)
        self.server_is_as_it_was = self._trial.world.service is not None and is_unchanged
        for reply in event.replies:
            if reply.status == "waiting" and (call := self._calls.get((reply.worker, reply.thread))):
                call.has_waited = True
                call.writes.clear()
            elif reply.status == "released":
                self._memory[reply.worker].discard(WAS_REFUSED)
                self._memory[reply.worker].add(HAS_HELD)
            elif reply.status in ("busy", "raised", "no", "refused"):
                self._memory[reply.worker].add(WAS_REFUSED if reply.status == "busy" else f"+{reply.status}")
            elif reply.status == "worked" and state.traits.operations:
                self._memory[reply.worker].add(HAS_HELD)
        self._calls = {thread_key: call for thread_key, call in self._calls.items() if thread_key in state.calls}
        was_refused = any(reply.status == "busy" for reply in event.replies)
        has_failed = any(reply.faulted for reply in event.replies) or ACTION_KINDS[action.kind].kills
        self._is_abandoned |= has_failed or (was_refused and state.is_free(action.resource))
        self._failed_probes += was_refused and action.kind == "probe"
        if state.has_won:
            self._is_abandoned, self._failed_probes, self._last_write = False, 0, state.time
        self._granted = granted

    def own(self, worker: str) -> str:
        """Returns the description of one worker: its status, its past, its open files and its calls in progress."""
        state = self._state
        if worker not in state.living:
            return GONE if worker in state.dead else ""
        if state.traits.is_command and not state.holds_or_calls(worker):  # The command's process has ended.
            return GONE
        calls = [(call, self._calls[thread_key]) for thread_key, call in state.calls.items() if thread_key[0] == worker]
        status = HOLDS if state.is_holding(worker) else IDLE
        if any(not call.paused_at for call, _ in calls):
            status = WAITS
        elif calls:
            status = PAUSED_ELSEWHERE if any(each.has_reached_elsewhere for _, each in calls) else PAUSED
        inodes = dict.fromkeys(map(self._sign, self._trial.world.open_inodes(worker)))
        progress = "".join(_describe_progress(call, each) for call, each in calls)
        storage = self._trial.world.recorder.storage
        caches = _shorten(text) if storage and (text := storage.describe_machine(worker, self._sign)) else ""
        return f"{status}{''.join(sorted(self._memory[worker]))}{_END_OF_MEMORY}{''.join(inodes)}{progress}{caches}"

    def shared(self) -> str:
        """Returns the description of what the workers share: holds, waiters, files, kernel locks, server and ages."""
        state = self._state
        files = [
            f"{stable_name(file.name)} {file.kind}{file.empty:d}{self._sign(file.inode)}{self._content(file.inode)}"
            for file in state.files
        ]
        parts = [
            *sorted(map(self._hold, state.holds), key=anonymous),
            *(_describe_waiter(call) for call in state.calls.values() if not call.paused_at),
            *sorted(files, key=anonymous),
            *sorted(self._kernel_locks(), key=anonymous),
            self._content(_SERVER) + "".join(map(sign_of, self._granted)),
            self._outside,
            self._age(self._last_write),
            "".join(self._age(call.began) for call in state.calls.values() if call.paused_at),
            f"{ABANDONED}{min(self._failed_probes, TRIES - 1)}"
            if self._is_abandoned and keeps_time(state.traits)
            else "",
        ]
        if storage := self._trial.world.recorder.storage:
            description = storage.describe(self._sign)
            parts += [_SETTING + description.setting, _STORAGE + description.shared]
        return "|".join(parts)

    def _kernel_locks(self) -> Iterator[str]:
        """Yields a description of each kernel lock, merging the shared locks of idle workers.

        Idle workers may all keep a shared lock, as in SQLite's WAL mode. The description says only whether one or
        several of them have it, and nothing if a worker that holds or is in a call has the same lock.
        """
        of_the_idle, of_the_others = Counter[str](), set()
        for lock in self._trial.world.kernel_locks():
            text = f"{self._sign(lock.inode)}{lock.kind}{lock.extent}"
            if self._state.holds_or_calls(lock.worker) or not lock.extent.startswith("READ"):
                of_the_others.add(text)
                yield sign_of(lock.worker) + text
            else:
                of_the_idle[text] += 1
        yield from (f"{text} {count > 1:d}" for text, count in of_the_idle.items() if text not in of_the_others)

    def _add_action(self, action: Action, event: Event) -> None:
        """Records the effects of the action that its system calls do not show, such as a fork or a damaged file."""
        reach = ACTION_KINDS[action.kind].reach
        what = f"+{action.kind} {action.how} {stable_name(action.file)} {action.seconds:g} {action.undone}"
        if self._state.started:
            self._calls[action.worker, action.thread] = _Progress(_kind_of(self._state.started))
            changers = (each for each in CALL_CHANGERS if "pause" not in each.plain)
            changes = {name: getattr(action, name) for each in changers if each.changed(action) for name in each.plain}
            self._memory[action.worker] |= {f"+{name} {value}" for name, value in changes.items()}
        elif reach is Reach.WORKER:
            self._memory[action.worker].add(what)
            if action.child:
                self._memory[action.child] = {*self._memory[action.worker], "+child"}
        elif reach is Reach.FILE:
            self._is_abandoned = True
            for file in event.files:
                if file.name == action.file:
                    self._write(file.inode, "", what)
        elif reach in (Reach.EVERYONE, Reach.DISK) and not ACTION_KINDS[action.kind].is_a_setting:
            self._is_abandoned = True
            self._outside += f"{what}{sign_of(action.worker)}"

    def _add_syscall(self, syscall: Syscall, event: Event) -> None:
        """Records what the system call showed to its call, and any content that it wrote."""
        call = self._calls.get((syscall.worker, syscall.thread)) if syscall.nth else None
        if call:
            call.seen[self._what_it_shows(syscall, event)] = None
            call.has_reached_elsewhere |= reaches_elsewhere(syscall)
            call.requests += syscall.name == "send" and not call.has_waited
        if not syscall.writes:
            return
        # A system call that only changes names is not a write, since a file keeps its content and age under a new name.
        if syscall.name not in _CHANGES_ONLY_NAMES and syscall.inode:
            self._last_write = syscall.time
            if call:
                call.writes[syscall.inode] += 1
            origin = f"{call.kind}{call.writes[syscall.inode]}" if call else "between calls"
            # It does not matter which worker created an empty file or folder, unless its name has a PID or a random
            # token in it (shown as "*").
            is_blank = syscall.name in ("open", "mkdir", "truncate") and "*" not in syscall.file
            writer = "" if is_blank else syscall.worker
            self._write(
                syscall.inode, writer, syscall.name if is_blank else f"{origin}{syscall.name}{syscall.injected:d}"
            )

    def _add_any_change_in_the_server(self, event: Event) -> None:
        service = self._trial.world.service
        requests = [each for each in event.syscalls if each.name in REQUESTS and not each.is_private]
        if service and requests and (revision := service.revision()) != self._revision:
            self._revision, self._last_write, last = revision, requests[-1].time, requests[-1]
            call = self._calls.get((last.worker, last.thread))
            self._write(_SERVER, last.worker, f"{call.kind if call else ''}{last.file}")

    def _write(self, inode: int, writer: str, origin: str) -> None:
        self._versions += 1
        is_beside = writer in self._state.living and self._state.living[writer].is_beside
        self._contents[inode] = _Content(writer, f"{origin}{is_beside:d}", self._versions)

    def _what_it_shows(self, syscall: Syscall, event: Event) -> str:
        """Returns a text for the system call, its outcome, and the content or listing that it returned."""
        shown = ""
        if syscall.name == "listdir":
            listed = (each for each in event.files if (os.path.dirname(each.name) or ".") == syscall.file)
            shown = "".join(f"{stable_name(each.name)}{self._maker_of(each.name, each.inode)}" for each in listed)
        elif not syscall.error and syscall.name in _SHOWS_CONTENT:
            shown = self._content(syscall.inode, is_remembered=True)
        return f"{syscall.name} {stable_name(syscall.file)} {syscall.error}{_SHOWN}{shown};"

    def _maker_of(self, name: str, inode: int) -> str:
        """Returns a description of the write that made a file, if the file's name has a PID or a token in it.

        Such a name tells whoever lists the folder which worker made the file.
        """
        return self._content(inode) if "*" in stable_name(name) else ""

    def _sign(self, thing: object) -> str:
        """Returns the placeholder character for an inode or a version of some content, assigning one on first use."""
        return self._signs.setdefault(thing, inode_sign(len(self._signs) + 1))

    def _content(self, inode: int, *, is_remembered: bool = False) -> str:
        """Returns a text that identifies the inode's content by the write that made it.

        `is_remembered` means that the text goes into the record of what a call has read. The text always names the
        worker that wrote the content if the lock checks whether PIDs are alive. Otherwise it names that worker only
        while the worker holds the lock or is in a call, and never if `is_remembered` is true.
        """
        writer, origin, version = self._contents[inode]
        is_named = PROBES in self._state.traits.uses or (self._state.holds_or_calls(writer) and not is_remembered)
        return f"({origin}{self._sign(('version', version))}{sign_of(writer) if is_named else ''})" if version else ""

    def _hold(self, hold: Hold) -> str:
        by = hold.by
        how = f"{by.thread}{by.slot}{by.shared:d}{by.resource != RESOURCES[0]:d}"
        return f"{_A_HOLDER}{sign_of(by.worker)}{how}{hold.depth}{hold.doubt}{hold.releasing:d}{bool(hold.works):d}"

    def _age(self, moment: float) -> str:
        """Returns a mark for roughly how long ago the moment was, or "" if it is recent or the lock ignores time."""
        traits = self._state.traits
        lease = traits.lease_seconds
        thresholds = (lease * _NEGLIGIBLE_AGE, lease) if lease else JUMPS
        # A lease that its holder renews is described only as expired or not. A finer age would show no more than when
        # the last renewal happened to be, and would make equivalent states differ.
        age = bisect(thresholds[traits.renews :], self._state.time - moment)
        return f"{_AGE}{age}" if age and keeps_time(traits) else ""


def _kind_of(call: Call) -> str:
    return f"{call.kind} {call.action.operation} " if call.action.operation else call.kind


def _describe_waiter(call: Call) -> str:
    action = call.action
    return f"{_A_WAITER}{sign_of(action.worker)}{_kind_of(call)}{action.thread}{action.shared:d}"


def _describe_progress(call: Call, progress: _Progress) -> str:
    """Returns two hashes that describe a call under way.

    The first covers its system calls and whether they succeeded. The second also covers the data that they returned,
    and where the call is paused. A call that has waited may have polled any number of times, so the number of its
    system calls is left out.
    """
    at = call.paused_at
    where = f"{at.syscall} {stable_name(at.file)} {'' if progress.has_waited else at.nth}" if at else "waits"
    path = _shorten("".join(dict.fromkeys(each.partition(_SHOWN)[0] for each in progress.seen)))
    kind = f"{_kind_of(call)}{call.action.thread}{call.action.shared:d}"
    return path + _shorten(f"{kind}{where} {progress.requests} {''.join(progress.seen)}")
