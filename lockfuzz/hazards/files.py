"""What the hazards that tamper with a lock's files have in common."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import ClassVar, NamedTuple

from lockfuzz.data.history import Action, File
from lockfuzz.data.words import ordinal
from lockfuzz.hazards.base import ActionKind, Hazard, View
from lockfuzz.oracle import effects
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

# Two random names of eight characters, as tempfile makes them, nearly always differ in five to eight positions.
_RANDOM_DIFFERENCES = range(5, 9)


def each_file(state: State) -> Iterator[tuple[File, int]]:
    """Yields each of the lock's files with its `Action.namesake`."""
    for _, namesakes in groupby(state.files, attrgetter("name")):
        yield from ((file, number) for number, file in enumerate(namesakes))


def file_label(action: Action) -> str:
    return f"the {ordinal(action.namesake + 1)} {action.file}" if action.namesake else action.file


class Found(NamedTuple):
    path: str
    status: os.stat_result
    name: str  # As a history has it.


def find_file(world: World, action: Action) -> Found | None:
    """Returns the sandbox's file that the action names, or None if there is none.

    A random name changes from run to run. So if no name matches exactly, a file is accepted whose name differs from
    the action's only as much as two random names would.
    """
    files = [Found(path, status, world.sandbox.name_of(path)) for path, status in world.sandbox.files()]
    files.sort(key=lambda file: world.recorder.label(file.status.st_ino))
    same = [file for file in files if file.name == action.file]
    alike = (file for file in files if _differ_by_chance(file.name, action.file))
    return next(iter(same[action.namesake :]) if same else alike, None)


def _differ_by_chance(first: str, second: str) -> bool:
    return len(first) == len(second) and sum(a != b for a, b in zip(first, second, strict=True)) in _RANDOM_DIFFERENCES


def content_of(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        return file.read()


class Tamper(ActionKind):
    """Changes one of the lock's files from outside. A timeline names the file, and a Why can have it as a cause."""

    needs_worker = False
    is_a_fault = True

    def can_change(self, file: File, how: str) -> bool:
        return file.kind == "file"

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        if storage := world.scene.storage:
            storage.sync_everything()
        found = find_file(world, action)
        try:
            if not found or not self.tamper(world, action.how, found.path, found.status):
                return None
        except PermissionError:
            return None
        world.files_changed()
        return replace(action, file=found.name)

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        """Changes the file at `path`. Returns False if this kind of change cannot be made to that file."""
        raise NotImplementedError

    def mark(self, state: State, action: Action) -> None:
        effects.tamper_with(state, action.file)

    def label(self, action: Action) -> str:
        words = super().label(action)
        return words if "{action.file}" in self.words else f"{words} {file_label(action)}"

    def told(self, action: Action) -> str:
        return f"changes {action.file} ({action.kind})"


class FileHazard(Hazard):
    """Offers each variant of its kinds of action on each of the lock's files."""

    action_kinds: ClassVar[tuple[Tamper, ...]]
    drawn = ("file", "how")
    needs_files = True

    def actions(self, view: View) -> list[Action]:
        return [
            Action(tamper.kind, file=file.name, namesake=namesake, how=how)
            for tamper in self.action_kinds
            for file, namesake in each_file(view.state)
            for how in tamper.hows
            if tamper.can_change(file, how)
        ]
