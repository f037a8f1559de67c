"""A system call fails inside a call."""

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import FaultHazard
from lockfuzz.world.kernel.faults import ERRNOS, EVERY_ERROR


class Errno(FaultHazard):
    name = "errno"
    summary = "a system call fails with a resource or I/O error, or a write comes up short"
    errors = ERRNOS
    needs_tracer = True
    is_in_every_release = True
    weight = 4

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def validate(self, action: Action) -> None:
        if action.fault:
            check_among("error", action.fault.error, EVERY_ERROR)

    def is_behind(self, injected: Syscall) -> bool:
        return not injected.fault


HAZARD = Errno()
