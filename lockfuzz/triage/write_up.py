"""Turns a confirmed case into a finding, with an explanation, source lines and a label for each step."""

import linecache
import os
from collections.abc import Iterator
from dataclasses import replace

from lockfuzz.data.exchange import NO_REQUEST, OK
from lockfuzz.data.finding import Finding, other_lock
from lockfuzz.data.history import Event, History, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.data.words import joined, shortened
from lockfuzz.hazards import SEMANTICS, label_of
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.oracle.invariants.exclusion import significant_locks
from lockfuzz.triage.places import location_of
from lockfuzz.triage.why import explained
from lockfuzz.trial.executor import Executor

# A polling loop would make a finding too large to open, so a step's later system calls are kept only if they matter.
_MOST_PER_STEP = 600
_LONGEST_REQUEST = 4096


def with_history(finding: Finding, history: History, traits: Traits, working_folder: str) -> Finding:
    linecache.clearcache()
    return replace(
        finding,
        labels=tuple(label_of(event.action, traits) for event in history),
        history=tuple(_with_source(event, working_folder) for event in _with_holders(history, traits)),
    )


def write_up(blank: Finding, case: Case, promised: frozenset[str], executor: Executor, working_folder: str) -> Finding:
    """`blank` says only which target the finding is about."""
    beside = ", ".join(dict.fromkeys(action.worker for action in case.schedule if action.beside))
    about_the_other = f"The other lock, which {beside} ran, is {other_lock(blank)}." if beside else ""
    finding = replace(
        blank,
        invariant=case.key[0],
        hazards=tuple(sorted(case.hazards)),
        kind="bug" if case.hazards <= promised else "limit",
        place=location_of(case).place,
        message=case.message,
        evidence=joined(" ", (about_the_other, case.setting, _evidence(case))),
        comparison=case.comparison,
        schedule=case.schedule,
    )
    finding = explained(finding, case, executor)
    return with_history(finding, finding.history, executor.traits, working_folder)


def _evidence(case: Case) -> str:
    last = case.history[-1]
    named = {file.inode for file in last.files}
    seen = {file.inode for event in case.history for file in event.files}
    seen |= {syscall.inode for event in case.history for syscall in event.syscalls if syscall.writes}
    locks = dict.fromkeys((lock.worker, lock.inode) for lock in significant_locks(last))
    if not locks or case.setting or not INVARIANTS[case.code].shows_locks:
        return ""
    parts: list[str] = []
    for worker, inode in locks:
        part = f"{worker} {'on' if parts else 'has a lock on'} inode #{inode}"
        parts.append(f"{part} (deleted)" if inode in seen - named else part)
    return ", ".join(parts) + "."


def _with_holders(history: History, traits: Traits) -> Iterator[Event]:
    checker = Checker(traits, SEMANTICS)
    for event in history:
        checker.add(event)
        holds = checker.state.holds
        holders = tuple(dict.fromkeys(hold.by.worker for hold in holds if hold.is_sure))
        yield replace(event, holders=holders, doubtful=tuple(hold.by.worker for hold in holds if hold.doubt))


def _with_source(event: Event, working_folder: str) -> Event:
    def quoted(location: str) -> str:
        path, _, number = location.rpartition(":")
        # A racing shell command has only a program's name, with no line number.
        if not number.isdigit():
            return location
        return f"{_short(path, working_folder)}:{number}  {linecache.getline(path, int(number)).strip()[:120]}".strip()

    def stored(syscall: Syscall) -> Syscall:
        """A request has the real paths and contents, secrets among them."""
        line, detail = quoted(syscall.line), shortened(syscall.detail, _LONGEST_REQUEST)
        return replace(syscall, line=line, detail=detail, request=NO_REQUEST, answer=OK, other="", whom=None)

    rest = event.syscalls[_MOST_PER_STEP:]
    kept = *event.syscalls[:_MOST_PER_STEP], *(each for each in rest if each.writes or each.injected or each.is_cited)
    return replace(
        event,
        syscalls=tuple(map(stored, kept)),
        _results=(),
        left_out=len(event.syscalls) - len(kept),
        lost_writes=tuple(map(stored, event.lost_writes)),
        replies=tuple(replace(reply, line=quoted(reply.line)) for reply in event.replies),
    )


def _short(path: str, working_folder: str) -> str:
    if "-packages/" in path:
        return path.rpartition("-packages/")[2]
    if path.startswith(working_folder + "/"):
        return os.path.relpath(path, working_folder)
    return "/".join(path.split("/")[-2:])
