"""What a worker in a container is shown: its PID, its host name, and which processes there are."""

from dataclasses import dataclass
from typing import NamedTuple

_FIRST_NAMESPACE = 4026533000  # a number such as the kernel gives


class ContainerKind(NamedTuple):
    has_own_name: bool
    reuses_a_pid: bool  # that of the last worker before it, as when each is its container's first process


KINDS = {
    "same name": ContainerKind(False, False),
    "own name": ContainerKind(True, False),
    "same name and PID": ContainerKind(False, True),
    "own name, same PID": ContainerKind(True, True),
}


@dataclass(frozen=True, eq=False)
class PidNamespace:
    number: int  # in its schedule
    host_name: str  # empty for the machine's own
    is_a_machine: bool = False  # It has a kernel of its own too, as a client of NFS does.

    @property
    def namespace(self) -> str:
        return f"pid:[{_FIRST_NAMESPACE + self.number}]"
