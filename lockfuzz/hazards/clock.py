"""The `clock` hazard: time jumps forward, even while a worker holds the lock or a call is paused."""

from collections.abc import Iterator
from dataclasses import replace

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import BACKGROUND, Action, Event, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle.state import State
from lockfuzz.oracle.transitions import sure_seconds
from lockfuzz.world.steps.waker import MOST_WAKES
from lockfuzz.world.world import World

# These jumps, in seconds, go just past the timeouts that people tend to choose: 5 s, a minute, an hour and a day.
JUMPS = (6.0, 70.0, 4000.0, 100000.0)
LONGEST_JUMP = 10**8  # A schedule from a file may jump by at most this many seconds.
_WITHIN_A_LEASE = (0.4, 0.7)  # Fractions of the lease. Neither jump alone ends it, but the two together do.
_PAST_A_LEASE = (1, 3)  # Multiples of the lease.
SPARE_SECONDS = 2  # A jump that is meant to end a lease goes this far past its end.
_ALMOST = 0.995  # Of the time for which a lease must keep rivals out, so that a rival can try just before it may end.

CLOCK = "clock"


def long_jump(traits: Traits) -> Action:
    """Returns an action that moves the clock by just over the lock's lease, or just over a minute if it has none."""
    lease = traits.lease.seconds
    return Action("clock", seconds=round(lease + SPARE_SECONDS, 3) if lease else JUMPS[1])


def _jumps(traits: Traits) -> list[float]:
    if not (lease := traits.lease.seconds):
        return list(JUMPS)
    within = [_ALMOST * sure_seconds(lease), *(share * lease for share in _WITHIN_A_LEASE)]
    return within + [times * lease + SPARE_SECONDS for times in _PAST_A_LEASE]


class Jump(ActionKind):
    kind = "clock"
    words = "{action.seconds:g} s pass"
    needs_worker = False
    is_a_fault = True

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.pass_time(action.seconds)
        return action


class Beat(ActionKind):
    """Lets time pass until a holder's background thread, such as a heartbeat, has woken and acted once.

    What the thread then does can be paused or given a fault, just like a call.
    """

    kind = "beat"
    words = "wakes"

    def applies(self, state: State, action: Action) -> bool:
        is_idle = state.is_holding(action.worker) and not state.is_calling(action.worker)
        return state.traits.has_background and is_idle

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.beat(action)
        return replace(action, thread=BACKGROUND)


class ClockJump(Hazard):
    name = CLOCK
    summary = "time jumps forward, even while the lock is held, so that leases and timeouts run out"
    action_kinds = (Jump(), Beat())
    drawn = ("seconds",)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.clock

    def matters_but_cannot_be_tried(self, traits: Traits) -> bool:
        return True  # Time passes for a server too, even if lockfuzz cannot move that server's clock.

    def is_promised(self, traits: Traits) -> bool:
        return traits.lease.is_declared

    def bounds(self, traits: Traits) -> list[str]:
        *shorter, longest = (f"{round(seconds, 3):,g}" for seconds in sorted(set(_jumps(traits))))
        jumps = f"jumps in time of {', '.join(shorter)} or {longest} s"
        if not traits.has_background:
            return [jumps]
        return [f"{jumps}, cut short once threads have woken {MOST_WAKES} times and any lease has run out"]

    def validate(self, action: Action) -> None:
        if not 0 <= action.seconds <= LONGEST_JUMP:
            raise UsageError(f"seconds must be from 0 to {LONGEST_JUMP}")

    def actions(self, view: View) -> list[Action]:
        jumps, beats = _jumps(view.state.traits), []
        if view.state.traits.has_background:
            beats = [Action("beat", hold.by.worker, thread=BACKGROUND) for hold in view.state.holds]
        actions = [long_jump(view.state.traits), *(Action("clock", seconds=round(seconds, 3)) for seconds in jumps)]
        return [*dict.fromkeys(actions), *beats] if view.state.living or view.state.dead else []

    def is_used(self, state: State, event: Event) -> bool:
        """Returns whether the step was meant to let time pass, or a lease ran out in it, as can happen in a wait."""
        return event.action.kind in ("clock", "beat") or state.step.has_ended_a_lease

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        """If the action at `position` is a clock jump, yields the schedule with the previous jump merged into it."""
        action = schedule[position]
        earlier = [n for n, each in enumerate(schedule[:position]) if each.kind == "clock"]
        if action.kind == "clock" and earlier:
            last = earlier[-1]
            together = replace(action, seconds=round(action.seconds + schedule[last].seconds, 3))
            yield (*schedule[:last], *schedule[last + 1 : position], together, *schedule[position + 1 :])


HAZARD = ClockJump()
