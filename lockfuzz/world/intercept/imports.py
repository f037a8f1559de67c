"""Watches a target's first import for what its calls will later use unseen."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockfuzz.data.history import BlindSpot
from lockfuzz.worker import CHANNELS
from lockfuzz.world.guard import guard_bystanders
from lockfuzz.world.host import Host
from lockfuzz.world.intercept.files import note_mapping
from lockfuzz.world.intercept.paths import locate
from lockfuzz.world.intercept.proc import reads_own_start
from lockfuzz.world.intercept.sockets import FOREIGN_SERVER, address_in, may_be_a_server
from lockfuzz.world.kernel import procfs
from lockfuzz.world.kernel.syscalls import BY_NUMBER
from lockfuzz.world.service import Service
from lockfuzz.world.tasks import Entry, Script, Task

_CONNECTED_AT_IMPORT = BlindSpot(
    "a connection that its import opened", outlasts=True, advice="Close it there, or connect at the first call."
)


@dataclass
class SeenAtImport:
    reads_own_start: bool = False
    connects: bool = False
    reaches_the_service: bool = False


@contextmanager
def watching_import(host: Host, pid: int, service: Service | None) -> Iterator[SeenAtImport]:
    seen = SeenAtImport()

    def intercept(task: Task, entry: Entry) -> Script | None:
        spec, arguments = BY_NUMBER[entry[0]], entry[1:]
        if spec.name == "open":
            seen.reads_own_start |= reads_own_start(task.pid, locate(task.tid, spec.places[0], arguments).path)
        elif spec.name == "connect" and (name := address_in(task, arguments)):
            seen.connects |= may_be_a_server(task, arguments, name)
            seen.reaches_the_service |= service is not None and service.is_at(name)
        return guard_bystanders(task, entry)

    host.tracer.intercept = intercept
    try:
        yield seen
    finally:
        host.tracer.intercept = guard_bystanders
    if host.denial:
        return
    sockets = [number for number, what in procfs.open_files(pid).items() if what.startswith("socket:")]
    if seen.connects and set(sockets) - set(CHANNELS):
        host.tracer.note(_CONNECTED_AT_IMPORT if seen.reaches_the_service else FOREIGN_SERVER)
    for path, is_writable in procfs.shared_mappings(pid):
        if os.path.exists(path):  # one without a name is shared only with a process's own children
            note_mapping(host, path, is_writable=is_writable)
