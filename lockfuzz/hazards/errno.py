"""The `errno` hazard: system calls fail with the errors that a local disk or a lack of resources can cause.

A single system call may fail, all of a worker's writes may fail for a while, or the file system may not
support locks at all.
"""

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import OUTAGE, Action, Syscall
from lockfuzz.hazards.base import ActionKind, FaultHazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.kernel.faults import ERRNOS, EVERY_ERROR
from lockfuzz.world.world import World


class NoLocks(ActionKind):
    """Makes the file system refuse kernel locks for the whole schedule.

    A real file system does not lose its support for locks while in use, so this must come before any worker starts.
    """

    kind = "no-locks"
    words = "locking here always gives {action.how}"
    hows = ("ENOSYS", "ENOLCK")
    needs_worker = False
    is_a_setting = True

    def applies(self, state: State, action: Action) -> bool:
        return not (state.living or state.dead or state.conditions.cannot_lock or state.conditions.nfs_version)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        # A file system without flock (ENOSYS) may still have record locks. If its lock service is down (ENOLCK), it has
        # neither.
        calls = ("flock",) if action.how == "ENOSYS" else ("flock", "fcntl")
        world.scene.always_failing = dict.fromkeys(calls, action.how)
        return action

    def mark(self, state: State, action: Action) -> None:
        effects.refuse_kernel_locks(state)


class Outage(ActionKind):
    """Begins or ends a period in which the file system is read-only for one worker, as a mount is after an error."""

    kind = OUTAGE
    hows = ("begins", "ends")
    drawn = ("worker", "how")
    is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        if action.how == "ends":
            return action.worker in state.conditions.in_an_outage
        return action.worker in state.living and action.worker not in state.conditions.stalled

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.set_outage(action.worker, lasts=action.how == "begins")
        return action

    def mark(self, state: State, action: Action) -> None:
        if action.how == "begins":
            effects.stall(state, action.worker, fails_at_once=True)
        else:
            effects.restore(state, action.worker)

    def label(self, action: Action) -> str:
        return "all its writes fail from here" if action.how == "begins" else "its writes work again"


class Errno(FaultHazard):
    name = "errno"
    summary = "a system call fails, a write comes up short, a thread cannot start, or all writes fail for a while"
    action_kinds = (NoLocks(), Outage())
    errors = ERRNOS
    drawn = ("how",)
    needs_tracer = needs_files = True

    def validate(self, action: Action) -> None:
        if action.fault:
            check_among("error", action.fault.error, EVERY_ERROR)

    def actions(self, view: View) -> list[Action]:
        state = view.state
        outages = [Action(OUTAGE, name, how="begins") for name in state.active_workers]
        return [*(Action("no-locks", how=how) for how in NoLocks.hows), *outages, *self.endings(state)]

    def endings(self, state: State) -> list[Action]:
        if not state.traits.medium.files:
            return []
        return [Action(OUTAGE, name, how="ends") for name in sorted(state.conditions.in_an_outage)]

    def is_cause_of(self, injected: Syscall) -> bool:
        # A plain errno has no `fault`. An outage's failures belong here too, but a `connect` belongs to `disconnect`.
        return not injected.fault or (injected.fault == OUTAGE and injected.name != "connect")


HAZARD = Errno()
