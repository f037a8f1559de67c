"""Runs schedules on one target. The searches, the reducer and replay all come through here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from lockfuzz.data.history import Action, BlindSpot, Event, Schedule
from lockfuzz.data.target import BY_EXITING, Traits
from lockfuzz.hazards import OPERATIONS, SEMANTICS
from lockfuzz.hazards.base import Cast
from lockfuzz.hazards.calls import GRACE
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.trial.timing import FULL_PATIENCE, Timing
from lockfuzz.trial.verifier import Verifier
from lockfuzz.world.launcher import Calling, Launcher, Start
from lockfuzz.world.service import Service
from lockfuzz.world.world import Started, World

_RUNS_TO_BLAME_FORKING = 3


@dataclass(frozen=True, slots=True)
class Setup:
    """How to run a target, as far as it has been learned."""

    traits: Traits = field(default_factory=Traits)
    calling: Calling = field(default_factory=Calling)
    start: Start = Start.FORKED
    needs_tracer: bool = True  # whether even whole calls do
    can_win: bool = True


@dataclass(frozen=True, slots=True)
class Beside:
    """A second lock, which some workers run."""

    launcher: Launcher
    setup: Setup


class Trial(Checker):
    """A schedule under way."""

    def __init__(self, world: World, traits: Traits, *, with_locks: bool = False) -> None:
        super().__init__(traits, SEMANTICS)
        self.world = world
        self.with_locks = with_locks
        self.has_hung = False
        self.cast: Cast = {}
        world.pacer.seconds_to_expire = traits.lease_seconds and traits.lease_seconds + GRACE
        self._verifier = Verifier(world, self.state) if traits.has_work else None

    @property
    def schedule(self) -> Schedule:
        return tuple(event.action for event in self.history)

    def step(self, action: Action) -> Event | None:
        """None if the action does not apply here."""
        operation, world = OPERATIONS[action.kind], self.world
        if action.worker in self.cast and action.worker not in self.state.living:
            action = replace(action, **self.cast[action.worker])
        done = operation.perform(world, self.state, action) if operation.applies(self.state, action) else None
        if done is None:
            return None
        event = world.observe(done)
        self.has_hung |= bool(event.deaths) and any(reply.status == "hung" for reply in event.replies)
        known = len(self.cases)
        event = self.add(event, self._complete)
        if world.host.tracer.blind_spots:
            self.cases[known:] = [replace(case, rests_on=self._blind_spot_under(case)) for case in self.cases[known:]]
        return event

    def _complete(self, event: Event) -> Event:
        state = self.state
        if self.with_locks or any(state.overlap(hold.by.resource) for hold in state.entered):
            event = replace(event, locks=self.world.kernel_locks())
        if self._verifier and (complaint := self._verifier.after(event)):
            event = replace(event, complaint=complaint)
        return event

    def _blind_spot_under(self, case: Case) -> str:
        """What keeps state can explain any break. What only escapes the clock can explain one that took time."""
        took_time = any(action.kind in ("wait", "beat") or action.seconds for action in case.schedule)
        return next((spot.name for spot in self.world.host.tracer.blind_spots if spot.outlasts or took_time), "")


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
        return tuple(self.host.tracer.blind_spots)

    def with_setup(self, setup: Setup) -> "Executor":
        return Executor(self.launcher, self.service, setup, self.timing)

    @contextmanager
    def trial(self, *, start: Start | None = None, detailed: bool = False, quick: bool = False) -> Iterator[Trial]:
        """`detailed` adds source lines and kernel locks. `quick` leaves the tracer out, where that changes nothing."""
        traits, setup = self.traits, self._setup
        traced = self.can_trace and not (quick and self._can_do_without_tracer())
        lines = detailed and traced

        def start_worker(name: str, number: int, is_beside: bool) -> Started:
            launcher, own = (
                (self.beside.launcher, self.beside.setup) if is_beside and self.beside else (self.launcher, setup)
            )
            channel, greeting = launcher.start_worker(
                own.calling, start or own.start, number, traced=traced, lines=lines
            )
            return Started(channel, greeting, own.calling.recipe.release == BY_EXITING)

        self._reset_sandbox()
        patience = FULL_PATIENCE if detailed else self.timing.patience
        real_starts = self.launcher.keeps_real_start
        world = World(
            self.host,
            start_worker,
            self.service,
            traced=traced,
            patience=patience,
            real_starts=real_starts,
            argv=self.launcher.argv,
        )
        self.schedules += 1
        began = time.monotonic()
        try:
            trial = Trial(world, traits if traced else replace(traits, virtual_time=False), with_locks=lines)
            yield trial
            if not trial.has_hung:
                self.timing.saw_call(world.pacer.longest_run)
        finally:
            world.close()
            self.timing.saw_schedule(time.monotonic() - began)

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
        codes = {case.code for case in traced.cases}
        missing = [case for case in untraced.cases if case.code not in codes]
        if not missing:
            return traced.cases, []
        self._setup = replace(self._setup, needs_tracer=True)
        # Untraced, a worker may send no signal, and a call that sleeps is not waited for.
        if traced.world.recorder.has_signalled:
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
        start, traits = (
            Start.FRESH if again(start=Start.LATE) else Start.LATE,
            replace(self.traits, shares_its_import=False),
        )
        self._setup = replace(self._setup, start=start, traits=traits)
        if self.beside:
            self.beside = replace(self.beside, setup=replace(self.beside.setup, start=start))
        return True

    def _can_do_without_tracer(self) -> bool:
        return not (self._setup.needs_tracer or self.host.machine_wide_names or self.blind_spots)

    def _reset_sandbox(self) -> None:
        sandbox, traits = self.host.sandbox, self.traits
        if not self.launcher.has_prepare:
            finds_its_own_place = traits.medium.files and not traits.takes_path
            sandbox.lay_out(self._setup.calling.recipe.path_is, usual_folders=finds_its_own_place)
        sandbox.reset()
        if self.launcher.has_prepare:
            self.launcher.prepare()
        elif self.beside and self.beside.launcher.has_prepare:
            self.beside.launcher.prepare()
