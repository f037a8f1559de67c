"""Handles a worker's system calls on files in /proc, so that they show the simulated PIDs and start times."""

import errno
import re
from collections.abc import Generator

from lockfuzz.data.exchange import Answer, Request, as_text, outcome
from lockfuzz.data.target import PROBES
from lockfuzz.world.clock import STAT_BYTES, Clock
from lockfuzz.world.confinement.ruling import on_another_path, run_as_ruled
from lockfuzz.world.intercept.host_identity import about_the_machine
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.paths import Located
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, Script, Step, Task
from lockfuzz.world.trace import Shown

_OF_A_PROCESS = re.compile(r"/proc/(\d+|self|thread-self)(?=/|$)")
_STATUS_LINE = re.compile(r"(/task/\d+)?/stat")
_LISTS_OF_LOCKS = ("/proc/locks", "/proc/net/unix", "/proc/net/tcp", "/proc/net/tcp6")
# Only a process's own user may look at these entries of its folder in /proc.
_PRIVATE = re.compile(r"/(fd|fdinfo|exe|cwd|root|environ|maps|ns)(/|$)")
_START_TIME = 19  # This is the index of the start time among the fields that follow the name in /proc/PID/stat.
# When the PID in a path /proc/PID/... is replaced with the real one, the rest is cut to this many characters.
_LONGEST_REST = 200


def proc_call(recorder: Recorder, task: Task, spec: Spec, arguments: Entry, path: str) -> Script | None:
    """Returns the handler for a system call on a path in /proc, or None if the call is to run as it is."""
    if path in _LISTS_OF_LOCKS:
        return recorder.as_point(task, spec.name, Shown(path))
    assert task.worker
    if spec.name == "open" and (text := about_the_machine(recorder, task.worker, path)):
        recorder.clock.note_a_reading()
        return _unrecorded(task, spec, arguments, recorder.sandbox.stand_in_file(text))
    if not (found := _OF_A_PROCESS.match(path)):
        return None
    given_pid, rest = int(found[1]) if found[1].isdecimal() else task.pid, path[found.end() :]
    pid = recorder.real_pid(task, given_pid) if found[1].isdecimal() else task.pid
    if found[1].isdecimal() and recorder.owner_of(pid):
        return _about_process(recorder, task, spec, arguments, pid, rest, given_pid)
    # A worker is never paused at a read of /proc/self, or of the entry of a process that lockfuzz did not start. A scan
    # of /proc finds different processes on every machine, so such pauses would not be repeatable.
    shown_pid = task.worker.shown_pid if pid == task.worker.pid else 0
    if copy := _stand_in(recorder, spec, pid, rest, shown_pid):
        recorder.clock.note_a_reading()  # A process's start time tells the time.
        return _unrecorded(task, spec, arguments, copy)
    return None


def _stand_in(recorder: Recorder, spec: Spec, pid: int, rest: str, shown_pid: int) -> str:
    """Returns the path of a substitute for a file under /proc/PID, or "" if the real file will do.

    `rest` is the part of the path after /proc/PID. lockfuzz simulates a process's PID namespace, command line, PID and
    start time, and a substitute is needed where the real file would reveal the true ones.
    """
    owner = recorder.owner_of(pid)
    if rest == "/ns/pid" and owner and owner.container:
        return recorder.sandbox.stand_in_link(owner.container.namespace)
    if spec.name != "open":
        return ""
    if rest == "/cmdline" and recorder.argv and owner and owner.pid == pid and owner.status is None:
        return recorder.sandbox.stand_in_file("".join(f"{word}\0" for word in recorder.argv))
    return _with_start_time(recorder, pid, rest, shown_pid)


def restamp(clock: Clock, tid: int, spec: Spec, arguments: Entry) -> None:
    """Rewrites the file times in the result of a stat call that has just returned, to match the virtual clock."""
    buffer = ptrace.read(tid, arguments[spec.argument], STAT_BYTES)
    if len(buffer) == STAT_BYTES:
        ptrace.write(tid, arguments[spec.argument], clock.restamp(buffer, statx=spec.kernel_name == "statx"))


def reads_own_start(pid: int, path: str) -> bool:
    """Returns whether `path` is the `stat` file of process `pid` in /proc, which has the process's start time."""
    found = _OF_A_PROCESS.match(path)
    return found is not None and found[1] in ("self", "thread-self", str(pid)) and path[found.end() :] == "/stat"


def _about_process(
    recorder: Recorder, task: Task, spec: Spec, arguments: Entry, pid: int, rest: str, given_pid: int
) -> Script:
    """Runs and records a call on the /proc folder of one of the run's processes, as a pause point.

    `given_pid` is the PID in the path that the worker gave, and `pid` is the real PID that it stands for. `rest` is the
    part of the path after /proc/PID.
    """
    whom = recorder.whom(pid)
    request = Request(spec.name, as_text(f"/proc/{given_pid}{rest}"), process=task.process.number)
    shown = Shown(f"/proc/{whom}{rest}")
    if recorder.owner_of(pid) is not task.worker:
        recorder.uses.add(PROBES)
    nth, error = yield from recorder.before(task, request, shown)
    real = recorder.stand_ins.get(pid, pid)
    copy = _stand_in(recorder, spec, real, rest, given_pid)
    if error:
        ptrace.skip(task.tid, result := -getattr(errno, error))
    elif not recorder.can_see(task, pid):
        ptrace.skip(task.tid, result := -errno.ENOENT)
    elif _PRIVATE.match(rest) and recorder.is_another_users(task, pid):
        ptrace.skip(task.tid, result := -errno.EACCES)
    elif copy or real != given_pid:
        result = yield from _run_on(task, spec, arguments, copy or f"/proc/{real}{rest[:_LONGEST_REST]}")
    else:
        result = yield Step.RUN
    if spec.name == "stat" and not rest and result >= 0 and real in recorder.clock.process_starts:
        folder = f"/proc/{real}"  # Programs take the times of this folder for the start time of the process.
        recorder.clock.created(Located(folder, folder).inode(), recorder.clock.process_starts[real])
        restamp(recorder.clock, task.tid, spec, arguments)
    answer = outcome(result)
    if result >= 0 and rest in ("", "/stat") and real in recorder.clock.process_starts:
        answer = Answer(value=recorder.clock.at(0, recorder.clock.process_starts[real]))
    recorder.record(task, request, answer, shown, nth, error=error, whom=whom)


def _with_start_time(recorder: Recorder, pid: int, rest: str, shown_pid: int = 0) -> str:
    """Returns the path of a copy of /proc/PID/stat in which the process's start time follows the virtual clock.

    `rest` is the part of the requested path after /proc/PID. Returns "" if it names any other file, or if the start
    time is not known.
    """
    started = recorder.clock.process_starts.get(pid)
    if started is None or not _STATUS_LINE.fullmatch(rest) or not (line := procfs.read(f"/proc/{pid}{rest}")):
        return ""
    name, _, others = line.rpartition(") ")
    if shown_pid and rest == "/stat":
        name = f"{shown_pid} {name.partition(' ')[2]}"
    values = others.split(" ")
    values[_START_TIME] = str(recorder.clock.ticks_since_boot(started))
    if values[0] == "t":  # The state "t" would reveal to the lock that a tracer has stopped the process.
        values[0] = "T" if recorder.is_stopped_by_signal(pid) else "S"
    return recorder.sandbox.stand_in_file(f"{name}) {' '.join(values)}")


def _run_on(task: Task, spec: Spec, arguments: Entry, path: str) -> Generator[Step, int, int]:
    """Runs the system call on `path` instead of the path that it was given, and returns its result."""
    return (yield from run_as_ruled(task.tid, on_another_path(task.tid, spec, arguments, path), arguments))


def _unrecorded(task: Task, spec: Spec, arguments: Entry, path: str) -> Script:
    yield from _run_on(task, spec, arguments, path)
