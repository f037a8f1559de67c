"""The `alias` hazard: a worker asks for the resource by a different path that leads to the same file."""

from typing import ClassVar

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Change
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, View

ALIASES = ("symlink", "relative", "dotdot", "parent")


class Alias(Hazard):
    name = "alias"
    summary = "a worker names the resource by a symlink, a relative path, a path with '..' or a symlinked folder"
    plain: ClassVar[Change] = {"alias": ""}

    def fits(self, traits: Traits) -> bool:
        return traits.takes_path and traits.medium.files

    def validate(self, action: Action) -> None:
        check_among("alias", action.alias, ("", *ALIASES))

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"alias": alias} for alias in ALIASES] if call.kind == "acquire" else []


HAZARD = Alias()
