"""The one list of what can happen next in a state. Every search draws from it.

A step is an action of `next_actions`, as it is or with one of the changes of `changed_calls`. The list has every call
that a well-behaved worker could make, whether or not that worker has held before, and whether or not the call will
have to wait. A pause is a change, and a `resume` can carry one too, which stops the same call again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lockfuzz.data.history import RESOURCES, Action
from lockfuzz.data.target import WALL_CLOCK, Traits
from lockfuzz.hazards import HAZARDS, OPERATIONS, endings
from lockfuzz.hazards.base import View
from lockfuzz.hazards.calls import next_calls
from lockfuzz.oracle.state import CALL_KINDS, State


class Offer(NamedTuple):
    action: Action
    hazard: str = ""  # The hazard that the action is a use of, if it is one.


def next_actions(state: State, workers: Sequence[str], hazards: Iterable[str]) -> list[Offer]:
    """The actions that need no hazard, and then those of each of these hazards."""
    offers = [Offer(action) for action in ordinary_actions(state, workers)]
    return offers + [Offer(action, name) for name in sorted(hazards) for action in actions_of(name, state, workers)]


def ordinary_actions(state: State, workers: Sequence[str]) -> list[Action]:
    names = dict.fromkeys((*workers, *state.living))
    actions = [call for name in names for call in next_calls(state, name, RESOURCES[0])]
    if state.unclean:  # A probe is an acquire that first lets a dead holder's lease run out.
        actions += [replace(call, kind="probe") for call in actions if call.kind == "acquire"]
    if state.traits.has_second_resource and state.holds and not state.holds_on(RESOURCES[1]):
        actions += [Action("acquire", name, RESOURCES[1]) for name in names if not state.holds_or_calls(name)]
    actions += endings(state)
    actions += [wait_for(call.action) for call in state.calls.values()]
    actions += [Action("exit", name) for name in state.living]
    return _applicable(state, actions)


def actions_of(hazard: str, state: State, workers: Sequence[str]) -> list[Action]:
    return _applicable(state, HAZARDS[hazard].actions(View(state, workers)))


def changed_calls(hazard: str, view: View, call: Action) -> list[Action]:
    """The call with each change that this hazard can make to it."""
    changes = HAZARDS[hazard].changes(view, replace(call, kind=CALL_KINDS.get(call.kind, call.kind)))
    return _applicable(view.state, (replace(call, **change) for change in changes))


def wait_for(call: Action) -> Action:
    return Action("wait", call.worker, call.resource, call.thread)


def keeps_time(traits: Traits) -> bool:
    """Whether the age of what a holder left behind can matter to the lock."""
    return bool(traits.seconds_to_expire) or WALL_CLOCK in traits.uses or not traits.medium.files


def _applicable(state: State, actions: Iterable[Action]) -> list[Action]:
    return [each for each in dict.fromkeys(actions) if OPERATIONS[each.kind].applies(state, each)]
