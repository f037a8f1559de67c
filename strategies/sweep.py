"""The floor of a pass: the same schedules for every lock, with no chance in them.

For each path through a call, the sweep takes each pause point. There it lets a rival acquire, lets the holder leave
and a newcomer come, and kills the caller. It also has each plain way to end, and each single use of a promised
hazard. If the lock promises to survive the end of a lease, that comes during each pause too.
After every schedule it lets all end, and tries the lock.

One schedule may stand for several that are sure to go the same way: see `equivalence`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile, islice, zip_longest

from lockfuzz.data.history import BACKGROUND, RESOURCES, WORKERS, Action, Change, Event, Point, Schedule, Syscall
from lockfuzz.hazards import HAZARDS, OPERATIONS, endings
from lockfuzz.hazards.base import Cast, PlainView
from lockfuzz.hazards.calls import as_holder
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import CALL_KINDS, Hold, Life, State
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.equivalence import (
    FINDS_A_PATH,
    PauseUnderWay,
    is_a_look,
    is_private,
    leaves_nothing_behind,
    runs_of_points,
)
from lockfuzz.strategies.probes import insist, repeat, use, wait_for
from lockfuzz.trial.trial import Trial

_CAST = CALLER, RIVAL, NEWCOMER = WORKERS[:3]
_HOLDERS = WORKERS[len(_CAST) :]
_LOOKS_OF_A_WAITER = 2  # at one thing, with one result. Further polls are no new pause points
_MOST_CHALLENGES, _MOST_ENDINGS = 3, 40  # enough for nested holds, and for a semaphore's holders and waiters


# Plays one schedule, and says for how many of those after it in its plot that stands too.
Play = Callable[[Trial], int]
Plot = tuple[Play, ...]


@dataclass(frozen=True)
class CallPath:
    """One way through a call."""

    before: Schedule
    call: Action
    carry_on: Schedule = ()  # what takes a call that waits further
    holder: str = ""  # who is in the caller's way
    others_share: bool = False


class Sweep:
    def __init__(self, search: SearchContext) -> None:
        self.search = search
        self.traits = search.executor.traits
        self.hazards = search.hazards & search.promised
        self.applicable: set[str] = set()  # of all that were asked for, the hazards that have something to act on
        self.points: dict[str, dict[tuple[Point, str], None]] = {}  # each kind of call's system calls, on any path
        self.files: dict[str, bool] = {}  # those that were seen, and whether the lock did more than look for each
        self._plain: list[Play] = []
        self._single: list[Play] = []
        self._paused: list[list[Plot]] = []  # for each path
        # No part of the floor: an error that is not promised, at each system call that changes something.
        self.faults: dict[object, Schedule] = {}
        self._traces: set[object] = set()
        self._cast: Cast = {}
        self._killed: set[object] = set()
        view = PlainView(State(self.traits), _CAST)
        self._interludes, self._all_interludes = (
            [each for name in sorted(names) for each in HAZARDS[name].interludes(view)]
            for names in (self.hazards, search.hazards)
        )

    def plan(self) -> list[Plot] | None:
        """Look at the lock, and list the schedules. None if the search ended first."""
        plots: list[Plot] = []
        others = (RIVAL, *_HOLDERS)
        for cast in [{}, *(each for name in sorted(self.hazards) for each in HAZARDS[name].casts(CALLER, others))]:
            self._cast, self._traces, self._killed = cast, set(), set()
            self._plain, self._paused, self._single = [], [], []
            self._plan_plain_ways()
            looks = [partial(self._plan_hazards, each) for each in self._situations()]
            for look in (*looks, *(partial(self._plan_path, each) for each in self._paths())):
                if not self.search.goes_on():
                    return None
                look()
            # The paths take turns, so that a sweep that is cut short has seen some of each.
            paused = [plot for plots in zip_longest(*self._paused) for plot in plots if plot]
            own = [*((play,) for play in self._plain), *paused, *((play,) for play in self._single)]
            plots += [tuple(partial(_with_cast, cast, play) for play in plot) for plot in own]
        for name in sorted(self.search.hazards):
            if scripts := HAZARDS[name].scripts(self.traits):
                self.applicable.add(name)
            if {name, *HAZARDS[name].goes_with} <= self.hazards:
                plots += [(partial(_play, script),) for script in scripts]
            elif not HAZARDS[name].goes_with:
                self.faults |= {script: script for script in scripts}
        return plots

    def try_a_fault(self, schedule: Schedule) -> list[Schedule]:
        """If the call goes on to repair or undo its work, return schedules that let a rival in before that."""
        with self.search.executor.trial() as trial:
            _play(schedule, trial)
            own = [each for event in trial.history for each in event.syscalls if each.worker == CALLER]
            _conclude(trial, self._all_interludes if self.traits.renews else [])
        self.search.finished(trial)
        if PAUSE not in self.search.hazards or any(action.pause for action in schedule):
            return []
        after_the_fault = list(dropwhile(lambda each: not each.injected, own))[1:]
        repairs = [Point(each.name, each.nth) for each in after_the_fault if each.writes and each.nth]
        return [
            (*(replace(each, pause=point) if each.fault else each for each in schedule), Action("acquire", RIVAL))
            for point in repairs[:1]
        ]

    def run(self, plot: Plot) -> int:
        """Play its first schedule. Return how many of its schedules that settles."""
        with self.search.executor.trial() as trial:
            more = plot[0](trial)
            _conclude(trial, self._interludes if self.traits.renews else [])
        self.search.finished(trial)
        return 1 + more

    def _fill(self, places: int, *, shared: bool = False) -> Schedule:
        names = _HOLDERS[:places]
        return tuple(step for name in names for step in (*_acquires(name, shared=shared), *self._work(name)))

    def _work(self, holder: str) -> Schedule:
        return (Action("work", holder),) if self.traits.has_work and not self.traits.locks_for_itself else ()

    def _death(self, worker: str) -> Schedule:
        """As sudden as the promises allow. Empty if none allows one."""
        sight = State(self.traits)
        sight.living[worker], sight.holds = Life(), [Hold(Action("acquire", worker), False, 0)]
        actions = (action for name in sorted(self.hazards) for action in HAZARDS[name].actions(PlainView(sight, _CAST)))
        return tuple(islice((action for action in actions if OPERATIONS[action.kind].kills), 1))

    def _plan_plain_ways(self) -> None:
        full, holder = self._fill(self.traits.capacity), _HOLDERS[0]
        refused, leaves = (*full, *_acquires(CALLER)), (Action("release", holder), Action("exit", holder))
        schedules = [refused, (*refused, Action("exit", CALLER)), (*full, *leaves)]
        if self.traits.has_held:
            schedules.append((*refused, Action("check", holder), Action("wait", holder), Action("check", holder)))
            schedules += [(*full, each, *_acquires(CALLER), Action("check", holder)) for each in self._interludes]
        if self.traits.has_shared:
            schedules += [(*self._fill(1, shared=True), *_acquires(CALLER)), (*full, *_acquires(CALLER, shared=True))]
        self._plain += [partial(_play, schedule) for schedule in schedules]
        self._plain += [partial(_look_for_a_leak, before) for before in ((), full)]
        if self.traits.has_second_resource:
            self._plain.append(partial(_try_another_resource, full))

    def _situations(self) -> Iterator[Schedule]:
        """In which a hazard may strike between calls."""
        full, holder = self._fill(self.traits.capacity), _HOLDERS[0]
        yield (*full, Action("acquire", CALLER))
        yield (*full, *(self._death(holder) or (Action("release", holder), Action("exit", holder))))

    def _plan_hazards(self, situation: Schedule) -> None:
        with self.search.executor.trial() as trial:
            trial.cast = self._cast
            _play(situation, trial)
            syscalls = [each for event in trial.history for each in event.syscalls if each.name not in FINDS_A_PATH]
            for file in trial.state.files:
                is_used = not trial.world.traced or any(each.inode == file.inode for each in syscalls)
                self.files[file.name] = self.files.get(file.name, False) or is_used
            for name in sorted(self.search.hazards):
                offered = dict.fromkeys(HAZARDS[name].actions(PlainView(trial.state, _CAST)))
                actions = [each for each in offered if OPERATIONS[each.kind].applies(trial.state, each)]
                if actions:
                    self.applicable.add(name)
                for action in actions if name in self.hazards else ():
                    plays = self._plain if OPERATIONS[action.kind].kills else self._single
                    plays.append(partial(_play, (*situation, action)))
        self.search.discovered(trial)

    def _paths(self) -> Iterator[CallPath]:
        sides = [(False, False), (True, False), (False, True)] if self.traits.has_shared else [(False, False)]
        for shared, others_share in sides:
            acquire = Action("acquire", CALLER, shared=shared)
            wait, capacity = wait_for(acquire), self.traits.capacity
            nearly_full, full = (self._fill(places, shared=others_share) for places in (capacity - 1, capacity))
            holder = _HOLDERS[capacity - 1]
            release, death = Action("release", holder), self._death(holder)
            path = partial(CallPath, others_share=others_share)
            yield path(nearly_full, acquire, (wait,))
            yield path((*full, release), acquire, (wait,))
            for kind in ("release", "check") if self.traits.has_held else ("release",):
                yield path((*nearly_full, acquire, wait, *self._work(CALLER)), Action(kind, CALLER), (wait,))
            for work in self._work(CALLER):
                yield path((*nearly_full, acquire, wait), work, (wait,))
                yield path((*full, release, acquire, wait), work, (wait,))
            beat = Action("beat", CALLER, thread=BACKGROUND)
            if self.traits.has_background and any(HAZARDS[name].is_in(beat) for name in self.search.hazards):
                yield path((*nearly_full, acquire, wait), beat)
            yield path(full, acquire, (wait,), holder)
            yield path(full, acquire, (release, wait))
            if death:
                yield path((*full, *death), replace(acquire, kind="probe" if capacity == 1 else "acquire"), (wait,))
                yield path(full, acquire, (*death, wait))

    def _plan_path(self, path: CallPath) -> None:
        with self.search.executor.trial() as trial:
            trial.cast = self._cast
            _play(path.before, trial)
            before_the_call = deepcopy(trial.state)
            at_once, later = _trace(trial, path)
        self.search.discovered(trial)
        # Where others carry the call on, its first part is that of the path beside a holder.
        syscalls = later if any(action.worker != CALLER for action in path.carry_on) else at_once + later
        novelty = (
            path.call.kind,
            path.call.shared,
            path.others_share,
            tuple((s.name, s.file, s.outcome) for s in syscalls),
        )
        if novelty in self._traces:
            return
        self._traces.add(novelty)
        trace = tuple(dict.fromkeys((Point(each.name, each.nth), each.detail) for each in syscalls))
        call = replace(path.call, kind=CALL_KINDS[path.call.kind])
        self.points.setdefault(call.kind, {}).update(dict.fromkeys(trace))
        is_promised = all(name in self.hazards for name, hazard in HAZARDS.items() if hazard.is_in(call))
        for name in sorted(self.search.hazards):
            changes = HAZARDS[name].changes(PlainView(before_the_call, _CAST, trace), call)
            if changes:
                self.applicable.add(name)
            if HAZARDS[name].goes_with:  # that has scripts
                continue
            if name not in self.hazards or not is_promised:
                self._plan_faults(path, syscalls, changes)
            elif name == PAUSE:
                self._plan_pauses(path, syscalls)
            else:
                self._single += [partial(_play, _with_change(path, change)) for change in changes]

    def _plan_faults(self, path: CallPath, syscalls: list[Syscall], changes: list[Change]) -> None:
        acting = {Point(s.name, s.nth): s for s in syscalls if s.writes or (s.name == "send" and not s.is_private)}
        for change in changes:
            if (fault := change.get("fault")) and (syscall := acting.get(fault.at)):
                sort = path.call.kind, path.call.shared, syscall.name, syscall.file, fault.error
                self.faults.setdefault(sort, _with_change(path, change))

    def _plan_pauses(self, path: CallPath, syscalls: list[Syscall]) -> None:
        plots: list[Plot] = []
        self._paused.append(plots)
        rival, newcomer = (
            (Action("acquire", name, shared=path.others_share), *self._work(name)) for name in (RIVAL, NEWCOMER)
        )
        leaves = Action("release", path.holder or RIVAL)
        for points in runs_of_points(syscalls, is_a_look if self.traits.medium.files else is_private):
            starts = [_with_change(path, {"pause": point}) for point in points]
            if path.holder:
                plots += [_plot(starts, rest) for rest in (rival, (leaves,), (leaves, *newcomer))]
            else:  # a rival that is refused cannot leave, and the newcomer would be just one more rival
                handover = _plot(starts, (*rival, leaves, *newcomer))
                plots.append(_plot(starts, rival, also_if_refused=len(handover)) + handover)
            after = [rival, (*rival, Action("release", RIVAL))] if self._work(RIVAL) else [rival]
            plots += [_plot(starts, (each, *rest)) for each in self._interludes for rest in after]
        death = self._death(CALLER)
        way = path.before, path.call, path.carry_on
        if death and way not in self._killed:  # who the rivals would be makes no difference to that
            self._killed.add(way)
            self.applicable |= {name for name in self.hazards if HAZARDS[name].is_in(death[0])}
            for points in runs_of_points(syscalls, leaves_nothing_behind):
                plots.append(_plot([_with_change(path, {"pause": point}) for point in points], death))


def _plot(starts: list[Schedule], rest: Schedule, also_if_refused: int = 0) -> Plot:
    def play(number: int, trial: Trial) -> int:
        _play(starts[number], trial)
        pause = PauseUnderWay(trial)
        _play(rest, trial)
        if not pause.stands_for_its_run():
            return 0
        return len(starts) - 1 - number + (also_if_refused if not number and pause.only_refused() else 0)

    return tuple(partial(play, number) for number in range(len(starts)))


def _with_cast(cast: Cast, play: Play, trial: Trial) -> int:
    trial.cast = cast
    return play(trial)


def _with_change(path: CallPath, change: Change) -> Schedule:
    return (*path.before, replace(path.call, **change), *path.carry_on)


def _acquires(worker: str, *, shared: bool = False) -> Schedule:
    acquire = Action("acquire", worker, shared=shared)
    return acquire, wait_for(acquire)


def _take(trial: Trial, action: Action) -> Event | None:
    """It goes on past a break, which may be an accepted one. But each hang costs real time."""
    return None if trial.has_hung else trial.step(action)


def _play(schedule: Schedule, trial: Trial) -> int:
    for action in schedule:
        _take(trial, action)
    return 0


def _trace(trial: Trial, path: CallPath) -> tuple[list[Syscall], list[Syscall]]:
    """The call's system calls: those of its first step, and those after it has had to wait."""
    parts: tuple[list[Syscall], list[Syscall]] = [], []
    looks: Counter[object] = Counter()
    for number, action in enumerate((path.call, *path.carry_on)):
        if number and not trial.state.is_calling(CALLER):
            break
        event = trial.step(action)
        has_waited = number > 0 or trial.state.is_calling(CALLER)
        for each in event.syscalls if event else ():
            if each.worker == CALLER and each.nth:
                look = each.name, each.file, each.detail, each.outcome
                looks[look] += 1
                if not has_waited or looks[look] <= _LOOKS_OF_A_WAITER:
                    parts[number > 0].append(each)
    return parts


def _look_for_a_leak(before: Schedule, trial: Trial) -> int:
    _play(before, trial)
    repeat(trial.state, partial(_take, trial), Action("acquire", CALLER))
    return 0


def _try_another_resource(before: Schedule, trial: Trial) -> int:
    _play(before, trial)
    insist(trial.state, partial(_take, trial), Action("probe", CALLER, RESOURCES[1]))
    return 0


def _conclude(trial: Trial, interludes: Sequence[Action]) -> None:
    """Let everything end, with a contender at the door, and see that the lock can still be had.

    A holder that is still there after the first contender must also outlast the interludes.
    """
    state, take, challenges = trial.state, partial(_take, trial), 0
    for _ in range(_MOST_ENDINGS):
        if any(take(action) for action in endings(state)):
            continue
        idle = [name for name in (RIVAL, NEWCOMER) if not state.is_at_stake(name)]
        if state.holds and idle and challenges < _MOST_CHALLENGES:
            challenges += 1
            take(Action("acquire", idle[0]))
            for interlude in interludes if challenges == 1 else ():
                take(interlude)
                take(Action("acquire", idle[0]))
        use(state, take)
        releases = [as_holder("release", hold) for hold in state.holds]
        waits = [wait_for(call.action) for call in state.calls.values() if not call.was_waited_for]
        if not any(take(action) for action in (*releases, *waits)):
            break
    # The caller's own lock object may be what is stuck, or may be the only one that is not.
    for name in dict.fromkeys((CALLER if CALLER in state.living else RIVAL, RIVAL)):
        insist(state, take, Action("probe", name))
        take(Action("release", name))
