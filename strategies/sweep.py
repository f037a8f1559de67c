"""The floor of a pass: the same schedules for every lock, with no chance in them.

For each path through a call, the sweep takes each pause point. There it lets a rival acquire, lets the holder leave
and a newcomer come, and kills the caller. It also has each plain way to end, and each single use of a promised
hazard. If the lock promises to survive the end of a lease, that comes during each pause too.
After every schedule it lets all end, and tries the lock.

One schedule may stand for several that are sure to go the same way: see `equivalence`.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, zip_longest

from lockfuzz.data.history import AWAIT, BACKGROUND, RESOURCES, Action, Change, Point, Schedule, Syscall
from lockfuzz.hazards import HAZARDS, OPERATIONS, interludes
from lockfuzz.hazards.base import Cast, PlainView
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
from lockfuzz.strategies.plays import CALLER, CAST, HOLDERS, NEWCOMER, RIVAL, conclude, play, take_step
from lockfuzz.strategies.probes import insist, repeat, wait_for
from lockfuzz.strategies.shortlist import ShortList
from lockfuzz.trial.trial import Trial

_ACTS = ("send", "thread", "flock")  # though no file is written
_LOOKS_OF_A_WAITER = 2  # at one thing, with one result. Further polls are no new pause points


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
        self.plain_count = 0  # of the first plots, which pause nothing
        self._plain: list[Play] = []
        self._single: list[Play] = []
        self._paused: list[list[Plot]] = []  # for each path
        self.short_list = ShortList(search)
        self._traces: set[object] = set()
        self._cast: Cast = {}
        self._killed: set[object] = set()
        self._interludes = interludes(self.hazards, self.traits)

    def plan(self) -> list[Plot] | None:
        """Look at the lock, and list the schedules. None if the search ended first."""
        plots: list[Plot] = []
        others = (RIVAL, *HOLDERS)
        for cast in [{}, *(each for name in sorted(self.hazards) for each in HAZARDS[name].casts(CALLER, others))]:
            self._cast, self._traces, self._killed = cast, set(), set()
            self._plain, self._paused, self._single = [], [], []
            self._plan_plain_ways()
            looks = [partial(self._plan_hazards, each) for each in self._situations()]
            for look in (*looks, *(partial(self._plan_path, each) for each in self._paths())):
                if not self.search.goes_on():
                    return None
                look()
            self.plain_count = self.plain_count or len(self._plain)
            # The paths take turns, so that a sweep that is cut short has seen some of each.
            paused = [plot for plots in zip_longest(*self._paused) for plot in plots if plot]
            own = [*((each,) for each in self._plain), *paused, *((each,) for each in self._single)]
            plots += [tuple(partial(_with_cast, cast, each) for each in plot) for plot in own]
        for name in sorted(self.search.hazards):
            if scripts := HAZARDS[name].scripts(self.traits):
                self.applicable.add(name)
            if {name, *HAZARDS[name].goes_with} <= self.hazards:
                plots += [(partial(play, script),) for script in scripts]
            elif not HAZARDS[name].goes_with:
                for script in scripts:
                    self.short_list.add(name, script, script)
        self.short_list.share_out(*self.search.settings.sweep_part or (0, 1))
        return plots

    def run(self, plot: Plot) -> int:
        """Play its first schedule. Return how many of its schedules that settles."""
        with self.search.executor.trial() as trial:
            more = plot[0](trial)
            conclude(trial, self.hazards)
        self.search.finished(trial)
        return 1 + more

    def _fill(self, places: int, *, shared: bool = False) -> Schedule:
        names = HOLDERS[:places]
        return tuple(step for name in names for step in (*_acquires(name, shared=shared), *self._work(name)))

    def _work(self, holder: str) -> Schedule:
        return (Action("work", holder),) if self.traits.has_work and not self.traits.locks_for_itself else ()

    def _death(self, worker: str) -> Schedule:
        """As sudden as the promises allow. Empty if none allows one."""
        sight = State(self.traits)
        sight.living[worker], sight.holds = Life(), [Hold(Action("acquire", worker), False, 0)]
        actions = (action for name in sorted(self.hazards) for action in HAZARDS[name].actions(PlainView(sight, CAST)))
        return tuple(islice((action for action in actions if OPERATIONS[action.kind].kills), 1))

    def _plan_plain_ways(self) -> None:
        full, holder = self._fill(self.traits.capacity), HOLDERS[0]
        refused, leaves = (*full, *_acquires(CALLER)), (Action("release", holder), Action("exit", holder))
        schedules = [refused, (*refused, Action("exit", CALLER)), (*full, *leaves)]
        if self.traits.has_held:
            schedules.append((*refused, Action("check", holder), Action("wait", holder), Action("check", holder)))
            schedules += [(*full, each, *_acquires(CALLER), Action("check", holder)) for each in self._interludes]
        if self.traits.has_shared:
            schedules += [(*self._fill(1, shared=True), *_acquires(CALLER)), (*full, *_acquires(CALLER, shared=True))]
        self._plain += [partial(play, schedule) for schedule in schedules]
        self._plain += [partial(_look_for_a_leak, before) for before in ((), full)]
        if self.traits.has_second_resource:
            self._plain.append(partial(_try_another_resource, full))

    def _situations(self) -> Iterator[Schedule]:
        """In which a hazard may strike between calls."""
        full, holder = self._fill(self.traits.capacity), HOLDERS[0]
        yield (*full, Action("acquire", CALLER))
        yield (*full, *(self._death(holder) or (Action("release", holder), Action("exit", holder))))

    def _plan_hazards(self, situation: Schedule) -> None:
        with self.search.executor.trial() as trial:
            trial.cast = self._cast
            play(situation, trial)
            syscalls = [each for event in trial.history for each in event.syscalls if each.name not in FINDS_A_PATH]
            for file in trial.state.files:
                is_used = not trial.world.traced or any(each.inode == file.inode for each in syscalls)
                self.files[file.name] = self.files.get(file.name, False) or is_used
            for name in sorted(self.search.hazards):
                offered = dict.fromkeys(HAZARDS[name].actions(PlainView(trial.state, CAST)))
                actions = [each for each in offered if OPERATIONS[each.kind].applies(trial.state, each)]
                if actions:
                    self.applicable.add(name)
                if name not in self.hazards:
                    on_holders = (
                        each for each in actions if each.worker not in CAST and self.files.get(each.file, True)
                    )
                    self.short_list.add_actions(name, situation, on_holders, self._death(HOLDERS[0]))
                    continue
                for action in actions:
                    plays = self._plain if OPERATIONS[action.kind].kills else self._single
                    plays.append(partial(play, (*situation, action)))
        self.search.discovered(trial)

    def _paths(self) -> Iterator[CallPath]:
        sides = [(False, False), (True, False), (False, True)] if self.traits.has_shared else [(False, False)]
        for shared, others_share in sides:
            acquire = Action("acquire", CALLER, shared=shared)
            wait, capacity = wait_for(acquire), self.traits.capacity
            nearly_full, full = (self._fill(places, shared=others_share) for places in (capacity - 1, capacity))
            holder = HOLDERS[capacity - 1]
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
            play(path.before, trial)
            before_the_call = deepcopy(trial.state)
            at_once, later = _trace(trial, path)
        self.search.discovered(trial)
        # Where others carry the call on, its first part is that of the path beside a holder.
        syscalls = later if any(action.worker != CALLER for action in path.carry_on) else at_once + later
        # A death that leaves no record and no lease is, to the next caller, like a release.
        has_no_record = self.traits.medium.files and all(
            file.empty and file.kind == "file" for file in before_the_call.files
        )
        novelty = (
            CALL_KINDS[path.call.kind] if has_no_record and not self.traits.lease_seconds else path.call.kind,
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
            changes = HAZARDS[name].changes(PlainView(before_the_call, CAST, trace), call)
            if changes:
                self.applicable.add(name)
            if HAZARDS[name].goes_with:  # that has scripts
                continue
            if name not in self.hazards or not is_promised:
                self._plan_unpromised(name, path, syscalls, changes)
            elif name == PAUSE:
                self._plan_pauses(path, syscalls)
            else:
                self._single += [partial(play, _with_change(path, change)) for change in changes]

    def _plan_unpromised(self, hazard: str, path: CallPath, syscalls: list[Syscall], changes: list[Change]) -> None:
        """Of the faults, those at a system call that changes something."""
        acting = {Point(s.name, s.nth): s for s in syscalls if s.writes or (s.name in _ACTS and not s.is_private)}
        for change in changes:
            if (fault := change.get("fault")) and (syscall := acting.get(fault.at)):
                sort = path.call.kind, path.call.shared, syscall.name, syscall.file, fault.error
                self.short_list.add(hazard, sort, _with_change(path, change))
            elif fault and fault.at.syscall == AWAIT:
                self.short_list.add(hazard, (path.call.kind, fault), _with_change(path, change))
            elif not HAZARDS[hazard].at_points and path.before:
                situation = tuple(action.kind for action in path.before)  # whoever reads or writes
                self.short_list.add(hazard, (situation, *change.values()), _with_change(path, change))

    def _plan_pauses(self, path: CallPath, syscalls: list[Syscall]) -> None:
        plots: list[Plot] = []
        self._paused.append(plots)
        rival, newcomer = (
            (Action("acquire", name, shared=path.others_share), *self._work(name)) for name in (RIVAL, NEWCOMER)
        )
        leaves = Action("release", path.holder or RIVAL)
        for points in runs_of_points(syscalls, self.traits, is_a_look if self.traits.medium.files else is_private):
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
            for points in runs_of_points(syscalls, self.traits, leaves_nothing_behind):
                starts = [_with_change(path, {"pause": point}) for point in points]
                plots.append(_plot(starts, death))
                at = next(each for each in syscalls if Point(each.name, each.nth) == points[0])
                self._plan_successors((path.call.kind, path.call.shared, at.name, at.file), (*starts[0], *death))

    def _plan_successors(self, sort: Hashable, killing: Schedule) -> None:
        """What a death in a call leaves may stop only a worker that is started in another way."""
        for name in sorted(self.search.hazards):
            for change in HAZARDS[name].successors:
                schedule = (*killing, Action("probe", RIVAL, **change))
                if name in self.hazards:
                    self._single.append(partial(play, schedule))
                else:
                    self.short_list.add(f"{name}, after a death", (sort, *change.values()), schedule)


def _plot(starts: list[Schedule], rest: Schedule, also_if_refused: int = 0) -> Plot:
    def play_one(number: int, trial: Trial) -> int:
        play(starts[number], trial)
        pause = PauseUnderWay(trial)
        play(rest, trial)
        if not pause.stands_for_its_run():
            return 0
        return len(starts) - 1 - number + (also_if_refused if not number and pause.only_refused() else 0)

    return tuple(partial(play_one, number) for number in range(len(starts)))


def _with_cast(cast: Cast, plain: Play, trial: Trial) -> int:
    trial.cast = cast
    return plain(trial)


def _with_change(path: CallPath, change: Change) -> Schedule:
    return (*path.before, replace(path.call, **change), *path.carry_on)


def _acquires(worker: str, *, shared: bool = False) -> Schedule:
    acquire = Action("acquire", worker, shared=shared)
    return acquire, wait_for(acquire)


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
    play(before, trial)
    repeat(trial.state, partial(take_step, trial), Action("acquire", CALLER))
    return 0


def _try_another_resource(before: Schedule, trial: Trial) -> int:
    play(before, trial)
    insist(trial.state, partial(take_step, trial), Action("probe", CALLER, RESOURCES[1]))
    return 0
