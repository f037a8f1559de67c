"""Answers getpid and uname for a worker in a container, and lets the start of a thread be paused or failed."""

import errno

from lockfuzz.data.exchange import Answer, Request
from lockfuzz.data.target import IDENTITY
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.seccomp import CLONE_THREAD
from lockfuzz.world.kernel.syscalls import Spec
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Entry, Script, Step, Task, Worker
from lockfuzz.world.trace import Shown

_NODE_NAME = 65  # This is both the offset and the length of the host name in a struct utsname.


def identity_call(recorder: Recorder, worker: Worker, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Answers getpid or uname with the simulated PID or host name, if the worker has one.

    `worker` is passed separately because `task.worker` is still None while the thread imports the target.
    """
    is_importing = task.worker is None
    if task.call or is_importing:
        recorder.uses.add(IDENTITY)
    worker.has_asked_in_its_import |= is_importing
    if spec.name == "getpid":
        if (is_importing or task.pid == worker.pid) and worker.shown_pid:
            ptrace.skip(task.tid, worker.shown_pid)
    elif worker.container and worker.container.host_name and (yield Step.RUN) == 0:
        ptrace.write(task.tid, arguments[0] + _NODE_NAME, worker.container.host_name.encode().ljust(_NODE_NAME, b"\0"))


def clone_call(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script:
    """Lets the schedule pause a worker just before it starts a thread, or make the start fail.

    This applies only to the worker's own Python process. When the target is an external program, the threads that its
    language runtime starts are no part of the lock, and are left alone.
    """
    flags = arguments[0] if spec.name == "clone" else ptrace.read_pair(task.tid, arguments[0])[0]
    worker = task.worker
    if not (flags & CLONE_THREAD and task.call and worker and task.pid == worker.pid) or worker.is_a_driver:
        return
    request, shown = Request("thread"), Shown("")
    nth, error = yield from recorder.before(task, request, shown)
    if error:
        ptrace.skip(task.tid, -getattr(errno, error))
    recorder.record(task, request, Answer(error), shown, nth, error=error)
