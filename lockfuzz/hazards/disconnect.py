"""A session with a service ends or stalls: between calls, or at a request inside one."""

from lockfuzz.data.history import LOST_REPLY, LOST_REQUEST, Action
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import FaultHazard, Operation, View
from lockfuzz.oracle.model import State
from lockfuzz.world.world import World

_LABELS = {
    "terminate": "its backend is terminated",
    "cut": "its connection is cut",
    "idle-timeout": "its session times out",
    "stall": "its connection stalls",
    "flow": "its connection flows again",
    "restart": "the server restarts",
}


class Disrupt(Operation):
    kind = "disconnect"
    hows = tuple(_LABELS)
    needs_worker = False

    def applies(self, state: State, action: Action) -> bool:
        if action.how == "flow":
            return action.worker in state.stalled
        if action.how == "restart":
            return bool(state.living) and not state.stalled
        return action.worker in state.living and not (action.how == "stall" and action.worker in state.stalled)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        return action if world.service and world.service.disrupt(action.how, action.worker) else None

    def mark(self, state: State, action: Action) -> None:
        state.unclean = True
        if action.how in ("flow", "cut"):
            state.stalled.discard(action.worker)
        elif action.how == "stall":
            state.stalled.add(action.worker)
        for name in [action.worker] if action.worker else state.living:
            state.excuse_worker(name)
            if action.how not in ("stall", "flow"):
                state.hinder_renewals(name)

    def label(self, action: Action) -> str:
        return _LABELS[action.how]


class Disconnect(FaultHazard):
    name = "disconnect"
    summary = "a session with a server ends or stalls, or a request or its reply is lost"
    operations = (Disrupt(),)
    errors = frozenset((LOST_REQUEST, LOST_REPLY))
    drawn = ("worker", "how")

    def fits(self, traits: Traits) -> bool:
        return traits.medium.sessions

    def actions(self, view: View) -> list[Action]:
        state = view.state
        actions = [Action("disconnect", name, how=how) for name in state.living for how in state.traits.medium.mishaps]
        # A restart may take as long as ten schedules, so it comes only while there is a holder to lose.
        if len(state.holds) == 1 and not state.unclean:
            actions.append(Action("disconnect", how="restart"))
        return actions + self.endings(state)

    def endings(self, state: State) -> list[Action]:
        return [Action("disconnect", name, how="flow") for name in sorted(state.stalled)]


HAZARD = Disconnect()
