"""Adds real runs to the tree, and compares each with what the tree and the model predict of it.

Each request must be the one at its worker's node, and each answer the one that the model gives. Where two workers that
were told the same differ, these explanations are tried in turn:

1. They have come up with a new shape of token.
2. They act on their random numbers, so workers are not alike.
3. They ran in different jobs, which must then stop sharing their runs.
4. They were told something that the trace lacks, so the store is hidden from there on.
5. The process differs by itself, as racing threads do. What it did first then stands, and the verdict says so.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from msgspec import structs

from lockfuzz.data.exchange import WAITS, Request
from lockfuzz.data.history import CANCEL, SHORT_WRITE, WORKERS, Action, Fault
from lockfuzz.data.target import Traits
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.explorer import model
from lockfuzz.strategies.explorer.minds import Cursor, Mind, Stop
from lockfuzz.strategies.explorer.renaming import Lesson, RealAtoms, Vocabulary, atoms_in
from lockfuzz.strategies.explorer.steps import Memory, Mode, Phase, Situation, Stepper, Trigger
from lockfuzz.strategies.explorer.stores import VERIFIERS_SLOT, Store, Stores
from lockfuzz.strategies.explorer.tree import AT_REST, CLOCKS, SLEEP, Node, Plan, Site, Tree, Unknown, Witness
from lockfuzz.strategies.explorer.turns import RETRIES, Item, RealStep, Turn
from lockfuzz.world.clock import MILLISECOND
from lockfuzz.world.trace import IS_WAITING, SLEEPS, Reading, Snapshot
from lockfuzz.world.workers import VERIFIER

# The first runs are kept, up to this many requests in all, so that a lesson does not cost what they have shown.
_MOST_KEPT = 20_000
_MOST_LESSONS = 20  # A target whose tokens still surprise after this many lessons has some that cannot be renamed.
_TAKE_A_PID = ("begin", "kill", "reply")
_UNSEEN = Request("unseen", is_opaque=True)  # Stands for whatever has made two workers differ.


@dataclass(eq=False)
class Run:
    mode: Mode
    start: Snapshot | None
    origin: int
    uses: frozenset[str] = frozenset()
    steps: list[RealStep] = field(default_factory=list)
    planned: int = 0  # In a race, the steps after this many are the schedule's ending.
    has_other_seeds: bool = False
    is_random: bool = False
    is_foreign: bool = False


class _Corrected(Exception):
    """A node has been found to mean something else. The rest of the tree stands."""


class _Differs(Exception):
    """A process has done something else than before, for no reason that lockfuzz can see."""


class Knowledge:
    """All that the real runs of one target have shown."""

    def __init__(self, traits: Traits) -> None:
        self.tree = Tree()
        self.tree.are_alike = not traits.is_race
        self.memory = Memory(traits, self.tree)
        self.lessons = 0  # Counts the times that all which was worked out in memory has become void.
        self.corrections = 0  # Counts those, and the times that only a part has.
        self.varies = False
        self.gaps = 0  # Counts the steps that did not repeat, so that what follows them was not tried.
        self.trusts_other_jobs = True
        self.answers_compared = 0
        # Where a worker has come up with some text. Only a second worker there can show whether it has a token.
        self.writers: set[Hashable] = set()
        self.has_a_new_writer = False
        self.latest: Run | None = None  # This job's own.
        self._start: tuple[Stores, int, Snapshot, Store] | None = None
        self._kept: list[Run] = []
        self._requests_kept = 0
        self._follower: Follower | None = None

    def use(self, traits: Traits) -> None:
        if traits != self.memory.traits:
            self.memory, self._follower = Memory(traits, self.tree, self.memory.stores), None
            self.lessons, self.corrections = self.lessons + 1, self.corrections + 1

    def start_of(self, run: Run) -> Store:
        stores = self.memory.stores
        if not run.start:
            return stores.hidden("ticking", 0, 0)
        if self._start is None or self._start[:3] != (stores, run.origin, run.start):
            self._start = stores, run.origin, run.start, stores.modelled(model.start(run.start, run.origin))
        return self._start[3]

    def first_store(self, mode: Mode) -> Store:
        assert self.latest
        return self.start_of(replace(self.latest, start=None) if mode.ticks else self.latest)

    def add(self, run: Run, kind: "type[Follower] | None" = None) -> "Follower":
        """Learns from a run, or from its continuation."""
        if not (run.is_foreign or run.is_random or run.mode.ticks):
            if self.latest and self.latest.start != run.start:
                self.lessons, self.corrections = self.lessons + (not run.start), self.corrections + 1
            self.latest = run
        earlier: list[Run] = []
        while True:
            try:
                while earlier:
                    Follower(self, earlier[0]).go_on()
                    earlier.pop(0)
                if not self._follower or self._follower.run is not run:
                    self._follower = (kind or Follower)(self, run)
                self._follower.go_on()
                return self._follower
            except Lesson:
                self._start_afresh()
                earlier = [each for each in self._kept if each is not run]
            except _Corrected:
                self.memory.walks.clear()
            self._follower, self.corrections = None, self.corrections + 1

    def keep(self, run: Run) -> None:
        if self._requests_kept < _MOST_KEPT:
            self._kept.append(run)
            turns = (turn for step in run.steps for some in (step.turns or {}).values() for turn in some)
            self._requests_kept += sum(len(turn.items) for turn in turns)

    def _start_afresh(self) -> None:
        tree = self.tree
        tree.clear()
        self.memory, self.lessons, self.varies, self.gaps = Memory(self.memory.traits, tree), self.lessons + 1, False, 0
        if self.lessons >= _MOST_LESSONS and tree.are_alike:
            tree.are_alike, tree.vocabulary = False, Vocabulary(tree.vocabulary.has_pids)


class Follower(Stepper):
    """Plays a real run in memory, and takes from the run whatever the tree lacks."""

    def __init__(self, knowledge: Knowledge, run: Run) -> None:
        super().__init__(knowledge.memory, run.mode)
        self.run, self._knowledge = run, knowledge
        self.slots: dict[str, int] = {VERIFIER: VERIFIERS_SLOT}
        self.at: Situation | None = self.start(knowledge.start_of(run))  # None once the run cannot be followed.
        if (run.has_other_seeds and not self.tree.are_alike) or (run.is_foreign and not knowledge.trusts_other_jobs):
            self.at = None
        self.done = 0
        self._atoms = RealAtoms(self.tree.vocabulary)
        self._inodes: dict[int, int] = {}  # Maps the tracer's number for an inode to the model's.
        self._seeds: dict[str, int] = {}
        self._faults: dict[int, Fault | None] = {}
        self._dead: set[str] = set()
        self._last_pid = 0
        self._time = 0  # How far the real run's time has been accounted for.
        self._step: RealStep
        self._left: dict[Phase, deque[Turn]] = {}

    def go_on(self) -> None:
        run = self.run
        while self.at and self.done < len(run.steps):
            at, self.at = self.at, None
            try:
                at = self._play(at, run.steps[self.done])
            except Unknown:
                return
            self.done += 1
            if self.memory.traits.is_race and self.done >= run.planned > 0 and not at.judge.calling:
                self.tree.judged.add((at.store, at.judge.log))
                return
            # A random schedule would add many hidden stores that the search never meets.
            self.at = at if at.store.shared or not run.is_random else None

    def _play(self, at: Situation, step: RealStep) -> Situation:
        action = self._in_slots(at, step.action)
        self._step, self._left = step, {phase: deque((step.turns or {}).get(phase, ())) for phase in Phase}
        self._seeds |= step.seeds
        if not ACTION_KINDS[action.kind].applies(at.judge.state, action):
            raise Unknown
        offer = at.judge.offer(action)
        if action.kind in CALL_KINDS or action.fault:
            self._faults[offer.slot] = None if offer.action.fault else action.fault
        if offer.is_a_birth and not self._left[Phase.BIRTH]:
            self._left[Phase.BIRTH].append(Turn(step.action.worker, "", 0, [Item(Request("rest"), 0)]))
        if (after := self.step(at, offer)) is None:
            return at
        if after.store.shared and after.store.now - self.run.origin != max(self._time, step.ends[Phase.AFTER]):
            raise Unknown
        self._time = max(self._time, step.ends[Phase.AFTER])
        after.store.sight = after.store.sight or step.sight
        died = {slot for slot, facts, _ in self._said for fact in facts if fact.kind == "death"}
        self._dead |= {name for name, slot in self.slots.items() if slot in died}
        return after

    def _in_slots(self, at: Situation, action: Action) -> Action:
        """Returns the action with its workers named after their slots."""
        born = action.child or (action.worker if action.kind in CALL_KINDS else "")
        is_used = action.worker in self._seeds and action.worker not in self._dead
        for name in filter(None, (action.worker, action.child)):
            if name not in self.slots or (name == born and name in self._dead):
                self.slots = {other: slot for other, slot in self.slots.items() if slot != at.newcomer}
                self.slots[name] = at.newcomer
                self._dead.discard(name)
        worker, child = (name and WORKERS[self.slots[name]] for name in (action.worker, action.child))
        # A forgotten worker has no mind any more, and a racing operation is told its worker's real name.
        is_forgotten = is_used and worker not in at.judge.state.living
        if is_forgotten or (self.memory.traits.is_race and worker != action.worker):
            raise Unknown
        return replace(action, worker=worker, child=child)

    def _is_idle(self, action: Hashable) -> bool:
        if self._step.turns is None:
            self.tree.idle_actions.add(action)
        return self._step.turns is None

    def _end_a_phase(self, phase: Phase) -> None:
        if self._left[phase]:
            self._add_a_member(self._left[phase][0])
        self._time = max(self._time, self._step.ends[phase])

    def _add_a_member(self, turn: Turn) -> NoReturn:
        """Handles a turn of a worker that was not known to wait for anything."""
        mind = self.minds.get(self.slots.get(turn.worker, -1))
        if mind and not mind.node.flags & IS_WAITING:
            mind.node.flags |= IS_WAITING
            raise _Corrected
        if not mind and self.mode.forgets and turn.worker not in self._dead and not self.tree.remembers:
            self.tree.remembers = True
            raise Lesson
        raise Unknown

    def _plan(self, plans: dict[Hashable, Plan], key: Hashable, slots: list[int], phase: Phase) -> Plan:
        turn = self._left[phase][0] if self._left[phase] else None
        if turn and self.slots.get(turn.worker) not in slots:
            self._add_a_member(turn)
        time = max(self._time, turn.time if turn else self._step.ends[phase])
        seeds = hash(tuple(seed for name, seed in self._seeds.items() if self.slots.get(name) in slots))
        member = slots.index(self.slots[turn.worker]) if turn else None
        real = Plan(self._since(time), member, turn.cause if turn else "", {}, Witness(seeds, self.run.is_foreign))
        plan = plans.setdefault(key, real)
        if plan[1:3] != real[1:3] or (plan.delay != real.delay and self.run.start):
            self._tell_apart(plan.witness, real.witness)
            self._knowledge.varies = True
            if self.store.shared or plan[1:3] != real[1:3]:
                raise Unknown
        return plan

    def _since(self, time: int) -> int:
        """Returns how much time has passed. A ticking clock's ticks are left out, because they do not repeat."""
        passed, self._time = max(0, time - self._time), max(time, self._time)
        return passed if self.run.start else round(passed / MILLISECOND) * MILLISECOND

    def _turn(self, mind: Mind, cause: Hashable, phase: Phase) -> Stop:
        if not self._left[phase]:
            raise Unknown
        turn = self._left[phase].popleft()
        try:
            return self._graft(mind, cause, turn)
        except _Differs:
            self._knowledge.varies = True
        pause, fault = self._step.action.pause, self._faults.get(mind.slot)
        is_own = phase is Phase.OWN
        self._triggers = tuple(
            Trigger(mind.slot, Site(point.syscall, point.nth, self._step.action.thread), error)
            for point, error in ((pause, ""), (fault and fault.at, fault.error if fault else ""))
            if point and is_own
        )
        return super()._turn(mind, cause, phase)

    def _graft(self, mind: Mind, cause: Hashable, turn: Turn) -> Stop:
        cursor = Cursor(self.tree, self.stores, mind, self.store)
        witness = Witness(self._seeds.get(turn.worker, 0), self.run.is_foreign)
        if turn.items[0].request.name == "begin" and mind.node is self.tree.root and not self._last_pid:
            self._note_the_digits(turn.items[0].request.data)
        if cause is not None:
            self._grow(cursor, cursor.set_going(cause))
        for item in turn.items:
            self._catch_up(cursor, item, witness)
            fault = self._faults.get(mind.slot)
            is_faulted = fault and item.site and (fault.at.syscall, fault.at.nth) == item.site[:2]
            if item.is_paused:
                cursor.node.site = cursor.node.site or item.site
                return cursor.stop(is_paused=True)
            node = self._meet(cursor, item, witness)
            if item.request.name in AT_REST:
                return cursor.stop()
            if fault and is_faulted:
                self._grow(cursor, fault.error)
                item, self._faults[mind.slot] = _effect_of(item, fault.error), None
                self._catch_up(cursor, structs.replace(item, reading=Reading.NONE), witness)
                node = self._meet(cursor, item, witness)
            was_modelled, label = cursor.shared, cursor.ask()
            if was_modelled and cursor.shared and label is not None:
                self._compare_answers(cursor, item)
            if turn.cause == RETRIES and item is turn.items[-1] and item.answer.error == WAITS:
                if node.edges.setdefault(label, mind.node) is not mind.node:
                    raise _Differs
                cursor.go_to(mind.node)
                cursor.facts.clear()
                return cursor.stop()
            self._grow(cursor, label, item)
        raise Unknown

    def _grow(self, cursor: Cursor, label: Hashable, item: Item | None = None) -> None:
        if (child := cursor.node.edges.get(label)) is None:
            child = cursor.node.edges[label] = Node()
            if item:
                child.facts, child.changes = item.facts, item.changes
        cursor.go_to(child)

    def _catch_up(self, cursor: Cursor, item: Item, witness: Witness) -> None:
        """Passes the nodes that stand for time, or for something unseen.

        A runtime reads the clock when it pleases, so where the tree and the run disagree about that, the tree stands.
        """
        wanted = []
        if delay := self._since(item.time):
            wanted.append(Request(SLEEP, size=delay))
        if item.reading or (item.request.name == "rest" and item.request.flags & SLEEPS):
            wanted.append(CLOCKS[item.reading is Reading.WALL])
        while True:
            node = cursor.node
            if node.request is None and wanted:
                node.request, node.witness = wanted[0], witness
            if not node.request or node.request.name not in (SLEEP, "clock", _UNSEEN.name):
                return
            if node.request is not _UNSEEN:
                wanted = [each for each in wanted if each.name != SLEEP and node.request.name == SLEEP]
            changes = node.request is _UNSEEN or (node.request is CLOCKS[True] and not self.run.start)
            self._grow(cursor, cursor.ask(), Item(node.request, 0, changes=changes))

    def _meet(self, cursor: Cursor, item: Item, witness: Witness) -> Node:
        """Compares what a worker asks at a node with what others asked there."""
        node, request = cursor.node, item.request
        tokens: tuple[str, ...] = ()
        if request.name in AT_REST:
            self._note_a_rest(node, request.flags)
            request = Request(request.name)
        elif cursor.shared and not request.is_opaque and not (node.request and node.request.is_opaque):
            request, tokens = self._renamed(cursor, item, witness.seed)
        else:
            request = _outline(request)
        if node.request is None:
            node.request, node.witness = request, witness._replace(tokens=tokens)
        elif request != (_outline(node.request) if request.is_opaque else node.request):
            self._explain(cursor, request, witness)
        elif tokens and node.witness and node.witness.seed == witness.seed and node.witness.tokens not in ((), tokens):
            self._explain(cursor, request, witness)  # Random bytes would have been the same, so this is no token.
        if item.site and not (node.site and node.site.nth):  # A pause does not say how the request will be counted.
            node.site = item.site
        node.is_private |= item.is_private
        node.is_a_point |= item.is_a_point
        return node

    def _note_a_rest(self, node: Node, flags: int) -> None:
        if flags & ~node.flags and (node.request is None or node.request.name == "rest"):
            node.flags |= flags
            if node.request:
                raise _Corrected

    def _renamed(self, cursor: Cursor, item: Item, seed: int) -> tuple[Request, tuple[str, ...]]:
        """Returns a real request as it is in the tree, and the tokens that are new in it."""
        request, atoms, tokens = item.request, self._atoms, list[str]()
        if not (request.path or request.data):
            return request, ()
        if request.name == "begin":
            self._check_the_pid(request.data)
            atoms.add(request.data, cursor.own_atom(is_a_pid=True))
        if request.name in _TAKE_A_PID:
            request = structs.replace(request, data=atoms.pid(request.data))
        for text in (request.path, request.data):
            for token in atoms.new_tokens(text, seed, cursor.atoms):
                if token in atoms.renamed(text):
                    atoms.add(token, cursor.own_atom(is_a_pid=False))
                    tokens.append(token)
        path, data = atoms.renamed(request.path), atoms.renamed(request.data)
        if any(each not in cursor.atoms for each in atoms_in(path) + atoms_in(data)):
            return _outline(request), ()  # It has a PID that the worker was not seen to be told.
        if cursor.node.request is None and request.name not in _TAKE_A_PID and (data or (item.changes and path)):
            writers, site = self._knowledge.writers, (request.name, item.site, len(path), len(data))
            self._knowledge.has_a_new_writer |= site not in writers and self.tree.are_alike
            writers.add(site)
        path, data = cursor.with_placeholders(path), cursor.with_placeholders(data)
        return structs.replace(request, path=path, data=data), tuple(tokens)

    def _note_the_digits(self, pid: str) -> None:
        """The length of a PID changes as the machine runs. That matters only to a target that writes or reads one."""
        tree, self._last_pid = self.tree, int(pid)
        if len(pid) != tree.digits and not (self.run.is_foreign and tree.digits):
            tree.digits = len(pid)
            if tree.vocabulary.has_pids:
                raise _Corrected

    def _check_the_pid(self, pid: str) -> None:
        if self.tree.vocabulary.has_pids and (len(pid) != self.tree.digits or int(pid) < self._last_pid):
            raise Unknown
        self._last_pid = int(pid)

    def _compare_answers(self, cursor: Cursor, item: Item) -> None:
        predicted, real = cursor.answer, item.answer
        if predicted.status and real.status:
            inode = self._inodes.setdefault(real.status.inode, predicted.status.inode)
            real = structs.replace(real, status=real.status._replace(inode=inode))
        elif real.data:
            real = structs.replace(real, data=(self._atoms.pid if real.span else self._atoms.renamed)(real.data))
        self._knowledge.answers_compared += 1
        if predicted != real:
            self.tree.wrong_answers.add(item.request.name)
            raise Lesson

    def _explain(self, cursor: Cursor, request: Request, witness: Witness) -> NoReturn:
        node = cursor.node
        assert node.request and node.witness
        if self.tree.are_alike and node.witness.seed != witness.seed:
            self.tree.vocabulary.learn_from(node.request, request)
        self._tell_apart(node.witness, witness)
        if not cursor.shared or node.request is _UNSEEN:
            raise _Differs
        node.request, node.edges, node.site, node.flags = _UNSEEN, {}, None, 0
        raise _Corrected

    def _tell_apart(self, first: Witness, second: Witness) -> None:
        tree = self.tree
        if tree.are_alike and first.seed != second.seed:
            tree.are_alike, tree.vocabulary = False, Vocabulary(tree.vocabulary.has_pids)
            raise Lesson
        if first.is_foreign or second.is_foreign:
            self._knowledge.trusts_other_jobs = False
            raise Lesson


def _outline(request: Request) -> Request:
    """Keeps what can be compared of a request whose PIDs and tokens are not renamed."""
    if request.name in AT_REST:
        return request
    status = request.path if request.name == "reply" else ""
    return structs.replace(request.outline, path=status, is_opaque=True)


def _effect_of(item: Item, error: str) -> Item:
    """Returns what a request really did when a fault struck it."""
    request, answer = item.request, item.answer
    if error == SHORT_WRITE:
        request = structs.replace(request, data=request.data[: answer.value])
    elif error != CANCEL and answer.error and answer.error != WAITS and request.name != "send":
        request, answer = request if request.name == "close" else Request("nothing"), structs.replace(answer, error="")
    return structs.replace(item, request=request, answer=answer, site=None, is_a_point=False, changes=True)
