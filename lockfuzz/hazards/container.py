"""The `container` hazard: a worker shares the folder with the others, but runs as if in a container.

The worker has its own PID namespace, and perhaps its own host name. Real namespaces need privileges on many machines,
so the tracer simulates them by giving the answers that the kernel would give.
"""

from typing import ClassVar

from lockfuzz.data.errors import check_among
from lockfuzz.data.history import Action, Change
from lockfuzz.data.target import IDENTITY, PROBES, Traits
from lockfuzz.hazards.base import BirthHazard
from lockfuzz.world.state.containers import KINDS


class InAContainer(BirthHazard):
    name = "container"
    summary = "a worker runs in a container, with its own PID namespace and perhaps a new host name or a reused PID"
    plain: ClassVar[Change] = {"container": ""}
    needs_tracer = True

    def can_matter(self, traits: Traits) -> bool:
        """A Python lock could read PIDs or the host name in its import, which shows only after a run in a container."""
        return traits.is_in_python or not traits.uses.isdisjoint((IDENTITY, PROBES))

    def validate(self, action: Action) -> None:
        check_among("container", action.container, ("", *KINDS))

    def ways(self, traits: Traits) -> list[Change]:
        # The processes of a command see their real PIDs, so they cannot be given the PID of an earlier worker.
        return [{"container": name} for name, kind in KINDS.items() if not (traits.is_command and kind.reuses_a_pid)]


HAZARD = InAContainer()
