"""Runs the target's `verify` on the data that the lock protects, when no worker holds the lock or is in a call."""

import os

from lockfuzz.data.history import Event, Syscall
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World


class Verifier:
    def __init__(self, world: World) -> None:
        # These are the files that `verify` has used, or None before its first run.
        self._data_files: set[str] | None = None
        self.world = world
        self._may_have_changed = False
        self._has_complained = False

    def after(self, state: State, event: Event) -> str:
        """Runs `verify` after a step if the data may have changed and the lock is idle.

        Returns the error message of `verify`, or "". Data that is wrong stays wrong, so only the first error of a
        schedule is returned.
        """
        self._may_have_changed |= self._data_files is None or not self.world.traced or bool(event.lost_writes)
        ended_calls = (call for call, _ in state.ended)
        self._may_have_changed |= any(call.kind == "work" for call in (*ended_calls, *state.killed_calls))
        for each in event.syscalls:
            if each.writes and self._data_files is not None:
                self._may_have_changed |= _touches(each, self._data_files)
        if state.holds or state.calls or state.stalled or not self._may_have_changed or self._has_complained:
            return ""
        self._may_have_changed = False
        for resource in sorted({*state.ever_won, *state.begun}):
            complaint, files = self.world.verify(resource, state.done[resource], state.begun[resource])
            self._data_files = (self._data_files or set()) | files
            # The error is ignored if a hazard has tampered with the files, because no lock can prevent that.
            if complaint and state.tampered.isdisjoint({resource, *files}):
                self._has_complained = True
                return complaint
        return ""


def _touches(write: Syscall, files: set[str]) -> bool:
    """Returns whether the write affects one of `files`. A folder is also affected by a write to an entry in it."""
    names = write.file, write.other
    return any(name in files or (os.path.dirname(name) or ".") in files for name in names if name)
