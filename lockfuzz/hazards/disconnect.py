"""The `disconnect` hazard: a worker's session with a server ends or stalls, between calls or during a request."""

from lockfuzz.data.history import LOST_REPLY, LOST_REQUEST, OUTAGE, Action
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, FaultHazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

_OUTAGE_ENDS = "outage-ends"
_LABELS = {
    "terminate": "its backend is terminated",
    "cut": "its connection is cut",
    "idle-timeout": "its session times out",
    "stall": "its connection stalls",
    "flow": "its connection flows again",
    "restart": "the server restarts",
    OUTAGE: "all its requests fail from here",
    _OUTAGE_ENDS: "its requests work again",
}


class Disrupt(ActionKind):
    """Ends, stalls or restores one worker's connections, or restarts the server."""

    kind = "disconnect"
    hows = tuple(_LABELS)
    needs_worker = False
    is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        stalled, has_an_outage = state.conditions.stalled, action.worker in state.conditions.in_an_outage
        if has_an_outage or action.how == _OUTAGE_ENDS:
            return has_an_outage and action.how == _OUTAGE_ENDS
        if action.how == "flow":
            return action.worker in stalled
        if action.how == "restart":
            return bool(state.living) and not stalled
        return action.worker in state.living and not (action.how in ("stall", OUTAGE) and action.worker in stalled)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if not world.service:
            return None
        if action.how not in (OUTAGE, _OUTAGE_ENDS):
            return action if world.service.disrupt(action.how, action.worker) else None
        world.set_outage(action.worker, lasts=action.how == OUTAGE)
        world.service.disrupt("cut", action.worker)
        return action

    def mark(self, state: State, action: Action) -> None:
        if action.how in ("flow", "cut", _OUTAGE_ENDS):
            effects.restore(state, action.worker)
        elif action.how in ("stall", OUTAGE):
            effects.stall(state, action.worker, fails_at_once=action.how == OUTAGE)
        for name in [action.worker] if action.worker else state.living:
            effects.excuse_worker(state, name)
            if action.how not in ("stall", "flow"):
                effects.hinder_renewals(state, name)

    def label(self, action: Action) -> str:
        return _LABELS[action.how]


class Disconnect(FaultHazard):
    name = "disconnect"
    summary = "a worker's connection to the server ends, stalls, loses a request or a reply, or keeps failing"
    action_kinds = (Disrupt(),)
    errors = frozenset((LOST_REQUEST, LOST_REPLY))
    drawn = ("worker", "how")

    def fits(self, traits: Traits) -> bool:
        return traits.medium.sessions

    def actions(self, view: View) -> list[Action]:
        state = view.state
        actions = [
            Action("disconnect", name, how=how) for name in state.living for how in state.traits.medium.session_faults
        ]
        # A restart can take as long as ten schedules, so it is tried only on a single holder, as the first fault.
        if len(state.holds) == 1 and not state.past.had_a_fault_or_pause:
            actions.append(Action("disconnect", how="restart"))
        return actions + self.endings(state)

    def endings(self, state: State) -> list[Action]:
        if not state.traits.medium.sessions:
            return []
        stalled, outages = sorted(state.conditions.stalled), state.conditions.in_an_outage
        return [Action("disconnect", name, how=_OUTAGE_ENDS if name in outages else "flow") for name in stalled]


HAZARD = Disconnect()
