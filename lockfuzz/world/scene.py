"""Gathers what the handlers in `intercept/` work with during one schedule."""

import socket
from collections import deque

from lockfuzz.data.history import Syscall
from lockfuzz.world.file_calls import Storage
from lockfuzz.world.host import Host
from lockfuzz.world.record.pids import Pids
from lockfuzz.world.record.recorder import Recorder
from lockfuzz.world.record.trace import Trace
from lockfuzz.world.service import Service
from lockfuzz.world.state.tasks import Worker
from lockfuzz.world.time.clock import SECOND, Clock


class Sockets:
    """The workers' sockets, by their names in /proc."""

    def __init__(self) -> None:
        self.bound: dict[str, str] = {}  # With the address, such as a file name or a port.
        self.sessions: set[str] = set()  # Connected to the server that stores the lock.
        self.allowed: set[str] = set()  # Connected to a real server that the user allows.
        self.turn: socket.socket | None = None  # Holds the machine-wide mutex for ports and abstract sockets.
        self._watched: tuple[Syscall, int, int] | None = None

    def watch(self, request: Syscall, revision: int, woke: int) -> None:
        """Takes a holder's request, which may renew a lease, with the server's `revision` from before it."""
        self._watched = request, revision, woke

    def settle_request(self, service: Service) -> None:
        """Marks the watched request as a write, if the server's data has changed since it was sent."""
        if self._watched:
            (request, revision, woke), self._watched = self._watched, None
            if service.revision() != revision:
                request.writes, request.since = True, woke / SECOND


class Scene:
    def __init__(self, host: Host, service: Service | None, clock: Clock, trace: Trace | None) -> None:
        self.host, self.service, self.clock = host, service, clock
        self.sandbox, self.guard, self.tracer = host.sandbox, host.guard, host.tracer
        self.blind_spots, self.uses = host.blind_spots, host.uses
        self.pids = Pids(clock)
        self.sockets = Sockets()
        self.recorder = Recorder(clock, trace)
        self.mapped: dict[int, Worker] = {}  # The first worker that mapped each file into memory, by the file's label.
        self.storage: Storage | None = None  # None for a local disk that never loses power.
        self.always_failing: dict[str, str] = {}  # The error that each system call of this name gives.
        self.shortage = ""  # Says which call first failed because the machine ran out of something.
        self.argv: tuple[str, ...] = ()  # The command line that /proc shows for a worker, if the user gave one.
        self.hears_the_server = False  # If true, each request to a server gets the gist of its reply as its answer.
        self.starting_worker: Worker | None = None  # One with another identity, while it imports the target.
        # The entries of a folder that a process has yet to be given, by its PID and file descriptor.
        self.listings: dict[tuple[int, int], deque[bytes]] = {}

    def address_of(self, resource: str, alias: str = "", working_folder: str = "") -> str:
        """Returns the path or the server address that a target is given for the resource."""
        return self.service.address if self.service else self.sandbox.path_for(resource, alias, working_folder)

    def use_storage(self, storage: Storage) -> None:
        self.close_the_storage()
        self.storage, self.recorder.on_record = storage, storage.note

    def close_the_storage(self) -> None:
        if self.storage:
            self.storage.close()
