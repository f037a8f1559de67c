"""Handles the system calls that touch a file."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Generator
from dataclasses import replace
from functools import lru_cache, partial

from lockfuzz.data.history import SENT_TWICE, BlindSpot
from lockfuzz.data.words import joined
from lockfuzz.worker import AWAIT_MARKER, LINE_MARKER
from lockfuzz.world.clock import Clock, Stamp
from lockfuzz.world.confinement.effects import IOCTL_WRITES, follows_last_link, open_flags
from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled, script_for
from lockfuzz.world.file_calls import FileCall, Running
from lockfuzz.world.host import Host
from lockfuzz.world.intercept import sqlite
from lockfuzz.world.intercept.listings import list_by_name, list_with_moved
from lockfuzz.world.intercept.proc import proc_call, restamp
from lockfuzz.world.intercept.record_locks import hide_a_foreign_pid, try_to_lock
from lockfuzz.world.intercept.sockets import close_socket
from lockfuzz.world.intercept.timers import TIMERFD, close_timerfd
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.constants import O_TMPFILE
from lockfuzz.world.kernel.faults import SHORT_WRITE, blocks, needs_a_writable_disk
from lockfuzz.world.kernel.syscalls import FCNTL_COMMANDS, Spec, as_int
from lockfuzz.world.paths import Located, locate
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.tasks import Entry, Script, Step, Task, run_with

_AT_REMOVEDIR = 0x200
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_OPEN_FLAGS = {os.O_CREAT: "O_CREAT", os.O_EXCL: "O_EXCL", os.O_TRUNC: "O_TRUNC", O_TMPFILE: "O_TMPFILE"}
_ACCESS_MODES = ("O_RDONLY", "O_WRONLY", "O_RDWR", "O_ACCMODE")
_FLOCK_FLAGS = {1: "LOCK_SH", 2: "LOCK_EX", 8: "LOCK_UN", 4: "LOCK_NB"}
_RECORD_LOCKS = {0: "F_RDLCK", 1: "F_WRLCK", 2: "F_UNLCK"}
_CREATES = ("mkdir", "symlink", "mknod")
_CHANGES_NAMES = ("unlink", "rmdir", "rename", "link")
_CHANGES_CONTENT = ("write", "truncate", "allocate")
_CHANGES_ATTRIBUTES = ("chmod", "chown", "setxattr", "removexattr")
_STAMPED_THROUGH_LINKS = ("utime", "truncate", "chmod", "setxattr", "getxattr")
_ONLY_LOOKS = ("stat", "readlink", "access")
_REFUSALS = (-errno.EAGAIN, -errno.EACCES)
_LOGGING = ("write", "close", "fsync", "seek", "dup")
_CODE = (".py", ".pyc", ".so", ".js", ".mjs", ".cjs", ".rb", ".pm")
MAPPED_FILE = BlindSpot("a mapped file")
_KERNEL_LEASE = BlindSpot("a kernel lease or notice on a file (F_SETLEASE, F_NOTIFY)")
_IOCTL = BlindSpot("an ioctl that changes a file")


def file_call(host: Host, recorder: Recorder, task: Task, spec: Spec, entry: Entry) -> Script | None:
    """Returns the handler for a system call on a file, or None if the call is to run as it is and unrecorded."""
    sandbox, arguments, tid = recorder.sandbox, entry[1:], task.tid
    files = [locate(tid, spec.files[0], arguments)]
    # A stat, access or readlink of a folder above the sandbox is ignored, because programs make those just to resolve a
    # path, as realpath does. For some locks they are most of the system calls, so this check comes first.
    if spec.name in _ONLY_LOOKS and files[0].path in sandbox.ancestors and not host.guard.files.redirects_any_path:
        return None
    files += [locate(tid, spec.files[1], arguments)] if spec.files[1:] else []
    ruling = host.guard.files.rule_on(tid, spec, arguments, files)
    file, path, destination = files[0], files[0].path, files[-1].path
    if task.worker and spec.name == "open" and ((ruling and ruling.result is None) or sandbox.contains(path)):
        task.worker.may_have_a_related_descriptor = True
    if ruling and (ruling.result is not None or not (sandbox.contains(path) or sandbox.contains(destination))):
        return script_for(tid, ruling, arguments)
    if path in sandbox.ancestors and spec.name in _ONLY_LOOKS:
        return None
    if sandbox.contains(path) or sandbox.contains(destination):
        if spec.name in _ONLY_LOOKS and path in sandbox.fixed_folders and file.is_by_name and not ruling:
            # A stat, access or readlink of a folder that lockfuzz itself created in the sandbox only serves to resolve
            # a path, so the worker is not paused at it.
            return _only_restamp(recorder.clock, task, spec, arguments) if recorder.clock.knows(file.inode()) else None
        if path.endswith(sqlite.INDEX_SUFFIX) and sqlite.is_upkeep_of_an_index(tid, spec, arguments, path):
            return ruling and script_for(tid, ruling, arguments)
        if sandbox.is_only_a_log(path):
            if _is_logging(tid, spec, arguments, file):
                return ruling and script_for(tid, ruling, arguments)
            sandbox.note_used(path)
        return _in_sandbox(host, recorder, task, spec, entry, file, destination, ruling)
    if path == LINE_MARKER:
        return recorder.at_a_line(task)
    if path == AWAIT_MARKER:
        return recorder.at_an_await(task)
    if path.startswith("/proc/"):
        return proc_call(recorder, task, spec, arguments, path) if file.is_by_name else None
    if spec.name == "close":
        if path == TIMERFD:
            close_timerfd(host, task, as_int(arguments[0]))
        return close_socket(recorder, task, path)
    if spec.kernel_name == "getdents64" and host.guard.files.has_moved_names_in(path):
        return list_with_moved(host, recorder, task, arguments, path)
    if is_code := path.endswith(_CODE):
        # A program that loads code reads the clock very often, which must not look like a busy loop.
        task.reset_spin_budget()
    elif spec.name in ("open", "readlink") and task.call:
        host.guard.files.note_look(path)
    if task.call and file.is_by_name:
        host.guard.files.note_unrelated(entry[0], file.given, is_code=is_code)
    return None


def copy_call(host: Host, recorder: Recorder, task: Task, spec: Spec, entry: Entry) -> Script | None:
    """Returns the script for a system call that copies from one descriptor to another, such as sendfile.

    The call counts as a write if its destination is in the sandbox, and otherwise as a read of its source.
    """
    source, destination = spec.files
    writes = recorder.sandbox.contains(locate(task.tid, destination, entry[1:]).path)
    simple = replace(spec, name="write" if writes else "read", files=(destination if writes else source,))
    return file_call(host, recorder, task, simple, entry)


def note_mapping(host: Host, recorder: Recorder, task: Task, file: Located) -> None:
    """Notes that a worker maps a file into memory. If a second worker uses that file, the run is inconclusive.

    The tracer cannot see what workers tell each other through shared memory. A file that only one worker uses, such as
    its own semaphore, hides nothing of that kind.
    """
    assert task.worker
    if host.sandbox.contains(file.path) and not sqlite.is_a_database_or_its_index(file.path):
        label, name = recorder.label(file.inode()), host.sandbox.name_of(file.path)
        host.blind_spots.note_a_possible_cause(name, task.tid)
        if recorder.mapped.setdefault(label, task.worker) is not task.worker:
            host.blind_spots.note(MAPPED_FILE, name, task.tid)


def _is_logging(tid: int, spec: Spec, arguments: Entry, file: Located) -> bool:
    """Returns whether a system call on a log file is ordinary logging, such as a write or a close, and not locking."""
    if spec.name == "open":
        return open_flags(tid, spec, arguments) & (os.O_ACCMODE | os.O_EXCL) == os.O_WRONLY
    return spec.name in _LOGGING or (spec.name == "stat" and not file.is_by_name)


def _detail(tid: int, spec: Spec, arguments: Entry) -> str:
    """Returns the flags or the command of an open, flock or fcntl as text for the history, and otherwise ""."""
    if spec.name == "open":
        return _open_flags_text(open_flags(tid, spec, arguments))
    if spec.name == "flock":
        return _flock_flags_text(arguments[spec.argument] & 0xFF)
    if spec.name == "fcntl":
        command = FCNTL_COMMANDS[as_int(arguments[spec.argument])]
        kind = ptrace.read(tid, arguments[2], 2)  # The type of the lock is the first field of a struct flock.
        return joined(" ", (command, _RECORD_LOCKS.get(kind[0], "") if kind else ""))
    return ""


@lru_cache
def _open_flags_text(flags: int) -> str:
    return "|".join([_ACCESS_MODES[flags & os.O_ACCMODE], *(n for f, n in _OPEN_FLAGS.items() if flags & f == f)])


@lru_cache
def _flock_flags_text(flags: int) -> str:
    return "|".join(name for flag, name in _FLOCK_FLAGS.items() if flags & flag)


def _only_restamp(clock: Clock, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Lets a system call run unrecorded. If it is a stat, makes the times in its result match the virtual clock."""
    if spec.name == "stat" and (yield Step.RUN) >= 0:
        restamp(clock, task.tid, spec, arguments)


def _in_sandbox(
    host: Host,
    recorder: Recorder,
    task: Task,
    spec: Spec,
    entry: Entry,
    file: Located,
    destination: str,
    moved: Ruling | None,
) -> Script:
    """Runs and records a system call on a file of the sandbox, and pauses or fails it if the schedule says so.

    A request for a lock that has to wait leaves the thread stopped, and is made again when the thread is woken.
    """
    tid, arguments, name, sandbox = task.tid, entry[1:], spec.name, recorder.sandbox
    if spec.kernel_name == "unlinkat" and arguments[2] & _AT_REMOVEDIR:
        name = "rmdir"
    shown = sandbox.name_of(file.path if sandbox.contains(file.path) else destination)
    detail = f"to {sandbox.name_of(destination)}" if destination != file.path else _detail(tid, spec, arguments)
    if name == "close" and recorder.closes_a_read_only_file(task, as_int(arguments[0])):
        detail = "O_RDONLY"
    nth, error = yield from recorder.before(task, name, shown, detail)
    if not error and name in recorder.always_failing and "UN" not in detail:
        error = recorder.fail_as_always(task, name)
    was_retry, task.retrying = task.retrying is not None, None
    task.wanted_range = task.wanted_range if was_retry else None
    call = FileCall(task, spec, arguments, name, detail, file, destination, moved, error)
    if storage := recorder.storage:
        result = yield from storage.run(call, partial(_on_the_real_file, host, recorder))
    else:
        result = yield from _on_the_real_file(host, recorder, call)
    label = recorder.label(call.inode, new=call.is_new)
    if result >= 0:
        sandbox.note_in_use(file.path, destination)
    elif not call.error:
        recorder.note_failure(name, shown, -result)
    if result in _REFUSALS and not call.error and blocks(name, detail):
        if not was_retry:
            recorder.record(task, name, shown, "waits", nth, detail=detail, inode=label)
        if (yield Step.WAIT_FOR_LOCK):
            ptrace.end_by_signal(tid)
        else:
            task.retrying = nth
            ptrace.rewind(tid, entry[0], arguments[0])
        return
    said = f"{result} bytes" if result >= 0 and name in ("read", "write") else outcome(result)
    recorder.record(
        task, name, shown, said, nth, detail=detail, inode=label, writes=call.writes, error=call.error, truth=call.truth
    )


def _on_the_real_file(host: Host, recorder: Recorder, call: FileCall) -> Running:
    """Lets the kernel run a system call on a file, or injects the error in `call.error`, and returns the result.

    A request for a lock never sleeps here. If it would have to, the result is EAGAIN.
    """
    task, spec, arguments, name, detail = call.task, call.spec, call.arguments, call.name, call.detail
    tid = task.tid
    status = call.file.status(follow=spec.name in _STAMPED_THROUGH_LINKS and follows_last_link(tid, spec, arguments))
    call.inode = status.st_ino if status else 0
    has_an_outage = task.worker and task.worker.has_an_outage and not recorder.has_a_service
    if has_an_outage and needs_a_writable_disk(name, detail, exists=status is not None):
        call.error = recorder.fail_in_an_outage(task, "EROFS")
    if recorder.mapped and recorder.mapped.get(recorder.label(call.inode), task.worker) is not task.worker:
        host.blind_spots.note(MAPPED_FILE, recorder.sandbox.name_of(call.file.path), tid)
    if not call.error and not call.ruling and status and _is_sure_to_succeed(recorder.clock, spec, detail, status):
        return 0
    if spec.kernel_name == "getdents64" and task.worker and task.worker.runs_a_race and not call.error:
        result = yield from list_by_name(recorder, task, arguments)
    elif call.error or not blocks(name, detail):
        result = yield from _run(tid, spec, arguments, call.error, call.ruling)
    elif name == "flock":
        # The kernel would wake the waiters for a lock in any order. So that a schedule is repeatable, each request is
        # made non-blocking, and the waiters retry in turn.
        result = yield from run_with(tid, 1, arguments[1] | fcntl.LOCK_NB, arguments)
    else:
        result = yield from try_to_lock(host.tracer, task, arguments, status)
    if result >= 0:
        _note_success(host, recorder, call, status, result)
    return result


def _note_success(host: Host, recorder: Recorder, call: FileCall, before: os.stat_result | None, result: int) -> None:
    """Does the bookkeeping after a successful system call on a file.

    Notes in `call` what was created or changed, updates the file's times, and records any use of a feature that
    lockfuzz cannot control, such as F_SETLEASE.
    """
    task, spec, arguments, name, detail, file = call.task, call.spec, call.arguments, call.name, call.detail, call.file
    tid, clock = task.tid, recorder.clock
    if name == "open" or name in _CREATES:
        call.is_new = name != "open" or ("O_CREAT" in detail and not call.inode) or "O_TMPFILE" in detail
        call.inode = Located(file.path, f"/proc/{tid}/fd/{result}" if name == "open" else file.path).inode()
    # A chown counts as a write only if it changes the owner or group, because SQLite as root calls it at every open.
    if name == "chown" and before and (after := file.status()):
        clock.changed(call.inode)
        call.writes |= (after.st_uid, after.st_gid) != (before.st_uid, before.st_gid)
    elif name != "write" or result:
        call.writes |= call.is_buffered or _keep_times(clock, tid, spec, arguments, call.inode, detail, call.is_new)
    if call.is_new or name in _CHANGES_NAMES:
        for folder in {os.path.dirname(file.path), os.path.dirname(call.destination)}:
            clock.modified(Located(folder, folder).inode())
    if name == "fcntl" and "LK" not in detail:
        host.blind_spots.note(_KERNEL_LEASE, recorder.sandbox.name_of(file.path), tid)
    elif name == "ioctl" and arguments[1] & IOCTL_WRITES:
        host.blind_spots.note(_IOCTL, recorder.sandbox.name_of(file.path), tid)
    elif "GETLK" in detail:
        hide_a_foreign_pid(recorder, task, arguments[2])
    elif name == "open":
        recorder.note_opening(task, result, is_read_only=detail.startswith("O_RDONLY"))
    elif name == "read" and before and arguments[2]:
        clock.was_read(before)


def _is_sure_to_succeed(clock: Clock, spec: Spec, detail: str, status: os.stat_result) -> bool:
    """Returns whether a system call on a file is sure to succeed, with a result that lockfuzz need not alter.

    Such a call can be recorded before it runs, so the tracer need not stop the thread again when the call returns.
    """
    if spec.name == "stat":
        return not clock.knows(status.st_ino) and not stat.S_ISLNK(status.st_mode)
    return spec.name == "close" or detail == "LOCK_UN"


def _run(tid: int, spec: Spec, arguments: Entry, error: str, moved: Ruling | None) -> Generator[Step, int, int]:
    """Lets the system call run, or fails it with `error`, and returns its result."""
    # The fault SENT_TWICE simulates an NFS request that the server runs twice. The system call runs once as usual here,
    # and the NFS model then replaces its result with the error that a second run would give.
    error = "" if error == SENT_TWICE else error
    if error == SHORT_WRITE:
        return (yield from _write_half(tid, spec, arguments))
    if error and spec.name == "close":  # A close that fails still closes the descriptor.
        yield Step.RUN
        ptrace.set_result(tid, result := -int(getattr(errno, error)))
        return result
    if error or spec.name == "fsync":  # An fsync is never run, because a real sync would only be slow.
        ptrace.skip(tid, result := -int(getattr(errno, error, 0)))
        return result
    if moved:
        return (yield from run_as_ruled(tid, moved, arguments))
    return (yield Step.RUN)


def _write_half(tid: int, spec: Spec, arguments: Entry) -> Generator[Step, int, int]:
    """Runs a write with only the first half of its data, and returns its result."""
    # The argument at this position counts the bytes to write, or the buffers of a vectored write.
    count_at = spec.argument if spec.argument >= 0 else 2
    if spec.argument >= 0 or arguments[count_at] != 1:
        return (yield from run_with(tid, count_at, (arguments[count_at] + 1) // 2, arguments))
    start, length = ptrace.read_pair(tid, arguments[1])
    ptrace.write(tid, arguments[1], struct.pack("qq", start, (length + 1) // 2))
    result = yield Step.RUN
    ptrace.write(tid, arguments[1], struct.pack("qq", start, length))
    return result


def _keep_times(clock: Clock, tid: int, spec: Spec, arguments: Entry, inode: int, detail: str, created: bool) -> bool:
    """Makes the file times that a system call sets or reads follow the virtual clock.

    Returns whether the call changed the file.
    """
    name = spec.name
    if name == "stat":
        restamp(clock, tid, spec, arguments)
        return False
    if created:
        clock.created(inode)
    elif name == "utime":
        _set_times(clock, tid, spec, arguments[spec.argument], inode)
    elif name in _CHANGES_CONTENT or "O_TRUNC" in detail:
        clock.modified(inode)
    elif name in _CHANGES_NAMES or name in _CHANGES_ATTRIBUTES:
        clock.changed(inode)
    else:
        return False
    return True


def _set_times(clock: Clock, tid: int, spec: Spec, times: int, inode: int) -> None:
    """Tells the virtual clock how a utime call has changed a file's access time and modification time.

    Each of the two is set to the current time, left as it was, or set to a value that the worker has given.
    """
    hows = [Stamp.GIVEN if times else Stamp.NOW] * 2
    if times and spec.kernel_name == "utimensat":
        nanoseconds = (ptrace.read_pair(tid, times + offset)[1] for offset in (0, 16))
        hows = [{_UTIME_NOW: Stamp.NOW, _UTIME_OMIT: Stamp.KEPT}.get(each, Stamp.GIVEN) for each in nanoseconds]
    clock.set_times(inode, *hows)
