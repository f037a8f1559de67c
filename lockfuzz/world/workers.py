"""Starts one schedule's workers, gives them orders, and ends them."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lockfuzz.data.history import Action, Death, Reply
from lockfuzz.worker import ENDED_BY_ITSELF
from lockfuzz.world.containers import KINDS, PidNamespace
from lockfuzz.world.driver import DriverChannel
from lockfuzz.world.kernel import procfs
from lockfuzz.world.launcher import Greeting
from lockfuzz.world.pacer import Pacer
from lockfuzz.world.processes import Processes
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.replies import Replies
from lockfuzz.world.tasks import AnyChannel, Channel, Step, Task, Worker, WorkerThread

# A new worker has its three standard streams, its channel, and the file for its stack traces.
_DESCRIPTORS_AT_THE_START = 5
# The worker that runs `verify` or `observe`. It takes no number from the others, whose random bytes would then depend
# on how often it has run.
VERIFIER, _NUMBER_OF_THE_VERIFIER = "verify", 999
_SECONDS_TO_OBEY = 30
_SECONDS_BETWEEN_KILLS = 0.05
# A worker that is told to do something, such as to exit or fork, is killed if it sleeps more than `_MOST_SLEEPS` times
# first, or for more than `_LONGEST_SLEEP` seconds at once.
_MOST_SLEEPS, _LONGEST_SLEEP = 50, 2


# Starts a worker's process. The first argument is true if it runs a second lock instead of the main target.
StartWorker = Callable[[bool, Worker], tuple[AnyChannel, Greeting]]


class Workers:
    def __init__(
        self,
        start_worker: StartWorker,
        pacer: Pacer,
        recorder: Recorder,
        replies: Replies,
        *,
        real_starts: bool,
        seeds: int | None,
    ) -> None:
        """A worker's seed is its number plus `seeds`. With None, workers get random bytes that really are random."""
        self.pacer = pacer
        self.host, self.watcher, self.clock, self.traced = pacer.host, pacer.watcher, pacer.clock, pacer.traced
        self.recorder = recorder
        self.living: dict[str, Worker] = {}
        self.are_machines = False  # If true, each new worker gets a simulated machine of its own.
        self._start_worker = start_worker
        self._replies = replies
        self._real_starts = real_starts
        self._seeds = seeds
        self._started = 0
        self.processes = Processes(recorder)

    def _number(self, worker: Worker) -> Worker:
        self._started += worker.name != VERIFIER
        worker.number = _NUMBER_OF_THE_VERIFIER if worker.name == VERIFIER else self._started
        worker.seed = 0 if self._seeds is None else self._seeds + worker.number
        return worker

    def start(self, first: Action) -> Worker:
        """Starts a worker, given its first action. The worker gets a simulated container if the action asks for one."""
        earlier = list(self.recorder.workers.values())
        worker = self._number(Worker(first.worker, self.host.sandbox.locks))
        number = len(earlier) + 1
        if first.container or self.are_machines:
            kind = KINDS[first.container or "own name"]
            prefix = "machine" if self.are_machines else "container"
            name = f"{prefix}-{number}" if kind.has_own_name else ""
            worker.container = PidNamespace(number, name, self.are_machines)
            # A worker in a container may be shown an earlier worker's PID as its own. The best choice is the current
            # holder, then the latest worker that has held the lock, then the latest worker of all.
            before = max(reversed(earlier), key=lambda each: (each.holds, each.has_held), default=None)
            if kind.reuses_a_pid and before:
                worker.shown_pid = before.shown_pid or before.pid
        worker.has_another_identity = bool(worker.container or self.clock.boots)
        self.recorder.starting_worker = worker if worker.has_another_identity else None
        self.clock.allow_readings()
        channel, greeting = self._start_worker(first.beside, worker)
        self.recorder.starting_worker = None
        self._register(self._add_thread(worker, 0, channel), greeting)
        self.recorder.note_rests()
        return worker

    def thread(self, name: str, thread: int = 0) -> WorkerThread:
        """Returns the given thread of the named worker, starting the worker and the thread if they do not exist."""
        worker = self.living.get(name) or self.start(Action("", name))
        if thread not in worker.threads:
            self._start_a_thread_or_child(worker.threads[0], "add_thread", self._add_thread(worker, thread, Channel()))
        return worker.threads[thread]

    def order(self, name: str, *order: object) -> Any:
        """Has a worker do something other than call the lock, and returns its answer.

        A worker that does not answer is killed, and None is returned.
        """
        worker_thread = self.thread(name)
        self.send(worker_thread, *order)
        return self._answer(worker_thread)

    def send(self, worker_thread: WorkerThread, *order: object) -> None:
        worker_thread.answer = None
        if worker_thread.task:
            worker_thread.task.resting = False
        if worker_thread.task and self.traced:
            self.clock.allow_readings()
            worker_thread.task.woke = self.clock.now
        worker_thread.channel.send(*order)

    def fork(self, parent: str, child: str) -> None:
        worker_thread = self.thread(parent)
        worker = self._number(Worker(child, worker_thread.worker.folder, container=worker_thread.worker.container))
        worker.lives_for_one_hold = worker_thread.worker.lives_for_one_hold
        self._start_a_thread_or_child(worker_thread, "fork", self._add_thread(worker, 0, Channel()))

    def end(self, name: str, how: str, *, whole_family: bool = False) -> None:
        """Ends a worker by SIGKILL, SIGTERM or a normal exit, as `how` says. A worker that survives is killed.

        With `whole_family`, the processes that the worker has started are ended too.
        """
        worker = self.living[name]
        worker.death_is_expected = True
        for worker_thread in worker.threads.values():
            if worker_thread.call:
                # Some locks are released by exiting, but this forced exit must not be reported as a release.
                worker_thread.call.ends_its_process = False
        untraced_family = [] if self.traced else self._victims(worker, whole_family=whole_family)[1:]
        if how == "SIGTERM":
            self._terminate(worker, whole_family=whole_family)
        if how != "SIGKILL" and worker.status is None:
            self.tell_to_exit(worker)
            self._wait_for(worker.threads[0], lambda: worker.status is not None)
        self.kill(worker, whole_family=whole_family)
        for pid in untraced_family:
            _kill_orphan(pid)

    def tell_to_exit(self, worker: Worker) -> None:
        self.send(worker.threads[0], "exit", procfs.descriptor_count(worker.pid) > _DESCRIPTORS_AT_THE_START)

    def kill(self, worker: Worker, *, whole_family: bool = False) -> None:
        while worker.status is None or self._victims(worker, whole_family=whole_family):
            self.send_signal(worker, signal.SIGKILL, whole_family=whole_family)
            self.pacer.pump(_SECONDS_BETWEEN_KILLS)
        self.clean_up_the_dead()

    def send_signal(self, worker: Worker, number: int, *, whole_family: bool) -> None:
        for pid in self._victims(worker, whole_family=whole_family):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _victims(self, worker: Worker, *, whole_family: bool) -> list[int]:
        """Returns the PIDs of the live processes that a signal to the worker should reach."""
        if not (whole_family or worker.is_a_driver):
            return [worker.pid] if worker.pid and worker.status is None else []
        return [pid for pid in self.watcher.processes(worker) if whole_family or worker.dies_with(pid)]

    def clean_up_the_dead(self) -> None:
        """Reaps each worker that has died, ends its calls, closes its channels, and records its death."""
        while self.watcher.dead:
            worker = self.watcher.dead.pop(0)
            if self.traced and worker.pid:
                self.host.reap(worker.pid)
            channel = worker.threads[0].channel
            said = channel.output() if isinstance(channel, DriverChannel) and not worker.death_is_expected else []
            for worker_thread in worker.threads.values():
                if worker_thread.call:
                    if worker_thread.call.ends_its_process and (worker.status or 0) >= 0:
                        self._replies.add_ended(
                            worker, Reply(worker.name, "released", faulted=worker_thread.call.faulted)
                        )
                    self.pacer.end_call(worker_thread)
                self.pacer.threads.pop(worker_thread.channel.descriptor, None)
                worker_thread.channel.close()
            self.pacer.unpause(worker, worker.beat)  # A paused child that outlives the worker is resumed.
            worker.beat = None
            del self.living[worker.name]
            if not worker.tasks:
                self.pacer.workers.remove(worker)
            worker.holds = 0
            is_expected = worker.death_is_expected or worker.status == ENDED_BY_ITSELF
            self._replies.deaths.append(Death(worker.name, worker.status or 0, not is_expected, tuple(said)))

    def _add_thread(self, worker: Worker, thread: int, channel: AnyChannel) -> WorkerThread:
        worker_thread = WorkerThread(worker, thread, channel)
        worker.threads[thread] = self.pacer.threads[channel.descriptor] = worker_thread
        if thread == 0:
            self.living[worker.name] = worker
            self.pacer.workers.append(worker)
        return worker_thread

    def _register(self, worker_thread: WorkerThread, greeting: tuple[int, int, int]) -> None:
        """Records the PID and thread ID that a new thread has reported, and starts to follow the thread."""
        worker_thread.worker.pid, tid, worker_thread.line_address = greeting
        if not worker_thread.number and not self._real_starts:
            self.clock.note_start(worker_thread.worker.pid)
        self.recorder.workers[worker_thread.worker.pid] = worker_thread.worker
        if not worker_thread.number:
            self.processes.begin(worker_thread.worker, worker_thread.worker.pid)
        worker_thread.task = self.watcher.adopt(worker_thread.worker, tid)
        worker_thread.task.worker_thread, worker_thread.task.resting = worker_thread, True

    def _start_a_thread_or_child(self, worker_thread: WorkerThread, order: str, new: WorkerThread) -> None:
        """Has a worker start a thread or a child process, which reports back on a channel of its own."""
        worker_thread.answer = None
        if worker_thread.task:
            worker_thread.task.resting = False
        assert isinstance(worker_thread.channel, Channel) and isinstance(new.channel, Channel)
        worker_thread.channel.hand_over(new.channel, order)
        self.pacer.run()
        if worker_thread.answer is None:
            for other in worker_thread.worker.threads.values():
                # The worker has not answered, perhaps because forking needs a mutex that a paused call holds.
                self.pacer.unpause(worker_thread.worker, other.call)
        self._answer(worker_thread)
        # The forked child is an orphan, and without a tracer nothing can tell whether it is still running. So wait here
        # for its first message.
        if new.answer is None and not self.traced:
            self.host.wait([new.channel.descriptor], _SECONDS_TO_OBEY)
            self.pacer.pump(0)
        self._wait_for(worker_thread, lambda: new.answer is not None)
        if new.answer:
            self._register(new, new.answer)
        elif new.worker is not worker_thread.worker:
            new.worker.status = -signal.SIGKILL
            self.watcher.dead.append(new.worker)

    def _wait_for(self, worker_thread: WorkerThread, done: Callable[[], bool]) -> None:
        """Runs the workers until `done()` is true or the thread is stuck. Time passes for the thread's short sleeps."""
        self.pacer.run()
        for _ in range(_MOST_SLEEPS):
            if done() or not 0 < (seconds := self.pacer.next_wake(worker_thread)) <= _LONGEST_SLEEP:
                return
            self.pacer.pass_time(seconds)

    def _answer(self, worker_thread: WorkerThread) -> Any:
        self._wait_for(worker_thread, lambda: worker_thread.answer is not None)
        self.host.guard.refusals.end_the_run_if_any()
        if worker_thread.answer is None:
            self.kill(worker_thread.worker)
        return worker_thread.answer

    def _terminate(self, worker: Worker, *, whole_family: bool) -> None:
        """Sends SIGTERM to the worker, resumes its paused threads, and runs the workers to rest."""
        paused = [task for task in worker.tasks.values() if task.stopped is Step.PAUSE]
        killed: list[Task] = []
        if self.traced:
            for pid in self._victims(worker, whole_family=whole_family):
                # If SIGTERM would kill the process, a paused thread would still make its system call first. So SIGKILL
                # is sent instead.
                is_fatal = procfs.heeds(pid, signal.SIGTERM) and not procfs.catches(pid, signal.SIGTERM)
                if is_fatal and any(task.pid == pid for task in paused):
                    os.kill(pid, signal.SIGKILL)
                    paused = [task for task in paused if task.pid != pid]
                    killed += [task for task in worker.tasks.values() if task.pid == pid]
                else:
                    self.host.tracer.send(pid, signal.SIGTERM)
        else:
            self.send_signal(worker, signal.SIGTERM, whole_family=whole_family)
            self.host.tracer.deliver(list(worker.tasks.values()), signal.SIGTERM)
        self.host.tracer.deliver(killed, signal.SIGKILL)
        for task in paused:
            self.host.tracer.wake(task)
        self.pacer.run()


def _kill_orphan(pid: int) -> None:
    """Kills and reaps a process whose ancestors have died.

    The orphan is now a child of the supervisor, unless one of its ancestors has already reaped it.
    """
    with suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
