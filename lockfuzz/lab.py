"""Runs schedules on one target. The searches, the reducer and replay all come through here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from .hazards import MOVES
from .history import Action, Event, Schedule
from .judge import Judge
from .target import Traits
from .world.stage import Stage, Start
from .world.world import Database, World

FULL_PATIENCE = 3.0  # processor seconds before a call is called hung
SHORT_PATIENCE = 0.4  # enough to suspect it


class Trial(Judge):
    """A schedule under way."""

    def __init__(self, world: World, traits: Traits) -> None:
        super().__init__(traits)
        self.world = world
        self.has_hung = False

    def step(self, action: Action) -> Event | None:
        """None if the action does not apply here."""
        move, world = MOVES[action.kind], self.world
        done = move.perform(world, self.state, action) if move.applies(self.state, action) else None
        if done is None:
            return None
        event = world.observe(done)
        self.has_hung |= bool(event.deaths) and any(reply.status == "hung" for reply in event.replies)
        if world.lines:
            return self.add(replace(event, locks=world.kernel_locks()))
        return self.add(event, world.kernel_locks)


class Lab:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.traits = Traits()
        self.database: Database | None = None
        self.start = Start.FORKED
        self.patience = FULL_PATIENCE  # a search may use less, since every finding is confirmed with all of it
        self.longest_call = 0.0  # processor seconds, of the calls that did end
        self.needs_tracer = True  # whether even whole calls do
        self.can_win = True
        self.schedules = 0
        self.slowest = 0.0  # the seconds of the longest schedule

    @property
    def can_trace(self) -> bool:
        return not self.stage.denial

    @contextmanager
    def trial(self, *, start: Start | None = None, detailed: bool = False, quick: bool = False) -> Iterator[Trial]:
        """`detailed` adds source lines and kernel locks. `quick` leaves the tracer out, where that changes nothing."""
        traced = self.can_trace and (self.needs_tracer or not quick)
        patience = FULL_PATIENCE if detailed else self.patience
        world = World(self.stage, start or self.start, self.database, traced=traced, lines=detailed, patience=patience)
        self.schedules += 1
        began = time.monotonic()
        try:
            yield (trial := Trial(world, self.traits if traced else replace(self.traits, virtual_time=False)))
            if not trial.has_hung:
                self.longest_call = max(self.longest_call, world.pacer.longest_run)
                self.patience = min(FULL_PATIENCE, max(self.patience, 3 * self.longest_call))
        finally:
            world.close()
            self.slowest = max(self.slowest, time.monotonic() - began)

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
                if until and any(case.code == until for case in trial.cases):
                    break
        return trial
