"""The `pid-probe` hazard: a lock that checks whether a PID is alive gets a correct but unusual answer."""

import os
import sys

from lockfuzz.data.history import Action
from lockfuzz.data.target import PROBES, Traits
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.watching.watchers import Tracer
from lockfuzz.world.world import World

# This program forks a child that exits at once, prints the child's PID, and never reaps the child.
_ZOMBIE_PARENT = """
import os, time
child = os.fork() or os._exit(0)
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
print(child, flush=True)
time.sleep(86400)
"""


class OtherUser(ActionKind):
    """Makes a worker appear to belong to another user.

    Signals to the worker then fail with EPERM, and reads of its private /proc entries fail with EACCES. The files that
    it has made stay open to everyone.
    """

    kind = "other-user"
    words = "now belongs to another user"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.living and not state.living[action.worker].is_other_user

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.workers.living[action.worker].is_other_user = True
        return action

    def mark(self, state: State, action: Action) -> None:
        effects.change_user(state, action.worker)


class Zombie(ActionKind):
    """Makes a dead worker's PID refer to a real zombie process, as if nobody had reaped the worker.

    This must happen right after the death, before any other worker can have seen that the PID is gone.
    """

    kind = "zombie"
    words = "stays a zombie"
    is_a_fault = True

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.step.died and not state.calls and len(state.step.ended) <= 1

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if not (freed := world.pids.left_by(action.worker)):
            return None
        world.pids.leave_as_a_zombie(freed, _make_a_zombie(world.scene.tracer))
        return action


def _make_a_zombie(tracer: Tracer) -> int:
    reading, writing = os.pipe()
    command, output = [sys.executable, "-I", "-S", "-c", _ZOMBIE_PARENT], [(os.POSIX_SPAWN_DUP2, writing, 1)]
    parent = os.posix_spawn(sys.executable, command, os.environ, file_actions=output, setpgroup=0)
    os.close(writing)
    with open(reading) as said:
        zombie = int(said.readline())
    tracer.seize(parent)  # The kernel kills a traced process when the supervisor ends.
    return zombie


class PidProbe(Hazard):
    name = "pid-probe"
    summary = "checking a holder's PID gives EPERM (it belongs to another user) or finds a zombie (dead, not reaped)"
    action_kinds = (OtherUser(), Zombie())
    drawn = ("worker", "kind")
    needs_tracer = needs_files = True

    def can_matter(self, traits: Traits) -> bool:
        return PROBES in traits.uses

    def actions(self, view: View) -> list[Action]:
        state = view.state
        others = [Action("other-user", name) for name in state.active_workers]
        return others + [Action("zombie", name) for name in state.step.died]


HAZARD = PidProbe()
