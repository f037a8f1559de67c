"""The resource is asked for by another name."""

from typing import ClassVar

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Change
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import Hazard, View

ALIASES = ("symlink", "relative", "dotdot", "parent")


class Alias(Hazard):
    name = "alias"
    summary = "the resource is named by a symlink, a relative path, .. or a symlinked parent"
    lingers = False
    plain: ClassVar[Change] = {"alias": ""}

    def fits(self, traits: Traits) -> bool:
        return traits.takes_path and traits.medium.files

    def validate(self, action: Action) -> None:
        check_among("alias", action.alias, ("", *ALIASES))

    def changes(self, view: View, call: Action) -> list[Change]:
        return [{"alias": alias} for alias in ALIASES] if call.kind == "acquire" else []


HAZARD = Alias()
