"""The `clock-skew` hazard: one worker's wall clock is wrong.

Monotonic clocks, file times and a server's clock stay right.
"""

from lockfuzz.data.history import Action
from lockfuzz.data.target import WALL_CLOCK, Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.hazards.clock import JUMPS, SPARE_SECONDS
from lockfuzz.oracle.state import State
from lockfuzz.world.time.clock import SECOND
from lockfuzz.world.world import World

_NEWCOMERS = 1  # Workers that have not started are interchangeable, so a wrong clock is tried on only this many.


class Skew(ActionKind):
    """Sets one worker's wall clock ahead or back. If the worker has not started yet, it is wrong from the start."""

    kind = "skew"
    hows = ("ahead", "behind")
    usual_how = "ahead"
    is_a_fault = True

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        step = int(action.seconds * SECOND)
        world.clock.skews[action.worker] += step if action.how == "ahead" else -step
        return action

    def label(self, action: Action) -> str:
        return f"its clock goes {action.seconds:g} s {'ahead' if action.how == 'ahead' else 'back'}"


class ClockSkew(Hazard):
    name = "clock-skew"
    summary = "one worker's wall clock is wrong from the start, or is suddenly set ahead or back"
    action_kinds = (Skew(),)
    drawn = ("worker", "how", "seconds")
    needs_tracer = True

    def can_matter(self, traits: Traits) -> bool:
        return WALL_CLOCK in traits.uses

    def actions(self, view: View) -> list[Action]:
        state, lease = view.state, view.state.traits.lease.seconds
        amounts = (lease + SPARE_SECONDS, JUMPS[-1]) if lease else JUMPS[1::2]
        names = [*state.living, *[name for name in view.workers if name not in state.living][:_NEWCOMERS]]
        return [Action("skew", name, how=how, seconds=each) for name in names for how in Skew.hows for each in amounts]


HAZARD = ClockSkew()
