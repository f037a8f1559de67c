"""The `interrupt` hazard: a call gets Ctrl-C, or is cancelled if it is async, and its process lives on."""

from lockfuzz.data.history import AWAIT, CANCEL, CTRL_C, Action, Change, Fault, Point
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import FaultHazard, View


class Interrupt(FaultHazard):
    name = "interrupt"
    summary = "a call is interrupted by Ctrl-C, or cancelled if it is async, while its process lives on"
    errors = frozenset((CTRL_C, CANCEL))
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        # Ctrl-C would end a program that holds the lock until it exits, and the `crash` hazard covers that.
        return traits.is_in_python and not traits.held_until_exit

    def changes(self, view: View, call: Action) -> list[Change]:
        # Only a worker's main thread receives signals. It must be told to expect Ctrl-C when its call begins, so an
        # interrupt cannot be added to a resume.
        if call.thread or call.kind not in ("acquire", "release", "work"):
            return []
        traits = view.state.traits
        error = CANCEL if traits.python.is_async else CTRL_C
        awaits = dict(traits.python.awaits).get(call.kind, 0)
        at_awaits = [{"fault": Fault(Point(AWAIT, nth), CANCEL)} for nth in range(1, awaits + 1)]
        return [change for change in super().changes(view, call) if change["fault"].error == error] + at_awaits


HAZARD = Interrupt()
