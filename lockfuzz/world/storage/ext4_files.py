"""Keeps what each file has on the disk, and the edits that a power cut could still lose. `ext4.py` has the rules."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lockfuzz.data.history import Syscall
from lockfuzz.world.scene import Scene
from lockfuzz.world.storage.real_file import RealFile

_BLOCK = 4096


@dataclass(eq=False, slots=True)
class Edit:
    """One write to a file, or one change of its size, that may not be on the disk yet."""

    number: int
    due_at: int  # After this time the edit is on the disk, even without a sync.
    offset: int  # Where a write begins, or the new size.
    data: bytes | None  # None for a change of size, which goes through the journal.
    is_in_place: bool  # A write over bytes that are on the disk needs no journal entry.
    allocated_by: int | None = None  # The number of the journal entry that makes room for this write, if there is one.
    cause: Syscall | None = None


@dataclass(eq=False, slots=True)
class Ext4File:
    real: RealFile
    on_the_disk: bytes  # Its content before any of the edits.
    may_have_holes: bool
    edits: list[Edit] = field(default_factory=list)
    was_emptied: bool = False  # Truncated to nothing, and not closed since.

    def after_a_power_cut(self, first_undone: int, *, loses_data: bool) -> tuple[bytes, Syscall | None]:
        """Returns the file's content after a power cut, and the last write that the power cut lost, if any.

        Every journal entry numbered `first_undone` or higher is lost, and so is each write that needs one of them. With
        `loses_data`, the other writes are lost too.
        """
        content, lost = bytearray(self.on_the_disk), None
        for edit in self.edits:
            if edit.data is None:
                if edit.number < first_undone:
                    content = content[: edit.offset].ljust(edit.offset, b"\0")
            elif not loses_data and (edit.is_in_place or edit.number < first_undone):
                content.extend(bytes(max(0, edit.offset - len(content))))
                content[edit.offset : edit.offset + len(edit.data)] = edit.data
            else:
                lost = edit.cause
                if edit.allocated_by and edit.allocated_by < first_undone:
                    content = content.ljust(edit.offset + len(edit.data), b"\0")
        return bytes(content), lost

    @property
    def is_unwritten(self) -> bool:
        return any(each.data is not None for each in self.edits)

    def has_room_for(self, offset: int, length: int) -> bool:
        """Returns whether the disk already has blocks for these bytes. In a sparse file, zeros count as a hole."""
        if offset + length > len(self.on_the_disk) or any(each.data is None for each in self.edits):
            return False
        starts = range(offset - offset % _BLOCK, offset + length, _BLOCK)
        return not self.may_have_holes or all(any(self.on_the_disk[start : start + _BLOCK]) for start in starts)


class Ext4Files:
    def __init__(self, scene: Scene) -> None:
        self._recorder, self._clock, self._sandbox = scene.recorder, scene.clock, scene.sandbox
        self.by_inode: dict[int, Ext4File] = {}  # The supervisor keeps each file open, so no inode is reused.

    def clear(self) -> None:
        while self.by_inode:
            self.by_inode.popitem()[1].real.close()

    def unwritten(self) -> list[str]:
        unwritten = {inode for inode, file in self.by_inode.items() if file.is_unwritten}
        listed = self._sandbox.files() if unwritten else []
        return sorted(self._sandbox.name_of(path) for path, status in listed if status.st_ino in unwritten)

    def track(self, path: str) -> Ext4File | None:
        """The content that a regular file has when it is first seen here counts as being on the disk already."""
        try:
            status = os.stat(path, follow_symlinks=path.startswith("/proc/"))
        except OSError:
            return None
        if status.st_ino not in self.by_inode and stat.S_ISREG(status.st_mode):
            real = RealFile(path)
            self.by_inode[status.st_ino] = Ext4File(real, real.content(), status.st_blocks * 512 < status.st_size)
        return self.by_inode.get(status.st_ino)

    def make_restorer(self, path: str) -> Callable[[], None] | None:
        """Returns a function that restores what is at `path` after it has been removed, or None if nothing is there."""
        try:
            status = os.lstat(path)
        except OSError:
            return None
        if file := self.track(path):
            return partial(self._put_back, file, path)
        if stat.S_ISLNK(status.st_mode):
            return partial(os.symlink, os.readlink(path), path)
        return partial(os.mkdir if stat.S_ISDIR(status.st_mode) else os.mknod, path, status.st_mode)

    def _put_back(self, file: Ext4File, path: str) -> None:
        """Gives a file the name `path` again. A file that has no name left is created anew, with its former times."""
        old = os.stat(file.real.path)
        if old.st_nlink:
            file.real.link_to(path)
            return
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, stat.S_IMODE(old.st_mode)))
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
        gone, file.real, inode = file.real, RealFile(path), os.stat(path).st_ino
        self.by_inode[inode] = self.by_inode.pop(old.st_ino)
        self._recorder.label(inode, new=True)
        self._clock.files.copy_times(old.st_ino, inode)
        gone.close()
