"""Keeps the graph of a lock's states, as far as real runs have shown it.

What a step does depends on the state of its own worker, on the shared state, and on the calls that are waiting. It
depends on no other worker. The text of those parts, with workers and inodes renamed canonically (see `naming`), is the
step's view. A step runs once on real processes, and its outcome is stored under its view and its move. Wherever the
same view and move come up again, the next state is computed from the stored outcome. Most orders of steps thereby cost
no run at all.

The descriptions of states are coarse (see `roles`), so a looked-up state can be wrong. If a real run contradicts what
was looked up, the real run is believed.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import WORKERS, Action, Event, File, Point, Schedule
from lockfuzz.data.names import stable_name
from lockfuzz.data.target import PROBES, Traits
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.hazards.base import Reach
from lockfuzz.oracle.state import State
from lockfuzz.strategies import conflicts
from lockfuzz.strategies.conflicts import Footprint
from lockfuzz.strategies.endings import take_step
from lockfuzz.strategies.moves import Move, positions_of_points, with_move
from lockfuzz.strategies.naming import Renaming, anonymous, sign_of, worker_of
from lockfuzz.strategies.systematic.roles import GONE, HOLDS, IDLE, PAUSED, PAUSED_ELSEWHERE, WAITS, Roles, calls_in
from lockfuzz.trial.trial import Trial

# A gap of more seconds than this between two system calls means a sleep. Reading the clock advances it far less.
_SHORTEST_SLEEP = 0.0009
# A step that takes more seconds than this counts as letting time pass. One poll by a waiter takes less.
_LONGEST_POLL = 1.0


@dataclass(slots=True)
class Node:
    """A state of the lock and its workers, together with a schedule that leads to it."""

    schedule: Schedule = ()
    own: dict[str, str] = field(default_factory=dict)  # This describes each worker that has started, by name.
    shared: str = ""  # This describes what the workers share, such as files, kernel locks and holds.
    hazards: frozenset[str] = frozenset()
    views: dict[object, Renaming] = field(default_factory=dict)  # This caches canonical texts of parts of the state.

    @property
    def newcomer(self) -> str:
        """Returns the name of the next worker that has not started."""
        return WORKERS[min(len(self.own), len(WORKERS) - 1)]

    @property
    def has_a_pause(self) -> bool:
        return any(is_paused(self, name) for name in self.own)

    def with_status(self, statuses: str) -> list[str]:
        return [name for name, text in self.own.items() if text[0] in statuses]

    def actors(self) -> list[str]:
        """Returns the names of the workers whose actions are worth trying in this state.

        The list ends with a worker that has not started, and then "" for actions that have no worker. Idle workers with
        the same description are interchangeable, so only one of them is listed, and dead workers are left out. But a
        worker is always listed if the state refers to it, for example as the writer of a file.
        """
        mentions, kinds = self.shared + "".join(self.own.values()), {}
        for name, text in self.own.items():
            is_unique = sign_of(name) in mentions or text[0] not in (IDLE, GONE)
            if is_unique or text != GONE:
                kinds[name if is_unique else text] = name
        return [*kinds.values(), self.newcomer, ""]

    def key(self) -> str:
        """Returns a text that is equal for two states that differ only in the names of workers and inodes."""
        names = Renaming(self.shared, workers_in_order=False)
        actors = sorted(
            self.actors()[:-2], key=lambda name: (anonymous(self.own[name]), self.shared.find(sign_of(name)))
        )
        return names.text + names.apply("".join(sign_of(name) + self.own[name] for name in actors))


class PassedPoint(NamedTuple):
    """A pause point that a call passed, with what the system call at that point did."""

    point: Point
    file: str
    request: Request
    error: str
    footprint: Footprint
    changes_something: bool
    injected: bool  # This says whether the search made the system call fail.


class Trace(NamedTuple):
    """The pause points that one call passed in one step."""

    sign: str  # This is the placeholder character for the call's worker.
    thread: int
    points: tuple[PassedPoint, ...]
    began_at_the_clock: bool  # This says whether the call read the clock or slept before its first point.


@dataclass(frozen=True, slots=True)
class Outcome:
    """Records what one move did. Its workers and inodes have canonical names, so that it applies in similar states."""

    after: str  # This is the shared state after the move, followed by a line for each worker that changed.
    origin: Schedule  # This schedule led to the state in which the move really ran.
    hazards: frozenset[str] = frozenset()
    traces: tuple[Trace, ...] = ()
    footprint: Footprint = frozenset()
    breaks: frozenset[str] = frozenset()  # These are the invariants that the move violated.
    # If this is true, the step could not be taken, hung or left too many holders, so the search does not go on from it.
    is_last: bool = False


class Situation(NamedTuple):
    """A copy of a real run's `State`, and one worker in it, from which that worker's possible actions are listed.

    A state that the search has only predicted is just a text, from which no actions can be listed. The search instead
    uses a real state in which some worker had the same status and saw the same shared state.
    """

    state: State
    actor: str
    actions: dict[str, list[Action]]  # This caches the worker's possible actions, by hazard.


class Graph:
    """Stores the outcomes of the moves that have really run, and uses them to predict moves in other states."""

    def __init__(self, traits: Traits) -> None:
        self._probes = PROBES in traits.uses
        self._outcomes: dict[object, Outcome] = {}
        self._situations: dict[object, Situation] = {}
        # This set identifies the violations that real runs have shown, each with its hazards, pauses and faults.
        self._shown: set[object] = set()
        # This has the descriptions of workers that were seen to exit without touching any file or lock. The exit of any
        # worker with such a description is assumed to be as harmless, and needs no real run.
        self._silent_exits: set[str] = set()

    def situation(self, node: Node, actor: str) -> Situation | None:
        """Returns a state from a real run from which the actions of the worker `actor` can be listed, or None.

        The real run must have had a worker with the same status, such as idle or holding, and the same shared state. A
        paused worker is matched by its own description alone. If there is no exact match, a new worker may stand in for
        an idle one, and a state with no paused call for a state with one. Neither difference changes much of what the
        worker can do.
        """
        if is_paused(node, actor):
            return self._situations.get(anonymous(node.own[actor]))
        is_bystander = node.own.get(actor, "")[:1] == IDLE and sign_of(actor) not in node.shared
        roles = [self._role(node, name) for name in ([actor, node.newcomer] if is_bystander else [actor])]
        pause_flags = (True, False) if node.has_a_pause else (False,)
        keys = [(role, has_a_pause) for has_a_pause in pause_flags for role in roles]
        return next((self._situations[key] for key in keys if key in self._situations), None)

    def follow(self, node: Node, move: Move) -> tuple[Outcome, Node] | None:
        """Returns the move's stored outcome and the state that it leads to, or None if the move needs a real run.

        A move needs a real run if its outcome is unknown. It also needs one if it violates an invariant, and no real
        run has yet shown that violation with the same hazards, pauses and faults.
        """
        worker, schedule = move.action.worker, with_move(node.schedule, move)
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
        return None if outcome.breaks and _violation_key(outcome, child) not in self._shown else (outcome, child)

    def worker_in(self, node: Node, move: Move, trace: Trace) -> str:
        """Returns the name, in this state, of the worker that made the system calls in `trace`.

        The trace may have been recorded in another state, where a different worker took the same step.
        """
        return worker_of(self._view(node, move.action).undo(trace.sign, ""))

    def note(self, node: Node, state: State) -> None:
        """Keeps a copy of a real run's state, to list the possible actions of workers in similar states later.

        No copy is made if the graph already has a matching `Situation` for each of the node's workers.
        """
        roles: dict[object, str] = {}
        for actor in node.actors():
            if is_paused(node, actor):
                roles[anonymous(node.own[actor])] = actor
            else:
                roles[self._role(node, actor), node.has_a_pause] = actor
        if new := [role for role in roles if role not in self._situations]:
            copy = deepcopy(state, {id(state.traits): state.traits})
            self._situations |= {role: Situation(copy, roles[role], {}) for role in new}

    def learn(self, node: Node, move: Move, outcome: Outcome, child: Node) -> Outcome:
        """Stores the outcome of a real move, and returns it with canonical names instead of the run's own."""
        view, worker = self._view(node, move.action), move.action.worker
        # The calls of `view.apply` below change the `Renaming` that `node.views` has cached, so the cache is dropped.
        node.views = {}
        key, traces = _key(view, move), tuple(each._replace(sign=view.apply(each.sign)) for each in outcome.traces)
        self._outcomes[key] = outcome = replace(outcome, after=view.apply(outcome.after), traces=traces)
        self._shown.add(_violation_key(outcome, child))
        is_silent = move.action.kind == "exit" and outcome.footprint == conflicts.PROCESS_ENDS and not outcome.is_last
        if is_silent and node.shared == child.shared and anonymous(node.own[worker]) == node.own[worker]:
            self._silent_exits.add(node.own[worker])
        return outcome

    def _role(self, node: Node, actor: str) -> str:
        """Returns a text of the worker's status and the shared state, which together decide what the worker can do.

        Workers and inodes are renumbered in a standard order, so that equivalent states give equal texts.
        """
        if ("role", actor) not in node.views:
            text = f"{sign_of(actor)}{node.own.get(actor, '')[:1]}{bool(node.own)}\n{node.shared}"
            node.views["role", actor] = Renaming(text, workers_in_order=False)
        return node.views["role", actor].text

    def _view(self, node: Node, action: Action) -> Renaming:
        """Returns the canonical text of all the parts of the state that the action's outcome can depend on.

        The parts are the acting worker, the shared state, and the workers that can affect the step without acting in
        it, such as waiters, or holders that renew a lease while time passes.
        """
        action_kind, worker = ACTION_KINDS[action.kind], action.worker
        moves_time = action_kind.reach is Reach.TIME or action.kind == "probe"
        # A worker that is killed outright runs no more code, so its own state does not matter.
        is_sudden = action_kind.kills and action.how == action_kind.usual_how
        key = worker, action.child, moves_time, is_sudden
        if key not in node.views:
            involved = node.with_status(WAITS + PAUSED_ELSEWHERE + (HOLDS if moves_time else ""))
            own = "" if is_sudden else node.own.get(worker, "")
            text = f"{sign_of(worker)}{sign_of(action.child)}{own}\n{node.shared}"
            involved.sort(key=lambda name: text.find(sign_of(name)))
            # A paused worker will not act, so only what its call has done so far matters.
            for name in involved:
                text += f"\n{sign_of(name)}{calls_in(node.own[name]) if is_paused(node, name) else node.own[name]}"
            # When time passes, the number of paused calls matters, because a pause may delay the renewal of a lease.
            if moves_time:
                text += f"\n{len(node.with_status(PAUSED))}"
            if self._probes:
                gone = [sign_of(name) for name in node.with_status(GONE) if sign_of(name) in text]
                text += "\n" + "".join(sorted(gone, key=text.find))
            node.views[key] = Renaming(text, workers_in_order=False)
        return node.views[key]


class RealRun:
    """Takes moves on real processes, and records their outcomes in the graph."""

    def __init__(self, graph: Graph, trial: Trial, node: Node, schedule: Schedule) -> None:
        """Runs the schedule that leads to the node, and sets the node's description to the state really reached."""
        self._graph, self._trial, self._roles = graph, trial, Roles(trial)
        for action in schedule:
            if event := take_step(trial, action):
                self._roles.add(event)
        node.own, node.shared, node.views = self._own(), self._roles.shared(), {}
        graph.note(node, trial.state)

    def step(self, node: Node, move: Move) -> tuple[Outcome, Node]:
        """Runs one move from the node, records it in the graph, and returns its outcome and the new node."""
        trial, state, schedule = self._trial, self._trial.state, with_move(node.schedule, move)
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
        """Returns the accesses of a step that its system calls do not show: time passing, tampering and deaths."""
        accesses = {conflicts.MOVES_TIME} if self._trial.state.elapsed > _LONGEST_POLL else set()
        if ACTION_KINDS[event.action.kind].reach in (Reach.FILE, Reach.DISK, Reach.EVERYONE):
            accesses.add(conflicts.CHANGES_ANYTHING)
        for death in event.deaths:
            is_idle = node.own.get(death.worker, IDLE)[0] == IDLE
            accesses |= conflicts.PROCESS_ENDS if is_idle else conflicts.footprint_of_a_death(files)
        if self._trial.state.traits.is_command and self._trial.state.ended:
            accesses |= conflicts.footprint_of_a_death(files)
        return frozenset(accesses)

    def _traces(self, event: Event, footprints: list[Footprint]) -> Iterator[Trace]:
        """Yields, for each call that ran in the step, the pause points that the call passed."""
        readings = self._trial.world.readings
        by_thread: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for position in positions_of_points(self._trial.history):
            by_thread[event.syscalls[position].worker, event.syscalls[position].thread].append(position)
        for (worker, thread), positions in by_thread.items():
            points: dict[Point, PassedPoint] = {}
            for position in _without_idle_polls(event, positions):
                each, footprint = event.syscalls[position], footprints[position]
                if position + 1 in readings:
                    footprint |= {conflicts.READS_TIME}
                point, changes = Point(each.name, each.nth), each.writes or conflicts.reaches_elsewhere(each)
                passed = PassedPoint(
                    point, stable_name(each.file), each.request.outline, each.error, footprint, changes, each.injected
                )
                points.setdefault(point, passed)
            yield Trace(sign_of(worker), thread, tuple(points.values()), positions[0] in readings)


def _without_idle_polls(event: Event, positions: list[int]) -> list[int]:
    """Returns the positions of system calls without those in polls that saw nothing new.

    A poll, or round, is the system calls that a call makes between two sleeps. A round that only repeats system calls
    and outcomes of earlier rounds gets no pause points.
    """
    rounds: list[list[int]] = []
    for position in positions:
        if not rounds or event.syscalls[position].time - event.syscalls[rounds[-1][-1]].time > _SHORTEST_SLEEP:
            rounds.append([])
        rounds[-1].append(position)
    kept, seen = [], set[object]()
    for each in rounds:
        looks = {(call.name, stable_name(call.file), call.error) for call in map(event.syscalls.__getitem__, each)}
        if not looks <= seen:
            kept += each
        seen |= looks
    return kept


def is_paused(node: Node, worker: str) -> bool:
    return node.own.get(worker, IDLE)[0] in (PAUSED, PAUSED_ELSEWHERE)


def _key(view: Renaming, move: Move) -> object:
    """Returns the key under which a move's outcome is stored. The key does not depend on the names of the workers."""
    action = move.action
    triggers = frozenset(trigger._replace(worker=view.apply(sign_of(trigger.worker))) for trigger in move.triggers)
    how = action.kind, action.resource, action.thread, action.slot, action.shared, action.alias, action.pause
    who = action.container, action.beside, action.operation
    file = action.file, action.namesake
    return view.text, triggers, how, who, action.fault, file, action.how, action.seconds, action.undone


def _violation_key(outcome: Outcome, node: Node) -> object:
    """Returns a key for the outcome's violations, together with the hazards, pauses and faults that led to them."""
    return outcome.breaks, node.hazards, frozenset((each.pause, each.fault) for each in node.schedule)
