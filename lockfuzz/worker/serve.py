"""The main loop of a worker's thread, and of the template from which workers are forked.

An order of the supervisor is a marshalled tuple: the name of a function, followed by its arguments. What the function
returns is sent back, unless it is None.
"""

import _thread
import faulthandler
import os

from . import CHANNELS, TRACEBACK_DESCRIPTOR, TRACEBACK_SIGNAL, errands
from .calls import Calls
from .channel import Channel
from .lifecycle import Lifecycle


class OrderLoop:
    """Hands each order for one thread to `Calls`, `Lifecycle` or `errands`, whichever has a function of its name."""

    def __init__(self, thread: int) -> None:
        self._channel = Channel(CHANNELS[thread])
        self._calls = Calls(thread)
        self._lifecycle = Lifecycle(self._channel, self._calls)

    def serve(self) -> None:
        while True:
            self._calls.waiter.idle_until_readable(self._channel.socket.fileno())
            order, *arguments = self._channel.receive()
            taker = next(each for each in (self._calls, self._lifecycle, errands, self) if hasattr(each, order))
            answer = getattr(taker, order)(*arguments)
            if answer is None:
                continue
            if _thread.get_native_id() != self._lifecycle.tid:  # The target has forked, and its child has come back.
                os._exit(0)
            self._channel.send(answer, rests=self._calls.waiter.rests)

    def add_thread(self) -> bool:
        """Starts the worker's second thread, which takes its orders from the socket that came with this order."""
        import threading

        def run() -> None:
            loop = OrderLoop(1)
            loop._channel.send(loop._lifecycle.greeting())
            loop.serve()

        self._channel.move_received_to(CHANNELS[1])
        threading.Thread(target=run, daemon=True).start()
        return True


def main() -> None:
    for descriptor in (CHANNELS[0], TRACEBACK_DESCRIPTOR):
        os.set_inheritable(descriptor, False)
    faulthandler.register(TRACEBACK_SIGNAL, TRACEBACK_DESCRIPTOR, all_threads=False)
    OrderLoop(0).serve()
