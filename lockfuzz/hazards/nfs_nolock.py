"""The `nfs-nolock` hazard: the folder is on NFS 3 with the option nolock, so kernel locks are local to each machine."""

from collections.abc import Iterator, Sequence

from lockfuzz.data.history import Action, Schedule
from lockfuzz.hazards.base import View
from lockfuzz.hazards.nfs import MountTheFolder, NfsFault
from lockfuzz.world.storage.nfs.mount import MountOptions


class MountWithoutLocks(MountTheFolder):
    kind = "mount-nolock"
    words = "the folder is on NFS 3, with nolock"
    hows = ("",)
    usual_how = ""

    def options(self, action: Action) -> MountOptions:
        return MountOptions(3, has_locks=False)

    def needs_in_words(self, hows: Sequence[str]) -> str:
        return "It needs NFS 3 with the mount option nolock or local_lock=all. Version 4 ignores both."


class NoLock(NfsFault):
    name = "nfs-nolock"
    summary = "the NFS mount has the option nolock, so a kernel lock does not keep out other machines"
    action_kinds = (MountWithoutLocks(),)
    drawn = ()

    def actions(self, view: View) -> list[Action]:
        return [Action(MountWithoutLocks.kind)]

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        yield tuple(Action("mount", how="3") if each.kind == MountWithoutLocks.kind else each for each in schedule)


HAZARD = NoLock()
