"""Reads what a client sends to PostgreSQL, as far as a history needs."""

import re

from lockfuzz.world.service import ServerRequest

# Query, Parse and Bind: a letter, then a length whose first byte is zero.
_STARTS_A_STATEMENT = re.compile(rb"[QPB]\0")
_ENDS_A_REQUEST = (b"Q", b"S")
# What drivers ask when they connect, and what only sets up the session.
_PRIVATE = re.compile(
    r"(?i)(begin|(show|set|savepoint|deallocate) [^;]*|select (pg_catalog\.)?(version|current_schema)\(\)"
    r"|select typname as name[^;]* from pg_type [^;]*);?"
)
_COMMENT = re.compile(r"(?s)('[^']*'|\"[^\"]*\")|--[^\n]*|/\*.*?\*/")
_MOST_PREPARED = 1000


def plain(statement: str) -> str:
    """On one line, and without comments."""
    return " ".join(_COMMENT.sub(lambda found: found[1] or " ", statement).split())


class Statements:
    def __init__(self) -> None:
        self._prepared: dict[tuple[str, bytes], bytes] = {}

    def request_in(self, connection: str, sent: bytes) -> ServerRequest | None:
        if sent.startswith(b"F\0"):
            return ServerRequest("CALL", "a function call", 0, is_private=False)
        if not _STARTS_A_STATEMENT.match(sent):
            return None
        first, second, *_ = *sent[5:].split(b"\0", 2), b""
        if sent[:1] == b"P":
            if len(self._prepared) > _MOST_PREPARED:
                self._prepared.clear()
            self._prepared[connection, first] = second
        raw = {b"Q": first, b"P": second}.get(sent[:1]) or self._prepared.get((connection, second), b"")
        text = plain(raw.decode(errors="replace")) or "a prepared statement"
        command = re.match(r"\w*", text.lstrip("( "))
        is_private = _PRIVATE.fullmatch(text) is not None
        return ServerRequest(command[0].upper() if command else "", text, _length(sent), is_private)


def _length(sent: bytes) -> int:
    """Of the first request, if another follows: up to its Sync, or to the next statement of a pipeline."""
    end, has_executed = 0, False
    while end + 5 <= len(sent):
        kind = sent[end : end + 1]
        if has_executed and _STARTS_A_STATEMENT.match(sent, end):
            return end
        has_executed |= kind in (b"E", *_ENDS_A_REQUEST)
        end += 1 + max(4, int.from_bytes(sent[end + 1 : end + 5]))
    return 0
