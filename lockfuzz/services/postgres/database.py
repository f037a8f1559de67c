"""The server as the world sees it: sessions to disrupt, and `pg_locks` for the truth.

Only backends that came through our relay or our pooler are ever ended.
"""

import os
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, LiteralString, Self
from urllib.parse import quote

import psycopg

from lockfuzz.data.errors import UsageError
from lockfuzz.data.words import joined
from lockfuzz.services.postgres.relay import PORT, Login, Session, connect, statement_in
from lockfuzz.services.postgres.servers import SECONDS_BETWEEN_LOOKS, Cluster, Pooler, wait_until
from lockfuzz.world.host import Host

_TURN_KEY = int.from_bytes(b"lockfuzz")
_SILENCE_BEFORE_ASKING = 0.003  # seconds. Less costs a query for every slow answer; more delays every blocked one
_HAS_IDLE_SESSION_TIMEOUT = 140000
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_SEND = 5  # to a worker that does not read, which would otherwise hold up the run


class Postgres:
    def __init__(self, folder: str, host: Host, dsn: str, cluster: Cluster | None) -> None:
        self.host = host
        self.cluster = cluster
        self.pooler: Pooler | None = None
        self.sessions: list[Session] = []
        self._owner_of: Callable[[int], str] = str
        self._lost: dict[str, None] = {}
        self._last_heard = 0.0
        self._own = None if cluster else _connect(dsn)
        self.login = self._upstream = _login_of(self._admin)
        self._folder = f"{folder}/relay"
        os.mkdir(self._folder, 0o700)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{self._folder}/.s.PGSQL.{PORT}")
        self._listener.listen()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self.sessions:
            session.close()
        self._listener.close()
        if self._own:
            self._own.close()

    @property
    def address(self) -> str:
        login = self._upstream
        user = joined(":", (quote(login.user, safe=""), quote(login.password, safe="")))
        return f"postgresql://{user}@/{quote(login.database, safe='')}?host={quote(self._folder)}&port={PORT}"

    def is_at(self, socket_name: str) -> bool:
        return os.path.dirname(socket_name) == self._folder

    def put_behind(self, pooler: Pooler) -> None:
        self.pooler, self._upstream = pooler, pooler.login

    def without_secrets(self, text: str) -> str:
        password = self.login.password
        for spelling in (quote(password, safe=""), repr(password)[1:-1], password) if password else ():
            text = text.replace(spelling, "***")
        return text.replace(self._folder, "(relay)")

    def begin(self, owner_of: Callable[[int], str]) -> None:
        """On a user's server, all searches meet on the target's own keys, so their schedules take turns."""
        self._owner_of = owner_of
        if self._own:
            wait_until(self.host, lambda: self._ask("select pg_try_advisory_lock(%s)", _TURN_KEY)[0], "another run")

    def reset(self) -> None:
        self._drain()
        backends = self._backends(self.sessions)
        if self.pooler:
            backends = self.pooler.backends()
            self.pooler.drop_connections()
        self._terminate(backends)
        for session in self.sessions:
            session.close()
        self.sessions.clear()
        self._lost.clear()
        alive: LiteralString = "select pid from pg_stat_activity where pid = any(%s)"
        while backends and self._ask(alive, backends):
            select.select([], [], [], SECONDS_BETWEEN_LOOKS / 2)
        if self._own:
            self._ask("select pg_advisory_unlock(%s)", _TURN_KEY)

    def descriptors(self) -> list[int]:
        return [self._listener.fileno(), *(end.fileno() for each in self.sessions for end in each.readable())]

    def pump(self, ready: list[int]) -> None:
        ends = [(each, end) for each in self.sessions for end in each.readable() if end.fileno() in ready]
        for session, end in ends:
            if end.fileno() >= 0:
                session.receive(end)
        if ends:
            self._stir()
        if self._listener.fileno() in ready:
            self._accept()

    def busy(self) -> bool:
        self._drain()
        owing = [each for each in self.sessions if each.awaits_server and not each.is_blocked]
        if owing and time.monotonic() - self._last_heard > _SILENCE_BEFORE_ASKING:
            self._last_heard = time.monotonic()
            blocked = self._ask("select pid from pg_locks where not granted and cardinality(pg_blocking_pids(pid)) > 0")
            if self.pooler:  # it hides whose backend is whose
                all_wait = len(set(blocked) & set(self.pooler.backends())) >= len(owing)
                blocked = [each.backend for each in owing] if all_wait else []
            if all(each.backend in blocked for each in owing):
                for session in owing:
                    session.is_blocked = True
                return False
        return bool(owing)

    def request_in(self, sent: bytes) -> str | None:
        return statement_in(sent)

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        lost, self._lost = tuple(self._lost), {}
        holders = self._ask("select pid from pg_locks where locktype = 'advisory' and granted")
        is_pooled = self.pooler is not None and not set(holders).isdisjoint(self.pooler.backends())
        return lost, tuple(dict.fromkeys(each.worker for each in self.sessions if is_pooled or each.backend in holders))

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
            self._lost[session.worker] = None
        return True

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
            if self._admin.info.server_version < _HAS_IDLE_SESSION_TIMEOUT or not all(each.is_idle for each in live):
                return False
            for session in live:
                session.time_out()
        elif self.cluster:
            self.cluster.restart()
        else:  # never the user's own server
            return False
        return True

    @property
    def _admin(self) -> psycopg.Connection[Any]:
        connection = self.cluster.connection if self.cluster else self._own
        assert connection
        return connection

    def _ask(self, query: LiteralString, *parameters: object) -> list[Any]:
        try:
            return [row[0] for row in self._admin.execute(query, parameters or None)]
        except psycopg.Error as error:
            raise ConnectionError(self.without_secrets(f"PostgreSQL: {error}")) from None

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
        client, _ = self._listener.accept()
        pid = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        client.settimeout(_SECONDS_TO_SEND)
        try:
            server = connect(self._upstream)
        except OSError as error:
            client.close()
            raise ConnectionError(f"cannot reach PostgreSQL: {error}") from None
        server.setblocking(False)
        self.sessions.append(Session(self._owner_of(pid), client, server))


def _connect(dsn: str) -> psycopg.Connection[Any]:
    try:
        password = str(psycopg.conninfo.conninfo_to_dict(dsn).get("password") or "")
    except psycopg.Error:  # its message may quote the password
        raise UsageError("--dsn is not a valid PostgreSQL connection string.") from None
    try:
        return psycopg.connect(dsn, autocommit=True, connect_timeout=_SECONDS_TO_CONNECT)
    except psycopg.Error as error:
        reason = " ".join(str(error).split())
        raise UsageError(
            f"cannot connect with --dsn: {reason.replace(password, '***') if password else reason}"
        ) from None


def _login_of(connection: psycopg.Connection[Any]) -> Login:
    info, given = connection.info, connection.info.get_parameters()
    sslmode = "disable"
    if connection.pgconn.ssl_in_use:
        sslmode = given["sslmode"] if given.get("sslmode", "").startswith("verify") else "require"
    root = given.get("sslrootcert", os.path.expanduser("~/.postgresql/root.crt"))
    root = root if sslmode.startswith("verify") and os.path.exists(root) else ""
    return Login(info.host, info.port, info.user, info.dbname, info.password, sslmode, root)
