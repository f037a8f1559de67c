"""Recognises, as cheaply as possible, a system call that only reads a file which is no part of the lock.

A program makes hundreds of such calls as it starts, for its libraries and modules. A seccomp filter cannot see a path,
so each of them stops the program. The work done here is most of what a program's start costs under lockfuzz.
"""

import os

from lockfuzz.world.kernel.ptrace import read_text
from lockfuzz.world.kernel.syscalls import BY_NUMBER
from lockfuzz.world.state.tasks import Entry, Task

_MAY_WRITE = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_READING = ("open", "stat", "access", "readlink", "read", "seek", "close")
# The positions of the path and of the open flags in (number, *arguments), or 0, for each call that may only read.
_READING_CALLS = {
    number: (0 if spec.files[0][1] is None else spec.files[0][1] + 1, spec.argument + 1 if spec.name == "open" else 0)
    for number, spec in BY_NUMBER.items()
    if spec.name in _READING and spec.kernel_name not in ("creat", "openat2")
}


def is_unrelated(known: dict[tuple[int, str], bool], task: Task, entry: Entry) -> bool:
    """`known` has each (call number, path) that was found unrelated before, and says whether the file is code."""
    if entry[0] not in _READING_CALLS or task.awaits_server_until:
        return False
    path_at, flags_at = _READING_CALLS[entry[0]]
    path = read_text(task.tid, entry[path_at]) if path_at else ""
    # Without a path, the system call acts on the descriptor in its first argument. A negative descriptor (AT_FDCWD)
    # means the working folder, which may belong to the lock.
    if not path:
        return bool(task.worker and not task.worker.may_have_a_related_descriptor and entry[1] & 2**31 == 0)
    is_code = known.get((entry[0], path))
    if is_code is None or (flags_at and entry[flags_at] & _MAY_WRITE):
        return False
    if is_code:
        task.reset_spin_budget()
    return True
