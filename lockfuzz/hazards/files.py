"""Holds the code that is shared by the hazards that tamper with a lock's files."""

import os
from dataclasses import replace
from itertools import chain

from lockfuzz.data.history import Action
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import ActionKind, Hazard, Reach
from lockfuzz.oracle.state import State
from lockfuzz.world.world import World

_LARGEST_READ = 65536
# At most this many of a lock's files are tampered with. More would crowd out the other hazards.
MOST_FILES = 8
# Two random names of eight characters, as tempfile makes them, nearly always differ in five to eight positions.
_RANDOM_DIFFERENCES = range(5, 9)


def find_file(world: World, name: str) -> tuple[str, os.stat_result] | None:
    """Returns the path and status of the sandbox's file with this short name, or None if there is none.

    A random name changes from run to run. So if no name matches exactly, a file is accepted whose name differs from
    `name` only as much as two random names would.
    """
    files = sorted(world.sandbox.files(), key=lambda file: world.recorder.label(file[1].st_ino))
    named = [(world.sandbox.name_of(path), (path, status)) for path, status in files]
    same = (file for other, file in named if other == name)
    alike = (file for other, file in named if _differ_by_chance(other, name))
    return next(chain(same, alike), None)


def _differ_by_chance(first: str, second: str) -> bool:
    return len(first) == len(second) and sum(a != b for a, b in zip(first, second, strict=True)) in _RANDOM_DIFFERENCES


def read_start(path: str) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        return file.read(_LARGEST_READ)


class Tamper(ActionKind):
    """Is the base class of actions that change one of the lock's files from outside."""

    needs_worker = False
    reach = Reach.FILE

    def perform(self, world: World, state: State, action: Action) -> Action | None:
        world.before_tampering()
        found = find_file(world, action.file)
        try:
            if not found or not self.tamper(world, action.how, *found):
                return None
        except PermissionError:
            return None
        world.files_changed()
        return replace(action, file=world.sandbox.name_of(found[0]))

    def tamper(self, world: World, how: str, path: str, status: os.stat_result) -> bool:
        """Changes the file at `path`. Returns False if this kind of change cannot be made to that file."""
        raise NotImplementedError

    def mark(self, state: State, action: Action) -> None:
        state.tampered.add(action.file)
        state.had_a_fault = True


class FileHazard(Hazard):
    drawn = ("file", "how")

    def fits(self, traits: Traits) -> bool:
        return traits.medium.files
