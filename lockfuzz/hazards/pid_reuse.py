"""The `pid-reuse` hazard: a dead worker's PID is given to an unrelated process."""

import os

from lockfuzz.data.history import Action
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle.state import State
from lockfuzz.world.kernel import procfs
from lockfuzz.world.world import World

_SECONDS_UNTIL_REUSE = 2 / procfs.TICKS_IN_A_SECOND


class ReusePid(ActionKind):
    """Makes a dead worker's PID refer to an unrelated live process.

    Choosing a new process's PID needs privileges, so the tracer redirects system calls about the dead PID instead.
    """

    kind = "reuse-pid"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.dead

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        pids = world.recorder.pids_to_stand_in_for(action.worker)
        if not pids:
            return None
        world.recorder.stand_ins |= dict.fromkeys(pids, start_a_bystander(world))
        return action

    def mark(self, state: State, action: Action) -> None:
        state.had_a_fault = True

    def label(self, action: Action) -> str:
        return "its PID is reused"


def start_a_bystander(world: World) -> int:
    """Starts a process that only sleeps, to stand in for the new owner of a PID. Returns its real PID."""
    # A lock may tell two owners of one PID apart by their start times. Those are counted in clock ticks, so the new
    # process must start at a later tick.
    world.pacer.pass_time(_SECONDS_UNTIL_REUSE)
    pid = os.posix_spawnp("sleep", ["sleep", "86400"], {}, setpgroup=0)
    world.host.tracer.seize(pid)  # The kernel kills a traced process when the supervisor ends.
    world.clock.note_start(pid)
    return pid


class PidReuse(Hazard):
    name = "pid-reuse"
    summary = "a dead holder's PID is given to an unrelated live process"
    action_kinds = (ReusePid(),)
    drawn = ("worker",)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def actions(self, view: View) -> list[Action]:
        return [Action("reuse-pid", name) for name in view.state.dead[-1:]]


HAZARD = PidReuse()
