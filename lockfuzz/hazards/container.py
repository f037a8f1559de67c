"""A worker shares the folder with the others, but has a PID namespace of its own, and perhaps its own host name.

Real namespaces need privileges on many machines, so the tracer gives the answers that the kernel would.
"""

from typing import ClassVar

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Change
from lockfuzz.data.target import IDENTITY, PROBES, Traits
from lockfuzz.hazards.base import BirthHazard
from lockfuzz.world.containers import KINDS


class InAContainer(BirthHazard):
    name = "container"
    summary = "a worker has its own PID namespace, perhaps its own host name, and perhaps the PID of the one before"
    plain: ClassVar[Change] = {"container": ""}
    needs_tracer = True

    def can_matter(self, traits: Traits) -> bool:
        """A Python lock may ask who it is in its import, which shows only in a container."""
        return traits.is_in_python or not traits.uses.isdisjoint((IDENTITY, PROBES))

    def validate(self, action: Action) -> None:
        check_among("container", action.container, ("", *KINDS))

    def ways(self, traits: Traits) -> list[Change]:
        # A command's own processes have their real PIDs.
        return [{"container": name} for name, kind in KINDS.items() if not (traits.is_command and kind.reuses_a_pid)]


HAZARD = InAContainer()
