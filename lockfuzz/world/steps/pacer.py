"""Runs real workers until nothing more can happen.

A step is over when every thread has answered, is stopped by the tracer, or sleeps in the kernel. The threads' states
are read from the kernel instead of guessed from a timeout, so a busy machine makes a step slower but never different.
"""

import time
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

from lockfuzz.world.kernel import procfs
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import Step, Worker, WorkerThread
from lockfuzz.world.steps.roster import Roster
from lockfuzz.world.time.clock import SECOND
from lockfuzz.world.watching.watchers import Watcher

FULL_PATIENCE = 3.0  # A call counts as hung after it has used this many seconds of processor time.
# The shortest and longest intervals, in seconds, between checks of the threads' states in /proc. A shorter one finds a
# sleeping thread sooner, but takes processor time from a thread that is still running.
_FIRST_LOOK, SLOWEST_LOOK = 0.0002, 0.004
_SECONDS_FOR_A_SERVER = 120  # A server may take this many real seconds for one answer.
# A sleeping thread this close to its deadline is woken if another thread of its worker is spinning.
_NEARLY_DUE = SECOND // 50
_SECONDS_BETWEEN_CHECKS = 0.1  # Of the watchdog.
# A call that uses no processor time counts as hung after these real seconds, plus so many times its allowance.
_LAST_RESORT_SECONDS, _LAST_RESORT_PATIENCES = 20, 4


class Allowance(NamedTuple):
    """What one call may use before it is suspected of hanging."""

    seconds: float = FULL_PATIENCE  # Of processor time.
    syscalls: int = 0  # A call that has made more is watched for a busy loop.
    sleeps: int = 0  # A call that has slept more often seems to poll, so its sleeps are lengthened.


class Pacer:
    """Decides when a step of real workers is over, and detects hung calls."""

    # `Workers` sets these.
    on_readable: Callable[[WorkerThread], None]
    on_hang: Callable[[Worker], None]

    def __init__(self, scene: Scene, allowance: Allowance) -> None:
        self.host, self.service, self.tracer, self.recorder = scene.host, scene.service, scene.tracer, scene.recorder
        self._clock = scene.clock
        self.roster = Roster(scene)
        self.traced = scene.host.can_trace
        self.watcher: Watcher = self.tracer if self.traced else self.host.observer
        self.allowance = allowance
        self.longest_run = 0.0  # The most processor time, in seconds, that workers took to come to rest.
        # The last state read from /proc for each thread. The thread that ran most recently comes last.
        self._seen_asleep: dict[int, tuple[str, str]] = {}

    @property
    def used(self) -> Allowance:
        return Allowance(self.longest_run, self.recorder.spare_syscalls_used, self.roster.sleeps)

    def pump(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for events from workers or the server, and returns whether it handled any."""
        threads, watched = self.roster.threads, self.watcher.descriptors()
        serviced = self.service.descriptors() if self.service else []
        ready = self.host.wait([*threads, *watched, *serviced], timeout)
        must_drain = not timeout
        for descriptor in ready:
            if descriptor in threads:
                self.on_readable(threads[descriptor])
            elif descriptor in watched:
                must_drain = True
        if self.service and ready:
            self.service.pump(ready)
        return (must_drain and self.watcher.drain()) or bool(ready)

    def run(self) -> None:
        """Runs the workers until every thread is at rest, without letting virtual time pass."""
        self._run_until_at_rest()
        while self.tracer.giving_way:
            if (task := self.tracer.giving_way.pop()).stopped is Step.GIVE_WAY:
                self.tracer.wake(task)
                self._run_until_at_rest()
        self.recorder.note_rests()

    def _run_until_at_rest(self) -> None:
        if self.service:
            self.service.catch_up()
        # In most steps the workers are idle already or after one short wait, so the loop below is not needed.
        elif not self.roster.active() or (self.pump(_FIRST_LOOK) and not self.roster.active()):
            return
        delay, watchdog = _FIRST_LOOK, _Watchdog(self.allowance.seconds)
        began = watchdog.began
        while (active := self.roster.active()) or (self.service and self.service.busy()):
            if self.pump(delay):
                delay = _FIRST_LOOK
            # `service.busy()` comes first, because it may forward an answer from the server and so wake a worker.
            elif not (self.service and self.service.busy()) and self._asleep(active) and not self.pump(0):
                return
            else:
                delay = min(2 * delay, SLOWEST_LOOK)
            if not watchdog.is_due():
                continue
            if not (self.service and self.service.busy() and self._asleep(active)):
                self._check_on(active, watchdog)
            elif time.monotonic() - began < _SECONDS_FOR_A_SERVER:
                watchdog.restart()  # Waiting for a slow server does not count as a hang.
            else:
                raise TimeoutError(f"the server did not answer within {_SECONDS_FOR_A_SERVER} s")

    def _asleep(self, workers: list[Worker]) -> bool:
        """Returns whether all threads of the workers were asleep at the same moment.

        One thread may wake another that was already checked. So whenever a thread has run since its last check, all the
        other threads are checked again. The threads that ran most recently are the likeliest to have run again, so they
        are checked first.
        """
        tids, known = [tid for worker in workers for tid in self.watcher.awake(worker)], self._seen_asleep
        order = {tid: position for position, tid in enumerate(known)}
        looks_left = changes_left = len(tids)
        for tid in cycle(sorted(tids, key=lambda tid: -order.get(tid, len(order)))):
            activity = procfs.activity(tid, known.get(tid))
            state, _ = activity
            in_vfork = state == "D" and tid in self.tracer.tasks and self.tracer.tasks[tid].in_vfork
            if (state not in "SZXT" and not in_vfork) or self._waits_for_an_allowed_server(tid):
                return False
            if activity != known.get(tid):
                known.pop(tid, None)
                known[tid] = activity
                looks_left = len(tids)
                changes_left -= 1
            if changes_left < 0:
                return False
            if not (looks_left := looks_left - 1):
                break
        return self.traced or tids == [tid for worker in workers for tid in self.watcher.awake(worker)]

    def _waits_for_an_allowed_server(self, tid: int) -> bool:
        task = self.tracer.tasks.get(tid)
        if not task or not task.call or task.awaits_server_until < time.monotonic():
            return False
        return "futex" not in procfs.read(f"/proc/{tid}/wchan")

    def _check_on(self, active: list[Worker], watchdog: "_Watchdog") -> None:
        """Reports workers that have not come to rest as hung, if they have used up their time."""
        threads = {worker: self.watcher.awake(worker) for worker in active}
        # A thread in a busy loop may be waiting for a sleeping thread, or may be keeping the GIL from it. So any thread
        # of the same worker whose sleep is nearly over is woken now.
        for task in self.roster.sleepers():
            if task.worker in threads and (task.deadline or 0) <= self._clock.now + _NEARLY_DUE:
                self.roster.wake_at(task.deadline, task)
        extensions = sum(worker_thread.call.extensions for worker_thread in self.roster.calling if worker_thread.call)
        if extensions > watchdog.extensions:  # A long call is not hung as long as it keeps making progress.
            watchdog.restart()
        watchdog.extensions = extensions
        if watchdog.has_run_out([tid for tids in threads.values() for tid in tids]):
            for worker in [worker for worker in active if not self._asleep([worker])] or active:
                self.on_hang(worker)
            watchdog.restart()
        self.longest_run = max(self.longest_run, watchdog.spent)


class _Watchdog:
    """Counts processor time, the supervisor's included, because a busy machine does not inflate that."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.extensions = 0  # How often, as of the last check, the open calls had been allowed more system calls.
        self.restart()

    def restart(self) -> None:
        self.began = self.looked = time.monotonic()
        self.spent = 0.0
        self.before: dict[int, float] = {}

    def is_due(self) -> bool:
        return time.monotonic() - self.looked > _SECONDS_BETWEEN_CHECKS

    def has_run_out(self, tids: list[int]) -> bool:
        self.looked = time.monotonic()
        now = {0: time.process_time()} | {tid: procfs.cpu_seconds(tid) for tid in tids}
        self.spent += sum(max(0, used - self.before.get(tid, used)) for tid, used in now.items())
        self.before = now
        return (
            self.spent > self.patience
            or self.looked - self.began > _LAST_RESORT_SECONDS + _LAST_RESORT_PATIENCES * self.patience
        )
