"""Implements enough of Redis's protocol to read a worker's commands, and to send lockfuzz's own."""

import re
import shlex
from io import BufferedReader
from typing import Any

from lockfuzz.data.exchange import Answer

_COUNT, _LENGTH = re.compile(rb"\*(\d{1,7})\r\n"), re.compile(rb"\$(\d{1,10})\r\n")
_START_OF_A_WORD = 4096


class Refusal(ConnectionError):
    """The server answered one of lockfuzz's own commands with an error."""


def packed(*words: bytes | str | int) -> bytes:
    texts = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(texts) + b"".join(b"$%d\r\n%s\r\n" % (len(text), text) for text in texts)


class Garbled(ValueError):
    """The bytes are not a Redis command, either as an array or in the inline form."""


def first_command(data: bytes | bytearray) -> tuple[list[bytes], int]:
    """Returns the words of the first command that have arrived, and its length in bytes, or 0 if it is incomplete.

    This is called again for each piece of a long command, so it copies only the start of an incomplete word.
    """
    if not data.startswith(b"*"):
        return _inline_command(bytes(data))
    found = _COUNT.match(data)
    if not found:
        return _unless_garbled([], data)
    words, end = list[bytes](), found.end()
    for _ in range(int(found[1])):
        length = _LENGTH.match(data, end)
        if not length:
            return _unless_garbled(words, data[end:])
        start, end = length.end(), length.end() + int(length[1])
        words.append(bytes(data[start : end if end <= len(data) else start + _START_OF_A_WORD]))
        end += 2
    return words, end if end <= len(data) else 0


def _inline_command(data: bytes) -> tuple[list[bytes], int]:
    """Parses a command in Redis's inline form, which is one line of words that are quoted much as in a shell."""
    line, end, _ = data.partition(b"\n")
    if not end:
        return line.split()[:1], 0
    try:
        return [word.encode("latin-1") for word in shlex.split(line.decode("latin-1"))], len(line) + 1
    except ValueError:
        raise Garbled from None


def _unless_garbled(words: list[bytes], header: bytes | bytearray) -> tuple[list[bytes], int]:
    """A header such as `*3` or `$5` that cannot be parsed is garbled only once its line is complete."""
    if b"\n" in header:
        raise Garbled
    return words, 0


def gist_of(reply: bytes | bytearray) -> Answer:
    line = reply[:80].partition(b"\r\n")[0].decode(errors="replace")
    if line in ("$-1", "*-1", "_", "*0", "%0", "~0"):
        return Answer(value=-1, data="nothing" if line.endswith("0") else "nil")
    if line[0] == "-":
        return Answer(value=-1, data=f"the error {line[1:].partition(' ')[0]}")
    return Answer(value=-1 if line == ":0" else 1, data=line[1:] if line[0] in ":+" else "a value")


def read_reply(stream: BufferedReader) -> Any:
    line = stream.readline()
    kind, rest = line[:1], line[1:-2]
    if not line:
        raise ConnectionError("the Redis server has gone")
    if kind == b"-":
        raise Refusal(f"Redis: {rest.decode(errors='replace')}")
    if kind == b"$":
        return None if int(rest) < 0 else stream.read(int(rest) + 2)[:-2]
    if kind == b"*":
        return [read_reply(stream) for _ in range(int(rest))]
    return int(rest) if kind == b":" else rest
