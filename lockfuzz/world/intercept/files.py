"""Handles the system calls that touch a file."""

import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lockfuzz.data.constants import O_TMPFILE
from lockfuzz.data.exchange import (
    CHANGE_ATTRIBUTES,
    CHANGE_CONTENT,
    CHANGE_NAMES,
    KEPT,
    LARGEST_CONTENT,
    MAKE_A_FILE,
    ONLY_LOOK,
    WAITS,
    Answer,
    Request,
)
from lockfuzz.data.history import OUTAGE, SENT_TWICE, SHORT_WRITE, BlindSpot
from lockfuzz.worker import AWAIT_MARKER, LINE_MARKER
from lockfuzz.world.confinement.effects import IOCTL_WRITES, follows_last_link
from lockfuzz.world.confinement.ruling import Ruling, run_as_ruled, script_for
from lockfuzz.world.file_calls import FileCall, Running
from lockfuzz.world.intercept import sqlite
from lockfuzz.world.intercept.listings import list_by_name, list_with_moved
from lockfuzz.world.intercept.markers import at_a_line, at_an_await
from lockfuzz.world.intercept.proc import proc_call, restamp
from lockfuzz.world.intercept.record_locks import hide_a_foreign_pid, try_to_lock
from lockfuzz.world.intercept.sockets import close_socket
from lockfuzz.world.intercept.table import TELL_MORE, Asking, answer, ask
from lockfuzz.world.intercept.timers import TIMERFD, close_timerfd
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.faults import needs_a_writable_disk
from lockfuzz.world.kernel.stat import raw_stat
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.record.processes import RANDOM_DEVICES, give_random_bytes
from lockfuzz.world.record.trace import How, Shown
from lockfuzz.world.sandbox.sandbox import LARGEST_FILE, MAKE_ROOM
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.paths import Located, locate
from lockfuzz.world.state.tasks import Entry, OpenHandle, Script, Step, Task, run_with
from lockfuzz.world.time.clock import Clock

_AT_EMPTY_PATH = 0x1000
_STAMPED_THROUGH_LINKS = ("open", "link", "chown", "utime", "truncate", "chmod", "setxattr", "getxattr")
_REFUSALS = (-errno.EAGAIN, -errno.EACCES)
_LOGGING = ("write", "close", "fsync", "seek", "dup")
_CODE = (".py", ".pyc", ".so", ".js", ".mjs", ".cjs", ".rb", ".pm")
MAPPED_FILE = BlindSpot("a mapped file")
_KERNEL_LEASE = BlindSpot("a kernel lease or notice on a file (F_SETLEASE, F_NOTIFY)")
_IOCTL = BlindSpot("an ioctl that changes a file")
# These errors say that the machine has run out of something, which is no fault of the lock.
_SHORTAGES = {
    errno.ENOSPC: MAKE_ROOM,
    errno.EDQUOT: MAKE_ROOM,
    errno.EFBIG: f"A worker's file may have at most {LARGEST_FILE // 2**20} MB.",
    errno.ENFILE: "The whole machine has too many open files.",
}


def file_call(scene: Scene, task: Task, spec: Spec, entry: Entry) -> Script | None:
    sandbox, arguments, tid = scene.sandbox, entry[1:], task.tid
    files = [locate(tid, spec.files[0], arguments, {} if scene.storage else task.process.handles)]
    # Programs look at the folders above the sandbox just to resolve a path, as realpath does. For some locks those are
    # most of the system calls, so this check comes first.
    if spec.name in ONLY_LOOK and files[0].path in sandbox.ancestors and not scene.guard.files.redirects_any_path:
        return None
    if spec.files[1:]:
        files.append(locate(tid, spec.files[1], arguments))
    ruling = scene.guard.files.rule_on(tid, spec, arguments, files)
    file, path, destination = files[0], files[0].path, files[-1].path
    is_inside = sandbox.contains(path) or sandbox.contains(destination)
    if task.worker and spec.name == "open" and (is_inside or (ruling and ruling.result is None)):
        task.worker.may_have_a_related_descriptor = True
    if ruling and (ruling.result is not None or not is_inside):
        return script_for(tid, ruling, arguments)
    if is_inside:
        return _on_a_sandbox_file(scene, task, spec, entry, files, ruling)
    if path in sandbox.ancestors and spec.name in ONLY_LOOK:
        return None
    if path in RANDOM_DEVICES and task.worker:
        task.worker.may_have_a_related_descriptor = True
        if spec.kernel_name == "read":
            give_random_bytes(task, arguments[1], arguments[2])
        return None
    if path == LINE_MARKER:
        return at_a_line(scene.recorder, task)
    if path == AWAIT_MARKER:
        return at_an_await(scene.recorder, task)
    if path == "/proc" and spec.name == "listdir":  # The list has every process of the machine.
        scene.recorder.lose(task.worker)
    if path.startswith("/proc/"):
        return proc_call(scene, task, spec, arguments, path) if file.is_by_name else None
    if spec.name == "close":
        if path == TIMERFD:
            close_timerfd(scene, task, as_int(arguments[0]))
        return close_socket(scene, task, path)
    if spec.kernel_name == "getdents64" and scene.guard.files.has_moved_names_in(path):
        return list_with_moved(scene, task, arguments, path)
    if is_code := path.endswith(_CODE):
        # A program that loads code reads the clock very often, which must not look like a busy loop.
        task.reset_spin_budget()
    elif spec.name in ("open", "readlink") and task.call:
        scene.guard.files.note_look(path)
    if task.call and file.is_by_name:
        scene.guard.files.note_unrelated(entry[0], file.given, is_code=is_code)
    return None


def _on_a_sandbox_file(
    scene: Scene, task: Task, spec: Spec, entry: Entry, files: list[Located], ruling: Ruling | None
) -> Script | None:
    """A call that is no part of a lock stays out of the history."""
    sandbox, trace, arguments, file = scene.sandbox, scene.recorder.trace, entry[1:], files[0]
    # A look at one of the sandbox's own folders serves to resolve a path, unless it is a stat that follows symlinks.
    is_a_look = spec.name in ONLY_LOOK and file.path in sandbox.fixed_folders and file.is_by_name and not ruling
    if is_a_look and not (spec.name == "stat" and follows_last_link(task.tid, spec, arguments) and trace):
        has_virtual_times = spec.name == "stat" and scene.clock.files.knows(file.inode())
        return _with_virtual_times(scene.clock, task, spec, arguments, file) if has_virtual_times else None
    asking = Asking(task.tid, spec, arguments, task.process, bool(trace and not trace.is_whole))
    request = ask(asking, _as_given(file, ruling), _as_given(files[1], ruling) if files[1:] else "")
    call = FileCall(task, spec, arguments, request, file, files[-1].path, ruling, "")
    if is_a_look or (spec.name == "seek" and request.flags in (os.SEEK_SET, os.SEEK_CUR)):
        return _out_of_the_history(scene, asking, call) if trace else None
    if file.path.endswith(sqlite.INDEX_SUFFIX) and sqlite.is_upkeep_of_an_index(request, file.path):
        scene.recorder.lose(task.worker)
    elif not (is_a_log := sandbox.is_only_a_log(file.path)) or not _is_logging(request):
        if is_a_log:
            sandbox.used_logs.add(sandbox.name_of(file.path))
        return _in_the_history(scene, asking, call, entry[0])
    elif spec.name == "open" or request.handle >= 0:
        scene.recorder.note(How.ASKS, task.worker, Request("log"))
    _forget_a_closed_descriptor(asking, call)
    return ruling and script_for(task.tid, ruling, arguments)


def _forget_a_closed_descriptor(asking: Asking, call: FileCall) -> None:
    if call.request.name in ("close", "dup") and not call.request.is_opaque:
        asking.process.handles.pop(call.descriptor, None)


def _as_given(file: Located, ruling: Ruling | None) -> str:
    """Returns the path for a request, or "" for a descriptor. `..` stays in it, since it may follow a symlink."""
    if not file.is_by_name:
        return ""
    return file.given if not ruling and (".." in file.given or file.given.endswith("/")) else file.path


def copy_call(scene: Scene, task: Task, spec: Spec, entry: Entry) -> Script | None:
    """A call such as sendfile counts as a write if its destination is in the sandbox, and otherwise as a read."""
    source, destination = spec.files
    writes = scene.sandbox.contains(locate(task.tid, destination, entry[1:]).path)
    simple = replace(spec, name="write" if writes else "read", files=(destination if writes else source,))
    return file_call(scene, task, simple, entry)


def sync_call(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> None:
    if scene.storage:
        scene.storage.sync_everything()
    ptrace.skip(task.tid, 0)


def note_mapping(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> None:
    """The tracer cannot see what workers tell each other through shared memory, so that is a blind spot.

    A file that only one worker uses, such as its own semaphore, hides nothing of that kind.
    """
    assert task.worker
    file = locate(task.tid, (4, None), arguments)
    if not scene.sandbox.contains(file.path):
        return
    scene.recorder.lose(task.worker)
    if not sqlite.is_a_database_or_its_index(file.path):
        label, name = scene.recorder.label(file.inode()), scene.sandbox.name_of(file.path)
        scene.blind_spots.note_a_possible_cause(name, task.tid)
        if scene.mapped.setdefault(label, task.worker) is not task.worker:
            scene.blind_spots.note(MAPPED_FILE, name, task.tid)


def _is_logging(request: Request) -> bool:
    """Returns whether a call on a log file is ordinary logging, and not locking."""
    if request.name == "open":
        return request.flags & (os.O_ACCMODE | os.O_EXCL) == os.O_WRONLY
    return request.name in _LOGGING or (request.name == "stat" and not request.path)


def _answer_a_stat(clock: Clock, task: Task, spec: Spec, arguments: Entry, file: Located) -> int:
    """Makes a stat in the thread's place, which saves stopping the thread again to put in the virtual times.

    Returns the inode number or the negated errno, or 0 if the thread has to make the call itself.
    """
    is_a_descriptor = spec.kernel_name == "fstat" or (
        spec.kernel_name == "newfstatat" and arguments[3] == _AT_EMPTY_PATH
    )
    if spec.kernel_name == "statx" or not (file.is_absolute if file.is_by_name else is_a_descriptor):
        return 0
    follow = not file.is_by_name or follows_last_link(task.tid, spec, arguments)
    result, buffer = raw_stat(file.given or file.handle, follow=follow)
    if not result:
        ptrace.write(task.tid, arguments[spec.argument], clock.files.restamp(buffer, statx=False))
    ptrace.skip(task.tid, result)
    return result or int.from_bytes(buffer[8:16], "little")


def _stat(clock: Clock, task: Task, spec: Spec, arguments: Entry, file: Located) -> Running:
    if found := _answer_a_stat(clock, task, spec, arguments, file):
        return min(found, 0)
    if (result := (yield Step.RUN)) >= 0:
        restamp(clock, task.tid, spec, arguments)
    return result


def _with_virtual_times(clock: Clock, task: Task, spec: Spec, arguments: Entry, file: Located) -> Script:
    yield from _stat(clock, task, spec, arguments, file)


def _out_of_the_history(scene: Scene, asking: Asking, call: FileCall) -> Script:
    if call.name == "stat":
        result = yield from _stat(scene.clock, call.task, call.spec, call.arguments, call.file)
    else:
        result = yield Step.RUN
    if call.request.path or call.request.handle >= 0:
        told = answer(asking, call.request, result, scene.recorder.label)
        scene.recorder.note(How.ASKS, call.task.worker, call.request, told)


def _in_the_history(scene: Scene, asking: Asking, call: FileCall, number: int) -> Script:
    """Runs and records a system call on a file of the sandbox, and pauses or fails it if the schedule says so.

    A request for a lock that has to wait leaves the thread stopped, and is made again when the thread is woken.
    """
    task, request, sandbox, recorder = call.task, call.request, scene.sandbox, scene.recorder
    path, destination = call.file.path, call.destination
    file = sandbox.name_of(path if sandbox.contains(path) else destination)
    other = sandbox.name_of(destination) if destination != path else ""
    shown = Shown(file, other)
    if request.name == "open":
        asking.process.opening[task.tid] = request.handle
    nth, call.error = yield from recorder.before(task, request, shown)
    if not call.error and request.name in scene.always_failing and not request.unlocks:
        call.error = task.fail_with(scene.always_failing[request.name])
    paths = _real_paths(scene, call) if recorder.trace and recorder.trace.is_whole else ()
    is_a_retry, task.retrying = task.retrying is not None, None
    task.wanted_range = task.wanted_range if is_a_retry else None
    if storage := scene.storage:
        result = yield from storage.run(call, partial(_on_the_real_file, scene))
    else:
        result = yield from _on_the_real_file(scene, call)
    label = recorder.label(call.inode, new=call.is_new)
    if result >= 0 and request.path:
        sandbox.contents.in_use.update((path, destination))
    # For setxattr, ENOSPC also means that the value is too large for any disk.
    elif -result in _SHORTAGES and not (call.error or scene.shortage) and request.name != "setxattr":
        reason = f"{os.strerror(-result)}. {_SHORTAGES[-result]}"
        scene.shortage = f"the target's {request.name} of {file} really failed: {reason}"
    _forget_a_closed_descriptor(asking, call)
    asking.process.opening.pop(task.tid, None)
    if request.name == "open" and result >= 0:
        asking.process.handles[result] = OpenHandle(request.handle, request.flags, call.status)
    elif request.name == "rename":
        scene.pids.forget_paths()
    has_to_wait = result in _REFUSALS and not call.error and request.blocks
    told = Answer(WAITS) if has_to_wait else answer(asking, request, result, recorder.label)
    if has_to_wait and is_a_retry:
        recorder.note(How.ASKS_AGAIN, task.worker, request, told)
    else:
        how, shown = How.ASKS_AGAIN if is_a_retry else How.ASKS, Shown(file, other, True) if call.writes else shown
        recorder.record(
            task, request, told, shown, nth, how=how, inode=label, error=call.error, truth=call.truth, paths=paths
        )
    if request.name in TELL_MORE:
        recorder.lose(task.worker)
    if has_to_wait and (yield Step.WAIT_FOR_LOCK):
        ptrace.end_by_signal(task.tid)
    elif has_to_wait:
        task.retrying = nth
        ptrace.rewind(task.tid, number, call.arguments[0])


def _real_paths(scene: Scene, call: FileCall) -> tuple[str, ...]:
    files, tid, links = scene.guard.files, call.task.tid, list[str]()
    paths = call.file.path, call.destination
    if not (files.has_links and call.request.path) or call.ruling:
        return paths
    follows = follows_last_link(tid, call.spec, call.arguments)
    real = {path: files.resolve(tid, path, follows=follows, passed=links)[0] for path in dict.fromkeys(paths)}
    return (*(real[path] or path for path in paths), *links)


def _on_the_real_file(scene: Scene, call: FileCall) -> Running:
    """Lets the kernel run a system call on a file, or injects the error in `call.error`, and returns the result.

    A request for a lock never sleeps here. If it would have to, the result is EAGAIN.
    """
    task, spec, arguments, request, tid = call.task, call.spec, call.arguments, call.request, call.task.tid
    recorder, clock = scene.recorder, scene.clock
    is_plain = not (call.error or call.ruling or scene.storage)
    if is_plain and spec.name == "stat" and (found := _answer_a_stat(clock, task, spec, arguments, call.file)):
        call.inode = max(found, 0)
        return min(found, 0)
    handle = (
        task.process.handles.get(call.descriptor) if is_plain and not request.path and request.handle >= 0 else None
    )
    status = call.status = (handle and handle.status) or call.file.status(
        follow=spec.name in _STAMPED_THROUGH_LINKS and follows_last_link(tid, spec, arguments)
    )
    call.inode = status.st_ino if status else 0
    if status and stat.S_ISFIFO(status.st_mode):
        recorder.lose(task.worker)
    has_an_outage = task.worker and task.worker.has_an_outage and not scene.service
    if has_an_outage and needs_a_writable_disk(request, exists=status is not None):
        call.error = task.fail_with("EROFS", OUTAGE)
    if scene.mapped and scene.mapped.get(recorder.label(call.inode), task.worker) is not task.worker:
        scene.blind_spots.note(MAPPED_FILE, scene.sandbox.name_of(call.file.path), tid)
    if status and not (call.error or call.ruling) and (sure := _sure_result(clock, call, status, handle)) is not None:
        if sure:
            _note_success(scene, call, status, sure)
        return sure
    replaced = Located(call.destination, call.destination).inode() if request.name == "rename" else 0
    is_sorted = clock.is_still or (task.worker and task.worker.runs.a_race)
    if spec.kernel_name == "getdents64" and is_sorted and not call.error:
        result = yield from list_by_name(scene, task, arguments)
    elif call.error or not request.blocks:
        result = yield from _run(tid, spec, arguments, call.error, call.ruling)
    elif request.name == "flock":
        # The kernel would wake the waiters for a lock in any order. So that a schedule is repeatable, each request is
        # made non-blocking, and the waiters retry in turn.
        result = yield from run_with(tid, 1, arguments[1] | fcntl.LOCK_NB, arguments)
    else:
        result = yield from try_to_lock(scene.tracer, call)
    # A rename between two names of one file does nothing.
    if result >= 0 and not (replaced and replaced == call.inode):
        _note_success(scene, call, status, result)
        if replaced:
            clock.files.changed(replaced)
    return result


def _note_success(scene: Scene, call: FileCall, before: os.stat_result | None, result: int) -> None:
    """Notes in `call` what was created or changed, updates the file's times, and notes any blind spot."""
    task, request, name, file = call.task, call.request, call.name, call.file
    tid, clock = task.tid, scene.clock
    if name == "open" or name in MAKE_A_FILE:
        call.is_new = name != "open" or (request.creates and not call.inode) or request.opens_with(O_TMPFILE)
        if call.is_new or not before:
            call.status = Located(file.path, f"/proc/{tid}/fd/{result}" if name == "open" else file.path).status()
            call.inode = call.status.st_ino if call.status else 0
    # A chown counts as a write only if it changes the owner or group, because SQLite as root calls it at every open.
    if name == "chown" and before and (after := file.status(follow=not request.flags)):
        clock.files.changed(call.inode)
        call.writes |= (after.st_uid, after.st_gid) != (before.st_uid, before.st_gid)
    elif name != "write" or result:
        call.writes |= call.is_buffered or _keep_times(clock, call)
    if (call.is_new and not request.opens_with(O_TMPFILE)) or name in CHANGE_NAMES:
        # An open through a dangling symlink creates its file where the symlink leads.
        made = locate(tid, (0, None), (result,)).path if name == "open" else call.destination
        for path in {file.path, made} if name == "rename" else [made]:
            with suppress(OSError):
                clock.files.modified(os.stat(os.path.dirname(path)).st_ino)
    if name == "fcntl" and not request.is_about_a_lock:
        scene.blind_spots.note(_KERNEL_LEASE, scene.sandbox.name_of(file.path), tid)
    elif name == "ioctl" and call.arguments[1] & IOCTL_WRITES:
        scene.blind_spots.note(_IOCTL, scene.sandbox.name_of(file.path), tid)
    elif request.tests_a_lock:
        hide_a_foreign_pid(scene, task, call.arguments[2])
    elif name == "read" and before and call.arguments[2]:
        clock.files.was_read(before, clock.at(0, clock.now))


def _sure_result(clock: Clock, call: FileCall, status: os.stat_result, handle: OpenHandle | None) -> int | None:
    """Returns the result of a system call that is sure to succeed, and whose answer lockfuzz need not read or alter.

    Such a call can be recorded before it runs, so the tracer need not stop the thread again when the call returns.
    """
    request = call.request
    if span := request.span:
        is_sure = request.unlocks and span.whence == os.SEEK_SET and 0 <= span.start | span.length < 2**62
    elif request.name == "stat":
        is_sure = not (clock.is_still or clock.files.knows(status.st_ino) or stat.S_ISLNK(status.st_mode))
    elif call.spec.kernel_name == "pwrite64" and handle and handle.is_plainly_writable:
        # If so small a file does not fit, the disk is all but full, which `Sandbox.check_room` notices.
        is_small = 0 <= request.offset < request.offset + call.arguments[2] <= LARGEST_CONTENT
        return call.arguments[2] if is_small and stat.S_ISREG(status.st_mode) else None
    else:
        is_sure = request.name == "close" or (request.name == "flock" and request.flags == fcntl.LOCK_UN)
    return 0 if is_sure else None


def _run(tid: int, spec: Spec, arguments: Entry, error: str, moved: Ruling | None) -> Running:
    # An NFS request that is sent twice runs once here. The NFS model then gives it the error of a second run.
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


def _write_half(tid: int, spec: Spec, arguments: Entry) -> Running:
    # This argument counts the bytes to write, or the buffers of a vectored write.
    count_at = spec.argument if spec.argument >= 0 else 2
    if spec.argument >= 0 or arguments[count_at] != 1:
        return (yield from run_with(tid, count_at, (arguments[count_at] + 1) // 2, arguments))
    start, length = ptrace.read_pair(tid, arguments[1])
    ptrace.write(tid, arguments[1], struct.pack("qq", start, (length + 1) // 2))
    result = yield Step.RUN
    ptrace.write(tid, arguments[1], struct.pack("qq", start, length))
    return result


def _keep_times(clock: Clock, call: FileCall) -> bool:
    """Makes the file times that a call sets or reads follow the virtual clock. Returns whether it changed the file."""
    name, inode = call.name, call.inode
    if name == "stat":
        restamp(clock, call.task.tid, call.spec, call.arguments)
        return False
    if call.is_new:
        clock.files.created(inode)
    elif call.request.times == (KEPT, KEPT):
        return False
    elif name == "utime":
        clock.files.set_times(inode, call.request.times)
    elif name in CHANGE_CONTENT or call.request.empties:
        clock.files.modified(inode)
    elif name in CHANGE_NAMES or name in CHANGE_ATTRIBUTES:
        clock.files.changed(inode)
    else:
        return False
    return True
