"""Lists the lock's files for the history, reading the sandbox only after a step that may have changed the list."""

import os
import stat

from lockfuzz.data.history import File, Syscall
from lockfuzz.world.host import Host
from lockfuzz.world.record.recorder import Recorder

_KINDS = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFIFO: "pipe"}


class Listing:
    def __init__(self, host: Host, recorder: Recorder) -> None:
        self._host = host
        self._recorder = recorder
        self._files: tuple[File, ...] | None = None

    def forget(self) -> None:
        self._files = None

    def after(self, syscalls: tuple[Syscall, ...]) -> tuple[File, ...]:
        if self._may_have_changed(syscalls) or self._files is None:
            found = self._host.sandbox.files()
            self._files = tuple(sorted((self._file(*each) for each in found), key=lambda file: (file.name, file.inode)))
        return self._files

    def _file(self, path: str, status: os.stat_result) -> File:
        name, kind = self._host.sandbox.name_of(path), _KINDS.get(stat.S_IFMT(status.st_mode), "link")
        return File(name, self._recorder.label(status.st_ino), kind, not status.st_size)

    def _may_have_changed(self, syscalls: tuple[Syscall, ...]) -> bool:
        if self._host.denial:
            return True
        writes = [each for each in syscalls if each.writes]
        if self._files is None or any(each.name not in ("write", "truncate") for each in writes):
            return bool(writes)
        # The list shows whether a file is empty, but not its size. So a write to one that has content changes nothing.
        full = {file.inode for file in self._files if not file.empty}
        last = {each.inode: each for each in writes}.values()
        return not all(each.inode in full and each.name == "write" and each.answer.value for each in last)
