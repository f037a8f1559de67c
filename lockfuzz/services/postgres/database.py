"""The server as the world sees it: sessions to disrupt, and `pg_locks` for the truth.

Only backends that came through our relay or our pooler are ever ended.
"""

import itertools
import re
import secrets
import select
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, LiteralString, Self
from urllib.parse import quote

import psycopg

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import BlindSpot
from lockfuzz.data.target import Medium
from lockfuzz.services.postgres.backends import OwnServer, Throwaway
from lockfuzz.services.postgres.relay import Session, connect
from lockfuzz.services.postgres.servers import Pooler
from lockfuzz.services.postgres.statements import Statements
from lockfuzz.services.process import SECONDS_BETWEEN_LOOKS, wait_until
from lockfuzz.services.sending import do_not_linger, listen_on_loopback, take_connection
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.service import LetGo, ServerRequest

_FINEST_TIME = SECOND // 1000  # that a timeout can have
_SLEEPS_OF_A_RESTLESS_BACKEND = 200
_WAITING = """
select pid from pg_locks where not granted and cardinality(pg_blocking_pids(pid)) > 0
union select pid from pg_stat_activity where wait_event = 'PgSleep'"""
# Locks that end with their session: advisory ones, and those that a transaction has on rows or a table.
_LOCKING = """
select pid from pg_locks
where granted and (locktype in ('advisory', 'transactionid') or locktype = 'relation' and mode !~ '^(Row|AccessSh)')"""
_SILENCE_BEFORE_ASKING = 0.003  # seconds. Less costs a query for every slow answer; more delays every blocked one
_HAS_IDLE_SESSION_TIMEOUT = 140000
_LONGEST_TEXT = 200
_ONLY_LOCKS = re.compile(r"(?i)\W*(begin|commit|rollback|lock\b|select\b.*\bfor (no key |key )?(update|share)\b)")
_GARBLED = BlindSpot("bytes to PostgreSQL that are no message that lockfuzz can read", outlasts=True)
_COMMITTED = "select txid_snapshot_xmax(txid_current_snapshot())"


class Postgres:
    def __init__(self, host: Host, server: Throwaway | OwnServer, medium: Medium) -> None:
        self.host = host
        self.server = server
        self.medium = medium
        self.pooler: Pooler | None = None
        self.sessions: list[Session] = []
        self._lost: dict[str, None] = {}
        self._last_heard = 0.0
        self._sleeps_in_this_silence = -1.0, 0  # When it began, and how often the backends had slept by then.
        self._clock: Clock | None = None
        self._shown = 0  # the time of which the waiters last heard
        self._locking: list[int] = []  # backends, at the last look
        self._statements = Statements()
        self._may_have_written = False  # since the revision last moved. To lock a row takes a transaction's number too
        self._committed, self._revision = 0, 0
        self._upstream = server.login
        self._may_time_out = False  # The lock has set a timeout after which the server ends a session.
        self._followers: dict[Session, tuple[int, Callable[[LetGo | None], None]]] = {}  # See `follow_stores`.
        self._expected: deque[str] = deque()
        self._own_password = secrets.token_hex(16)
        self._listener = listen_on_loopback()
        self._port = self._listener.getsockname()[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self.sessions:
            session.close()
        self._listener.close()

    @property
    def address(self) -> str:
        login = self._upstream
        user, password, database = (quote(each, safe="") for each in (login.user, self._password, login.database))
        return f"postgresql://{user}:{password}@127.0.0.1:{self._port}/{database}"

    @property
    def has_waiters(self) -> bool:
        return self.medium.clock and any(each.awaits_server or self._may_time_out for each in self.sessions)

    @property
    def _password(self) -> str:
        """A client has only one password, for the relay and for a server that asks too."""
        return self._upstream.password or self._own_password

    def is_at(self, socket_name: str) -> bool:
        return socket_name == f"port {self._port}"

    def put_behind(self, pooler: Pooler) -> None:
        self.pooler, self._upstream = pooler, pooler.login

    def without_secrets(self, text: str) -> str:
        password = self.server.login.password
        for spelling in (
            (quote(password, safe=""), repr(password)[1:-1], password, " ".join(password.split())) if password else ()
        ):
            text = text.replace(spelling or password, "***")
        return re.sub(rf"(?<=[: ]){self._port}\b", "PORT", text.replace(self._own_password, "***"))

    def before_preparing(self) -> None:
        self.server.before_preparing()

    def remember(self) -> None:
        self._end_sessions()
        with self._asking():
            self.server.remember()

    def begin(self, clock: Clock) -> None:
        self._clock, self._shown = clock, 0
        with self._asking():
            self.server.begin()

    def reset(self) -> None:
        self._end_sessions()
        self._clock = None
        with self._asking():
            self.server.end()

    def expect(self, worker: str) -> None:
        self._expected.append(worker)

    def _end_sessions(self) -> None:
        with suppress(UsageError):  # the schedule is over, whatever else it has sent
            self._drain()
        backends = self._backends(self.sessions)
        if self.pooler:
            backends = self.pooler.backends()
            self.pooler.drop_connections()
        self._terminate(backends)
        for session in self.sessions:
            if session.client:
                do_not_linger(session.client)
            session.close()
        for kept in (self.sessions, self._lost, self._followers, self._expected):
            kept.clear()
        alive: LiteralString = "select pid from pg_stat_activity where pid = any(%s)"
        while backends and self._ask(alive, backends):
            select.select([], [], [], SECONDS_BETWEEN_LOOKS / 2)

    def descriptors(self) -> list[int]:
        return [self._listener.fileno(), *(end.fileno() for each in self.sessions for end in each.readable())]

    def pump(self, ready: list[int]) -> None:
        ends = [(each, end) for each in self.sessions for end in each.readable() if end.fileno() in ready]
        if self._clock and any(end is session.client for session, end in ends):
            self.server.set_time(self._clock.at(time.CLOCK_REALTIME, self._clock.now))
        for session, end in ends:
            was_spoiled = session.spoiled
            if end.fileno() >= 0:
                session.receive(end)
            self._take_news_of(session)
            if was_spoiled and not session.spoiled:
                self._note_loss(session)
                self.spoil(session.worker, "")
        if ends:
            self._stir()
        if self._listener.fileno() in ready:
            self._accept()

    def _take_news_of(self, session: Session) -> None:
        self._may_time_out |= session.mentions_a_timeout
        if session.is_garbled:
            self.host.blind_spots.note(_GARBLED)
        if session.was_refused_a_write:
            session.was_refused_a_write = False
            self.server.on_refused_write()
        if session.has_timed_out:
            session.has_timed_out = False
            self._note_loss(session)
        stores, session.stores = session.stores, []
        for nth in stores if session in self._followers else ():
            pause_at, on_store = self._followers[session]
            if nth == pause_at:
                self._followers[session] = 0, on_store
            on_store(partial(self._set_gate, session, nth, is_closed=False) if nth == pause_at else None)

    def follow_stores(self, worker: str, pause_at: int, on_store: Callable[[LetGo | None], None]) -> None:
        for session in self.sessions:
            if self.medium.has_stores and session.worker == worker and session.backend:
                if unused := self._followers.get(session, (0,))[0]:
                    self._set_gate(session, unused, is_closed=False)
                if pause_at:
                    self._set_gate(session, pause_at, is_closed=True)
                self._followers[session] = pause_at, on_store

    def _set_gate(self, session: Session, nth: int, *, is_closed: bool) -> None:
        assert isinstance(self.server, Throwaway)
        with self._asking():
            self.server.set_gate(session.backend, nth, is_closed=is_closed)
        self._stir()

    def catch_up(self) -> None:
        if self._clock and self.has_waiters and self._clock.now - self._shown >= _FINEST_TIME:
            self._shown = self._clock.now
            self.server.set_time(self._clock.read())
            self.server.wake(self._busy_backends())
            if self._may_time_out and not self.pooler:
                idle = self._backends([each for each in self.sessions if not each.awaits_server])
                self.server.wake(idle)
                wait_until(self.host, lambda: self.server.are_asleep(idle), "a session to look at the time")
            self._stir()
            self._last_heard = 0  # they are most likely still waiting

    def busy(self) -> bool:
        self._drain()
        if [each for each in self.sessions if each.flow()]:
            return True
        owing = [each for each in self.sessions if each.awaits_server and not each.is_blocked]
        if owing and time.monotonic() - self._last_heard > _SILENCE_BEFORE_ASKING:
            # One that has been woken is still listed as waiting, and one that has answered is no longer.
            if not (self.server.are_asleep(self._busy_backends()) or self._only_keep_waking()):
                return True
            self._last_heard = time.monotonic()
            blocked = self._ask(_WAITING)
            if self.pooler:  # it hides whose backend is whose
                all_wait = len(set(blocked) & set(self.pooler.backends())) >= len(owing)
                blocked = [each.backend for each in owing] if all_wait else []
            if all(each.backend in blocked for each in owing):
                for session in owing:
                    session.is_blocked = True
                return False
        return bool(owing)

    def _only_keep_waking(self) -> bool:
        """A backend whose timer is microseconds away by the workers' clock wakes again and again, and does nothing."""
        sleeps = sum(map(procfs.count_sleeps, self._busy_backends()))
        if self._sleeps_in_this_silence[0] != self._last_heard:
            self._sleeps_in_this_silence = self._last_heard, sleeps
        return sleeps - self._sleeps_in_this_silence[1] > _SLEEPS_OF_A_RESTLESS_BACKEND

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        request = self._statements.request_in(connection, sent)
        if request is None:
            return None
        if self._clock:
            self._clock.read()  # so that no two statements have the same time
        self._may_have_written |= not request.is_private and not _ONLY_LOCKS.match(request.text)
        return request._replace(text=self.host.shareable(request.text)[:_LONGEST_TEXT])

    def revision(self) -> int:
        [committed] = self._ask(_COMMITTED) if self.medium.clock else [0]  # on a user's server, others write too
        if committed != self._committed:
            self._revision += self._may_have_written
            self._committed, self._may_have_written = committed, False
        return self._revision

    def spoil(self, worker: str, how: str) -> None:
        if how:
            self._drain()
        for session in self.sessions:
            if session.worker == worker:
                session.spoiled = how

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        lost, self._lost = tuple(self._lost), {}
        self._locking = self._ask(_LOCKING)
        return lost, tuple(dict.fromkeys(each.worker for each in self.sessions if self._may_have_a_lock(each)))

    def disrupt(self, how: str, worker: str) -> bool:
        own = [each for each in self.sessions if worker in ("", each.worker)]
        live = [each for each in own if each.server and not each.is_ending]
        self._stir()
        if how in ("stall", "flow"):
            for session in own:
                session.is_stalled = how == "stall"
                session.flow()
            return how == "flow" or bool(live)
        if not live or not self._end(how, own, live):
            return False
        for session in live:
            session.is_ending = True
            self._note_loss(session)
        return True

    def _note_loss(self, session: Session) -> None:
        """A lock that is only a row outlasts the session."""
        if self._may_have_a_lock(session):
            self._lost[session.worker] = None

    def _may_have_a_lock(self, session: Session) -> bool:
        if not self.pooler:
            return session.backend in self._locking
        could = session.is_in_a_transaction or session.has_asked_for_a_session_lock
        return could and not set(self._locking).isdisjoint(self.pooler.backends())

    def _busy_backends(self) -> list[int]:
        if self.pooler:
            return [pid for pid in self.pooler.backends() if pid]
        return self._backends([each for each in self.sessions if each.awaits_server])

    def _end(self, how: str, own: list[Session], live: list[Session]) -> bool:
        if how == "cut":
            for session in own:
                session.cut()
        elif self.pooler:  # a backend behind it is nobody's own
            return False
        elif how == "terminate":
            self._terminate(self._backends(live))
            wait_until(self.host, lambda: self._have_closed(live), "a backend to end")
        elif how == "idle-timeout":
            if self.server.connection.info.server_version < _HAS_IDLE_SESSION_TIMEOUT or not all(
                each.is_idle for each in live
            ):
                return False
            for session in live:
                session.time_out()
            self._wait_for_timeouts(live)
        else:
            return self.server.restart()
        return True

    def _wait_for_timeouts(self, sessions: list[Session]) -> None:
        """For that, the server's clock alone runs on."""
        moments = itertools.count(self._clock.read() if self._clock else 0, _FINEST_TIME)

        def have_timed_out() -> bool:
            self.server.set_time(next(moments))
            return self._have_closed(sessions)

        wait_until(self.host, have_timed_out, "a session to time out")

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise ConnectionError(self.without_secrets(f"PostgreSQL: {error}")) from None

    def _ask(self, query: LiteralString, *parameters: object) -> list[Any]:
        with self._asking():
            return [row[0] for row in self.server.connection.execute(query, parameters or None)]

    def _backends(self, sessions: list[Session]) -> list[int]:
        """Only of sessions that are still open: the number of one that ended may be a stranger's by now."""
        return [each.backend for each in sessions if each.server and each.backend]

    def _terminate(self, backends: list[int]) -> None:
        if backends:
            self._ask("select pg_terminate_backend(pid) from pg_stat_activity where pid = any(%s)", backends)

    def _have_closed(self, sessions: list[Session]) -> bool:
        self._drain()
        return not any(each.server for each in sessions)

    def _stir(self) -> None:
        self._last_heard = time.monotonic()
        self.sessions = [each for each in self.sessions if not each.is_over]
        for session in self.sessions:
            session.is_blocked = False

    def _drain(self) -> None:
        while ready := select.select(self.descriptors(), [], [], 0)[0]:
            self.pump(ready)

    def _accept(self) -> None:
        client, worker = take_connection(self._listener), self._expected.popleft() if self._expected else ""
        try:
            server = connect(self._upstream)
        except OSError as error:
            client.close()
            raise ConnectionError(f"cannot reach PostgreSQL: {error}") from None
        server.setblocking(False)
        read_only = self.server.is_read_only
        self.sessions.append(
            Session(worker, client, server, self.server.allow, password=self._password, read_only=read_only)
        )
