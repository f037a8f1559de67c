"""Has the target's `verify` look at the guarded data, whenever nobody holds or is in a call."""

from lockfuzz.data.history import Event
from lockfuzz.oracle.model import State
from lockfuzz.world.world import World


class Verifier:
    def __init__(self, world: World, state: State) -> None:
        self.world = world
        self.state = state
        self._has_news = False
        self._has_complained = False

    def after(self, event: Event) -> str:
        """Its complaint, if it has one. Data that is wrong stays so, and only the first is passed on."""
        state = self.state
        are_writes_seen = self.world.traced and state.traits.medium.files
        self._has_news |= not are_writes_seen or any(each.writes for each in event.syscalls)
        self._has_news |= any(call.kind == "work" for call, _ in state.ended)
        if state.holds or state.calls or state.stalled or not self._has_news or self._has_complained:
            return ""
        self._has_news = False
        for resource in sorted({*state.ever_won, *state.begun}):
            complaint, files = self.world.verify(resource, state.done[resource], state.begun[resource])
            # No lock can guard data against being overwritten from outside.
            if complaint and state.tampered.isdisjoint({resource, *files}):
                self._has_complained = True
                return complaint
        return ""
