"""Handles the system calls that touch the sandbox, or look at a worker through /proc."""

import errno
import fcntl
import os
import re

from lockfuzz.world.clock import STAT_BYTES
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.faults import SHORT_WRITE, blocks
from lockfuzz.world.kernel.syscalls import FCNTL_COMMANDS, FileArguments, Spec, as_int
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.tasks import TURNS_BEFORE_SPINNING, Entry, Script, Step, Task, run_with

_AT_FDCWD, _AT_REMOVEDIR = -100, 0x200
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_OF_A_PROCESS = re.compile(r"/proc/(\d+)(?=/|$)")
_DELETED = " (deleted)"
_OPEN_FLAGS = {os.O_CREAT: "O_CREAT", os.O_EXCL: "O_EXCL", os.O_TRUNC: "O_TRUNC"}
_ACCESS_MODES = ("O_RDONLY", "O_WRONLY", "O_RDWR", "O_ACCMODE")
_FLOCK_FLAGS = {1: "LOCK_SH", 2: "LOCK_EX", 8: "LOCK_UN", 4: "LOCK_NB"}
_RECORD_LOCKS = {0: "F_RDLCK", 1: "F_WRLCK", 2: "F_UNLCK"}
_CREATES = ("mkdir", "symlink", "mknod")
_CHANGES_NAMES = ("unlink", "rmdir", "rename", "link")
_ONLY_LOOKS = ("stat", "readlink", "access")
_BELOW_RED_ZONE = 1024


def file_call(recorder: Recorder, task: Task, spec: Spec, entry: Entry) -> Script | None:
    """A script, or None for a call that is none of our business."""
    sandbox, arguments = recorder.sandbox, entry[1:]
    path, handle = _locate(task.tid, spec.places[0], arguments)
    destination = _locate(task.tid, spec.places[1], arguments)[0] if len(spec.places) > 1 else path
    if sandbox.contains(path) or sandbox.contains(destination):
        if spec.name in _ONLY_LOOKS and path in sandbox.fixed_folders and handle == path:
            return None  # only resolving a path
        return _in_sandbox(recorder, task, spec, entry, path, handle, destination)
    if handle == path and (found := _OF_A_PROCESS.match(path)):
        if not recorder.is_of_the_run(int(found[1])):
            return None  # a scan of /proc meets other processes on every machine, and a schedule must repeat
        return _about_process(recorder, task, spec, arguments, int(found[1]), path[found.end() :])
    if path.endswith((".py", ".pyc", ".so")):
        if call := task.call:  # an import reads the clock a great deal, and is no spin
            call.turns_left = TURNS_BEFORE_SPINNING
    elif spec.name in ("flock", "fcntl", "link", "symlink", "mkdir", "open"):
        _note_outside(recorder, task, spec, arguments, path)
    return None


def _locate(tid: int, place: FileArguments, arguments: Entry) -> tuple[str, str]:
    """The file's absolute path, and a path through which we reach that very file."""
    descriptor_at, path_at = place
    path = "" if path_at is None or not arguments[path_at] else ptrace.read_text(tid, arguments[path_at])
    if not path.startswith("/"):
        descriptor = _AT_FDCWD if descriptor_at is None else as_int(arguments[descriptor_at])
        handle = f"/proc/{tid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{tid}/fd/{descriptor}"
        try:
            base = os.readlink(handle).removesuffix(_DELETED)
        except OSError:
            return "", handle
        if not path:
            return base, handle
        path = f"{base}/{path}"
    path = os.path.normpath(path)
    return path, path


def _inode(path: str, handle: str) -> int:
    try:
        return os.stat(handle, follow_symlinks=handle != path).st_ino
    except OSError:
        return 0


def _detail(tid: int, spec: Spec, arguments: Entry) -> str:
    value = as_int(arguments[spec.argument])
    if spec.name == "open":
        if spec.kernel_name == "creat":
            value = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        elif spec.kernel_name == "openat2":
            value = ptrace.read_pair(tid, arguments[spec.argument])[0]
        return "|".join([_ACCESS_MODES[value & 3], *(n for flag, n in _OPEN_FLAGS.items() if value & flag)])
    if spec.name == "flock":
        return "|".join(name for flag, name in _FLOCK_FLAGS.items() if value & flag)
    if spec.name == "fcntl":
        kind = ptrace.read_pair(tid, arguments[2])[0] & 0xFFFF
        return f"{FCNTL_COMMANDS[value]} {_RECORD_LOCKS.get(kind, '')}"
    return ""


def _in_sandbox(
    recorder: Recorder, task: Task, spec: Spec, entry: Entry, path: str, handle: str, destination: str
) -> Script:
    tid, arguments, name = task.tid, entry[1:], spec.name
    if spec.kernel_name == "unlinkat" and arguments[2] & _AT_REMOVEDIR:
        name = "rmdir"
    file = recorder.sandbox.name_of(path if recorder.sandbox.contains(path) else destination)
    detail = f"to {recorder.sandbox.name_of(destination)}" if destination != path else _detail(tid, spec, arguments)
    nth, error = yield from recorder.before(task, name, file, detail)
    was_retry, task.retrying = task.retrying is not None, None
    inode = _inode(path, handle)

    if error == SHORT_WRITE and spec.argument >= 0:
        result = yield from run_with(tid, spec.argument, (arguments[spec.argument] + 1) // 2, arguments)
    elif error and name == "close":  # a failing close still closes
        yield Step.RUN
        ptrace.set_result(tid, result := -getattr(errno, error))
    elif (error and error != SHORT_WRITE) or name == "fsync":  # no schedule cuts the power
        ptrace.skip(tid, result := -getattr(errno, error, 0))
    elif blocks(name, detail):
        # The kernel would wake waiters in any order. Here they try in turn, so a schedule repeats.
        at_once = arguments[1] | fcntl.LOCK_NB if name == "flock" else arguments[1] - 1
        result = yield from run_with(tid, 1, at_once, arguments)
        if result in (-errno.EAGAIN, -errno.EACCES):
            if not was_retry:
                recorder.record(task, name, file, "waits", nth, detail=detail, inode=recorder.label(inode))
            if (yield Step.WAIT_FOR_LOCK):
                ptrace.set_result(tid, -errno.EINTR)
            else:
                task.retrying = nth
                ptrace.rewind(tid, entry[0], arguments[0])
            return
    else:
        result = yield Step.RUN

    created = False
    if result >= 0 and (name == "open" or name in _CREATES):
        created = name != "open" or ("O_CREAT" in detail and not inode)
        inode = _inode(path, f"/proc/{tid}/fd/{result}" if name == "open" else path)
    writes = result >= 0 and _keep_times(recorder, tid, spec, arguments, inode, detail, created)
    if result >= 0 and (created or name in _CHANGES_NAMES):
        for folder in {os.path.dirname(path), os.path.dirname(destination)}:
            recorder.clock.modified(_inode(folder, folder))
    recorder.record(
        task,
        name,
        file,
        f"{result} bytes" if result >= 0 and name in ("read", "write") else outcome(result),
        nth,
        detail=detail,
        inode=recorder.label(inode, new=created),
        writes=writes,
        injected=bool(error),
    )


def _keep_times(
    recorder: Recorder, tid: int, spec: Spec, arguments: Entry, inode: int, detail: str, created: bool
) -> bool:
    """Keep file times in step with the workers' clock. Say whether the call wrote anything."""
    clock, name = recorder.clock, spec.name
    if name == "stat":
        buffer = ptrace.read(tid, arguments[spec.argument], STAT_BYTES)
        ptrace.write(tid, arguments[spec.argument], clock.restamp(buffer, statx=spec.kernel_name == "statx"))
    elif name == "utime":
        times = arguments[spec.argument]
        nanoseconds = ptrace.read_pair(tid, times + 16)[1] if times else _UTIME_NOW
        {_UTIME_NOW: clock.modified, _UTIME_OMIT: clock.changed}.get(nanoseconds, clock.set_explicitly)(inode)
        return True
    elif created or name in ("write", "truncate") or "O_TRUNC" in detail:
        clock.modified(inode)
        return True
    elif name in _CHANGES_NAMES or name == "chmod":
        clock.changed(inode)
        return name != "chmod"
    return False


def _about_process(recorder: Recorder, task: Task, spec: Spec, arguments: Entry, pid: int, rest: str) -> Script:
    file = f"/proc/{recorder.name_of_process(pid)}{rest}"
    nth, error = yield from recorder.before(task, spec.name, file)
    path_at = spec.places[0][1]
    if error:
        ptrace.skip(task.tid, result := -getattr(errno, error))
    elif pid in recorder.stand_ins and path_at is not None:
        spare = ptrace.stack_pointer(task.tid) - _BELOW_RED_ZONE
        ptrace.write(task.tid, spare, os.fsencode(f"/proc/{recorder.stand_ins[pid]}{rest[:200]}\0"))
        result = yield from run_with(task.tid, path_at, spare, arguments)
    else:
        result = yield Step.RUN
    recorder.record(task, spec.name, file, outcome(result), nth, injected=bool(error))


def _note_outside(recorder: Recorder, task: Task, spec: Spec, arguments: Entry, path: str) -> None:
    if not path.startswith("/") or path.startswith((recorder.sandbox.root, "/proc/", "/dev/null")):
        return
    claims = spec.name != "open" or "O_CREAT" in _detail(task.tid, spec, arguments)
    if claims and "__pycache__" not in path and not path.endswith(".log") and not recorder.outside:
        recorder.outside = path
