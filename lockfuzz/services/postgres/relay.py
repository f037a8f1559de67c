"""Carries one worker's connection to the server, following the protocol just enough to know whose turn it is."""

import re
import secrets
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from lockfuzz.data.history import LOST_REQUEST
from lockfuzz.services.postgres import stores
from lockfuzz.services.sending import send_some

PORT = 5432
_SSL_REQUEST, _GSS_REQUEST = ((8).to_bytes(4) + (80877103).to_bytes(4), (8).to_bytes(4) + (80877104).to_bytes(4))
# For each message of a client, the server's messages that end its answer.
_ANSWERED_BY = {b"Q": b"Z", b"S": b"Z", b"F": b"Z", b"P": b"1", b"B": b"2", b"C": b"3", b"D": b"Tn", b"E": b"CIs"}
_FLUSHES = b"QSFHp"
_ENDS_A_COPY = b"cf"
_KNOWN_KINDS = b"QSFPBCDEHpXdcf"
_END_OF_A_COPY = b""  # It stands among the answers that are owed, where the client has ended a COPY.
_TIMED_OUT = re.compile(rb"\0C(57P05|25P03|25P04)\0")
_TIMEOUT_OF_A_SESSION = re.compile(rb"(?i)idle_session_timeout|transaction_session_timeout|transaction_timeout")
_ASKS_FOR_A_PASSWORD = (3, 5, 10, 11)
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
    host: str  # or the folder of a Unix socket
    port: int
    user: str
    database: str
    password: str = field(default="", repr=False)
    sslmode: str = "disable"
    root_certificate: str = ""
    address: str = ""  # the one that libpq reached, which the host's name may not lead to


def connect(login: Login) -> socket.socket:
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
    # Since 3.13, Python's default is stricter than libpq, which has already accepted this certificate.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = login.sslmode == "verify-full"
    if not login.sslmode.startswith("verify"):
        context.verify_mode = ssl.CERT_NONE
    return context.wrap_socket(server, server_hostname=login.host)


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


def _take(buffer: bytearray, header: int) -> bytes:
    """One whole message off the front, or nothing. `header` is the number of bytes before its length."""
    size = header + max(4, int.from_bytes(buffer[header : header + 4]))
    if len(buffer) < size:
        return b""
    message = bytes(buffer[:size])
    del buffer[:size]
    return message


class Session:
    def __init__(
        self,
        worker: str,
        client: socket.socket,
        server: socket.socket,
        allow: Callable[[str], None],
        *,
        password: str,
        read_only: bool,
    ) -> None:
        """`allow` hears of each statement before the server does, and may raise. The relay asks for the password."""
        self._password = password
        self._login = b""  # This is the client's first message, while it has yet to give the password.
        self.stores: list[int] = []  # These are the numbers of the stores that the server has just told of.
        self.mentions_a_timeout = False  # It may have set one after which the server ends a session.
        self.has_timed_out = False
        self.is_garbled = False
        self._is_skipping = False  # After an error, the server answers nothing until the next Sync.
        self._is_copying = False  # The server waits for the data of a COPY, and ignores any Sync.
        self._last_kind = b""
        self._allow = allow
        self._is_read_only = read_only
        self.was_refused_a_write = False
        self.is_in_a_transaction = False
        self.has_asked_for_a_session_lock = False
        self.worker = worker
        self.client: socket.socket | None = client
        self.server: socket.socket | None = server
        self.backend = 0
        self.is_stalled = False
        self.is_ending = False  # the server is about to close it
        self.is_blocked = False  # its backend waits for a lock
        self.is_idle = False
        self.spoiled = ""  # how its next request is to be lost
        self._loses_its_reply = False
        self._client_has_gone = False
        self._has_started = False
        self._servers_turn = False
        self._hides_answer = False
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
        """Pass on what has come, a hang-up included. Say whether anything was sent."""
        if self.is_stalled:
            return False
        if self._from_client and self.spoiled:
            how, self.spoiled, self._loses_its_reply = self.spoiled, "", True
            if how == LOST_REQUEST:
                self.cut()
        while message := _take(self._from_client, int(self._has_started or bool(self._login))):
            if self._has_started or (message := self._let_in(message)):
                self._on_client_message(message)
        if self._last_kind == b"E":  # In a pipeline, only a Flush makes the server say when this statement has ended.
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
        """The client learns at once. The lock goes only when the server has noticed, which closes its end."""
        self.is_stalled = False
        self._from_client.clear()
        self._to_server.clear()
        if self.client:
            self.client.close()
            self.client = None
            self.is_ending = True
            if self.server:
                with suppress(OSError):
                    socket.socket.shutdown(self.server, socket.SHUT_WR)  # beneath any TLS

    def close(self) -> None:
        self.cut()
        if self.server:
            self.server.close()
            self.server = None

    def time_out(self) -> None:
        """Have the server itself end the session, for being idle."""
        self._hides_answer = self.is_ending = True
        settings = b"set idle_session_timeout = 1; set idle_in_transaction_session_timeout = 1\0"
        self._to_server += _message(b"Q", settings)
        send_some(self.server, self._to_server)

    def _let_in(self, message: bytes) -> bytes:
        """Take in a message of a client that the server has not heard from. Return what the server is to get."""
        if self._login:
            if secrets.compare_digest(message, _message(b"p", self._password.encode() + b"\0")):
                return self._login
            self.cut()
        elif message in (_SSL_REQUEST, _GSS_REQUEST):  # the way from the worker to here is private
            self._to_client += b"N"
        elif message[4:6] == _PROTOCOL_3:
            self._login = message
            self._to_client += _message(b"R", _ASKS_FOR_A_PASSWORD[0].to_bytes(4))
        elif message[4:8] == _CANCEL_REQUEST:  # It has a secret key of its own.
            return message
        else:
            self.cut()
        return b""

    def _on_client_message(self, message: bytes) -> None:
        self.mentions_a_timeout |= _TIMEOUT_OF_A_SESSION.search(message) is not None
        if not self._has_started and self._is_read_only and message[4:6] == _PROTOCOL_3:
            message = _message(b"", message[4:-1] + _READ_ONLY + b"\0")
        if self._has_started and message[:1] in b"QP":
            statement = message[5:].split(b"\0")[message[:1] == b"P"]
            self.has_asked_for_a_session_lock |= _LOCKS_FOR_THE_SESSION.search(statement) is not None
            self._allow(statement.decode(errors="replace"))
        elif self._is_read_only and message[:1] == b"B" and _SETS_READ_ONLY in message.lower():
            self._allow(_SETS_READ_ONLY.decode())  # It is a parameter here, as for set_config.
        kind = message[:1] if self._has_started else b"Q"  # a login is answered as a query is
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
        elif self._owed:  # The client has not waited for the server to ask for the data.
            self._owed.append(_END_OF_A_COPY)

    def _on_start_of_a_copy(self) -> None:
        """In the extended protocol, a Sync that was sent before the end of the COPY is never answered."""
        first, *later = self._owed
        self._is_copying = _END_OF_A_COPY not in later
        end = len(later) if self._is_copying else later.index(_END_OF_A_COPY)
        self._owed = deque([first, *later[end + 1 :]])
        self._servers_turn &= not self._is_copying

    def _on_server_message(self, message: bytes) -> bytes:
        kind, number = message[:1], int.from_bytes(message[5:9])
        if self._hides_answer:
            self._hides_answer = kind != b"Z"
            return b""
        if kind == b"N" and (store := stores.NOTICE.search(message)):
            self.stores.append(int(store[1]))
            return b""
        if kind == b"G" and self._owed:
            self._on_start_of_a_copy()
        elif kind == b"K":
            self.backend = number
        elif kind == b"R" and number in _ASKS_FOR_A_PASSWORD:
            self._servers_turn = False
            if number == _OFFERS_SASL:  # channel binding needs the TLS that ends here
                return _message(kind, message[5:].replace(b"SCRAM-SHA-256-PLUS\0", b""))
        elif kind == b"S" and self._is_read_only and message[5:] == _NO_LONGER_READ_ONLY:
            self.was_refused_a_write = True
        elif kind == b"Z":
            self.is_in_a_transaction = message[5:6] != b"I"
        elif kind == b"E":  # the server skips all up to the next Sync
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
