"""Runs the actions of one schedule on real workers in a fresh sandbox, and reports each step as an event."""

import signal
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from lockfuzz.data.errors import UsageError
from lockfuzz.data.exchange import Request, text_or_digest
from lockfuzz.data.history import AWAIT, BODY_RAISES, LINE, Action, BlindSpot, Event, KernelLock, Reply
from lockfuzz.data.words import shortened
from lockfuzz.worker import INCOMPARABLE
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.dispatch import intercept
from lockfuzz.world.kernel import procfs
from lockfuzz.world.listing import Listing
from lockfuzz.world.pacer import FULL_PATIENCE, Allowance, Pacer
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.replies import Replies
from lockfuzz.world.service import Service
from lockfuzz.world.storage.ext4 import Disk
from lockfuzz.world.storage.nfs.mount import Mount, MountOptions
from lockfuzz.world.tasks import OpenCall, Worker, WorkerThread
from lockfuzz.world.trace import How, Trace
from lockfuzz.world.triggers import triggers_of
from lockfuzz.world.watchers import Watcher
from lockfuzz.world.workers import VERIFIER, StartWorker, Workers

_LONGEST_DETAIL, _LONGEST_RESULT = 400, 2000  # How many characters a history shows.
NO_ANSWER_FROM_VERIFY = "verify did not return."
_SECONDS_TO_WRITE_A_STACK, _PATIENCE_WITH_A_BUSY_THREAD = 0.1, 0.2
_BUSY_THREAD = BlindSpot(
    "a thread that keeps running between calls",
    outlasts=True,
    advice="Each step waits until all threads are at rest, so lockfuzz ended that worker. Let the thread sleep.",
)


class World:
    """The workers, clock and storage of one schedule. A hazard acts on them, and `observe` reports the outcome."""

    def __init__(
        self,
        host: Host,
        start_worker: StartWorker,
        service: Service | None,
        *,
        traced: bool,
        allowance: Allowance,
        real_starts: bool = False,
        argv: tuple[str, ...] = (),
        clock: Clock,
        trace: Trace | None = None,
        seeds: int | None = 0,
    ) -> None:
        self.host = host
        self.sandbox = host.sandbox
        self.service = service
        self.traced = traced
        self.clock = clock
        self.recorder = Recorder(self.sandbox, self.clock, host.uses)
        self.trace = self.recorder.trace = trace
        self.recorder.argv, self.recorder.has_a_service = argv, service is not None
        self.watcher: Watcher = host.tracer if traced else host.observer
        if _BUSY_THREAD in host.blind_spots:  # With a thread that never rests, each step would otherwise take seconds.
            allowance = Allowance(min(allowance.seconds, _PATIENCE_WITH_A_BUSY_THREAD))
        self.pacer = Pacer(host, self.watcher, self.recorder, allowance, self._receive, self._kill_a_hung_worker)
        self.pacer.service = service
        self._replies = Replies()
        self.workers = Workers(
            start_worker, self.pacer, self.recorder, self._replies, real_starts=real_starts, seeds=seeds
        )
        self._listing = Listing(host, self.recorder, traced=traced)
        self.results: list[tuple[str, str]] = []  # They become the `_results` of this step's event.
        self.error_outputs: list[str] = []  # What each operation that succeeded wrote to its standard error.
        self._called_at = 0.0
        self._observed_at = 0
        host.tracer.family = self.workers.processes
        host.tracer.intercept = partial(intercept, host, self.recorder, service)
        if service:
            service.begin(self.clock)

    def close(self) -> None:
        self.host.tracer.intercept = self.host.guard.intercept
        self.host.tracer.family = self.recorder.trace = None
        self.clock.shared.allow(0)
        for worker in self.pacer.workers:
            # Any child processes that this signal misses are killed by `end_processes` below.
            self.workers.send_signal(worker, signal.SIGKILL, whole_family=self.traced)
            for worker_thread in worker.threads.values():
                worker_thread.channel.close()
        self.host.end_processes()
        self._close_the_storage()
        if self.recorder.turn:
            self.recorder.turn.close()
        if self.service:
            self.service.reset()

    def call(self, kind: str, action: Action) -> None:
        """Tells a worker to begin a call, such as an acquire, without waiting for it. Starts the worker if need be."""
        self.recorder.note(How.CALLS, None)
        if action.worker not in self.workers.living:
            self.workers.start(action)
        worker_thread = self.workers.thread(action.worker, action.thread)
        path = self.address_of(action.resource, action.alias, worker_thread.worker.folder)
        worker_thread.call = OpenCall(kind, triggers_of(action), spare_syscalls=self.pacer.allowance.syscalls)
        now = self.clock.now
        self._called_at = now / SECOND if now > self._observed_at else 0.0
        self.pacer.calling.append(worker_thread)
        if self.trace:
            self.trace.set_going(worker_thread.worker)
        if worker_thread.worker.runs_a_race:
            self.workers.send(worker_thread, "operate", action.operation, path, action.worker)
            return
        if kind == "release" and worker_thread.worker.lives_for_one_hold:
            worker_thread.call.ends_its_process = worker_thread.worker.death_is_expected = True
        line = action.pause.nth if action.pause and action.pause.syscall == LINE else 0
        how = action.fault.error if action.fault else ""
        cancel_at = action.fault.at.nth if action.fault and action.fault.at.syscall == AWAIT else 0
        self.workers.send(
            worker_thread,
            "call",
            kind,
            action.resource,
            action.slot,
            path,
            action.shared,
            line,
            how,
            cancel_at,
            action.how == BODY_RAISES,
        )

    def beat(self, action: Action) -> None:
        """Lets time pass until a background thread of the worker, such as a heartbeat, makes a system call.

        Any pause or fault in the action applies to that thread.
        """
        self.pacer.pass_time_until_it_acts(self.workers.living[action.worker], OpenCall("beat", triggers_of(action)))

    def set_outage(self, name: str, *, lasts: bool) -> None:
        """Starts or ends an outage for the named worker.

        During an outage the worker cannot connect to the server or, if there is no server, write to the sandbox.
        """
        if worker := self.workers.living.get(name):
            worker.has_an_outage = lasts

    def mount(self, options: MountOptions) -> None:
        """Puts the sandbox on simulated NFS. Each worker that starts afterwards gets a machine of its own."""
        self._close_the_storage()
        self.recorder.storage, self.workers.are_machines = Mount(self.host, self.recorder, options), True

    def cut_off(self, name: str, seconds: float) -> bool:
        """Cuts the worker's machine off from the NFS server, and lets `seconds` pass.

        If the worker holds no lock on the server, it only returns False.
        """
        storage, worker = self.recorder.storage, self.workers.living[name]
        if not (isinstance(storage, Mount) and storage.cut_off(worker)):
            return False
        worker.is_frozen = True
        self.pacer.pass_time(seconds)
        worker.is_frozen = False
        return True

    def follow_the_disk(self) -> None:
        """Starts to track the changes to files that a power cut could undo."""
        self.recorder.storage = Disk(self.host, self.recorder)

    def lose_power(self, undone: int, loses_data_of: Callable[[str], bool]) -> list[int] | None:
        """Simulates a power cut: kills every process at once, undoes unsynced changes, and restarts the clock.

        Returns the PIDs of all the schedule's processes, or None if `follow_the_disk` was not called.
        """
        if not isinstance(disk := self.recorder.storage, Disk):
            return None
        workers = list(self.pacer.workers)
        for worker in workers:
            worker.death_is_expected = True
            for call in filter(None, (worker_thread.call for worker_thread in worker.threads.values())):
                # Some locks are released by exiting, but death by a power cut must not be reported as a release.
                call.ends_its_process = False
            self.workers.send_signal(worker, signal.SIGKILL, whole_family=True)
        for worker in workers:
            self.workers.kill(worker, whole_family=True)
        disk.lose_power(undone, loses_data_of)
        self.clock.restart()
        self.files_changed()
        return [pid for worker in self.recorder.workers.values() for pid in (worker.pid, *worker.helpers)]

    def before_tampering(self) -> None:
        """Writes out the storage model's pending changes, before something other than a worker changes a file."""
        if self.recorder.storage:
            self.recorder.storage.sync_everything()

    def _close_the_storage(self) -> None:
        if self.recorder.storage:
            self.recorder.storage.close()

    def address_of(self, resource: str, alias: str = "", working_folder: str = "") -> str:
        """Returns the path or the server address that a target is given for the resource."""
        return self.service.address if self.service else self.sandbox.path_for(resource, alias, working_folder)

    def resume(self, action: Action) -> None:
        worker = self.workers.living[action.worker]
        if self.trace:
            self.trace.set_going(worker)
        self.pacer.go_on(worker, action.thread, triggers_of(action))

    def verify(self, resource: str, done: int, begun: int) -> tuple[str, set[str]]:
        """Runs the target's `verify`, and returns its error message, if any, and the files that it used."""
        complaint, files = self._run_unrecorded("verify", self.address_of(resource), done, begun)
        return NO_ANSWER_FROM_VERIFY if complaint is None else self.shareable(complaint), files

    def look(self, *, without: Collection[tuple[str, int]] = ()) -> tuple[str, str, set[str]]:
        """Runs the user's `observe` function, which reads the state that racing operations have left.

        Returns its whole result, its error message if it failed, and the files that it used. The files in `without`,
        given by their names and inodes in the history, are hidden while it runs.
        """
        listed, name_of, label = self.sandbox.files() if without else [], self.sandbox.name_of, self.recorder.label
        with self.sandbox.hiding([path for path, status in listed if (name_of(path), label(status.st_ino)) in without]):
            answer, files = self._run_unrecorded("look", self.address_of(""))
        if not answer:
            return "does not end", "It did not return, although no operation was running.", files
        return self._read_result(answer[0], "--observe"), self.shareable(answer[1]), files

    def _run_unrecorded(self, *order: object) -> tuple[Any, set[str]]:
        """Gives an order to a new worker that is left out of the history. Returns its answer and the files it used."""
        recorder, worker = self.recorder, self.workers.thread(VERIFIER).worker
        answer = self.workers.order(VERIFIER, *order)
        recorder.note(How.ASKS, worker, Request("verdict", flags=answer != ""))
        self.workers.kill(worker, whole_family=True)
        files = {each.file for each in recorder.syscalls if each.worker == VERIFIER}
        recorder.syscalls = [each for each in recorder.syscalls if each.worker != VERIFIER]
        del recorder.workers[worker.pid]
        self._replies.deaths = [each for each in self._replies.deaths if each.worker != VERIFIER]
        self.files_changed()
        return answer, files

    def _read_result(self, name: str, source: str) -> str:
        with open(f"{self.sandbox.pipes}/{name}", "rb") as file:
            result = file.read().decode(errors="surrogatepass")
        if result.startswith(INCOMPARABLE):
            raise UsageError(
                f"{source} returns an object of the class {result.removeprefix(INCOMPARABLE)}, whose contents cannot be"
                " read to compare them. Return plain values instead, such as numbers, text, lists and dictionaries."
            )
        return result

    def _shown(self, result: str) -> str:
        return shortened(self.host.masked(result), _LONGEST_RESULT)

    def files_changed(self) -> None:
        self._listing.forget()
        self.recorder.forget_paths()

    def kernel_locks(self) -> tuple[KernelLock, ...]:
        return tuple(
            dict.fromkeys(
                KernelLock(worker.name, self.recorder.label(inode), kind, extent)
                for worker in self.workers.living.values()
                for pid in self.watcher.processes(worker)
                for kind, inode, extent in procfs.locks(pid)
            )
        )

    def observe(self, action: Action) -> Event:
        """Lets all workers come to rest, and returns an event with everything that happened since the last event."""
        self.pacer.settle()
        while self.watcher.dead:
            self.workers.clean_up_the_dead()
            self.pacer.settle()
        self.host.guard.refusals.end_the_run_if_any()
        if self.recorder.shortage:
            raise UsageError(self.recorder.shortage)
        self._replies.add_unfinished(self.pacer.calling, self.workers.living.values(), action)
        if self.service:
            self.recorder.settle_request(self.service)
        if storage := self.recorder.storage:
            storage.end_a_step()
            self.files_changed()
        syscalls, self.recorder.syscalls = tuple(self.recorder.syscalls), []
        lost, granted = self.service.observe() if self.service else ((), ())
        replies, files = self._replies.take(self._count_descriptors), self._listing.after(syscalls)
        deaths, self._replies.deaths = tuple(self._replies.deaths), []
        called_at, self._called_at = self._called_at, 0.0
        results, self.results = tuple(self.results), []
        observed = tuple(self._shown(result) for worker, result in results if not worker)
        self._observed_at = self.clock.now
        now = self._observed_at / SECOND
        event = Event(action, now, replies, syscalls, deaths, files, (), lost, granted, called_at, observed=observed)
        event._results = results
        if storage:
            storage.complete(event)
        return event

    def shareable(self, text: str) -> str:
        """Makes text from the target fit to show in a history: short, and without the sandbox's path or any secret."""
        text, half = self.host.masked(text), _LONGEST_DETAIL // 2
        if len(text) <= _LONGEST_DETAIL:
            return text
        # Some runtimes print the cause of an error before the stack, and others, such as Python, on the last line.
        last_line = text[half:].rpartition("\n")[2] if "\n" in text[half:] else ""
        return f"{text[:half]} ... {shortened(last_line, _LONGEST_DETAIL) if len(last_line) > half else text[-half:]}"

    def _receive(self, worker_thread: WorkerThread) -> None:
        """Reads a message from the thread's channel. If it answers a call, records the reply and ends the call."""
        received = worker_thread.channel.receive()
        if received is None:
            del self.pacer.threads[worker_thread.channel.descriptor]
            received = None, False
        worker_thread.answer, rests = received
        if worker_thread.task:
            worker_thread.task.resting, worker_thread.task.awaits_server_until = rests, 0
        if worker_thread.call and worker_thread.answer:
            status, detail, error, pid, *result = worker_thread.answer
            worker = worker_thread.worker
            worker.count_a_hold(status)
            names, said = (str(self.recorder.whom(pid)), str(pid)) if pid else ("", error)
            detail = self.shareable(detail) if status == "raised" or result else detail
            reply = Reply(worker.name, status, worker_thread.number, detail, error, names, worker_thread.call.faulted)
            if result:
                self.results.append((worker.name, said := self._read_result(result[0], "An operation")))
                reply.result = self._shown(said)
                if status == "worked" and not error:
                    self.error_outputs.append(
                        Path(self.sandbox.pipes, f"{worker.pid}.stderr").read_text(errors="replace")
                    )
            data = text_or_digest(said.encode(errors="surrogatepass"))
            self.recorder.note(How.ASKS, worker, Request("reply", status, data=data), fact=reply)
            self._replies.add_ended(worker, reply)
            self.pacer.end_call(worker_thread)
            if worker.runs_a_race or (status == "busy" and worker.lives_for_one_hold):
                worker.death_is_expected = True
                self.workers.tell_to_exit(worker)

    def _count_descriptors(self, worker: Worker) -> int:
        """Returns how many file descriptors the worker has open, after a garbage collection if the number has grown."""
        # A driver cannot be told to collect its garbage, so its file descriptors are simply counted.
        if worker.program:
            return sum(map(procfs.descriptor_count, worker.program))
        count = procfs.descriptor_count(worker.pid)
        if count < worker.fewest_descriptors or not worker.fewest_descriptors:
            worker.fewest_descriptors = count
        if count <= worker.fewest_descriptors + 1 or worker.beat or any(each.call for each in worker.threads.values()):
            return count
        self.workers.order(worker.name, "collect")  # A file that only awaits garbage collection is not a leak.
        return procfs.descriptor_count(worker.pid)

    def _kill_a_hung_worker(self, worker: Worker) -> None:
        """Kills a worker that keeps running past the time limit, and reports its call as hung.

        If the worker is not in a call, a background thread is keeping it busy. Under the full time limit, that is noted
        as something lockfuzz cannot control. Under a shortened limit, the death is blamed on the lock instead, so that
        the schedule is rerun with the full limit to confirm the finding.
        """
        self.recorder.lose(worker)
        has_no_call = not any(worker_thread.call for worker_thread in worker.threads.values())
        is_sure = self.pacer.allowance.seconds >= FULL_PATIENCE or _BUSY_THREAD in self.host.blind_spots
        if has_no_call and is_sure and not worker.death_is_expected:
            busy = (tid for tid in self.watcher.awake(worker) if procfs.activity(tid)[0] == "R")
            self.host.blind_spots.note(_BUSY_THREAD, tid=next(busy, 0))
            give_up = time.monotonic() + _SECONDS_TO_WRITE_A_STACK
            while (seconds_left := give_up - time.monotonic()) > 0:
                self.pacer.pump(seconds_left)
            worker.death_is_expected = True
        for worker_thread in worker.threads.values():
            if worker_thread.call and not worker.death_is_expected:
                self._replies.add_ended(worker, Reply(worker.name, "hung", worker_thread.number))
                self.pacer.end_call(worker_thread)
                worker.death_is_expected = True
        self.workers.send_signal(worker, signal.SIGKILL, whole_family=True)
