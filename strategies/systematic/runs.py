"""Runs schedules on real processes for the systematic search, when the outcome of a step is not stored yet.

A process cannot be copied with its kernel locks, so each run starts new workers and repeats the schedule that leads to
the state before the step. To get the most from that work, the run then goes on to other steps nearby whose outcomes are
unknown. It stops when it finds none, or after a step that may have done harm. Finally it ends all calls and checks that
the lock still works (see `strategies.endings`).
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from lockfuzz.data.history import WORKERS, Action
from lockfuzz.hazards.pause import PAUSE, resumes
from lockfuzz.oracle.state import CALL_KINDS, State
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.endings import conclude, repeat_while_leaking, take_step
from lockfuzz.strategies.moves import with_move
from lockfuzz.strategies.systematic.edges import Edge, Visit, edges_of
from lockfuzz.strategies.systematic.graph import Graph, Node, Outcome, RealRun
from lockfuzz.trial.trial import Trial

_LOOKAHEAD = 12  # A run searches at most this many known states for another unknown move before it ends.


class Runs:
    """Takes the edges of the systematic search, by looking them up in the graph or else by running real processes."""

    def __init__(
        self, search: SearchContext, graph: Graph, hazards: frozenset[str], on_run: Callable[[Trial], None]
    ) -> None:
        self.count = 0
        # If this is true, the checks that close a run may use a hazard that the lock need not survive.
        self.is_for_limits = False
        self._search, self._graph, self._on_run, self._traits = search, graph, on_run, search.executor.traits
        self._hazards, self._promised = hazards, sorted(hazards & search.promised)

    def take(self, visit: Visit, edge: Edge) -> tuple[Outcome, Node]:
        """Returns the edge's outcome and the state that it leads to, running real processes only if none is stored."""
        return self._follow(visit, edge) or self.run(visit, edge)

    def _follow(self, visit: Visit, edge: Edge) -> tuple[Outcome, Node] | None:
        followed = self._graph.follow(visit.node, edge.moves[0])
        for move in edge.moves[1:]:
            followed = followed and self._graph.follow(followed[1], move)
        return followed

    def look_for_a_leak(self, holders: int) -> None:
        """Runs a schedule in which `holders` workers acquire, and one more repeats its acquire to expose a leak."""
        with self._search.executor.trial() as trial:
            for name in WORKERS[:holders]:
                take_step(trial, Action("acquire", name))
            repeat_while_leaking(trial.state, partial(take_step, trial), Action("acquire", WORKERS[holders]))
        self._hand_in(trial)

    def run(self, visit: Visit, edge: Edge | None) -> tuple[Outcome, Node]:
        """Runs the visit's schedule and then the edge on real processes, and returns the outcome and the new node.

        While the workers are alive, the run goes on with other steps whose outcomes are not stored yet. If `edge` is
        None, the run serves to record the real state, from which the workers' possible actions are listed.
        """
        node = visit.node
        with self._search.executor.trial() as trial:
            run = RealRun(
                self._graph, trial, node, with_move(node.schedule, edge.moves[0])[:-1] if edge else node.schedule
            )
            depth, taken = edge.depth if edge else visit.cost.depth, []
            way = deque([edge] if edge else self._route_to_an_unknown_move(visit, depth))
            while way:
                step = way.popleft()
                for move in step.moves:
                    outcome, node = run.step(node, move)
                taken.append((outcome, node))
                visit = visit.after(step, outcome, node)
                if _needs_an_ending(trial.state, step, outcome):
                    break
                way = way or deque(self._route_to_an_unknown_move(visit, depth))
            if visit.stops and visit.hazards == {PAUSE} and not any(stop.has_changed for stop in visit.stops):
                # The other workers changed nothing during the pause, so the result is the same as with no pause. The
                # closing checks of the lock can therefore be skipped, and the call only needs resuming.
                for action in resumes(trial.state):
                    take_step(trial, action)
            else:
                conclude(trial, self._hazards if self.is_for_limits else self._promised)
        self._hand_in(trial)
        return taken[0] if taken else (Outcome("", ()), node)

    def _route_to_an_unknown_move(self, start: Visit, depth: int) -> list[Edge]:
        """Returns the shortest series of steps that ends in one whose outcome is not stored, or [] if none is near.

        The search is breadth-first, and leaves out faults and steps that are deeper than `depth`. Resuming a paused
        call ends the run, so that is the last choice in each state.
        """
        ways: list[tuple[Visit, list[Edge]]] = [(start, [])]
        seen = {(start.node.key(), start.stops)}
        for visit, way in ways:
            edges = (
                each for name in ("", *self._promised) for each in edges_of(self._graph, visit, name, self._traits)
            )
            usable = [each for each in edges if not each.is_fault and each.depth <= depth]
            for edge in sorted(usable, key=lambda each: each.moves[0].action.kind == "resume"):
                followed = self._follow(visit, edge)
                if followed is None:
                    return [*way, edge]
                if len(ways) < _LOOKAHEAD and not followed[0].is_last and edge.moves[0].action.kind != "resume":
                    child = visit.after(edge, *followed)
                    if (key := (child.node.key(), child.stops)) not in seen:
                        seen.add(key)
                        ways.append((child, [*way, edge]))
        return []

    def _hand_in(self, trial: Trial) -> None:
        self.count += 1
        self._on_run(trial)


def _needs_an_ending(state: State, edge: Edge, outcome: Outcome) -> bool:
    """Returns whether the run should stop exploring after this step, and go on to its closing checks of the lock.

    It should if the step may have done harm that the search's coarse description of the state does not show.
    """
    action = edge.moves[-1].action
    if outcome.is_last or outcome.breaks or edge.is_fault or (action.kind == "resume" and not edge.stop):
        return True
    is_a_try = CALL_KINDS.get(action.kind) == "acquire"
    return is_a_try and not state.has_won and state.is_open_to(action)
