"""Parses what a client sends to PostgreSQL, far enough to show each statement in a history."""

import re

from lockfuzz.data.exchange import Answer
from lockfuzz.data.words import count
from lockfuzz.world.service import ServerRequest

# This matches the start of a Query, Parse or Bind message: its letter, and then a length whose first byte is zero.
_STARTS_A_STATEMENT = re.compile(rb"[QPB]\0")
_ENDS_A_REQUEST = (b"Q", b"S")
# This matches statements that concern only their own session: those that set the session up, and those that client
# libraries send when they connect.
_PRIVATE = re.compile(
    r"(?i)(begin|(show|set|savepoint|deallocate) [^;]*|select (pg_catalog\.)?(version|current_schema)\(\)"
    r"|select typname as name[^;]* from pg_type [^;]*);?"
)
_ADVISORY_LOCK = re.compile(r"(?i)\bpg_\w*advisory_\w*lock\w*\((?:(-?\d+(?:, ?-?\d+)?)\))?")
_TABLE = re.compile(r"(?i)\b(?:^update|into|from|table) (?:only )?(?!pg_|if )([\w.\"]+)(?![\w.\"(])")
# The bodies of the rows that have one column of one byte, which is a boolean as text or in binary.
_TRUTHS = {b"\0\1\0\0\0\1%c" % byte: "true" if byte in b"t\1" else "false" for byte in b"t\1f\0"}
_SMALL_NUMBER = re.compile(rb"-?\d{1,4}")  # A longer one may be a secret.
_COMMENT = re.compile(r"(?s)('[^']*'|\"[^\"]*\")|--[^\n]*|/\*.*?\*/")


def plain(statement: str) -> str:
    """Returns the SQL statement on one line, without its comments."""
    return " ".join(_COMMENT.sub(lambda found: found[1] or " ", statement).split())


class Statements:
    """Finds the SQL text of each request, and remembers prepared statements so that a later Bind can be named."""

    def __init__(self) -> None:
        self._prepared: dict[tuple[str, bytes], bytes] = {}

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        """Returns the request that these bytes from a worker begin, or None if they begin no statement or call."""
        if sent.startswith(b"F\0"):
            return ServerRequest("CALL", "a function call", 0, is_private=False)
        if not _STARTS_A_STATEMENT.match(sent):
            return None
        # A Query message starts with the SQL text. A Parse has a statement's name and then its text, and a Bind has a
        # portal's name and then a statement's name.
        first, second, *_ = *sent[5:].split(b"\0", 2), b""
        if sent[:1] == b"P":
            self._prepared[connection, first] = second
        raw = {b"Q": first, b"P": second}.get(sent[:1]) or self._prepared.get((connection, second), b"")
        text = plain(raw.decode(errors="replace")) or "a prepared statement"
        command = re.match(r"\w*", text.lstrip("( "))
        is_whole = len(sent) > int.from_bytes(sent[1:5])
        is_private = is_whole and _PRIVATE.fullmatch(text) is not None
        return ServerRequest(command[0].upper() if command else "", text, _length(sent), is_private, _subject(text))


def gist_of(end: bytes, last_row: bytes) -> Answer:
    """Takes the CommandComplete or ErrorResponse message that ends a reply, and the last DataRow before it."""
    if end[:1] == b"E":
        code = re.search(rb"\0C(\w{5})\0", end)
        return Answer(value=-1, data=f"the error {code[1].decode()}" if code else "an error")
    tag = end[5:-1].decode(errors="replace")
    if not (rows := tag.rpartition(" ")[2]).isdecimal():
        return Answer(data=tag)
    if rows == "1" and (truth := _TRUTHS.get(last_row[5:])):
        return Answer(value=1 if truth == "true" else -1, data=truth)
    if rows == "1" and last_row[5:7] == b"\0\1" and _SMALL_NUMBER.fullmatch(last_row, 11):
        return Answer(value=1, data=last_row[11:].decode())
    return Answer(value=1 if int(rows) else -1, data=count(int(rows), "row"))


def _subject(statement: str) -> str:
    """Returns the words for the advisory lock, row or table that a statement is about, or an empty string."""
    if found := _ADVISORY_LOCK.search(statement):
        return f"the advisory lock {found[1]}" if found[1] else "the advisory lock"
    table = _TABLE.search(statement)
    return 'the row in the table "{}"'.format(table[1].replace('"', "")) if table else ""


def _length(sent: bytes) -> int:
    """Returns the length in bytes of the first request in `sent`, or 0 if no second request follows it.

    A client may send several SQL statements at once in a pipeline, and each counts as a request of its own. A new
    request begins at the first Query, Parse or Bind message after a Query, Execute or Sync message.
    """
    end, has_executed = 0, False
    while end + 5 <= len(sent):
        kind = sent[end : end + 1]
        if has_executed and _STARTS_A_STATEMENT.match(sent, end):
            return end
        has_executed |= kind in (b"E", *_ENDS_A_REQUEST)
        end += 1 + max(4, int.from_bytes(sent[end + 1 : end + 5]))
    return 0
