"""Runs the workers until nothing more can happen, and lets their time pass.

A step is over when every thread has answered, is stopped by the tracer, or sleeps in the kernel.
That is read from the kernel, so a busy machine makes a step slower and never different.
"""

import re
import time
from collections.abc import Callable
from itertools import cycle

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import OpenCall, Step, Task, Timer, Worker, WorkerThread
from lockfuzz.world.watchers import Watcher

FULL_PATIENCE = 3.0  # A call is hung after so many processor seconds.
# Seconds between looks at /proc. Sooner finds a sleeper earlier, and takes the core from one that still runs.
_FIRST_LOOK, _SLOWEST_LOOK = 0.0002, 0.004
_SHORT_SLEEP = 1.0  # seconds; a longer one ends only when a schedule lets time pass
_MOST_ROUNDS = 30  # of waiters that keep getting further, so that two that chase each other let a step end
_SILENT_ROUNDS = 4  # sleeps in a row without a system call of interest, before a call counts as only waiting
_MOST_WAKES = 300  # while time passes. Each costs real time, and with fewer a fast heartbeat ends a jump early
_MOST_WAKES_IN_A_LEASE = 20_000  # a jump does not end early while a lease runs, up to so many
_TOO_RESTLESS = BlindSpot("a thread that wakes too often for its lease to be waited out")
_EXACT_POLLS = 3  # of a waiter while time passes, before it oversleeps
_FIRST_OVERSLEEP = SECOND // 4  # it doubles each time
_LONGEST_BEAT = 86400  # seconds
_SECONDS_FOR_A_SERVER = 120  # real ones, for one answer
_NEARLY_DUE = SECOND // 50  # a sleeper this close to waking is woken for a thread that spins beside it
_REAL_POLL, _REAL_WAIT = 0.3, 10.0  # without a tracer: the real seconds for a waiter's next look, and for a wait
_SECONDS_BETWEEN_CHECKS = 0.1  # of the watchdog
# A call that uses no processor time, and does not sleep either, is hung after so many real seconds and patiences.
_LAST_RESORT_SECONDS, _LAST_RESORT_PATIENCES = 20, 4
_POLLING = re.compile("sleep|poll|^0$")


class Pacer:
    def __init__(
        self,
        host: Host,
        watcher: Watcher,
        clock: Clock,
        patience: float,
        on_readable: Callable[[WorkerThread], None],
        on_hang: Callable[[Worker], None],
    ) -> None:
        self.host = host
        self.watcher = watcher
        self.clock = clock
        self.patience = patience
        self.on_readable = on_readable
        self.on_hang = on_hang
        self.service: Service | None = None
        self.seconds_to_expire = 0.0  # that any lease needs
        self.workers: list[Worker] = []  # without those of which nothing is left
        self.threads: dict[int, WorkerThread] = {}  # by descriptor
        self.calling: list[WorkerThread] = []  # the oldest call first
        self.ended_calls = 0
        self.longest_run = 0.0  # processor seconds
        self.traced = watcher is host.tracer
        self._seen_asleep: dict[
            int, tuple[str, str]
        ] = {}  # This has each thread's last look. The latest to run is last.

    def pump(self, timeout: float) -> bool:
        """Handle what happens within the timeout, and say whether anything did."""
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
        """Until every thread is at rest, without moving the clock."""
        self._run_until_at_rest()
        while self.host.tracer.giving_way:
            if (task := self.host.tracer.giving_way.pop()).stopped is Step.GIVE_WAY:
                self.host.tracer.wake(task)
                self._run_until_at_rest()

    def _run_until_at_rest(self) -> None:
        if self.service:
            self.service.catch_up()
        elif not self._active() or (self.pump(_FIRST_LOOK) and not self._active()):  # as most steps go
            return
        delay, watchdog = _FIRST_LOOK, _Watchdog(self.patience)
        began = watchdog.began
        while (active := self._active()) or (self.service and self.service.busy()):
            if self.pump(delay):
                delay = _FIRST_LOOK
            # In this order: asking the service may pass on an answer, which wakes a worker.
            elif not (self.service and self.service.busy()) and self._asleep(active) and not self.pump(0):
                return
            else:
                delay = min(2 * delay, _SLOWEST_LOOK)
            if not watchdog.is_due():
                continue
            if not (self.service and self.service.busy() and self._asleep(active)):
                self._check_on(active, watchdog)
            elif time.monotonic() - began < _SECONDS_FOR_A_SERVER:
                watchdog.restart()  # a slow answer is no hang
            else:
                raise TimeoutError(f"the server did not answer within {_SECONDS_FOR_A_SERVER} s")

    def settle(self) -> None:
        """Run, then let the waiting calls try again, oldest first, while that gets any of them further."""
        self.run()
        self._retry_backgrounds()
        if not self.calling:
            return
        if not self.traced:
            self._wait_really(1, _REAL_POLL)
            return
        for _ in range(_MOST_ROUNDS):
            if not [worker_thread for worker_thread in list(self.calling) if self._retry(worker_thread)]:
                return
            self._retry_backgrounds()

    def pass_time(self, seconds: float, *, until_a_call_ends: bool = False, exact_polls: int = _EXACT_POLLS) -> None:
        """Wake each sleeper in turn. A paused worker sleeps on, as a stopped process does."""
        if not self.traced:
            self._wait_really(_EXACT_POLLS, min(seconds, _REAL_WAIT))
            return
        end, ended = self.clock.now + int(seconds * SECOND), self.ended_calls
        wakes: dict[Worker, int] = {}
        server_step = _FIRST_OVERSLEEP
        at_least = self.clock.now + int(self.seconds_to_expire * SECOND)
        for turn in range(_MOST_WAKES_IN_A_LEASE):
            if turn >= _MOST_WAKES + exact_polls and self.clock.now >= at_least:
                return
            due = [(self._wake_time(task, wakes, exact_polls, end), task) for task in self._sleepers()]
            moment, task = min(due, key=lambda each: each[0], default=(end + 1, None))
            # A server does not say when its timeouts end, so it is shown the time ever less often.
            if self.service and self.service.has_waiters and self.clock.now + server_step < min(moment, end):
                self.clock.advance_to(self.clock.now + server_step)
                server_step *= 2
            elif task is None or moment > end:
                self.clock.advance_to(end)
                return
            else:
                assert task.worker
                wakes[task.worker] = wakes.get(task.worker, 0) + 1
                self.clock.advance_to(moment)
                self._wake(task)
            self.run()
            if until_a_call_ends and (self.ended_calls != ended or any(each.paused for each in self.workers)):
                return
        self.host.blind_spots.note(_TOO_RESTLESS)

    def pass_time_until_it_acts(self, worker: Worker, beat: OpenCall) -> None:
        """Until one of the worker's sleepers makes a system call of interest."""
        for _ in range(_MOST_WAKES):
            deadline = min((each.deadline or 0 for each in worker.sleepers), default=None)
            if deadline is None or beat.syscalls or beat.paused_at:
                return
            if (seconds := max(0, deadline - self.clock.now + 1) / SECOND) > _LONGEST_BEAT:
                return
            self.pass_time(seconds)

    def end_call(self, worker_thread: WorkerThread) -> None:
        """A pause lasts no longer than its call, though a child or a helper thread may outlive the call."""
        self.unpause(worker_thread.worker, worker_thread.call)
        worker_thread.call = None
        self.calling.remove(worker_thread)
        self.ended_calls += 1

    def unpause(self, worker: Worker, call: OpenCall | None) -> None:
        if call and call.paused_at:
            on_resuming, call.paused_at, call.reported, call.on_resuming = call.on_resuming, None, None, None
            if on_resuming:
                on_resuming()
            for task in list(worker.tasks.values()):
                if task.stopped is Step.PAUSE and task.paused_in is call:
                    self.host.tracer.wake(task)

    def next_wake(self, worker_thread: WorkerThread) -> float:
        """Seconds until this thread's call would look again by itself."""
        task = self._sleeper_of(worker_thread)
        return (task.deadline - self.clock.now) / SECOND if task and task.deadline is not None else 0.0

    def _wake_time(self, task: Task | Timer, wakes: dict[Worker, int], exact_polls: int, end: int) -> int:
        assert task.worker and task.deadline is not None
        is_spinning = task.call is not None and task.call.is_spinning
        extra = wakes.get(task.worker, 0) - (0 if is_spinning else exact_polls)
        if extra < 0 or task.worker.holds or task.deadline > end:
            return task.deadline
        # One that holds nothing keeps no heartbeat, so it may oversleep: a day of polling takes a few rounds.
        return min(end, max(task.deadline, self.clock.now + (_FIRST_OVERSLEEP << extra)))

    def _sleepers(self) -> list[Task | Timer]:
        return [each for worker in self.workers if not worker.paused for each in worker.sleepers]

    def _sleeper_of(self, worker_thread: WorkerThread) -> Task | Timer | None:
        helpers = [each for each in worker_thread.worker.sleepers if each.call is worker_thread.call]
        if worker_thread.task and worker_thread.task.deadline is not None:  # only a timer can cut its own sleep short
            helpers = [worker_thread.task, *(each for each in helpers if isinstance(each, Timer))]
        return min(helpers, key=lambda task: task.deadline or 0, default=None)

    def _retry(self, worker_thread: WorkerThread) -> bool:
        call = worker_thread.call
        if call is None or call.paused_at:
            return False
        seen, syscalls = len(call.seen), call.syscalls
        for _ in range(_SILENT_ROUNDS):
            tasks = worker_thread.worker.tasks.values()
            blocked = [task for task in tasks if task.stopped is Step.WAIT_FOR_LOCK and task.call is call]
            sleeper = None if blocked or worker_thread.worker.paused else self._sleeper_of(worker_thread)
            if sleeper and self.next_wake(worker_thread) <= _SHORT_SLEEP:
                self._beat_until(sleeper)
                self._wake_on_time(sleeper)
            elif not blocked:
                break
            for task in blocked:
                self.host.tracer.wake(task)
            self.run()
            if blocked or worker_thread.call is not call or call.syscalls > syscalls:
                break
        return worker_thread.call is not call or len(call.seen) > seen

    def _retry_backgrounds(self) -> None:
        """A thread that works for no call may wait for a kernel lock too."""
        for worker in self.workers:
            main = worker.threads[0].task
            if len(worker.tasks) == 1 and worker.status is None and (not worker.holds or (main and main.resting)):
                continue
            for task in list(worker.tasks.values()):
                if task.stopped is Step.WAIT_FOR_LOCK and task.call in (None, worker.beat) and not worker.paused:
                    self.host.tracer.wake(task)
                    self.run()

    def _beat_until(self, task: Task | Timer) -> None:
        """Give the holders' heartbeats the turns that fall before this sleeper's."""
        for _ in range(_MOST_WAKES):
            beats = [t for t in self._sleepers() if t.worker and t.worker.holds and not t.call]
            first = min(beats, key=lambda beat: beat.deadline or 0, default=None)
            if not first or first.deadline is None or task.deadline is None or first.deadline > task.deadline:
                return
            self._wake_on_time(first)
            self.run()

    def _wake_on_time(self, task: Task | Timer) -> None:
        if task.deadline is not None:
            self.clock.advance_to(task.deadline)
            self._wake(task)

    def _wake(self, sleeper: Task | Timer) -> None:
        if isinstance(sleeper, Timer):
            for task in sleeper.worker.tasks.values():
                task.woke = task.woke if task.stopped else self.clock.now
            sleeper.fire(self.clock.now)
        else:
            sleeper.woke = self.clock.now
            self.host.tracer.wake(sleeper)

    def _wait_really(self, polls: int, most_seconds: float) -> None:
        """Without a tracer, a call that polls needs real time to look again."""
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
        active = []
        for worker in self.workers:  # spelled out, since this runs at every turn
            for task in worker.tasks.values():
                if not (task.resting or task.stopped):
                    active.append(worker)
                    break
        return active

    def _asleep(self, workers: list[Worker]) -> bool:
        """Whether all their threads were asleep at one moment.

        One thread may wake another that was already looked at. So after a thread that has run since its last look,
        each of the others must be seen not to have. Those that ran last are likeliest to have run again, and go first.
        """
        tids, known = [tid for worker in workers for tid in self.watcher.awake(worker)], self._seen_asleep
        order = {tid: place for place, tid in enumerate(known)}
        looks_left = changes_left = len(tids)
        for tid in cycle(sorted(tids, key=lambda tid: -order.get(tid, len(order)))):
            activity = procfs.activity(tid, known.get(tid))
            in_vfork = activity[0] == "D" and tid in self.host.tracer.tasks and self.host.tracer.tasks[tid].in_vfork
            if (activity[0] not in "SZXT" and not in_vfork) or self._waits_for_an_allowed_server(tid):
                return False
            if activity != known.get(tid):
                known.pop(tid, None)
                known[tid], looks_left, changes_left = activity, len(tids), changes_left - 1
            if changes_left < 0:
                return False
            if not (looks_left := looks_left - 1):
                break
        return self.traced or tids == [tid for worker in workers for tid in self.watcher.awake(worker)]

    def _waits_for_an_allowed_server(self, tid: int) -> bool:
        task = self.host.tracer.tasks.get(tid)
        if not task or not task.call or task.patient_until < time.monotonic():
            return False
        return "futex" not in procfs.read(f"/proc/{tid}/wchan")

    def _check_on(self, active: list[Worker], watchdog: "_Watchdog") -> None:
        threads = {worker: self.watcher.awake(worker) for worker in active}
        # A thread that spins may be waiting for a sleeper, or keeping one from Python's interpreter lock.
        for task in self._sleepers():
            if task.worker in threads and (task.deadline or 0) <= self.clock.now + _NEARLY_DUE:
                self._wake_on_time(task)
        extensions = sum(worker_thread.call.extensions for worker_thread in self.calling if worker_thread.call)
        if extensions > watchdog.extensions:  # A long call that makes progress is not hung.
            watchdog.restart()
        watchdog.extensions = extensions
        if watchdog.has_run_out([tid for tids in threads.values() for tid in tids]):
            for worker in [worker for worker in active if not self._asleep([worker])] or active:
                self.on_hang(worker)
            watchdog.restart()
        self.longest_run = max(self.longest_run, watchdog.spent)


class _Watchdog:
    """Counts processor time, which a busy machine does not stretch. Real time is only the last resort."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.extensions = 0  # The calls under way had so many at the last check.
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
