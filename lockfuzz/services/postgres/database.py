"""Implements `Service` for PostgreSQL. It relays and disrupts the workers' sessions, and reads `pg_locks`.

`pg_locks` is the authority on which session has a lock. Only backends that were reached through lockfuzz's relay or
lockfuzz's pooler are ever terminated.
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
from lockfuzz.data.exchange import Answer
from lockfuzz.data.history import BlindSpot
from lockfuzz.data.target import Medium
from lockfuzz.services.postgres.backends import Throwaway, UserServer
from lockfuzz.services.postgres.relay import Session, connect
from lockfuzz.services.postgres.servers import Pooler
from lockfuzz.services.postgres.statements import Statements
from lockfuzz.services.process import SECONDS_BETWEEN_POLLS, wait_until
from lockfuzz.services.sending import do_not_linger, listen_on_loopback, take_connection
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.service import ResumeStatement, ServerRequest

_MICROSECOND = 1000
_FINEST_TIME = SECOND // 1000  # PostgreSQL's timeouts are in milliseconds, so a smaller step has no effect.
_SLEEPS_OF_A_SPINNING_BACKEND = 200
_WAITING = """
select pid from pg_locks where not granted and cardinality(pg_blocking_pids(pid)) > 0
union select pid from pg_stat_activity where wait_event = 'PgSleep'"""
# This query lists the backends that hold a lock which ends with the session: an advisory lock, or a transaction's lock
# on rows or on a table.
_LOCKING = """
select pid from pg_locks
where granted and (locktype in ('advisory', 'transactionid') or locktype = 'relation' and mode !~ '^(Row|AccessSh)')"""
# After this many seconds without an answer, the server is asked whether its backends are blocked. A shorter time costs
# a query for every slow answer, and a longer time delays every blocked request.
_SILENCE_BEFORE_ASKING = 0.003
_HAS_IDLE_SESSION_TIMEOUT = 140000  # PostgreSQL 14 is the first version that has `idle_session_timeout`.
# This matches statements that only take locks or begin or end a transaction, and write no data themselves.
_ONLY_LOCKS = re.compile(r"(?i)\W*(begin|commit|rollback|lock\b|select\b.*\bfor (no key |key )?(update|share)\b)")
_GARBLED = BlindSpot("bytes to PostgreSQL that are no message that lockfuzz can read", outlasts=True)
_COMMITTED = "select txid_snapshot_xmax(txid_current_snapshot())"


class Postgres:
    """Relays the workers' connections to a PostgreSQL server, and can cut or stall them, or pause a statement."""

    def __init__(self, host: Host, server: Throwaway | UserServer, medium: Medium) -> None:
        self.host = host
        self.server = server
        self.medium = medium
        self.pooler: Pooler | None = None
        self.sessions: list[Session] = []
        # These workers may have lost a lock since `observe` was last called, because one of their sessions ended.
        self._lost: dict[str, None] = {}
        self._last_heard = 0.0  # This is the real time of the latest activity on any session.
        # This pair has the time of the last activity on any session, and how many times the server's processes had gone
        # to sleep when they were first checked after that. Many more sleeps mean that they keep waking to do nothing.
        self._sleeps_in_this_silence = -1.0, 0
        self._clock: Clock | None = None
        self._waiters_time = 0  # This is the virtual time at which waiting backends last had their timeouts checked.
        self._server_time = 0
        # These are the PIDs of the server processes that held a lock when `observe` last read `pg_locks`.
        self._locking: list[int] = []
        self._statements = Statements()
        # This is true if a worker has sent a statement that may write, and the server's transaction counter has not
        # advanced since. An advance alone does not prove a write, because locking a row also uses a transaction ID.
        self._may_have_written = False
        self._committed, self._revision = 0, 0
        self._upstream = server.login
        self._databases: set[str] = set()  # The databases that this schedule's sessions have asked for.
        self._may_time_out = False  # This is true once the lock may have set a timeout that ends a session.
        # This maps a session to the number of the write (an INSERT, UPDATE or DELETE) before which its request is to
        # pause, or 0 for none, and to a callback that is called before each write. `follow_stores` fills it in.
        self._followers: dict[Session, tuple[int, Callable[[ResumeStatement | None], None]]] = {}
        self._expected: deque[str] = deque()  # These workers are connecting, in the order of their connections.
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
    def environment(self) -> dict[str, str]:
        # The relay declines TLS, which Go's lib/pq demands by default. The address cannot say sslmode=disable, because
        # SQLAlchemy would pass that on to asyncpg and pg8000, which have no such argument.
        return {"PGSSLMODE": "disable"}

    @property
    def has_waiters(self) -> bool:
        return self.medium.clock and any(each.awaits_server or self._may_time_out for each in self.sessions)

    @property
    def _password(self) -> str:
        """The password that the workers use: the server's if it has one, and otherwise a random one.

        A client has only one password, so the relay must accept the same one as a server that also asks for it.
        """
        return self._upstream.password or self._own_password

    def is_at(self, socket_name: str) -> bool:
        return socket_name == f"port {self._port}"

    def put_behind(self, pooler: Pooler) -> None:
        self.pooler, self._upstream = pooler, pooler.login

    def without_secrets(self, text: str) -> str:
        password = self.server.login.password
        if password:
            for spelling in (quote(password, safe=""), repr(password)[1:-1], password, " ".join(password.split())):
                text = text.replace(spelling or password, "***")
        return re.sub(rf"(?<=[: ]){self._port}\b", "PORT", text.replace(self._own_password, "***"))

    def before_preparing(self) -> None:
        self.server.before_preparing()

    def remember(self) -> None:
        self._end_sessions()
        self._databases.clear()
        with self._translating_errors():
            self.server.remember()

    def begin(self, clock: Clock) -> None:
        self._clock, self._waiters_time, self._server_time = clock, 0, 0
        with self._translating_errors():
            self.server.begin()

    def reset(self) -> None:
        self._end_sessions()
        self._clock, databases, self._databases = None, self._databases, set()
        with self._translating_errors():
            self.server.end(has_used_another_database=not databases <= {"", self._upstream.database})

    def expect(self, worker: str) -> None:
        self._expected.append(worker)

    def _end_sessions(self) -> None:
        """Closes all of the workers' sessions, and waits until their backends have gone."""
        with suppress(UsageError):  # The schedule is over, so a forbidden statement still in transit is no error.
            self._drain()
        backends = self._backends(self.sessions)
        if self.pooler:
            backends = self.pooler.backends()
            self.pooler.drop_connections()
        # On a clock that stands just short of a timeout, a backend could set and handle its timer for ever.
        self.server.set_time(0)
        self._terminate(backends)
        for session in self.sessions:
            if session.client:
                do_not_linger(session.client)
            session.close()
        for kept in (self.sessions, self._lost, self._followers, self._expected):
            kept.clear()
        self._statements = Statements()
        alive: LiteralString = "select pid from pg_stat_activity where pid = any(%s)"
        while backends and self._ask(alive, backends):
            select.select([], [], [], SECONDS_BETWEEN_POLLS / 2)

    def descriptors(self) -> list[int]:
        return [self._listener.fileno(), *(end.fileno() for each in self.sessions for end in each.readable())]

    def pump(self, ready: list[int]) -> None:
        ends = [(each, end) for each in self.sessions for end in each.readable() if end.fileno() in ready]
        if self._clock and any(end is session.client for session, end in ends):
            self._tell_the_time(self._clock)
        for session, end in ends:
            was_spoiled = session.spoiled
            if end.fileno() >= 0:
                session.receive(end)
            self._handle_events_of(session)
            if was_spoiled and not session.spoiled:
                self._note_loss(session)
                self.lose_next_message(session.worker, "")
        if ends:
            self._note_activity()
        if self._listener.fileno() in ready:
            self._accept()

    def _handle_events_of(self, session: Session) -> None:
        """Handles what a session has flagged: unreadable bytes, a refused write, a timeout, or writes about to run."""
        self._databases.add(session.database)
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
        if session not in self._followers:
            return
        for nth in stores:
            pause_at, on_store = self._followers[session]
            if nth == pause_at:
                self._followers[session] = 0, on_store
            on_store(partial(self._set_gate, session, nth, is_closed=False) if nth == pause_at else None)

    def follow_stores(self, worker: str, pause_at: int, on_store: Callable[[ResumeStatement | None], None]) -> None:
        for session in self.sessions:
            if self.medium.has_stores and session.worker == worker and session.backend:
                unused_pause, _ = self._followers.get(session, (0, None))
                if unused_pause:
                    self._set_gate(session, unused_pause, is_closed=False)
                if pause_at:
                    self._set_gate(session, pause_at, is_closed=True)
                self._followers[session] = pause_at, on_store

    def listen(self, worker: str, on_reply: Callable[[Answer], None]) -> None:
        for session in self.sessions:
            if session.worker == worker and not session.is_blocked:
                session.on_reply = on_reply

    def _set_gate(self, session: Session, nth: int, *, is_closed: bool) -> None:
        """Takes or releases the advisory lock that makes the session wait before its request's `nth` write.

        A write is an INSERT, UPDATE or DELETE.
        """
        assert isinstance(self.server, Throwaway)
        with self._translating_errors():
            self.server.set_gate(session.backend, nth, is_closed=is_closed)
        self._note_activity()

    def _tell_the_time(self, clock: Clock) -> None:
        """The server's clock never stands still, because `stores` tells two statements apart by their times."""
        self._server_time = max(self._server_time + _MICROSECOND, clock.at(time.CLOCK_REALTIME, clock.now))
        self.server.set_time(self._server_time)

    def catch_up(self) -> None:
        if self._clock and self.has_waiters and self._clock.now - self._waiters_time >= _FINEST_TIME:
            self._waiters_time = self._clock.now
            self._tell_the_time(self._clock)
            self.server.wake(self._busy_backends())
            if self._may_time_out and not self.pooler:
                idle = self._backends([each for each in self.sessions if not each.awaits_server])
                self.server.wake(idle)
                wait_until(self.host, lambda: self.server.are_asleep(idle), "a session to look at the time")
            self._note_activity()
            # The server processes that were just woken are most likely still blocked. Clearing this time lets the
            # `busy` method ask the server about them at once, without first waiting for a period of silence.
            self._last_heard = 0

    def busy(self) -> bool:
        self._drain()
        sent = [each.flow() for each in self.sessions]
        if any(sent):
            return True
        owing = [each for each in self.sessions if each.awaits_server and not each.is_blocked]
        if owing and time.monotonic() - self._last_heard > _SILENCE_BEFORE_ASKING:
            # The server's list of blocked processes is reliable only while those processes are asleep. One that has
            # just been woken is still listed as blocked, and one that has just sent its answer is not listed.
            if not (self.server.are_asleep(self._busy_backends()) or self._backends_are_spinning()):
                return True
            self._last_heard = time.monotonic()
            blocked = self._ask(_WAITING)
            # PgBouncer hides which server process serves which session. So the unanswered sessions all count as blocked
            # if at least as many of PgBouncer's server processes are blocked.
            if self.pooler:
                all_wait = len(set(blocked) & set(self.pooler.backends())) >= len(owing)
                blocked = [each.backend for each in owing] if all_wait else []
            if all(each.backend in blocked for each in owing):
                for session in owing:
                    session.is_blocked = True
                return False
        return bool(owing)

    def _backends_are_spinning(self) -> bool:
        """Returns whether the server's processes have woken and slept many times since the last activity on a session.

        The server runs on the workers' virtual clock. If that clock stops microseconds before a timer is due, the
        process with the timer wakes again and again without doing anything. Such a process counts as asleep.
        """
        sleeps = sum(map(procfs.count_sleeps, self._busy_backends()))
        silent_since, sleeps_before = self._sleeps_in_this_silence
        if silent_since != self._last_heard:
            sleeps_before = sleeps
            self._sleeps_in_this_silence = self._last_heard, sleeps
        return sleeps - sleeps_before > _SLEEPS_OF_A_SPINNING_BACKEND

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        request = self._statements.request_in(connection, sent)
        if request is None:
            return None
        if self._clock:
            self._clock.read()  # Reading the clock advances it, so no two statements have the same time.
        self._may_have_written |= not request.is_private and not _ONLY_LOCKS.match(request.text)
        return request._replace(text=self.host.shareable(request.text))

    def revision(self) -> int:
        # `medium.clock` is false only for the user's own server (--dsn). Other clients write there too, so its
        # transaction counter says nothing about the workers, and this method always returns the same number.
        [committed] = self._ask(_COMMITTED) if self.medium.clock else [0]
        if committed != self._committed:
            self._revision += self._may_have_written
            self._committed, self._may_have_written = committed, False
        return self._revision

    def lose_next_message(self, worker: str, how: str) -> None:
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
        self._note_activity()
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
        """Records that the session's worker has lost its lock, if the session may have held one.

        A lock that is only a row in a table outlasts the session, and so is not lost.
        """
        if self._may_have_a_lock(session):
            self._lost[session.worker] = None

    def _may_have_a_lock(self, session: Session) -> bool:
        """Returns whether the session may have held a lock when `observe` last read `pg_locks`.

        With PgBouncer this is an estimate, because PgBouncer hides which server process serves the session.
        """
        if not self.pooler:
            return session.backend in self._locking
        could = session.is_in_a_transaction or session.has_asked_for_a_session_lock
        return could and not set(self._locking).isdisjoint(self.pooler.backends())

    def _busy_backends(self) -> list[int]:
        """Returns the PIDs of the backends that owe an answer or, behind a pooler, of all the pooler's backends."""
        if self.pooler:
            return [pid for pid in self.pooler.backends() if pid]
        return self._backends([each for each in self.sessions if each.awaits_server])

    def _end(self, how: str, own: list[Session], live: list[Session]) -> bool:
        """Ends sessions in the way that `how` names, such as "cut" or "terminate". Returns whether that was possible.

        `own` has all the sessions to end, and `live` has only those of them that are still open and not already ending.
        """
        if how == "cut":
            for session in own:
                session.cut()
        elif self.pooler:  # Behind a pooler, no backend belongs to one session, so a session can only be cut.
            return False
        elif how == "terminate":
            self._terminate(self._backends(live))
            wait_until(self.host, lambda: self._have_closed(live), "a backend to end")
        elif how == "idle-timeout":
            is_too_old = self.server.connection.info.server_version < _HAS_IDLE_SESSION_TIMEOUT
            if is_too_old or not all(each.is_idle for each in live):
                return False
            for session in live:
                session.time_out()
            self._wait_for_timeouts(live)
        else:
            return self.server.restart()
        return True

    def _wait_for_timeouts(self, sessions: list[Session]) -> None:
        """Advances the server's virtual clock until the server has closed these sessions for being idle.

        The workers' clock is not advanced.
        """
        moments = itertools.count(self._clock.read() if self._clock else 0, _FINEST_TIME)

        def have_timed_out() -> bool:
            self.server.set_time(next(moments))
            return self._have_closed(sessions)

        wait_until(self.host, have_timed_out, "a session to time out")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns a psycopg error inside the `with` block into a ConnectionError whose message has no password."""
        try:
            yield
        except psycopg.Error as error:
            raise ConnectionError(self.without_secrets(f"PostgreSQL: {error}")) from None

    def _ask(self, query: LiteralString, *parameters: object) -> list[Any]:
        """Runs a query on lockfuzz's own connection, and returns the first column of each row."""
        with self._translating_errors():
            return [row[0] for row in self.server.connection.execute(query, parameters or None)]

    def _backends(self, sessions: list[Session]) -> list[int]:
        """Returns the backend PIDs of the given sessions that are still open.

        Closed sessions are left out, because the PID of an ended backend may have been reused for another client.
        """
        return [each.backend for each in sessions if each.server and each.backend]

    def _terminate(self, backends: list[int]) -> None:
        if backends:
            self._ask("select pg_terminate_backend(pid) from pg_stat_activity where pid = any(%s)", backends)

    def _have_closed(self, sessions: list[Session]) -> bool:
        self._drain()
        return not any(each.server for each in sessions)

    def _note_activity(self) -> None:
        """Records the time of the latest activity, and forgets the sessions that have ended.

        It also clears each session's `is_blocked`, because the activity may have unblocked the session.
        """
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
            Session(worker, client, server, self.server.check_statement, password=self._password, read_only=read_only)
        )
