"""Defines a complete example hazard that lockfuzz does not ship. A test copies this one file into `hazards/`."""

import os

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import ActionKind, Hazard
from lockfuzz.hazards.files import find_file


class Backdate(ActionKind):
    kind = "backdate"
    needs_worker = False

    def perform(self, world, state, action):
        found = find_file(world, action)
        if found is None:
            return None
        os.utime(found[0], (0, 0))
        world.clock.files.set_times(found[1].st_ino, (0, 0))
        return action


class Restore(Hazard):
    name = "restore"
    summary = "a restore from a backup gives a file an old time"
    action_kinds = (Backdate(),)

    def actions(self, view):
        return [Action("backdate", file=file.name) for file in view.state.files]


HAZARD = Restore()
