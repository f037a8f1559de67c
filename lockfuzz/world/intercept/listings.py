"""Changes the listing of a folder before a worker sees it."""

import os
from collections import deque
from collections.abc import Iterable

from lockfuzz.data.exchange import Request, outcome
from lockfuzz.world.file_calls import Running
from lockfuzz.world.intercept.table import DIRENT
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import as_int
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Entry, Script, Step, Task

_UNKNOWN, _FOLDER, _FILE, _LINK = 0, 4, 8, 10


def list_with_moved(scene: Scene, task: Task, arguments: Entry, folder: str) -> Script:
    """Lists a folder outside the sandbox, with the files that workers believe they made there, but were redirected."""
    if procfs.position_of(task.tid, as_int(arguments[0])):
        yield from list_by_name(scene, task, arguments)
        return
    request, shown = Request("listdir"), Shown(scene.sandbox.name_of(scene.sandbox.outside + folder))
    scene.recorder.lose(task.worker)
    nth, _ = yield from scene.recorder.before(task, request, shown, can_fail=False)
    result = yield from list_by_name(scene, task, arguments, scene.guard.files.moved_entries(folder))
    scene.recorder.record(task, request, outcome(result), shown, nth)


def list_by_name(scene: Scene, task: Task, arguments: Entry, added: Iterable[os.DirEntry[str]] = ()) -> Running:
    """Runs getdents64, replaces its answer by the folder's next entries in the order of their names, and returns it.

    Some file systems list files in the order of their creation, and a race must not report that as a difference. One
    call returns only a batch, so the whole folder is read at the first, and later calls are answered from that.
    """
    tid, descriptor, room = task.tid, as_int(arguments[0]), as_int(arguments[2])
    is_first, key = not procfs.position_of(tid, descriptor), (task.pid, descriptor)
    result = yield Step.RUN
    if is_first and result >= 0:
        try:
            scene.listings[key] = _entries(f"/proc/{tid}/fd/{descriptor}", added)
        except OSError:  # The folder has become unreadable since the worker opened it.
            scene.listings.pop(key, None)
    if result < 0 or key not in scene.listings:
        return result
    left, batch = scene.listings[key], bytearray()
    while left and len(batch) + len(left[0]) <= room:
        batch += left.popleft()
    ptrace.write(tid, arguments[1], bytes(batch))
    ptrace.set_result(tid, len(batch))
    return len(batch)


def _entries(folder: str, added: Iterable[os.DirEntry[str]]) -> deque[bytes]:
    """Returns a struct linux_dirent64 for each name in the folder or in `added`, sorted by name."""
    found = {os.fsencode(name): (os.stat(f"{folder}/{name}").st_ino, _FOLDER) for name in (".", "..")}
    for each in (*os.scandir(folder), *added):
        kind = _LINK if each.is_symlink() else _FOLDER if each.is_dir() else _FILE if each.is_file() else _UNKNOWN
        found[os.fsencode(each.name)] = each.inode(), kind
    entries: deque[bytes] = deque()
    for name, (inode, kind) in sorted(found.items()):
        length = (DIRENT.size + len(name) + 8) & ~7
        entries.append((DIRENT.pack(inode, 0, length, kind) + name).ljust(length, b"\0"))
    return entries
