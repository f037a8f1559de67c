"""Time passes, whoever holds and whatever is paused."""

from ..history import Action, Event
from ..model import State
from ..target import Traits
from ..world.world import World
from .base import Hazard, Move, View

# Just past the thresholds that people choose: a moment, a minute, an hour, a day.
JUMPS = (6.0, 70.0, 4000.0, 100000.0)


class Jump(Move):
    kind = "clock"

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.pacer.pass_time(action.seconds)
        return action

    def mark(self, state: State, action: Action) -> None:
        state.unclean = True

    def label(self, action: Action) -> str:
        return f"{action.seconds:g} s pass"


class Clock(Hazard):
    name = "clock"
    summary = "time passes"
    moves = (Jump(),)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return not traits.needs  # a server's clock is not ours to move

    def actions(self, view: View) -> list[Action]:
        lease = view.state.traits.lease_seconds
        jumps = (0.4 * lease, 0.7 * lease, lease + 2, 3 * lease + 2) if lease else JUMPS
        return [Action("clock", seconds=round(seconds, 3)) for seconds in jumps if view.state.living]

    def is_used(self, state: State, event: Event) -> bool:
        """Also when a lease ran out while another call was waiting."""
        return event.action.kind == "clock" or state.expired_now
