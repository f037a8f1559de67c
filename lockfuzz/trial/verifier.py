"""Runs the target's `verify` on the data that the lock protects, when no worker holds the lock or is in a call."""

from dataclasses import dataclass

from lockfuzz.data.history import Event
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World


@dataclass(slots=True)
class Verifier:
    may_have_changed: bool = True
    has_complained: bool = False

    def due(self, state: State, event: Event) -> list[str]:
        """Returns the resources to verify after a step: none, unless the lock is idle and the data may have changed."""
        calls = (*(call for call, _ in state.step.ended), *state.step.killed_calls)
        self.may_have_changed |= bool(event.lost_writes) or any(call.kind == "work" for call in calls)
        self.may_have_changed |= not state.traits.virtual_time or any(each.writes for each in event.syscalls)
        if state.holds or state.calls or state.conditions.stalled or not self.may_have_changed or self.has_complained:
            return []
        self.may_have_changed = False
        return sorted({*state.past.ever_won, *state.past.begun})

    def after(self, world: World, state: State, event: Event) -> str:
        """Returns the error message of `verify`, or "". Data that is wrong stays wrong, so only the first counts."""
        for resource in self.due(state, event):
            complaint, files = world.inspector.verify(resource, *state.past.works_on(resource))
            # The error is ignored if a hazard has tampered with the files, because no lock can prevent that.
            if complaint and state.conditions.tampered.isdisjoint({resource, *files}):
                self.has_complained = True
                return complaint
        return ""
