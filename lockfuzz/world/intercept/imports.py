"""Watches the first import of the target for state that the lock could later use unseen by the tracer.

Examples are an open connection, a file mapped into memory, and a saved start time of the process.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockfuzz.data.history import BlindSpot
from lockfuzz.worker import CHANNELS
from lockfuzz.world.confinement.network import address_at
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.files import MAPPED_FILE
from lockfuzz.world.intercept.proc import reads_own_start
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import BY_NUMBER
from lockfuzz.world.state.paths import locate
from lockfuzz.world.state.tasks import Entry, Script, Task

_CONNECTED_AT_IMPORT = BlindSpot(
    "a connection that its import opened",
    outlasts=True,
    advice="Close the connection before the import ends, or connect at the first call.",
)


@dataclass
class SeenAtImport:
    reads_own_start: bool = False  # It has opened /proc/self/stat, which holds the process's start time.
    reaches_the_service: bool = False


@contextmanager
def watching_import(host: Host, pid: int) -> Iterator[SeenAtImport]:
    """Yields what process `pid` does as it imports the target, and then notes the blind spots that it leaves."""
    seen = SeenAtImport()

    def intercept(task: Task, entry: Entry) -> Script | None:
        spec, arguments = BY_NUMBER.get(entry[0]), entry[1:]
        if spec and spec.name == "open":
            seen.reads_own_start |= reads_own_start(task.pid, locate(task.tid, spec.files[0], arguments).path)
        elif spec and spec.name == "connect" and (address := address_at(task.tid, *arguments[1:3])):
            seen.reaches_the_service |= host.guard.network.is_the_service(address)
        return host.guard.intercept(task, entry)

    host.tracer.intercept = intercept
    try:
        yield seen
    finally:
        host.tracer.intercept = host.guard.intercept
    if host.denial:
        return
    sockets = [number for number, what in procfs.open_files(pid).items() if what.startswith("socket:")]
    if seen.reaches_the_service and set(sockets) - set(CHANNELS):
        host.blind_spots.note(_CONNECTED_AT_IMPORT)
    # A deleted file is exempt, because only the process's own children can share its mapping.
    for path in procfs.shared_mappings(pid):
        if host.sandbox.contains(path) and os.path.exists(path):
            host.blind_spots.note(MAPPED_FILE, f"{host.sandbox.name_of(path)}, which its import maps")
