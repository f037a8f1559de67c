"""Has the target's `verify` look at the guarded data, whenever nobody holds or is in a call."""

import os

from lockfuzz.data.history import Event, Syscall
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World


class Verifier:
    def __init__(self, world: World) -> None:
        self._data: set[str] | None = None  # the files that it used, once it has run
        self.world = world
        self._has_news = False
        self._has_complained = False

    def after(self, state: State, event: Event) -> str:
        """Its complaint, if it has one. Data that is wrong stays so, and only the first is passed on."""
        self._has_news |= self._data is None or not self.world.traced or bool(event.lost_writes)
        self._has_news |= any(call.kind == "work" for call in (*(call for call, _ in state.ended), *state.killed_calls))
        for each in event.syscalls:
            if each.writes and self._data is not None:
                self._has_news |= _touches(each, self._data)
        if state.holds or state.calls or state.stalled or not self._has_news or self._has_complained:
            return ""
        self._has_news = False
        for resource in sorted({*state.ever_won, *state.begun}):
            complaint, files = self.world.verify(resource, state.done[resource], state.begun[resource])
            self._data = (self._data or set()) | files
            # No lock can guard data against being overwritten from outside.
            if complaint and state.tampered.isdisjoint({resource, *files}):
                self._has_complained = True
                return complaint
        return ""


def _touches(write: Syscall, files: set[str]) -> bool:
    """One of these files, or something in one of these folders."""
    names = write.file, write.detail.removeprefix("to ")
    return any(name in files or (os.path.dirname(name) or ".") in files for name in names if name)
