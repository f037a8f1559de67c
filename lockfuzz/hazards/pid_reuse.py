"""A dead worker's PID is given to another process."""

import os
import time

from lockfuzz.data.history import Action
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, Operation, View
from lockfuzz.oracle.model import State
from lockfuzz.world.kernel import procfs
from lockfuzz.world.world import World


class ReusePid(Operation):
    """Choosing a PID takes privileges, so the tracer has a live process answer to the dead one's instead."""

    kind = "reuse-pid"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.dead

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        recorder = world.recorder
        dead = [pid for pid, each in recorder.workers.items() if each.name == action.worker and each.status is not None]
        if not dead or dead[-1] in recorder.stand_ins:
            return None
        recorder.stand_ins[dead[-1]] = _start_bystander(world, recorder.workers[dead[-1]].born)
        return action

    def mark(self, state: State, action: Action) -> None:
        state.unclean = True

    def label(self, action: Action) -> str:
        return "its PID is reused"


def _start_bystander(world: World, after: float) -> int:
    """Start times count in ticks, and a lock may tell a PID's owners apart by them."""
    while (wait := after + 2 * procfs.TICK - time.monotonic()) > 0:
        world.host.wait([], wait)
    pid = os.posix_spawnp("sleep", ["sleep", "86400"], {}, setpgroup=0)
    world.host.tracer.seize(pid)  # so that it cannot outlive us
    return pid


class PidReuse(Hazard):
    name = "pid-reuse"
    summary = "a dead holder's PID belongs to an unrelated live process"
    operations = (ReusePid(),)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def actions(self, view: View) -> list[Action]:
        return [Action("reuse-pid", name) for name in view.state.dead[-1:]]


HAZARD = PidReuse()
