"""The `same-process` hazard: other code in the holder's own process interferes with the lock."""

from dataclasses import replace
from typing import ClassVar

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Action, Change
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, InProcessHazard, View
from lockfuzz.hazards.files import each_file, file_label, find_file
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World


class Peek(ActionKind):
    """Makes a worker open and close one of the lock's files, which drops its POSIX record locks on that file."""

    kind = "peek"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.idle_workers

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        found = find_file(world, action)
        if found is None:
            return None
        world.workers.order(action.worker, "peek", found.path)
        return replace(action, file=found.name)

    def label(self, action: Action) -> str:
        return f"open and close {file_label(action)}"


class ChangeDirectory(ActionKind):
    kind = "chdir"
    words = "change directory"

    def applies(self, state: State, action: Action) -> bool:
        return action.worker in state.idle_workers and not state.living[action.worker].moved

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        worker = world.workers.living[action.worker]
        if world.workers.order(action.worker, "chdir", world.sandbox.home):
            worker.folder = world.sandbox.home
        return action

    def mark(self, state: State, action: Action) -> None:
        effects.change_directory(state, action.worker)

    def told(self, action: Action) -> str:
        return "changes directory"


class SameProcess(InProcessHazard):
    name = "same-process"
    summary = "a holder's process makes a second lock object, opens and closes the lock's file, or changes directory"
    action_kinds = (Peek(), ChangeDirectory())
    drawn = ("worker", "kind", "file")
    plain: ClassVar[Change] = {"slot": 0}

    def bounds(self, traits: Traits) -> list[str]:
        return ["2 lock objects in a worker"]

    def validate(self, action: Action) -> None:
        if action.slot not in (0, 1):
            raise UsageError("slot must be 0 or 1")

    def actions(self, view: View) -> list[Action]:
        state, actions = view.state, []
        for by in (hold.by for hold in state.holds):
            other = Action("acquire", by.worker, by.resource, by.thread, 1 - by.slot, by.shared)
            if not state.hold_of(other):
                actions.append(other)
            files = ((file.name, namesake) for file, namesake in each_file(state) if file.kind == "file")
            actions += [Action("peek", by.worker, file=name, namesake=namesake) for name, namesake in files]
            actions.append(Action("chdir", by.worker))
        return actions


HAZARD = SameProcess()
