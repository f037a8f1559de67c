"""The Hypothesis strategies of the machine's rules. Each asks the running machine what is possible now.

A choice is an index into a list that at most grows with the schedule, so that it keeps its meaning when the shrinker
drops the steps before it.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from hypothesis import strategies as st

from lockfuzz.data.history import WORKERS
from lockfuzz.hazards import HAZARDS
from lockfuzz.strategies.offers import Moves

Value = TypeVar("Value")


def _given_moves(choose: Callable[[Moves], st.SearchStrategy[Value]]) -> st.SearchStrategy[Value]:
    return st.runner().flatmap(lambda machine: choose(machine.moves))


def _worker_among(moves: Moves, names: Collection[str]) -> st.SearchStrategy[str]:
    has_room = any(HAZARDS[name].adds_a_worker for name in moves.hazards)
    fixed: Sequence[str] = WORKERS[: len(moves.workers) + int(has_room)]
    if not any(name in names for name in fixed):
        return st.just(min(names))
    return st.sampled_from(fixed).filter(names.__contains__)


def _idle_worker(moves: Moves) -> st.SearchStrategy[str]:
    idle = [name for name in WORKERS if not moves.state.is_calling(name)]
    return _worker_among(moves, [name for name in idle if name in moves.workers] or idle[:1])


# The name of a worker that is not in a call. It may hold, or not have started yet.
workers = _given_moves(_idle_worker)


def worker_for(rule: str) -> st.SearchStrategy[str]:
    return _given_moves(lambda moves: _worker_among(moves, {action.worker for action in moves.offered(rule)}))


def field_for(rule: str, field: str) -> st.SearchStrategy[Any]:
    """Such as the file, the kind of corruption, or the signal."""
    if field == "worker":
        return worker_for(rule)

    def choose(moves: Moves) -> st.SearchStrategy[Any]:
        possible = dict.fromkeys(getattr(action, field) for action in moves.offered(rule))
        ever = moves.values_seen.setdefault((rule, field), {})
        ever |= possible
        return st.sampled_from(list(ever)).filter(possible.__contains__)

    return _given_moves(choose)


def change_for(hazard: str) -> st.SearchStrategy[str]:
    """A call and what happens to it, in words: a pause point, or an error and where it strikes."""
    return _given_moves(
        lambda moves: st.sampled_from(list(moves.changes[hazard])).filter(lambda how: moves.can_change(hazard, how))
    )
