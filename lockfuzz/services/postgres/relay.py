"""Relays the workers' sessions to PostgreSQL, and acts on what happens in them."""

import secrets
import socket
import time

from lockfuzz.data.history import BlindSpot
from lockfuzz.services.postgres.backends import Backends, SessionLocks
from lockfuzz.services.postgres.conversation import Conversation
from lockfuzz.services.postgres.database import Throwaway
from lockfuzz.services.postgres.login import connect
from lockfuzz.services.postgres.session import Session
from lockfuzz.services.postgres.stores import Gates
from lockfuzz.services.relay import Relay
from lockfuzz.world.host import Host

_GARBLED = BlindSpot("bytes to PostgreSQL that are no message that lockfuzz can read", outlasts=True)


class PostgresRelay(Relay[Session]):
    def __init__(self, host: Host, backends: Backends) -> None:
        super().__init__()
        self._host, self.backends = host, backends
        self.locks = SessionLocks(backends)
        self.gates = Gates(self._move_a_gate)
        self.upstream = (backends.pooler or backends.server).login
        # A client has only one password, so the relay must accept the same one as a server that also asks for it.
        self.password = self.upstream.password or secrets.token_hex(16)
        self.databases: set[str] = set()  # Those that this schedule's sessions have asked for.
        self.may_time_out = False  # True once the lock may have set a timeout that ends a session.

    def _open(self, worker: str, client: socket.socket) -> Session:
        try:
            upstream = connect(self.upstream)
        except OSError as error:
            client.close()
            raise ConnectionError(f"cannot reach PostgreSQL: {error}") from None
        upstream.setblocking(False)
        server = self.backends.server
        talk = Conversation(server.check_statement, is_read_only=server.is_read_only)
        return Session(worker, client, upstream, talk, self.password)

    def _carry(self, ready: list[int]) -> None:
        ends = [(each, end) for each in self.links for end in each.readable() if end.fileno() in ready]
        if self.clock and any(end is session.client for session, end in ends):
            self.backends.server.follow(self.clock)
        for session, end in ends:
            was_spoiled = session.spoiled
            if end.fileno() >= 0:
                session.receive(end)
            self._handle_events_of(session)
            if was_spoiled and not session.spoiled:
                self.locks.note_the_end_of(session)
                for each in self.links_of(session.worker):
                    each.spoiled = ""
        if ends:
            self.note_activity()

    def _handle_events_of(self, session: Session) -> None:
        talk = session.talk
        self.databases.add(session.database)
        self.may_time_out |= talk.mentions_a_timeout
        if talk.is_garbled:
            self._host.blind_spots.note(_GARBLED)
        if talk.was_refused_a_write:
            talk.was_refused_a_write = False
            self.backends.server.on_refused_write()
        if talk.has_timed_out:
            talk.has_timed_out = False
            self.locks.note_the_end_of(session)
        while talk.stores:
            self.gates.reach(talk.backend, talk.stores.pop(0))

    def _move_a_gate(self, statement: str) -> None:
        server = self.backends.server
        assert isinstance(server, Throwaway)
        with server.login.translating_errors():
            server.move_a_gate(statement)
        self.note_activity()

    def note_activity(self) -> None:
        """Forgets the sessions that have ended. The activity may have unblocked any other."""
        self.backends.last_heard = time.monotonic()
        self.links = [each for each in self.links if each.client or each.server]
        for session in self.links:
            session.is_blocked = False
