"""The moves that lead on from a state, each with its cost and the depth at which it is tried."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lockfuzz.data.history import RESOURCES, WORKERS, Action
from lockfuzz.data.results import DEEPEST
from lockfuzz.data.target import Traits
from lockfuzz.hazards import HAZARDS, OPERATIONS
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

_RIVALS = 2  # In the sweep, so many workers beyond the lock's capacity hold or are in a call at once.


@dataclass(slots=True)
class Visit:
    """A state, as one schedule has reached it."""

    node: Node
    cost: Cost
    stops: tuple[Stop, ...] = ()
    hazards: frozenset[str] = frozenset()  # Those that the search chose to use on the way.
    is_owned: bool = False  # No other job comes here, so this job does all that follows.

    @property
    def waiters(self) -> frozenset[str]:
        """The paths by which the calls that wait have come to that."""
        return frozenset(path_in(self.node.own[name]) for name in self.node.with_status(WAITS))

    def surroundings_of(self, worker: str) -> str:
        """All that a worker can see, but for the calls that wait."""
        node = self.node
        text = f"{node.own[worker]}{without_waiters(node.shared)}"
        gone = sorted((sign for sign in map(sign_of, node.with_status(GONE)) if sign in text), key=text.find)
        others = "".join(node.own[name] for name in node.with_status(PAUSED + PAUSED_ELSEWHERE) if name != worker)
        return Renaming(text + "".join(gone) + others, workers_in_order=False).text

    def after(self, edge: "Edge", outcome: Outcome, child: Node) -> "Visit":
        action, stops, cost = edge.moves[-1].action, [], edge.cost
        has_changed = bool(self.stops) and (
            conflicts.leaves_a_trace(outcome.footprint)
            or anonymous(without_waiters(self.node.shared)) != anonymous(without_waiters(child.shared))
        )
        is_a_try = action.kind == "acquire"
        for stop in self.stops:
            is_resumed = (action.kind, action.worker, action.thread) == ("resume", stop.race.worker, stop.race.thread)
            if not is_paused(child, stop.race.worker):
                cost = cost if edge.stop else cost.with_resume()
            elif not is_resumed:
                stops.append(
                    stop.after(
                        _footprint_for(stop, action, outcome),
                        has_changed=has_changed,
                        is_a_try=is_a_try,
                    )
                )
        if edge.stop and is_paused(child, edge.stop.race.worker):
            stops.append(edge.stop)
        hazards = self.hazards | edge.hazards
        return Visit(child, cost, tuple(stops), hazards, self.is_owned or edge.is_fault or bool(edge.stop))


class Edge(NamedTuple):
    moves: tuple[Move, ...]
    cost: Cost  # That of the schedule which ends with it.
    depth: int
    hazards: frozenset[str] = frozenset()
    is_fault: bool = False  # The sweep takes no step after it.
    stop: Stop | None = None  # The pause that it begins.
    cost_if_paused: Cost = Cost()


def _footprint_for(stop: Stop, action: Action, outcome: Outcome) -> conflicts.Footprint:
    """Two threads of one worker also share its memory, which no system call shows."""
    is_other_thread = action.worker == stop.race.worker and not OPERATIONS[action.kind].kills
    return outcome.footprint | {conflicts.CHANGES_ANYTHING} if is_other_thread else outcome.footprint


def edges_of(graph: Graph, visit: Visit, hazard: str, traits: Traits) -> Iterator[Edge]:
    """Those that use this hazard, or no hazard if it is empty. Changes at a call's points are not among them."""
    node = visit.node
    for actor in node.actors():
        situation = graph.situation(node, actor)
        actions = _actions(situation, hazard) if situation else []
        if not hazard and node.own.get(actor, "")[:1] == IDLE:  # The situation may be that of a newcomer.
            actions = [*(each for each in actions if each.kind != "exit"), Action("exit")]
        for action in actions:
            if _is_needed(visit, actor, action):
                named = replace(action, worker=actor, child=action.child and node.newcomer)
                yield _edge(visit, named, hazard, traits)


def fault_on_top(visit: Visit, hazard: str, cost: Cost) -> int:
    """The depth of a fault that makes this the cost. Each state with no paused call gets any one fault for free."""
    if visit.stops:
        return cost.depth
    goes_with = visit.hazards.intersection(HAZARDS[hazard].goes_with) if hazard else ()
    return visit.cost.depth - min(len(goes_with), visit.cost.faults)


def _actions(situation: Situation, hazard: str) -> list[Action]:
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
    node = visit.node
    if node.own.get(actor) == GONE and action.kind in (*CALL_KINDS, "exit"):
        return False
    if action.kind in ("probe", "wait") and node.has_a_pause:
        return False
    if action.kind == "probe":
        return ABANDONED in node.shared
    if action.kind == "resume":
        stops = (each for each in visit.stops if (each.race.worker, each.race.thread) == (actor, action.thread))
        return all(
            stop.is_worth_resuming(
                node.key(), visit.surroundings_of(actor), visit.waiters, anonymous(without_waiters(node.shared))
            )
            for stop in stops
        )
    return action.resource == RESOURCES[0] or not (visit.stops or visit.cost.size)


def _with_jump(visit: Visit, traits: Traits) -> Cost:
    """In the sweep, a lease runs out only at the start of a pause, and then a rival takes the lock and uses it."""
    cost = visit.cost.with_step().plus(jumps=1)
    if not visit.stops:
        return cost
    steps_left = 1 + 2 * traits.has_work
    is_beyond = visit.cost.raced > 0 or any(stop.is_guarded for stop in visit.stops)
    return cost.with_steps_left(steps_left).plus(extra=is_beyond)


def _edge(visit: Visit, action: Action, hazard: str, traits: Traits) -> Edge:
    cost, moves, hazards = visit.cost, (Move(action),), frozenset([hazard] if hazard else [])
    operation, node = OPERATIONS[action.kind], visit.node
    is_stalled = any(stop.is_stalled for stop in visit.stops)
    if action.kind == "resume":
        return Edge(moves, cost.with_resume(), cost.depth, cost_if_paused=cost)
    if operation.is_a_setting:
        return Edge(moves, cost, cost.depth, hazards, cost_if_paused=cost)
    if action.resource != RESOURCES[0]:
        return Edge(moves, cost.plus(extra=DEEPEST), cost.depth, is_fault=True, cost_if_paused=cost.plus(extra=1))
    if not hazard or HAZARDS[hazard].is_always_on or action.kind == "beat":
        is_a_newcomer = action.kind in CALL_KINDS and node.own.get(action.worker, IDLE)[0] == IDLE
        active = len(node.own) - len(node.with_status(IDLE + GONE))
        tries_again = (is_stalled and not hazard and not traits.has_shared) or (
            visit.stops and WAS_REFUSED in node.own.get(action.worker, "")
        )
        if is_a_newcomer and (tries_again or active >= traits.capacity + _RIVALS):
            cost = cost.plus(extra=1)
        whole = cost.with_step()
        # To ask held() may renew a lease, so it can race with the paused call. After other steps it is only asked.
        is_only_asked = action.kind == "check" and cost.raced > 0
        return Edge(moves, whole.plus(extra=is_only_asked), whole.depth, hazards, cost_if_paused=cost)
    if operation.kills and action.how == operation.usual_how and operation.needs_worker:
        cost, is_fault = cost.with_step().plus(kills=1, extra=bool(visit.stops)), False
    elif traits.lease_seconds and action == long_jump(traits):
        cost, is_fault = _with_jump(visit, traits), False
    else:
        cost, is_fault = cost.plus(faults=1), True
    # Deaths and jumps are steps of the sweep already, so a further one is free only where there has been none.
    is_a_further_one = visit.cost.size and (operation.kills or operation.reach is Reach.TIME)
    depth = cost.depth if is_a_further_one else fault_on_top(visit, hazard, cost)
    return Edge(moves, cost, depth, hazards, is_fault or depth < cost.depth, cost_if_paused=cost)
