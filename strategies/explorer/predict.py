"""Plays a schedule in memory: the tree says what each worker asks, and the model says what it is told.

`_Imagined` stands in for the `World` of a real run. The same actions are performed on it, the same rules pause and wake
its workers, and the same oracle reads its events. A prediction raises `Opaque` at the first step that needs a node
which no run has shown, or something that the model lacks, and cannot go on after that.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from signal import SIGKILL
from types import SimpleNamespace
from typing import cast

from msgspec import structs

from lockfuzz.data.exchange import WAITS, Answer, Request
from lockfuzz.data.history import LOOK, Action, Death, Event, Reply
from lockfuzz.data.target import Traits
from lockfuzz.hazards import ACTION_KINDS, SEMANTICS
from lockfuzz.oracle.checker import Checker
from lockfuzz.strategies.explorer import model
from lockfuzz.strategies.explorer.learn import Knowledge, Path, is_modelled
from lockfuzz.strategies.explorer.model import Opaque
from lockfuzz.strategies.explorer.renaming import Aliases, Atoms
from lockfuzz.strategies.explorer.tree import Birth, Edge, Node
from lockfuzz.trial.trial import seconds_to_expire
from lockfuzz.trial.verifier import Verifier
from lockfuzz.world.clock import Clock, Epoch
from lockfuzz.world.kernel.vdso import SharedClock
from lockfuzz.world.recorder import Recorder
from lockfuzz.world.replies import Replies
from lockfuzz.world.sandbox import Sandbox
from lockfuzz.world.tasks import AnyChannel, OpenCall, Script, Step, Task, Timer, TimerName, Worker, WorkerThread
from lockfuzz.world.trace import AT_REST, Shown, calling
from lockfuzz.world.triggers import triggers_of
from lockfuzz.world.waker import Waker
from lockfuzz.world.world import VERIFIER, World

_spare_clock = cache(SharedClock)  # A `Clock` needs one to write to, though no process reads it.


class Prediction(Checker):
    """One schedule in memory. Its events have all that real ones have, but for files, descriptors and messages."""

    def __init__(self, knowledge: Knowledge, traits: Traits, sandbox: Sandbox, digits: int) -> None:
        """`digits` is the length that the workers' PIDs are to have."""
        super().__init__(traits, SEMANTICS)
        self.paths: list[Path] = []
        self._imagined = _Imagined(knowledge, traits, sandbox, digits)
        imagined = self._imagined
        parts = {name: getattr(imagined, name) for name in ("call", "resume", "beat", "verify")}
        self._world = cast(World, SimpleNamespace(workers=imagined, pacer=imagined, traced=True, **parts))
        self._verifier = Verifier(self._world) if traits.has_work else None

    def step(self, action: Action) -> Event | None:
        """Plays one action, as `Trial.step` runs it."""
        action_kind = ACTION_KINDS[action.kind]
        if not action_kind.applies(self.state, action):
            return None
        if not is_modelled(action) or action.kind == LOOK:
            raise Opaque("a hazard that the model lacks")
        self._imagined.path = []
        done = action_kind.perform(self._world, self.state, action)
        assert done
        event = self.add(self._imagined.observe(done), self._verified)
        self.paths.append(self._imagined.path)
        return event

    def _verified(self, event: Event) -> Event:
        return replace(event, complaint=self._verifier.after(self.state, event)) if self._verifier else event


@dataclass(eq=False, slots=True)
class _Mind:
    """Where one imagined worker is in the tree."""

    birth: Birth
    aliases: Aliases
    node: Node
    time: int
    runner: Task  # Makes the requests of all of the worker's threads and processes.
    # The thread that waits for a kernel lock, with its request and that request's number in its call.
    waiting: tuple[Task, Request, Shown, int] | None = None
    said: str = ""


def _shown(node: Node, request: Request) -> Shown | None:
    """The node's own text may name a worker of another run, so a process is named by its made-up PID."""
    if node.shown and (request.name == "kill" or request.path.startswith("/proc/")):
        return Shown(request.path, request.data)
    return node.shown


class _Imagined(Waker):
    """Has the parts of `World`, `Workers` and `Pacer` that the modelled actions use."""

    def __init__(self, knowledge: Knowledge, traits: Traits, sandbox: Sandbox, digits: int) -> None:
        if not knowledge.latest:
            raise Opaque("no run yet")
        super().__init__(Clock(_spare_clock(), Epoch(0, 0, 0), is_still=True))
        self.path: Path = []
        self.seconds_to_expire = seconds_to_expire(traits)
        self._knowledge, self._tree, self._traits, self._digits = knowledge, knowledge.tree, traits, digits
        self._origin = knowledge.latest.origin
        self._shared = knowledge.start_of(knowledge.latest)
        self._recorder = Recorder(sandbox, self.clock, set())
        self._replies, self._atoms = Replies(), Atoms()
        self._living: dict[str, Worker] = {}
        self._minds: dict[Worker, _Mind] = {}
        self._called_at, self._observed_at, self._has_written = 0.0, 0, False

    def call(self, kind: str, action: Action) -> None:
        thread = self.thread(action.worker)
        thread.call = OpenCall(kind, triggers_of(action), kind == "release" and self._traits.held_until_exit)
        self._called_at = self.clock.seconds if self.clock.now > self._observed_at else 0.0
        self.calling.append(thread)
        self._set_going(thread.worker, calling(kind, action, is_a_race=self._traits.is_race))

    def resume(self, action: Action) -> None:
        self.go_on(self._living[action.worker], action.thread, triggers_of(action))

    def beat(self, action: Action) -> None:
        self.pass_time_until_it_acts(self._living[action.worker], OpenCall("beat", triggers_of(action)))

    def thread(self, name: str, thread: int = 0) -> WorkerThread:
        if name not in self._living:
            birth = Birth(len(self._minds) + 1, self.clock.now, self._digits)
            worker = self._living[name] = Worker(name, "", number=birth.number)
            first = worker.threads[0] = WorkerThread(worker, 0, cast(AnyChannel, None))
            first.task = Task(0, 0, worker, first)
            node = self._child(self._tree.root, self._tree.first_edge(birth))
            aliases = Aliases(self._tree.vocabulary, self._atoms, birth.number)
            mind = self._minds[worker] = _Mind(birth, aliases, node, birth.time, Task(1, 0, worker))
            self.workers.append(worker)
            mind.runner.script = self._requests(worker)
            self.run()
            if self._traits.is_a_driver:
                worker.program = frozenset(life.process for life in self._lives_of(worker))
        return self._living[name].threads[0]

    def end(self, name: str, how: str, *, whole_family: bool = False) -> None:
        worker = self._living[name]
        if call := worker.threads[0].call:
            call.ends_its_process = False
        for ending in {"SIGKILL": (), "SIGTERM": ("SIGTERM", "exit")}.get(how, ("exit",)):
            if worker.status is None:
                self._set_going(worker, ending)
                self.run()
        if how != "SIGKILL" and worker.status is None:
            raise Opaque("a worker that is slow to exit")
        self._bury(worker, whole_family=whole_family)

    def verify(self, resource: str, done: int, begun: int) -> tuple[str, set[str]]:
        worker = self.thread(VERIFIER).worker
        self._set_going(worker, ("verify", self._recorder.sandbox.path_for(resource, "", ""), done, begun))
        self.run()
        if worker.sleepers or self._minds[worker].waiting:
            raise Opaque("a verify that waits")
        self._bury(worker, whole_family=True)
        files = {each.file for each in self._recorder.syscalls}
        self._recorder.syscalls, self._replies.deaths = [], []
        return self._minds[worker].said, files

    def observe(self, action: Action) -> Event:
        self.settle()
        while dead := [worker for worker in self._living.values() if worker.status is not None]:
            self._bury(dead[0], whole_family=False)
            self.settle()
        self._replies.add_unfinished(self.calling, self._living.values(), action)
        syscalls, self._recorder.syscalls = tuple(self._recorder.syscalls), []
        deaths, self._replies.deaths = tuple(self._replies.deaths), []
        called_at, self._called_at, self._observed_at = self._called_at, 0.0, self.clock.now
        replies = self._replies.take(lambda worker: 0)
        return Event(action, self.clock.seconds, replies, syscalls, deaths, called_at=called_at)

    def run(self) -> None:
        for worker in self.workers:
            runner = self._minds[worker].runner
            if runner.script and not runner.stopped:
                runner.stopped = next(runner.script, None)
                if runner.stopped is Step.SLEEP:
                    raise Opaque("a busy loop")
                if not runner.stopped:
                    runner.script = None

    def let_go(self, task: Task) -> None:
        assert task.worker
        mind = self._minds[task.worker]
        if task is mind.runner:
            task.stopped = None
            return
        assert mind.waiting
        _, request, shown, nth = mind.waiting
        if (answer := self._answer(task.worker, request)).error != WAITS:
            mind.waiting = None
            self._take(task.worker, request, answer, shown, nth)
            mind.runner.script = self._requests(task.worker)

    def end_the_sleep(self, sleeper: Task | Timer) -> None:
        assert sleeper.worker
        self._set_going(sleeper.worker, sleeper.worker.sleepers.index(sleeper))

    def give_up_on_the_clock(self) -> None:
        raise Opaque("a thread that wakes too often")

    def sleepers_of(self, worker: Worker) -> list[Task | Timer]:
        if self._tree.has_erratic_sleeps:
            raise Opaque("sleeps that differ from run to run")
        return worker.sleepers

    def _set_going(self, worker: Worker, cause: Hashable) -> None:
        mind = self._minds[worker]
        self._move(worker, cause)
        mind.runner.woke, mind.runner.stopped = self.clock.now, None
        mind.runner.script = mind.runner.script or self._requests(worker)

    def _requests(self, worker: Worker) -> Script:
        """Makes the worker's requests until it comes to rest."""
        mind = self._minds[worker]
        while (request := self._next_request(mind)).name not in AT_REST:
            shown, nth = _shown(mind.node, request), 0
            if shown:
                nth, _ = yield from self._recorder.before(mind.runner, request, shown)
                if self._next_request(mind) != request:  # A signal has ended the pause.
                    continue
            answer = self._answer(worker, request)
            self._take(worker, request, answer, shown, nth)
            if shown and answer.error == WAITS:
                mind.waiting = Task(2, 0, worker, stopped=Step.WAIT_FOR_LOCK), request, shown, nth
            elif request.name == "reply":
                self._reply(worker, request)
        self._rest(worker, request)

    def _next_request(self, mind: _Mind) -> Request:
        if mind.node.request is None or not self._tree.is_sure_of(mind.node, mind.birth):
            raise Opaque("a process that differs by itself" if mind.node.is_erratic else "a request that is new")
        return mind.aliases.predicted_request(mind.node.request)

    def _answer(self, worker: Worker, request: Request) -> Answer:
        if request.name in self._knowledge.wrong_answers:
            raise Opaque("a call about which the model has been wrong")
        shared = structs.replace(self._shared, now=self._origin + self.clock.now)
        answer, self._shared = model.step(shared, worker.number, request)
        self._has_written = self._shared.inodes is not shared.inodes and request.name not in ("close", "dup", "chown")
        return answer

    def _take(self, worker: Worker, request: Request, answer: Answer, shown: Shown | None, nth: int) -> None:
        mind = self._minds[worker]
        self._move(worker, mind.aliases.renamed_answer(answer))
        if shown:
            self._recorder.record(mind.runner, request, answer, structs.replace(shown, writes=self._has_written), nth)

    def _move(self, worker: Worker, cause: Hashable) -> None:
        mind = self._minds[worker]
        mind.node, mind.time = self._child(mind.node, (self.clock.now - mind.time, cause)), self.clock.now
        self.path.append((worker.number, mind.node))

    def _child(self, node: Node, edge: Edge) -> Node:
        if edge not in node.edges:
            raise Opaque("an answer that is new")
        return node.edges[edge]

    def _reply(self, worker: Worker, request: Request) -> None:
        thread, status = worker.threads[0], request.path
        self._minds[worker].said = request.data
        if thread.call:
            worker.count_a_hold(status)
            self._replies.add_ended(worker, Reply(worker.name, status))
            self.end_call(thread)

    def _rest(self, worker: Worker, request: Request) -> None:
        """Gives the worker the sleeping and waiting threads that it has at its node."""
        mind, first = self._minds[worker], worker.threads[0]
        assert first.task
        worker.status = request.flags if request.name == "gone" else None
        mind.waiting = mind.waiting if request.size else None
        if request.size > bool(mind.waiting):
            raise Opaque("several threads that wait for kernel locks")
        tasks, worker.timers, first.task.deadline = [mind.runner, *(mind.waiting or ())[:1]], {}, None
        for number, sleeper in enumerate(mind.node.sleepers):
            deadline = self.clock.now + sleeper.delay
            if sleeper.is_a_timer:
                call = first.call if sleeper.is_the_callers else None
                worker.timers[TimerName(0, "", number)] = Timer(worker, call, deadline, 0, lambda times: None)
            else:
                tasks.append(task := first.task if sleeper.is_the_callers else Task(0, 0, worker))
                task.deadline = deadline
        worker.tasks = dict(enumerate(tasks))

    def _lives_of(self, worker: Worker) -> list[model.Life]:
        return [life for life in self._shared.lives.values() if life.worker == worker.number and not life.is_over]

    def _bury(self, worker: Worker, *, whole_family: bool) -> None:
        lives = self._lives_of(worker)  # The numbers of an imagined worker's processes serve as their PIDs.
        if not (whole_family or all(worker.dies_with(life.process) for life in lives)):
            raise Opaque("a process that outlives its worker")
        for life in lives:
            self._answer(worker, Request("exit", process=life.process))
        status, thread = -SIGKILL if worker.status is None else worker.status, worker.threads[0]
        if thread.call:
            if thread.call.ends_its_process and status >= 0:
                self._replies.add_ended(worker, Reply(worker.name, "released"))
            self.end_call(thread)
        worker.status = status
        self.workers.remove(self._living.pop(worker.name))
        self._replies.deaths.append(Death(worker.name, status))
