"""Relays the workers' connections to Redis, and implements `Service` for it.

Each request has been answered, or is known to be blocked in the server, before the relay takes the next one.
"""

import re
import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from lockfuzz.data.exchange import Answer
from lockfuzz.data.history import LOST_REPLY, LOST_REQUEST, BlindSpot
from lockfuzz.data.target import Medium
from lockfuzz.data.words import shortened
from lockfuzz.services.redis.protocol import Garbled, first_command, gist_of
from lockfuzz.services.redis.server import RedisServer
from lockfuzz.services.sending import do_not_linger, listen_on_loopback, send_some, take_connection
from lockfuzz.world.clock import SECOND, Clock
from lockfuzz.world.service import ResumeStatement, ServerRequest

# These commands concern only the connection that sends them.
_PRIVATE = frozenset(("AUTH", "HELLO", "CLIENT", "SELECT", "PING", "MULTI", "COMMAND"))
_READS = frozenset(
    ("GET", "MGET", "EXISTS", "TTL", "PTTL", "TIME", "HGET", "HGETALL", "HEXISTS", "LINDEX", "LLEN", "LRANGE", "SCARD")
) | {"SMEMBERS", "SISMEMBER", "ZCARD", "ZRANGE", "ZRANK", "ZSCORE", "KEYS", "WATCH", "UNWATCH"}
# After one of these commands, the server may send a client messages that it has not asked for.
_LISTENS = re.compile(r"(?i)[PS]?SUBSCRIBE\b|CLIENT TRACKING\b|MONITOR\b")
_HAS_NO_KEY = re.compile(
    r"SCRIPT|FUNCTION|CONFIG|INFO|ECHO|KEYS|SCAN|WAIT|FLUSH\w+|S?PUBLISH|[PS]?(UN)?SUBSCRIBE|XREAD\w*"
)
_MAY_NAME_A_COMMAND = re.compile(rb"[A-Za-z_]{3,24}")
_GARBLED = BlindSpot("bytes to Redis that are no command that lockfuzz can read", outlasts=True)
# Commands whose names start with these prefixes may block in the server, as BLPOP does.
_MAY_NOT_ANSWER = (b"BL", b"BR", b"BZ", b"XREAD", b"WAIT")
_SECONDS_FOR_A_PLAIN_ANSWER = 0.1
_SHOWN_OF_GARBLED_BYTES = 60
_FINEST_TIME = SECOND // 1000  # Redis measures time in milliseconds, so a smaller step has no effect.


@dataclass(eq=False)
class Link:
    """One connection of a worker: the relay's sockets to the worker and to the server, and the bytes in transit."""

    worker: str
    client: socket.socket
    server: socket.socket
    to_server: bytearray = field(default_factory=bytearray)
    to_client: bytearray = field(default_factory=bytearray)
    # This is the start of an incomplete command. The server has received these bytes, and the relay keeps them to parse
    # the command once the rest arrives.
    unread: bytearray = field(default_factory=bytearray)
    is_hung_up: bool = False  # This is true once either the worker or the server has closed the connection.
    is_stalled: bool = False
    is_unanswered: bool = False
    loses_its_reply: bool = False


class RedisRelay:
    """Passes the workers' traffic to a throwaway Redis, and can cut, stall or lose that traffic."""

    def __init__(self, server: RedisServer, medium: Medium) -> None:
        self.medium = medium
        self._server = server
        self._clock: Clock | None = None
        self._listener = listen_on_loopback()
        self._port = self._listener.getsockname()[1]
        self._links: list[Link] = []
        self._expected: deque[str] = deque()  # These workers are connecting, in the order of their connections.
        # This maps a worker to LOST_REQUEST if its next request is to be dropped, or to LOST_REPLY if the reply is.
        self._spoiled: dict[str, str] = {}
        self._stalled: set[str] = set()
        # These workers have lost their Redis keys because the server was restarted. `observe` reports and clears them.
        self._lost: tuple[str, ...] = ()
        self._workers: dict[str, None] = {}
        # These workers have sent a request since the schedule began, or since a restart last emptied the server.
        self._heard: dict[str, None] = {}
        self._scripts: list[bytes] = []  # These are the Lua scripts that the target's `prepare` has sent.
        self._has_listeners = False
        self._on_reply: dict[str, Callable[[Answer], None]] = {}
        self._waiters_time = 0  # This is the virtual time at which blocked clients last had their timeouts checked.

    def close(self) -> None:
        self.reset()
        self._listener.close()

    @property
    def address(self) -> str:
        return f"redis://:{self._server.password}@127.0.0.1:{self._port}/0"

    @property
    def environment(self) -> dict[str, str]:
        return {}

    @property
    def has_waiters(self) -> bool:
        return self._has_listeners or any(link.is_unanswered for link in self._links)

    def is_at(self, socket_name: str) -> bool:
        return socket_name == f"port {self._port}"

    def without_secrets(self, text: str) -> str:
        return text.replace(self._server.password, "***").replace(f":{self._port}", ":PORT")

    def before_preparing(self) -> None:
        pass

    def remember(self) -> None:
        self._drain()
        self._server.remember(self._scripts)
        self.reset()

    def begin(self, clock: Clock) -> None:
        self._clock, self._waiters_time = clock, 0
        self._server.set_time(clock.at(0, clock.now))
        self._server.restore()

    def reset(self) -> None:
        while select.select([self._listener], [], [], 0)[0]:
            self._listener.accept()[0].close()
        for link in list(self._links):
            do_not_linger(link.client)
            self._cut(link)
        for kept in (
            self._expected,
            self._spoiled,
            self._stalled,
            self._workers,
            self._heard,
            self._scripts,
            self._on_reply,
        ):
            kept.clear()
        self._lost, self._has_listeners, self._clock = (), False, None

    def expect(self, worker: str) -> None:
        self._expected.append(worker)
        self._workers[worker] = None

    def descriptors(self) -> list[int]:
        ends = (end for link in self._links if not link.is_hung_up for end in (link.client, link.server))
        return [self._listener.fileno(), *(end.fileno() for end in ends)]

    def pump(self, ready: list[int]) -> None:
        has_sent = False
        for link in list(self._links):
            for end, buffer in ((link.client, link.to_server), (link.server, link.to_client)):
                if not link.is_hung_up and end.fileno() in ready:
                    data = _receive(end)
                    buffer += data
                    link.is_hung_up = not data
            has_sent |= self._flow(link)
        if self._listener.fileno() in ready:
            self._accept()
            has_sent = True
        if has_sent:
            self._server.finish_what_it_was_sent()

    def catch_up(self) -> None:
        if self._clock and self.has_waiters and self._clock.now - self._waiters_time >= _FINEST_TIME:
            self._waiters_time = self._clock.now
            self._set_the_servers_time()
            self._server.expire_keys()
            self._server.finish_what_it_was_sent()

    def busy(self) -> bool:
        has_pumped = self._drain()
        answered = [self._answer(link) for link in self._links]
        return any(answered) or has_pumped

    def revision(self) -> int:
        self._drain()
        return self._server.count_changes()

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        """Returns the request that these bytes from a worker begin, or None if they begin no command.

        A command may be sent in pieces, so bytes that do not begin a command are taken to be the rest of an earlier
        one.
        """
        try:
            words, length = first_command(sent)
        except Garbled:
            return None
        if not sent.startswith(b"*") and not (words and self._is_a_command(words[0])):
            return None
        words = words or [b""]
        command, *rest = map(self._as_text, words)
        command = command.upper()
        text = " ".join([command, *rest])
        length = length if length < len(sent) else 0
        return ServerRequest(command, text, length, command in _PRIVATE, _subject(command, rest), command in _READS)

    def follow_stores(self, worker: str, pause_at: int, on_store: Callable[[ResumeStatement | None], None]) -> None:
        """Does nothing, because Redis runs each command and script atomically and so cannot be paused inside one."""

    def listen(self, worker: str, on_reply: Callable[[Answer], None]) -> None:
        self._on_reply[worker] = on_reply

    def lose_next_message(self, worker: str, how: str) -> None:
        self._drain()
        self._spoiled[worker] = how

    def observe(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        lost, self._lost = self._lost, ()
        return lost, tuple(self._heard)

    def disrupt(self, how: str, worker: str) -> bool:
        own = [link for link in self._links if worker in ("", link.worker)]
        if how not in ("cut", "stall", "flow", "restart") or not (own or how in ("flow", "restart")):
            return False
        if how == "stall":
            self._stalled.add(worker)
        else:
            self._stalled.discard(worker)
        for link in own:
            link.is_stalled = how == "stall"
            if how in ("cut", "restart"):
                self._cut(link)
            else:
                self._flow(link)
        if how == "restart":
            self._server.empty()
            self._lost, self._heard = tuple(self._workers), {}
        self._server.finish_what_it_was_sent()
        return True

    def _drain(self) -> bool:
        """Relays traffic until no socket is readable. Returns whether there was any traffic."""
        has_pumped = False
        while ready := select.select(self.descriptors(), [], [], 0)[0]:
            self.pump(ready)
            has_pumped = True
        return has_pumped

    def _accept(self) -> None:
        client = take_connection(self._listener)
        worker = self._expected.popleft() if self._expected else ""
        self._links.append(Link(worker, client, self._server.connect(), is_stalled=worker in self._stalled))

    def _flow(self, link: Link) -> bool:
        """Passes on a connection's buffered bytes, and any hang-up. Returns whether the server has new work to do."""
        if link.is_stalled:
            return False
        if link.to_client:
            if link.is_unanswered and link.worker in self._on_reply:
                self._on_reply.pop(link.worker)(gist_of(link.to_client))
            link.is_unanswered = False
            link.is_hung_up |= link.loses_its_reply
            self._answer(link)
        has_sent = bool(link.to_server) and self._pass_request(link)
        if link.is_hung_up:
            self._cut(link)
        return has_sent or link.is_hung_up

    def _answer(self, link: Link) -> bool:
        """Sends the server's buffered reply to the worker, unless a fault holds it back.

        Returns whether any was sent.
        """
        is_held_back = link.is_stalled or link.loses_its_reply
        return not is_held_back and send_some(link.client, link.to_client)

    def _pass_request(self, link: Link) -> bool:
        """Sends a worker's buffered bytes to the server, unless a fault loses them.

        Returns whether the server may still be working on the request.
        """
        how = self._spoiled.pop(link.worker, "")
        if how == LOST_REQUEST:
            link.is_hung_up = True
            return False
        link.is_unanswered, link.loses_its_reply = True, link.loses_its_reply or how == LOST_REPLY
        self._heard[link.worker] = None
        self._set_the_servers_time()
        commands = self._read_commands(link)
        is_plain = len(commands) == 1 and not link.unread and not commands[0][0].upper().startswith(_MAY_NOT_ANSWER)
        is_alone = is_plain and not self._has_listeners and sum(each.is_unanswered for each in self._links) == 1
        _send(link.server, link.to_server)
        # If this is a single non-blocking command, no other request is unanswered and no client listens for messages,
        # then the server will send nothing but this command's reply. Waiting for that reply is quicker than the general
        # way to tell that the server has finished, which takes two PINGs.
        return not (is_alone and select.select([link.server], [], [], _SECONDS_FOR_A_PLAIN_ANSWER)[0])

    def _read_commands(self, link: Link) -> list[list[bytes]]:
        """Returns the commands that are completed by the bytes about to be sent to the server.

        It also notes whether a client starts to listen for messages, and which scripts `prepare` sends.
        """
        link.unread += link.to_server
        commands = []
        try:
            while True:
                words, length = first_command(link.unread)
                if not length:
                    break
                if words:
                    commands.append(words)
                del link.unread[:length]
        except Garbled:
            self._server.host.blind_spots.note(_GARBLED, shortened(self._as_text(link.unread), _SHOWN_OF_GARBLED_BYTES))
            link.unread.clear()
        for words in commands:
            self._has_listeners |= _LISTENS.match(b" ".join(words[:2]).decode(errors="replace")) is not None
            if self._clock is None:
                self._scripts += _scripts_in(words)
        return commands

    def _as_text(self, sent: bytes | bytearray) -> str:
        return " ".join(self._server.host.shareable(sent.decode(errors="replace")).split())

    def _is_a_command(self, word: bytes) -> bool:
        return _MAY_NAME_A_COMMAND.fullmatch(word) is not None and self._server.knows(word.upper())

    def _set_the_servers_time(self) -> None:
        if self._clock:
            self._server.set_time(self._clock.read())

    def _cut(self, link: Link) -> None:
        self._links.remove(link)
        link.client.close()
        link.server.close()


def _subject(command: str, arguments: list[str]) -> str:
    """Returns the words for the first key that a command uses, or an empty string if it uses none."""
    if command.startswith(("EVAL", "FCALL")):  # The script and the number of keys come before the keys.
        keys = arguments[2:3] if arguments[1:2] != ["0"] else []
    else:
        keys = [] if command in _PRIVATE or _HAS_NO_KEY.fullmatch(command) else arguments[:1]
    return f'the key "{keys[0]}"' if keys else ""


def _receive(end: socket.socket) -> bytes:
    try:
        return end.recv(65536)
    except OSError:
        return b""


def _send(end: socket.socket, buffer: bytearray) -> None:
    with suppress(OSError):  # If the connection is broken, the next receive will report that.
        end.sendall(buffer)
    buffer.clear()


def _scripts_in(words: list[bytes]) -> list[bytes]:
    """Returns the Lua script of an EVAL or SCRIPT LOAD command as a list of one, and otherwise an empty list."""
    if words[0].upper() == b"EVAL":
        return words[1:2]
    return words[2:3] if [word.upper() for word in words[:2]] == [b"SCRIPT", b"LOAD"] else []
