"""Changes the listing of a folder on its way to a worker."""

import os
import struct

from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.tasks import Entry, Script, Task, run_with

_HEADER = struct.Struct("QqHB")  # An entry has its inode, the next one's offset, its length and its type.
_TYPE_SHIFT = 12  # An entry's type is the top of the file's mode.


def list_with_moved(host: Host, recorder: Recorder, task: Task, arguments: Entry, folder: str) -> Script:
    """Add the files that workers have created in a real folder, since they are really in the sandbox.

    This is for getdents64. The added entries come at the end of the first batch.
    """
    tid, buffer, room = task.tid, arguments[1], as_int(arguments[2])
    if procfs.position_of(tid, as_int(arguments[0])):
        return
    name = host.sandbox.name_of(host.sandbox.outside + folder)
    nth, _ = yield from recorder.before(task, "listdir", name, can_fail=False)
    entries = [_packed(entry) for entry in host.guard.files.moved_entries(folder)]
    while sum(map(len, entries)) > room // 2:
        entries.pop()
    result = yield from run_with(tid, 2, room - sum(map(len, entries)), arguments)
    for entry in entries if result > 0 else ():
        ptrace.write(tid, buffer + result, entry)
        result += len(entry)
    ptrace.set_result(tid, result)
    recorder.record(task, "listdir", name, outcome(result), nth)


def sort_by_name(tid: int, buffer: int, length: int) -> None:
    """Some file systems list files in the order of their creation, which must be no difference in a race."""
    data, entries = ptrace.read(tid, buffer, length), []
    while data:
        size = _HEADER.unpack_from(data)[2]
        entries.append(data[:size])
        data = data[size:]
    ptrace.write(tid, buffer, b"".join(sorted(entries, key=lambda entry: entry[_HEADER.size :])))


def _packed(entry: os.DirEntry[str]) -> bytes:
    name, status = os.fsencode(entry.name), entry.stat(follow_symlinks=False)
    length = (_HEADER.size + len(name) + 8) & ~7
    return (_HEADER.pack(status.st_ino, 0, length, status.st_mode >> _TYPE_SHIFT) + name).ljust(length, b"\0")
