"""Time passes, whoever holds and whatever is paused."""

from collections.abc import Iterator
from dataclasses import replace

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import BACKGROUND, Action, Event, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, Operation, Reach, View
from lockfuzz.oracle.state import State, sure_seconds
from lockfuzz.world.world import World

# Just past the thresholds that people choose: a moment, a minute, an hour, a day.
JUMPS = (6.0, 70.0, 4000.0, 100000.0)
LONGEST_JUMP = 10**8
# Two that each leave a lease running and together end it, and two that end it, with some seconds to spare.
_WITHIN_A_LEASE, _PAST_A_LEASE, _SPARE_SECONDS = (0.4, 0.7), (1, 3), 2
_ALMOST = 0.995  # A lease is tried after this share of the time for which it must hold.

CLOCK = "clock"


def long_jump(traits: Traits) -> Action:
    """A jump that just ends the lease, or that passes a minute if the lock has none."""
    lease = traits.lease_seconds
    return Action("clock", seconds=round(lease + _SPARE_SECONDS, 3) if lease else JUMPS[1])


class Jump(Operation):
    kind = "clock"
    needs_worker = False
    reach = Reach.TIME

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.pacer.pass_time(action.seconds)
        return action

    def mark(self, state: State, action: Action) -> None:
        state.had_a_fault = True

    def label(self, action: Action) -> str:
        return f"{action.seconds:g} s pass"


class Beat(Operation):
    """Time passes until a holder's background thread has had a turn. That turn is paused and failed as a call is."""

    kind = "beat"
    reach = Reach.TIME

    def applies(self, state: State, action: Action) -> bool:
        is_idle = state.is_holding(action.worker) and not state.is_calling(action.worker)
        return state.traits.has_background and is_idle

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.beat(action)
        return replace(action, thread=BACKGROUND)

    def label(self, action: Action) -> str:
        return "its next turn comes"


class ClockJump(Hazard):
    name = CLOCK
    summary = "time passes"
    lingers = False
    operations = (Jump(), Beat())
    drawn = ("seconds",)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.clock

    def is_out_of_reach(self, traits: Traits) -> bool:
        return True  # time passes for a server too

    def is_promised(self, traits: Traits) -> bool:
        return traits.lease_is_declared

    def validate(self, action: Action) -> None:
        if not 0 <= action.seconds <= LONGEST_JUMP:
            raise UsageError(f"seconds must be from 0 to {LONGEST_JUMP}")

    def actions(self, view: View) -> list[Action]:
        jumps = list(JUMPS)
        if lease := view.state.traits.lease_seconds:
            jumps = [_ALMOST * sure_seconds(lease), *(share * lease for share in _WITHIN_A_LEASE)]
            jumps += [times * lease + _SPARE_SECONDS for times in _PAST_A_LEASE]
        holders = [hold.by.worker for hold in view.state.holds if view.state.traits.has_background]
        beats = [Action("beat", name, thread=BACKGROUND) for name in holders]
        actions = [long_jump(view.state.traits), *(Action("clock", seconds=round(seconds, 3)) for seconds in jumps)]
        return [*dict.fromkeys(actions), *beats] if view.state.living else []

    def is_used(self, state: State, event: Event) -> bool:
        """Also when a lease ran out while another call was waiting."""
        return event.action.kind in ("clock", "beat") or state.expired_now

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """Two jumps as one."""
        action = schedule[position]
        earlier = [n for n, each in enumerate(schedule[:position]) if each.kind == "clock"]
        if action.kind == "clock" and earlier:
            last = earlier[-1]
            together = replace(action, seconds=round(action.seconds + schedule[last].seconds, 3))
            yield (*schedule[:last], *schedule[last + 1 : position], together, *schedule[position + 1 :])


HAZARD = ClockJump()
