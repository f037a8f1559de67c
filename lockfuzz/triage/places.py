"""Works out the place of a violation: the *sites* at which its schedule pauses or injects an error.

The place tells apart two races that break the same invariant with the same hazards. A race's window lasts from one
system call to a later one, and a pause anywhere in it shows the race. So each pause is moved as late as it can go,
which is to the system call that acts on out-of-date information. All the points that it passes count as one place.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lockfuzz.data.history import LINE, Action, Event, History, Point
from lockfuzz.data.table import point_text
from lockfuzz.data.words import joined
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.triage.reducer import size, with_named_files
from lockfuzz.trial.executor import Executor

_MOST_MOVES = 20  # Each move of a pause costs a run.
# Within one call of the lock, the errors of these tend to reach the same handler, so they count as one kind of fault.
_READING_CALLS = ("open", "stat", "read", "readlink", "close")
_SEPARATOR = "; "
_MAY_BE_RANDOM = re.compile(r"\w{6}|\*")  # The sandbox records `*` for digits that vary between runs.


# For each injected error: the kind of call, whether it was for a shared lock, and whether a reading call failed.
Faults = frozenset[tuple[str, bool, bool]]


@dataclass(frozen=True)
class Location:
    sites: frozenset[str]  # Such as "acquire paused before unlink app.db.pid".
    window: frozenset[str]  # The sites, and all others that are known to show the same race.

    @property
    def place(self) -> str:
        return _SEPARATOR.join(sorted(self.sites))

    def is_among(self, sites: frozenset[str]) -> bool:
        """Returns whether a schedule with these sites goes through the race at this location."""
        return len(self.window & sites) >= len(self.sites)

    def is_same(self, other: "Location") -> bool:
        return len(self.sites) == len(other.sites) and self.is_among(other.window)

    def is_called(self, place: str) -> bool:
        sites = frozenset(" ".join(site.split()) for site in place.split(_SEPARATOR.strip()))
        return self.is_same(Location(sites, sites))

    def widened(self, sites: frozenset[str]) -> "Location":
        return replace(self, window=self.window | sites)


def _with_calls(history: History) -> Iterator[tuple[Event, dict[tuple[str, int], Action]]]:
    """Yields each event with the action that began the latest call of each worker and thread."""
    calls = {}
    for event in history:
        if event.action.kind in CALL_KINDS:
            calls[event.action.worker, event.action.thread] = event.action
        yield event, calls


def _doing(case: Case, call: Action | None) -> str:
    if not call:
        return "a call"
    if case.operations:
        return case.operations[call.operation].replace(";", ",")
    return "background" if call.kind == "beat" else CALL_KINDS[call.kind]


def location_of(case: Case) -> Location:
    sites, named = set(), partial(_named, history=case.history)
    for event, calls in _with_calls(case.history):
        for reply in event.replies:
            if reply.at:
                sites.add(f"{_doing(case, calls[reply.worker, reply.thread])} paused before {named(reply.at)}")
        for each in event.syscalls:
            if each.has_its_own_fault:
                call = calls.get((each.worker, each.thread))
                sites.add(f"{_doing(case, call)} failed at {named(Point(each.name, 1, each.file))}")
    return Location(frozenset(sites), frozenset(sites))


def faults_in(history: History) -> Faults:
    return frozenset(
        (CALL_KINDS[call.kind], call.shared, each.name in _READING_CALLS)
        for event, calls in _with_calls(history)
        for each in event.syscalls
        if each.has_its_own_fault and (call := calls.get((each.worker, each.thread)))
    )


def _has_a_random_name(file: str, history: History) -> bool:
    """A file from `mkstemp` and the like is created exclusively, and no other worker uses it."""
    # A name in capitals is a command to a server, and not a file.
    if not _MAY_BE_RANDOM.search(file) or file.startswith("/proc/") or file.isupper():
        return False
    uses = [each for event in history for each in event.syscalls if each.file == file]
    is_new = not uses or uses[0].name == "mkdir" or uses[0].request.insists_on_creating
    # A name with a star may stand for a different file in each worker, so several workers may seem to use it.
    return is_new and ("*" in file or len({each.worker for each in uses}) < 2)


def _named(point: Point, history: History) -> str:
    """Describes a pause point in words that do not depend on random file names or on the workers' letters."""
    if _has_a_random_name(point.file, history):
        return f"{point_text(point)} of a new file"
    # Which worker's /proc entry is read depends on the schedule, so the worker's letter is left out.
    file = re.sub(r"^/proc/(dead )?[A-Z]\b", "/proc/PID", point.file)
    return joined(" ", (point_text(point), file))


def with_latest_pauses(executor: Executor, case: Case, has_time: Callable[[], bool]) -> tuple[Case, Location]:
    """Moves each pause as late in its call as it can go while the schedule still breaks in the same way."""
    first, window = case, location_of(case).window
    for position in range(len(case.schedule)):
        if not has_time():
            continue
        passed: list[Point] = []
        for point, on_its_file, is_worth_a_run in _later_points(executor, case, position):
            passed.append(on_its_file)
            if not is_worth_a_run:
                continue
            schedule = list(case.schedule)
            schedule[position] = replace(schedule[position], pause=point)
            moved = executor.reproduce(tuple(schedule), case.code) if has_time() else None
            if not moved or moved.blind_spot or moved.hazards != case.hazards or len(moved.history) != len(schedule):
                break
            case, window = moved, window | location_of(moved).window
            if case.operations:
                *_, (event, calls) = _with_calls(case.history[: position + 1])
                doing = _doing(case, calls[event.action.worker, event.action.thread])
                window |= {f"{doing} paused before {_named(each, case.history)}" for each in passed}
    if case is not first:
        # Where file names differ in each run, points that name them break nothing, and the old points stay.
        named = executor.reproduce(with_named_files(case.history), case.code)
        case = named if named and size(named) == size(case) else case
    return case, location_of(case).widened(window)


def _later_points(executor: Executor, case: Case, position: int) -> list[tuple[Point, Point, bool]]:
    """Returns the pause points that the call paused at `position` would reach next, if it were resumed at once.

    Each comes a second time with its file, and with whether it needs a run. In a race, a pause before a call on a file
    that no other worker has used is like one before the next call.
    """
    action, schedule = case.schedule[position], case.schedule
    replies = ((n, each) for n in range(position, len(schedule)) for each in case.history[n].replies)
    paused = next((n for n, each in replies if each.at and action.is_by(each)), None)
    if not action.pause or paused is None:
        return []
    if action.pause.syscall == LINE:
        return [(Point(LINE, action.pause.nth + step), Point(LINE), True) for step in range(1, _MOST_MOVES + 1)]
    history = executor.run((*schedule[: paused + 1], Action("resume", action.worker, thread=action.thread))).history
    if len(history) != paused + 2:
        return []
    later = [each for each in history[-1].syscalls if action.is_by(each) and each.nth]
    others = {each.file for event in case.history for each in event.syscalls if each.worker != action.worker}
    points, runs = [], 0
    for each in later[1:]:
        names = each.file, each.other, *[os.path.dirname(each.file) or "."] * each.writes
        is_noticed = each.name not in ("close", "fsync") and not others.isdisjoint(names)
        is_worth_a_run = not case.operations or is_noticed or each is later[-1] or not each.inode
        if (runs := runs + is_worth_a_run) > _MOST_MOVES:
            break
        points.append((Point(each.name, each.nth), Point(each.name, 1, each.file), is_worth_a_run))
    return points
