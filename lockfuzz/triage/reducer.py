"""Shrinks a schedule that breaks an invariant: first its hazards, then its steps, then the details of each step."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import combinations

from lockfuzz.data.history import BACKGROUND, OUTAGE, RESOURCES, WORKERS, Action, Event, Fault, History, Point, Schedule
from lockfuzz.hazards import ACTION_KINDS, CALL_CHANGERS, HAZARDS
from lockfuzz.hazards.base import spare_worker
from lockfuzz.hazards.pause import PAUSE, with_pauses
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.state import CALL_KINDS

# A runner runs a schedule, and returns the first violation of the invariant that is being shrunk, or None.
Runner = Callable[[Schedule], Case | None]
_PLAIN = Action("")
# These are the optional fields of a call, which the reducer tries to reset to their defaults.
_DETAILS = (*dict.fromkeys(name for hazard in CALL_CHANGERS for name in hazard.plain), "shared")
_LONG_SCHEDULE = 60  # For a schedule with more steps than this, the reducer first looks for a suffix that breaks alone.
_MOST_SUFFIXES = 40  # At most this many suffixes of a long schedule are tried, since each costs a run.
# In a schedule of up to this many steps, the reducer tries to drop every pair of steps. In a longer schedule, it tries
# only pairs that are close together.
_LONGEST_FOR_ALL_PAIRS = 20
_FEW_PAUSES = 4
_SHORT_SCHEDULE = 8  # For a schedule with more steps than this, it is worth trying the later part alone.


def size(case: Case) -> tuple[int, int, int]:
    """Returns the sort key that shrinking minimizes: the number of hazards, then of steps, then of unusual details."""
    return len(case.hazards), len(case.history), sum(map(_complexity, case.schedule))


def _complexity(action: Action) -> int:
    """Counts the ways in which an action differs from the plainest action of its kind."""
    details = sum(getattr(action, name) != getattr(_PLAIN, name) for name in _DETAILS)
    is_unusual = action.resource != _PLAIN.resource or action.how != ACTION_KINDS[action.kind].usual_how
    return details + action.undone + int(is_unusual) + int(action.kind == "probe")


class Reducer:
    """Shrinks one case by running smaller schedules. `best` is the smallest case so far that breaks the invariant."""

    def __init__(self, case: Case, run: Runner, has_time: Callable[[], bool] = lambda: True) -> None:
        self.best = case
        self._run = run
        self._has_time = has_time
        self._seen = {case.schedule}
        # These schedules are already known not to break the invariant, so shrinking need not run them.
        self._harmless: set[Schedule] = set()
        self.finished = True  # This becomes false if a schedule is skipped for lack of time.

    def drop_the_start(self) -> None:
        """Cuts a long schedule down to its shortest suffix that begins after a release and still breaks the lock."""
        schedule = self.best.schedule
        if len(schedule) > _LONG_SCHEDULE:
            starts = [n for n, action in enumerate(schedule, 1) if action.kind == "release"]
            self._try_each(schedule[start:] for start in reversed(starts[-_MOST_SUFFIXES:]))

    def drop_the_end(self) -> None:
        """Cuts a race down to its shortest beginning that breaks. Only a race goes on after its break."""
        schedule = self.best.schedule
        if self.best.code == SERIALIZABLE:
            self._try_each(schedule[:end] for end in range(1, len(schedule)))

    def drop_most_pauses(self) -> None:
        """Of many pauses, finds by bisection the shortest stretch that is needed."""
        schedule, count = self.best.schedule, self.best.pauses
        if count > _FEW_PAUSES:
            end = bisect_left(range(count), True, 1, key=lambda end: self._try(with_pauses(schedule, range(end))))
            if not self._try_each(with_pauses(schedule, range(max(0, end - most), end)) for most in (1, 2)):
                bisect_left(range(end), True, 1, key=lambda n: not self._try(with_pauses(schedule, range(n, end))))

    def drop_refusals(self) -> None:
        """Tries to drop, all at once, the acquires that were refused and wrote nothing.

        The schedules of a search have many such steps. Dropping them early makes every later run shorter.
        """
        history = self.best.history
        idle = [n for n, event in enumerate(history[:-1]) if _is_plain_refusal(event)]
        if len(idle) > 2:
            self._try_each(
                tuple(event.action for n, event in enumerate(history) if n not in dropped)
                for dropped in (idle, idle[1:-1])
            )

    def drop_hazards(self, first: Iterable[str] = ()) -> None:
        """Tries to remove each hazard from the schedule, beginning with the hazards in `first`.

        The caller passes the hazards that the lock need not survive as `first`. Otherwise a schedule that shows a real
        bug could shrink into one that breaks the lock only through such a hazard, and the bug would be lost.
        """
        for name in sorted(self.best.hazards, key=lambda name: (name not in first, name)):
            if name in self.best.hazards:
                used = [name in hazards for hazards in self.best.uses]
                self._try_each(HAZARDS[name].removals(self.best.schedule, used))

    def shrink(self) -> Case:
        """Drops and simplifies steps until no such change keeps the violation or time runs out. Returns the result."""
        while True:
            while self._try_each(_without_a_worker(self.best.schedule)):
                pass
            self._drop_stretches()
            self._drop_singles()
            before = self.best
            self.drop_hazards()
            if self.best is before and not self._try_each(_simpler(self.best.schedule)):
                break
        # In a race, an operation that is run again keeps its worker's letter.
        self._try(renamed(self.best.history, keep_letters=bool(self.best.operations)), as_large=True)
        self._try(with_named_files(self.best.history), as_large=True)
        return self.best

    def _drop_stretches(self) -> None:
        """Tries to drop each half of a long schedule, then each quarter, and so on, as delta debugging does."""
        length = len(self.best.history) // 2
        while length > 2 and len(self.best.history) > _LONGEST_FOR_ALL_PAIRS:
            for end in range(len(self.best.history) - 1, length - 1, -length):
                self._try(self.best.schedule[: end - length] + self.best.schedule[end:])
            length //= 2

    def _drop_singles(self) -> None:
        """Tries to drop each step on its own, from the last step to the first."""
        position = len(self.best.history) - 1
        while position >= 0:
            schedule = self.best.schedule
            if self._try(schedule[:position] + schedule[position + 1 :]):
                position = min(position, len(self.best.history))
            position -= 1

    def _try_each(self, schedules: Iterable[Schedule]) -> bool:
        return any(self._try(schedule) for schedule in schedules)

    def _try(self, schedule: Schedule, *, as_large: bool = False) -> bool:
        """Runs the schedule, and keeps it as `best` if it breaks the invariant, is smaller, and adds no hazard.

        Returns whether the schedule was kept. With `as_large`, a schedule that is no smaller but also no larger is kept
        too, and it is run even when the time is up.
        """
        if not schedule or (schedule in self._seen and not as_large) or schedule == self.best.schedule:
            return False
        if not as_large and not self._has_time():
            self.finished = False
            return False
        self._seen.add(schedule)
        if _with_workers_in_order(schedule) in self._harmless or self._is_a_serial_run(schedule):
            return False
        case = self._run(schedule)
        self._note_harmless(case.schedule[:-1] if case else schedule)
        if case is None or not case.hazards <= self.best.hazards:
            return False
        if size(case) < size(self.best) or (as_large and size(case) == size(self.best)):
            self.best = case
            return True
        return False

    def _is_a_serial_run(self, schedule: Schedule) -> bool:
        """Returns whether the broken invariant is `serializable`, and this schedule runs its operations one at a time.

        Such a schedule need not be run while shrinking. `serializable` demands only that the results match those of
        some one-at-a-time order, so this schedule cannot break it.
        """
        replies = (reply for event in self.best.history for reply in event.replies)
        sleeps = any((each.worker, each.status) == (self.best.schedule[0].worker, "waiting") for each in replies)
        if self.best.code != SERIALIZABLE or sleeps or not self.best.hazards <= {PAUSE, "crash"}:
            return False
        paused: set[str] = set()
        for action in schedule:
            if (action.kind in CALL_KINDS and paused - {action.worker}) or (action.kind == "crash" and paused):
                return False
            if action.pause:
                paused.add(action.worker)
            elif action.kind == "resume":
                paused.discard(action.worker)
        return True

    def _note_harmless(self, schedule: Schedule) -> None:
        """Remembers that the schedule and its prefixes do not break the invariant, whatever the workers are called.

        Nothing is remembered if the target is a set of racing operations. Their results are checked only at the end of
        a whole schedule, and can depend on the workers' names.
        """
        if not self.best.operations:
            schedule = _with_workers_in_order(schedule)
            self._harmless.update(schedule[:end] for end in range(1, min(len(schedule), _LONG_SCHEDULE) + 1))


def _with_workers_in_order(schedule: Schedule) -> Schedule:
    """Renames the workers to A, B, C in order of appearance, so that equivalent schedules compare equal."""
    named = dict.fromkeys(name for action in schedule for name in (action.worker, action.child) if name)
    names = dict(zip(named, WORKERS, strict=False)) | {"": ""}
    return tuple(replace(action, worker=names[action.worker], child=names[action.child]) for action in schedule)


def _is_plain_refusal(event: Event) -> bool:
    refused = [reply.status for reply in event.replies] == ["busy"]
    return refused and event.action.kind == "acquire" and not any(syscall.writes for syscall in event.syscalls)


def _without_a_worker(schedule: Schedule) -> Iterator[Schedule]:
    """Yields one copy of the schedule for each worker, with that worker's steps left out.

    Unless the schedule is short, its last quarter, its last half and its last three quarters are yielded too.
    """
    for name in dict.fromkeys(action.worker for action in schedule if action.worker):
        yield tuple(action for action in schedule if action.worker != name)
    if len(schedule) > _SHORT_SCHEDULE:
        for quarters in (3, 2, 1):
            yield schedule[len(schedule) * quarters // 4 :]


def _simpler(schedule: Schedule) -> Iterator[Schedule]:
    """Yields the schedules that are one small change simpler than this schedule."""

    def changed(position: int, *actions: Action) -> Schedule:
        return (*schedule[:position], *actions, *schedule[position + 1 :])

    def dropping(*positions: int) -> Schedule:
        return tuple(action for position, action in enumerate(schedule) if position not in positions)

    steps = list(enumerate(schedule))
    for position, _ in steps:
        yield dropping(position)
    for position, action in steps:
        for name in _DETAILS:
            if getattr(action, name) and (name, action.thread) != ("thread", BACKGROUND):
                yield changed(position, replace(action, **{name: getattr(_PLAIN, name)}))
        for hazard in HAZARDS.values():
            yield from hazard.simplifications(schedule, position)
        if action.kind == "probe":
            yield changed(position, replace(action, kind="acquire"))
        action_kind = ACTION_KINDS[action.kind]
        if action.how != action_kind.usual_how and action_kind.usual_how in action_kind.hows:
            yield changed(position, replace(action, how=action_kind.usual_how))
    if any(action.resource != _PLAIN.resource for action in schedule):
        yield tuple(_on_first_resource(action) for action in schedule)
    pairs = sorted(combinations(steps, 2), key=lambda pair: pair[0][1].worker != pair[1][1].worker)
    for (first, _), (second, _) in pairs:
        if len(schedule) <= _LONGEST_FOR_ALL_PAIRS or second - first <= 2:
            yield dropping(first, second)
    # Try giving a worker's later steps to a fresh worker. The old worker's earlier steps or hazards may then turn out
    # to be unnecessary.
    spare = spare_worker(schedule)
    for position, action in steps[1:]:
        if action.kind in ("acquire", "probe") and any(each.worker == action.worker for each in schedule[:position]):
            later = (
                replace(each, worker=spare) if each.worker == action.worker else each for each in schedule[position:]
            )
            yield (*schedule[:position], *later)


def _on_first_resource(action: Action) -> Action:
    first, second = (name.partition(".")[0] for name in RESOURCES)
    return replace(action, resource=RESOURCES[0], file=action.file.replace(second, first))


def renamed(history: History, *, keep_letters: bool) -> Schedule:
    """Returns the history's schedule with the workers renamed to A, B, C in order of appearance.

    A process that starts under the letter of a dead worker gets a new letter, unless `keep_letters` is true.
    """
    letters, names, dead, schedule = iter(WORKERS), {"": ""}, set(), []
    for event in history:
        action = event.action
        for name, is_born in ((action.worker, action.kind in ("acquire", "probe", "work")), (action.child, True)):
            if name not in names or (name in dead and is_born and not keep_letters):
                names[name] = next(letters, name)
                dead.discard(name)
        schedule.append(replace(action, worker=names[action.worker], child=names[action.child]))
        dead.update(death.worker for death in event.deaths)
    return tuple(schedule)


def with_named_files(history: History) -> Schedule:
    """Returns the history's schedule with each pause point and fault point named by the file that it acts on.

    A point that names its file stays valid when other parts of the lock's call are edited.
    """
    schedule = []
    for position, event in enumerate(history):
        action = event.action
        thread_key = action.worker, action.thread
        if action.pause:
            replies = (reply for later in history[position:] for reply in later.replies)
            action = replace(
                action, pause=next((r.at for r in replies if r.at and (r.worker, r.thread) == thread_key), None)
            )
        if action.fault and action.kind != "resume":
            action = replace(
                action, fault=Fault(_fault_point(history[position:], action.fault.at, thread_key), action.fault.error)
            )
        schedule.append(action)
    return tuple(schedule)


def _fault_point(history: History, at: Point, thread_key: tuple[str, int]) -> Point:
    """Returns the point at which the thread's fault was injected, counted among the system calls on the same file."""
    files = []
    for syscall in (each for event in history for each in event.syscalls):
        if (syscall.worker, syscall.thread) == thread_key and syscall.name == at.syscall and syscall.nth:
            files.append(syscall.file)
            if syscall.injected and syscall.fault != OUTAGE:
                return Point(at.syscall, files.count(syscall.file), syscall.file)
    return at
