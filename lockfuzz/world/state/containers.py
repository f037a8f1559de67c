"""Describes simulated containers, which change the PID, the host name and the processes that a worker sees."""

from dataclasses import dataclass
from typing import NamedTuple

_FIRST_NAMESPACE = 4026533000  # Simulated PID namespaces are numbered from here, to look like the kernel's own.


class ContainerKind(NamedTuple):
    has_own_name: bool
    reuses_a_pid: bool  # `getpid` gives an earlier worker's PID, as when each is the first process in its container.


KINDS = {
    "same name": ContainerKind(has_own_name=False, reuses_a_pid=False),
    "own name": ContainerKind(has_own_name=True, reuses_a_pid=False),
    "same name and PID": ContainerKind(has_own_name=False, reuses_a_pid=True),
    "own name, same PID": ContainerKind(has_own_name=True, reuses_a_pid=True),
}


@dataclass(frozen=True, eq=False)
class PidNamespace:
    """One simulated container or machine. Its workers cannot see the processes of any other."""

    number: int
    host_name: str  # Empty for the real machine's.
    is_a_machine: bool = False  # A separate machine, such as an NFS client, has a boot ID of its own.

    @property
    def namespace(self) -> str:
        """Returns the text that the symlink /proc/PID/ns/pid shows for a process in this namespace."""
        return f"pid:[{_FIRST_NAMESPACE + self.number}]"
