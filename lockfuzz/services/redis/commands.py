"""Says what the commands that workers send to Redis mean."""

import re

from lockfuzz.data.history import BlindSpot
from lockfuzz.data.words import shortened
from lockfuzz.services.redis.protocol import Garbled, first_command
from lockfuzz.services.redis.server import RedisServer
from lockfuzz.world.service import ServerRequest

_PRIVATE = frozenset(("AUTH", "HELLO", "CLIENT", "SELECT", "PING", "MULTI", "COMMAND"))
_READS = frozenset(
    ("GET", "MGET", "EXISTS", "TTL", "PTTL", "TIME", "HGET", "HGETALL", "HEXISTS", "LINDEX", "LLEN", "LRANGE", "SCARD")
) | {"SMEMBERS", "SISMEMBER", "ZCARD", "ZRANGE", "ZRANK", "ZSCORE", "KEYS", "WATCH", "UNWATCH"}
_LISTENS = re.compile(r"(?i)[PS]?SUBSCRIBE\b|CLIENT TRACKING\b|MONITOR\b")
_HAS_NO_KEY = re.compile(
    r"SCRIPT|FUNCTION|CONFIG|INFO|ECHO|KEYS|SCAN|WAIT|FLUSH\w+|S?PUBLISH|[PS]?(UN)?SUBSCRIBE|XREAD\w*"
)
_MAY_NAME_A_COMMAND = re.compile(rb"[A-Z_]{3,24}")
_GARBLED = BlindSpot("bytes to Redis that are no command that lockfuzz can read", outlasts=True)
_SHOWN_OF_GARBLED_BYTES = 60


class Commands:
    def __init__(self, server: RedisServer) -> None:
        self._server = server
        self._known: dict[bytes, bool] = {}
        self.scripts: list[bytes] = []  # The Lua scripts that the target's `prepare` has sent.
        self.has_listeners = False  # Whether the server may send a client messages that it has not asked for.

    def clear(self) -> None:
        self.scripts, self.has_listeners = [], False

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        """A command may be sent in pieces, so bytes that begin none are taken to be the rest of an earlier one."""
        try:
            words, length = first_command(sent)
        except Garbled:
            return None
        if not sent.startswith(b"*") and not (words and self._is_a_command(words[0].upper())):
            return None
        command, *rest = map(self._as_text, words or [b""])
        command = command.upper()
        text = " ".join([command, *rest])
        length = length if length < len(sent) else 0
        return ServerRequest(command, text, length, command in _PRIVATE, _subject(command, rest), command in _READS)

    def take(self, unread: bytearray, *, is_preparing: bool) -> list[list[bytes]]:
        """Removes the whole commands from the front of `unread`, notes what they set up, and returns them."""
        commands = []
        try:
            while True:
                words, length = first_command(unread)
                if not length:
                    break
                if words:
                    commands.append(words)
                del unread[:length]
        except Garbled:
            self._server.host.blind_spots.note(_GARBLED, shortened(self._as_text(unread), _SHOWN_OF_GARBLED_BYTES))
            unread.clear()
        for words in commands:
            self.has_listeners |= _LISTENS.match(b" ".join(words[:2]).decode(errors="replace")) is not None
            if is_preparing:
                self.scripts += _scripts_in(words)
        return commands

    def _is_a_command(self, word: bytes) -> bool:
        if word not in self._known and _MAY_NAME_A_COMMAND.fullmatch(word):
            self._known[word] = bool(self._server.ask("COMMAND", "INFO", word)[0])
        return self._known.get(word, False)

    def _as_text(self, sent: bytes | bytearray) -> str:
        return " ".join(self._server.host.shareable(sent.decode(errors="replace")).split())


def _subject(command: str, arguments: list[str]) -> str:
    if command.startswith(("EVAL", "FCALL")):  # The script and the number of keys come before the keys.
        keys = arguments[2:3] if arguments[1:2] != ["0"] else []
    else:
        keys = [] if command in _PRIVATE or _HAS_NO_KEY.fullmatch(command) else arguments[:1]
    return f'the key "{keys[0]}"' if keys else ""


def _scripts_in(words: list[bytes]) -> list[bytes]:
    if words[0].upper() == b"EVAL":
        return words[1:2]
    return words[2:3] if [word.upper() for word in words[:2]] == [b"SCRIPT", b"LOAD"] else []
