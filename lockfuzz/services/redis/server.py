"""Runs a throwaway Redis or Valkey server, and keeps lockfuzz's own connection to it."""

import re
import secrets
import shutil
import signal
import socket
from typing import Any

from lockfuzz.data.errors import UsageError
from lockfuzz.services.process import ServerProcess, wait_until
from lockfuzz.services.redis.protocol import packed, read_reply
from lockfuzz.services.timekeeper import ServerClock
from lockfuzz.world.host import Host

MISSING = "Redis is not installed. Install redis-server or valkey-server (Debian: apt install redis-server)."
_SECONDS_TO_ANSWER = 120
_KEYS_AT_A_TIME = 1000
_CLOSE_ENOUGH = 5 * 10**6  # Nanoseconds between the server's time and the workers'.


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class RedisServer(ServerProcess):
    def __init__(self, folder: str, host: Host, clock: ServerClock) -> None:
        program = find_server()
        if program is None:
            raise UsageError(MISSING)
        super().__init__(folder, host, program, may_be_root=True)
        self.password = secrets.token_hex(16)
        self._clock = clock
        self._own = socket.socket(socket.AF_UNIX)
        self._replies = self._own.makefile("rb")

    def start(self) -> None:
        # The settings go in a file because any user could read the password on a command line. The long
        # `lua-time-limit` keeps the server from answering BUSY while a slow script runs.
        settings = f'port 0\nunixsocket "{self.home}/socket"\nsave ""\nhz 1\nlua-time-limit 600000\n'
        with open(f"{self.home}/settings", "w") as file:
            file.write(f"{settings}requirepass {self.password}\n")
        self._launch(self.program, file.name, clock=None if self.host.denial else self._clock)
        wait_until(self.host, self._connects, "Redis to start")
        self._own.settimeout(_SECONDS_TO_ANSWER)
        self.ask("AUTH", self.password)

    def stop(self, number: int = signal.SIGQUIT) -> None:
        self._replies.close()
        self._own.close()
        super().stop(number)  # SIGQUIT does not wait for a running script to end.

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"{self.home}/socket")
        return connection

    def ask(self, *words: bytes | str | int) -> Any:
        return self.ask_each([packed(*words)])[0]

    def finish_what_it_was_sent(self) -> None:
        """Redis has one thread, so by its reply to a second PING it has answered all that arrived before the first."""
        for _ in range(2):
            self.ask("PING")

    def set_time(self, moment: int) -> None:
        """`moment` is in nanoseconds since 1970. Valkey extrapolates, so after a jump it is polled until it agrees."""
        has_jumped = abs(moment - self._clock.get()) > _CLOSE_ENOUGH
        self._clock.set(moment)
        if has_jumped and not self.host.denial:
            wait_until(
                self.host, lambda: abs(self._time() - moment) <= _CLOSE_ENOUGH, "Redis to take the workers' time"
            )

    def expire_keys(self) -> None:
        """Scans all keys, since Redis's own expiry runs in real time, too late for a worker that listens for it."""
        for number in self.databases():
            self.ask("SELECT", number)
            cursor = None
            while cursor != b"0":
                cursor = self.ask("SCAN", cursor or 0, "COUNT", _KEYS_AT_A_TIME)[0]
        self.ask("SELECT", 0)

    def count_changes(self) -> int:
        found = re.search(rb"rdb_changes_since_last_save:(\d+)", self.ask("INFO", "persistence"))
        return int(found[1]) if found else 0

    def databases(self) -> list[bytes]:
        """Returns the numbers of the databases that have keys."""
        return re.findall(rb"db(\d+):", self.ask("INFO", "keyspace"))

    def ask_each(self, commands: list[bytes]) -> list[Any]:
        self._own.sendall(b"".join(commands))
        return [read_reply(self._replies) for _ in commands]

    def _time(self) -> int:
        seconds, microseconds = map(int, self.ask("TIME"))
        return (seconds * 10**6 + microseconds) * 1000

    def _connects(self) -> bool:
        self._check_alive()
        return not self._own.connect_ex(f"{self.home}/socket")
