"""Runs schedules on one target. The searches, the reducer and replay all come through here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from lockfuzz.data.history import BlindSpot, Schedule
from lockfuzz.data.target import BY_EXITING, Traits
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.trial.timing import Timing
from lockfuzz.trial.trial import Trial
from lockfuzz.world.launcher import Calling, Launcher, Start
from lockfuzz.world.pacer import FULL_PATIENCE
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Worker
from lockfuzz.world.workers import Started
from lockfuzz.world.world import World

_RUNS_TO_BLAME_FORKING = 3


@dataclass(frozen=True, slots=True)
class Setup:
    """How to run a target, as far as it has been learned."""

    traits: Traits = field(default_factory=Traits)
    calling: Calling = field(default_factory=Calling)
    start: Start = Start.FORKED
    needs_tracer: bool = True  # whether even whole calls do
    can_win: bool = True


class Beside(NamedTuple):
    """A second lock, which some workers run."""

    launcher: Launcher
    setup: Setup


class Executor:
    """Only it changes its own setup, and only when a run shows that a shortcut changes what a lock does."""

    def __init__(
        self, launcher: Launcher, service: Service | None, setup: Setup, timing: Timing, beside: Beside | None = None
    ) -> None:
        self.beside = beside
        self.launcher = launcher
        self.host = launcher.host
        self.service = service
        self.timing = timing
        self.schedules = 0
        self._setup = setup
        self._kept: Trial | None = None  # its workers wait for another schedule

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

    def with_setup(self, setup: Setup) -> "Executor":
        return Executor(self.launcher, self.service, setup, self.timing)

    @contextmanager
    def trial(
        self, *, start: Start | None = None, detailed: bool = False, quick: bool = False, keep: bool = False
    ) -> Iterator[Trial]:
        """`detailed` adds source lines and kernel locks. `quick` leaves the tracer out, where that changes nothing.

        With `keep`, it goes on with the workers of the last such trial if they were kept, and may keep its own.
        """
        began = time.monotonic()
        if not keep:
            self.dismiss()
        kept, self._kept = self._kept, None
        trial = kept.sequel() if kept else self._begin(start, detailed=detailed, quick=quick)
        self.schedules += 1
        try:
            yield trial
            if not trial.has_hung:
                self.timing.saw_call(trial.world.pacer.longest_run)
            if keep and trial.can_go_on:
                self._kept = trial
        finally:
            if not self._kept:
                trial.world.close()
            self.timing.saw_schedule(time.monotonic() - began)

    def dismiss(self) -> None:
        """End the workers that were kept."""
        kept, self._kept = self._kept, None
        if kept:
            kept.world.close()

    def _begin(self, start: Start | None, *, detailed: bool, quick: bool) -> Trial:
        traits, setup = self.traits, self._setup
        traced = self.can_trace and not (quick and self._can_do_without_tracer())
        lines = detailed and traced

        def start_worker(number: int, is_beside: bool, worker: Worker) -> Started:
            launcher, own = self.beside if is_beside and self.beside else (self.launcher, setup)
            started = launcher.start_worker(own.calling, start or own.start, number, worker, traced=traced, lines=lines)
            return Started(*started, own.calling.recipe.release == BY_EXITING, launcher.runs_a_command)

        self._reset_sandbox()
        world = World(
            self.host,
            start_worker,
            self.service,
            traced=traced,
            patience=FULL_PATIENCE if detailed else self.timing.patience,
            real_starts=self.launcher.keeps_real_start,
            argv=self.launcher.argv,
        )
        # The threads of a template live in real time, and must not move the workers' clock.
        world.clock.sees_every_reading = self.launcher.has_threads or bool(
            self.beside and self.beside.launcher.has_threads
        )
        return Trial(world, traits if traced else replace(traits, virtual_time=False), with_locks=lines)

    def run(
        self,
        schedule: Schedule,
        *,
        until: str = "",
        start: Start | None = None,
        detailed: bool = False,
        quick: bool = False,
    ) -> Trial:
        """Run a whole schedule, or stop once the invariant `until` has broken."""
        with self.trial(start=start, detailed=detailed, quick=quick) as trial:
            for action in schedule:
                trial.step(action)
                if until and trial.first_case([until]):
                    break
        return trial

    def reproduce(
        self, schedule: Schedule, code: str, *, start: Start | None = None, detailed: bool = False
    ) -> Case | None:
        return self.run(schedule, until=code, start=start, detailed=detailed).first_case([code])

    def retrace(self, untraced: Trial) -> tuple[list[Case], list[Case]]:
        """Run again with the tracer. Return the cases for triage, and those that show only without it.

        If leaving the tracer out changes what the lock does, it stays in from here on.
        """
        traced = self.run(untraced.schedule)
        if untraced.past and not all(traced.first_case([case.code]) for case in untraced.cases):
            traced = self.run(untraced.past + untraced.schedule)
        codes = {case.code for case in traced.cases}
        missing = [case for case in untraced.cases if case.code not in codes]
        if not missing:
            return traced.cases, []
        self._setup = replace(self._setup, needs_tracer=True)
        # Untraced, a worker may signal no other and create nothing outside, and a call that sleeps is not waited for.
        if self.host.guard.has_needed_the_tracer:
            return traced.cases, []
        has_slept = any(reply.status == "waiting" for event in untraced.history for reply in event.replies)
        return traced.cases, [case for case in missing if INVARIANTS[case.code].is_overlap or not has_slept]

    def blames_forking(self, case: Case) -> bool:
        """Whether the case comes only from workers that share one import. If so, they stop sharing it."""
        again = partial(self.reproduce, case.schedule, case.code)
        if self._setup.start is Start.FRESH or not all(again() for _ in range(_RUNS_TO_BLAME_FORKING)):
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
        reaches_outside = host.guard.has_needed_the_tracer or host.guard.files.is_in_use or host.machine_wide_names
        if self._setup.needs_tracer or reaches_outside or self.blind_spots:
            return False
        return self.launcher.can_do_without_tracer()

    def _reset_sandbox(self) -> None:
        sandbox, traits = self.host.sandbox, self.traits
        if not self.launcher.has_prepare:
            finds_its_own_place = traits.medium.files and not traits.takes_path
            sandbox.lay_out(self._setup.calling.recipe.path_is, usual_folders=finds_its_own_place)
        sandbox.reset()
        self.host.guard.files.reset()
        if self.launcher.has_prepare:
            self.launcher.prepare()
        elif self.beside and self.beside.launcher.has_prepare:
            self.beside.launcher.prepare()
