"""Tracks what ext4 would not yet have on its disk, and can put the sandbox into a state that a power cut may leave.

The rules are those of ext4's default options. Changes to names go into a journal, and a power cut keeps only a prefix
of the uncommitted ones. The journal is committed by a sync, and after five seconds. A file's data reaches the disk
separately, and may be lost while its name survives. The data is written by a sync, and after 35 seconds. Writing
starts early if the file is renamed over another, or is closed after it was truncated to nothing. The journal then has
the file's new size, but with the default `dioread_nolock` it does not wait for the data, so a cut can leave zeros.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from lockfuzz.data.constants import O_TMPFILE
from lockfuzz.data.exchange import CHANGE_CONTENT, REMOVE_A_NAME
from lockfuzz.data.history import BlindSpot, Event, Syscall
from lockfuzz.world.file_calls import FileCall, Perform, Running
from lockfuzz.world.sandbox.baseline import remove, walk
from lockfuzz.world.scene import Scene
from lockfuzz.world.storage.ext4_files import Edit, Ext4File, Ext4Files
from lockfuzz.world.time.clock import SECOND

_COMMIT, _WRITE_BACK = 5 * SECOND, 35 * SECOND
_RENAME_EXCHANGE = 2
_MAPPED = BlindSpot("a mapped file under power-loss", advice="No system call shows what is written to it.")


@dataclass(eq=False, slots=True)
class _Change:
    """One uncommitted entry of the journal, such as a create, a rename or a change of a file's size."""

    number: int  # Entries and edits draw their numbers from one counter.
    made_at: int
    undo: Callable[[], None] | None  # None if the entry only allocates blocks.
    file: Ext4File | None
    is_only_a_name: bool  # Of a file that exists already. An fdatasync of that file does not wait for such an entry.
    cause: Syscall | None = None


class Disk:
    def __init__(self, scene: Scene) -> None:
        self._blind_spots, self._mapped = scene.blind_spots, scene.mapped
        self._recorder, self._clock, self._sandbox = scene.recorder, scene.clock, scene.sandbox
        self._numbers = count(1)
        self._journal: list[_Change] = []
        self._files = Ext4Files(scene)
        # What the current system call has made. Once that call is in the history, `note` makes it their cause.
        self._without_a_cause: list[_Change | Edit] = []
        self._lost: tuple[Syscall, ...] = ()

    def run(self, call: FileCall, perform: Perform) -> Running:
        self.end_a_step()
        name, path, destination = call.name, call.file.path, call.destination
        file = None
        if name in (*CHANGE_CONTENT, "unlink") or call.request.empties:
            follows = call.file.is_by_name and name != "unlink"
            file = self._files.track(os.path.realpath(path) if follows else call.file.handle)
        removed = destination if name == "rename" else path
        put_back = self._files.make_restorer(removed) if name in REMOVE_A_NAME else None
        old_size = file.real.size() if file else 0
        result = yield from perform(call)
        if result < 0:
            return result
        if call.is_new and not call.request.opens_with(O_TMPFILE):
            made = os.path.realpath(path) if name == "open" else path
            self._add_a_change(partial(remove, made), self._files.track(made))
        elif name == "link":
            self._add_a_change(partial(remove, destination), self._files.track(destination), is_only_a_name=True)
        elif name == "rename":
            self._note_a_rename(call, put_back)
        elif put_back:
            self._add_a_change(put_back, file, is_only_a_name=True)
        elif file and name == "write":
            self._note_a_write(call, file, result, old_size)
        elif file and file.real.size() != old_size:
            self._note_a_new_size(file, old_size)
        elif name == "fsync" and os.path.isdir(call.file.handle):
            self._journal.clear()
        elif name == "fsync" and (synced := self._files.by_inode.get(call.inode)):
            self._sync(synced, only_data=call.spec.kernel_name == "fdatasync")
        elif name == "close" and (closed := self._files.by_inode.get(call.inode)) and closed.was_emptied:
            closed.was_emptied = False
            self._allocate(closed)
        return result

    def note(self, syscall: Syscall) -> None:
        for each in self._without_a_cause:
            each.cause = syscall
        self._without_a_cause.clear()

    def end_a_step(self) -> None:
        """Treats file data and journal entries as safely on the disk once they are old enough on the virtual clock."""
        now = self._clock.now
        for file in self._files.by_inode.values():
            if any(now > each.due_at for each in file.edits):
                self._write_out(file, file.edits[-1].number)
        while self._journal and now - self._journal[0].made_at > _COMMIT:
            del self._journal[0]

    def complete(self, event: Event) -> None:
        event.uncommitted = len(self._undoable_changes())
        event.unwritten = tuple(self._files.unwritten())
        event.lost_writes, self._lost = self._lost, ()

    def sync_everything(self) -> None:
        self._files.clear()
        self._journal.clear()

    def close(self) -> None:
        self._files.clear()

    def lose_power(self, undone: int, loses_data_of: Callable[[str], bool]) -> None:
        """Puts the sandbox into a state that a power cut may leave. Every worker must have ended.

        The last `undone` uncommitted changes to names and sizes are undone. A file also loses its unwritten data if
        `loses_data_of` returns True for its name.
        """
        self.end_a_step()
        changes = self._undoable_changes()[-undone:] if undone else []
        first_undone = changes[0].number if changes else next(self._numbers)
        lost = [change.cause for change in changes]
        for change in reversed(changes):
            # Undoing can fail if the user's own test code has changed the folder, since the journal misses that.
            with suppress(OSError):
                assert change.undo
                change.undo()
        for path, status in walk(self._sandbox.box).items():
            if self._mapped and self._recorder.label(status.st_ino) in self._mapped:
                self._blind_spots.note(_MAPPED, self._sandbox.name_of(path))
            elif file := self._files.by_inode.get(status.st_ino):
                loses_data = loses_data_of(self._sandbox.name_of(path))
                content, write = file.after_a_power_cut(first_undone, loses_data=loses_data)
                file.real.replace_content(content)
                lost += [replace(write, file=self._sandbox.name_of(path))] if write else []
        for folder in self._sandbox.folders_in_memory:
            for path, status in walk(folder).items():
                if not stat.S_ISDIR(status.st_mode):
                    remove(path)
        self._lost = tuple(dict.fromkeys(filter(None, lost)))
        self.sync_everything()

    def _undoable_changes(self) -> list[_Change]:
        return [each for each in self._journal if each.undo]

    def _add_a_change(
        self, undo: Callable[[], None] | None, file: Ext4File | None, *, is_only_a_name: bool = False
    ) -> int:
        self._journal.append(change := _Change(next(self._numbers), self._clock.now, undo, file, is_only_a_name))
        self._without_a_cause.append(change)
        return change.number

    def _note_a_write(self, call: FileCall, file: Ext4File, length: int, old_size: int) -> None:
        offset, data = file.real.written_by(call, length)
        file.may_have_holes |= offset > old_size
        self._add_an_edit(file, next(self._numbers), offset, data)
        if (flags := call.flags()) & os.O_DSYNC:
            self._sync(file, only_data=flags & os.O_SYNC != os.O_SYNC)

    def _note_a_new_size(self, file: Ext4File, old_size: int) -> None:
        size = file.real.size()
        file.may_have_holes |= size > old_size
        # Any function marks a change as one that can be undone. A power cut undoes this one as it rebuilds the content.
        number = self._add_a_change(lambda: None, file)
        self._add_an_edit(file, number, size, None)
        file.was_emptied |= not size

    def _add_an_edit(self, file: Ext4File, number: int, offset: int, data: bytes | None) -> None:
        is_in_place = data is not None and file.has_room_for(offset, len(data))
        file.edits.append(edit := Edit(number, self._clock.now + _WRITE_BACK, offset, data, is_in_place))
        self._without_a_cause.append(edit)

    def _note_a_rename(self, call: FileCall, put_back: Callable[[], None] | None) -> None:
        source, destination = call.file.path, call.destination
        is_an_exchange = call.spec.kernel_name == "renameat2" and call.arguments[4] & _RENAME_EXCHANGE

        def undo() -> None:
            if is_an_exchange:
                spare = f"{self._sandbox.scratch}/exchanged"
                os.rename(source, spare)
                os.rename(destination, source)
                os.rename(spare, destination)
            else:
                os.rename(destination, source)
                if put_back:
                    put_back()

        if (file := self._files.track(destination)) and put_back and not is_an_exchange:
            self._allocate(file)
        self._add_a_change(undo, file, is_only_a_name=True)

    def _allocate(self, file: Ext4File) -> None:
        """Starts to write the file's data, and adds the journal entry that makes room for it."""
        number = self._add_a_change(None, file)
        for edit in file.edits:
            edit.allocated_by = edit.allocated_by or number
            edit.due_at = min(edit.due_at, self._clock.now + _COMMIT)

    def _sync(self, file: Ext4File, *, only_data: bool) -> None:
        """Models an fsync, or with `only_data` an fdatasync. Either waits only for the entries that this file needs."""
        needed = [
            each.number for each in self._journal if each.file is file and not (only_data and each.is_only_a_name)
        ]
        for edit in file.edits:
            if edit.data is not None and not edit.is_in_place:
                needed.append(next(self._numbers))  # Its blocks are recorded only now.
            elif not only_data:
                needed.append(edit.number)  # It has changed the file's times.
        self._write_out(file, max(needed, default=0))

    def _write_out(self, file: Ext4File, last_committed: int) -> None:
        """Writes the file's data to the disk, and commits the journal, for all files, up to the given number."""
        self._journal = [each for each in self._journal if each.number > last_committed]
        file.on_the_disk, file.edits = file.real.content(), []
