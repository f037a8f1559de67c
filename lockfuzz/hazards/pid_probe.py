"""A probe of a PID gets a true but unusual answer."""

import os
import sys

from lockfuzz.data.history import Action
from lockfuzz.data.target import PROBES, Traits
from lockfuzz.hazards.base import Hazard, Operation, View
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

# Prints the PID of a child that has ended, and never asks how.
_NEGLECTS_A_CHILD = """
import os, time
child = os.fork() or os._exit(0)
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
print(child, flush=True)
time.sleep(86400)
"""


class OtherUser(Operation):
    """Signals to it get EPERM, and what /proc keeps private gets EACCES. Its files are still open to all."""

    kind = "other-user"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.living and action.worker not in state.other_users

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.workers.living[action.worker].is_other_user = True
        return action

    def mark(self, state: State, action: Action) -> None:
        state.other_users.add(action.worker)

    def label(self, action: Action) -> str:
        return "is another user's"


class Zombie(Operation):
    """A real zombie answers to the dead worker's PID. That must be before anyone has seen the PID gone."""

    kind = "zombie"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.just_died and not state.calls and len(state.ended) <= 1

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        pids = world.recorder.pids_to_stand_in_for(action.worker)
        if not pids:
            return None
        zombie = _make_a_zombie(world)
        world.recorder.stand_ins |= dict.fromkeys(pids, zombie)
        if pids[0] in world.clock.process_starts:
            world.clock.process_starts[zombie] = world.clock.process_starts[pids[0]]
        return action

    def mark(self, state: State, action: Action) -> None:
        state.had_a_fault = True

    def label(self, action: Action) -> str:
        return "nobody reaps it"


def _make_a_zombie(world: World) -> int:
    reading, writing = os.pipe()
    command, output = [sys.executable, "-I", "-S", "-c", _NEGLECTS_A_CHILD], [(os.POSIX_SPAWN_DUP2, writing, 1)]
    parent = os.posix_spawn(sys.executable, command, os.environ, file_actions=output, setpgroup=0)
    os.close(writing)
    with open(reading) as said:
        zombie = int(said.readline())
    world.host.tracer.seize(parent)  # so that it cannot outlive us
    return zombie


class PidProbe(Hazard):
    name = "pid-probe"
    summary = "a probe gets EPERM for a live holder of another user, or success for a dead one that nobody has reaped"
    operations = (OtherUser(), Zombie())
    drawn = ("worker", "kind")
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files

    def can_matter(self, traits: Traits) -> bool:
        return PROBES in traits.uses

    def actions(self, view: View) -> list[Action]:
        state = view.state
        active = [name for name in state.living if state.holds_or_calls(name)]
        return [Action("other-user", name) for name in active] + [Action("zombie", name) for name in state.just_died]


HAZARD = PidProbe()
