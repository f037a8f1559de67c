"""A call is cut short, and its process lives on: by Ctrl-C, or if it is async, by being cancelled."""

from lockfuzz.data.history import CANCEL, CTRL_C, Action, Change
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import FaultHazard, View


class Interrupt(FaultHazard):
    name = "interrupt"
    summary = "a call gets Ctrl-C in the place of a system call, or is cancelled if it is async"
    lingers = False
    errors = frozenset((CTRL_C, CANCEL))
    kinds_changed = ("acquire", "release", "work")
    needs_tracer = True
    weight = 2

    def fits(self, traits: Traits) -> bool:
        # Ctrl-C ends a program that holds until it exits, and that is a crash.
        return not traits.is_command and not traits.held_until_exit

    def changes(self, view: View, call: Action) -> list[Change]:
        if call.thread:  # only the first thread gets a signal
            return []
        error = CANCEL if view.state.traits.is_async else CTRL_C
        return [change for change in super().changes(view, call) if change["fault"].error == error]


HAZARD = Interrupt()
