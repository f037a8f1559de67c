"""A worker dies, and its PID is given to another process."""

import os
import time
from collections.abc import Iterator, Sequence

from ..history import Action, Schedule
from ..model import State
from ..target import Traits
from ..world import procfs
from ..world.world import World
from .base import Hazard, Move, View


class Die(Move):
    kind = "crash"
    hows = ("SIGKILL", "SIGTERM", "exit")

    def applies(self, state: State, action: Action) -> bool:
        if action.how == "exit":
            can_exit = not state.is_calling(action.worker) and not state.traits.is_command
            return can_exit and state.is_holding(action.worker)
        return action.worker in state.living

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.end(action.worker, action.how, whole_family=state.traits.is_command)
        return action

    def mark(self, state: State, action: Action) -> None:
        state.excuse_calls(action.worker)  # a signal handler may raise in them

    def label(self, action: Action) -> str:
        return "exit without releasing" if action.how == "exit" else action.how


class Crash(Hazard):
    name = "crash"
    summary = "SIGKILL, SIGTERM, or exit without releasing; with pause, in the middle of a call"
    moves = (Die(),)

    def actions(self, view: View) -> list[Action]:
        state = view.state
        at_stake = [name for name in state.living if state.is_holding(name) or state.is_calling(name)]
        gently = [Action("crash", name, how=how) for name in at_stake for how in Die.hows]
        # Only a signal handler can make the death of a bystander matter.
        bystanders = [Action("crash", name, how="SIGTERM") for name in state.living if name not in at_stake]
        return gently + [Action("crash", name, how="SIGKILL") for name in at_stake] + bystanders * bool(at_stake)

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        yield tuple(step for action in schedule for step in _orderly(action))


def _orderly(action: Action) -> Schedule:
    return (Action("release", action.worker), Action("exit", action.worker)) if action.kind == "crash" else (action,)


class ReusePid(Move):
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
        world.stage.wait([], wait)
    pid = os.posix_spawnp("sleep", ["sleep", "86400"], {}, setpgroup=0)
    world.stage.tracer.seize(pid)  # so that it cannot outlive us
    return pid


class PidReuse(Hazard):
    name = "pid-reuse"
    summary = "a dead holder's PID belongs to an unrelated live process"
    moves = (ReusePid(),)
    needs_tracer = True

    def fits(self, traits: Traits) -> bool:
        return not traits.needs

    def actions(self, view: View) -> list[Action]:
        return [Action("reuse-pid", name) for name in view.state.dead[-1:]]
