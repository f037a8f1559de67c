"""Follows what a worker's processes keep to themselves: their descriptors, their umask and their random numbers.

None of this is shared, but it decides what a request means, and whether it is the same in the next run.
"""

import os
from random import Random

from lockfuzz.data.exchange import Request
from lockfuzz.world.kernel import ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.record.pids import Pids
from lockfuzz.world.record.recorder import Recorder
from lockfuzz.world.record.trace import How
from lockfuzz.world.state.tasks import Entry, Process, Script, Step, Task, Worker

RANDOM_DEVICES = ("/dev/urandom", "/dev/random")
_MOST_RANDOM_BYTES = 2**25 - 1  # As in the kernel, a call that asks for more gets only this many.
_AT_RANDOM, _BYTES_AT_RANDOM = 25, 16
_UMASK = os.umask(0o077)
os.umask(_UMASK)


class Processes:
    """Hears from the tracer of each fork, exec and exit."""

    def __init__(self, recorder: Recorder, pids: Pids) -> None:
        self._recorder, self._pids = recorder, pids

    def begin(self, worker: Worker, pid: int, parent: Process | None = None) -> None:
        process = worker.processes[pid] = Process(worker.processes_begun, _UMASK, worker.processes)
        worker.processes_begun += 1
        if parent:
            process.umask, process.handles = parent.umask, dict(parent.handles)
        request = Request("begin", data=str(pid), process=parent.number if parent else 0)
        self._recorder.note(How.ASKS if parent else How.BORN, worker, request, cause=worker.seed)

    def forked(self, parent: Task, pid: int) -> None:
        assert parent.worker
        self._pids.note_start(pid)
        self.begin(parent.worker, pid, parent.process)

    def executed(self, task: Task) -> None:
        """Notes the descriptors that an exec has closed, and seeds the random bytes that it gives the new program."""
        assert task.worker
        _note_the_closed(self._recorder, task)
        if task.worker.seed and (entry := ptrace.auxiliary_entry(task.tid, _AT_RANDOM)):
            ptrace.write(task.tid, ptrace.read_pair(task.tid, entry)[1], random_bytes(task.worker, _BYTES_AT_RANDOM))

    def exited(self, task: Task) -> None:
        assert task.worker
        if process := task.worker.processes.pop(task.pid, None):
            self._recorder.note(How.ASKS, task.worker, Request("exit", process=process.number))


def _note_the_closed(recorder: Recorder, task: Task) -> None:
    process = task.process
    for descriptor in [each for each in process.handles if not os.path.lexists(f"/proc/{task.tid}/fd/{each}")]:
        request = Request("close", handle=process.handles.pop(descriptor).number, process=process.number)
        recorder.note(How.ASKS, task.worker, request)


def _closing_a_range(recorder: Recorder, task: Task) -> Script:
    yield Step.RUN
    _note_the_closed(recorder, task)


def random_bytes(worker: Worker, size: int) -> bytes:
    worker.random = worker.random or Random(worker.seed)
    return worker.random.randbytes(size)


def give_random_bytes(task: Task, address: int, size: int) -> None:
    """Answers a request for random bytes from the worker's own stream, unless it is to get real ones."""
    if task.worker and task.worker.seed and size >= 0:
        ptrace.write(task.tid, address, data := random_bytes(task.worker, min(size, _MOST_RANDOM_BYTES)))
        ptrace.skip(task.tid, len(data))


def own_call(recorder: Recorder, task: Task, spec: Spec, arguments: Entry) -> Script | None:
    """Handles getrandom, umask, close_range, and a dup or fcntl that gives an open file one more descriptor."""
    if spec.name == "getrandom":
        give_random_bytes(task, arguments[0], arguments[1])
    elif spec.name == "umask":
        task.process.umask = arguments[0] & 0o777
    elif spec.name == "close_range":
        return _closing_a_range(recorder, task) if task.process.handles else None
    elif as_int(arguments[0]) in task.process.handles:
        return duplicating(recorder, task, as_int(arguments[0]), None)
    return None


def duplicating(recorder: Recorder, task: Task, old: int, new: int | None, first: Script | None = None) -> Script:
    """Gives the descriptor `new` the handle of `old`. If `new` is None, the kernel chooses it.

    `first` handles the closing of the file that had the descriptor `new`.
    """
    process, handle = task.process, task.process.handles[old]
    yield from first or ()
    if new is None:
        new = yield Step.RUN
    if new >= 0 and new != old:
        process.handles[new] = handle
        recorder.note(How.ASKS, task.worker, Request("share", handle=handle.number, process=process.number))
