"""Shrinks a schedule that breaks an invariant: first its hazards, then its steps, then the details of each step."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import combinations, zip_longest

from lockfuzz.data.history import BACKGROUND, RESOURCES, WORKERS, Action, Event, Fault, History, Point, Schedule
from lockfuzz.hazards import ACTION_KINDS, CALL_CHANGERS, HAZARDS
from lockfuzz.hazards.base import spare_worker
from lockfuzz.hazards.pause import PAUSE, with_pauses
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.state import CALL_KINDS

Runner = Callable[[Schedule], Case | None]  # Returns the first violation of the invariant that is being shrunk.
_PLAIN = Action("")
_DETAILS = (*dict.fromkeys(name for hazard in CALL_CHANGERS for name in hazard.plain), "shared")
_LONG_SCHEDULE = 60
_MOST_SUFFIXES = 40
_LONGEST_FOR_ALL_PAIRS = 20  # In a longer schedule, only pairs of steps that are close together are dropped.
_FEW_PAUSES = 4
_SHORT_SCHEDULE = 8


def size(case: Case) -> tuple[int, int, int]:
    return len(case.hazards), len(case.history), sum(map(_complexity, case.schedule))


def _complexity(action: Action) -> int:
    details = sum(getattr(action, name) != getattr(_PLAIN, name) for name in _DETAILS)
    is_unusual = action.resource != _PLAIN.resource or action.how != ACTION_KINDS[action.kind].usual_how
    return details + action.undone + int(is_unusual) + int(action.kind == "probe")


class Reducer:
    def __init__(self, case: Case, run: Runner, has_time: Callable[[], bool] = lambda: True) -> None:
        self.best = case
        self._run = run
        self._has_time = has_time
        self._seen = {case.schedule}
        self._harmless: set[Schedule] = set()  # Known not to break the invariant.
        self.finished = True  # False once a schedule has been skipped for lack of time.

    def drop_the_bulk(self) -> None:
        """Tries a few large cuts, which make every later run shorter."""
        schedule = self.best.schedule
        if self.best.code == SERIALIZABLE:  # Only a race goes on after its break.
            self._try_each(schedule[:end] for end in range(1, len(schedule)))
        self._drop_most_pauses()
        self._drop_refusals()
        schedule = self.best.schedule
        if len(schedule) > _LONG_SCHEDULE:
            starts = [n for n, action in enumerate(schedule, 1) if action.kind == "release"]
            self._try_each(schedule[start:] for start in reversed(starts[-_MOST_SUFFIXES:]))

    def drop_hazards(self, first: Iterable[str] = ()) -> None:
        """The hazards that are not promised must come `first`, or a bug could shrink into a limit and be lost."""
        for name in sorted(self.best.hazards, key=lambda name: (name not in first, name)):
            if name in self.best.hazards:
                used = [name in hazards for hazards in self.best.uses]
                self._try_each(HAZARDS[name].removals(self.best.schedule, used))

    def shrink(self) -> Case:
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
        self._try(_renamed(self.best.schedule, () if self.best.operations else self.best.history), as_large=True)
        self._try(with_named_files(self.best.history), as_large=True)
        return self.best

    def _drop_most_pauses(self) -> None:
        """Of many pauses, finds by bisection the shortest stretch that is needed."""
        schedule, count = self.best.schedule, self.best.pauses
        if count > _FEW_PAUSES:
            end = bisect_left(range(count), True, 1, key=lambda end: self._try(with_pauses(schedule, range(end))))
            if not self._try_each(with_pauses(schedule, range(max(0, end - most), end)) for most in (1, 2)):
                bisect_left(range(end), True, 1, key=lambda n: not self._try(with_pauses(schedule, range(n, end))))

    def _drop_refusals(self) -> None:
        history = self.best.history
        idle = [n for n, event in enumerate(history[:-1]) if _is_plain_refusal(event)]
        if len(idle) > 2:
            self._try_each(_dropping(self.best.schedule, *dropped) for dropped in (idle, idle[1:-1]))

    def _drop_stretches(self) -> None:
        """Tries to drop each half of a long schedule, then each quarter, and so on, as delta debugging does."""
        length = len(self.best.history) // 2
        while length > 2 and len(self.best.history) > _LONGEST_FOR_ALL_PAIRS:
            for end in range(len(self.best.history) - 1, length - 1, -length):
                self._try(self.best.schedule[: end - length] + self.best.schedule[end:])
            length //= 2

    def _drop_singles(self) -> None:
        position = len(self.best.history) - 1
        while position >= 0:
            if self._try(_dropping(self.best.schedule, position)):
                position = min(position, len(self.best.history))
            position -= 1

    def _try_each(self, schedules: Iterable[Schedule]) -> bool:
        return any(self._try(schedule) for schedule in schedules)

    def _try(self, schedule: Schedule, *, as_large: bool = False) -> bool:
        """Keeps the schedule as `best` if it breaks the invariant, is smaller, and adds no hazard.

        With `as_large`, it need only be no larger, and it is run even when the time is up.
        """
        if not schedule or (schedule in self._seen and not as_large) or schedule == self.best.schedule:
            return False
        if not as_large and not self._has_time():
            self.finished = False
            return False
        self._seen.add(schedule)
        if _renamed(schedule) in self._harmless or self._is_a_serial_run(schedule):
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
        """Operations that run one at a time cannot break `serializable`, so such a schedule needs no run."""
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
        """A race's results are checked only at the end of a schedule, and can depend on the workers' names."""
        if not self.best.operations:
            schedule = _renamed(schedule)
            self._harmless.update(schedule[:end] for end in range(1, min(len(schedule), _LONG_SCHEDULE) + 1))


def _dropping(schedule: Schedule, *positions: int) -> Schedule:
    return tuple(action for position, action in enumerate(schedule) if position not in positions)


def _is_plain_refusal(event: Event) -> bool:
    refused = [reply.status for reply in event.replies] == ["busy"]
    return refused and event.action.kind == "acquire" and not any(syscall.writes for syscall in event.syscalls)


def _without_a_worker(schedule: Schedule) -> Iterator[Schedule]:
    """Leaves out each worker in turn, and then the start of a schedule that is not short."""
    for name in dict.fromkeys(action.worker for action in schedule if action.worker):
        yield tuple(action for action in schedule if action.worker != name)
    if len(schedule) > _SHORT_SCHEDULE:
        for quarters in (3, 2, 1):
            yield schedule[len(schedule) * quarters // 4 :]


def _simpler(schedule: Schedule) -> Iterator[Schedule]:
    def changed(position: int, *actions: Action) -> Schedule:
        return (*schedule[:position], *actions, *schedule[position + 1 :])

    steps = list(enumerate(schedule))
    for position, _ in steps:
        yield _dropping(schedule, position)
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
            yield _dropping(schedule, first, second)
    # If a fresh worker can take a worker's later steps, its earlier steps or hazards may turn out to be unnecessary.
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


def _renamed(schedule: Schedule, history: History = ()) -> Schedule:
    """Names the workers in order of appearance. Given the `history`, no process takes a dead worker's letter."""
    letters, names, dead, renamed = iter(WORKERS), {"": ""}, set(), []
    for action, event in zip_longest(schedule, history):
        for name, is_born in ((action.worker, action.kind in ("acquire", "probe", "work")), (action.child, True)):
            if name not in names or (name in dead and is_born):
                names[name] = next(letters, name)
                dead.discard(name)
        renamed.append(replace(action, worker=names[action.worker], child=names[action.child]))
        if event:
            dead.update(death.worker for death in event.deaths)
    return tuple(renamed)


def with_named_files(history: History) -> Schedule:
    """Names the file of each pause or fault point, which then stays valid when other parts of the call are edited."""
    schedule = []
    for position, event in enumerate(history):
        action = event.action
        if action.pause:
            replies = (reply for later in history[position:] for reply in later.replies)
            points = (each.at for each in replies if each.at and action.is_by(each))
            action = replace(action, pause=next(points, None))
        if action.fault and action.kind != "resume":
            at = _fault_point(history[position:], action.fault.at)
            action = replace(action, fault=Fault(at, action.fault.error))
        schedule.append(action)
    return tuple(schedule)


def _fault_point(history: History, at: Point) -> Point:
    """Returns where the first step's fault was injected, counted among the system calls on the same file."""
    files = []
    for syscall in (each for event in history for each in event.syscalls):
        if history[0].action.is_by(syscall) and syscall.name == at.syscall and syscall.nth:
            files.append(syscall.file)
            if syscall.has_its_own_fault:
                return Point(at.syscall, files.count(syscall.file), syscall.file)
    return at
