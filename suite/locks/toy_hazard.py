"""Defines a complete example hazard that lockfuzz does not ship. A test copies this one file into `hazards/`."""

import os

from lockfuzz.hazards.files import FileHazard, Tamper


class Backdate(Tamper):
    kind = "backdate"
    words = "give an old time to"

    def tamper(self, world, how, path, status):
        os.utime(path, (0, 0), follow_symlinks=False)
        world.clock.files.set_times(status.st_ino, (0, 0))  # Workers see virtual times.
        return True


class Restore(FileHazard):
    name = "restore"
    summary = "a restore from a backup gives a file an old time"
    action_kinds = (Backdate(),)


HAZARD = Restore()
