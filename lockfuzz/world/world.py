"""Runs the actions of one schedule on real workers in a fresh sandbox, and reports each step as an event."""

import signal
from functools import partial

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import AWAIT, BODY_RAISES, LINE, Action, Event, KernelLock
from lockfuzz.world.intercept.dispatch import intercept
from lockfuzz.world.kernel import procfs
from lockfuzz.world.record.trace import How
from lockfuzz.world.scene import Scene
from lockfuzz.world.state.tasks import OpenCall
from lockfuzz.world.steps.inspector import Inspector
from lockfuzz.world.steps.listing import Listing
from lockfuzz.world.steps.pacer import Allowance, Pacer
from lockfuzz.world.steps.reaper import BUSY_THREAD
from lockfuzz.world.steps.replies import Replies
from lockfuzz.world.steps.waker import UntracedWaker, Waker
from lockfuzz.world.steps.workers import Births, Workers
from lockfuzz.world.time.clock import SECOND

_PATIENCE_WITH_A_BUSY_THREAD = 0.2  # With a thread that never rests, each step would otherwise take seconds.


class World:
    """The workers, clock and storage of one schedule. A hazard acts on them, and `observe` reports the outcome."""

    def __init__(self, scene: Scene, births: Births, allowance: Allowance) -> None:
        self.scene, self.traced = scene, scene.host.can_trace
        self.host, self.sandbox, self.service = scene.host, scene.sandbox, scene.service
        self.clock, self.pids, self.recorder = scene.clock, scene.pids, scene.recorder
        self.trace, self.address_of = scene.recorder.trace, scene.address_of
        if BUSY_THREAD in scene.blind_spots:
            allowance = Allowance(min(allowance.seconds, _PATIENCE_WITH_A_BUSY_THREAD))
        self.pacer = Pacer(scene, allowance)
        self.roster, self.waker = self.pacer.roster, (Waker if self.traced else UntracedWaker)(scene, self.pacer)
        self.pass_time = self.waker.pass_time
        self.replies = Replies(scene)
        self.shareable = self.replies.shareable
        self.workers = Workers(scene, self.pacer, self.waker, self.replies, births)
        self.inspector = Inspector(scene, self.workers, self.replies, self.files_changed)
        self._listing = Listing(self.host, self.recorder)
        self._called_at = 0.0
        self._observed_at = 0
        scene.tracer.family, scene.tracer.intercept = self.workers.processes, partial(intercept, scene)
        if self.service:
            self.service.begin(self.clock)

    def close(self) -> None:
        scene = self.scene
        scene.tracer.intercept = scene.guard.intercept
        scene.tracer.family = self.recorder.trace = None
        self.clock.shared.allow(0)
        for worker in self.roster.present:
            # Any child processes that this signal misses are killed by `end_processes` below.
            self.workers.reaper.send_signal(worker, signal.SIGKILL, whole_family=self.traced)
            for worker_thread in worker.threads.values():
                worker_thread.channel.close()
        self.host.end_processes()
        scene.close_the_storage()
        if scene.sockets.turn:
            scene.sockets.turn.close()
        if self.service:
            self.service.reset()

    def call(self, kind: str, action: Action) -> None:
        """Tells a worker to begin a call, such as an acquire, without waiting for it. Starts the worker if need be."""
        self.recorder.note(How.CALLS, None)
        if action.worker not in self.workers.living:
            self.workers.start(action)
        worker_thread = self.workers.thread(action.worker, action.thread)
        path = self.address_of(action.resource, action.alias, worker_thread.worker.folder)
        worker_thread.call = OpenCall(kind, action.pause, action.fault, spare_syscalls=self.pacer.allowance.syscalls)
        now = self.clock.now
        self._called_at = now / SECOND if now > self._observed_at else 0.0
        self.roster.calling.append(worker_thread)
        if self.trace:
            self.trace.set_going(worker_thread.worker)
        if worker_thread.worker.runs.a_race:
            self.workers.send(worker_thread, "operate", action.operation, path, action.worker)
            return
        if kind == "release" and worker_thread.worker.runs.for_one_hold:
            worker_thread.call.ends_its_process = worker_thread.worker.death_is_expected = True
        line = action.pause.nth if action.pause and action.pause.syscall == LINE else 0
        how = action.fault.error if action.fault else ""
        cancel_at = action.fault.at.nth if action.fault and action.fault.at.syscall == AWAIT else 0
        arguments = action.resource, action.slot, path, action.shared
        self.workers.send(worker_thread, "call", kind, *arguments, line, how, cancel_at, action.how == BODY_RAISES)

    def beat(self, action: Action) -> None:
        """Lets time pass until a background thread of the worker acts. The action's pause or fault applies to it."""
        beat = OpenCall("beat", action.pause, action.fault)
        self.waker.pass_time_until_it_acts(self.workers.living[action.worker], beat)

    def set_outage(self, name: str, *, lasts: bool) -> None:
        """During an outage a worker cannot connect to the server or, if there is none, write to the sandbox."""
        if worker := self.workers.living.get(name):
            worker.has_an_outage = lasts

    def resume(self, action: Action) -> None:
        worker = self.workers.living[action.worker]
        if self.trace:
            self.trace.set_going(worker)
        self.roster.go_on(worker, action)

    def files_changed(self) -> None:
        self._listing.forget()
        self.pids.forget_paths()

    def kernel_locks(self) -> tuple[KernelLock, ...]:
        return tuple(
            dict.fromkeys(
                KernelLock(worker.name, self.recorder.label(inode), kind, extent)
                for worker in self.workers.living.values()
                for pid in self.pacer.watcher.processes(worker)
                for kind, inode, extent in procfs.locks(pid)
            )
        )

    def observe(self, action: Action) -> Event:
        """Lets all workers come to rest, and returns an event with everything that happened since the last event."""
        scene = self.scene
        self.waker.settle()
        while self.pacer.watcher.dead:
            self.workers.reaper.clean_up_the_dead()
            self.waker.settle()
        scene.guard.refusals.end_the_run_if_any()
        if scene.shortage:
            raise UsageError(scene.shortage)
        self.replies.add_unfinished(self.roster.calling, self.workers.living.values(), action)
        if self.service:
            scene.sockets.settle_request(self.service)
        if storage := scene.storage:
            storage.end_a_step()
            self.files_changed()
        syscalls, self.recorder.syscalls = tuple(self.recorder.syscalls), []
        lost, granted = self.service.observe() if self.service else ((), ())
        replies, files = self.replies.take(self.workers.count_descriptors), self._listing.after(syscalls)
        deaths, self.replies.deaths = tuple(self.replies.deaths), []
        called_at, self._called_at = self._called_at, 0.0
        results, self.replies.results = tuple(self.replies.results), []
        observed = tuple(self.replies.shown(result) for worker, result in results if not worker)
        self._observed_at = self.clock.now
        now = self._observed_at / SECOND
        event = Event(action, now, replies, syscalls, deaths, files, (), lost, granted, called_at, observed=observed)
        event._results = results
        if storage:
            storage.complete(event)
        return event

    def end_a_step(self, action: Action, event: Event | None) -> None:
        if trace := self.recorder.trace:  # The recorder lets go of a trace that has grown too long.
            trace.end_a_step(action, event, self.clock.now, self.roster.present)
