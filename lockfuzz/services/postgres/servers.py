"""A throwaway PostgreSQL cluster, and a PgBouncer. Each listens on a Unix socket only, and dies with us."""

import ctypes
import glob
import os
import pwd
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import psycopg

from lockfuzz.data.errors import UsageError
from lockfuzz.services.postgres.relay import PORT, Login
from lockfuzz.worker.pidfd import open_process, send_signal
from lockfuzz.world.host import Host
from lockfuzz.world.kernel.ptrace import libc

_SET_PDEATHSIG = 1
_SECONDS_TO_ANSWER, _SECONDS_TO_MAKE_A_CLUSTER = 30, 300
SECONDS_BETWEEN_LOOKS = 0.002  # sooner takes the core from the server; later delays every step that waits
_SETTINGS = (
    "listen_addresses=",
    "fsync=off",
    "autovacuum=off",
    "shared_buffers=8MB",
    "dynamic_shared_memory_type=mmap",
)


def find_program(name: str) -> str | None:
    """On PATH, or where Debian puts it."""
    versions = sorted(
        glob.glob("/usr/lib/postgresql/*/bin"), key=lambda path: path.split("/")[4].zfill(4), reverse=True
    )
    return shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *versions, "/usr/sbin"]))


def missing_program(name: str) -> str:
    package, alternative = (
        ("pgbouncer", "") if name == "pgbouncer" else ("postgresql", ", or use your own server with --dsn")
    )
    return f"{name} is not installed. Install it (Debian: apt install {package}){alternative}."


def wait_until(host: Host, is_so: Callable[[], object], what: str) -> None:
    """For states of a server that it has no way to announce."""
    give_up = time.monotonic() + _SECONDS_TO_ANSWER
    while not is_so():
        if time.monotonic() > give_up:
            raise TimeoutError(f"waited {_SECONDS_TO_ANSWER} s for {what}")
        host.wait([], SECONDS_BETWEEN_LOOKS)


class _Server:
    dsn: str

    def __init__(self, folder: str, host: Host, program: str) -> None:
        path = find_program(program)
        if path is None:
            raise UsageError(missing_program(program))
        self.program = os.path.realpath(path)
        self.host = host
        self.home = f"{folder}/{program}"
        self.connection: psycopg.Connection[Any] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._ended = -1
        os.mkdir(self.home, 0o700)
        self._as_user: dict[str, Any] = {}
        if os.geteuid() == 0:  # neither server will run as root
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chmod(folder, 0o711)
            os.chown(self.home, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        raise NotImplementedError

    def stop(self, number: int = signal.SIGQUIT) -> None:
        if self.connection:
            self.connection.close()
        if self._process:
            with suppress(ProcessLookupError):
                send_signal(self._ended, number)
            self._reap()

    def _launch(self, *command: str) -> None:
        def tie_to_us() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # a shell's background job inherits it ignored
            libc.prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGQUIT))

        with open(f"{self.home}/log", "wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.home,
                env={"PATH": os.defpath, "LC_ALL": "C"},
                preexec_fn=tie_to_us,
                **self._as_user,
            )
        self._ended = open_process(self._process.pid)
        self.host.spared.add(self._process.pid)

    def _reap(self) -> int:
        assert self._process
        select.select([self._ended], [], [])
        os.close(self._ended)
        self.host.spared.discard(self._process.pid)
        process, self._process = self._process, None
        return process.wait()

    def _connects(self) -> bool:
        if select.select([self._ended], [], [], 0)[0]:
            raise self._failure()
        with suppress(psycopg.OperationalError):
            self.connection = psycopg.connect(self.dsn, autocommit=True)
            return True
        return False

    def _failure(self) -> UsageError:
        with open(f"{self.home}/log", errors="replace") as log:
            return UsageError(f"{os.path.basename(self.program)} did not start: {log.read()[-600:].strip()}")


class Cluster(_Server):
    def __init__(self, folder: str, host: Host) -> None:
        super().__init__(folder, host, "initdb")
        self.dsn = f"host='{self.home}' port={PORT} user=lockfuzz dbname=postgres"

    def start(self, *settings: str) -> None:
        data = f"{self.home}/data"
        if not os.path.exists(data):
            self._launch(self.program, "--no-sync", "--auth=trust", "--username=lockfuzz", "--encoding=UTF8", data)
            self.host.wait([self._ended], _SECONDS_TO_MAKE_A_CLUSTER)
            if self._reap():
                raise self._failure()
        postgres = os.path.join(os.path.dirname(self.program), "postgres")
        self._launch(
            postgres, "-D", data, "-k", self.home, "-p", str(PORT), *(f"--{each}" for each in _SETTINGS), *settings
        )
        wait_until(self.host, self._connects, "PostgreSQL to start")

    def restart(self) -> None:
        self.stop(signal.SIGINT)
        self.start()


class Pooler(_Server):
    def __init__(self, folder: str, host: Host, server: Login) -> None:
        super().__init__(folder, host, "pgbouncer")
        self.server = server
        self.dsn = f"host='{self.home}' port={PORT} user=lockfuzz dbname=pgbouncer"
        self.login = Login(self.home, PORT, server.user, "pooled")

    def start(self) -> None:
        server = self.server
        fields = {
            "host": server.host,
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
        servers = self._console("SHOW SERVERS")
        column = next(n for n in range(servers.nfields) if servers.fname(n) == b"remote_pid")
        return [int(servers.get_value(row, column) or 0) for row in range(servers.ntuples)]

    def drop_connections(self) -> None:
        self._console("KILL pooled")
        self._console("RESUME pooled")

    def _console(self, command: str) -> psycopg.pq.abc.PGresult:
        assert self.connection
        return self.connection.pgconn.exec_(command.encode())
