"""Decides whom to wake, and when: which waiting calls try again after a step, and who sleeps through a jump in time.

Nothing here touches a process. `Pacer` applies these rules to real workers, and a prediction applies the same rules to
workers in memory, so the two cannot come to differ.
"""

from lockfuzz.data.history import ANY, BACKGROUND
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import OpenCall, Step, Task, Timer, Trigger, Worker, WorkerThread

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
# When the clock advances, a polling worker is woken on time this many times. Its later sleeps are lengthened, so that a
# long wait takes few polls.
EXACT_POLLS = 3
# To skip through a long wait, a polling worker's sleeps are lengthened: first to this many nanoseconds, and then to
# twice as many each time.
_FIRST_OVERSLEEP = SECOND // 4
# The clock is not advanced to a background thread's next wake if that is more than this many seconds away.
_LONGEST_BEAT = 86400


class Waker:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.service: Service | None = None
        self.seconds_to_expire = 0.0  # After this many seconds, any lease of the target has expired.
        self.workers: list[Worker] = []  # Those that still have a live process, even if only an orphaned child.
        self.calling: list[WorkerThread] = []  # The threads with a call under way, oldest call first.
        self.ended_calls = 0

    def run(self) -> None:
        """Runs the workers until every thread is at rest, without letting virtual time pass."""
        raise NotImplementedError

    def let_go(self, task: Task) -> None:
        """Lets a thread go on that is paused, or that waits for a kernel lock."""
        raise NotImplementedError

    def end_the_sleep(self, sleeper: Task | Timer) -> None:
        raise NotImplementedError

    def give_up_on_the_clock(self) -> None:
        """Is called when threads wake so often that the clock cannot reach the end of a lease."""
        raise NotImplementedError

    def sleepers_of(self, worker: Worker) -> list[Task | Timer]:
        return worker.sleepers

    def settle(self) -> None:
        """Runs the workers until they are idle, then retries waiting calls, oldest first, until none gets further."""
        self.run()
        self._retry_backgrounds()
        for _ in range(_MOST_ROUNDS):
            if not [worker_thread for worker_thread in list(self.calling) if self._retry(worker_thread)]:
                return
            self._retry_backgrounds()

    def pass_time(self, seconds: float, *, until_a_call_ends: bool = False, exact_polls: int = EXACT_POLLS) -> None:
        """Advances the virtual clock by `seconds`, waking each sleeping thread or timer as its deadline comes.

        A paused worker is not woken, just as a stopped process would not be. With `until_a_call_ends`, time stops early
        when a call ends or a worker is paused. A worker that holds no lock is woken on time `exact_polls` times, and
        after that its sleeps are lengthened to save polls.
        """
        end, ended = self.clock.now + round(seconds * SECOND), self.ended_calls
        wakes: dict[Worker, int] = {}
        server_step = _FIRST_OVERSLEEP
        at_least = self.clock.now + int(self.seconds_to_expire * SECOND)
        for count in range(_MOST_WAKES_IN_A_LEASE + exact_polls):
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
        self.give_up_on_the_clock()

    def pass_time_until_it_acts(self, worker: Worker, beat: OpenCall) -> None:
        """Lets time pass until a background thread of the worker makes a recorded system call or is paused.

        `beat` collects the background thread's system calls and pause, as if the thread were making a lock call.
        """
        worker.beat = beat
        for _ in range(MOST_WAKES):
            deadline = min((each.deadline or 0 for each in self.sleepers_of(worker)), default=None)
            if deadline is None or beat.syscalls or beat.paused_at:
                return
            if (seconds := max(0, deadline - self.clock.now) / SECOND) > _LONGEST_BEAT:
                return
            self.pass_time(seconds)

    def end_call(self, worker_thread: WorkerThread) -> None:
        """Ends the thread's call, and resumes any child process or helper thread that is still paused in the call."""
        self.unpause(worker_thread.worker, worker_thread.call)
        worker_thread.call = None
        self.calling.remove(worker_thread)
        self.ended_calls += 1

    def go_on(self, worker: Worker, thread: int, triggers: dict[type[Trigger], Trigger]) -> None:
        """Resumes a paused call, which may be set to pause or fail again."""
        call = worker.beat if thread == BACKGROUND else worker.threads[thread].call
        assert call
        call.triggers |= triggers
        call.counts[ANY] = 0
        self.unpause(worker, call)

    def unpause(self, worker: Worker, call: OpenCall | None) -> None:
        if call and call.paused_at:
            on_resuming = call.on_resuming
            call.paused_at = call.reported = call.on_resuming = None
            if on_resuming:
                on_resuming()
            for task in list(worker.tasks.values()):
                if task.stopped is Step.PAUSE and task.paused_in is call:
                    self.let_go(task)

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
        return [each for worker in self.workers if not worker.paused for each in self.sleepers_of(worker)]

    def _sleeper_of(self, worker_thread: WorkerThread) -> Task | Timer | None:
        """Returns the sleeping thread or timer whose deadline will next let this thread's call go on, or None."""
        helpers = [each for each in self.sleepers_of(worker_thread.worker) if each.call is worker_thread.call]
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
                self.let_go(task)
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
                    self.let_go(task)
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
        else:
            sleeper.woke = self.clock.now
        self.end_the_sleep(sleeper)
