"""Plays one step of a schedule in memory: the tree says what each worker asks, and the store says what it is told.

A step is a series of *turns*, in each of which one worker runs until it is paused or comes to rest. The worker that
takes the step has one. Whoever waits or sleeps may have some before and after it, as the plans say.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from signal import SIGKILL
from typing import NamedTuple

from msgspec.structs import replace

from lockfuzz.data.history import WORKERS
from lockfuzz.data.target import PROBES, Traits
from lockfuzz.strategies.explorer.judge import Judge, Judges, Offer, Ruling
from lockfuzz.strategies.explorer.minds import Cursor, Mind, Stop
from lockfuzz.strategies.explorer.stores import INODES_OF_A_SLOT, PIDS, VERIFIERS_SLOT, Store, Stores
from lockfuzz.strategies.explorer.tree import AT_REST, Fact, Node, Plan, Site, Tree, Unknown
from lockfuzz.world.record.trace import IS_WAITING
from lockfuzz.world.time.clock import SECOND

# A worker that has many turns in one step can be paused or failed in this many of the first, and in the last.
FIRST_TURNS = 2
GUARDED_DATA = "guarded-data"
_KILLED = (Fact("death", number=-SIGKILL),)


class Mode(NamedTuple):
    # If true, a worker that holds nothing and is in no call makes no further call. A new worker takes its place.
    forgets: bool = False
    counts: bool = False  # If true, no slot is used twice, so a worker's slot is its place in the order of birth.
    is_hidden: bool = False  # If true, the store is hidden from the start.
    ticks: bool = False  # If true, the clock ticks at each reading, which the model lacks.


class Situation(NamedTuple):
    store: Store
    minds: tuple[Mind, ...]  # The oldest comes first.
    judge: Judge
    newcomer: int  # The slot of the next new worker.


class Trigger(NamedTuple):
    """A pause, or a fault if it has an `error`."""

    slot: int
    site: Site
    error: str = ""


class Phase(Enum):
    BEFORE = auto()
    BIRTH = auto()
    OWN = auto()
    AFTER = auto()
    VERIFY = auto()


class Walk(NamedTuple):
    """A whole turn, with each place at which it can be cut short."""

    end: Stop | None  # None if the turn reaches an unknown edge.
    pauses: dict[Site, Stop | None]  # Most are never needed, so they are worked out only once one is.
    points: list[Node]  # The requests that come after the turn's fault, if it has one.
    has_a_fault: bool
    locked: set[Site]  # Where the worker has a kernel lock.


@dataclass
class Memory:
    """The tree, and all that has been worked out from it."""

    traits: Traits
    tree: Tree
    stores: Stores = field(default_factory=Stores)
    walks: dict[Hashable, Walk] = field(default_factory=dict)
    judges: dict[bool, Judges] = field(default_factory=dict)


class Stepper:
    def __init__(self, memory: Memory, mode: Mode) -> None:
        self.memory, self.tree, self.stores, self.mode = memory, memory.tree, memory.stores, mode
        self.counts = mode.counts or not self.tree.are_alike
        self._probes = PROBES in memory.traits.uses
        # The rest is about the step under way, or else the latest.
        self.store: Store
        self.minds: dict[int, Mind] = {}
        self.ruling: Ruling
        self.broken: tuple[str, ...] = ()
        # The turns in which one more pause or fault could strike: those since the last one that did.
        self.turns: list[tuple[int, Walk]] = []
        self._triggers: tuple[Trigger, ...] = ()
        self._said: list[tuple[int, tuple[Fact, ...], int]] = []
        self._began = 0

    def start(self, store: Store) -> Situation:
        judges = self.memory.judges
        if self.mode.counts not in judges:
            judges[self.mode.counts] = Judges(self.memory.traits, knows_the_dead=self.mode.counts)
        if self.mode.is_hidden:
            store = self.stores.changed(store, "from the start")
        return Situation(store, (), judges[self.mode.counts].first, 0)

    def step(self, at: Situation, offer: Offer, triggers: tuple[Trigger, ...] = ()) -> Situation | None:
        """Returns None if the action finds nothing to act on. Raises `Unknown` if only a real run can tell."""
        self.store, self.minds, self._triggers = at.store, {mind.slot: mind for mind in at.minds}, triggers
        self._said, self.turns, self._began = [], [], at.store.now
        action, slot, newcomer = offer.action, offer.slot, at.newcomer
        if not offer.is_modelled:
            if self._is_idle((at.store, action)):
                return None
            actor, named = self.minds.get(slot), bool(action.worker) << max(slot, 0) | bool(action.child) << newcomer
            self.store = self.stores.changed(self.store, (action, actor and actor.node), named)
        if offer.before:
            self._follow_a_plan(offer, ("probe", offer.before), Phase.BEFORE)
        called_at = self.store.now - self._began
        if offer.is_a_birth or action.child:
            self._give_birth(newcomer, action.container, action.beside, is_forked=bool(action.child))
            newcomer += 1
        if offer.order:
            self._obey(offer)
        self._follow_a_plan(offer, offer.after, Phase.AFTER)
        self.ruling = ruling = offer.ruling(tuple(self._said), called_at, self.store.now - self._began)
        self.broken = ruling.broken
        for arguments in ruling.to_verify:
            self._verify(arguments)
        return self._tidied(ruling.judge, newcomer)

    def _give_birth(self, slot: int, container: str = "", beside: bool = False, *, is_forked: bool = False) -> None:
        tree, first = self.tree, (slot + 1) * INODES_OF_A_SLOT
        inodes = self.store.shared.inodes if self.store.shared and slot == VERIFIERS_SLOT else ()
        self.minds[slot] = Mind(slot, tree.root, max((first - 1, *inodes)) + 1, mentions=1 << slot)
        if not is_forked:
            number = None if tree.are_alike and slot != VERIFIERS_SLOT else slot
            self._move(slot, (tree.digits * tree.vocabulary.has_pids, number, container, beside), Phase.BIRTH)
            if slot in self.minds:
                self.minds[slot] = replace(self.minds[slot], helpers=0)

    def _obey(self, offer: Offer) -> None:
        if (mind := self.minds.get(offer.slot)) is None:
            return
        if offer.action.how == "SIGKILL" and (mind.helpers <= 0 or self.memory.traits.is_command):
            if (walk := self.memory.walks.get(key := (mind, self.store))) is None:
                store = self.stores.after_a_kill(self.store, mind.slot, mind.mark)
                walk = self.memory.walks[key] = Walk(Stop(mind, store, _KILLED), {}, [], False, set())
            assert walk.end
            self._take(walk.end)
            del self.minds[offer.slot]
        else:
            self._move(offer.slot, None if mind.is_paused and offer.action.kind == "resume" else offer.order, Phase.OWN)

    def _verify(self, arguments: tuple[str, int, int]) -> None:
        self._give_birth(VERIFIERS_SLOT)
        if any(fact.kind == "complaint" for fact in self._move(VERIFIERS_SLOT, arguments, Phase.VERIFY).facts):
            self.broken += (GUARDED_DATA,)
        self.minds.pop(VERIFIERS_SLOT, None)

    def _follow_a_plan(self, offer: Offer, purpose: Hashable, phase: Phase) -> None:
        """Wakes the workers that wait or sleep. With no `purpose`, time passes only while a call waits."""
        members = [mind for mind in self.minds.values() if mind.node.flags or not offer.is_modelled]
        kind = offer.action.kind
        if offer.is_modelled and not any(purpose or mind.node.flags & IS_WAITING for mind in members):
            self._end_a_phase(phase)
            self.store = self.stores.later(self.store, self._time_alone(offer) if purpose else 0)
            return
        slots, now = [mind.slot for mind in members], self.store.now
        callers = (*offer.judge.calling, offer.slot) if purpose or len(members) > 1 else ()
        key = (
            purpose,
            tuple([(mind.node, None if mind.time is None else now - mind.time) for mind in members]),
            tuple([slots.index(slot) for slot in callers if slot in slots]),
            None if self.store.shared else (self.store, self.store.named and tuple(slots)),
        )
        plan, first = self._plan(self.tree.plans, key, slots, phase), len(self.turns)
        while True:
            self.store = self.stores.later(self.store, plan.delay)
            if plan.member is None:
                break
            mind = self._move(slots[plan.member], plan.cause, phase).mind
            if mind.is_paused and len(members) == 1 and kind != "clock" and not mind.node.flags:
                self._end_a_phase(phase)
                break
            plan = self._plan(plan.edges, (mind.node, mind.is_paused), slots, phase)
        if phase is Phase.BEFORE or len(self.turns) > first + FIRST_TURNS + 1:
            turns = self.turns[first:] if phase is Phase.AFTER else []
            own = ([each for each in turns if each[0] == slot] for slot in slots)
            kept = {id(each) for some in own for each in (*some[:FIRST_TURNS], *some[-1:])}
            self.turns[first:] = [each for each in turns if id(each) in kept]

    def _time_alone(self, offer: Offer) -> int:
        """Returns how much time a step lets pass if nobody waits or sleeps."""
        if offer.action.kind == "wait":
            raise Unknown
        return round((offer.before or offer.action.seconds) * SECOND)

    def _move(self, slot: int, cause: Hashable, phase: Phase) -> Stop:
        stop = self._turn(self.minds[slot], cause, phase)
        self._take(stop)
        request = stop.mind.node.request
        if request and request.name == "gone":
            del self.minds[slot]
        return stop

    def _take(self, stop: Stop) -> None:
        if stop.facts and stop.mind.slot != VERIFIERS_SLOT:
            self._said.append((stop.mind.slot, stop.facts, self.store.now - self._began))
        self.store, self.minds[stop.mind.slot] = stop.store, stop.mind

    def _turn(self, mind: Mind, cause: Hashable, phase: Phase) -> Stop:
        pause = fault = None
        for trigger in self._triggers:
            if trigger.slot == mind.slot and trigger.error:
                fault = trigger
            elif trigger.slot == mind.slot:
                pause = trigger.site
        walk = self.memory.walks.get(key := (mind, self.store, cause, fault))
        if walk is None or (pause in walk.pauses and not walk.pauses[pause]):
            walk = self._walk(mind, cause, fault, is_a_call=phase is Phase.OWN, may_pause=bool(pause))
            if walk.end:
                self.memory.walks[key] = walk
        if pause and (stop := walk.pauses.get(pause)):
            self.turns.clear()
            return stop
        if not walk.end:
            raise Unknown
        if walk.has_a_fault:
            self.turns.clear()
        if walk.points:
            self.turns.append((mind.slot, walk))
        return walk.end

    def _walk(self, mind: Mind, cause: Hashable, fault: Trigger | None, *, is_a_call: bool, may_pause: bool) -> Walk:
        """Plays a turn. A pause is left out if no other worker could tell it from the next one."""
        cursor = Cursor(self.tree, self.stores, mind, self.store)
        pauses: dict[Site, Stop | None] = {}
        points: list[Node] = []
        has_a_fault, locked = False, set[Site]()
        needless: Site | None = None  # The latest pause, while nothing since then could have been noticed.
        # A pause before a call's first request is a later start, unless the worker has already made its mark: by its
        # PID, which tells its age, or by a thread that acts meanwhile.
        has_a_new_pid = self.tree.vocabulary.has_pids and len(mind.atoms) == 1
        is_a_start = is_a_call and bool(cause and cursor.shared) and not (mind.node.flags or has_a_new_pid)
        first: Site | None = None
        if cause is not None:
            if (child := mind.node.edges.get(cursor.set_going(cause))) is None:
                raise Unknown
            cursor.go_to(child)
        while (node := cursor.node).request and node.request.name not in AT_REST:
            is_where_it_was_paused = cause is None and node is mind.node
            if node.site and node.is_a_point and not is_where_it_was_paused:
                for site in filter(None, (needless, first)):
                    pauses.pop(site, None)
                pauses[node.site] = cursor.stop(is_paused=True) if may_pause else None
                if cursor.has_a_kernel_lock:
                    locked.add(node.site)
                needless, first = node.site, node.site if is_a_start else None
            if node.site and (node.is_a_point or is_where_it_was_paused):
                points.append(node)
            if fault and node.site == fault.site:
                child, was_noticed, has_a_fault, points = node.edges.get(fault.error), True, True, []
            else:
                child, was_noticed = node.edges.get(cursor.ask()), cursor.was_noticed
            if was_noticed:
                needless, is_a_start = None, False
            if child is None:
                return Walk(None, pauses, points, has_a_fault, locked)
            cursor.go_to(child)
        return Walk(cursor.stop() if node.request else None, pauses, points, has_a_fault, locked)

    def _tidied(self, judge: Judge, newcomer: int) -> Situation:
        store, minds = self.store, tuple(self.minds.values())
        if self.mode.forgets and (idle := judge.idle):
            if self._probes:  # An idle worker can still exit, which matters to those that know its PID.
                for slots in (store.mentions, *(mind.mentions for mind in minds if not judge.idle >> mind.slot & 1)):
                    idle &= ~(slots >> PIDS)
            if idle:
                judge, minds = judge.without(idle), tuple([mind for mind in minds if not idle >> mind.slot & 1])
        present = mentioned = 0
        for mind in minds:
            present |= 1 << mind.slot
            mentioned |= mind.mentions
        store = self.stores.tidied(store, present, mentioned >> PIDS)
        if not self.counts:
            taken = mentioned | store.mentions
            newcomer = (~taken & taken + 1).bit_length() - 1
        return Situation(store, minds, judge, min(newcomer, len(WORKERS) - 1))

    def _plan(self, plans: dict[Hashable, Plan], key: Hashable, slots: list[int], phase: Phase) -> Plan:
        if (plan := plans.get(key)) is None:
            raise Unknown
        return plan

    def _is_idle(self, action: Hashable) -> bool:
        return action in self.tree.idle_actions

    def _end_a_phase(self, phase: Phase) -> None:
        """Is called where no plan is needed to know that nobody else moves."""
