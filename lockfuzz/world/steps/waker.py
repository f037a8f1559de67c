"""Decides whom to wake, and when: which waiting calls try again after a step, and who sleeps through a jump in time."""

import re
import time
from collections.abc import Callable

from lockfuzz.data.history import BlindSpot
from lockfuzz.world.kernel import procfs
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import OpenCall, Step, Task, Timer, Worker, WorkerThread
from lockfuzz.world.steps.pacer import SLOWEST_LOOK, Pacer
from lockfuzz.world.time.clock import SECOND

_SHORT_SLEEP = 1.0  # A sleep of more than this many seconds ends only when the schedule lets time pass.
_MOST_ROUNDS = 30  # Of retries in a step, so that it ends even if two calls keep reacting to each other.
_SILENT_ROUNDS = 4  # A waiting call is left to wait after this many sleeps in a row with no recorded system call.
# One advance of the virtual clock stops short after waking threads this many times. Each wake costs real time, but with
# a lower limit a frequent heartbeat would keep the clock from getting as far as the schedule asks.
MOST_WAKES = 300
_MOST_WAKES_IN_A_LEASE = 20_000  # This limit applies instead until the clock has moved far enough to end a lease.
# When the clock advances, a polling worker is woken on time this many times. Then its sleeps are lengthened, first to
# `_FIRST_OVERSLEEP` and then to twice as long each time, so that a long wait takes few polls.
EXACT_POLLS = 3
_FIRST_OVERSLEEP = SECOND // 4
_LONGEST_BEAT = 86400  # Seconds. The clock is not advanced to a background thread's wake that is further away.
# A worker that is told to exit or fork is killed if it first sleeps more often than this, or for more seconds.
_MOST_SLEEPS, _LONGEST_SLEEP = 50, 2
# Without a tracer, waiting takes real time: at most these seconds for a call to poll again, and for time to pass.
_REAL_POLL, _REAL_WAIT = 0.3, 10.0
_POLLING = re.compile("sleep|poll|^0$")  # The /proc wchan of a thread that may be sleeping between two polls.
_TOO_RESTLESS = BlindSpot("a thread that wakes so often that the clock cannot reach the end of its lease")


class Waker:
    def __init__(self, scene: Scene, pacer: Pacer) -> None:
        self.clock, self.service, self.tracer = scene.clock, scene.service, scene.tracer
        self._blind_spots = scene.blind_spots
        self._pacer, self._roster, self.run = pacer, pacer.roster, pacer.run
        self.seconds_to_expire = 0.0  # After this many seconds, any lease of the target has expired.

    def settle(self) -> None:
        """Runs the workers until they are idle, then retries waiting calls, oldest first, until none gets further."""
        self.run()
        self._retry_backgrounds()
        for _ in range(_MOST_ROUNDS):
            if not [worker_thread for worker_thread in list(self._roster.calling) if self._retry(worker_thread)]:
                return
            self._retry_backgrounds()

    def pass_time(self, seconds: float, *, until_a_call_ends: bool = False, exact_polls: int = EXACT_POLLS) -> None:
        """Advances the virtual clock by `seconds`, waking each sleeping thread or timer as its deadline comes.

        A paused worker is not woken, just as a stopped process would not be. With `until_a_call_ends`, time stops early
        when a call ends or a worker is paused.
        """
        end, ended = self.clock.now + round(seconds * SECOND), self._roster.ended_calls
        wakes: dict[Worker, int] = {}
        server_step = _FIRST_OVERSLEEP
        at_least = self.clock.now + int(self.seconds_to_expire * SECOND)
        for count in range(_MOST_WAKES_IN_A_LEASE + exact_polls):
            if count >= MOST_WAKES + exact_polls and self.clock.now >= at_least:
                return
            due = [(self._wake_time(task, wakes, exact_polls, end), task) for task in self._roster.sleepers()]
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
                self._roster.wake_at(moment, task)
            self.run()
            if until_a_call_ends and (
                self._roster.ended_calls != ended or any(each.paused for each in self._roster.present)
            ):
                return
        self._blind_spots.note(_TOO_RESTLESS)

    def wait_for(self, worker_thread: WorkerThread, done: Callable[[], bool]) -> None:
        """Runs the workers until `done()` is true or the thread is stuck. Time passes for the thread's short sleeps."""
        self.run()
        for _ in range(_MOST_SLEEPS):
            if done() or not 0 < (seconds := self.next_wake(worker_thread)) <= _LONGEST_SLEEP:
                return
            self.pass_time(seconds)

    def pass_time_until_it_acts(self, worker: Worker, beat: OpenCall) -> None:
        """Lets time pass until a background thread of the worker makes a recorded system call or is paused."""
        worker.beat = beat
        for _ in range(MOST_WAKES):
            deadline = min((each.deadline or 0 for each in worker.sleepers), default=None)
            if deadline is None or beat.syscalls or beat.paused_at:
                return
            if (seconds := max(0, deadline - self.clock.now) / SECOND) > _LONGEST_BEAT:
                return
            self.pass_time(seconds)

    def next_wake(self, worker_thread: WorkerThread) -> float:
        """Returns the seconds until the thread's call would wake up by itself, or 0 if it has no deadline."""
        task = self._sleeper_of(worker_thread)
        return (task.deadline - self.clock.now) / SECOND if task and task.deadline is not None else 0.0

    def _wake_time(self, task: Task | Timer, wakes: dict[Worker, int], exact_polls: int, end: int) -> int:
        assert task.worker and task.deadline is not None
        is_spinning = task.call is not None and task.call.is_spinning
        extra = wakes.get(task.worker, 0) - (0 if is_spinning else exact_polls)
        if extra < 0 or task.worker.holds or task.deadline > end:
            return task.deadline
        # A worker that holds no lock has no lease to renew, so it can safely oversleep.
        return min(end, max(task.deadline, self.clock.now + (_FIRST_OVERSLEEP << extra)))

    def _sleeper_of(self, worker_thread: WorkerThread) -> Task | Timer | None:
        """Returns the sleeping thread or timer whose deadline will next let this thread's call go on, or None."""
        helpers = [each for each in worker_thread.worker.sleepers if each.call is worker_thread.call]
        # If the thread that makes the call is itself asleep, only a timer can wake it before its own deadline.
        if worker_thread.task and worker_thread.task.deadline is not None:
            helpers = [worker_thread.task, *(each for each in helpers if isinstance(each, Timer))]
        return min(helpers, key=lambda task: task.deadline or 0, default=None)

    def _retry(self, worker_thread: WorkerThread) -> bool:
        """Retries a waiting call's kernel lock, or ends its short sleep. Returns whether it ended or saw news."""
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
                self._roster.wake_at(sleeper.deadline, sleeper)
            elif not blocked:
                break
            for task in blocked:
                self.tracer.wake(task)
            self.run()
            if blocked or worker_thread.call is not call or call.syscalls > syscalls:
                break
        return worker_thread.call is not call or len(call.seen) > seen

    def _retry_backgrounds(self) -> None:
        """Lets each background thread that is blocked on a kernel lock, such as `flock`, try again to take it."""
        for worker in self._roster.present:
            main = worker.threads[0].task
            if len(worker.tasks) == 1 and worker.status is None and (not worker.holds or (main and main.resting)):
                continue
            for task in list(worker.tasks.values()):
                if task.stopped is Step.WAIT_FOR_LOCK and task.call in (None, worker.beat) and not worker.paused:
                    self.tracer.wake(task)
                    self.run()

    def _run_heartbeats_before(self, task: Task | Timer) -> None:
        """Runs the lock holders' background threads and timers that are due to wake no later than `task`."""
        for _ in range(MOST_WAKES):
            beats = [t for t in self._roster.sleepers() if t.worker and t.worker.holds and not t.call]
            first = min(beats, key=lambda beat: beat.deadline or 0, default=None)
            if not first or first.deadline is None or task.deadline is None or first.deadline > task.deadline:
                return
            self._roster.wake_at(first.deadline, first)
            self.run()


class UntracedWaker(Waker):
    """Without a tracer, the workers sleep in real time, and wake by themselves."""

    def settle(self) -> None:
        self.run()
        if self._roster.calling:
            self._wait_for_polls(1, _REAL_POLL)

    def pass_time(self, seconds: float, *, until_a_call_ends: bool = False, exact_polls: int = EXACT_POLLS) -> None:
        self._wait_for_polls(EXACT_POLLS, min(seconds, _REAL_WAIT))

    def _wait_for_polls(self, polls: int, most_seconds: float) -> None:
        """Waits until each polling call has woken up `polls` times, or until a call ends."""
        pacer, roster = self._pacer, self._roster
        give_up, ended = time.monotonic() + most_seconds, roster.ended_calls
        for _ in range(polls):
            tids = [tid for worker_thread in roster.calling for tid in pacer.watcher.awake(worker_thread.worker)]
            before = {t: procfs.activity(t) for t in tids if _POLLING.search(procfs.read(f"/proc/{t}/wchan"))}
            while any(procfs.activity(tid) == activity for tid, activity in before.items()):
                if roster.ended_calls != ended or time.monotonic() > give_up:
                    return
                pacer.pump(SLOWEST_LOOK)
            self.run()
