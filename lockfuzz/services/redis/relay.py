"""Relays the workers' connections to Redis, and can cut, stall or lose their traffic.

Each request has been answered, or is known to be blocked in the server, before the relay takes the next one.
"""

import select
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from lockfuzz.data.exchange import Answer
from lockfuzz.data.history import LOST_REPLY, LOST_REQUEST
from lockfuzz.services.redis.commands import Commands
from lockfuzz.services.redis.protocol import gist_of
from lockfuzz.services.redis.server import RedisServer
from lockfuzz.services.relay import Relay, receive, send_some

_MAY_BLOCK = (b"BL", b"BR", b"BZ", b"XREAD", b"WAIT")  # Prefixes of commands, such as BLPOP.
_SECONDS_FOR_A_PLAIN_ANSWER = 0.1


@dataclass(eq=False)
class Connection:
    worker: str
    client: socket.socket
    server: socket.socket
    is_stalled: bool
    to_server: bytearray = field(default_factory=bytearray)
    to_client: bytearray = field(default_factory=bytearray)
    unread: bytearray = field(default_factory=bytearray)  # The start of a command that the server has in part.
    is_hung_up: bool = False  # By either side.
    is_unanswered: bool = False
    loses_its_reply: bool = False

    def readable(self) -> list[socket.socket]:
        return [] if self.is_hung_up else [self.client, self.server]

    def answer(self) -> bool:
        """Sends the server's reply to the worker, unless a fault holds it back. Returns whether any was sent."""
        return not (self.is_stalled or self.loses_its_reply) and send_some(self.client, self.to_client)

    def close(self) -> None:
        self.client.close()
        self.server.close()


class RedisRelay(Relay[Connection]):
    def __init__(self, server: RedisServer) -> None:
        super().__init__()
        self._server = server
        self.commands = Commands(server)
        self.spoiled: dict[str, str] = {}  # LOST_REQUEST or LOST_REPLY, for a worker's next request.
        self.on_reply: dict[str, Callable[[Answer], None]] = {}
        self.stalled: set[str] = set()
        self.heard: dict[str, None] = {}  # The workers that have sent a request since the server was last emptied.

    def reset(self) -> None:
        super().reset()
        for kept in (self.commands, self.spoiled, self.on_reply, self.stalled, self.heard):
            kept.clear()

    def _open(self, worker: str, client: socket.socket) -> Connection:
        link = Connection(worker, client, self._server.connect(), is_stalled=worker in self.stalled)
        self._server.finish_what_it_was_sent()
        return link

    def _carry(self, ready: list[int]) -> None:
        has_sent = False
        for link in list(self.links):
            for end, buffer in ((link.client, link.to_server), (link.server, link.to_client)):
                if not link.is_hung_up and end.fileno() in ready and (data := receive(end)) is not None:
                    buffer += data
                    link.is_hung_up = not data
            has_sent |= self.flow(link)
        if has_sent:
            self._server.finish_what_it_was_sent()

    def flow(self, link: Connection) -> bool:
        """Passes on a connection's buffered bytes, and any hang-up. Returns whether the server has new work to do."""
        if link.is_stalled:
            return False
        if link.to_client:
            if link.is_unanswered and link.worker in self.on_reply:
                self.on_reply.pop(link.worker)(gist_of(link.to_client))
            link.is_unanswered = False
            link.is_hung_up |= link.loses_its_reply
            link.answer()
        has_sent = bool(link.to_server) and self._pass_request(link)
        if link.is_hung_up:
            self.cut(link)
        return has_sent or link.is_hung_up

    def cut(self, link: Connection) -> None:
        self.links.remove(link)
        link.close()

    def tell_the_time(self) -> None:
        if self.clock:
            self._server.set_time(self.clock.read())

    def _pass_request(self, link: Connection) -> bool:
        """Sends a worker's bytes to the server, unless a fault loses them. Returns whether it may still be at work."""
        how = self.spoiled.pop(link.worker, "")
        if how == LOST_REQUEST:
            link.is_hung_up = True
            return False
        link.is_unanswered = True
        link.loses_its_reply |= how == LOST_REPLY
        self.heard[link.worker] = None
        self.tell_the_time()
        link.unread += link.to_server
        commands = self.commands.take(link.unread, is_preparing=self.clock is None)
        is_plain = len(commands) == 1 and not link.unread and not commands[0][0].upper().startswith(_MAY_BLOCK)
        is_alone = is_plain and not self.commands.has_listeners and sum(each.is_unanswered for each in self.links) == 1
        send_some(link.server, link.to_server)  # This socket blocks, so it takes everything.
        # After a lone command that cannot block, the server sends nothing but its reply. Waiting for that is quicker
        # than the general way to tell that the server has finished, which takes two PINGs.
        return not (is_alone and select.select([link.server], [], [], _SECONDS_FOR_A_PLAIN_ANSWER)[0])
