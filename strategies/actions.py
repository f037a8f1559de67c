"""Lists the actions that can come next in a state. Every search chooses its steps from this one list.

A step is an action from `next_actions`, either unchanged or with one of the changes from `changed_calls`. The list has
every call that a well-behaved worker could make, whether or not that worker has held the lock before, and whether or
not the call will have to wait. A pause is not an action, but a change to a call. A `resume` can carry a pause too, and
then stops the same call again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lockfuzz.data.history import RESOURCES, Action
from lockfuzz.data.target import WALL_CLOCK, Traits
from lockfuzz.hazards import ACTION_KINDS, HAZARDS, endings
from lockfuzz.hazards.base import View
from lockfuzz.hazards.calls import next_calls
from lockfuzz.oracle.state import CALL_KINDS, State

# A random schedule has at most this many workers. A semaphore gets one more for each permit beyond its first.
MOST_WORKERS = 4


class Possible(NamedTuple):
    action: Action
    hazard: str = ""  # Empty if the action uses no hazard.


def next_actions(state: State, workers: Sequence[str], hazards: Iterable[str]) -> list[Possible]:
    offers = [Possible(action) for action in ordinary_actions(state, workers)]
    return offers + [Possible(action, name) for name in sorted(hazards) for action in actions_of(name, state, workers)]


def ordinary_actions(state: State, workers: Sequence[str]) -> list[Action]:
    """Returns the possible actions that need no hazard: calls, waits, exits, and the ends of pauses and faults."""
    names = dict.fromkeys((*workers, *state.living))
    actions = [call for name in names for call in next_calls(state, name, RESOURCES[0])]
    if state.past.had_a_fault_or_pause:  # A "probe" action is an acquire that first lets a dead holder's lease run out.
        actions += [replace(call, kind="probe") for call in actions if call.kind == "acquire"]
    if state.traits.has_second_resource and state.holds and not state.holds_on(RESOURCES[1]):
        actions += [Action("acquire", name, RESOURCES[1]) for name in names if not state.holds_or_calls(name)]
    actions += endings(state)
    actions += [wait_for(call.action) for call in state.calls.values()]
    actions += [Action("exit", name) for name in state.living]
    return _applicable(state, actions)


def actions_of(hazard: str, state: State, workers: Sequence[str]) -> list[Action]:
    return _applicable(state, HAZARDS[hazard].actions(View(state, workers)))


def changed_calls(hazard: str, view: View, call: Action) -> Iterator[Action]:
    """Yields a copy of the call for each change that the hazard can make to it, such as a pause or an error."""
    changes = HAZARDS[hazard].changes(view, replace(call, kind=CALL_KINDS.get(call.kind, call.kind)))
    applies = ACTION_KINDS[call.kind].applies
    return (changed for change in changes if applies(view.state, changed := replace(call, **change)))


def wait_for(call: Action) -> Action:
    """Returns the action that lets time pass, so that the given waiting call can end or time out."""
    return Action("wait", call.worker, call.resource, call.thread)


def keeps_time(traits: Traits) -> bool:
    """Returns whether the age of what a holder left behind can matter to the lock."""
    return bool(traits.lease.seconds_to_expire) or WALL_CLOCK in traits.uses or not traits.medium.files


def _applicable(state: State, actions: Iterable[Action]) -> list[Action]:
    return [each for each in dict.fromkeys(actions) if ACTION_KINDS[each.kind].applies(state, each)]
