"""A port or an abstract socket has one name for the whole machine, so schedules that use one take turns.

The turn is itself an abstract socket. It goes with its process, and whoever waits for it hears when it is closed.
"""

import errno
import socket
from collections.abc import Callable

_NAME = "\0lockfuzz-turn"
_SECONDS_BETWEEN_TRIES = 0.05  # only if the holder is between binding and listening


def take_turn(wait: Callable[[list[int], float], object]) -> socket.socket:
    """Close the result to give the turn up."""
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
