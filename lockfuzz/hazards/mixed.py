"""The `mixed` hazard: some workers run a second lock on the same resource, as old processes do during an upgrade."""

from typing import ClassVar

from lockfuzz.data.history import Change
from lockfuzz.data.target import Traits
from lockfuzz.hazards.base import BirthHazard


class Mixed(BirthHazard):
    name = "mixed"
    summary = "some workers run a second lock (given by --beside) on the same resource, as during an upgrade"
    plain: ClassVar[Change] = {"beside": False}
    is_always_on = True

    def fits(self, traits: Traits) -> bool:
        return traits.has_beside

    def is_promised(self, traits: Traits) -> bool:
        return True

    def ways(self, traits: Traits) -> list[Change]:
        return [{"beside": True}]


HAZARD = Mixed()
