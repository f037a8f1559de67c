"""The power fails. Every worker dies, what was not synced may be lost, and the machine starts anew.

`world/storage/ext4.py` has the rules for what survives.
"""

from collections.abc import Iterator
from dataclasses import replace

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import POWER_LOSS, Action, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, Operation, Reach, View
from lockfuzz.hazards.pid_reuse import start_a_bystander
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

_KEEPS_DATA, _LOSES_DATA = "keeps-data", "loses-data"
_MOST_UNDONE = 6  # Any number of changes up to this may be undone, and so may all of them.


class CutThePower(Operation):
    """Its `file`, if it has one, is the only file that loses data."""

    kind = POWER_LOSS
    hows = (_LOSES_DATA, _KEEPS_DATA)
    usual_how = _LOSES_DATA
    needs_worker = False
    kills = True
    reach = Reach.DISK

    def applies(self, state: State, action: Action) -> bool:
        return bool(state.living or state.dead) and not (state.mount or state.stalled)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        dead = world.lose_power(action.undone, lambda name: action.how == _LOSES_DATA and action.file in ("", name))
        if dead is None:
            return None
        # PIDs are given out from the start again, so each that the lock may have written down belongs to a stranger.
        world.recorder.stand_ins = dict.fromkeys(dead, start_a_bystander(world))
        return replace(action, worker="", undone=min(action.undone, state.uncommitted))

    def mark(self, state: State, action: Action) -> None:
        state.had_a_fault = state.pids_mislead = True
        if not state.traits.is_durable:
            state.done.clear()

    def label(self, action: Action) -> str:
        return "the power fails"


class PowerLoss(Hazard):
    name = POWER_LOSS
    summary = "every worker dies, ext4 may lose what was not synced, and the machine starts anew"
    operations = (CutThePower(),)
    drawn = ("how", "undone", "file")
    needs_tracer = True
    is_asked_for_by = POWER_LOSS

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def equip(self, world: World) -> None:
        world.follow_the_disk()

    def validate(self, action: Action) -> None:
        if action.undone < 0:
            raise UsageError("undone must be 0 or more")

    def actions(self, view: View) -> list[Action]:
        state = view.state
        depths = dict.fromkeys((*range(min(state.uncommitted, _MOST_UNDONE) + 1), state.uncommitted))
        cuts = [Action(POWER_LOSS, how=how, undone=undone) for undone in depths for how in CutThePower.hows]
        if not state.unwritten:  # With no change undone either, both ways leave the same.
            cuts.remove(Action(POWER_LOSS, how=_KEEPS_DATA))
        one_by_one = state.unwritten if len(state.unwritten) > 1 else ()
        return cuts + [Action(POWER_LOSS, how=_LOSES_DATA, file=name) for name in one_by_one]

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        action = schedule[position]
        for undone in range(action.undone):
            yield (*schedule[:position], replace(action, undone=undone), *schedule[position + 1 :])


HAZARD = PowerLoss()
