"""The `unlink` hazard: something outside the lock deletes or replaces one of the lock's files."""

import os
import stat

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import View
from lockfuzz.hazards.files import MOST_FILES, FileHazard, Tamper, read_start
from lockfuzz.world.baseline import remove
from lockfuzz.world.world import World


class Delete(Tamper):
    kind = "unlink"
    hows = ("", "replace")

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        if how != "replace":
            remove(path)
        elif stat.S_ISREG(status.st_mode):
            with open(f"{world.sandbox.scratch}/copy", "wb") as copy:
                copy.write(read_start(path))
            os.rename(copy.name, path)
            inode = os.lstat(path).st_ino
            world.recorder.label(inode, new=True)
            world.clock.created(inode)
        else:
            return False
        world.clock.modified(os.lstat(os.path.dirname(path)).st_ino)
        return True

    def label(self, action: Action) -> str:
        return f"rename a copy over {action.file}" if action.how else f"unlink {action.file}"


class Unlink(FileHazard):
    name = "unlink"
    summary = "something outside the lock deletes one of its files, or replaces the file with a copy"
    action_kinds = (Delete(),)

    def actions(self, view: View) -> list[Action]:
        files = view.state.files[:MOST_FILES]
        return [
            Action("unlink", file=f.name, how=how) for f in files for how in Delete.hows if not how or f.kind == "file"
        ]


HAZARD = Unlink()
