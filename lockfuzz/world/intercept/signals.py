"""Handles the system calls that name a process, such as kill. No signal reaches a process outside the run."""

import errno
import signal

from lockfuzz.data.exchange import Request, outcome
from lockfuzz.data.target import PROBES, SIGNALS
from lockfuzz.world.confinement.processes import Aim, rule_on_a_change_of
from lockfuzz.world.confinement.ruling import Ruling, script_for
from lockfuzz.world.confinement.signals import addressee_in, answer_for_an_outside_process, signal_in
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.record.trace import Shown
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Entry, Script, Step, Task, Worker, run_with

# These calls signal a single thread. Each is mapped to the position of the argument that names the thread.
_TO_A_THREAD = {"tkill": 0, "tgkill": 1, "rt_tgsigqueueinfo": 1}


def _reached(scene: Scene, pid: int) -> list[Task]:
    """Returns the threads that a signal to `pid` is for. A negative one names a group, and each worker leads one."""
    if pid < -1:
        leader = scene.tracer.tasks.get(-pid)
        owner = leader.worker if leader else scene.pids.workers.get(-pid)
        return list(owner.tasks.values()) if owner else []
    task = scene.tracer.tasks.get(pid)
    return [each for each in task.worker.tasks.values() if each.pid == task.pid] if task and task.worker else []


def change_a_process(worker: Worker | None, task: Task, aim: Aim, arguments: Entry) -> Script:
    """Runs or refuses a call such as setpriority. A worker in a container names itself by the PID that it is shown."""
    if worker and aim.pid and aim.pid == worker.shown_pid and aim.position is not None:
        return script_for(task.tid, Ruling(arguments=((aim.position, worker.pid or task.pid),)), arguments)
    return script_for(task.tid, rule_on_a_change_of(aim.pid), arguments)


def note_a_handler(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> None:
    address = arguments[spec.argument]  # Of the new `struct sigaction` for SIGTERM, whose first field is the handler.
    if address and ptrace.read_pair(task.tid, address)[0] != signal.SIG_DFL:
        scene.uses.add(SIGNALS)


def process_call(scene: Scene, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Runs or answers a call that signals or probes a process. A call about another process is a pause point."""
    tracer, pids = scene.tracer, scene.pids
    pid, number = addressee_in(task.tid, task.pid, spec, arguments), signal_in(spec, arguments)
    given_pid, pid = pid, pids.real_pid(task, pid)
    about_itself = pid in (0, task.pid, task.tid)
    owner = pids.owner_of(abs(pid))
    if owner is not task.worker and not about_itself:
        scene.uses.add(PROBES)
    whom, nth, error = pids.whom(pid), 0, ""
    request = Request(spec.name, data=str(given_pid), flags=number, process=task.process.number)
    shown = Shown("", str(whom))
    # If the target is a command, only the processes that the worker starts belong to the lock.
    is_own_code = task.worker is not None and task.worker.runs.a_command and task.pid == task.worker.pid
    if not (about_itself or is_own_code):
        nth, error = yield from scene.recorder.before(task, request, shown)
    reached = _reached(scene, pid) if number else []
    if error:
        ptrace.skip(task.tid, result := -getattr(errno, error))
    elif not pids.can_see(task, abs(pid)):
        ptrace.skip(task.tid, result := -errno.ESRCH)
    elif spec.argument >= 0 and pids.is_another_users(task, abs(pid)):
        ptrace.skip(task.tid, result := -errno.EPERM)
    elif number and not reached and owner and procfs.activity(pids.stand_ins.get(pid, abs(pid)))[0] == "Z":
        ptrace.skip(task.tid, result := 0)  # The process is a zombie, and signalling a zombie succeeds.
    elif number and not reached:
        ptrace.skip(task.tid, result := answer_for_an_outside_process(pids.stand_ins.get(pid, pid)))
    elif pid in pids.stand_ins:
        result = yield from run_with(task.tid, 0, pids.stand_ins[pid], arguments)
    else:
        for other in reached:
            if other.worker and other.worker is not task.worker:
                other.worker.death_is_expected = True
                scene.recorder.lose(other.worker)
        if pid == given_pid:
            result = yield Step.RUN
        else:
            result = yield from run_with(task.tid, 0, pid, arguments)
        to_one_thread = spec.name in _TO_A_THREAD and number not in (signal.SIGKILL, signal.SIGCONT)
        tids = [as_int(arguments[_TO_A_THREAD[spec.name]])] if to_one_thread else [each.tid for each in reached]
        tracer.deliver([each for each in reached if each.tid in tids], number)
    if not (about_itself or is_own_code):
        scene.recorder.record(task, request, outcome(result), shown, nth, error=error, whom=whom)
        if spec.name == "pidfd_open":
            scene.recorder.lose(task.worker)
