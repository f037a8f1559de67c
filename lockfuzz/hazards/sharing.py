"""A process shares its lock: with a forked child, another thread, or other code of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from ..history import Action, Schedule
from ..model import Life, State
from ..target import Traits
from ..world.world import World
from .base import Change, Hazard, Move, View, idle_workers, spare_worker
from .tamper import find_file


class _InProcess(Hazard):
    def fits(self, traits: Traits) -> bool:
        return not traits.is_command

    def removals(self, schedule: Schedule, used: Sequence[bool]) -> Iterator[Schedule]:
        yield from super().removals(schedule, used)
        for name in self.plain:  # another process in the place of the thread or object
            spare = spare_worker(schedule)
            yield tuple(replace(each, worker=spare, **self.plain) if getattr(each, name) else each for each in schedule)


class _WhileIdle(Move):
    def applies(self, state: State, action: Action) -> bool:
        return action.worker in idle_workers(state)


class ForkChild(Move):
    """The child is a worker like any other. What it inherits does not make it a holder.

    The parent's other thread may be paused in a release. If the fork waits for that, the release goes on.
    """

    kind = "fork"

    def applies(self, state: State, action: Action) -> bool:
        if not action.child or action.child in state.living:
            return False
        other = state.calls.get((action.worker, 1))
        is_releasing = other and other.kind == "release" and other.paused_at and len(state.calls) == 1
        return bool(is_releasing) or action.worker in idle_workers(state)

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.fork(action.worker, action.child)
        return action

    def mark(self, state: State, action: Action) -> None:
        held = [hold for hold in state.holds if hold.by.worker == action.worker and not hold.by.thread]
        state.living[action.child] = Life(state.living[action.worker].moved, shaken=True, is_child=True, inherited=held)
        state.unclean = True

    def label(self, action: Action) -> str:
        return f"fork {action.child}"


class Fork(_InProcess):
    name = "fork"
    summary = "a holder forks; the child idles, exits, releases or outlives it"
    moves = (ForkChild(),)

    def actions(self, view: View) -> list[Action]:
        state = view.state
        child = next((name for name in (*view.workers, "D") if name not in state.living), "")
        return [Action("fork", name, child=child) for name in state.living if child and state.is_holding(name)]


class Thread(_InProcess):
    name = "thread"
    summary = "a second thread of a worker uses the same lock object"
    plain: ClassVar[Change] = {"thread": 0}

    def actions(self, view: View) -> list[Action]:
        state = view.state
        users = [hold.by for hold in state.holds] + [call.action for call in state.calls.values()]
        calls = [Action("acquire", by.worker, by.resource, 1 - by.thread, by.slot, by.shared, by.alias) for by in users]
        return [call for call in calls if not state.hold_of(call)]

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"thread": 1}] if call.kind == "acquire" and not view.state.hold_of(replace(call, thread=1)) else []


class Peek(_WhileIdle):
    kind = "peek"

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        found = find_file(world, action.file)
        if found is None:
            return None
        world.order(action.worker, "peek", found[0])
        return replace(action, file=world.sandbox.name_of(found[0]))

    def label(self, action: Action) -> str:
        return f"open and close {action.file}"


class ChangeDirectory(_WhileIdle):
    kind = "chdir"

    def applies(self, state: State, action: Action) -> bool:
        return super().applies(state, action) and not state.living[action.worker].moved

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        worker = world.living[action.worker]
        if world.order(action.worker, "chdir", world.sandbox.home):
            worker.folder = world.sandbox.home
        return action

    def mark(self, state: State, action: Action) -> None:
        state.living[action.worker].moved = True

    def label(self, action: Action) -> str:
        return "change directory"


class SameProcess(_InProcess):
    name = "same-process"
    summary = "a worker makes a second lock object, opens and closes the lock's file, or changes directory"
    moves = (Peek(), ChangeDirectory())
    plain: ClassVar[Change] = {"slot": 0}

    def actions(self, view: View) -> list[Action]:
        state, actions = view.state, []
        for by in (hold.by for hold in state.holds):
            other = Action("acquire", by.worker, by.resource, by.thread, 1 - by.slot, by.shared)
            actions += [] if state.hold_of(other) else [other]
            actions += [Action("peek", by.worker, file=file.name) for file in state.files[:4] if file.kind == "file"]
            actions += [Action("chdir", by.worker)]
        return actions
