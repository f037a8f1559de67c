"""As much of Redis's protocol as it takes to read a command, and to give our own."""

import re
from io import BufferedReader
from typing import Any

_COUNT, _LENGTH = re.compile(rb"\*(\d{1,7})\r\n"), re.compile(rb"\$(\d{1,10})\r\n")


class Refusal(ConnectionError):
    """The server answered one of our own commands with an error."""


def packed(*words: bytes | str | int) -> bytes:
    texts = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"*%d\r\n" % len(texts) + b"".join(b"$%d\r\n%s\r\n" % (len(text), text) for text in texts)


def first_command(data: bytes) -> tuple[list[bytes], int]:
    """Its words as far as they are there, and its length if it is whole."""
    found = _COUNT.match(data)
    if not found:
        return [], 0
    words, end = list[bytes](), found.end()
    for _ in range(int(found[1])):
        length = _LENGTH.match(data, end)
        if not length:
            return words, 0
        words.append(data[length.end() : length.end() + int(length[1])])
        end = length.end() + int(length[1]) + 2
    return words, end if end <= len(data) else 0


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
