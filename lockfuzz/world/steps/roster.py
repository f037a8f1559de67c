"""Lists a schedule's workers and their calls under way, and sets going those that are paused or asleep."""

from lockfuzz.data.history import ANY, BACKGROUND, Action
from lockfuzz.world.record.trace import How
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import OpenCall, Step, Task, Timer, Worker, WorkerThread


class Roster:
    def __init__(self, scene: Scene) -> None:
        self._clock, self._tracer, self._recorder = scene.clock, scene.tracer, scene.recorder
        self.living: dict[str, Worker] = {}
        self.present: list[Worker] = []  # Those that still have a live process, even if only an orphaned child.
        self.threads: dict[int, WorkerThread] = {}  # By the descriptor of its channel.
        self.calling: list[WorkerThread] = []  # The threads with a call under way, oldest call first.
        self.ended_calls = self.sleeps = 0

    def active(self) -> list[Worker]:
        """Returns the workers with a thread that is neither waiting for an order nor stopped by the tracer."""
        active = []
        for worker in self.present:  # Plain loops are faster than a comprehension here, and this is a hot path.
            for task in worker.tasks.values():
                if not (task.resting or task.stopped):
                    active.append(worker)
                    break
        return active

    def sleepers(self) -> list[Task | Timer]:
        return [each for worker in self.present if not worker.paused for each in worker.sleepers]

    def end_call(self, worker_thread: WorkerThread) -> None:
        """Ends the thread's call, and resumes any child process or helper thread that is still paused in the call."""
        self.unpause(worker_thread.worker, worker_thread.call)
        worker_thread.call = None
        self.calling.remove(worker_thread)
        self.ended_calls += 1

    def go_on(self, worker: Worker, resume: Action) -> None:
        """Resumes a paused call, which may be set to pause or fail again."""
        call = worker.beat if resume.thread == BACKGROUND else worker.threads[resume.thread].call
        assert call
        call.pause, call.fault = resume.pause or call.pause, resume.fault or call.fault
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
                    self._tracer.wake(task)

    def wake_at(self, moment: int | None, sleeper: Task | Timer) -> None:
        """Advances the clock to `moment`, and ends the sleep. With None, the sleep has ended already."""
        if moment is None:
            return
        assert sleeper.worker
        self._clock.advance_to(moment)
        self.sleeps, now = self.sleeps + 1, self._clock.now
        self._recorder.note(How.WAKES, sleeper.worker, cause=bool(sleeper.worker.beat))
        if isinstance(sleeper, Timer):
            for task in sleeper.worker.tasks.values():
                if not task.stopped:
                    task.woke = now
            sleeper.fire(now)
        else:
            sleeper.woke = now
            self._tracer.wake(sleeper)
