"""Where in its calls a case pauses or fails. That tells apart two races with one invariant and the same hazards.

A race is open from one system call to a later one, and a pause anywhere between them shows it. So each pause is
moved as late as it can go, to the call that acts on what is out of date, and all that it passes is one place.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lockfuzz.data.history import LINE, OUTAGE, Action, History, Point
from lockfuzz.data.table import point_text
from lockfuzz.data.words import joined
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.triage.reducer import size, with_named_files
from lockfuzz.trial.executor import Executor

_MOST_MOVES = 20  # of one pause. Each costs a run
_ONLY_LOOK = ("open", "stat", "read", "readlink", "close")
_SEPARATOR = "; "
_MAY_BE_RANDOM = re.compile(r"\w{6}|\*")  # the sandbox writes a star for a run of digits


# Of each injected error: the kind of call, whether that was a reader's, and whether the system call only looks.
Faults = frozenset[tuple[str, bool, bool]]


@dataclass(frozen=True)
class Location:
    sites: frozenset[str]  # each pause and each failed system call, in words
    window: frozenset[str]  # those, and all others that are known to show the same race

    @property
    def place(self) -> str:
        return _SEPARATOR.join(sorted(self.sites))

    def is_among(self, sites: frozenset[str]) -> bool:
        return len(self.window & sites) >= len(self.sites)

    def is_same(self, other: "Location") -> bool:
        return len(self.sites) == len(other.sites) and self.is_among(other.window)

    def is_called(self, place: str) -> bool:
        sites = frozenset(" ".join(site.split()) for site in place.split(_SEPARATOR.strip()))
        return self.is_same(Location(sites, sites))

    def widened(self, sites: frozenset[str]) -> "Location":
        return replace(self, window=self.window | sites)


def location_of(case: Case) -> Location:
    sites, doing = set(), {}
    named = partial(_named, history=case.history)
    for event in case.history:
        action = event.action
        if action.kind in CALL_KINDS:
            doing[action.worker, action.thread] = "background" if action.kind == "beat" else CALL_KINDS[action.kind]
            if case.operations:
                doing[action.worker, action.thread] = case.operations[action.operation].replace(";", ",")
        for reply in event.replies:
            if reply.at:
                sites.add(f"{doing[reply.worker, reply.thread]} paused before {named(reply.at)}")
        for syscall in event.syscalls:
            if syscall.injected and syscall.fault != OUTAGE:
                call = doing.get((syscall.worker, syscall.thread), "a call")
                sites.add(f"{call} failed at {named(Point(syscall.name, 1, syscall.file))}")
    return Location(frozenset(sites), frozenset(sites))


def faults_in(history: History) -> Faults:
    """Errors in one call that only looks tend to share a handler, and those in another call never do."""
    found, doing = set(), {}
    for event in history:
        action = event.action
        if action.kind in CALL_KINDS:
            doing[action.worker, action.thread] = CALL_KINDS[action.kind], action.shared
        for each in event.syscalls:
            if each.injected and each.fault != OUTAGE and (each.worker, each.thread) in doing:
                found.add((*doing[each.worker, each.thread], each.name in _ONLY_LOOK))
    return frozenset(found)


def _has_a_name_by_chance(file: str, history: History) -> bool:
    """As one from mkstemp has: it must be new, and nobody else knows of it."""
    if not _MAY_BE_RANDOM.search(file) or file.startswith("/proc/") or file.isupper():  # or a server's command
        return False
    uses = [each for event in history for each in event.syscalls if each.file == file]
    is_new = not uses or uses[0].name == "mkdir" or "O_EXCL" in uses[0].detail
    return is_new and ("*" in file or len({each.worker for each in uses}) < 2)  # a star can hide two names


def _named(point: Point, history: History) -> str:
    if _has_a_name_by_chance(point.file, history):
        return f"{point_text(point)} of a new file"
    file = re.sub(r"^/proc/(dead )?[A-Z]\b", "/proc/PID", point.file)  # whose it is depends on the schedule
    return joined(" ", (point_text(point), file))


def with_latest_pauses(executor: Executor, case: Case, has_time: Callable[[], bool]) -> tuple[Case, Location]:
    first, window = case, location_of(case).window
    for position in range(len(case.schedule)):
        for point in _later_points(executor, case, position) if has_time() else ():
            schedule = list(case.schedule)
            schedule[position] = replace(schedule[position], pause=point)
            moved = executor.reproduce(tuple(schedule), case.code) if has_time() else None
            if not moved or moved.rests_on or (moved.hazards, len(moved.history)) != (case.hazards, len(case.history)):
                break
            case, window = moved, window | location_of(moved).window
    if case is not first:  # name the new points by their files, unless those have other names in each run
        named = executor.reproduce(with_named_files(case.history), case.code)
        case = named if named and size(named) == size(case) else case
    return case, location_of(case).widened(window)


def _later_points(executor: Executor, case: Case, position: int) -> list[Point]:
    """Where the call would go from its pause, if nobody came between."""
    action, schedule = case.schedule[position], case.schedule
    thread_key = action.worker, action.thread
    replies = ((n, each) for n in range(position, len(schedule)) for each in case.history[n].replies)
    paused = next((n for n, each in replies if each.at and (each.worker, each.thread) == thread_key), None)
    if not action.pause or paused is None:
        return []
    if action.pause.syscall == LINE:
        return [Point(LINE, action.pause.nth + step) for step in range(1, _MOST_MOVES + 1)]
    history = executor.run((*schedule[: paused + 1], Action("resume", action.worker, thread=action.thread))).history
    if len(history) != paused + 2:
        return []
    later = [each for each in history[-1].syscalls if (each.worker, each.thread) == thread_key and each.nth]
    return [Point(each.name, each.nth) for each in later[1 : 1 + _MOST_MOVES]]
