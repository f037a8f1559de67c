"""The state of a run as text, so that the exhaustive search can tell when it has been here before.

A worker is taken to be deterministic: its state is all that it was asked and all that it saw. What the
workers share is the files, the kernel's locks, who is dead, and who holds. Workers and inodes are written
as single characters, so that states that differ only in names can be made equal by renaming.
"""

import os
import re
import stat
from collections import Counter

from lockfuzz.data.history import WORKERS, Event, Syscall
from lockfuzz.hazards import OPERATIONS
from lockfuzz.hazards.base import Reach
from lockfuzz.oracle.model import CALL_KINDS
from lockfuzz.trial.executor import Trial

PAUSED = "paused before"
_FIRST_WORKER, _FIRST_INODE = 0xE000, 0xE100
_NAMES = re.compile("[\ue000-\uf8ff]")
_WORKER_IN_TEXT = re.compile(r"\b[A-Z]\b")
_VOLATILE = re.compile(r"[0-9a-f]{8,}|\d[\d.]{2,}")
_SHOWS_CONTENT = ("read", "stat", "readlink")
_REACHES_BEYOND_FILES = ("send", "bind", "connect")


def sign_of(worker: str) -> str:
    return chr(_FIRST_WORKER + WORKERS.index(worker)) if worker else ""


def _inode(label: int) -> str:
    return chr(_FIRST_INODE + label) if label else ""


def _with_signs(text: str) -> str:
    return _WORKER_IN_TEXT.sub(lambda found: sign_of(found[0]), text)


class Renaming:
    """Numbers the workers and inodes in the order in which a text mentions them."""

    def __init__(self, text: str) -> None:
        self._forward: dict[int, int] = {}
        self._next = {False: _FIRST_WORKER, True: _FIRST_INODE}
        self.text = self.apply(text)

    def apply(self, text: str) -> str:
        for name in map(ord, dict.fromkeys(_NAMES.findall(text))):
            if name not in self._forward:
                self._forward[name] = self._next[name >= _FIRST_INODE]
                self._next[name >= _FIRST_INODE] += 1
        return text.translate(self._forward)

    def undo(self, text: str, context: str) -> str:
        """An inode that is new gets a name that `context` does not use."""
        back = {new: old for old, new in self._forward.items()}
        unused = max(_FIRST_INODE, ord(max(context)))
        for name in map(ord, dict.fromkeys(_NAMES.findall(text))):
            if name not in back:
                back[name] = unused = unused + 1
        return text.translate(back)


def anonymous(text: str) -> str:
    return _NAMES.sub("", text)


class Fingerprint:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._logs: dict[str, list[str]] = {}
        self._calls: Counter[str] = Counter()
        self._writers: dict[int, str] = {}  # who last wrote each inode, and in which of its calls
        self._contents: dict[int, str] = {}
        self._modes: dict[int, str] = {}
        self._open: Counter[tuple[str, int]] = Counter()
        self._outside: list[str] = []
        self._sent: list[str] = []  # what a server or a socket keeps is out of sight, so all that led to it counts

    def add(self, event: Event) -> None:
        action = event.action
        reach = OPERATIONS[action.kind].reach
        if reach is Reach.EVERYONE:
            self._outside.append(f"{action.kind} {action.seconds} {action.how}{sign_of(action.worker)}")
        elif reach is Reach.FILE:
            self._writers |= {file.inode: action.how for file in event.files if file.name == action.file}
        elif reach is Reach.WORKER:
            self._calls[action.worker] += action.kind in CALL_KINDS
            log = self._logs.setdefault(action.worker, [])
            log.append(
                f"{action.kind} {action.thread}{action.slot}{action.shared:d}{action.alias}{action.file}{action.how}"
            )
            if action.child:
                self._logs[action.child] = [*log, f"child of {sign_of(action.worker)}"]
                for (worker, inode), count in list(self._open.items()):
                    if worker == action.worker:
                        self._open[action.child, inode] = count
        for syscall in event.syscalls:
            self._add_syscall(syscall, event)
        for reply in event.replies:
            if reply.status not in ("paused", "waiting"):
                self._logs[reply.worker].append(f"={reply.status} {_with_signs(reply.names)}")
        if not action.worker or any(syscall.writes or syscall.name == "chmod" for syscall in event.syscalls):
            self._read_contents()

    def local(self, worker: str) -> str:
        state = self.trial.state
        if worker not in state.living:
            return "dead" if worker in state.dead else ""
        paused = [
            f"{PAUSED} {call.paused_at}" if call.paused_at else "waits"
            for lane, call in state.calls.items()
            if lane[0] == worker
        ]
        return ";".join([*self._logs[worker], *paused])

    def shared(self) -> str:
        state = self.trial.state
        # Whether a deleted file still matters depends on everyone's descriptors, so their number is shared too.
        users: Counter[int] = Counter()
        for (worker, inode), count in self._open.items():
            if worker in state.living and inode in self._writers:
                users[inode] += count
        deleted = sorted(set(+users) - {file.inode for file in state.files})
        # A call that waits goes on by itself when another acts, so it is part of what they share.
        waiting = [lane[0] for lane, call in state.calls.items() if not call.paused_at]
        locks = sorted(self.trial.world.kernel_locks(), key=lambda lock: lock.inode)
        parts = [
            *(
                f"{file.name}{_inode(file.inode)}{self._seen_in(file.inode)}#{users[file.inode]}"
                for file in state.files
            ),
            *(f"{_inode(inode)}{self._seen_in(inode)}#{users[inode]}" for inode in deleted),
            *(f"{sign_of(k.worker)}{_inode(k.inode)}{k.kind}{k.extent}" for k in locks),
            *(f"{sign_of(h.by.worker)}{h.depth}{h.doubt}{h.by.shared}{h.releasing}" for h in state.holds),
            *sorted(f"{call.kind}{bool(call.paused_at)}" for call in state.calls.values()),
            *(f"{sign_of(worker)}[{self.local(worker)}]" for worker in waiting),
            *(f"dead{sign_of(worker)}" for worker in state.dead),
            *self._outside,
            *self._sent,
            str(state.tampered),
        ]
        return "|".join(parts)

    def _seen_in(self, inode: int) -> str:
        return "".join(facts.get(inode, "") for facts in (self._writers, self._modes, self._contents))

    def _add_syscall(self, syscall: Syscall, event: Event) -> None:
        worker, inode, succeeded = syscall.worker, syscall.inode, not syscall.result.startswith("E")
        seen = self._seen_in(inode) if syscall.name in _SHOWS_CONTENT else ""
        if syscall.name in ("listdir", "stat"):  # for stat, the number of links
            seen += "".join(
                _inode(file.inode) for file in event.files if syscall.name == "listdir" or file.inode == inode
            )
        result = "ok" if syscall.result[0].isdigit() and not syscall.injected else syscall.result
        text = _with_signs(f"{syscall.name} {syscall.file} {syscall.detail}")
        entry = f"{self._calls[worker]} {text} {result}{_inode(inode)}{seen}@{len(self._outside)}"
        log = self._logs.setdefault(worker, [])
        if not (self._is_polling(worker, event) and entry in log):
            log.append(entry)
        if syscall.writes and syscall.name not in ("unlink", "rmdir", "rename", "link"):
            self._writers[inode] = f"{sign_of(worker)}{self._calls[worker]}@{len(self._outside)}"
        if syscall.name in _REACHES_BEYOND_FILES:
            self._sent.append(f"{sign_of(worker)}{syscall.name} {syscall.file} {syscall.detail} {result}")
        if succeeded and syscall.name in ("open", "close"):
            self._open[worker, inode] += 1 if syscall.name == "open" else -1

    def _is_polling(self, worker: str, event: Event) -> bool:
        return worker != event.action.worker or event.action.kind == "wait"

    def _read_contents(self) -> None:
        world = self.trial.world
        for path, status in world.sandbox.files():
            label = world.recorder.label(status.st_ino)
            if label in self._writers and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    text = world.sandbox.shorten(file.read(400).decode("latin-1"))
                for pid, worker in world.recorder.workers.items():
                    text = re.sub(rf"(?<![\d.]){pid}(?!\d)", sign_of(worker.name), text)
                self._contents[label] = _VOLATILE.sub("*", text).replace("\n", " ")
            if label in self._writers:
                self._modes[label] = stat.filemode(status.st_mode)
