"""A database session ends or stalls under its holder."""

from ..history import Action
from ..model import State
from ..target import Traits
from ..world.world import World
from .base import Hazard, Move, View

_LABELS = {
    "terminate": "its backend is terminated",
    "cut": "its connection is cut",
    "idle-timeout": "its session times out",
    "stall": "its connection stalls",
    "flow": "its connection flows again",
    "restart": "the server restarts",
}


class Disrupt(Move):
    kind = "disconnect"
    hows = tuple(_LABELS)

    def applies(self, state: State, action: Action) -> bool:
        if action.how == "flow":
            return action.worker in state.stalled
        if action.how == "restart":
            return bool(state.living) and not state.stalled
        return action.worker in state.living and not (action.how == "stall" and action.worker in state.stalled)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        return action if world.database and world.database.disrupt(action.how, action.worker) else None

    def mark(self, state: State, action: Action) -> None:
        state.unclean = True
        if action.how in ("flow", "cut"):
            state.stalled.discard(action.worker)
        elif action.how == "stall":
            state.stalled.add(action.worker)
            state.shake(action.worker)

    def label(self, action: Action) -> str:
        return _LABELS[action.how]


def unstalls(state: State) -> list[Action]:
    return [Action("disconnect", name, how="flow") for name in sorted(state.stalled)]


class Disconnect(Hazard):
    name = "disconnect"
    summary = "a database session ends or stalls under its holder"
    moves = (Disrupt(),)

    def fits(self, traits: Traits) -> bool:
        return bool(traits.needs)

    def actions(self, view: View) -> list[Action]:
        state = view.state
        names = list(state.living)
        ends = [Action("disconnect", name, how=how) for name in names for how in Disrupt.hows[:4]]
        # A restart takes as long as ten schedules, so it comes only while there is a holder to lose.
        restart = [Action("disconnect", how="restart")] * (len(state.holds) == 1 and not state.unclean)
        return ends + restart + unstalls(state)
