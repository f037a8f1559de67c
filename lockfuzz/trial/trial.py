"""Runs one schedule step by step, and checks the invariants after each step."""

from dataclasses import replace
from typing import Any

from lockfuzz.data.history import Action, Event, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards import ACTION_KINDS, SEMANTICS
from lockfuzz.hazards.calls import GRACE
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.trial.verifier import Verifier
from lockfuzz.world.world import World


def seconds_to_expire(traits: Traits) -> float:
    """Returns how far a jump in time must get before it may be cut short."""
    lease = traits.lease.seconds or traits.lease.longest
    return lease and lease + GRACE


class Trial(Checker):
    def __init__(self, world: World, traits: Traits, *, with_locks: bool = False) -> None:
        super().__init__(traits, SEMANTICS)
        self.world = world
        self._sandbox, self._blind_spots = world.sandbox, world.host.blind_spots
        self.with_locks = with_locks
        self.has_hung = False
        world.waker.seconds_to_expire = seconds_to_expire(traits)
        self._verifier = Verifier() if traits.has_work else None

    @property
    def is_still(self) -> bool:
        return self.world.clock.is_still

    @property
    def schedule(self) -> Schedule:
        return tuple(event.action for event in self.history)

    def ask(self, worker: str, *order: object) -> Any:
        """Gives a worker an order that is no step of the schedule. Returns its answer, or None if it gives none."""
        return self.world.workers.order(worker, *order)

    def result_of(self, worker: str) -> str:
        """Returns the latest result of a worker's operation. For no worker, that of `observe`."""
        results = (event.results_of(worker) for event in reversed(self.history))
        return next(filter(None, results), ("does not end",))[0]

    def step(self, action: Action) -> Event | None:
        """Performs one action and returns its event, or None if the action does not apply in the current state."""
        action_kind, world = ACTION_KINDS[action.kind], self.world
        if not action_kind.applies(self.state, action):
            return None
        done = action_kind.perform(world, self.state, action)
        event = self._judged(world.observe(done)) if done else None
        world.end_a_step(action, event)
        return event

    def _judged(self, event: Event) -> Event:
        self.has_hung |= bool(event.deaths) and any(reply.status == "hung" for reply in event.replies)
        known = len(self.cases)
        event = self.add(event, self._complete)
        # A write that the tracer does not see, such as one to a log or by a server, may have found the disk full.
        if self.cases[known:] or any(reply.status == "raised" for reply in event.replies):
            self._sandbox.check_room()
        if self._blind_spots:
            self.cases[known:] = [replace(case, blind_spot=self.blind_spot_under(case)) for case in self.cases[known:]]
        return event

    def _complete(self, event: Event) -> Event:
        """Adds the kernel locks now held, and any error from `verify`. Both are slow, so only when they are needed."""
        state, entered = self.state, self.state.step.entered
        if self.with_locks or (len(state.holds) > 1 and any(state.overlap(hold.by.resource) for hold in entered)):
            event = replace(event, locks=self.world.kernel_locks())
        if self._verifier and (complaint := self._verifier.after(self.world, state, event)):
            event = replace(event, complaint=complaint)
        return event

    def blind_spot_under(self, case: Case) -> str:
        """Returns the name of something beyond lockfuzz's control that could explain the violation, or "".

        If the lock uses something that keeps state between schedules, that can explain any violation. Anything else
        merely ignores the virtual clock, and can explain a violation only if the schedule let time pass.
        """
        took_time = any(action.kind in ("wait", "beat") or action.seconds for action in case.schedule)
        return next((spot.name for spot in self._blind_spots if spot.outlasts or took_time), "")
