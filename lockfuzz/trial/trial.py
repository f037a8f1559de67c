"""A schedule under way."""

from dataclasses import replace

from lockfuzz.data.history import Action, Event, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards import HAZARDS, OPERATIONS, SEMANTICS
from lockfuzz.hazards.calls import GRACE
from lockfuzz.oracle.checker import Case, Checker
from lockfuzz.trial.verifier import Verifier
from lockfuzz.world.world import World

# Of all the schedules that one set of workers runs. A break may need every one of them, and must then be shrunk.
_MOST_ACTIONS = 800


class Trial(Checker):
    def __init__(self, world: World, traits: Traits, *, with_locks: bool = False) -> None:
        super().__init__(traits, SEMANTICS)
        self.world = world
        self.with_locks = with_locks
        self.has_hung = False
        lease = traits.seconds_to_expire if traits.is_race else traits.lease_seconds
        world.pacer.seconds_to_expire = lease and lease + GRACE
        self._verifier = Verifier(world) if traits.has_work else None

    @property
    def schedule(self) -> Schedule:
        return tuple(event.action for event in self.history)

    @property
    def can_go_on(self) -> bool:
        """Whether all is as good as new, so that the same workers can run another schedule."""
        state, world = self.state, self.world
        is_at_rest = not (state.holds or state.calls or state.stalled or state.cannot_lock)
        is_unmarked = not (self.cases or self.has_hung or any(HAZARDS[name].lingers for name in self.hazards))
        keeps_others_out = world.recorder.turn is not None
        # The schedules of a race are judged one by one, and matter most from a cold start.
        has_room = len(self.past) + len(self.history) < _MOST_ACTIONS and not state.traits.is_race
        return is_at_rest and is_unmarked and has_room and not (keeps_others_out or world.host.blind_spots)

    def sequel(self) -> "Trial":
        """The next part of one long schedule. It has a history of its own, and the same workers and model."""
        sequel = Trial(self.world, self.state.traits)
        sequel.state, sequel.past, sequel._verifier = self.state, self.past + self.schedule, self._verifier
        return sequel

    def step(self, action: Action) -> Event | None:
        """None if the action does not apply here."""
        operation, world = OPERATIONS[action.kind], self.world
        done = operation.perform(world, self.state, action) if operation.applies(self.state, action) else None
        if done is None:
            return None
        event = world.observe(done)
        self.has_hung |= bool(event.deaths) and any(reply.status == "hung" for reply in event.replies)
        known = len(self.cases)
        event = self.add(event, self._complete)
        if world.host.blind_spots:
            self.cases[known:] = [replace(case, rests_on=self.blind_spot_under(case)) for case in self.cases[known:]]
        return event

    def _complete(self, event: Event) -> Event:
        state = self.state
        if self.with_locks or (len(state.holds) > 1 and any(state.overlap(hold.by.resource) for hold in state.entered)):
            event = replace(event, locks=self.world.kernel_locks())
        if self._verifier and (complaint := self._verifier.after(state, event)):
            event = replace(event, complaint=complaint)
        return event

    def blind_spot_under(self, case: Case) -> str:
        """What keeps state can explain any break. What only escapes the clock can explain one that took time."""
        took_time = any(action.kind in ("wait", "beat") or action.seconds for action in case.past + case.schedule)
        return next((spot.name for spot in self.world.host.blind_spots if spot.outlasts or took_time), "")
