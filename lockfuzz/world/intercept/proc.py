"""Handles looks at /proc: who answers to a PID, and the times that the kernel shows there."""

import errno
import re
from collections.abc import Generator

from lockfuzz.data.target import PROBES
from lockfuzz.world.clock import STAT_BYTES, Clock
from lockfuzz.world.confinement.ruling import on_another_path, run_as_ruled
from lockfuzz.world.intercept.host_identity import about_the_machine
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.paths import Located
from lockfuzz.world.recorder import Recorder, outcome
from lockfuzz.world.tasks import Entry, Script, Step, Task

_OF_A_PROCESS = re.compile(r"/proc/(\d+|self|thread-self)(?=/|$)")
_STATUS_LINE = re.compile(r"(/task/\d+)?/stat")
_LISTS_OF_LOCKS = ("/proc/locks", "/proc/net/unix", "/proc/net/tcp", "/proc/net/tcp6")
_PRIVATE = re.compile(r"/(fd|fdinfo|exe|cwd|root|environ|maps|ns)(/|$)")  # to the process's own user
_START_TIME = 19  # among the fields after a process's name
_LONGEST_REST = 200


def proc_call(recorder: Recorder, task: Task, spec: Spec, arguments: Entry, path: str) -> Script | None:
    if path in _LISTS_OF_LOCKS:
        return recorder.as_point(task, spec.name, path)
    assert task.worker
    if spec.name == "open" and (text := about_the_machine(recorder, task.worker, path)):
        return _unrecorded(task, spec, arguments, recorder.sandbox.stand_in_file(text))
    if not (found := _OF_A_PROCESS.match(path)):
        return None
    meant, rest = int(found[1]) if found[1].isdecimal() else task.pid, path[found.end() :]
    pid = recorder.real_pid(task, meant) if found[1].isdecimal() else task.pid
    if found[1].isdecimal() and recorder.owner_of(pid):
        return _about_process(recorder, task, spec, arguments, pid, rest, meant)
    # No pause point: a scan of /proc meets other processes on every machine, and a schedule must repeat.
    shown_pid = task.worker.shown_pid if pid == task.worker.pid else 0
    if copy := _stand_in(recorder, spec, pid, rest, shown_pid):
        return _unrecorded(task, spec, arguments, copy)
    return None


def _stand_in(recorder: Recorder, spec: Spec, pid: int, rest: str, shown_pid: int) -> str:
    """A file to use in the place of this one of the process, if the kernel's would give it away."""
    owner = recorder.owner_of(pid)
    if rest == "/ns/pid" and owner and owner.container:
        return recorder.sandbox.stand_in_link(owner.container.namespace)
    if spec.name != "open":
        return ""
    if rest == "/cmdline" and recorder.argv and owner and owner.pid == pid and owner.status is None:
        return recorder.sandbox.stand_in_file("".join(f"{word}\0" for word in recorder.argv))
    return _with_start_time(recorder, pid, rest, shown_pid)


def restamp(clock: Clock, tid: int, spec: Spec, arguments: Entry) -> None:
    """Put the workers' times into what a `stat` has returned."""
    buffer = ptrace.read(tid, arguments[spec.argument], STAT_BYTES)
    if len(buffer) == STAT_BYTES:
        ptrace.write(tid, arguments[spec.argument], clock.restamp(buffer, statx=spec.kernel_name == "statx"))


def reads_own_start(pid: int, path: str) -> bool:
    found = _OF_A_PROCESS.match(path)
    return found is not None and found[1] in ("self", "thread-self", str(pid)) and path[found.end() :] == "/stat"


def _about_process(
    recorder: Recorder, task: Task, spec: Spec, arguments: Entry, pid: int, rest: str, meant: int
) -> Script:
    """`meant` is the number that the worker used for the process."""
    file = f"/proc/{recorder.name_of_process(pid)}{rest}"
    if recorder.owner_of(pid) is not task.worker:
        recorder.uses.add(PROBES)
    nth, error = yield from recorder.before(task, spec.name, file)
    real = recorder.stand_ins.get(pid, pid)
    copy = _stand_in(recorder, spec, real, rest, meant)
    if error:
        ptrace.skip(task.tid, result := -getattr(errno, error))
    elif not recorder.can_see(task, pid):
        ptrace.skip(task.tid, result := -errno.ENOENT)
    elif _PRIVATE.match(rest) and recorder.is_another_users(task, pid):
        ptrace.skip(task.tid, result := -errno.EACCES)
    elif copy or real != meant:
        result = yield from _run_on(task, spec, arguments, copy or f"/proc/{real}{rest[:_LONGEST_REST]}")
    else:
        result = yield Step.RUN
    if spec.name == "stat" and not rest and result >= 0 and real in recorder.clock.process_starts:
        folder = f"/proc/{real}"  # its times are taken for the process's start
        recorder.clock.created(Located(folder, folder).inode(), recorder.clock.process_starts[real])
        restamp(recorder.clock, task.tid, spec, arguments)
    recorder.record(task, spec.name, file, outcome(result), nth, error=error)


def _with_start_time(recorder: Recorder, pid: int, rest: str, shown_pid: int = 0) -> str:
    """A file like the process's `stat`, with its start by the workers' clock. None for any other file."""
    started = recorder.clock.process_starts.get(pid)
    if started is None or not _STATUS_LINE.fullmatch(rest) or not (line := procfs.read(f"/proc/{pid}{rest}")):
        return ""
    name, _, others = line.rpartition(") ")
    if shown_pid and rest == "/stat":
        name = f"{shown_pid} {name.partition(' ')[2]}"
    values = others.split(" ")
    values[_START_TIME] = str(recorder.clock.ticks_since_boot(started))
    if values[0] == "t":  # that we have stopped it is our own affair
        values[0] = "T" if recorder.is_stopped_by_signal(pid) else "S"
    return recorder.sandbox.stand_in_file(f"{name}) {' '.join(values)}")


def _run_on(task: Task, spec: Spec, arguments: Entry, path: str) -> Generator[Step, int, int]:
    """Run the system call on another path."""
    return (yield from run_as_ruled(task.tid, on_another_path(spec, path), arguments))


def _unrecorded(task: Task, spec: Spec, arguments: Entry, path: str) -> Script:
    yield from _run_on(task, spec, arguments, path)
