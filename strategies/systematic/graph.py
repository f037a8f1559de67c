"""The graph of a lock's states, as far as real runs have shown it.

What a step does depends on the state of its own worker, on the shared state, and on the calls that are waiting. It
depends on no other worker. So a step runs once on real processes, and wherever else it comes up it is looked up. Most
orders of steps thereby cost no run at all. If a real run contradicts what was looked up, the real run is believed.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lockfuzz.data.history import WORKERS, Action, Event, File, Point, Schedule
from lockfuzz.data.names import stable_name
from lockfuzz.data.target import PROBES, Traits
from lockfuzz.hazards import OPERATIONS
from lockfuzz.hazards.base import Reach
from lockfuzz.oracle.state import State
from lockfuzz.strategies import conflicts
from lockfuzz.strategies.conflicts import Footprint
from lockfuzz.strategies.endings import take_step
from lockfuzz.strategies.moves import Move, armed, positions_of_points
from lockfuzz.strategies.naming import Renaming, anonymous, sign_of, worker_of
from lockfuzz.strategies.systematic.roles import GONE, HOLDS, IDLE, PAUSED, PAUSED_ELSEWHERE, WAITS, Roles, calls_in
from lockfuzz.trial.trial import Trial

_SHORTEST_SLEEP = 0.0009  # In seconds. Reading the clock moves it far less.
_A_WHILE = 1.0  # In seconds. A waiter's poll takes less, and is no passing of time.


@dataclass(slots=True)
class Node:
    """A state, with a schedule that leads to it."""

    schedule: Schedule = ()
    own: dict[str, str] = field(default_factory=dict)  # Each worker that has started has its description here.
    shared: str = ""
    hazards: frozenset[str] = frozenset()
    views: dict[object, Renaming] = field(default_factory=dict)

    @property
    def newcomer(self) -> str:
        return WORKERS[min(len(self.own), len(WORKERS) - 1)]

    @property
    def has_a_pause(self) -> bool:
        return any(is_paused(self, name) for name in self.own)

    def with_status(self, statuses: str) -> list[str]:
        return [name for name, text in self.own.items() if text[0] in statuses]

    def actors(self) -> list[str]:
        """Of workers that are alike, one stands for the rest. The empty name is for actions that have no worker."""
        mentions, kinds = self.shared + "".join(self.own.values()), {}
        for name, text in self.own.items():
            is_unique = sign_of(name) in mentions or text[0] not in (IDLE, GONE)
            if is_unique or text != GONE:
                kinds[name if is_unique else text] = name
        return [*kinds.values(), self.newcomer, ""]

    def key(self) -> str:
        """Equal for two states that differ only in names."""
        names = Renaming(self.shared, workers_in_order=False)
        actors = sorted(
            self.actors()[:-2], key=lambda name: (anonymous(self.own[name]), self.shared.find(sign_of(name)))
        )
        return names.text + names.apply("".join(sign_of(name) + self.own[name] for name in actors))


class Passed(NamedTuple):
    """A point that a call passed."""

    point: Point
    file: str
    detail: str
    outcome: str
    footprint: Footprint
    changes_something: bool
    injected: bool


class Trace(NamedTuple):
    """The points that one call passed in one step."""

    sign: str
    thread: int
    points: tuple[Passed, ...]
    began_at_the_clock: bool  # It looked at the clock before its first point.


@dataclass(frozen=True, slots=True)
class Outcome:
    """What one move did, in the names of the view that it was taken from."""

    after: str  # The shared state, and then a line for each worker that changed.
    origin: Schedule
    hazards: frozenset[str] = frozenset()
    traces: tuple[Trace, ...] = ()
    footprint: Footprint = frozenset()
    breaks: frozenset[str] = frozenset()
    is_last: bool = False  # It did not apply, hung or gave two holders, so nothing after it is worth a try.


class Situation(NamedTuple):
    """A model of the lock, and the worker that had a certain role in it. It tells what that role can do."""

    state: State
    actor: str
    actions: dict[str, list[Action]]  # Those that were worked out so far, by hazard.


class Graph:
    def __init__(self, traits: Traits) -> None:
        self._probes = PROBES in traits.uses
        self._outcomes: dict[object, Outcome] = {}
        self._situations: dict[object, Situation] = {}
        self._shown: set[object] = set()
        self._silent_exits: set[str] = set()

    def situation(self, node: Node, actor: str) -> Situation | None:
        """One in which the actor had this role. A pause or a past changes little of what a worker can do."""
        if is_paused(node, actor):
            return self._situations.get(anonymous(node.own[actor]))
        is_bystander = node.own.get(actor, "")[:1] == IDLE and sign_of(actor) not in node.shared
        roles = [self._role(node, name) for name in ([actor, node.newcomer] if is_bystander else [actor])]
        keys = [(role, has_a_pause) for has_a_pause in {node.has_a_pause: 0, False: 0} for role in roles]
        return next((self._situations[key] for key in keys if key in self._situations), None)

    def follow(self, node: Node, move: Move) -> tuple[Outcome, Node] | None:
        """Where the move leads, or None if that takes a real run. So does a break that was not yet shown this way."""
        worker, schedule = move.action.worker, armed(node.schedule, move)
        if move.action.kind == "exit" and node.own.get(worker) in self._silent_exits:
            is_known = sign_of(worker) in node.shared + "".join(node.own.values())
            ended = Outcome("", node.schedule, footprint=conflicts.PROCESS_ENDS if is_known else frozenset())
            return ended, Node(schedule, node.own | {worker: GONE}, node.shared, node.hazards)
        view = self._view(node, move.action)
        outcome = self._outcomes.get(_key(view, move))
        if outcome is None:
            return None
        context = node.shared + "".join(sign_of(name) + text for name, text in node.own.items())
        shared, *lines = view.undo(outcome.after, context).split("\n")
        own = node.own | {worker_of(line[0]): line[1:] for line in lines}
        child = Node(schedule, own, shared, node.hazards | outcome.hazards)
        return None if outcome.breaks and _sight(outcome, child) not in self._shown else (outcome, child)

    def worker_in(self, node: Node, move: Move, trace: Trace) -> str:
        return worker_of(self._view(node, move.action).undo(trace.sign, ""))

    def note(self, node: Node, state: State) -> None:
        """Take in a node that a real run has reached."""
        roles: dict[object, str] = {}
        for actor in node.actors():
            roles[
                anonymous(node.own[actor]) if is_paused(node, actor) else (self._role(node, actor), node.has_a_pause)
            ] = actor
        if new := [role for role in roles if role not in self._situations]:
            copy = deepcopy(state, {id(state.traits): state.traits})
            self._situations |= {role: Situation(copy, roles[role], {}) for role in new}

    def learn(self, node: Node, move: Move, outcome: Outcome, child: Node) -> Outcome:
        """Take in a real move, whose outcome has the run's own names."""
        view, worker = self._view(node, move.action), move.action.worker
        node.views = {}  # The view is about to learn the names that are new.
        key, traces = _key(view, move), tuple(each._replace(sign=view.apply(each.sign)) for each in outcome.traces)
        self._outcomes[key] = outcome = replace(outcome, after=view.apply(outcome.after), traces=traces)
        self._shown.add(_sight(outcome, child))
        is_silent = move.action.kind == "exit" and outcome.footprint == conflicts.PROCESS_ENDS and not outcome.is_last
        if is_silent and node.shared == child.shared and anonymous(node.own[worker]) == node.own[worker]:
            self._silent_exits.add(node.own[worker])
        return outcome

    def _role(self, node: Node, actor: str) -> str:
        if ("role", actor) not in node.views:
            text = f"{sign_of(actor)}{node.own.get(actor, '')[:1]}{bool(node.own)}\n{node.shared}"
            node.views["role", actor] = Renaming(text, workers_in_order=False)
        return node.views["role", actor].text

    def _view(self, node: Node, action: Action) -> Renaming:
        """All that this action can depend on."""
        operation, worker = OPERATIONS[action.kind], action.worker
        moves_time = operation.reach is Reach.TIME or action.kind == "probe"
        is_sudden = operation.kills and action.how == operation.usual_how  # The victim has no say in what follows.
        key = worker, action.child, moves_time, is_sudden
        if key not in node.views:
            restless = node.with_status(WAITS + PAUSED_ELSEWHERE + (HOLDS if moves_time else ""))
            own = "" if is_sudden else node.own.get(worker, "")
            text = f"{sign_of(worker)}{sign_of(action.child)}{own}\n{node.shared}"
            restless.sort(key=lambda name: text.find(sign_of(name)))
            for name in restless:  # A paused worker will not act, so only what it has done so far matters.
                text += f"\n{sign_of(name)}{calls_in(node.own[name]) if is_paused(node, name) else node.own[name]}"
            if moves_time:  # A pause may hold up a renewal.
                text += f"\n{len(node.with_status(PAUSED))}"
            if self._probes:
                gone = [sign_of(name) for name in node.with_status(GONE) if sign_of(name) in text]
                text += "\n" + "".join(sorted(gone, key=text.find))
            node.views[key] = Renaming(text, workers_in_order=False)
        return node.views[key]


class RealRun:
    """Takes moves on real processes, and tells the graph what they do."""

    def __init__(self, graph: Graph, trial: Trial, node: Node, schedule: Schedule) -> None:
        """Go to the node by this schedule, and correct its description if the lock turns out to be elsewhere."""
        self._graph, self._trial, self._roles = graph, trial, Roles(trial)
        for action in schedule:
            if event := take_step(trial, action):
                self._roles.add(event)
        node.own, node.shared, node.views = self._own(), self._roles.shared(), {}
        graph.note(node, trial.state)

    def step(self, node: Node, move: Move) -> tuple[Outcome, Node]:
        trial, state, schedule = self._trial, self._trial.state, armed(node.schedule, move)
        cases, files = len(trial.cases), state.files
        event = take_step(trial, schedule[-1])
        if event is None:
            child = Node(schedule, node.own, node.shared, node.hazards)
            return self._graph.learn(node, move, Outcome(node.shared, node.schedule, is_last=True), child), child
        self._roles.add(event)
        child = Node(schedule, self._own(), self._roles.shared(), node.hazards | trial.uses[-1])
        changed = (sign_of(name) + text for name, text in child.own.items() if text != node.own.get(name))
        footprints = conflicts.footprints_of(event.syscalls, (*files, *event.files))
        only_asked = self._roles.server_is_as_it_was and not event.deaths and not state.call_of(event.action)
        net = conflicts.net_footprint(frozenset().union(*footprints), files, event.files, server=only_asked)
        outcome = Outcome(
            "\n".join([child.shared, *changed]),
            node.schedule,
            trial.uses[-1],
            tuple(self._traces(event, footprints)),
            net | self._beyond_system_calls(node, event, files),
            frozenset(case.code for case in trial.cases[cases:]),
            is_last=trial.has_hung or bool(state.overlap(event.action.resource)),
        )
        self._graph.note(child, state)
        return self._graph.learn(node, move, outcome, child), child

    def _own(self) -> dict[str, str]:
        state = self._trial.state
        return {name: self._roles.own(name) for name in sorted({*state.living, *state.dead})}

    def _beyond_system_calls(self, node: Node, event: Event, files: tuple[File, ...]) -> Footprint:
        accesses = {conflicts.MOVES_TIME} if self._trial.state.elapsed > _A_WHILE else set()
        if OPERATIONS[event.action.kind].reach in (Reach.FILE, Reach.DISK, Reach.EVERYONE):
            accesses.add(conflicts.CHANGES_ANYTHING)
        for death in event.deaths:
            is_idle = node.own.get(death.worker, IDLE)[0] == IDLE
            accesses |= conflicts.PROCESS_ENDS if is_idle else conflicts.footprint_of_a_death(files)
        if self._trial.state.traits.is_command and self._trial.state.ended:
            accesses |= conflicts.footprint_of_a_death(files)
        return frozenset(accesses)

    def _traces(self, event: Event, footprints: list[Footprint]) -> Iterator[Trace]:
        readings = self._trial.world.readings
        by_thread: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for position in positions_of_points(self._trial.history):
            by_thread[event.syscalls[position].worker, event.syscalls[position].thread].append(position)
        for (worker, thread), positions in by_thread.items():
            points: dict[Point, Passed] = {}
            for position in _without_idle_polls(event, positions):
                each, footprint = event.syscalls[position], footprints[position]
                if position + 1 in readings:
                    footprint |= {conflicts.READS_TIME}
                point, changes = Point(each.name, each.nth), each.writes or conflicts.reaches_elsewhere(each)
                passed = Passed(
                    point, stable_name(each.file), each.detail, each.outcome, footprint, changes, each.injected
                )
                points.setdefault(point, passed)
            yield Trace(sign_of(worker), thread, tuple(points.values()), positions[0] in readings)


def _without_idle_polls(event: Event, positions: list[int]) -> list[int]:
    """Between two sleeps lies one round of a call. A round that sees nothing new has no points of its own."""
    rounds: list[list[int]] = []
    for position in positions:
        if not rounds or event.syscalls[position].time - event.syscalls[rounds[-1][-1]].time > _SHORTEST_SLEEP:
            rounds.append([])
        rounds[-1].append(position)
    kept, seen = [], set[object]()
    for each in rounds:
        looks = {(call.name, stable_name(call.file), call.outcome) for call in map(event.syscalls.__getitem__, each)}
        if not looks <= seen:
            kept += each
        seen |= looks
    return kept


def is_paused(node: Node, worker: str) -> bool:
    return node.own.get(worker, IDLE)[0] in (PAUSED, PAUSED_ELSEWHERE)


def _key(view: Renaming, move: Move) -> object:
    action = move.action
    arms = frozenset(arm._replace(worker=view.apply(sign_of(arm.worker))) for arm in move.arms)
    how = action.kind, action.resource, action.thread, action.slot, action.shared, action.alias, action.pause
    who = action.container, action.beside, action.operation
    return view.text, arms, how, who, action.fault, action.file, action.how, action.seconds, action.undone


def _sight(outcome: Outcome, node: Node) -> object:
    return outcome.breaks, node.hazards, frozenset((each.pause, each.fault) for each in node.schedule)
