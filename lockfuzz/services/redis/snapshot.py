"""Saves what the target's `prepare` left in Redis, and restores it before each schedule."""

from contextlib import suppress

from lockfuzz.services.redis.protocol import Refusal, packed
from lockfuzz.services.redis.server import RedisServer


class RedisSnapshot:
    def __init__(self, server: RedisServer) -> None:
        self._server = server
        self._restoring: list[bytes] = []  # The commands that recreate what the target's `prepare` left in the server.
        self._emptying = [packed("FLUSHALL"), packed("SCRIPT", "FLUSH")]
        self._settings: dict[bytes, bytes] = {}
        self._users: dict[bytes, list[bytes]] = {}

    def remember(self, scripts: list[bytes]) -> None:
        """Notes all that `restore` is to recreate. Redis cannot list its scripts, so the caller passes them."""
        self._settings, self._users = self._read_settings(), self._read_users()
        self._restoring = [packed("SCRIPT", "LOAD", script) for script in scripts]
        with suppress(Refusal):  # Redis before 7.0 has no FUNCTION command.
            libraries = [packed("FUNCTION", "RESTORE", self._server.ask("FUNCTION", "DUMP"))]
            self._restoring += libraries if self._server.ask("FUNCTION", "LIST") else []
            self._emptying.append(packed("FUNCTION", "FLUSH"))
        for number in self._server.databases():
            self._server.ask("SELECT", number)
            self._restoring.append(packed("SELECT", number))
            for key in self._server.ask("KEYS", "*"):
                if value := self._server.ask("DUMP", key):
                    self._restoring.append(packed("RESTORE", key, max(0, self._server.ask("PTTL", key)), value))
            self._restoring.append(packed("SELECT", 0))
        self._server.ask("SELECT", 0)

    def empty(self) -> None:
        self._server.ask_each(self._emptying)

    def restore(self) -> None:
        if self._settings:
            for name, value in self._settings.items() - self._read_settings().items():
                self._server.ask("CONFIG", "SET", name, value)
            users = self._read_users()
            for name in users.keys() - self._users.keys():
                self._server.ask("ACL", "DELUSER", name)
            for name, rules in self._users.items():
                if users.get(name) != rules:
                    self._server.ask("ACL", "SETUSER", name, "reset", *rules)
        self._server.ask_each(self._emptying + self._restoring)

    def _read_settings(self) -> dict[bytes, bytes]:
        words = self._server.ask("CONFIG", "GET", "*")
        return dict(zip(words[::2], words[1::2], strict=True))

    def _read_users(self) -> dict[bytes, list[bytes]]:
        with suppress(Refusal):  # Redis before 6.0 has no ACL command.
            return {name: rules for _, name, *rules in map(bytes.split, self._server.ask("ACL", "LIST"))}
        return {}
