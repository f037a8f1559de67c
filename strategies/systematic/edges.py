"""Lists the steps that the systematic search can take from a state, each with its cost and its depth.

The search tries schedules in order of depth, which grows with their steps, pauses and faults (see `depth`). Depth 1 is
the sweep: the fixed set of short schedules that comes first in every check.

The possible actions come from `strategies.actions`. This module drops those that could show nothing new, such as a
resume after steps that cannot affect the paused call, and works out the cost of the rest. It thereby decides what
belongs to the sweep. A step can be tried at a lower depth than its cost implies: a single fault is tried at the depth
of the state that it starts from, but the steps after the fault are one depth deeper.

Pauses and errors at a call's system calls are not listed here. `search` adds them once it has seen which system calls
the call makes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lockfuzz.data.history import RESOURCES, WORKERS, Action
from lockfuzz.data.results import DEEPEST
from lockfuzz.data.target import Traits
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.hazards.base import Reach, View
from lockfuzz.hazards.clock import long_jump
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies import conflicts
from lockfuzz.strategies.actions import actions_of, changed_calls, ordinary_actions
from lockfuzz.strategies.moves import Move
from lockfuzz.strategies.naming import Renaming, anonymous, sign_of
from lockfuzz.strategies.systematic.depth import Cost
from lockfuzz.strategies.systematic.graph import Graph, Node, Outcome, Situation, is_paused
from lockfuzz.strategies.systematic.races import Stop
from lockfuzz.strategies.systematic.roles import (
    ABANDONED,
    GONE,
    IDLE,
    PAUSED,
    PAUSED_ELSEWHERE,
    WAITS,
    WAS_REFUSED,
    path_in,
    without_waiters,
)

# At the search's first depth, the number of workers that hold the lock or are in a call may be at most this much
# greater than the number of holders that the lock allows.
RIVALS = 2


@dataclass(slots=True)
class Visit:
    """A state as one schedule reached it, with that schedule's cost, its hazards and the calls that it left paused."""

    node: Node
    cost: Cost
    stops: tuple[Stop, ...] = ()  # These are the pauses that are in progress.
    hazards: frozenset[str] = frozenset()  # The search chose to use these hazards on the way to the state.
    # If this is true, no other parallel job reaches the state by this schedule, so this job must itself try all the
    # pauses and faults that follow.
    is_owned: bool = False

    @property
    def waiters(self) -> frozenset[str]:
        """Returns, for each waiting call, a digest of the system calls that it has made so far."""
        return frozenset(path_in(self.node.own[name]) for name in self.node.with_status(WAITS))

    def surroundings_of(self, worker: str) -> str:
        """Returns a text that describes all that can affect the worker, apart from the calls that are waiting.

        The text has the worker's own state, the shared state, the dead workers that those mention, and the other paused
        workers. Workers and inodes are renumbered in a standard order, so that equivalent states give equal texts.
        """
        node = self.node
        text = f"{node.own[worker]}{without_waiters(node.shared)}"
        gone = sorted((sign for sign in map(sign_of, node.with_status(GONE)) if sign in text), key=text.find)
        others = "".join(node.own[name] for name in node.with_status(PAUSED + PAUSED_ELSEWHERE) if name != worker)
        return Renaming(text + "".join(gone) + others, workers_in_order=False).text

    def after(self, edge: "Edge", outcome: Outcome, child: Node) -> "Visit":
        """Returns the `Visit` for `child`, the state that the edge leads to.

        Each pause that is still in progress is updated with whether the edge's step could affect the paused call.
        """
        action, stops, cost = edge.moves[-1].action, [], edge.cost
        has_changed = bool(self.stops) and (
            conflicts.changes_more_than_locks(outcome.footprint)
            or anonymous(without_waiters(self.node.shared)) != anonymous(without_waiters(child.shared))
        )
        is_a_try = action.kind == "acquire"
        for stop in self.stops:
            paused = stop.call_path
            is_resumed = (action.kind, action.worker, action.thread) == ("resume", paused.worker, paused.thread)
            if not is_paused(child, paused.worker):
                cost = cost if edge.stop else cost.with_resume()
            elif not is_resumed:
                stops.append(
                    stop.after(
                        _footprint_for(stop, action, outcome),
                        has_changed=has_changed,
                        is_a_try=is_a_try,
                    )
                )
        if edge.stop and is_paused(child, edge.stop.call_path.worker):
            stops.append(edge.stop)
        hazards = self.hazards | edge.hazards
        return Visit(child, cost, tuple(stops), hazards, self.is_owned or edge.is_fault or bool(edge.stop))


class Edge(NamedTuple):
    """A way to go on from a state, with its cost and the depth at which the search tries it."""

    # This normally has one item. A kill in the middle of a call has two: the call with a pause, and then the kill.
    moves: tuple[Move, ...]
    cost: Cost  # This is the cost of the whole schedule, up to and including this edge.
    depth: int
    hazards: frozenset[str] = frozenset()
    # If this is true, the step counts as a fault, so any step after it is left to a greater depth of the search.
    is_fault: bool = False
    stop: Stop | None = None  # This is the pause that the edge begins, if it begins one.
    # This cost applies instead of `cost` if the search adds a pause or an error to the call that this edge makes. Such
    # a call does not count as one of the schedule's steps.
    cost_if_paused: Cost = Cost()


def _footprint_for(stop: Stop, action: Action, outcome: Outcome) -> conflicts.Footprint:
    """Returns the resources that a step accessed, as far as they can affect the paused call.

    A step by the paused worker's other thread conflicts with everything. The two threads share memory, and no system
    call shows how they use it.
    """
    is_other_thread = action.worker == stop.call_path.worker and not ACTION_KINDS[action.kind].kills
    return outcome.footprint | {conflicts.CHANGES_ANYTHING} if is_other_thread else outcome.footprint


def edges_of(graph: Graph, visit: Visit, hazard: str, traits: Traits) -> Iterator[Edge]:
    """Yields the next steps from this state that use the named hazard, or that use none if the name is empty.

    Steps that pause a call, or make one of its system calls fail, are not among them.
    """
    node = visit.node
    for actor in node.actors():
        situation = graph.situation(node, actor)
        actions = _actions(situation, hazard) if situation else []
        # An idle worker can always exit. But its list of actions may have been borrowed from a worker that has not
        # started, and then has no exit, so one is added here.
        if not hazard and node.own.get(actor, "")[:1] == IDLE:
            actions = [*(each for each in actions if each.kind != "exit"), Action("exit")]
        for action in actions:
            if _is_needed(visit, actor, action):
                named = replace(action, worker=actor, child=action.child and node.newcomer)
                yield _edge(visit, named, hazard, traits)


def depth_of_fault(visit: Visit, hazard: str, cost: Cost) -> int:
    """Returns how deep in the search's order a fault of this hazard is tried. `cost` includes the fault.

    While a call is paused, the fault adds to the depth as usual. Otherwise it is tried at the depth of the state that
    it starts from. An earlier fault that this hazard needs, such as the NFS mount before an NFS fault, is then not
    counted either.
    """
    if visit.stops:
        return cost.depth
    required = visit.hazards.intersection(HAZARDS[hazard].requires) if hazard else ()
    return visit.cost.depth - min(len(required), visit.cost.faults)


def _actions(situation: Situation, hazard: str) -> list[Action]:
    """Returns the actions with this hazard that the situation's worker can take, and caches them in the situation."""
    state, actor, known = situation
    if hazard not in known:
        newcomer = next((name for name in WORKERS if name not in state.living and name not in state.dead), WORKERS[-1])
        workers = [newcomer]
        if not hazard:
            actions = ordinary_actions(state, workers)
        else:
            actions = actions_of(hazard, state, workers)
            for call in _actions(situation, ""):
                if call.kind in CALL_KINDS and call.resource == RESOURCES[0] and not HAZARDS[hazard].at_points:
                    actions += changed_calls(hazard, View(state, workers), call)
        known[hazard] = [action for action in dict.fromkeys(actions) if action.worker == actor]
    return known[hazard]


def _is_needed(visit: Visit, actor: str, action: Action) -> bool:
    """Returns whether the action is worth trying in this state.

    A dead worker makes no calls. A "probe" (an acquire that first lets a dead holder's lease run out) is needed only
    after a fault, a kill or a needless refusal. Neither a probe nor a "wait" is tried while a call is paused. A resume
    is needed only if the steps during the pause can affect the paused call. An acquire of a second resource is tried
    only in a schedule that has had no pause or fault.
    """
    node = visit.node
    if node.own.get(actor) == GONE and action.kind in (*CALL_KINDS, "exit"):
        return False
    if action.kind in ("probe", "wait") and node.has_a_pause:
        return False
    if action.kind == "probe":
        return ABANDONED in node.shared
    if action.kind == "resume":
        stops = (
            each for each in visit.stops if (each.call_path.worker, each.call_path.thread) == (actor, action.thread)
        )
        return all(
            stop.is_worth_resuming(
                node.key(), visit.surroundings_of(actor), visit.waiters, anonymous(without_waiters(node.shared))
            )
            for stop in stops
        )
    return action.resource == RESOURCES[0] or not (visit.stops or visit.cost.size)


def _with_jump(visit: Visit, traits: Traits) -> Cost:
    """Returns the schedule's cost after a clock jump that makes the lock's lease run out.

    While a call is paused, the jump adds to the depth unless it is the first step since the pause began. It also does
    so if the paused call seems to keep others out with a kernel lock. After a jump during a pause, just enough steps
    are left at that depth for another worker to take the lock and use it.
    """
    cost = visit.cost.with_step().plus(jumps=1)
    if not visit.stops:
        return cost
    steps_left = 1 + 2 * traits.has_work
    is_beyond = visit.cost.raced > 0 or any(stop.is_guarded for stop in visit.stops)
    return cost.with_steps_left(steps_left).plus(extra=is_beyond)


def _edge(visit: Visit, action: Action, hazard: str, traits: Traits) -> Edge:
    """Returns the edge for an action, with the cost and the depth that its kind of action has."""
    cost, moves, hazards = visit.cost, (Move(action),), frozenset([hazard] if hazard else [])
    action_kind, node = ACTION_KINDS[action.kind], visit.node
    is_stalled = any(stop.is_stalled for stop in visit.stops)
    if action.kind == "resume":
        return Edge(moves, cost.with_resume(), cost.depth, cost_if_paused=cost)
    if action_kind.is_a_setting:
        return Edge(moves, cost, cost.depth, hazards, cost_if_paused=cost)
    if action.resource != RESOURCES[0]:
        # An acquire of a second, unrelated resource is tried at the current depth of the search. It is given so high a
        # cost that the search takes no step after it.
        return Edge(moves, cost.plus(extra=DEEPEST), cost.depth, is_fault=True, cost_if_paused=cost.plus(extra=1))
    if not hazard or HAZARDS[hazard].is_always_on or action.kind == "beat":
        is_a_newcomer = action.kind in CALL_KINDS and node.own.get(action.worker, IDLE)[0] == IDLE
        active = len(node.own) - len(node.with_status(IDLE + GONE))
        tries_again = (is_stalled and not hazard and not traits.has_shared) or (
            visit.stops and WAS_REFUSED in node.own.get(action.worker, "")
        )
        # A call by an idle worker is put off to the next depth of the search in two cases: if another call is paused
        # and this one would only be refused again, or if enough workers are contending for the lock already.
        if is_a_newcomer and (tries_again or active >= traits.capacity + RIVALS):
            cost = cost.plus(extra=1)
        whole = cost.with_step()
        # A call of held() may renew a lease, so as the first step during a pause it can race with the paused call.
        # After other steps, held() is called only to check its answer, and any step after it is put off to the next
        # depth of the search.
        is_only_asked = action.kind == "check" and cost.raced > 0
        return Edge(moves, whole.plus(extra=is_only_asked), whole.depth, hazards, cost_if_paused=cost)
    if action_kind.kills and action.how == action_kind.usual_how and action_kind.needs_worker:
        cost, is_fault = cost.with_step().plus(kills=1, extra=bool(visit.stops)), False
    elif traits.lease_seconds and action == long_jump(traits):
        cost, is_fault = _with_jump(visit, traits), False
    else:
        cost, is_fault = cost.plus(faults=1), True
    # A single fault is normally tried without adding to the schedule's depth. But the shortest schedules already have
    # kills and clock jumps among their steps, so a fault that kills or moves time gets that discount only if the
    # schedule has had no pause, kill, jump or other fault.
    is_a_further_one = visit.cost.size and (action_kind.kills or action_kind.reach is Reach.TIME)
    depth = cost.depth if is_a_further_one else depth_of_fault(visit, hazard, cost)
    return Edge(moves, cost, depth, hazards, is_fault or depth < cost.depth, cost_if_paused=cost)
