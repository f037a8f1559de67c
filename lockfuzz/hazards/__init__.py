"""Defines every kind of action that a schedule can contain, grouped into hazards.

Any module in this package that sets `HAZARD` is found at import, so a new hazard need not be listed anywhere.
"""

import pkgutil
from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module
from itertools import chain

from lockfuzz.data.errors import unknown
from lockfuzz.data.history import Action, Event
from lockfuzz.data.target import Traits
from lockfuzz.hazards import calls
from lockfuzz.hazards.base import ActionKind, Hazard
from lockfuzz.oracle import effects
from lockfuzz.oracle.checker import Semantics
from lockfuzz.oracle.state import State


def _discover() -> list[Hazard]:
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return sorted((module.HAZARD for module in modules if hasattr(module, "HAZARD")), key=lambda each: each.name)


HAZARDS: dict[str, Hazard] = {hazard.name: hazard for hazard in _discover()}
ACTION_KINDS: dict[str, ActionKind] = {
    action_kind.kind: action_kind
    for action_kind in chain(calls.ACTION_KINDS, *(hazard.action_kinds for hazard in HAZARDS.values()))
}
# These hazards work by changing a field of a call, such as its pause point or its thread.
CALL_CHANGERS = [hazard for hazard in HAZARDS.values() if hazard.plain]

# An action does not show whether its step used these hazards. A call may end before it reaches its pause, for example.
_BY_OUTCOME = [hazard for hazard in HAZARDS.values() if type(hazard).is_used is not Hazard.is_used]


@lru_cache(maxsize=4096)
def _hazards_in(action: Action) -> frozenset[str]:
    return frozenset(name for name, hazard in HAZARDS.items() if hazard not in _BY_OUTCOME and hazard.is_in(action))


def _is_uneventful(state: State, event: Event) -> bool:
    """Returns whether the step was a single call with no fault and nothing else going on, as most steps are."""
    call = state.step.started
    if not call or call.kind == "beat" or call.is_nested or state.calls:
        return False
    if state.step.has_ended_a_lease or state.conditions.cannot_lock:
        return False
    return len(event.replies) == 1 and not event.replies[0].faulted and not event.deaths


class _HazardSemantics:
    """Tells the invariant checker how each action changes the state, and which hazards each step used."""

    def mark(self, state: State, action: Action) -> None:
        action_kind = ACTION_KINDS[action.kind]
        if action_kind.is_a_fault:
            effects.note_a_fault(state)
        action_kind.mark(state, action)

    def used_in(self, state: State, event: Event) -> frozenset[str]:
        shown = _hazards_in(event.action)
        if _is_uneventful(state, event):
            return shown
        return shown | {hazard.name for hazard in _BY_OUTCOME if hazard.is_used(state, event)}


SEMANTICS: Semantics = _HazardSemantics()


def endings(state: State) -> list[Action]:
    return [action for hazard in HAZARDS.values() for action in hazard.endings(state)]


def label_of(action: Action, traits: Traits) -> str:
    if traits.operations and action.kind in ("acquire", "probe", "work"):
        return calls.on_resource(traits.operations[action.operation], action)
    return ACTION_KINDS[action.kind].label(action)


def hazard_names(names: str | Iterable[str]) -> frozenset[str]:
    """Parses hazard names from a list, or from text such as `crash,pause` or `none`. Raises for an unknown name."""
    parts = [part.strip() for name in ([names] if isinstance(names, str) else names) for part in str(name).split(",")]
    for part in parts:
        if part and part != "none" and part not in HAZARDS:
            raise unknown("hazard", part, [*HAZARDS, "none"])
    return frozenset(parts) - {"", "none"}
