"""Handles a worker's system calls on files in /proc, so that they show the simulated PIDs and start times."""

import errno
import os
import re

from lockfuzz.data.exchange import Answer, Request, as_text, outcome
from lockfuzz.data.target import PROBES
from lockfuzz.world.confinement.ruling import on_another_path, run_as_ruled, script_for
from lockfuzz.world.intercept.identity import about_the_machine, stand_in_file
from lockfuzz.world.intercept.times import ticks_since_boot
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.paths import Located
from lockfuzz.world.state.tasks import Entry, Script, Step, Task
from lockfuzz.world.time.clock import Clock
from lockfuzz.world.time.file_times import STAT_BYTES

_OF_A_PROCESS = re.compile(r"/proc/(\d+|self|thread-self)(?=/|$)")
_STATUS_LINE = re.compile(r"(/task/\d+)?/stat")
_LISTS_OF_LOCKS = ("/proc/locks", "/proc/net/unix", "/proc/net/tcp", "/proc/net/tcp6")
# Only a process's own user may look at these entries of its folder in /proc.
_PRIVATE = re.compile(r"/(fd|fdinfo|exe|cwd|root|environ|maps|ns)(/|$)")
_START_TIME = 19  # Its index among the fields that follow the name in /proc/PID/stat.
# When the PID in a path /proc/PID/... is replaced with the real one, the rest is cut to this many characters.
_LONGEST_REST = 200


def proc_call(scene: Scene, task: Task, spec: Spec, arguments: Entry, path: str) -> Script | None:
    if path in _LISTS_OF_LOCKS:
        return scene.recorder.as_point(task, spec.name, Shown(path))
    assert task.worker
    if spec.name == "open" and (text := about_the_machine(scene, task.worker, path)):
        scene.clock.wall_readings += 1
        return script_for(task.tid, on_another_path(task.tid, spec, arguments, stand_in_file(scene, text)), arguments)
    if not (found := _OF_A_PROCESS.match(path)):
        return None
    given_pid, rest = int(found[1]) if found[1].isdecimal() else task.pid, path[found.end() :]
    pid = scene.pids.real_pid(task, given_pid) if found[1].isdecimal() else task.pid
    if found[1].isdecimal() and scene.pids.owner_of(pid):
        return _about_process(scene, task, spec, arguments, pid, rest, given_pid)
    # A worker is never paused at a read of /proc/self, or of the entry of a process that lockfuzz did not start. A scan
    # of /proc finds different processes on every machine, so such pauses would not be repeatable.
    shown_pid = task.worker.shown_pid if pid == task.worker.pid else 0
    if copy := _stand_in(scene, spec, pid, rest, shown_pid):
        scene.clock.wall_readings += 1  # A process's start time tells the time.
        return script_for(task.tid, on_another_path(task.tid, spec, arguments, copy), arguments)
    return None


def _stand_in(scene: Scene, spec: Spec, pid: int, rest: str, shown_pid: int) -> str:
    """Returns the path of a substitute for the file `rest` under /proc/PID, or "" if the real file will do."""
    owner = scene.pids.owner_of(pid)
    if rest == "/ns/pid" and owner and owner.container:
        # The link and its file stay for the whole schedule, because a lock may compare their inodes.
        link = f"{scene.sandbox.pipes}/link to {owner.container.namespace}"
        if not os.path.lexists(link):
            os.close(os.open(f"{scene.sandbox.pipes}/{owner.container.namespace}", os.O_CREAT, 0o600))
            os.symlink(owner.container.namespace, link)
        return link
    if spec.name != "open":
        return ""
    if rest == "/cmdline" and scene.argv and owner and owner.pid == pid and owner.status is None:
        return stand_in_file(scene, "".join(f"{word}\0" for word in scene.argv))
    return _with_start_time(scene, pid, rest, shown_pid)


def restamp(clock: Clock, tid: int, spec: Spec, arguments: Entry) -> None:
    buffer = ptrace.read(tid, arguments[spec.argument], STAT_BYTES)
    if len(buffer) == STAT_BYTES:
        ptrace.write(tid, arguments[spec.argument], clock.files.restamp(buffer, statx=spec.kernel_name == "statx"))


def reads_own_start(pid: int, path: str) -> bool:
    found = _OF_A_PROCESS.match(path)
    return found is not None and found[1] in ("self", "thread-self", str(pid)) and path[found.end() :] == "/stat"


def _about_process(
    scene: Scene, task: Task, spec: Spec, arguments: Entry, pid: int, rest: str, given_pid: int
) -> Script:
    """Runs and records a call on the file `rest` under /proc/PID. The worker knows the real `pid` as `given_pid`."""
    pids, whom = scene.pids, scene.pids.whom(pid)
    request = Request(spec.name, as_text(f"/proc/{given_pid}{rest}"), process=task.process.number)
    shown = Shown(f"/proc/{whom}{rest}")
    if pids.owner_of(pid) is not task.worker:
        scene.uses.add(PROBES)
    nth, error = yield from scene.recorder.before(task, request, shown)
    real = pids.stand_ins.get(pid, pid)
    copy = _stand_in(scene, spec, real, rest, given_pid)
    if error:
        ptrace.skip(task.tid, result := -getattr(errno, error))
    elif not pids.can_see(task, pid):
        ptrace.skip(task.tid, result := -errno.ENOENT)
    elif _PRIVATE.match(rest) and pids.is_another_users(task, pid):
        ptrace.skip(task.tid, result := -errno.EACCES)
    elif copy or real != given_pid:
        ruling = on_another_path(task.tid, spec, arguments, copy or f"/proc/{real}{rest[:_LONGEST_REST]}")
        result = yield from run_as_ruled(task.tid, ruling, arguments)
    else:
        result = yield Step.RUN
    started = pids.starts.get(real) if result >= 0 else None
    if spec.name == "stat" and not rest and started is not None:
        folder = f"/proc/{real}"  # Programs take the times of this folder for the start time of the process.
        scene.clock.files.created(Located(folder, folder).inode(), scene.clock.at(0, started))
        restamp(scene.clock, task.tid, spec, arguments)
    answer = outcome(result)
    if rest in ("", "/stat") and started is not None:
        answer = Answer(value=scene.clock.at(0, started))
    scene.recorder.record(task, request, answer, shown, nth, error=error, whom=whom)


def _with_start_time(scene: Scene, pid: int, rest: str, shown_pid: int) -> str:
    """Returns the path of a copy of /proc/PID/stat with the virtual start time, or "" for any other file."""
    started = scene.pids.starts.get(pid)
    if started is None or not _STATUS_LINE.fullmatch(rest) or not (line := procfs.read(f"/proc/{pid}{rest}")):
        return ""
    name, _, others = line.rpartition(") ")
    if shown_pid and rest == "/stat":
        name = f"{shown_pid} {name.partition(' ')[2]}"
    values = others.split(" ")
    values[_START_TIME] = str(ticks_since_boot(scene.clock, started))
    if values[0] == "t":  # The state "t" would reveal to the lock that a tracer has stopped the process.
        values[0] = "T" if scene.pids.is_stopped_by_signal(pid) else "S"
    return stand_in_file(scene, f"{name}) {' '.join(values)}")
