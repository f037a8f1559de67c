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
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.orders import TooManyOrders
from lockfuzz.trial.comparison import NO_ORDER, compared
from lockfuzz.trial.race_ending import end_the_race
from lockfuzz.trial.serial import SerialRuns, Variation
from lockfuzz.trial.timing import Timing
from lockfuzz.trial.trial import Trial
from lockfuzz.trial.warnings import Warnings
from lockfuzz.world.clock import SECOND, Clock, Epoch
from lockfuzz.world.launcher import Calling, Greeting, Launcher, Start
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import AnyChannel, Worker
from lockfuzz.world.trace import Snapshot, Trace, snapshot_of
from lockfuzz.world.world import World

# A violation must recur in this many reruns with forked workers before it can be put down to their being forked.
_RUNS_TO_BLAME_FORKING = 3
# Worker n gets the random seed n plus a multiple of this number, so that runs with different multiples share no seed.
_SEEDS_FOR_A_RUN = 1000
# When operations are rerun to see which parts of their results vary by chance, the rerun starts this many seconds
# later, so that any timestamp in the results differs.
_LATER_START = 1.5
# What `prepare` makes is compared with its first result twice in this many runs, to see whether it depends on the time.
_RUNS_BETWEEN_SNAPSHOTS = 32


@dataclass(frozen=True, slots=True)
class Setup:
    """What has been learned so far about how to run a target."""

    traits: Traits = field(default_factory=Traits)
    calling: Calling = field(default_factory=Calling)
    start: Start = Start.FORKED
    needs_tracer: bool = True  # If true, even a schedule with no pause or fault must be traced.
    # True if the lock may behave differently on a clock that stands still between sleeps and jumps.
    needs_ticks: bool = False
    can_win: bool = True  # This is false if no acquire succeeded while lockfuzz learned how to call the target.


class Beside(NamedTuple):
    """A second lock on the same resource, which some workers run instead of the main target."""

    launcher: Launcher
    setup: Setup


class Executor:
    """Runs schedules on one target. Each run of a schedule is a `Trial`.

    The executor may save time by forking workers after a single import of the target, or by running without the tracer.
    It gives up such a shortcut only when a run shows that the shortcut changes what the lock does. No other code
    changes the executor's `setup`.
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
        self.warnings = Warnings()
        # The hazards of each race that had too many serial orders to tell whether one of them gives its results.
        self.undecided: set[frozenset[str]] = set()
        self._epoch, self._still_runs = Epoch.now(), 0
        self._start: tuple[int, Snapshot] | None = None  # With the number of files that the sandbox had then.
        # These are the hazards that schedules may use. Each gets to set itself up before a traced schedule starts, as
        # power-loss does to track changes to files.
        self.may_use: frozenset[str] = frozenset()
        self._setup = setup

    @property
    def setup(self) -> Setup:
        return self._setup

    @property
    def traits(self) -> Traits:
        if len(self.host.uses) != len(self._setup.traits.uses):
            self._setup = replace(self._setup, traits=replace(self._setup.traits, uses=frozenset(self.host.uses)))
        return self._setup.traits

    @property
    def can_trace(self) -> bool:
        return not self.host.denial

    @property
    def blind_spots(self) -> tuple[BlindSpot, ...]:
        return tuple(self.host.blind_spots)

    def begin_at(self, wall: int) -> None:
        """Sets the time of day, in seconds, at which a still clock starts. Jobs that share runs must agree on it."""
        self._epoch, self._start = self._epoch._replace(wall=wall), None

    def with_setup(self, setup: Setup) -> "Executor":
        return Executor(self.launcher, self.service, setup, self.timing)

    @contextmanager
    def trial(
        self,
        *,
        start: Start | None = None,
        detailed: bool = False,
        quick: bool = False,
        judged: bool = True,
        seeds: int = 0,
        still: bool = False,
        ticks: bool = False,
        whole: bool = False,
    ) -> Iterator[Trial]:
        """Yields a `Trial` on which the caller runs one schedule step by step, and cleans up afterwards.

        `detailed` adds source lines and kernel locks to the history. `quick` leaves the tracer out if the lock behaves
        the same without it. With `judged`, the results of racing operations are checked afterwards against running the
        operations one at a time. Each value of `seeds` gives the workers other random numbers. With `still`, the run
        has a trace, and its clock stands still if the lock allows it and `ticks` is false. With `whole`, it has a
        whole trace and a ticking clock.
        """
        began = time.monotonic()
        trial = self._begin(start, seeds, detailed=detailed, quick=quick, still=still, ticks=ticks)
        if whole:
            trial.world.trace = trial.world.recorder.trace = Trace(None, 0, is_whole=True)
        self.schedules += 1
        try:
            yield trial
            self.warnings.add(trial)
            if not trial.has_hung:
                self.timing.saw_call(trial.world.pacer.longest_run)
        finally:
            trial.world.close()
            self.timing.saw_schedule(time.monotonic() - began)
        if judged and self.traits.is_race and not trial.has_hung:
            self._judge(
                trial, thorough=detailed, is_fresh=start is Start.FRESH and not self.launcher.runs_only_programs
            )

    def is_serializable_after_all(self, case: Case) -> bool:
        """Rechecks a report that a race gave results which its operations never give when they run one at a time.

        Returns True if a more thorough search finds an order that does give those results, or cannot rule one out.
        """
        if case.code != SERIALIZABLE:
            return False
        return self._may_be_serializable(self._checked(case.history), thorough=True)

    def break_in(self, history: History) -> Case | None:
        """Judges a race by the beginning of a history, which needs no run of its own."""
        race = self._checked(history)
        is_sound = race.state.journal.is_serial or self._may_be_serializable(race, thorough=False)
        return None if is_sound else race.case_of(SERIALIZABLE, NO_ORDER)

    def _checked(self, history: History) -> Checker:
        checker = Checker(self.traits, SEMANTICS)
        for event in history:
            checker.add(event)
        return checker

    def _may_be_serializable(self, race: Checker, *, thorough: bool, is_fresh: bool = False) -> bool:
        try:
            return self.serial.explain(race.state.journal.steps, race.state.time, thorough=thorough, is_fresh=is_fresh)
        except TooManyOrders:
            self.undecided.add(frozenset(race.hazards))
            return True

    def _judge(self, trial: Trial, *, thorough: bool, is_fresh: bool) -> None:
        """Compares a finished race with serial runs, and adds a violation if no order gives the race's results."""
        journal, seconds = trial.state.journal, trial.state.time
        if journal.is_serial:
            self.serial.add_serial_schedule(journal)
        elif not self._may_be_serializable(trial, thorough=thorough, is_fresh=is_fresh):
            case = trial.case_of(SERIALIZABLE, NO_ORDER)
            if thorough:
                case = compared(case, self.serial.alternatives(journal.steps, seconds), self.traits, self.host.masked)
            trial.cases.append(replace(case, blind_spot=trial.blind_spot_under(case)))

    def _run_serially(self, actions: Schedule, variation: Variation) -> list[str]:
        """Runs the actions one at a time, each to its end, and returns the result of each."""
        results = []
        with self.trial(
            start=Start.FRESH if variation.is_fresh else None, judged=False, seeds=variation.number
        ) as trial:
            if variation.stretch:
                clock = trial.world.clock
                clock.delay_per_syscall = int(variation.stretch * SECOND)
                clock.advance_to(int((_LATER_START + variation.stretch) * SECOND))
            for action in actions:
                events = [each for each in (trial.step(action), trial.step(Action("wait", action.worker))) if each]
                said = (result for each in events for result in each.results_of(action.worker))
                results.append(next(said, "does not end"))
        return results

    def _begin(
        self, start: Start | None, seeds: int, *, detailed: bool, quick: bool, still: bool, ticks: bool
    ) -> Trial:
        traits, setup = self.traits, self._setup
        traced = self.can_trace and not (quick and self._can_do_without_tracer())
        lines = detailed and traced

        def start_worker(is_beside: bool, worker: Worker) -> tuple[AnyChannel, Greeting]:
            launcher, own = self.beside if is_beside and self.beside else (self.launcher, setup)
            number = worker.number + seeds * _SEEDS_FOR_A_RUN
            return launcher.start_worker(own.calling, start or own.start, number, worker, traced=traced, lines=lines)

        self._reset_sandbox()
        clock, trace = self._clock_and_trace(still=still, may_stand=traced and not ticks)
        world = World(
            self.host,
            start_worker,
            self.service,
            traced=traced,
            allowance=self.timing.allowance(in_full=detailed),
            real_starts=self.launcher.keeps_real_start,
            argv=self.launcher.argv,
            clock=clock,
            trace=trace,
            # Random bytes that repeat would be no secret, and no unique key, to a server of the user's own.
            seeds=None if self.launcher.allows_a_server else seeds * _SEEDS_FOR_A_RUN,
        )
        # Workers are forked from a template process. Any threads of that process run in real time, and must not advance
        # the virtual clock by reading it. So if it has threads, every clock reading goes through the tracer.
        world.clock.sees_every_reading = self.launcher.has_threads or bool(
            self.beside and self.beside.launcher.has_threads
        )
        world.recorder.hears_the_server = detailed
        if traced:
            for name in self.may_use:
                HAZARDS[name].equip(world)
        return Trial(world, traits if traced else replace(traits, virtual_time=False), with_locks=lines)

    def _clock_and_trace(self, *, still: bool, may_stand: bool) -> tuple[Clock, Trace | None]:
        """A still clock starts at the same moment in every run, which soon is in the past.

        So it cannot serve a lock that sees the real time anywhere else: in an import, or in what `prepare` writes.
        """
        shared, sandbox, setup = self.host.shared_clock, self.host.sandbox, self._setup
        sees_the_real_time = setup.start is not Start.FORKED or self.beside or self.launcher.keeps_real_start
        if still and may_stand and not (setup.needs_ticks or sees_the_real_time):
            # A lock that stores a monotonic time must not seem to store the same in every run.
            epoch = self._epoch._replace(monotonic=self._epoch.monotonic + self._still_runs)
            clock = Clock(shared, epoch, is_still=True, set_up_since=self.host.began - 2 * SECOND)
            size, start = self._start or (0, {})
            is_due = self.launcher.has_prepare and self._still_runs % _RUNS_BETWEEN_SNAPSHOTS < 2
            now = snapshot_of(sandbox.box, clock) if size != sandbox.size or is_due else start
            self._still_runs += 1
            if size != sandbox.size or now is start or now == start:
                self._start = size, start = sandbox.size, start if size == sandbox.size else now
                return clock, Trace(start, clock.at(0, 0))
            self._setup = replace(setup, needs_ticks=True)
        # Runs of the same racing operations have their results compared, so each starts at the same time of day.
        epoch = Epoch.now()
        clock = Clock(shared, epoch._replace(wall=self._epoch.wall) if setup.traits.is_race else epoch)
        return clock, Trace(None, 0) if still else None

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
            self._setup = replace(self._setup, needs_ticks=True)
        return ticking.cases + by_chance

    def run(
        self,
        schedule: Schedule,
        *,
        until: str = "",
        start: Start | None = None,
        detailed: bool = False,
        quick: bool = False,
        to_its_end: bool = False,
        still: bool = False,
    ) -> Trial:
        """Runs a schedule and returns the `Trial` that holds its history and violations.

        The run stops early once the invariant named `until` has broken. With `to_its_end`, the schedule is followed by
        `end_the_race`, which lets the racing operations finish and then looks for damage.
        """
        self.may_use |= {
            name for name, hazard in HAZARDS.items() if hazard.is_asked_for_by and any(map(hazard.is_in, schedule))
        }
        judged = until in ("", SERIALIZABLE)
        with self.trial(start=start, detailed=detailed, quick=quick, judged=judged, still=still) as trial:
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

    def retrace(self, untraced: Trial) -> tuple[list[Case], list[Case]]:
        """Runs a schedule again with the tracer, after it has run without one.

        Returns the violations of the traced run, and the violations that appear only without the tracer. If any
        violation is missing from the traced run, all later schedules are traced.
        """
        traced = self.run(untraced.schedule)
        codes = {case.code for case in traced.cases}
        missing = [case for case in untraced.cases if case.code not in codes]
        if not missing:
            return traced.cases, []
        self._setup = replace(self._setup, needs_tracer=True)
        # Some violations are caused only by the lack of a tracer, and those are not returned. Without a tracer, a
        # worker is forbidden to signal another worker or to create files outside the sandbox, and a step may end before
        # a sleeping call wakes.
        if self.host.guard.has_needed_the_tracer:
            return traced.cases, []
        has_slept = any(reply.status == "waiting" for event in untraced.history for reply in event.replies)
        return traced.cases, [case for case in missing if INVARIANTS[case.code].is_overlap or not has_slept]

    def blames_forking(self, case: Case) -> bool:
        """Returns whether the violation occurs only in workers that were forked after one shared import of the target.

        If so, later workers each import the target themselves.
        """
        again = partial(self.reproduce, case.schedule, case.code)
        is_as_good_as_fresh = self._setup.start is Start.FRESH or (self.launcher.runs_only_programs and not self.beside)
        if is_as_good_as_fresh or not all(again() for _ in range(_RUNS_TO_BLAME_FORKING)):
            return False
        if again(start=Start.FRESH):
            return False
        start = Start.FRESH if again(start=Start.LATE) else Start.LATE
        self._setup = replace(self._setup, start=start)
        if self.beside:
            self.beside = self.beside._replace(setup=replace(self.beside.setup, start=start))
        return True

    def _can_do_without_tracer(self) -> bool:
        host = self.host
        reaches_outside = (
            host.guard.has_needed_the_tracer or host.guard.files.redirects_any_path or host.machine_wide_names
        )
        if self._setup.needs_tracer or reaches_outside or self.blind_spots:
            return False
        return self.launcher.can_do_without_tracer()

    def _reset_sandbox(self) -> None:
        sandbox, traits = self.host.sandbox, self.traits
        if not (self.launcher.has_prepare or traits.is_race):
            chooses_its_own_path = traits.medium.files and not traits.takes_path
            sandbox.lay_out(self._setup.calling.recipe.path_is, usual_folders=chooses_its_own_path)
        sandbox.reset()
        self.host.guard.files.reset()
        if self.launcher.has_prepare:
            self.launcher.prepare()
        elif self.beside and self.beside.launcher.has_prepare:
            self.beside.launcher.prepare()
