"""Runs schedules on one target. The searches, the reducer and replay all run their schedules through this module."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from lockfuzz.data.history import Action, BlindSpot, History, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards import HAZARDS, SEMANTICS
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.orders import TooManyOrders
from lockfuzz.trial.clocks import Clocks
from lockfuzz.trial.comparison import NO_ORDER, compared
from lockfuzz.trial.race_ending import end_the_race
from lockfuzz.trial.serial import SerialRuns, Variation
from lockfuzz.trial.timing import Timing
from lockfuzz.trial.trial import Trial
from lockfuzz.trial.warnings import Warnings
from lockfuzz.world.launch.launcher import Calling, Greeting, Launcher, Start
from lockfuzz.world.record.trace import Trace
from lockfuzz.world.scene import Scene
from lockfuzz.world.service import Service
from lockfuzz.world.state.channel import AnyChannel
from lockfuzz.world.state.tasks import Worker
from lockfuzz.world.steps.workers import Births
from lockfuzz.world.time.clock import SECOND
from lockfuzz.world.world import World

# A violation must recur in this many reruns with forked workers before it can be put down to their being forked.
_RUNS_TO_BLAME_FORKING = 3
# Worker n gets the random seed n plus a multiple of this number, so that runs with different multiples share no seed.
_SEEDS_FOR_A_RUN = 1000
_LATER_START = 1.5  # A slowed rerun of operations starts this many seconds later, so that any timestamp differs.


@dataclass(frozen=True, slots=True)
class Setup:
    """What has been learned so far about how to run a target."""

    traits: Traits = field(default_factory=Traits)
    calling: Calling = field(default_factory=Calling)
    start: Start = Start.FORKED
    # True if the lock may behave differently on a clock that stands still between sleeps and jumps.
    needs_ticks: bool = False
    can_win: bool = True  # False if no acquire succeeded while lockfuzz learned how to call the target.


class Beside(NamedTuple):
    """A second lock on the same resource, which some workers run instead of the main target."""

    launcher: Launcher
    setup: Setup


class Executor:
    """Saves time by forking workers after a single import of the target, and by letting the clock stand still.

    It gives up either shortcut only when a run shows that it changes what the lock does. No other code changes its
    `setup`.
    """

    def __init__(
        self, launcher: Launcher, service: Service | None, setup: Setup, timing: Timing, beside: Beside | None = None
    ) -> None:
        self.beside = beside
        self.launcher = launcher
        self.host = launcher.host
        self.service = service
        self.timing = timing
        self.schedules = 0
        self.serial = SerialRuns(self._run_serially, self.host.masked)
        self.warnings = Warnings(self.host.masked)
        # The hazards of each race that had too many serial orders to tell whether one of them gives its results.
        self.undecided: set[frozenset[str]] = set()
        self.clocks = Clocks(self.host)
        self.may_use: frozenset[str] = frozenset()  # These hazards get to `equip` each traced schedule.
        self.setup = setup

    @property
    def traits(self) -> Traits:
        if len(self.host.uses) != len(self.setup.traits.uses):
            self.setup = replace(self.setup, traits=replace(self.setup.traits, uses=frozenset(self.host.uses)))
        return self.setup.traits

    @property
    def can_trace(self) -> bool:
        return self.host.can_trace

    @property
    def blind_spots(self) -> tuple[BlindSpot, ...]:
        return tuple(self.host.blind_spots)

    def with_setup(self, setup: Setup) -> "Executor":
        return Executor(self.launcher, self.service, setup, self.timing)

    @contextmanager
    def trial(
        self,
        *,
        start: Start | None = None,
        detailed: bool = False,
        judged: bool = True,
        seeds: int = 0,
        still: bool = False,
        ticks: bool = False,
        whole: bool = False,
    ) -> Iterator[Trial]:
        """Yields a `Trial` on which the caller runs one schedule step by step, and cleans up afterwards.

        `detailed` adds source lines and kernel locks to the history. With `judged`, the results of racing operations
        are checked afterwards against running the operations one at a time. Each value of `seeds` gives the workers
        other random numbers. With `still`, the run has a trace, and its clock stands still if the lock allows it and
        `ticks` is false. With `whole`, it has a whole trace and a ticking clock.
        """
        began = time.monotonic()
        trial = self._begin(start, seeds, detailed=detailed, still=still, ticks=ticks, whole=whole)
        self.schedules += 1
        try:
            yield trial
            self.warnings.add(trial)
            if not trial.has_hung:
                self.timing.saw_call(trial.world.pacer.longest_run)
        finally:
            trial.world.close()
            self.timing.saw_schedule(time.monotonic() - began)
        if judged and trial.state.journal.steps and not trial.has_hung:
            self._judge(trial, thorough=detailed, is_fresh=start is Start.FRESH and not self.launcher.runs.programs)

    def _judge(self, trial: Trial, *, thorough: bool, is_fresh: bool) -> None:
        """Adds a violation to a race whose results its operations give in no order when they run one at a time."""
        journal = trial.state.journal
        if journal.is_serial:
            self.serial.add_serial_schedule(journal)
        elif not self._may_be_serializable(trial, thorough=thorough, is_fresh=is_fresh):
            case = trial.case_of(SERIALIZABLE, NO_ORDER)
            if thorough:
                alternatives = self.serial.alternatives(journal.steps, trial.state.time)
                case = compared(case, alternatives, self.traits, self.host.masked)
            trial.cases.append(replace(case, blind_spot=trial.blind_spot_under(case)))

    def is_serializable_after_all(self, case: Case) -> bool:
        """Returns whether a thorough search finds an order that gives a race's results, or cannot rule one out."""
        return case.code == SERIALIZABLE and not self.break_in(case.history, thorough=True)

    def break_in(self, history: History, *, thorough: bool = False) -> Case | None:
        """Judges a race by a history, or by the beginning of one, which needs no run of its own."""
        race = Checker(self.traits, SEMANTICS)
        for event in history:
            race.add(event)
        is_sound = (race.state.journal.is_serial and not thorough) or self._may_be_serializable(race, thorough=thorough)
        return None if is_sound else race.case_of(SERIALIZABLE, NO_ORDER)

    def _may_be_serializable(self, race: Checker, *, thorough: bool, is_fresh: bool = False) -> bool:
        try:
            return self.serial.explain(race.state.journal.steps, race.state.time, thorough=thorough, is_fresh=is_fresh)
        except TooManyOrders:
            self.undecided.add(frozenset(race.hazards))
            return True

    def _run_serially(self, actions: Schedule, variation: Variation) -> list[str]:
        """Runs the actions one at a time, each to its end, and returns the result of each."""
        results = []
        start = Start.FRESH if variation.is_fresh else None
        with self.trial(start=start, judged=False, seeds=variation.number) as trial:
            if variation.stretch:
                trial.world.recorder.delay_per_syscall = int(variation.stretch * SECOND)
                trial.world.clock.advance_to(int((_LATER_START + variation.stretch) * SECOND))
            for action in actions:
                events = [each for each in (trial.step(action), trial.step(Action("wait", action.worker))) if each]
                said = (result for each in events for result in each.results_of(action.worker))
                results.append(next(said, "does not end"))
        return results

    def _begin(
        self, start: Start | None, seeds: int, *, detailed: bool, still: bool, ticks: bool, whole: bool
    ) -> Trial:
        traits, setup, traced = self.traits, self.setup, self.can_trace
        lines = detailed and traced

        def start_worker(is_beside: bool, worker: Worker) -> tuple[AnyChannel, Greeting]:
            launcher, own = self.beside if is_beside and self.beside else (self.launcher, setup)
            number = worker.number + seeds * _SEEDS_FOR_A_RUN
            return launcher.start_worker(own.calling, start or own.start, number, worker, lines=lines)

        self._reset_sandbox()
        # A still clock starts at the same moment in every run, which soon is in the past. So it cannot serve a lock
        # that sees the real time anywhere else: in an import, or in what `prepare` writes.
        sees_the_real_time = setup.start is not Start.FORKED or self.beside or self.launcher.keeps_real_start
        may_stand = still and traced and not (ticks or setup.needs_ticks or sees_the_real_time)
        standing = self.clocks.still(is_prepared=self.launcher.has_prepare) if may_stand else None
        if may_stand and not standing:
            self.setup = replace(self.setup, needs_ticks=True)
        is_compared = model_of(traits).is_judged_at_the_end
        clock, trace = standing or (self.clocks.ticking(is_compared=is_compared), Trace(None, 0) if still else None)
        # The threads of a template process run in real time, and must not advance the virtual clock by reading it.
        clock.sees_every_reading = self.launcher.has_threads or bool(self.beside and self.beside.launcher.has_threads)
        scene = Scene(self.host, self.service, clock, Trace(None, 0, is_whole=True) if whole else trace)
        scene.argv, scene.hears_the_server = self.launcher.argv, detailed
        # Random bytes that repeat would be no secret, and no unique key, to a server of the user's own.
        first_seed = None if self.launcher.allows_a_server else seeds * _SEEDS_FOR_A_RUN
        births = Births(start_worker, first_seed, self.launcher.keeps_real_start)
        world = World(scene, births, self.timing.allowance(in_full=detailed))
        for name in self.may_use if traced else ():
            HAZARDS[name].equip(world)
        return Trial(world, traits if traced else replace(traits, virtual_time=False), with_locks=lines)

    def recheck(self, still: Trial) -> list[Case]:
        """Returns what a schedule breaks on a ticking clock, after it has broken something on a still one.

        What recurs only on a still clock needs two readings to be equal, so all later runs get a ticking clock. What
        recurs on neither came by chance, and is returned as well.
        """
        schedule = still.schedule
        ticking = self.run(schedule)
        if not (lacking := [case for case in still.cases if not ticking.first_case([case.code])]):
            return ticking.cases
        again = self.run(schedule, still=True)
        by_chance = [case for case in lacking if not again.first_case([case.code])]
        if by_chance != lacking:
            self.setup = replace(self.setup, needs_ticks=True)
        return ticking.cases + by_chance

    def run(
        self,
        schedule: Schedule,
        *,
        until: str = "",
        start: Start | None = None,
        detailed: bool = False,
        to_its_end: bool = False,
        still: bool = False,
    ) -> Trial:
        """Stops early once the invariant named `until` has broken. With `to_its_end`, `end_the_race` follows."""
        self.may_use |= {
            name for name, hazard in HAZARDS.items() if hazard.is_asked_for_by and any(map(hazard.is_in, schedule))
        }
        judged = until in ("", SERIALIZABLE)
        with self.trial(start=start, detailed=detailed, judged=judged, still=still) as trial:
            for action in schedule:
                trial.step(action)
                if until and trial.first_case([until]):
                    break
            if to_its_end:
                end_the_race(trial)
        return trial

    def reproduce(
        self, schedule: Schedule, code: str, *, start: Start | None = None, detailed: bool = False
    ) -> Case | None:
        return self.run(schedule, until=code, start=start, detailed=detailed).first_case([code])

    def blames_forking(self, case: Case) -> bool:
        """Returns whether the violation occurs only in workers that were forked after one shared import of the target.

        If so, later workers each import the target themselves.
        """
        again = partial(self.reproduce, case.schedule, case.code)
        is_as_good_as_fresh = self.setup.start is Start.FRESH or (self.launcher.runs.programs and not self.beside)
        if is_as_good_as_fresh or not all(again() for _ in range(_RUNS_TO_BLAME_FORKING)):
            return False
        if again(start=Start.FRESH):
            return False
        start = Start.FRESH if again(start=Start.LATE) else Start.LATE
        self.setup = replace(self.setup, start=start)
        if self.beside:
            self.beside = self.beside._replace(setup=replace(self.beside.setup, start=start))
        return True

    def _reset_sandbox(self) -> None:
        contents, traits = self.host.sandbox.contents, self.traits
        if (path_is := self.setup.calling.recipe.path_is) and not self.launcher.has_prepare:
            chooses_its_own_path = traits.medium.files and not traits.takes_path
            contents.lay_out(path_is, usual_folders=chooses_its_own_path)
        contents.reset()
        self.host.guard.files.reset()
        if self.launcher.has_prepare:
            self.launcher.prepare()
        elif self.beside and self.beside.launcher.has_prepare:
            self.beside.launcher.prepare()
