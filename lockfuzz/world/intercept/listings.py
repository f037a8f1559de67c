"""Changes the listing of a folder before a worker sees it."""

import os
import struct

from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.tasks import Entry, Script, Task, run_with

# A struct linux_dirent64 starts with the inode, the offset of the next entry, the entry's length and the file's type.
_HEADER = struct.Struct("QqHB")
_TYPE_SHIFT = 12  # Shifting a file's mode right by this many bits gives its type in a folder's listing.


def list_with_moved(host: Host, recorder: Recorder, task: Task, arguments: Entry, folder: str) -> Script:
    """Runs getdents64 on a folder outside the sandbox, and adds the files that workers believe they created there.

    The kernel does not list those files, because they were redirected into the sandbox. They are added at the end of
    the first batch of entries.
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
    if result > 0:
        for entry in entries:
            ptrace.write(tid, buffer + result, entry)
            result += len(entry)
    ptrace.set_result(tid, result)
    recorder.record(task, "listdir", name, outcome(result), nth)


def sort_by_name(tid: int, buffer: int, length: int) -> None:
    """Sorts the entries that getdents64 has returned by their names.

    Some file systems list files in the order of their creation, and a race must not report that as a difference.
    """
    data, entries = ptrace.read(tid, buffer, length), []
    while data:
        size = _HEADER.unpack_from(data)[2]
        entries.append(data[:size])
        data = data[size:]
    ptrace.write(tid, buffer, b"".join(sorted(entries, key=lambda entry: entry[_HEADER.size :])))


def _packed(entry: os.DirEntry[str]) -> bytes:
    """Returns a folder's entry as a struct linux_dirent64."""
    name, status = os.fsencode(entry.name), entry.stat(follow_symlinks=False)
    length = (_HEADER.size + len(name) + 8) & ~7
    return (_HEADER.pack(status.st_ino, 0, length, status.st_mode >> _TYPE_SHIFT) + name).ljust(length, b"\0")
