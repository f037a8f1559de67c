"""The same resource is asked for again, or by another name."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from ..history import Action, Event, Schedule
from ..model import State
from ..target import Traits
from .base import Change, Hazard, View, spare_worker
from .calls import as_holder

ALIASES = ("symlink", "relative", "dotdot", "parent")
_DEEPEST = 3


class Reenter(Hazard):
    name = "reenter"
    summary = "a holder acquires again; a lock that is not reentrant may refuse, raise or wait"

    def fits(self, traits: Traits) -> bool:
        return not traits.is_command

    def actions(self, view: View) -> list[Action]:
        return [as_holder("acquire", hold) for hold in view.state.holds if hold.depth < _DEEPEST]

    def is_used(self, state: State, event: Event) -> bool:
        return state.started is not None and state.started.is_nested

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        steps = list(zip(schedule, used, strict=True))
        yield tuple(action for action, nested in steps if not nested)
        kept, extra = [], []
        for action, nested in steps:
            caller = action.worker, action.thread, action.slot, action.resource
            if nested:
                extra.append(caller)
            elif action.kind == "release" and caller in extra:
                extra.remove(caller)
            else:
                kept.append(action)
        yield tuple(kept)
        spare = spare_worker(schedule)
        yield tuple(replace(action, worker=spare) if nested else action for action, nested in steps)


class Alias(Hazard):
    name = "alias"
    summary = "the resource is named by a symlink, a relative path, .. or a symlinked parent"
    plain: ClassVar[Change] = {"alias": ""}

    def fits(self, traits: Traits) -> bool:
        return traits.takes_path and not traits.needs

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"alias": alias} for alias in ALIASES] if call.kind == "acquire" else []
