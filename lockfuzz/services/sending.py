"""The sockets of a relay. It must never wait for room in one: whoever would make that room may wait for the tracer."""

import socket
import ssl
import struct

_NO_LINGERING = struct.pack("ii", 1, 0)


def listen_on_loopback() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0))


def take_connection(listener: socket.socket) -> socket.socket:
    client, _ = listener.accept()
    client.setblocking(False)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client


def do_not_linger(client: socket.socket) -> None:
    """Make its close leave no state behind in the kernel, or a long run would use up the ports."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGERING)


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
