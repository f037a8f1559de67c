"""The `power-loss` hazard: every worker dies, whatever was not synced may be lost, and the machine restarts.

The rules for what survives are in `world/storage/ext4.py`.
"""

from collections.abc import Iterator
from dataclasses import replace

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import POWER_LOSS, Action, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.hazards.pid_reuse import give_to_a_bystander
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.storage.ext4 import Disk
from lockfuzz.world.world import World

_KEEPS_DATA, _LOSES_DATA = "keeps-data", "loses-data"


class CutThePower(ActionKind):
    """Cuts the power and restarts the machine. If the action names a `file`, only that file loses unsynced data."""

    kind = POWER_LOSS
    words = "the power fails"
    hows = (_LOSES_DATA, _KEEPS_DATA)
    usual_how = _LOSES_DATA
    needs_worker = False
    is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        return bool(state.living or state.dead) and not (state.conditions.nfs_version or state.conditions.stalled)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if not isinstance(disk := world.scene.storage, Disk):
            return None
        world.workers.kill_all_at_once()
        disk.lose_power(action.undone, lambda name: action.how == _LOSES_DATA and action.file in ("", name))
        world.clock.restart()
        world.files_changed()
        # After a restart PIDs are given out anew, so each that the lock may have stored goes to an unrelated process.
        give_to_a_bystander(world, world.pids.all())
        return replace(action, worker="", undone=min(action.undone, state.sight.uncommitted))

    def mark(self, state: State, action: Action) -> None:
        effects.confuse_pids(state)
        effects.lose_unsynced_work(state)


class PowerLoss(Hazard):
    name = POWER_LOSS
    summary = "a power cut kills every worker, may lose whatever was not synced to disk, and restarts the machine"
    action_kinds = (CutThePower(),)
    drawn = ("how", "undone", "file")
    needs_tracer = needs_files = True
    sees_the_disk = True
    is_asked_for_by = POWER_LOSS

    def equip(self, world: World) -> None:
        world.scene.use_storage(Disk(world.scene))

    def bounds(self, traits: Traits) -> list[str]:
        return ["power cuts that lose the unsynced data of all files, of none, or of one"]

    def validate(self, action: Action) -> None:
        if action.undone < 0:
            raise UsageError("undone must be 0 or more")

    def actions(self, view: View) -> list[Action]:
        state = view.state
        depths = range(state.sight.uncommitted + 1)
        cuts = [Action(POWER_LOSS, how=how, undone=undone) for undone in depths for how in CutThePower.hows]
        if not state.sight.unwritten:
            # If all data is synced and no change to a name is undone, both kinds of power cut leave the same files.
            cuts.remove(Action(POWER_LOSS, how=_KEEPS_DATA))
        if len(state.sight.unwritten) > 1:
            cuts += [Action(POWER_LOSS, how=_LOSES_DATA, file=name) for name in state.sight.unwritten]
        return cuts

    def simplifications(self, schedule: Schedule, position: int) -> Iterator[Schedule]:
        action = schedule[position]
        for undone in range(action.undone):
            yield (*schedule[:position], replace(action, undone=undone), *schedule[position + 1 :])


HAZARD = PowerLoss()
