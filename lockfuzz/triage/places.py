"""Works out the place of a violation: the system calls at which its schedule pauses or injects an error.

The place tells apart two races that break the same invariant with the same hazards. A race window lasts from one system
call to a later one, and a pause anywhere in that window shows the race. So each pause is moved as late as it can go,
which is to the system call that acts on out-of-date information. All the pause points that it passes on the way count
as the same place.
"""

import os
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

_MOST_MOVES = 20  # One pause is moved later at most this many times. Each move costs a run.
# These system calls mostly read. When violations are grouped by their injected errors, errors in these calls form one
# group, and errors in all other calls another.
_READING_CALLS = ("open", "stat", "read", "readlink", "close")
_SEPARATOR = "; "
# A file name may be random if it has six word characters in a row, or a `*`. The sandbox puts `*` in recorded names in
# place of digits that vary between runs.
_MAY_BE_RANDOM = re.compile(r"\w{6}|\*")


# Each tuple describes one injected error. It holds the kind of lock call, such as "acquire", whether that call was for
# a shared lock, and whether the failed system call was one that mostly reads, such as stat.
Faults = frozenset[tuple[str, bool, bool]]


@dataclass(frozen=True)
class Location:
    """Says where a case pauses or fails, as a set of sites. A site describes one pause or one failed system call."""

    # Each item describes one pause or failure, such as "acquire paused before unlink app.db.pid".
    sites: frozenset[str]
    # This holds everything in `sites`, and every other pause or failure that is known to show the same race.
    window: frozenset[str]

    @property
    def place(self) -> str:
        return _SEPARATOR.join(sorted(self.sites))

    def is_among(self, sites: frozenset[str]) -> bool:
        """Returns whether a schedule that pauses or fails at `sites` goes through the race at this location.

        It does if `self.window` contains as many of those pauses and failures as this location has of its own.
        """
        return len(self.window & sites) >= len(self.sites)

    def is_same(self, other: "Location") -> bool:
        """Returns whether two violations pause or fail at equivalent points, and so show the same race.

        They must have the same number of pauses and failures, and their `window` sets must share at least that many.
        """
        return len(self.sites) == len(other.sites) and self.is_among(other.window)

    def is_called(self, place: str) -> bool:
        """Returns whether text from the user, such as "acquire paused before flock", names this location.

        Extra spaces in the text are ignored.
        """
        sites = frozenset(" ".join(site.split()) for site in place.split(_SEPARATOR.strip()))
        return self.is_same(Location(sites, sites))

    def widened(self, sites: frozenset[str]) -> "Location":
        return replace(self, window=self.window | sites)


def location_of(case: Case) -> Location:
    sites, doing = set(), {}
    named = partial(_named, history=case.history)
    for position, event in enumerate(case.history):
        action = event.action
        if action.kind in CALL_KINDS:
            doing[action.worker, action.thread] = "background" if action.kind == "beat" else CALL_KINDS[action.kind]
            if case.operations:
                doing[action.worker, action.thread] = _operation_at(case, position)
        for reply in event.replies:
            if reply.at:
                sites.add(f"{doing[reply.worker, reply.thread]} paused before {named(reply.at)}")
        for syscall in event.syscalls:
            if syscall.injected and syscall.fault != OUTAGE:
                call = doing.get((syscall.worker, syscall.thread), "a call")
                sites.add(f"{call} failed at {named(Point(syscall.name, 1, syscall.file))}")
    return Location(frozenset(sites), frozenset(sites))


def _operation_at(case: Case, position: int) -> str:
    """Returns the name of the operation that the step at `position` begins or resumes."""
    worker, actions = case.schedule[position].worker, reversed(case.schedule[: position + 1])
    call = next(each for each in actions if each.worker == worker and each.kind in CALL_KINDS)
    return case.operations[call.operation].replace(";", ",")


def faults_in(history: History) -> Faults:
    """Returns the kinds of errors that were injected in the history, to group violations with a likely common cause.

    Within one lock method, such as acquire, the errors of open, stat, read and the like tend to reach the same error
    handler, so they count as one kind. Errors in different lock methods always count as different kinds.
    """
    found, doing = set(), {}
    for event in history:
        action = event.action
        if action.kind in CALL_KINDS:
            doing[action.worker, action.thread] = CALL_KINDS[action.kind], action.shared
        for each in event.syscalls:
            if each.injected and each.fault != OUTAGE and (each.worker, each.thread) in doing:
                found.add((*doing[each.worker, each.thread], each.name in _READING_CALLS))
    return frozenset(found)


def _has_a_random_name(file: str, history: History) -> bool:
    """Returns whether the file seems to have a random name, such as mkstemp gives.

    Such a file is created exclusively, and no other worker uses it.
    """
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
    """Moves each pause as late in its lock call as it can go while the schedule still breaks in the same way.

    Returns the violation of the changed schedule, and a `Location` that says where it pauses or fails. The location's
    `window` also lists the earlier pause points that gave the same violation.
    """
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
            if (
                not moved
                or moved.blind_spot
                or (moved.hazards, len(moved.history)) != (case.hazards, len(case.history))
            ):
                break
            case, window = moved, window | location_of(moved).window
            if case.operations:
                doing = _operation_at(case, position)
                window |= {f"{doing} paused before {_named(each, case.history)}" for each in passed}
    if case is not first:
        # Rewrite each moved pause point so that it names its file, as in "before the unlink of app.pid". If the file
        # names differ in each run, the rewritten schedule does not break the lock, and the points stay as they were.
        named = executor.reproduce(with_named_files(case.history), case.code)
        case = named if named and size(named) == size(case) else case
    return case, location_of(case).widened(window)


def _later_points(executor: Executor, case: Case, position: int) -> list[tuple[Point, Point, bool]]:
    """Returns the pause points that the call paused at `position` would reach next, if it were resumed at once.

    Each comes a second time with its file, and with whether it needs a run. In a race, a pause before a call on a file
    that no other worker has used is like one before the next call.
    """
    action, schedule = case.schedule[position], case.schedule
    thread_key = action.worker, action.thread
    replies = ((n, each) for n in range(position, len(schedule)) for each in case.history[n].replies)
    paused = next((n for n, each in replies if each.at and (each.worker, each.thread) == thread_key), None)
    if not action.pause or paused is None:
        return []
    if action.pause.syscall == LINE:
        return [(Point(LINE, action.pause.nth + step), Point(LINE), True) for step in range(1, _MOST_MOVES + 1)]
    history = executor.run((*schedule[: paused + 1], Action("resume", action.worker, thread=action.thread))).history
    if len(history) != paused + 2:
        return []
    later = [each for each in history[-1].syscalls if (each.worker, each.thread) == thread_key and each.nth]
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
