"""Carries the bytes of one connection between a worker and PostgreSQL, once the worker has given the password."""

import secrets
import socket
from contextlib import suppress

from lockfuzz.data.history import LOST_REQUEST
from lockfuzz.services.postgres.conversation import PROTOCOL_3, Conversation, packed
from lockfuzz.services.postgres.login import SSL_REQUEST
from lockfuzz.services.relay import receive, send_some

_GSS_REQUEST = (8).to_bytes(4) + (80877104).to_bytes(4)
_CANCEL_REQUEST = (80877102).to_bytes(4)
_ASKS_FOR_CLEAR_TEXT = 3


def _take(buffer: bytearray, header: int) -> bytes:
    """Removes one whole message from the front of the buffer and returns it, or returns no bytes if there is none.

    `header` is the number of bytes before the length field: 1 for a type byte, or 0 for a startup message.
    """
    size = header + max(4, int.from_bytes(buffer[header : header + 4]))
    if len(buffer) < size:
        return b""
    message = bytes(buffer[:size])
    del buffer[:size]
    return message


class Session:
    def __init__(
        self, worker: str, client: socket.socket, server: socket.socket, talk: Conversation, password: str
    ) -> None:
        self.worker = worker
        self.client: socket.socket | None = client
        self.server: socket.socket | None = server
        self.talk = talk
        self._password = password
        self._login = b""  # The client's startup message, which is held back until it has given the password.
        self.database = ""  # Empty until then.
        self.is_stalled = False
        self.is_blocked = False  # Whether its backend is known to wait for a lock or in pg_sleep.
        self.spoiled = ""  # LOST_REQUEST or LOST_REPLY, for the client's next request.
        self._loses_its_reply = self._client_has_gone = False
        self._from_client, self._from_server = bytearray(), bytearray()
        self._to_client, self._to_server = bytearray(), bytearray()

    @property
    def awaits_server(self) -> bool:
        """Whether the session is waiting for the server to read a request, answer one, or close the connection."""
        return self.server is not None and (self.talk.is_ending or self.talk.owed.is_due or bool(self._to_server))

    def readable(self) -> list[socket.socket]:
        return [end for end in (None if self._client_has_gone else self.client, self.server) if end]

    def receive(self, end: socket.socket) -> None:
        if (data := receive(end)) is None:
            return
        if end is self.client:
            self._from_client += data
            self._client_has_gone = not data
        elif data:
            self._from_server += data
            while message := _take(self._from_server, 1):
                self._to_client += self.talk.from_server(message)
        else:
            end.close()
            self.server = None
        self.flow()

    def flow(self) -> bool:
        """Passes on the buffered bytes in both directions, and any hang-up. Returns whether anything was sent."""
        if self.is_stalled:
            return False
        if self._from_client and self.spoiled:
            how, self.spoiled, self._loses_its_reply = self.spoiled, "", True
            if how == LOST_REQUEST:
                self.cut()
        # A client's messages have a type byte only after its startup message.
        while message := _take(self._from_client, int(self.talk.has_started or bool(self._login))):
            if self.talk.has_started or (message := self._authenticate(message)):
                self._pass_on(message)
        # Without a Flush after an Execute, the server would not say when a statement in a pipeline has ended.
        if self.talk.last_kind == b"E":
            self._pass_on(packed(b"H", b""))
        has_sent = send_some(self.server, self._to_server)
        if self._loses_its_reply or not self.client:
            self._to_client.clear()
        if self._loses_its_reply and not self.awaits_server:
            self.cut()
        has_sent |= send_some(self.client, self._to_client)
        if (self._client_has_gone and not self._to_server) or (self.server is None and not self._to_client):
            self.cut()
        return has_sent

    def cut(self) -> None:
        """The client learns of a cut at once. Its lock lasts until the server has noticed, and closes its own end."""
        self.is_stalled = False
        self._from_client.clear()
        self._to_server.clear()
        if self.client:
            self.client.close()
            self.client = None
            self.talk.is_ending = True
            if self.server:
                with suppress(OSError):
                    socket.socket.shutdown(self.server, socket.SHUT_WR)  # Beneath any TLS.

    def close(self) -> None:
        self.cut()
        if self.server:
            self.server.close()
            self.server = None

    def time_out(self) -> None:
        """Makes the server itself end the session for being idle, by setting its idle timeouts to one millisecond."""
        self.talk.hides_answer = self.talk.is_ending = True
        settings = b"set idle_session_timeout = 1; set idle_in_transaction_session_timeout = 1\0"
        self._to_server += packed(b"Q", settings)
        send_some(self.server, self._to_server)

    def _authenticate(self, message: bytes) -> bytes:
        """Handles a message from a client that has not logged in yet, and returns what the server is to get."""
        if self._login:
            if secrets.compare_digest(message, packed(b"p", self._password.encode() + b"\0")):
                words = self._login[8:].decode(errors="replace").split("\0")
                parameters = dict(zip(words[::2], words[1::2], strict=False))
                self.database = parameters.get("database") or parameters.get("user", "")
                return self._login
            self.cut()
        elif message in (SSL_REQUEST, _GSS_REQUEST):  # The relay declines encryption on loopback.
            self._to_client += b"N"
        elif message[4:6] == PROTOCOL_3:
            self._login = message
            self._to_client += packed(b"R", _ASKS_FOR_CLEAR_TEXT.to_bytes(4))
        elif message[4:8] == _CANCEL_REQUEST:  # A cancel request needs no password, since it has a secret key.
            return message
        else:
            self.cut()
        return b""

    def _pass_on(self, message: bytes) -> None:
        message = self.talk.from_client(message)
        if self.server:
            self._to_server += message
