"""The `unlink` hazard: something outside the lock deletes or replaces one of the lock's files."""

import os
import stat

from lockfuzz.data.history import Action, File
from lockfuzz.hazards.files import FileHazard, Tamper, content_of, file_label
from lockfuzz.world.sandbox.baseline import remove
from lockfuzz.world.world import World


class Delete(Tamper):
    kind = "unlink"
    hows = ("", "replace")

    def can_change(self, file: File, how: str) -> bool:
        return not how or file.kind == "file"

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        if how != "replace":
            remove(path)
        elif stat.S_ISREG(status.st_mode):
            with open(f"{world.sandbox.scratch}/copy", "wb") as copy:
                copy.write(content_of(path))
            os.rename(copy.name, path)
            inode = os.lstat(path).st_ino
            world.recorder.label(inode, new=True)
            world.clock.files.created(inode)
        else:
            return False
        world.clock.files.modified(os.lstat(os.path.dirname(path)).st_ino)
        return True

    def label(self, action: Action) -> str:
        return f"{'rename a copy over' if action.how else 'unlink'} {file_label(action)}"

    def told(self, action: Action) -> str:
        return f"replaces {action.file} with a copy" if action.how else f"deletes {action.file}"


class Unlink(FileHazard):
    name = "unlink"
    summary = "something outside the lock deletes one of its files, or replaces the file with a copy"
    action_kinds = (Delete(),)


HAZARD = Unlink()
