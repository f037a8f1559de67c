"""Plays a real run in memory, and adds to the tree whatever that lacks."""

from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from typing import NoReturn

from msgspec import structs

from lockfuzz.data.exchange import WAITS, Request
from lockfuzz.data.history import CANCEL, SHORT_WRITE, WORKERS, Action, Fault
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.explorer.comparison import UNSEEN, Comparison, Corrected, Differs
from lockfuzz.strategies.explorer.minds import Cursor, Mind, Stop
from lockfuzz.strategies.explorer.renaming import Lesson
from lockfuzz.strategies.explorer.steps import Memory, Phase, Situation, Stepper, Trigger
from lockfuzz.strategies.explorer.stores import VERIFIERS_SLOT, Store
from lockfuzz.strategies.explorer.tree import AT_REST, CLOCKS, SLEEP, Node, Plan, Site, Unknown, Witness
from lockfuzz.strategies.explorer.turns import RETRIES, Item, RealStep, Run, Turn
from lockfuzz.world.record.trace import IS_WAITING, SLEEPS, Reading
from lockfuzz.world.steps.workers import VERIFIER
from lockfuzz.world.time.clock import MILLISECOND


class Follower(Stepper):
    def __init__(self, memory: Memory, run: Run, store: Store) -> None:
        super().__init__(memory, run.mode)
        self.run = run
        self.slots: dict[str, int] = {VERIFIER: VERIFIERS_SLOT}
        self.at: Situation | None = self.start(store)  # None once the run cannot be followed.
        if (run.has_other_seeds and not self.tree.are_alike) or (run.is_foreign and not self.tree.trusts_other_jobs):
            self.at = None
        self.done = 0
        self._comparison = Comparison(self.tree, is_foreign=run.is_foreign)
        self._seeds: dict[str, int] = {}
        self._faults: dict[int, Fault | None] = {}
        self._dead: set[str] = set()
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
            if at.judge.log and self.done >= run.planned > 0 and not at.judge.calling:
                self.tree.judged.add((at.store, at.judge.log))
                return
            # A random schedule would add many hidden stores that the search never meets.
            self.at = at if at.store.shared or not run.is_random else None

    def _play(self, at: Situation, step: RealStep) -> Situation:
        action = self._in_slots(at, step.action)
        self._step, self._left = step, {phase: deque((step.turns or {}).get(phase, ())) for phase in Phase}
        self._seeds |= step.seeds
        self._comparison.may_race = action.how == "SIGTERM" and not self.memory.traits.is_in_python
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
        if is_forgotten or (at.judge.model.tells_names and worker != action.worker):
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
            raise Corrected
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
            self._comparison.tell_apart(plan.witness, real.witness)
            self.tree.varies = True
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
        except Differs:
            self.tree.varies = True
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
        if turn.items[0].request.name == "begin" and mind.node is self.tree.root:
            self._comparison.note_the_digits(turn.items[0].request.data)
        if cause is not None:
            self._grow(cursor, cursor.set_going(cause))
        for item in turn.items:
            self._catch_up(cursor, item, witness)
            fault = self._faults.get(mind.slot)
            is_faulted = fault and item.site and (fault.at.syscall, fault.at.nth) == item.site[:2]
            if item.is_paused:
                cursor.node.site = cursor.node.site or item.site
                return cursor.stop(is_paused=True)
            node = self._comparison.meet(cursor, item, witness)
            if item.request.name in AT_REST:
                return cursor.stop()
            if fault and is_faulted:
                self._grow(cursor, fault.error)
                item, self._faults[mind.slot] = _effect_of(item, fault.error), None
                self._catch_up(cursor, structs.replace(item, reading=Reading.NONE), witness)
                node = self._comparison.meet(cursor, item, witness)
            was_modelled, label = cursor.shared, cursor.ask()
            if was_modelled and cursor.shared and label is not None:
                self._comparison.compare_answers(cursor, item)
            if turn.cause == RETRIES and item is turn.items[-1] and item.answer.error == WAITS:
                if node.edges.setdefault(label, mind.node) is not mind.node:
                    raise Differs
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
            if not node.request or node.request.name not in (SLEEP, "clock", UNSEEN.name):
                return
            if node.request is not UNSEEN:
                wanted = [each for each in wanted if each.name != SLEEP and node.request.name == SLEEP]
            changes = node.request is UNSEEN or (node.request is CLOCKS[True] and not self.run.start)
            self._grow(cursor, cursor.ask(), Item(node.request, 0, changes=changes))


def _effect_of(item: Item, error: str) -> Item:
    """Returns what a request really did when a fault struck it."""
    request, answer = item.request, item.answer
    if error == SHORT_WRITE:
        request = structs.replace(request, data=request.data[: answer.value])
    elif error != CANCEL and answer.error and answer.error != WAITS and request.name != "send":
        request, answer = request if request.name == "close" else Request("nothing"), structs.replace(answer, error="")
    return structs.replace(item, request=request, answer=answer, site=None, is_a_point=False, changes=True)
