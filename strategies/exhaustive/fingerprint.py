"""Describes the state of a run as text, so that the exhaustive search can tell when it has reached a state before.

A worker is taken to be deterministic, so its state is a log of all that it was asked to do and all that it saw. The
shared state is the files, the kernel's locks, the time, who is dead, and who holds. Long texts are replaced by digests,
and workers, inodes and moments are placeholder characters that can be renamed (see `naming`).

Unlike the coarse description in `systematic.roles`, this one drops nothing that the lock was seen to depend on. Data
that differs from run to run, such as a token or a time, is represented by how it came to be: by the log of its writer
at the time of the write. Each reading of the clock is a named moment, and moments keep their order.
"""

import itertools
import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from itertools import chain

from lockfuzz.data.history import LINE, Action, Event, File, Syscall
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.hazards.base import Reach
from lockfuzz.oracle.state import Call, Hold
from lockfuzz.strategies.naming import Abbreviations, anonymous, inode_sign, moment_sign, sign_of
from lockfuzz.trial.trial import Trial

MID_CALL = "!"  # The description of a worker that is in a call starts with this mark.
_LARGEST_CONTENT = 65536  # A file with more bytes than this is described by its writes, and is never read.
_WORKER_IN_TEXT = re.compile(r"\b[A-Z]\b")
_MAY_DIFFER_BETWEEN_RUNS = re.compile(r"\d{4}|[0-9a-f]{8}|\w{12}|[^ -~\s]")
_SHOWS_CONTENT = ("read", "readlink", "seek", "write", "allocate", "stat")
_SHOWS_ATTRIBUTES = ("stat", "access", "getxattr", "listxattr", "ioctl")
_CHANGES_ATTRIBUTES = ("chmod", "chown", "utime", "setxattr", "removexattr")
_CHANGES_NAMES = ("unlink", "rmdir", "rename", "link")
_MAY_SHOW_A_PID = ("read", "readlink", "listdir", "getxattr", "listxattr", "kill")
_REACHES_BEYOND_FILES = ("send", "bind", "connect", "listen", "watch")
_NEVER_CHANGES_IN_PROC = re.compile(r"/proc/(dead )?[A-Z](/(stat|status|cmdline|comm|exe))?")


class Sensitivity(Flag):
    """The things that a lock was seen to depend on, beyond the contents of its files and its kernel locks.

    Each flag makes more states differ, so a flag is set only once a run has shown that the lock needs it.
    """

    CLOCK = auto()
    FILE_TIMES = auto()
    PIDS = auto()  # The lock may have seen the PIDs of other workers, and may compare them.
    # The lock shares state that lockfuzz cannot read, such as a server's. Two runs then reach the same state only if
    # the workers made all their system calls in the same order.
    EVERYTHING = auto()


def _with_signs(text: str) -> str:
    """Returns the text with each worker's letter replaced by the placeholder character for that worker."""
    return _WORKER_IN_TEXT.sub(lambda found: sign_of(found[0]), text)


def sensitivity_in(event: Event, clock_readers: Sequence[str]) -> Sensitivity:
    """Returns the things that this step shows the lock to depend on, such as the clock or PIDs."""
    sensitivity = Sensitivity.CLOCK | Sensitivity.FILE_TIMES if clock_readers else Sensitivity(0)
    if any(file.kind == "pipe" for file in event.files):
        sensitivity |= Sensitivity.EVERYTHING
    for syscall in event.syscalls:
        if syscall.name == "stat":
            sensitivity |= Sensitivity.FILE_TIMES
        if syscall.name in _MAY_SHOW_A_PID or syscall.request.tests_a_lock:
            sensitivity |= Sensitivity.PIDS
        looks_inside = syscall.file.startswith("/proc/") and not _NEVER_CHANGES_IN_PROC.fullmatch(syscall.file)
        if syscall.name in _REACHES_BEYOND_FILES or syscall.request.sends_a_signal or looks_inside:
            sensitivity |= Sensitivity.EVERYTHING
    return sensitivity


@dataclass(slots=True)
class _Inode:
    """Describes one file. Instead of its actual content, attributes and name, it stores which writes produced them."""

    content: str = ""
    attributes: str = ""
    # This identifies the part of the file's name that can differ between runs, such as a random token. Recorded names
    # show that part as "*".
    name: str = ""
    moment: str = ""  # This is the moment of the file's last change.

    def __str__(self) -> str:
        return f"{self.content},{self.attributes},{self.name},{self.moment}"


class Fingerprint:
    """Follows the events of one real run, and describes each worker's state and the shared state exactly, as text."""

    def __init__(self, trial: Trial, sensitivity: Sensitivity, short: Abbreviations) -> None:
        trial.world.clock.sees_every_reading = True
        self.trial = trial
        self.sensitivity = sensitivity
        self.short = short
        self._logs: defaultdict[str, str] = defaultdict(str)  # Each worker's log has all that it was asked and saw.
        self._inodes: defaultdict[int, _Inode] = defaultdict(_Inode)
        self._outside = ""  # This is a digest of the actions and events that affect every worker.
        self._moments = itertools.count()
        self._folder_moment = ""  # This is the moment at which any folder last changed.
        self._files: tuple[File, ...] = ()  # These are the files as they were before the step being added.
        self._locks = ""  # This describes the kernel locks as they were before the step being added.

    def add(self, event: Event) -> None:
        """Updates the workers' logs and the descriptions of the files with the event of one more step."""
        action, readers = event.action, self.trial.world.clock_readers
        acting = dict.fromkeys((action.worker, *(syscall.worker for syscall in event.syscalls), *readers))
        moments = {name: self._new_moment(event) for name in acting}
        written = self._add_action(action, event, moments[action.worker])
        for name in readers:
            self._logs[name] += f"@{moments[name]}"
        listing = self._listing(self._files) + self._listing(event.files)
        for syscall in event.syscalls:
            self._logs[syscall.worker] += self._entry(syscall, event, listing)
            if syscall.writes:
                self._add_write(syscall, moments[syscall.worker])
                written.add(syscall.inode)
        for reply in event.replies:
            if reply.status not in ("paused", "waiting"):
                self._logs[reply.worker] += f"={reply.thread}{reply.status} {reply.error} {_with_signs(reply.names)}"
        for name in {*acting, action.child, *(reply.worker for reply in event.replies)} - {""}:
            self._logs[name] = self._shortened(self._logs[name])
        if Sensitivity.EVERYTHING in self.sensitivity:
            self._outside = self.short(self._outside + "".join(sign_of(each.worker) for each in event.syscalls))
        self._read_contents(written)
        self._files = event.files
        self._locks = "|".join(self._kernel_locks()) if Sensitivity.PIDS in self.sensitivity else ""

    def local(self, worker: str) -> str:
        """Returns the description of one worker, which is empty if the worker has not started."""
        state = self.trial.state
        if worker not in state.living:
            return "dead" if worker in state.dead else ""
        calls = [
            f"{thread}{call.paused_at or 'waits'}" for (name, thread), call in state.calls.items() if name == worker
        ]
        return f"{MID_CALL}{self._logs[worker]}{calls}" if calls else self._logs[worker]

    def shared(self) -> str:
        """Returns the description of all that the workers share, as parts joined by "|"."""
        state, world = self.trial.state, self.trial.world
        # A deleted file matters for as long as any worker has it open, so each file's count of descriptors is shared.
        users = self._users() if self._inodes else Counter()
        deleted = sorted(users.keys() - {file.inode for file in state.files})
        # A waiting call or a heartbeat thread can run during another worker's step, so its worker's state is shared.
        involved = {worker for (worker, _), call in state.calls.items() if not call.paused_at}
        involved |= {
            name
            for name, each in world.workers.living.items()
            if each.sleepers or Sensitivity.EVERYTHING in self.sensitivity
        }
        parts = [
            *(f"{file.name!a}{self._described(file.inode)}#{users[file.inode]}" for file in state.files),
            *(f"{self._described(inode)}#{users[inode]}" for inode in deleted),
            *self._kernel_locks(),
            *(self._hold(hold) for hold in state.holds),
            *sorted(map(self._call, state.calls.values())),
            # The waiters are listed in the order in which their calls began.
            *(f"{sign_of(worker)}waits" for (worker, _), call in state.calls.items() if not call.paused_at),
            *(f"{sign_of(worker)}[{self.local(worker)}]" for worker in sorted(involved)),
            *(f"dead{sign_of(worker)}" for worker in state.dead),
            self._outside,
            self._folder_moment if any(file.kind == "folder" for file in state.files) else "",
            f"{state.done.total()}/{state.begun.total()}",
            f"{bool(state.tampered)}{state.had_a_fault_or_pause and Sensitivity.CLOCK in self.sensitivity}"
            f" {state.time:.2f}",
        ]
        return "|".join(parts)

    def _new_moment(self, event: Event) -> str:
        return (
            f"{moment_sign(next(self._moments))}{event.time:.2f}" if Sensitivity.FILE_TIMES in self.sensitivity else ""
        )

    def _shortened(self, log: str) -> str:
        is_short = log.startswith("<") and log.index(">") == len(log) - 1
        return log if is_short or not log else self.short(log)

    def _add_action(self, action: Action, event: Event, moment: str) -> set[int]:
        """Records the effects of the action that its system calls do not show. Returns the inodes that it changed."""
        reach = ACTION_KINDS[action.kind].reach
        what = f";{action.kind} {action.thread}{action.slot}{action.shared:d}{action.alias}{action.how}"
        what += f"{action.file!a}{action.namesake}"
        if action.container or action.beside:
            self._logs[action.worker] += f"{action.container}{action.beside}"
        # Running in a container, or pausing between two lines of Python, involves state that no file shows. To be safe,
        # such an action is treated as affecting every worker.
        if action.container or (action.pause and action.pause.syscall == LINE):
            reach, what = Reach.EVERYONE, f"{what}{action.container}{action.pause}"
        if reach in (Reach.EVERYONE, Reach.TIME):
            self._outside = self.short(f"{self._outside}{what}{action.seconds}{sign_of(action.worker)}")
        elif reach is Reach.WORKER:
            self._logs[action.worker] += what
            if action.child:
                self._logs[action.child] = f"{self._logs[action.worker]};child of {sign_of(action.worker)}"
        elif reach is Reach.FILE:
            before = self.short(what + "".join(self._described(f.inode) for f in self._files if f.name == action.file))
            changed = {file.inode for file in event.files if file.name == action.file}
            for inode in changed:
                self._inodes[inode] = _Inode(before, before, before, moment)
            self._folder_moment = moment
            return changed
        return set()

    def _entry(self, syscall: Syscall, event: Event, listing: str) -> str:
        """Returns the entry for a worker's log that says what the worker learned from the system call."""
        name, inode = syscall.name, self._inodes.get(syscall.inode, _Inode())
        seen = inode.content if name in _SHOWS_CONTENT else ""
        if name in _SHOWS_ATTRIBUTES:
            seen += inode.attributes
        if name == "stat":
            links = [
                [file.kind for file in files if file.inode == syscall.inode] for files in (self._files, event.files)
            ]
            seen += f"{inode.moment}{links}"
            if "folder" in chain(*links):
                seen += listing + self._folder_moment
        elif name == "listdir":
            seen += listing
        elif syscall.request.tests_a_lock:
            seen += self._locks
        elif syscall.file.startswith("/proc/"):
            seen += self._outside
        result = f"{syscall.request.flags} {syscall.request.outline.span} {syscall.error}{syscall.injected:d}"
        return f";{_with_signs(f'{name} {syscall.file!a} {syscall.other!a}')} {result}{inode_sign(syscall.inode)}{seen}"

    def _add_write(self, syscall: Syscall, moment: str) -> None:
        """Updates the description of the inode that the system call changed."""
        inode, log = self._inodes[syscall.inode], self.short(self._logs[syscall.worker])
        self._logs[syscall.worker] = log
        # The written bytes may differ between runs, so they are identified by the log of all that the writer was asked
        # and saw. That log includes the file's earlier state, where that can matter.
        origin = f"{sign_of(syscall.worker)}{log}"
        if syscall.name in _CHANGES_ATTRIBUTES:
            inode.attributes = self.short(inode.attributes + origin)
        elif syscall.name not in _CHANGES_NAMES:
            inode.content = self.short(inode.content + origin)
        if syscall.name not in ("write", "truncate", "allocate", *_CHANGES_ATTRIBUTES):
            self._folder_moment = moment
            if "*" in syscall.file + syscall.other:
                inode.name = self.short(inode.name + origin)
        inode.moment = moment

    def _listing(self, files: Iterable[File]) -> str:
        return "".join(f"{f.name}{inode_sign(f.inode)}{self._inodes.get(f.inode, _Inode()).name}/" for f in files)

    def _described(self, inode: int) -> str:
        return f"{inode_sign(inode)}{self._inodes.get(inode, '')}"

    def _call(self, call: Call) -> str:
        excuses_a_wrong_name = call.overlapped and Sensitivity.PIDS in self.sensitivity
        began = f"{call.began:.2f}" if self.trial.state.traits.lease_seconds else ""
        return f"{call.kind}{bool(call.paused_at)}{excuses_a_wrong_name}{call.was_waited_for}{began}"

    def _hold(self, hold: Hold) -> str:
        work = f" {hold.worked}/{hold.works}" if hold.works else ""
        renewed = (
            f"{hold.renewed:.2f}{hold.held_up_until >= hold.renewed}" if self.trial.state.traits.lease_seconds else ""
        )
        return f"{sign_of(hold.by.worker)}{hold.depth}{hold.doubt}{hold.by.shared}{hold.releasing}{renewed}{work}"

    def _kernel_locks(self) -> list[str]:
        locks = sorted(self.trial.world.kernel_locks(), key=lambda lock: lock.inode)
        return [f"{sign_of(each.worker)}{inode_sign(each.inode)}{each.kind}{each.extent}" for each in locks]

    def _users(self) -> Counter[int]:
        """Returns the number of open file descriptors for each described inode, over all living workers."""
        world = self.trial.world
        labels = (label for worker in world.workers.living for label in world.open_inodes(worker))
        return Counter(label for label in labels if label in self._inodes)

    def _read_contents(self, written: set[int]) -> None:
        """Describes each file that was just written by its actual bytes, if those will be the same in every run.

        Files with equal bytes then compare equal, whichever writes made them. A worker's PID is replaced by the
        worker's placeholder first.
        """
        if not written:
            return
        world = self.trial.world
        for path, status in world.sandbox.files():
            label = world.recorder.label(status.st_ino)
            is_readable = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
            if label not in written or not is_readable or status.st_size > _LARGEST_CONTENT:
                continue
            with open(path, "rb") as file:
                text = world.sandbox.shorten(file.read().decode("latin-1"))
            for pid, worker in world.recorder.workers.items():
                text = re.sub(rf"(?<![\d.]){pid}(?!\d)", sign_of(worker.name), text)
            if not _MAY_DIFFER_BETWEEN_RUNS.search(anonymous(text)):
                self._inodes[label].content = self.short(f"={text}")
