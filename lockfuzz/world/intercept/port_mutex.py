"""A machine-wide mutex for schedules that bind a port or an abstract socket.

Such a name is shared by the whole machine, so schedules in different jobs must take turns with it. The mutex is itself
an abstract socket. The kernel releases it when its process dies, and a connected waiter wakes when it is closed.
"""

import errno
import socket
from collections.abc import Callable

_NAME = "\0lockfuzz-turn"
# A release wakes the waiters, so this matters only if the holder has bound its socket but is not yet listening.
_SECONDS_BETWEEN_TRIES = 0.05


def acquire_port_mutex(wait: Callable[[list[int], float], object]) -> socket.socket:
    """Waits for the mutex, and returns the socket that holds it until it is closed."""
    while True:
        turn = socket.socket(socket.AF_UNIX)
        try:
            turn.bind(_NAME)
        except OSError as error:
            with turn:
                if error.errno != errno.EADDRINUSE:
                    raise
                turn.setblocking(False)
                is_queued = not turn.connect_ex(_NAME)
                wait([turn.fileno()] if is_queued else [], _SECONDS_BETWEEN_TRIES)
        else:
            turn.listen(socket.SOMAXCONN)
            return turn
