"""Relays one connection of a worker to PostgreSQL.

The relay follows the wire protocol just far enough to know whether the server still owes the client an answer.
"""

import re
import secrets
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from lockfuzz.data.exchange import Answer
from lockfuzz.data.history import LOST_REQUEST
from lockfuzz.services.postgres import stores
from lockfuzz.services.postgres.statements import gist_of
from lockfuzz.services.sending import send_some

PORT = 5432
_SSL_REQUEST, _GSS_REQUEST = ((8).to_bytes(4) + (80877103).to_bytes(4), (8).to_bytes(4) + (80877104).to_bytes(4))
# This maps each type of client message to the types of server message that complete the answer to it.
_ANSWERED_BY = {b"Q": b"Z", b"S": b"Z", b"F": b"Z", b"P": b"1", b"B": b"2", b"C": b"3", b"D": b"Tn", b"E": b"CIs"}
_FLUSHES = b"QSFHp"  # After a client message of one of these types, the server sends the answers that it owes.
_ENDS_A_COPY = b"cf"
_KNOWN_KINDS = b"QSFPBCDEHpXdcf"
# This marker is put in the queue of answers that the server has yet to send, to record where the client ended a COPY.
_END_OF_A_COPY = b""
# This matches the error codes with which the server ends a session for an idle or transaction timeout.
_TIMED_OUT = re.compile(rb"\0C(57P05|25P03|25P04)\0")
_TIMEOUT_OF_A_SESSION = re.compile(rb"(?i)idle_session_timeout|transaction_session_timeout|transaction_timeout")
_ASKS_FOR_A_PASSWORD = (3, 5, 10, 11)  # These authentication codes mean that the server waits for the client's reply.
_ASKS_FOR_CLEAR_TEXT = 3
_OFFERS_SASL = 10
_CANCEL_REQUEST = (80877102).to_bytes(4)
_PROTOCOL_3 = (3).to_bytes(2)
_READ_ONLY = b"default_transaction_read_only\0on\0"
_NO_LONGER_READ_ONLY = b"default_transaction_read_only\0off\0"
_SETS_READ_ONLY = b"transaction_read_only"
_REFUSED_WRITE = b"\0C25006\0"
_LOCKS_FOR_THE_SESSION = re.compile(rb"(?i)advisory_lock")


@dataclass(frozen=True)
class Login:
    """Says where a PostgreSQL server is, and how to log in to it."""

    host: str  # This is the server's host name, or the folder of its Unix socket.
    port: int
    user: str
    database: str
    password: str = field(default="", repr=False)
    sslmode: str = "disable"
    root_certificate: str = ""
    # This is the IP address that libpq reached. Resolving the host name again might give a different one.
    address: str = ""


def connect(login: Login) -> socket.socket:
    """Returns a socket that is connected to the server, with TLS if the login asks for it, but not yet logged in."""
    if not login.address and login.host.startswith("/"):
        server = socket.socket(socket.AF_UNIX)
        try:
            server.connect(f"{login.host}/.s.PGSQL.{login.port}")
        except OSError:
            server.close()
            raise
        return server
    server = socket.create_connection((login.address or login.host, login.port), timeout=30)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if login.sslmode == "disable":
        return server
    server.sendall(_SSL_REQUEST)
    if server.recv(1) != b"S":
        server.close()
        raise ConnectionError("the server refused TLS")
    context = ssl.create_default_context(cafile=login.root_certificate or None)
    # Since Python 3.13, the default certificate checks are stricter than those of libpq, which has already accepted
    # this server's certificate.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = login.sslmode == "verify-full"
    if not login.sslmode.startswith("verify"):
        context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(server, server_hostname=login.host)


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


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
    """Relays one connection between a worker and PostgreSQL, and tracks which answers the server still owes."""

    def __init__(
        self,
        worker: str,
        client: socket.socket,
        server: socket.socket,
        check_statement: Callable[[str], None],
        *,
        password: str,
        read_only: bool,
    ) -> None:
        """Starts a session in which the client must give `password` to the relay before it reaches the server.

        `check_statement` is called with each statement before the server gets it, and may raise to stop it.
        """
        self._password = password
        # This is the client's startup message, which is held back until the client has given the password.
        self._login = b""
        self.database = ""  # It is empty until the client has given the password.
        # A trigger reports each INSERT, UPDATE or DELETE just before it runs. For each report not yet handled, this has
        # the write's position in its request: 1 for the first write, 2 for the second, and so on.
        self.stores: list[int] = []
        # This is true if the client may have set a timeout after which the server ends a session.
        self.mentions_a_timeout = False
        self.has_timed_out = False
        self.is_garbled = False
        self._is_skipping = False  # This is true after an error, while the server ignores messages until a Sync.
        self._is_copying = False  # This is true while the server waits for the data of a COPY and ignores any Sync.
        self._last_kind = self._last_row = b""
        self.on_reply: Callable[[Answer], None] | None = None
        self._check_statement = check_statement
        self._is_read_only = read_only
        self.was_refused_a_write = False
        self.is_in_a_transaction = False
        self.has_asked_for_a_session_lock = False
        self.worker = worker
        self.client: socket.socket | None = client
        self.server: socket.socket | None = server
        self.backend = 0  # This is the backend's PID, once the server has sent it.
        self.is_stalled = False
        self.is_ending = False  # This is true when the server is about to close the connection.
        self.is_blocked = False  # This is true when the session's backend is known to wait for a lock or in pg_sleep.
        self.is_idle = False
        # This is LOST_REQUEST to drop the client's next request, LOST_REPLY to drop the reply to it, or empty for
        # neither.
        self.spoiled = ""
        self._loses_its_reply = False
        self._client_has_gone = False
        self._has_started = False
        self._servers_turn = False
        self._hides_answer = False
        # For each answer that the server still owes, this has the message types that would complete the answer.
        self._owed: deque[bytes] = deque()
        self._from_client = bytearray()
        self._from_server = bytearray()
        self._to_client = bytearray()
        self._to_server = bytearray()

    @property
    def is_over(self) -> bool:
        return self.client is None and self.server is None

    @property
    def awaits_server(self) -> bool:
        """Whether the session is waiting for the server to read a request, answer one, or close the connection."""
        is_owed = self._servers_turn and bool(self._owed)
        return self.server is not None and (self.is_ending or is_owed or bool(self._to_server))

    def readable(self) -> list[socket.socket]:
        return [end for end in (None if self._client_has_gone else self.client, self.server) if end]

    def receive(self, end: socket.socket) -> None:
        try:
            data = end.recv(65536)
            while isinstance(end, ssl.SSLSocket) and end.pending():
                data += end.recv(65536)
        except (ssl.SSLWantReadError, BlockingIOError):
            return
        except OSError:
            data = b""
        if end is self.client:
            self._from_client += data
            self._client_has_gone = not data
        elif data:
            self._from_server += data
            while message := _take(self._from_server, 1):
                self._to_client += self._on_server_message(message)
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
        while message := _take(self._from_client, int(self._has_started or bool(self._login))):
            if self._has_started or (message := self._authenticate(message)):
                self._on_client_message(message)
        # The relay adds a Flush after an Execute, because in a pipeline the server would otherwise not say when the
        # statement has ended.
        if self._last_kind == b"E":
            self._on_client_message(_message(b"H", b""))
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
        """Closes the connection to the client, and shuts down the sending side of the connection to the server.

        The client learns of the cut at once. Its lock is released only when the server has noticed, and the server then
        closes its own end.
        """
        self.is_stalled = False
        self._from_client.clear()
        self._to_server.clear()
        if self.client:
            self.client.close()
            self.client = None
            self.is_ending = True
            if self.server:
                with suppress(OSError):
                    socket.socket.shutdown(self.server, socket.SHUT_WR)  # This shuts the raw socket, beneath any TLS.

    def close(self) -> None:
        self.cut()
        if self.server:
            self.server.close()
            self.server = None

    def time_out(self) -> None:
        """Makes the server itself end the session for being idle, by setting its idle timeouts to one millisecond."""
        self._hides_answer = self.is_ending = True
        settings = b"set idle_session_timeout = 1; set idle_in_transaction_session_timeout = 1\0"
        self._to_server += _message(b"Q", settings)
        send_some(self.server, self._to_server)

    def _authenticate(self, message: bytes) -> bytes:
        """Handles a message from a client that has not logged in to the relay yet.

        Returns the bytes that the server is to get, if any. A wrong password or an unknown message cuts the connection.
        """
        if self._login:
            if secrets.compare_digest(message, _message(b"p", self._password.encode() + b"\0")):
                words = self._login[8:].decode(errors="replace").split("\0")
                parameters = dict(zip(words[::2], words[1::2], strict=False))
                self.database = parameters.get("database") or parameters.get("user", "")
                return self._login
            self.cut()
        elif message in (_SSL_REQUEST, _GSS_REQUEST):  # The relay declines encryption on loopback.
            self._to_client += b"N"
        elif message[4:6] == _PROTOCOL_3:
            self._login = message
            self._to_client += _message(b"R", _ASKS_FOR_CLEAR_TEXT.to_bytes(4))
        elif message[4:8] == _CANCEL_REQUEST:  # A cancel request needs no password, since it has a secret key.
            return message
        else:
            self.cut()
        return b""

    def _on_client_message(self, message: bytes) -> None:
        self.mentions_a_timeout |= _TIMEOUT_OF_A_SESSION.search(message) is not None
        if not self._has_started and self._is_read_only and message[4:6] == _PROTOCOL_3:
            message = _message(b"", message[4:-1] + _READ_ONLY + b"\0")
        if self._has_started and message[:1] in b"QP":
            fields = message[5:].split(b"\0")
            statement = fields[1] if message[:1] == b"P" else fields[0]  # A Parse has the statement's name first.
            self.has_asked_for_a_session_lock |= _LOCKS_FOR_THE_SESSION.search(statement) is not None
            self._check_statement(statement.decode(errors="replace"))
        elif self._is_read_only and message[:1] == b"B" and _SETS_READ_ONLY in message.lower():
            # The name of the read-only setting is a bound parameter here, as it could be in a call of set_config.
            self._check_statement(_SETS_READ_ONLY.decode())
        # The client's startup message has no type byte. It is treated as a Query message (Q), because the server ends
        # its answer to either with ReadyForQuery.
        kind = message[:1] if self._has_started else b"Q"
        self._has_started, self._last_kind, self.is_idle = True, kind, False
        self.is_ending |= kind == b"X"
        self.is_garbled |= kind not in _KNOWN_KINDS
        self._is_skipping &= kind != b"S"
        if kind in _ENDS_A_COPY:
            self._on_end_of_a_copy()
        elif not self._is_copying:
            self._servers_turn = kind in _FLUSHES
            if kind in _ANSWERED_BY and not self._is_skipping:
                self._owed.append(_ANSWERED_BY[kind])
        if self.server:
            self._to_server += message

    def _on_end_of_a_copy(self) -> None:
        if self._is_copying:
            self._is_copying, self._servers_turn = False, bool(self._owed) and self._owed[0] == b"Z"
        elif self._owed:  # The client has ended the COPY before the server asked for its data.
            self._owed.append(_END_OF_A_COPY)

    def _on_start_of_a_copy(self) -> None:
        """Updates the owed answers when the server asks for the data of a COPY.

        In the extended protocol, the server never answers a Sync that was sent before the end of the COPY.
        """
        first, *later = self._owed
        self._is_copying = _END_OF_A_COPY not in later
        end = len(later) if self._is_copying else later.index(_END_OF_A_COPY)
        self._owed = deque([first, *later[end + 1 :]])
        self._servers_turn &= not self._is_copying

    def _on_server_message(self, message: bytes) -> bytes:
        """Updates the session for a message from the server, and returns the bytes that the client is to get."""
        kind, number = message[:1], int.from_bytes(message[5:9])
        if self._hides_answer:
            self._hides_answer = kind != b"Z"
            return b""
        if kind == b"N" and (store := stores.NOTICE.search(message)):
            self.stores.append(int(store[1]))
            return b""
        if self.on_reply and kind == b"D":
            self._last_row = message
        elif self.on_reply and kind in b"CE" and self._owed:
            self.on_reply(gist_of(message, self._last_row))
            self._last_row = b""
        if kind == b"G" and self._owed:
            self._on_start_of_a_copy()
        elif kind == b"K":
            self.backend = number
        elif kind == b"R" and number in _ASKS_FOR_A_PASSWORD:
            self._servers_turn = False
            # Channel binding is removed from the server's offer, because it needs TLS all the way to the client and the
            # TLS connection ends at the relay.
            if number == _OFFERS_SASL:
                return _message(kind, message[5:].replace(b"SCRAM-SHA-256-PLUS\0", b""))
        elif kind == b"S" and self._is_read_only and message[5:] == _NO_LONGER_READ_ONLY:
            self.was_refused_a_write = True
        elif kind == b"Z":
            self.is_in_a_transaction = message[5:6] != b"I"
        elif kind == b"E":  # After an error, the server skips every message up to the next Sync.
            self.was_refused_a_write |= self._is_read_only and _REFUSED_WRITE in message
            while self._owed and self._owed[0] != b"Z":
                self._owed.popleft()
            self._is_skipping, self._is_copying = not self._owed, False
            if _TIMED_OUT.search(message) and not self.is_ending:
                self.has_timed_out = self.is_ending = True
        if self._owed and kind in self._owed[0]:
            self._owed.popleft()
        self.is_idle = kind == b"Z" and message[5:6] != b"E" and not self._owed
        return message
