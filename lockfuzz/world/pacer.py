"""Runs the workers until nothing more can happen, and lets their virtual time pass.

A step is over when every thread has answered, is stopped by the tracer, or sleeps in the kernel. The threads' states
are read from the kernel instead of guessed from a timeout, so a busy machine makes a step slower but never different.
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

FULL_PATIENCE = 3.0  # A call counts as hung after it has used this many seconds of processor time.
# These are the shortest and longest intervals, in seconds, between checks of the threads' states in /proc. A shorter
# interval finds a sleeping thread sooner, but takes processor time from a thread that is still running.
_FIRST_LOOK, _SLOWEST_LOOK = 0.0002, 0.004
_SHORT_SLEEP = 1.0  # A sleep of more than this many seconds ends only when the schedule lets time pass.
# Waiting calls retry for at most this many rounds in a step, so that the step ends even if two calls keep reacting to
# each other.
_MOST_ROUNDS = 30
# When a waiting call is retried, it is woken from at most this many sleeps in a row that lead to no recorded system
# call. After that it is left to wait.
_SILENT_ROUNDS = 4
# One advance of the virtual clock stops short after waking threads this many times. Each wake costs real time, but with
# a lower limit a frequent heartbeat would keep the clock from getting as far as the schedule asks.
MOST_WAKES = 300
# An advance of the virtual clock may wake threads this many times, instead of `MOST_WAKES`, until the clock has moved
# far enough for the lock's lease to expire.
_MOST_WAKES_IN_A_LEASE = 20_000
_TOO_RESTLESS = BlindSpot("a thread that wakes so often that the clock cannot reach the end of its lease")
# When the clock advances, a polling worker is woken on time this many times. Its later sleeps are lengthened, so that a
# long wait takes few polls.
_EXACT_POLLS = 3
# To skip through a long wait, a polling worker's sleeps are lengthened: first to this many nanoseconds, and then to
# twice as many each time.
_FIRST_OVERSLEEP = SECOND // 4
# The clock is not advanced to a background thread's next wake if that is more than this many seconds away.
_LONGEST_BEAT = 86400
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


class Pacer:
    """Decides when a step is over, wakes sleeping threads as virtual time passes, and detects hung calls."""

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
        self.seconds_to_expire = 0.0  # After this many seconds, any lease of the target has expired.
        # These are the workers that still have a live process, even if only an orphaned child.
        self.workers: list[Worker] = []
        self.threads: dict[int, WorkerThread] = {}  # This maps each channel's file descriptor to its thread.
        self.calling: list[WorkerThread] = []  # These threads have a call under way. The oldest call comes first.
        self.ended_calls = 0
        self.longest_run = 0.0  # This is the most processor time, in seconds, that workers took to come to rest.
        self.traced = watcher is host.tracer
        # This holds the last state read from /proc for each thread ID. The thread that ran most recently comes last.
        self._seen_asleep: dict[int, tuple[str, str]] = {}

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
        """Runs the workers until every thread is at rest, without letting virtual time pass."""
        self._run_until_at_rest()
        while self.host.tracer.giving_way:
            if (task := self.host.tracer.giving_way.pop()).stopped is Step.GIVE_WAY:
                self.host.tracer.wake(task)
                self._run_until_at_rest()

    def _run_until_at_rest(self) -> None:
        if self.service:
            self.service.catch_up()
        # In most steps the workers are idle already or after one short wait, so the loop below is not needed.
        elif not self._active() or (self.pump(_FIRST_LOOK) and not self._active()):
            return
        delay, watchdog = _FIRST_LOOK, _Watchdog(self.patience)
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
        """Runs the workers until they are idle, then retries waiting calls, oldest first, until none gets further."""
        self.run()
        self._retry_backgrounds()
        if not self.calling:
            return
        if not self.traced:
            self._wait_in_real_time(1, _REAL_POLL)
            return
        for _ in range(_MOST_ROUNDS):
            if not [worker_thread for worker_thread in list(self.calling) if self._retry(worker_thread)]:
                return
            self._retry_backgrounds()

    def pass_time(self, seconds: float, *, until_a_call_ends: bool = False, exact_polls: int = _EXACT_POLLS) -> None:
        """Advances the virtual clock by `seconds`, waking each sleeping thread or timer as its deadline comes.

        A paused worker is not woken, just as a stopped process would not be. With `until_a_call_ends`, time stops early
        when a call ends or a worker is paused. A worker that holds no lock is woken on time `exact_polls` times, and
        after that its sleeps are lengthened to save polls.
        """
        if not self.traced:
            self._wait_in_real_time(_EXACT_POLLS, min(seconds, _REAL_WAIT))
            return
        end, ended = self.clock.now + int(seconds * SECOND), self.ended_calls
        wakes: dict[Worker, int] = {}
        server_step = _FIRST_OVERSLEEP
        at_least = self.clock.now + int(self.seconds_to_expire * SECOND)
        for count in range(_MOST_WAKES_IN_A_LEASE):
            if count >= MOST_WAKES + exact_polls and self.clock.now >= at_least:
                return
            due = [(self._wake_time(task, wakes, exact_polls, end), task) for task in self._sleepers()]
            moment, task = min(due, key=lambda each: each[0], default=(end + 1, None))
            # A request may be waiting in the server with a timeout that lockfuzz cannot see. So the clock advances by
            # doubling amounts, and the server is told the time after each.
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
        """Lets time pass until a background thread of the worker makes a recorded system call or is paused.

        `beat` collects the background thread's system calls and pause, as if the thread were making a lock call.
        """
        for _ in range(MOST_WAKES):
            deadline = min((each.deadline or 0 for each in worker.sleepers), default=None)
            if deadline is None or beat.syscalls or beat.paused_at:
                return
            if (seconds := max(0, deadline - self.clock.now + 1) / SECOND) > _LONGEST_BEAT:
                return
            self.pass_time(seconds)

    def end_call(self, worker_thread: WorkerThread) -> None:
        """Ends the thread's call, and resumes any child process or helper thread that is still paused in the call."""
        self.unpause(worker_thread.worker, worker_thread.call)
        worker_thread.call = None
        self.calling.remove(worker_thread)
        self.ended_calls += 1

    def unpause(self, worker: Worker, call: OpenCall | None) -> None:
        if call and call.paused_at:
            on_resuming = call.on_resuming
            call.paused_at = call.reported = call.on_resuming = None
            if on_resuming:
                on_resuming()
            for task in list(worker.tasks.values()):
                if task.stopped is Step.PAUSE and task.paused_in is call:
                    self.host.tracer.wake(task)

    def next_wake(self, worker_thread: WorkerThread) -> float:
        """Returns the seconds until the thread's call would wake up by itself, or 0 if it has no deadline."""
        task = self._sleeper_of(worker_thread)
        return (task.deadline - self.clock.now) / SECOND if task and task.deadline is not None else 0.0

    def _wake_time(self, task: Task | Timer, wakes: dict[Worker, int], exact_polls: int, end: int) -> int:
        """Returns when to wake a sleeping thread or timer.

        That is its deadline, or a later time if its worker holds no lock and has already been woken several times.
        """
        assert task.worker and task.deadline is not None
        is_spinning = task.call is not None and task.call.is_spinning
        extra = wakes.get(task.worker, 0) - (0 if is_spinning else exact_polls)
        if extra < 0 or task.worker.holds or task.deadline > end:
            return task.deadline
        # A worker that holds no lock has no lease to renew, so each of its sleeps can safely last twice as long as the
        # one before. A day of polling then takes only a few wakes.
        return min(end, max(task.deadline, self.clock.now + (_FIRST_OVERSLEEP << extra)))

    def _sleepers(self) -> list[Task | Timer]:
        return [each for worker in self.workers if not worker.paused for each in worker.sleepers]

    def _sleeper_of(self, worker_thread: WorkerThread) -> Task | Timer | None:
        """Returns the sleeping thread or timer whose deadline will next let this thread's call go on, or None."""
        helpers = [each for each in worker_thread.worker.sleepers if each.call is worker_thread.call]
        # If the thread that makes the call is itself asleep, only a timer can wake it before its own deadline. So the
        # deadlines of other threads are ignored.
        if worker_thread.task and worker_thread.task.deadline is not None:
            helpers = [worker_thread.task, *(each for each in helpers if isinstance(each, Timer))]
        return min(helpers, key=lambda task: task.deadline or 0, default=None)

    def _retry(self, worker_thread: WorkerThread) -> bool:
        """Lets a waiting call try again, by retrying its kernel lock or ending its short sleep.

        Returns whether the call made progress, which means that it ended or saw something new.
        """
        call = worker_thread.call
        if call is None or call.paused_at:
            return False
        seen, syscalls = len(call.seen), call.syscalls
        for _ in range(_SILENT_ROUNDS):
            tasks = worker_thread.worker.tasks.values()
            blocked = [task for task in tasks if task.stopped is Step.WAIT_FOR_LOCK and task.call is call]
            sleeper = None if blocked or worker_thread.worker.paused else self._sleeper_of(worker_thread)
            if sleeper and self.next_wake(worker_thread) <= _SHORT_SLEEP:
                self._run_heartbeats_before(sleeper)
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
        """Lets each background thread that is blocked on a kernel lock, such as `flock`, try again to take it."""
        for worker in self.workers:
            main = worker.threads[0].task
            if len(worker.tasks) == 1 and worker.status is None and (not worker.holds or (main and main.resting)):
                continue
            for task in list(worker.tasks.values()):
                if task.stopped is Step.WAIT_FOR_LOCK and task.call in (None, worker.beat) and not worker.paused:
                    self.host.tracer.wake(task)
                    self.run()

    def _run_heartbeats_before(self, task: Task | Timer) -> None:
        """Runs the lock holders' background threads and timers that are due to wake no later than `task`."""
        for _ in range(MOST_WAKES):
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
                if not task.stopped:
                    task.woke = self.clock.now
            sleeper.fire(self.clock.now)
        else:
            sleeper.woke = self.clock.now
            self.host.tracer.wake(sleeper)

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
