"""A system call fails inside a call."""

from typing import ClassVar

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Change, Event, Fault
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, View
from lockfuzz.oracle.model import State
from lockfuzz.world.kernel.faults import EVERY_ERROR, errors_for


class Errno(Hazard):
    name = "errno"
    summary = "a system call fails with a resource or I/O error, or a write comes up short"
    plain: ClassVar[Change] = {"fault": None}
    needs_tracer = True
    weight = 4
    at_points = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def validate(self, action: Action) -> None:
        if action.fault:
            check_among("error", action.fault.error, EVERY_ERROR)

    def changes(self, view: View, call: Action) -> list[Change]:
        points = view.points(call)
        return [{"fault": Fault(at, error)} for at, detail in points for error in errors_for(at.syscall, detail)]

    def is_used(self, state: State, event: Event) -> bool:
        return any(syscall.injected for syscall in event.syscalls)


HAZARD = Errno()
