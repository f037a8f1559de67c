"""One schedule's workers, in a fresh sandbox."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from lockfuzz.data.history import AWAIT, BACKGROUND, LINE, Action, Death, Event, KernelLock, Reply
from lockfuzz.worker import ENDED_BY_ITSELF
from lockfuzz.world.clock import Clock
from lockfuzz.world.containers import KINDS, PidNamespace
from lockfuzz.world.guard import guard_bystanders
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.dispatch import intercept
from lockfuzz.world.kernel import procfs, seccomp
from lockfuzz.world.launcher import Greeting
from lockfuzz.world.listing import Listing
from lockfuzz.world.pacer import Pacer
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.replies import Replies
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Channel, Lane, OpenCall, Step, Worker
from lockfuzz.world.triggers import triggers_of
from lockfuzz.world.watchers import Watcher

_SECONDS_TO_OBEY = 30
_LONGEST_DETAIL = 300
_VERIFIER = "verify"
_SECONDS_BETWEEN_KILLS = 0.05
# A worker that is told to exit or fork may take so many naps, each so many seconds at most, before it is killed.
_MOST_NAPS, _LONGEST_NAP = 50, 2


class Started(NamedTuple):
    channel: Channel
    greeting: Greeting
    lives_for_one_hold: bool = False  # it ends when it releases, or is refused
    runs_a_command: bool = False


# Given a worker's number in the schedule, and whether it is to run the second lock.
StartWorker = Callable[[int, bool], Started]


class World:
    def __init__(
        self,
        host: Host,
        start_worker: StartWorker,
        service: Service | None,
        *,
        traced: bool,
        patience: float,
        real_starts: bool = False,
        argv: tuple[str, ...] = (),
    ) -> None:
        self.host = host
        self.sandbox = host.sandbox
        self.start_worker = start_worker
        self.service = service
        self.traced = traced
        self.clock = Clock(host.shared_clock)
        self.recorder = Recorder(self.sandbox, self.clock, host.uses)
        self.recorder.argv = argv
        self.watcher: Watcher = host.tracer if traced else host.observer
        self.pacer = Pacer(host, self.watcher, self.clock, patience, self._receive, self._hung)
        self.pacer.service = service
        self.living: dict[str, Worker] = {}
        self._replies = Replies()
        self._deaths: list[Death] = []
        self._listing = Listing(host, self.recorder, traced=traced)
        self._real_starts = real_starts
        self._called_at = 0.0
        self._observed_at = 0
        self.clock_readers: tuple[str, ...] = ()  # the workers that read the clock in the latest step
        host.tracer.on_new_process = self.note_start
        host.tracer.intercept = partial(intercept, host, self.recorder, service)
        if service:
            service.begin(self._owner_of, self.clock)

    def close(self) -> None:
        self.host.tracer.intercept = guard_bystanders
        self.clock.shared.allow(0)
        for worker in self.pacer.workers:
            self._signal(worker, signal.SIGKILL, whole_family=self.traced)  # the host finds any orphans
            for lane in worker.lanes.values():
                lane.channel.close()
        self.host.end_processes()
        if self.recorder.turn:
            self.recorder.turn.close()
        if self.service:
            self.service.reset()

    def note_start(self, pid: int) -> None:
        self.clock.process_starts[pid] = self.clock.now

    def lane(self, name: str, thread: int = 0) -> Lane:
        """The worker and its thread are started if need be."""
        worker = self.living.get(name) or self._start(Action("", name))
        if thread not in worker.lanes:
            self._branch(worker.lanes[0], "add_thread", self._add_lane(worker, thread, Channel()))
        return worker.lanes[thread]

    def call(self, kind: str, action: Action) -> None:
        if action.worker not in self.living:
            self._start(action)
        lane = self.lane(action.worker, action.thread)
        path = self.address_of(action.resource, action.alias, lane.worker.folder)
        lane.call = OpenCall(kind, triggers_of(action))
        self._called_at = self.clock.seconds if self.clock.now > self._observed_at else 0.0
        self.pacer.calling.append(lane)
        if kind == "release" and lane.worker.lives_for_one_hold:
            lane.call.ends_its_process = lane.worker.doomed = True
        line = action.pause.nth if action.pause and action.pause.syscall == LINE else 0
        how = action.fault.error if action.fault else ""
        cancel_at = action.fault.at.nth if action.fault and action.fault.at.syscall == AWAIT else 0
        self._send(lane, "call", kind, action.resource, action.slot, path, action.shared, line, how, cancel_at)

    def beat(self, action: Action) -> None:
        worker = self.living[action.worker]
        worker.beat = OpenCall("beat", triggers_of(action))
        self.pacer.pass_time_until_it_acts(worker, worker.beat)

    def address_of(self, resource: str, alias: str = "", working_folder: str = "") -> str:
        """What a target is given for this resource."""
        return self.service.address if self.service else self.sandbox.spell(resource, alias, working_folder)

    def resume(self, action: Action) -> None:
        worker = self.living[action.worker]
        call = worker.beat if action.thread == BACKGROUND else worker.lanes[action.thread].call
        assert call
        call.triggers |= triggers_of(action)
        self.pacer.unpause(worker, call)

    def order(self, name: str, *order: object) -> Any:
        """Have a worker do something other than call the lock. None if it did not."""
        lane = self.lane(name)
        self._send(lane, *order)
        return self._answer(lane)

    def verify(self, resource: str, done: int, begun: int) -> tuple[str, set[str]]:
        """In a new process, of which the history has no trace. Return the complaint, and the files that it used."""
        recorder, worker = self.recorder, self.lane(_VERIFIER).worker
        complaint = self.order(_VERIFIER, "verify", self.address_of(resource), done, begun)
        self._kill(worker, whole_family=True)
        files = {each.file for each in recorder.syscalls if each.worker == _VERIFIER}
        recorder.syscalls = [each for each in recorder.syscalls if each.worker != _VERIFIER]
        recorder.clock_readers.pop(_VERIFIER, None)
        del recorder.workers[worker.pid]
        self._deaths = [each for each in self._deaths if each.worker != _VERIFIER]
        self.files_changed()
        return "verify did not return." if complaint is None else self.shareable(complaint), files

    def fork(self, parent: str, child: str) -> None:
        lane = self.lane(parent)
        worker = Worker(child, lane.worker.folder, container=lane.worker.container)
        worker.lives_for_one_hold = lane.worker.lives_for_one_hold
        self._branch(lane, "fork", self._add_lane(worker, 0, Channel()))

    def end(self, name: str, how: str, *, whole_family: bool = False) -> None:
        """By SIGKILL, SIGTERM or a normal exit. One that outlasts the gentler ways is killed."""
        worker = self.living[name]
        worker.doomed = True
        for lane in worker.lanes.values():
            if lane.call:
                lane.call.ends_its_process = False  # so this is no release
        untraced_family = self.watcher.processes(worker) if whole_family and not self.traced else []
        if how == "SIGTERM":
            self._terminate(worker, whole_family=whole_family)
        if how != "SIGKILL" and worker.status is None:
            self._send(worker.lanes[0], "exit")
            self._wait_for(worker.lanes[0], lambda: worker.status is not None)
        self._kill(worker, whole_family=whole_family)
        for pid in untraced_family:
            _kill_orphan(pid)

    def files_changed(self) -> None:
        self._listing.forget()

    def kernel_locks(self) -> tuple[KernelLock, ...]:
        return tuple(
            dict.fromkeys(
                KernelLock(worker.name, self.recorder.label(inode), kind, extent)
                for worker in self.living.values()
                for pid in self.watcher.processes(worker)
                for kind, inode, extent in procfs.locks(pid)
            )
        )

    def open_inodes(self) -> Iterator[int]:
        """The label of a file in the sandbox, for each descriptor of a worker that leads to one."""
        for pid in (pid for worker in self.living.values() for pid in self.watcher.processes(worker)):
            for descriptor, path in procfs.open_files(pid).items():
                if self.sandbox.contains(path):
                    yield self.recorder.label(os.stat(f"/proc/{pid}/fd/{descriptor}").st_ino)

    def observe(self, action: Action) -> Event:
        """Let everything come to rest, and say what happened since the last time."""
        self.pacer.settle()
        while self.watcher.dead:
            self._bury()
            self.pacer.settle()
        for lane in self.pacer.calling:
            assert lane.call
            self._replies.under_way(lane.worker.name, lane.thread, lane.call, action)
        for worker in self.living.values():
            if worker.beat:
                self._replies.of_a_beat(worker, worker.beat, action)
        if self.service:
            self.recorder.settle_request(self.service)
        syscalls, self.recorder.syscalls = tuple(self.recorder.syscalls), []
        self.clock_readers, self.recorder.clock_readers = tuple(self.recorder.clock_readers), {}
        lost, granted = self.service.observe() if self.service else ((), ())
        replies, files = self._replies.take(self._count_descriptors), self._listing.after(syscalls)
        deaths, self._deaths = tuple(self._deaths), []
        called_at, self._called_at, self._observed_at = self._called_at, 0.0, self.clock.now
        return Event(action, self.clock.seconds, replies, syscalls, deaths, files, (), lost, granted, called_at)

    def shareable(self, text: str) -> str:
        """A target's words, without the sandbox's path or a password."""
        return self.sandbox.shorten(self.service.without_secrets(text) if self.service else text)[:_LONGEST_DETAIL]

    def _start(self, first: Action) -> Worker:
        earlier = list(self.recorder.workers.values())
        number = len(earlier) + 1
        self.clock.allow_readings()
        started = self.start_worker(number, first.beside)
        worker = Worker(first.worker, self.sandbox.locks, lives_for_one_hold=started.lives_for_one_hold)
        worker.runs_a_command = started.runs_a_command
        self._welcome(self._add_lane(worker, 0, started.channel), started.greeting)
        if first.container:
            kind = KINDS[first.container]
            worker.container = PidNamespace(number, f"container-{number}" if kind.has_own_name else "")
            # The one before is most likely whoever holds, or held last.
            before = max(reversed(earlier), key=lambda each: (each.holds, each.has_held), default=None)
            if kind.reuses_a_pid and before:
                worker.shown_pid = before.shown_pid or before.pid
            self.order(worker.name, "enter_container", seccomp.identity_filter(), worker.container.host_name)
        return worker

    def _owner_of(self, pid: int) -> str:
        return next((name for name, worker in self.living.items() if pid in self.watcher.processes(worker)), "")

    def _add_lane(self, worker: Worker, thread: int, channel: Channel) -> Lane:
        lane = worker.lanes[thread] = self.pacer.lanes[channel.descriptor] = Lane(worker, thread, channel)
        if thread == 0:
            self.living[worker.name] = worker
            self.pacer.workers.append(worker)
        return lane

    def _welcome(self, lane: Lane, greeting: tuple[int, int, int]) -> None:
        lane.worker.pid, tid, lane.line_address = greeting
        if not lane.thread and not self._real_starts:
            self.note_start(lane.worker.pid)
        self.recorder.workers[lane.worker.pid] = lane.worker
        lane.task = self.watcher.adopt(lane.worker, tid)
        lane.task.lane, lane.task.resting = lane, True

    def _branch(self, lane: Lane, order: str, new: Lane) -> None:
        """Have a worker start a thread or a child, which greets us on a channel of its own."""
        lane.answer = None
        if lane.task:
            lane.task.resting = False
        lane.channel.hand_over(order, new.channel)
        self.pacer.run()
        for other in lane.worker.lanes.values() if lane.answer is None else ():
            self.pacer.unpause(lane.worker, other.call)  # it has a mutex that the fork waits for
        self._answer(lane)
        if new.answer is None and not self.traced:  # an orphan is not among the threads that we look at
            self.host.wait([new.channel.descriptor], _SECONDS_TO_OBEY)
            self.pacer.pump(0)
        self._wait_for(lane, lambda: new.answer is not None)
        if new.answer:
            self._welcome(new, new.answer)
        elif new.worker is not lane.worker:
            new.worker.status = -signal.SIGKILL
            self.watcher.dead.append(new.worker)

    def _send(self, lane: Lane, *order: object) -> None:
        lane.answer = None
        self.clock.allow_readings()
        if lane.task:
            lane.task.resting, lane.task.woke = False, self.clock.now
        lane.channel.send(*order)

    def _wait_for(self, lane: Lane, done: Callable[[], bool]) -> None:
        self.pacer.run()
        for _ in range(_MOST_NAPS):
            if done() or not 0 < (seconds := self.pacer.next_wake(lane)) <= _LONGEST_NAP:
                return
            self.pacer.pass_time(seconds + 1e-9)

    def _answer(self, lane: Lane) -> Any:
        self._wait_for(lane, lambda: lane.answer is not None)
        if lane.answer is None:
            self._kill(lane.worker)
        return lane.answer

    def _receive(self, lane: Lane) -> None:
        received = lane.channel.receive()
        if received is None:
            del self.pacer.lanes[lane.channel.descriptor]
            received = None, False
        lane.answer, rests = received
        if lane.task:
            lane.task.resting = rests
        if lane.call and lane.answer:
            status, detail, error, pid = lane.answer
            lane.worker.holds += {"held": 1, "released": -1}.get(status, 0)
            lane.worker.has_held |= status == "held"
            names = self.recorder.name_of_process(pid) if pid else ""
            detail = self.shareable(detail) if status == "raised" else detail
            self._end_call(lane, Reply(lane.worker.name, status, lane.thread, detail, error, names, lane.call.faulted))
            if status == "busy" and lane.worker.lives_for_one_hold:
                lane.worker.doomed = True
                self._send(lane, "exit")

    def _end_call(self, lane: Lane, reply: Reply | None) -> None:
        lane.call = None
        self.pacer.calling.remove(lane)
        self.pacer.ended_calls += 1
        if reply:
            self._replies.ended(lane.worker, reply)

    def _count_descriptors(self, worker: Worker) -> int:
        count = procfs.descriptor_count(worker.pid)
        worker.fewest_descriptors = min(count, worker.fewest_descriptors or count)
        if count <= worker.fewest_descriptors + 1 or worker.beat or any(each.call for each in worker.lanes.values()):
            return count
        self.order(worker.name, "collect")  # what only waits for the garbage collector is no leak
        return procfs.descriptor_count(worker.pid)

    def _hung(self, worker: Worker) -> None:
        for lane in worker.lanes.values():
            if lane.call and not worker.doomed:
                self._end_call(lane, Reply(worker.name, "hung", lane.thread))
                worker.doomed = True
        self._signal(worker, signal.SIGKILL, whole_family=True)

    def _terminate(self, worker: Worker, *, whole_family: bool) -> None:
        paused = [task for task in worker.tasks.values() if task.stopped is Step.PAUSE]
        if self.traced:
            for pid in self.watcher.processes(worker) if whole_family else [worker.pid]:
                self.host.tracer.send(pid, signal.SIGTERM)
        else:
            self._signal(worker, signal.SIGTERM, whole_family=whole_family)
            self.host.tracer.deliver(list(worker.tasks.values()), signal.SIGTERM)
        for task in paused:
            self.host.tracer.wake(task)
        self.pacer.run()

    def _signal(self, worker: Worker, number: int, *, whole_family: bool) -> None:
        alive = [worker.pid] if worker.pid and worker.status is None else []
        for pid in self.watcher.processes(worker) if whole_family else alive:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _kill(self, worker: Worker, *, whole_family: bool = False) -> None:
        while worker.status is None or (whole_family and worker.tasks):
            self._signal(worker, signal.SIGKILL, whole_family=whole_family)
            self.pacer.pump(_SECONDS_BETWEEN_KILLS)
        self._bury()

    def _bury(self) -> None:
        while self.watcher.dead:
            worker = self.watcher.dead.pop(0)
            if self.traced and worker.pid:
                self.host.reap(worker.pid)
            for lane in worker.lanes.values():
                if lane.call:
                    has_released = lane.call.ends_its_process and (worker.status or 0) >= 0
                    reply = Reply(worker.name, "released", faulted=lane.call.faulted)
                    self._end_call(lane, reply if has_released else None)
                self.pacer.lanes.pop(lane.channel.descriptor, None)
                lane.channel.close()
            del self.living[worker.name]
            if not worker.tasks:
                self.pacer.workers.remove(worker)
            worker.holds = 0
            is_expected = worker.doomed or worker.status == ENDED_BY_ITSELF
            self._deaths.append(Death(worker.name, worker.status or 0, stray=not is_expected))


def _kill_orphan(pid: int) -> None:
    """With its parents dead it is our child, unless one of them reaped it."""
    with suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
