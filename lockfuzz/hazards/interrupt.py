"""A call is cut short, and its process lives on: by Ctrl-C, or if it is async, by being cancelled."""

from lockfuzz.data.history import AWAIT, CANCEL, CTRL_C, Action, Change, Fault, Point
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import FaultHazard, View

_MOST_AWAITS = 40  # of one call. Past these it is most likely polling


class Interrupt(FaultHazard):
    name = "interrupt"
    summary = "a call gets Ctrl-C in the place of a system call, or is cancelled there or at an await if it is async"
    lingers = False
    errors = frozenset((CTRL_C, CANCEL))
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        # Ctrl-C ends a program that holds until it exits, and that is a crash.
        return traits.is_in_python and not traits.held_until_exit

    def changes(self, view: View, call: Action) -> list[Change]:
        # Only the first thread gets a signal, and it must be ready for that when its call begins.
        if call.thread or call.kind not in ("acquire", "release", "work"):
            return []
        traits = view.state.traits
        error = CANCEL if traits.is_async else CTRL_C
        awaits = min(dict(traits.awaits).get(call.kind, 0), _MOST_AWAITS)
        at_awaits = [{"fault": Fault(Point(AWAIT, nth), CANCEL)} for nth in range(1, awaits + 1)]
        return [change for change in super().changes(view, call) if change["fault"].error == error] + at_awaits


HAZARD = Interrupt()
