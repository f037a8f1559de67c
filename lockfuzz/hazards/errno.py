"""A system call fails inside a call, or a file system has no locks at all."""

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Syscall
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import FaultHazard, Operation, View
from lockfuzz.oracle.model import State
from lockfuzz.world.kernel.faults import ERRNOS, EVERY_ERROR
from lockfuzz.world.world import World


class NoLocks(Operation):
    """A file system does not lose its locks in mid-life, so this comes before anything else."""

    kind = "no-locks"
    hows = ("ENOSYS", "ENOLCK")
    needs_worker = False

    def applies(self, state: State, action: Action) -> bool:
        return not (state.living or state.dead or state.cannot_lock)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        # A file system without flock may still have record locks. One whose lock service is down has neither.
        calls = ("flock",) if action.how == "ENOSYS" else ("flock", "fcntl")
        world.recorder.always_failing = dict.fromkeys(calls, action.how)
        return action

    def mark(self, state: State, action: Action) -> None:
        state.cannot_lock = True

    def label(self, action: Action) -> str:
        return f"locking here always gives {action.how}"


class Errno(FaultHazard):
    name = "errno"
    summary = "a system call fails with a resource or I/O error, a write comes up short, or a thread cannot start"
    lingers = False
    operations = (NoLocks(),)
    errors = ERRNOS
    drawn = ("how",)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def validate(self, action: Action) -> None:
        if action.fault:
            check_among("error", action.fault.error, EVERY_ERROR)

    def actions(self, view: View) -> list[Action]:
        return [Action("no-locks", how=how) for how in NoLocks.hows]

    def is_behind(self, injected: Syscall) -> bool:
        return not injected.fault


HAZARD = Errno()
