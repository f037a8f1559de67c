"""Implements `Service` for PostgreSQL."""

import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from lockfuzz.data.errors import UsageError
from lockfuzz.data.exchange import Answer
from lockfuzz.data.target import Medium
from lockfuzz.services.postgres.backends import Backends, backends_of
from lockfuzz.services.postgres.faults import Faults
from lockfuzz.services.postgres.relay import PostgresRelay
from lockfuzz.services.postgres.statements import Statements
from lockfuzz.services.process import wait_until
from lockfuzz.world.host import Host
from lockfuzz.world.service import OnStore, ServerRequest
from lockfuzz.world.time.clock import Clock

_ONLY_LOCKS = re.compile(r"(?i)\W*(begin|commit|rollback|lock\b|select\b.*\bfor (no key |key )?(update|share)\b)")


class Revisions:
    """Counts the workers' writes. A new transaction ID alone proves none, because locking a row uses one too."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._may_have_written = False
        self._committed = self._count = 0

    def note(self, request: ServerRequest) -> None:
        self._may_have_written |= not request.is_private and not _ONLY_LOCKS.match(request.text)

    def count(self) -> int:
        [committed] = self._backends.ask("select txid_snapshot_xmax(txid_current_snapshot())")
        if committed != self._committed:
            self._count += self._may_have_written
            self._committed, self._may_have_written = committed, False
        return self._count


class Postgres:
    def __init__(self, host: Host, relay: PostgresRelay, medium: Medium) -> None:
        self._host, self._relay, self.medium = host, relay, medium
        self._backends, self._server = relay.backends, relay.backends.server
        self._statements = Statements()
        self._revisions = Revisions(relay.backends)
        login = relay.upstream
        user, password, database = (quote(each, safe="") for each in (login.user, relay.password, login.database))
        self.address = f"postgresql://{user}:{password}@127.0.0.1:{relay.port}/{database}"
        # The relay declines TLS, which Go's lib/pq demands by default. The address cannot say sslmode=disable, because
        # SQLAlchemy would pass that on to asyncpg and pg8000, which have no such argument.
        self.environment = {"PGSSLMODE": "disable"}
        self.is_at, self.expect = relay.is_at, relay.expect
        self.descriptors, self.pump = relay.descriptors, relay.pump
        self.before_preparing = self._server.before_preparing
        self.disrupt = Faults(host, relay).disrupt

    @property
    def has_waiters(self) -> bool:
        return self.medium.clock and any(each.awaits_server or self._relay.may_time_out for each in self._relay.links)

    def without_secrets(self, text: str) -> str:
        text = self._server.login.without_password(text)
        if not self._relay.upstream.password:
            text = text.replace(self._relay.password, "***")
        return re.sub(rf"(?<=[: ]){self._relay.port}\b", "PORT", text)

    def remember(self) -> None:
        self._end_sessions()
        with self._server.login.translating_errors():
            self._server.remember()

    def begin(self, clock: Clock) -> None:
        self._relay.clock = clock
        with self._server.login.translating_errors():
            self._server.begin()

    def reset(self) -> None:
        databases = self._end_sessions()
        with self._server.login.translating_errors():
            self._server.end(has_used_another_database=not databases <= {"", self._relay.upstream.database})

    def _end_sessions(self) -> set[str]:
        """Closes all sessions, waits until their backends have gone, and returns the databases that they asked for."""
        relay = self._relay
        with suppress(UsageError):  # The schedule is over, so a forbidden statement still in transit is no error.
            relay.drain()
        backends = backends_of(relay.links)
        if pooler := self._backends.pooler:
            backends = pooler.backends()
            pooler.drop_connections()
        # On a clock that stands just short of a timeout, a backend could set and handle its timer for ever.
        self._server.set_time(0)
        self._backends.terminate(backends)
        relay.reset()
        relay.locks.lost.clear()
        relay.gates.clear()
        self._statements = Statements()
        wait_until(self._host, lambda: self._backends.have_gone(backends), "the workers' sessions to end")
        databases, relay.databases = relay.databases, set()
        return databases

    def catch_up(self) -> None:
        relay, server = self._relay, self._server
        if relay.clock and self.has_waiters and relay.has_time_passed():
            server.follow(relay.clock)
            server.wake(self._backends.awaited(relay.links))
            if relay.may_time_out and not self._backends.pooler:
                idle = backends_of([each for each in relay.links if not each.awaits_server])
                server.wake(idle)
                wait_until(self._host, lambda: server.are_asleep(idle), "a session to look at the time")
            relay.note_activity()
            self._backends.last_heard = 0  # They are most likely still blocked, so `busy` may ask at once.

    def busy(self) -> bool:
        self._relay.drain()
        sent = [each.flow() for each in self._relay.links]
        return any(sent) or self._backends.are_at_work(self._relay.links)

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        request = self._statements.request_in(connection, sent)
        if request is None:
            return None
        if self._relay.clock:
            self._relay.clock.read()  # Reading the clock advances it, so no two statements have the same time.
        self._revisions.note(request)
        return request._replace(text=self._host.shareable(request.text))

    def follow_stores(self, worker: str, pause_at: int, on_store: OnStore) -> None:
        for session in self._relay.links_of(worker):
            if self.medium.has_stores and session.talk.backend:
                self._relay.gates.follow(session.talk.backend, pause_at, on_store)

    def listen(self, worker: str, on_reply: Callable[[Answer], None]) -> None:
        for session in self._relay.links_of(worker):
            if not session.is_blocked:
                session.talk.on_reply = on_reply

    def revision(self) -> int:
        # Only a user's own server has no clock. Others write there too, so its transactions say nothing of the workers.
        return self._revisions.count() if self.medium.clock else 0

    def lose_next_message(self, worker: str, how: str) -> None:
        self._relay.drain()
        for session in self._relay.links_of(worker):
            session.spoiled = how

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self._relay.locks.observe(self._relay.links)
