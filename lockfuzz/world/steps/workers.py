"""Starts one schedule's workers, gives them orders, and ends them."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from lockfuzz.data.history import Action
from lockfuzz.data.target import SIGNALS
from lockfuzz.world.kernel import procfs
from lockfuzz.world.launch.launcher import Greeting
from lockfuzz.world.record.processes import Processes
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.channel import AnyChannel, Channel
from lockfuzz.world.state.containers import KINDS, PidNamespace
from lockfuzz.world.state.tasks import Runs, Worker, WorkerThread
from lockfuzz.world.steps.pacer import Pacer
from lockfuzz.world.steps.reaper import Reaper
from lockfuzz.world.steps.replies import Replies
from lockfuzz.world.steps.waker import Waker

# A new worker has its three standard streams, its channel, and the file for its stack traces.
_DESCRIPTORS_AT_THE_START = 5
# The worker that runs `verify` or `observe`. It takes no number from the others, whose random bytes would then depend
# on how often it has run.
VERIFIER, _NUMBER_OF_THE_VERIFIER = "verify", 999
_SECONDS_TO_OBEY = 30


class Births(NamedTuple):
    """How the workers of one schedule are started."""

    start: Callable[[bool, Worker], tuple[AnyChannel, Greeting]]  # It is told whether the worker runs the second lock.
    seeds: int | None  # A worker's seed is its number plus this. With None, workers get real random bytes.
    keep_real_times: bool  # If true, a worker is shown the real time at which its process started.


class Workers:
    def __init__(self, scene: Scene, pacer: Pacer, waker: Waker, replies: Replies, births: Births) -> None:
        self._scene, self._pacer, self._replies, self._births = scene, pacer, replies, births
        self._waker, self._roster, self.living = waker, pacer.roster, pacer.roster.living
        self.are_machines = False  # If true, each new worker gets a simulated machine of its own.
        self.reaper = Reaper(pacer, replies)
        self.processes = Processes(scene.recorder, scene.pids)
        self._started = 0
        pacer.on_readable, pacer.on_hang = self._receive, self.reaper.kill_a_hung_worker

    def _number(self, worker: Worker) -> Worker:
        self._started += worker.name != VERIFIER
        worker.number = _NUMBER_OF_THE_VERIFIER if worker.name == VERIFIER else self._started
        worker.seed = 0 if self._births.seeds is None else self._births.seeds + worker.number
        return worker

    def start(self, first: Action) -> Worker:
        """Starts a worker, given its first action. The worker gets a simulated container if the action asks for one."""
        scene = self._scene
        earlier = list(scene.pids.workers.values())
        worker = self._number(Worker(first.worker, scene.sandbox.locks))
        number = len(earlier) + 1
        if first.container or self.are_machines:
            kind = KINDS[first.container or "own name"]
            prefix = "machine" if self.are_machines else "container"
            name = f"{prefix}-{number}" if kind.has_own_name else ""
            worker.container = PidNamespace(number, name, self.are_machines)
            # The PID most worth reusing is the holder's, then the latest former holder's, then the latest worker's.
            before = max(reversed(earlier), key=lambda each: (each.holds, each.has_held), default=None)
            if kind.reuses_a_pid and before:
                worker.shown_pid = before.shown_pid or before.pid
        worker.has_another_identity = bool(worker.container or scene.clock.boots)
        scene.starting_worker = worker if worker.has_another_identity else None
        scene.clock.allow_readings()
        channel, greeting = self._births.start(first.beside, worker)
        scene.starting_worker = None
        self._register(self._add_thread(worker, 0, channel), greeting)
        scene.recorder.note_rests()
        return worker

    def thread(self, name: str, thread: int = 0) -> WorkerThread:
        """Returns the given thread of the named worker, starting the worker and the thread if they do not exist."""
        worker = self.living.get(name) or self.start(Action("", name))
        if thread not in worker.threads:
            self._start_a_thread_or_child(worker.threads[0], "add_thread", self._add_thread(worker, thread, Channel()))
        return worker.threads[thread]

    def order(self, name: str, *order: object) -> Any:
        """Has a worker do something other than call the lock. One that does not answer is killed, and gives None."""
        worker_thread = self.thread(name)
        self.send(worker_thread, *order)
        return self._answer(worker_thread)

    def send(self, worker_thread: WorkerThread, *order: object) -> None:
        worker_thread.answer = None
        if worker_thread.task:
            worker_thread.task.resting = False
        if worker_thread.task and self._pacer.traced:
            self._scene.clock.allow_readings()
            worker_thread.task.woke = self._scene.clock.now
        worker_thread.channel.send(*order)

    def _receive(self, worker_thread: WorkerThread) -> None:
        """Reads a message from the thread's channel. If it answers a call, records the reply and ends the call."""
        received = worker_thread.channel.receive()
        if received is None:
            del self._roster.threads[worker_thread.channel.descriptor]
            received = None, False
        worker_thread.answer, rests = received
        if worker_thread.task:
            worker_thread.task.resting, worker_thread.task.awaits_server_until = rests, 0
        if worker_thread.call and worker_thread.answer:
            worker, status = worker_thread.worker, self._replies.add_answer(worker_thread, worker_thread.call).status
            worker.holds += (status == "held") - (status == "released")
            worker.has_held |= status == "held"
            self._roster.end_call(worker_thread)
            if worker.runs.a_race or (status == "busy" and worker.runs.for_one_hold):
                worker.death_is_expected = True
                self._tell_to_exit(worker)

    def count_descriptors(self, worker: Worker) -> int:
        """Returns how many file descriptors the worker has open, after a garbage collection if the number has grown."""
        if worker.program:  # A driver cannot be told to collect its garbage.
            return sum(map(procfs.descriptor_count, worker.program))
        count = procfs.descriptor_count(worker.pid)
        if count < worker.fewest_descriptors or not worker.fewest_descriptors:
            worker.fewest_descriptors = count
        if count <= worker.fewest_descriptors + 1 or worker.beat or any(each.call for each in worker.threads.values()):
            return count
        self.order(worker.name, "collect")  # A file that only awaits garbage collection is not a leak.
        return procfs.descriptor_count(worker.pid)

    def fork(self, parent: str, child: str) -> None:
        worker_thread = self.thread(parent)
        worker = self._number(Worker(child, worker_thread.worker.folder, container=worker_thread.worker.container))
        worker.runs = Runs(for_one_hold=worker_thread.worker.runs.for_one_hold)
        self._start_a_thread_or_child(worker_thread, "fork", self._add_thread(worker, 0, Channel()))

    def end(self, name: str, how: str, *, whole_family: bool = False) -> None:
        """Ends a worker by SIGKILL, SIGTERM or a normal exit, as `how` says. A worker that survives is killed.

        With `whole_family`, the processes that the worker has started are ended too.
        """
        worker = self.living[name]
        _expect_the_death_of(worker)
        untraced_family = [] if self._pacer.traced else self.reaper.victims(worker, whole_family=whole_family)[1:]
        if how == "SIGTERM":
            self.reaper.terminate(worker, whole_family=whole_family)
        if how != "SIGKILL" and worker.status is None:
            self._tell_to_exit(worker)
            self._waker.wait_for(worker.threads[0], lambda: worker.status is not None)
        self.reaper.kill(worker, whole_family=whole_family)
        for pid in untraced_family:
            _kill_orphan(pid)

    def kill_all_at_once(self) -> None:
        workers = list(self._roster.present)
        for worker in workers:
            _expect_the_death_of(worker)
            self.reaper.send_signal(worker, signal.SIGKILL, whole_family=True)
        for worker in workers:
            self.reaper.kill(worker, whole_family=True)

    def _tell_to_exit(self, worker: Worker) -> None:
        self.send(worker.threads[0], "exit", procfs.descriptor_count(worker.pid) > _DESCRIPTORS_AT_THE_START)

    def _add_thread(self, worker: Worker, thread: int, channel: AnyChannel) -> WorkerThread:
        worker_thread = WorkerThread(worker, thread, channel)
        worker.threads[thread] = self._roster.threads[channel.descriptor] = worker_thread
        if thread == 0:
            self.living[worker.name] = worker
            self._roster.present.append(worker)
        return worker_thread

    def _register(self, worker_thread: WorkerThread, greeting: tuple[int, int, int]) -> None:
        """Records the PID and thread ID that a new thread has reported, and starts to follow the thread."""
        worker, pids = worker_thread.worker, self._scene.pids
        worker.pid, tid, worker_thread.line_address = greeting
        pids.workers[worker.pid] = worker
        if not worker_thread.number:
            if not self._births.keep_real_times:
                pids.note_start(worker.pid)
            self.processes.begin(worker, worker.pid)
            # The tracer sees each handler being set, except for one that the worker's import has set.
            if self._scene.recorder.trace and procfs.catches(worker.pid, signal.SIGTERM):
                self._scene.uses.add(SIGNALS)
        worker_thread.task = self._pacer.watcher.adopt(worker, tid)
        worker_thread.task.worker_thread, worker_thread.task.resting = worker_thread, True

    def _start_a_thread_or_child(self, worker_thread: WorkerThread, order: str, new: WorkerThread) -> None:
        """Has a worker start a thread or a child process, which reports back on a channel of its own."""
        worker_thread.answer = None
        if worker_thread.task:
            worker_thread.task.resting = False
        assert isinstance(worker_thread.channel, Channel) and isinstance(new.channel, Channel)
        worker_thread.channel.hand_over(new.channel, order)
        self._pacer.run()
        if worker_thread.answer is None:
            for other in worker_thread.worker.threads.values():
                # The worker has not answered, perhaps because forking needs a mutex that a paused call holds.
                self._roster.unpause(worker_thread.worker, other.call)
        self._answer(worker_thread)
        # Without a tracer, nothing can tell whether the forked child, which is an orphan, is still running.
        if new.answer is None and not self._pacer.traced:
            self._scene.host.wait([new.channel.descriptor], _SECONDS_TO_OBEY)
            self._pacer.pump(0)
        self._waker.wait_for(worker_thread, lambda: new.answer is not None)
        if new.answer:
            self._register(new, new.answer)
        elif new.worker is not worker_thread.worker:
            new.worker.status = -signal.SIGKILL
            self._pacer.watcher.dead.append(new.worker)

    def _answer(self, worker_thread: WorkerThread) -> Any:
        self._waker.wait_for(worker_thread, lambda: worker_thread.answer is not None)
        self._scene.guard.refusals.end_the_run_if_any()
        if worker_thread.answer is None:
            self.reaper.kill(worker_thread.worker)
        return worker_thread.answer


def _expect_the_death_of(worker: Worker) -> None:
    worker.death_is_expected = True
    for worker_thread in worker.threads.values():
        if worker_thread.call:
            # Some locks are released by exiting, but a forced exit must not be reported as a release.
            worker_thread.call.ends_its_process = False


def _kill_orphan(pid: int) -> None:
    """An orphan is a child of the supervisor, unless one of its ancestors has reaped it before dying."""
    with suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
