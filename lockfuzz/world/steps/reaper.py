"""Kills workers, and cleans up after those that have died."""

import os
import signal
import time
from contextlib import suppress

from lockfuzz.data.history import BlindSpot, Death, Reply
from lockfuzz.worker import ENDED_BY_ITSELF
from lockfuzz.world.kernel import procfs
from lockfuzz.world.launch.driver import DriverChannel
from lockfuzz.world.state.tasks import Step, Task, Worker
from lockfuzz.world.steps.pacer import FULL_PATIENCE, Pacer
from lockfuzz.world.steps.replies import Replies

_SECONDS_BETWEEN_KILLS, _SECONDS_TO_WRITE_A_STACK = 0.05, 0.1
BUSY_THREAD = BlindSpot(
    "a thread that keeps running between calls",
    outlasts=True,
    advice="Each step waits until all threads are at rest, so lockfuzz ended that worker. Let the thread sleep.",
)


class Reaper:
    def __init__(self, pacer: Pacer, replies: Replies) -> None:
        self.pacer, self._roster, self._replies = pacer, pacer.roster, replies
        self.host, self.watcher, self.traced = pacer.host, pacer.watcher, pacer.traced

    def kill(self, worker: Worker, *, whole_family: bool = False) -> None:
        while worker.status is None or self.victims(worker, whole_family=whole_family):
            self.send_signal(worker, signal.SIGKILL, whole_family=whole_family)
            self.pacer.pump(_SECONDS_BETWEEN_KILLS)
        self.clean_up_the_dead()

    def send_signal(self, worker: Worker, number: int, *, whole_family: bool) -> None:
        for pid in self.victims(worker, whole_family=whole_family):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def victims(self, worker: Worker, *, whole_family: bool) -> list[int]:
        """Returns the PIDs of the live processes that a signal to the worker should reach."""
        if not (whole_family or worker.runs.a_driver):
            return [worker.pid] if worker.pid and worker.status is None else []
        # A driver dies with all the processes that it had at the end of its startup. Later ones become orphans.
        pids, program = self.watcher.processes(worker), worker.program
        return pids if whole_family or not program else [pid for pid in pids if pid == worker.pid or pid in program]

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
                    self._roster.end_call(worker_thread)
                self._roster.threads.pop(worker_thread.channel.descriptor, None)
                worker_thread.channel.close()
            self._roster.unpause(worker, worker.beat)  # A paused child that outlives the worker is resumed.
            worker.beat = None
            del self._roster.living[worker.name]
            if not worker.tasks:
                self._roster.present.remove(worker)
            worker.holds = 0
            is_expected = worker.death_is_expected or worker.status == ENDED_BY_ITSELF
            self._replies.deaths.append(Death(worker.name, worker.status or 0, not is_expected, tuple(said)))

    def terminate(self, worker: Worker, *, whole_family: bool) -> None:
        """Sends SIGTERM to the worker, resumes its paused threads, and runs the workers to rest."""
        paused = [task for task in worker.tasks.values() if task.stopped is Step.PAUSE]
        killed: list[Task] = []
        if self.traced:
            for pid in self.victims(worker, whole_family=whole_family):
                # A paused thread would still make its system call before a fatal SIGTERM, so SIGKILL is sent instead.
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

    def kill_a_hung_worker(self, worker: Worker) -> None:
        """Kills a worker that keeps running past the time limit, and reports its call as hung.

        If the worker is not in a call, a background thread is keeping it busy. Under the full time limit, that is a
        blind spot. Under a shortened one, the death is blamed on the lock, so that the schedule is rerun in full.
        """
        self.pacer.recorder.lose(worker)
        has_no_call = not any(worker_thread.call for worker_thread in worker.threads.values())
        is_sure = self.pacer.allowance.seconds >= FULL_PATIENCE or BUSY_THREAD in self.host.blind_spots
        if has_no_call and is_sure and not worker.death_is_expected:
            busy = (tid for tid in self.watcher.awake(worker) if procfs.activity(tid)[0] == "R")
            self.host.blind_spots.note(BUSY_THREAD, tid=next(busy, 0))
            give_up = time.monotonic() + _SECONDS_TO_WRITE_A_STACK
            while (seconds_left := give_up - time.monotonic()) > 0:
                self.pacer.pump(seconds_left)
            worker.death_is_expected = True
        for worker_thread in worker.threads.values():
            if worker_thread.call and not worker.death_is_expected:
                self._replies.add_ended(worker, Reply(worker.name, "hung", worker_thread.number))
                self._roster.end_call(worker_thread)
                worker.death_is_expected = True
        self.send_signal(worker, signal.SIGKILL, whole_family=True)
