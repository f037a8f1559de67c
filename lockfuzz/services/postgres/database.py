"""The two kinds of PostgreSQL server behind the relay: a throwaway one, and the user's own from --dsn.

A method that does not apply to one kind does nothing there, so that callers need not tell the two apart. A user's
server is never reset or restarted, and it runs in real time. Only there are the workers' statements checked.
"""

import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psycopg

from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import BlindSpot
from lockfuzz.services.postgres.login import Login
from lockfuzz.services.postgres.servers import Cluster
from lockfuzz.services.postgres.snapshot import DATABASE, Snapshot
from lockfuzz.services.postgres.statements import plain
from lockfuzz.services.process import wait_until
from lockfuzz.services.timekeeper import ServerClock
from lockfuzz.world.confinement.network import Address, address_of
from lockfuzz.world.host import Host
from lockfuzz.world.kernel import procfs
from lockfuzz.world.time.clock import Clock

_TURN_KEY = int.from_bytes(b"lockfuzz")
_SECONDS_TO_CONNECT = 10
_MICROSECOND = 1000
_WRITES = re.compile(r"(?i)(^|[;()]) ?(insert|update|delete|merge|truncate|create|alter|drop|copy)\b")
_TAKES_AN_ADVISORY_LOCK = re.compile(r"(?i)\bpg_(try_)?advisory\w* ?\(")
# Statements with which a read-only session could make itself writable, or act outside the session.
_ESCAPES = re.compile(r"(?i)\bread[\s_]+write\b|transaction_read_only|\bdblink|\bpg_(terminate|cancel)_backend\b")
_ONLY_ASKS = re.compile(r"(?i)show \w+;?")
_READS_THE_TIME = re.compile(r"(?i)\b(now ?\(|\w+_timestamp\b|localtime|pg_sleep|(lock|statement)_timeout)")
_REAL_TIME = BlindSpot("the clock of a server given by --dsn", advice="Leave out --dsn for a server in virtual time.")
_NO_RESET = "lockfuzz never resets a server given by --dsn. Leave that out, and it starts one of its own."
_WOULD_OUTLAST = f"this lock changes rows or tables, which would outlast a schedule. {_NO_RESET}"
# An unescaped @, / or ? ends a URL's password early, and its rest is taken for a host, a port or a database.
_UNESCAPED_PASSWORD = re.compile(r"://[^:/@]*:[^@]*[@/?].*@")


class Throwaway:
    """A server that lockfuzz has started. It runs in the workers' time, and is restored after each schedule."""

    is_read_only = False

    def __init__(self, cluster: Cluster, clock: ServerClock) -> None:
        self._cluster = cluster
        self._clock = clock
        self._time = 0
        self._snapshot = Snapshot(cluster)
        self._has_used_a_gate = False
        self.login = replace(_login_of(self.connection), database=DATABASE)

    @property
    def connection(self) -> psycopg.Connection[Any]:
        assert self._cluster.connection
        return self._cluster.connection

    def close(self) -> None:
        self._snapshot.close()

    def before_preparing(self) -> None:
        pass

    def remember(self) -> None:
        self._snapshot.remember()

    def begin(self) -> None:
        self._time = 0

    def end(self, *, has_used_another_database: bool) -> None:
        self._clock.set(0)
        if self._has_used_a_gate:
            self._has_used_a_gate = False
            self._snapshot.run("select pg_advisory_unlock_all()")
        self._snapshot.restore(has_used_another_database=has_used_another_database)

    def move_a_gate(self, statement: str) -> None:
        self._has_used_a_gate = True
        self._snapshot.run(statement)

    def check_statement(self, statement: str) -> None:
        pass

    def on_refused_write(self) -> None:
        pass

    def set_time(self, moment: int) -> None:
        self._clock.set(moment)

    def follow(self, clock: Clock) -> None:
        """The server's clock never stands still, because `stores` tells two statements apart by their times."""
        self._time = max(self._time + _MICROSECOND, clock.at(time.CLOCK_REALTIME, clock.now))
        self._clock.set(self._time)

    def wake(self, backends: list[int]) -> None:
        """Sends SIGALRM to the backends, so that each reads the clock and fires the timeouts that are due."""
        for pid in backends:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGALRM)

    def are_asleep(self, backends: list[int]) -> bool:
        return all(procfs.activity(pid)[0] in "SZX" for pid in backends)

    def restart(self) -> bool:
        self._snapshot.close()
        self._cluster.restart()
        return True


class UserServer:
    """The user's own server. The workers' sessions are read-only, unless --allow names its address."""

    def __init__(self, host: Host, dsn: str, *, pooler: bool) -> None:
        self._host = host
        self._takes_advisory_locks = False
        self.connection = _connect(dsn)
        self.login = login = _login_of(self.connection)
        socket_file = Address(f"{login.host}/.s.PGSQL.{login.port}")
        self._address = address_of(login.address, login.port) if login.address else socket_file
        self.is_read_only = not host.guard.network.allows(self._address)
        if self.is_read_only and (pooler or not _can_be_read_only(dsn)):
            self.close()
            raise self._refusal("behind a pooler, lockfuzz cannot keep the workers' sessions read-only")

    def close(self) -> None:
        self.connection.close()

    def before_preparing(self) -> None:
        raise UsageError(f"this lock has a prepare, whose work each schedule must start from. {_NO_RESET}")

    def remember(self) -> None:
        pass

    def begin(self) -> None:
        """Waits for its turn on the server, since all searches use the same lock keys, which the target chooses."""
        ask = self.connection.execute
        wait_until(
            self._host,
            lambda: ask("select pg_try_advisory_lock(%s)", [_TURN_KEY]).fetchall()[0][0],
            "another lockfuzz schedule on this server to finish",
        )

    def end(self, *, has_used_another_database: bool) -> None:
        self.connection.execute("select pg_advisory_unlock(%s)", [_TURN_KEY])

    def check_statement(self, statement: str) -> None:
        """Raises UsageError if a worker's statement must not be sent to the user's server.

        A write is refused if the session is read-only, or if the target has not yet asked for an advisory lock. Once it
        has asked for one, its writes are taken to be guarded data and not the lock itself.
        """
        statement = plain(statement)
        self._takes_advisory_locks |= _TAKES_AN_ADVISORY_LOCK.search(statement) is not None
        writes = _WRITES.search(statement)
        if writes and not self._takes_advisory_locks:
            raise UsageError(_WOULD_OUTLAST)
        if self.is_read_only and (writes or (_ESCAPES.search(statement) and not _ONLY_ASKS.fullmatch(statement))):
            raise self._refusal(
                f"the lock sends {self._host.shareable(statement)[:200]!r}, which could change your data"
            )
        if _READS_THE_TIME.search(statement):
            self._host.blind_spots.note(_REAL_TIME, self._host.shareable(statement)[:200])

    def on_refused_write(self) -> None:
        """Catches the writes that `check_statement` cannot tell from the text, once the server has shown them."""
        raise self._refusal("the lock writes or locks rows, and its sessions on your server are read-only")

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"{cause}. Nothing was changed. {_NO_RESET} If the lock may really change this database,"
            f" pass --allow {self._address}."
        )

    def set_time(self, moment: int) -> None:
        pass

    def follow(self, clock: Clock) -> None:
        pass

    def wake(self, backends: list[int]) -> None:
        pass

    def are_asleep(self, backends: list[int]) -> bool:
        return True

    def restart(self) -> bool:
        return False


def _connect(dsn: str) -> psycopg.Connection[Any]:
    try:
        password = str(psycopg.conninfo.conninfo_to_dict(dsn).get("password") or "")
    except psycopg.Error:  # The error's message is not shown, because it may quote the password.
        raise UsageError("--dsn is not a valid PostgreSQL connection string.") from None
    try:
        return psycopg.connect(dsn, autocommit=True, connect_timeout=_SECONDS_TO_CONNECT)
    except psycopg.Error as error:
        if _UNESCAPED_PASSWORD.search(dsn):
            raise UsageError(
                "cannot connect with --dsn. If its password has an @, a / or a ?, write those as %40, %2F and %3F."
            ) from None
        reason = " ".join(str(error).replace(password or "\0", "***").split())
        raise UsageError(f"cannot connect with --dsn: {reason}") from None


def _can_be_read_only(dsn: str) -> bool:
    """Returns whether a new connection with this DSN can be made read-only, and reaches a backend directly.

    A pooler that the user runs may refuse or drop the read-only setting. A pooler also reports a PID that is not the
    backend's, which is how one is detected here.
    """
    options = "-c default_transaction_read_only=on"
    try:
        with psycopg.connect(dsn, connect_timeout=_SECONDS_TO_CONNECT, options=options) as connection:
            answer = connection.execute("select current_setting('transaction_read_only'), pg_backend_pid()").fetchone()
            return answer == ("on", connection.info.backend_pid)
    except psycopg.Error:
        return False


def _login_of(connection: psycopg.Connection[Any]) -> Login:
    info, given = connection.info, connection.info.get_parameters()
    sslmode = "disable"
    if connection.pgconn.ssl_in_use:
        sslmode = given["sslmode"] if given.get("sslmode", "").startswith("verify") else "require"
    root = given.get("sslrootcert", os.path.expanduser("~/.postgresql/root.crt"))
    root = root if sslmode.startswith("verify") and os.path.exists(root) else ""
    return Login(info.host, info.port, info.user, info.dbname, info.password, sslmode, root, info.hostaddr)
