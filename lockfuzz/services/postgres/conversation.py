"""Follows PostgreSQL's wire protocol just far enough to know what a session has done, and what the server owes it."""

import re
from collections import deque
from collections.abc import Callable

from lockfuzz.data.exchange import Answer
from lockfuzz.services.postgres import stores
from lockfuzz.services.postgres.statements import gist_of

PROTOCOL_3 = (3).to_bytes(2)
# For each kind of client message, the kinds of server message that complete the answer to it.
_ANSWERED_BY = {b"Q": b"Z", b"S": b"Z", b"F": b"Z", b"P": b"1", b"B": b"2", b"C": b"3", b"D": b"Tn", b"E": b"CIs"}
_FLUSHES = b"QSFHp"  # After one of these, the server sends the answers that it owes.
_ENDS_A_COPY = b"cf"
_KNOWN_KINDS = b"QSFPBCDEHpXdcf"
_END_OF_A_COPY = b""  # Among the owed answers, it marks where the client ended a COPY.
_TIMED_OUT = re.compile(rb"\0C(57P05|25P03|25P04)\0")  # The error codes of the idle and transaction timeouts.
_TIMEOUT_OF_A_SESSION = re.compile(rb"(?i)idle_session_timeout|transaction_session_timeout|transaction_timeout")
_ASKS_FOR_A_PASSWORD = (3, 5, 10, 11)
_OFFERS_SASL = 10
_READ_ONLY = b"default_transaction_read_only\0on\0"
_NO_LONGER_READ_ONLY = b"default_transaction_read_only\0off\0"
_SETS_READ_ONLY = b"transaction_read_only"
_REFUSED_WRITE = b"\0C25006\0"


def packed(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


class OwedAnswers:
    def __init__(self) -> None:
        self.queue: deque[bytes] = deque()  # For each answer, the kinds of message that would complete it.
        self.is_servers_turn = False
        self._is_skipping = False  # After an error, the server ignores every message up to the next Sync.
        self._is_copying = False  # While it waits for the data of a COPY, it ignores any Sync.

    @property
    def is_due(self) -> bool:
        return self.is_servers_turn and bool(self.queue)

    def from_client(self, kind: bytes) -> None:
        self._is_skipping &= kind != b"S"
        if kind in _ENDS_A_COPY:
            if self._is_copying:
                self._is_copying, self.is_servers_turn = False, bool(self.queue) and self.queue[0] == b"Z"
            elif self.queue:  # The client has ended the COPY before the server asked for its data.
                self.queue.append(_END_OF_A_COPY)
        elif not self._is_copying:
            self.is_servers_turn = kind in _FLUSHES
            if kind in _ANSWERED_BY and not self._is_skipping:
                self.queue.append(_ANSWERED_BY[kind])

    def from_server(self, kind: bytes) -> None:
        if kind == b"G" and self.queue:  # It asks for a COPY's data, and never answers a Sync from before their end.
            first, *later = self.queue
            self._is_copying = _END_OF_A_COPY not in later
            end = len(later) if self._is_copying else later.index(_END_OF_A_COPY)
            self.queue = deque([first, *later[end + 1 :]])
            self.is_servers_turn &= not self._is_copying
        elif kind == b"E":
            while self.queue and self.queue[0] != b"Z":
                self.queue.popleft()
            self._is_skipping, self._is_copying = not self.queue, False
        if self.queue and kind in self.queue[0]:
            self.queue.popleft()


class Conversation:
    """Reads each message of one session. `from_client` and `from_server` return what the other side is to get."""

    def __init__(self, check_statement: Callable[[str], None], *, is_read_only: bool) -> None:
        """`check_statement` is called with each statement before the server gets it, and may raise to stop it."""
        self._check_statement, self._is_read_only = check_statement, is_read_only
        self.owed = OwedAnswers()
        self.backend = 0  # Its PID, once the server has sent that.
        self.stores: list[int] = []  # The numbers of the stores that have been reported, and not yet handled.
        self.on_reply: Callable[[Answer], None] | None = None
        self.last_kind = self._last_row = b""
        self.is_ending = False  # Whether the server is about to close the connection.
        self.has_started = self.is_idle = self.is_in_a_transaction = self.has_asked_for_a_session_lock = False
        self.mentions_a_timeout = self.has_timed_out = self.is_garbled = self.was_refused_a_write = False
        self.hides_answer = False

    def from_client(self, message: bytes) -> bytes:
        self.mentions_a_timeout |= _TIMEOUT_OF_A_SESSION.search(message) is not None
        # The startup message has no type byte. It counts as a Query, since either is answered with ReadyForQuery.
        kind = message[:1] if self.has_started else b"Q"
        if not self.has_started:
            if self._is_read_only and message[4:6] == PROTOCOL_3:
                message = packed(b"", message[4:-1] + _READ_ONLY + b"\0")
        elif kind in b"QP":
            fields = message[5:].split(b"\0")
            statement = fields[1] if kind == b"P" else fields[0]  # A Parse has the statement's name first.
            self.has_asked_for_a_session_lock |= b"advisory_lock" in statement.lower()
            self._check_statement(statement.decode(errors="replace"))
        elif self._is_read_only and kind == b"B" and _SETS_READ_ONLY in message.lower():
            # The name of the read-only setting is a bound parameter here, as it could be in a call of set_config.
            self._check_statement(_SETS_READ_ONLY.decode())
        self.has_started, self.last_kind, self.is_idle = True, kind, False
        self.is_ending |= kind == b"X"
        self.is_garbled |= kind not in _KNOWN_KINDS
        self.owed.from_client(kind)
        return message

    def from_server(self, message: bytes) -> bytes:
        kind, number = message[:1], int.from_bytes(message[5:9])
        if self.hides_answer:
            self.hides_answer = kind != b"Z"
            return b""
        if kind == b"N" and (store := stores.NOTICE.search(message)):
            self.stores.append(int(store[1]))
            return b""
        if self.on_reply and kind == b"D":
            self._last_row = message
        elif self.on_reply and kind in b"CE" and self.owed.queue:
            self.on_reply(gist_of(message, self._last_row))
            self._last_row = b""
        if kind == b"K":
            self.backend = number
        elif kind == b"R" and number in _ASKS_FOR_A_PASSWORD:
            self.owed.is_servers_turn = False
            if number == _OFFERS_SASL:  # Channel binding needs TLS all the way to the client, and it ends at the relay.
                return packed(kind, message[5:].replace(b"SCRAM-SHA-256-PLUS\0", b""))
        elif kind == b"S" and self._is_read_only and message[5:] == _NO_LONGER_READ_ONLY:
            self.was_refused_a_write = True
        elif kind == b"Z":
            self.is_in_a_transaction = message[5:6] != b"I"
        elif kind == b"E":
            self.was_refused_a_write |= self._is_read_only and _REFUSED_WRITE in message
            if _TIMED_OUT.search(message) and not self.is_ending:
                self.has_timed_out = self.is_ending = True
        self.owed.from_server(kind)
        self.is_idle = kind == b"Z" and message[5:6] != b"E" and not self.owed.queue
        return message
