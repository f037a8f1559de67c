"""The `pid-reuse` hazard: a dead worker's PID is given to an unrelated process."""

import os

from lockfuzz.data.history import Action
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle.state import State
from lockfuzz.world.kernel import procfs
from lockfuzz.world.world import World

_SECONDS_UNTIL_REUSE = 2 / procfs.TICKS_IN_A_SECOND


class ReusePid(ActionKind):
    """Choosing a new process's PID needs privileges, so the tracer redirects system calls about the dead PID."""

    kind = "reuse-pid"
    words = "its PID is reused"
    is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.dead

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if not (freed := world.pids.left_by(action.worker)):
            return None
        give_to_a_bystander(world, freed)
        return action


def give_to_a_bystander(world: World, freed: list[int]) -> None:
    """Starts a process that only sleeps, to stand in for the new owner of these PIDs."""
    # A lock may tell two owners of one PID apart by their start times, which are counted in clock ticks.
    world.pass_time(_SECONDS_UNTIL_REUSE)
    pid = os.posix_spawnp("sleep", ["sleep", "86400"], {}, setpgroup=0)
    world.scene.tracer.seize(pid)  # The kernel kills a traced process when the supervisor ends.
    world.pids.reuse(freed, pid)


class PidReuse(Hazard):
    name = "pid-reuse"
    summary = "a dead holder's PID is given to an unrelated live process"
    action_kinds = (ReusePid(),)
    drawn = ("worker",)
    needs_tracer = needs_files = True

    def actions(self, view: View) -> list[Action]:
        return [Action("reuse-pid", name) for name in view.state.dead[-1:]]


HAZARD = PidReuse()
