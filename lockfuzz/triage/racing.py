"""Finds the two accesses that raced in a history: one by an operation that was interrupted, and one by another."""

import os
from collections.abc import Iterator
from itertools import product

from lockfuzz.data.history import STORE, History, Syscall
from lockfuzz.data.table import syscall_text
from lockfuzz.data.words import joined

_ONLY_COORDINATE = ("flock", "fcntl", "close", "dup", "fsync", "seek", "ioctl")
_CHANGE_A_LISTING = ("open", "mkdir", "symlink", "link", "unlink", "rmdir", "rename")
_READS_IN_A_SERVER = ("SELECT", "BEGIN", "SHOW", "GET", "MGET", "HGET", "HGETALL", "EXISTS", "LRANGE", "SMEMBERS")


def racing_accesses(history: History) -> list[str]:
    """The lines for a finding. A read that another's write made stale is preferred to a write that was seen early."""
    pairs = [pair for before, during in _interruptions(history) for pair in product(before, during) if _conflict(*pair)]
    if not pairs:
        return []
    only_a_kill = is_only_a_kill(history)
    stale = [first for first, _ in pairs if not (_writes(first) or only_a_kill)]
    first = min(stale, key=lambda each: each.name != "read") if stale else pairs[-1][0]
    seconds = [second for one, second in pairs if one is first]
    second = seconds[-1] if stale else next((each for each in seconds if not _writes(each)), seconds[0])
    lines = (joined("  at ", (f"  {each.worker}  {syscall_text(each)}", each.line)) for each in (first, second))
    return ["The kill came between these two accesses:" if only_a_kill else "These two accesses raced:", *lines]


def is_only_a_kill(history: History) -> bool:
    """Whether nothing ran side by side: an operation is paused only so that the next step can kill it there."""
    pauses = [
        any(death.worker == reply.worker for death in after.deaths)
        for event, after in zip(history, (*history[1:], history[-1]), strict=True)
        for reply in event.replies
        if reply.at
    ]
    return bool(pauses) and all(pauses)


def _interruptions(history: History) -> Iterator[tuple[list[Syscall], list[Syscall]]]:
    """For each pause, what its operation had done by then, and what the others did before that operation ended."""
    for position, event in enumerate(history):
        for worker in (reply.worker for reply in event.replies if reply.at):
            starts = (n for n in range(position, -1, -1) if history[n].action.kind in ("work", "probe"))
            start = next(n for n in starts if history[n].action.worker == worker)
            before = [each for step in history[start : position + 1] for each in step.syscalls if each.worker == worker]
            during: list[Syscall] = []
            is_dead = False
            for later in history[position + 1 :]:
                if not is_dead and any(each.worker == worker and each.result for each in later.replies):
                    break
                during += [each for each in later.syscalls if is_dead or each.worker != worker]
                is_dead |= any(death.worker == worker for death in later.deaths)
            yield before, during


def _writes(syscall: Syscall) -> bool:
    if syscall.name == "send":
        return syscall.file not in _READS_IN_A_SERVER
    return syscall.writes or syscall.name == STORE


def _conflict(first: Syscall, second: Syscall) -> bool:
    if any(each.name in _ONLY_COORDINATE or each.is_private or each.file == "BEGIN" for each in (first, second)):
        return False
    if not (_writes(first) or _writes(second)):
        return False
    if {first.name, second.name} <= {"send", STORE}:
        return "COMMIT" not in (first.file, second.file)
    if first.inode and first.inode == second.inode:
        return True
    return (
        _is_in_the_listing(first, second) or _is_in_the_listing(second, first) or bool(_names(first) & _names(second))
    )


def _is_in_the_listing(listing: Syscall, change: Syscall) -> bool:
    is_a_change = change.writes and change.name in _CHANGE_A_LISTING
    return listing.name == "listdir" and is_a_change and (os.path.dirname(change.file) or ".") == listing.file


def _names(syscall: Syscall) -> set[str]:
    """A name with a star may be another in each worker. It counts if it is read or missed, or is a destination."""
    is_telling = "*" not in syscall.file or syscall.outcome != "ok" or not syscall.writes
    destination = [syscall.detail.removeprefix("to ")] if syscall.detail.startswith("to ") else []
    return {*([syscall.file] if is_telling else []), *destination} - {""}
