"""Socket helpers for the relays that pass traffic between the workers and a server.

A relay runs in the supervisor, so it must never block while it sends to a worker. The worker that would make room by
reading may itself be waiting for the supervisor, which is its tracer.
"""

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
    """Makes closing the socket reset the connection. Otherwise a long run would use up the ports in TIME_WAIT."""
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGERING)


def send_some(end: socket.socket | None, buffer: bytearray) -> bool:
    """Sends as much of the buffer as the non-blocking socket accepts, and removes those bytes from the buffer.

    Returns whether the buffer became shorter.
    """
    before = len(buffer)
    try:
        while end and buffer:
            del buffer[: end.send(buffer)]
    except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
        pass
    except OSError:  # The connection is broken, and the next receive will report that.
        buffer.clear()
    return len(buffer) < before
