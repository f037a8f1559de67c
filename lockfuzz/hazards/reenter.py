"""The `reenter` hazard: a holder acquires the same resource again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lockfuzz.data.history import Action, Event, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, View, spare_worker
from lockfuzz.hazards.calls import as_holder
from lockfuzz.oracle.state import State

# Holds are nested at most this deep, which is enough to tell a lock that counts them from one that only keeps a flag.
_DEEPEST = 3


class Reenter(Hazard):
    name = "reenter"
    summary = "a holder acquires the same lock again (a lock that is not reentrant may refuse, raise or wait)"
    drawn = ("worker",)

    def fits(self, traits: Traits) -> bool:
        return not traits.is_command and not traits.held_until_exit

    def is_promised(self, traits: Traits) -> bool:
        return traits.reentrant

    def bounds(self, traits: Traits) -> list[str]:
        return [f"holds nested up to {_DEEPEST} deep"]

    def actions(self, view: View) -> list[Action]:
        return [as_holder("acquire", hold.by) for hold in view.state.holds if hold.depth < _DEEPEST]

    def is_used(self, state: State, event: Event) -> bool:
        return state.step.started is not None and state.step.started.is_nested

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        """Drops the nested acquires, then their releases too, and then gives them to another worker instead."""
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


HAZARD = Reenter()
