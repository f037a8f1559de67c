"""Runs a throwaway PostgreSQL cluster, and a PgBouncer to put in front of a server."""

import glob
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import psycopg

from lockfuzz.data.errors import UsageError
from lockfuzz.services.postgres.login import PORT, Login
from lockfuzz.services.process import ServerProcess, wait_until
from lockfuzz.services.timekeeper import ServerClock
from lockfuzz.world.host import Host

_SECONDS_TO_MAKE_A_CLUSTER = 300
_OLDEST_VERSION = 12
_SETTINGS = (
    "listen_addresses=",
    "fsync=off",
    "autovacuum=off",
    "shared_buffers=8MB",
    # lockfuzz's triggers are in PL/pgSQL. Preloading it saves each new server process from loading it again.
    "shared_preload_libraries=plpgsql",
    "dynamic_shared_memory_type=mmap",
)
# lockfuzz's own sessions fire no ordinary triggers and check no foreign keys. They also override the settings, made
# by the target for a database, a role or the server, that would stop them or spoil the rows that they copy.
_OWN_OPTIONS = (
    "-c session_replication_role=replica -c default_transaction_read_only=off -c role=none"
    " -c extra_float_digits=3 -c datestyle=iso -c client_encoding=utf8"
)
_NO_TIMEOUTS = """
select set_config(name, '0', false) from pg_settings
where name ~ '^(idle_|statement|lock|transaction).*timeout' and context = 'user'"""


def find_program(name: str) -> str | None:
    """Looks on PATH, and then in the folders where Debian installs PostgreSQL."""
    versions = sorted(
        glob.glob("/usr/lib/postgresql/*/bin"), key=lambda path: path.split("/")[4].zfill(4), reverse=True
    )
    return shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *versions, "/usr/sbin"]))


def missing_program(name: str) -> str:
    if name == "pgbouncer":
        package, alternative = "pgbouncer", ""
    else:
        package, alternative = "postgresql", ", or use your own server with --dsn"
    return f"{name} is not installed. Install it (Debian: apt install {package}){alternative}."


class _PostgresProcess(ServerProcess):
    """A server process that speaks PostgreSQL's protocol, with lockfuzz's own connection to it."""

    dsn: str

    def __init__(self, folder: str, host: Host, program: str) -> None:
        path = find_program(program)
        if path is None:
            raise UsageError(missing_program(program))
        super().__init__(folder, host, os.path.realpath(path))
        self.connection: psycopg.Connection[Any] | None = None

    def stop(self, number: int = signal.SIGQUIT) -> None:
        if self.connection:
            self.connection.close()
        super().stop(number)

    def connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(self.dsn, autocommit=True)

    def _connects(self) -> bool:
        self._check_alive()
        with suppress(psycopg.OperationalError):
            self.connection = self.connect()
            return True
        return False


class Cluster(_PostgresProcess):
    """A throwaway PostgreSQL server, whose data folder is made by `initdb` at the first start."""

    def __init__(self, folder: str, host: Host, clock: ServerClock | None = None) -> None:
        super().__init__(folder, host, "initdb")
        self._clock = clock
        self._data, self._saved = f"{self.home}/data", f"{self.home}/saved"
        self.dsn = f"host='{self.home}' port={PORT} user=lockfuzz dbname=postgres"

    @property
    def settings_version(self) -> tuple[int, int]:
        """A value that changes with each ALTER SYSTEM, which replaces a file and uses no transaction ID."""
        status = os.stat(f"{self._data}/postgresql.auto.conf")
        return status.st_ino, status.st_mtime_ns

    def connect(self, database: str = "postgres") -> psycopg.Connection[Any]:
        connection = psycopg.connect(self.dsn, dbname=database, options=_OWN_OPTIONS, autocommit=True)
        connection.execute(_NO_TIMEOUTS)
        return connection

    def start(self, *settings: str) -> None:
        data = self._data
        if not os.path.exists(data):
            self._run(self.program, "--no-sync", "--auth=trust", "--username=lockfuzz", "--encoding=UTF8", data)
            version = Path(data, "PG_VERSION").read_text().strip()
            if float(version) < _OLDEST_VERSION:
                raise UsageError(
                    f"{self.program} is PostgreSQL {version}, and lockfuzz needs {_OLDEST_VERSION} or later."
                    " Put a later initdb first on PATH."
                )
        postgres = os.path.join(os.path.dirname(self.program), "postgres")
        options = "-D", data, "-k", self.home, "-p", str(PORT), *(f"--{each}" for each in _SETTINGS), *settings
        self._launch(postgres, *options, clock=self._clock)
        wait_until(self.host, self._connects, "PostgreSQL to start")

    def restart(self) -> None:
        self.stop(signal.SIGINT)
        self.start()

    def save(self) -> None:
        """Copies the data folder. The server is shut down first, because recovery would empty unlogged tables."""
        self.stop(signal.SIGINT)
        self._run("cp", "-a", self._data, self._saved)
        self.start()

    def restore(self) -> None:
        self.stop()
        shutil.rmtree(self._data)
        self._run("cp", "-a", self._saved, self._data)
        self.start()

    def _run(self, *command: str) -> None:
        """Runs a command to its end, as the server's user."""
        self._launch(*command)
        self.host.wait([self._ended], _SECONDS_TO_MAKE_A_CLUSTER)
        if self._reap():
            raise self._failure()


class Pooler(_PostgresProcess):
    """A throwaway PgBouncer in transaction mode, in front of the given server."""

    def __init__(self, folder: str, host: Host, server: Login) -> None:
        super().__init__(folder, host, "pgbouncer")
        self.server = server
        self.dsn = f"host='{self.home}' port={PORT} user=lockfuzz dbname=pgbouncer"
        self.login = Login(self.home, PORT, server.user, "pooled")

    def start(self) -> None:
        server = self.server
        fields = {
            "host": server.host if server.sslmode == "verify-full" else server.address or server.host,
            "port": server.port,
            "dbname": server.database,
            "user": server.user,
            "password": server.password,
        }
        listed = " ".join(
            "{}='{}'".format(name, str(value).replace("'", "''")) for name, value in fields.items() if value
        )
        settings = {
            "unix_socket_dir": self.home,
            "listen_port": PORT,
            "auth_type": "any",
            "pool_mode": "transaction",
            "server_tls_sslmode": server.sslmode,
            "ignore_startup_parameters": "extra_float_digits",
            **({"server_tls_ca_file": server.root_certificate} if server.root_certificate else {}),
        }
        with open(f"{self.home}/settings.ini", "w") as file:
            file.write(f"[databases]\npooled = {listed}\n[pgbouncer]\n")
            file.writelines(f"{name} = {value}\n" for name, value in settings.items())
        self._launch(self.program, "--quiet", file.name)
        wait_until(self.host, self._connects, "PgBouncer to start")

    def backends(self) -> list[int]:
        """Returns the PIDs of the PostgreSQL processes that PgBouncer is connected to, with 0 for an unknown PID."""
        servers = self._console("SHOW SERVERS")
        column = next(n for n in range(servers.nfields) if servers.fname(n) == b"remote_pid")
        return [int(servers.get_value(row, column) or 0) for row in range(servers.ntuples)]

    def drop_connections(self) -> None:
        self._console("KILL pooled")
        self._console("RESUME pooled")

    def _console(self, command: str) -> psycopg.pq.abc.PGresult:
        assert self.connection
        return self.connection.pgconn.exec_(command.encode())
