"""A relay must never wait for room in a socket: whoever would make that room may be waiting for the tracer."""

import socket
import ssl


def send_some(end: socket.socket | None, buffer: bytearray) -> bool:
    """Take what fits off the buffer's front, and say whether anything did. The socket must not block."""
    before = len(buffer)
    try:
        while end and buffer:
            del buffer[: end.send(buffer)]
    except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
        pass
    except OSError:  # the next receive will say so
        buffer.clear()
    return len(buffer) < before
