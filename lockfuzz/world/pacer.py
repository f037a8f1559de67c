"""Runs real workers until nothing more can happen.

A step is over when every thread has answered, is stopped by the tracer, or sleeps in the kernel. The threads' states
are read from the kernel instead of guessed from a timeout, so a busy machine makes a step slower but never different.
"""

import re
import time
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.clock import SECOND
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.tasks import Step, Task, Timer, Worker, WorkerThread
from lockfuzz.world.trace import How
from lockfuzz.world.waker import EXACT_POLLS, Waker
from lockfuzz.world.watchers import Watcher

FULL_PATIENCE = 3.0  # A call counts as hung after it has used this many seconds of processor time.
# These are the shortest and longest intervals, in seconds, between checks of the threads' states in /proc. A shorter
# interval finds a sleeping thread sooner, but takes processor time from a thread that is still running.
_FIRST_LOOK, _SLOWEST_LOOK = 0.0002, 0.004
_TOO_RESTLESS = BlindSpot("a thread that wakes so often that the clock cannot reach the end of its lease")
_SECONDS_FOR_A_SERVER = 120  # A server may take this many real seconds for one answer.
# A sleeping thread this close to its deadline is woken if another thread of its worker is spinning.
_NEARLY_DUE = SECOND // 50
# Without a tracer, waiting takes real time. The first value is the most seconds to wait for a call to poll again, and
# the second is the most to wait when a schedule lets time pass.
_REAL_POLL, _REAL_WAIT = 0.3, 10.0
_SECONDS_BETWEEN_CHECKS = 0.1  # The watchdog checks for hung calls at this interval.
# A call that is stuck without using processor time counts as hung after a real-time limit. That limit is
# `_LAST_RESORT_SECONDS` plus `_LAST_RESORT_PATIENCES` times the limit on processor time.
_LAST_RESORT_SECONDS, _LAST_RESORT_PATIENCES = 20, 4
# This matches the /proc wchan of a thread that may be sleeping between two polls.
_POLLING = re.compile("sleep|poll|^0$")


class Allowance(NamedTuple):
    """What one call may use before it is suspected of hanging."""

    seconds: float = FULL_PATIENCE  # Of processor time.
    syscalls: int = 0  # A call that has made more is watched for a busy loop.
    sleeps: int = 0  # A call that has slept more often seems to poll, so its sleeps are lengthened.


class Pacer(Waker):
    """Decides when a step of real workers is over, and detects hung calls."""

    def __init__(
        self,
        host: Host,
        watcher: Watcher,
        recorder: Recorder,
        allowance: Allowance,
        on_readable: Callable[[WorkerThread], None],
        on_hang: Callable[[Worker], None],
    ) -> None:
        super().__init__(recorder.clock)
        self.host = host
        self.watcher = watcher
        self.recorder = recorder
        self.allowance = allowance
        self.on_readable = on_readable
        self.on_hang = on_hang
        self.threads: dict[int, WorkerThread] = {}  # This maps each channel's file descriptor to its thread.
        self.longest_run = 0.0  # This is the most processor time, in seconds, that workers took to come to rest.
        self._sleeps = 0
        self.traced = watcher is host.tracer
        # This holds the last state read from /proc for each thread ID. The thread that ran most recently comes last.
        self._seen_asleep: dict[int, tuple[str, str]] = {}

    @property
    def used(self) -> Allowance:
        return Allowance(self.longest_run, self.recorder.spare_syscalls_used, self._sleeps)

    def pump(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for events from workers or the server, and returns whether it handled any."""
        watched = self.watcher.descriptors()
        serviced = self.service.descriptors() if self.service else []
        ready = self.host.wait([*self.threads, *watched, *serviced], timeout)
        must_drain = not timeout
        for descriptor in ready:
            if descriptor in self.threads:
                self.on_readable(self.threads[descriptor])
            elif descriptor in watched:
                must_drain = True
        if self.service and ready:
            self.service.pump(ready)
        return (must_drain and self.watcher.drain()) or bool(ready)

    def run(self) -> None:
        self._run_until_at_rest()
        while self.host.tracer.giving_way:
            if (task := self.host.tracer.giving_way.pop()).stopped is Step.GIVE_WAY:
                self.host.tracer.wake(task)
                self._run_until_at_rest()
        self.recorder.note_rests()

    def _run_until_at_rest(self) -> None:
        if self.service:
            self.service.catch_up()
        # In most steps the workers are idle already or after one short wait, so the loop below is not needed.
        elif not self._active() or (self.pump(_FIRST_LOOK) and not self._active()):
            return
        delay, watchdog = _FIRST_LOOK, _Watchdog(self.allowance.seconds)
        began = watchdog.began
        while (active := self._active()) or (self.service and self.service.busy()):
            if self.pump(delay):
                delay = _FIRST_LOOK
            # `service.busy()` must come before the check that all threads sleep, because it may forward an answer from
            # the server and so wake a worker.
            elif not (self.service and self.service.busy()) and self._asleep(active) and not self.pump(0):
                return
            else:
                delay = min(2 * delay, _SLOWEST_LOOK)
            if not watchdog.is_due():
                continue
            if not (self.service and self.service.busy() and self._asleep(active)):
                self._check_on(active, watchdog)
            elif time.monotonic() - began < _SECONDS_FOR_A_SERVER:
                watchdog.restart()  # Waiting for a slow server does not count as a hang.
            else:
                raise TimeoutError(f"the server did not answer within {_SECONDS_FOR_A_SERVER} s")

    def settle(self) -> None:
        if self.traced:
            super().settle()
            return
        self.run()
        if self.calling:
            self._wait_in_real_time(1, _REAL_POLL)

    def pass_time(self, seconds: float, *, until_a_call_ends: bool = False, exact_polls: int = EXACT_POLLS) -> None:
        if self.traced:
            super().pass_time(seconds, until_a_call_ends=until_a_call_ends, exact_polls=exact_polls)
        else:
            self._wait_in_real_time(EXACT_POLLS, min(seconds, _REAL_WAIT))

    def let_go(self, task: Task) -> None:
        self.host.tracer.wake(task)

    def end_the_sleep(self, sleeper: Task | Timer) -> None:
        assert sleeper.worker
        self._sleeps += 1
        self.recorder.note(How.WAKES, sleeper.worker, cause=bool(sleeper.worker.beat))
        if isinstance(sleeper, Timer):
            sleeper.fire(self.clock.now)
        else:
            self.host.tracer.wake(sleeper)

    def give_up_on_the_clock(self) -> None:
        self.host.blind_spots.note(_TOO_RESTLESS)

    def _wait_in_real_time(self, polls: int, most_seconds: float) -> None:
        """Waits in real time until each polling call has woken up `polls` times, or until a call ends.

        Without a tracer there is no virtual clock, so a polling call needs real time to try again.
        """
        give_up, ended = time.monotonic() + most_seconds, self.ended_calls
        for _ in range(polls):
            tids = [tid for worker_thread in self.calling for tid in self.watcher.awake(worker_thread.worker)]
            before = {t: procfs.activity(t) for t in tids if _POLLING.search(procfs.read(f"/proc/{t}/wchan"))}
            while any(procfs.activity(tid) == activity for tid, activity in before.items()):
                if self.ended_calls != ended or time.monotonic() > give_up:
                    return
                self.pump(_SLOWEST_LOOK)
            self.run()

    def _active(self) -> list[Worker]:
        """Returns the workers with a thread that is neither waiting for an order nor stopped by the tracer."""
        active = []
        for worker in self.workers:  # Plain loops are faster than a comprehension here, and this is a hot path.
            for task in worker.tasks.values():
                if not (task.resting or task.stopped):
                    active.append(worker)
                    break
        return active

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
            in_vfork = state == "D" and tid in self.host.tracer.tasks and self.host.tracer.tasks[tid].in_vfork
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
        """Returns whether the thread may be waiting for an answer from a real server that the user has allowed."""
        task = self.host.tracer.tasks.get(tid)
        if not task or not task.call or task.awaits_server_until < time.monotonic():
            return False
        return "futex" not in procfs.read(f"/proc/{tid}/wchan")

    def _check_on(self, active: list[Worker], watchdog: "_Watchdog") -> None:
        """Checks on workers that have not come to rest, and reports them as hung if they have used up their time."""
        threads = {worker: self.watcher.awake(worker) for worker in active}
        # A thread in a busy loop may be waiting for a sleeping thread, or may be keeping the GIL from it. So any thread
        # of the same worker whose sleep is nearly over is woken now.
        for task in self._sleepers():
            if task.worker in threads and (task.deadline or 0) <= self.clock.now + _NEARLY_DUE:
                self._wake_on_time(task)
        extensions = sum(worker_thread.call.extensions for worker_thread in self.calling if worker_thread.call)
        if extensions > watchdog.extensions:  # A long call is not hung as long as it keeps making progress.
            watchdog.restart()
        watchdog.extensions = extensions
        if watchdog.has_run_out([tid for tids in threads.values() for tid in tids]):
            for worker in [worker for worker in active if not self._asleep([worker])] or active:
                self.on_hang(worker)
            watchdog.restart()
        self.longest_run = max(self.longest_run, watchdog.spent)


class _Watchdog:
    """Measures how long workers have run, to detect a hang.

    It counts processor time, the supervisor's included, because a busy machine does not inflate processor time. Real
    time is only a last resort.
    """

    def __init__(self, patience: float) -> None:
        self.patience = patience
        # This is how often, as of the last check, the open calls had been allowed more system calls because they were
        # making progress.
        self.extensions = 0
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
