"""Keeps workers for later schedules, once they have shown by `worker/snapshot.py` that they are as new."""

import os
import signal
from contextlib import suppress

from lockfuzz.world.tasks import AnyChannel

_REFUSALS_IN_A_ROW = 8  # After so many, the lock is taken to leave a mark in every worker, and none is asked again.


class Spares:
    def __init__(self, spared: set[int]) -> None:
        """`spared` has the processes that outlast a schedule."""
        self._spared = spared
        self._channels: dict[int, AnyChannel] = {}  # By PID.
        self._refusals = 0

    @property
    def is_worth_asking(self) -> bool:
        return self._refusals < _REFUSALS_IN_A_ROW

    def add(self, pid: int, channel: AnyChannel) -> None:
        self._channels[pid], self._refusals = channel, 0
        self._spared.add(pid)

    def note_refusal(self) -> None:
        self._refusals += 1

    def take(self) -> tuple[int, AnyChannel] | None:
        """The oldest comes first, since a lock may count on a later worker having a higher PID."""
        if not self._channels:
            return None
        self._spared.remove(pid := min(self._channels))
        return pid, self._channels.pop(pid)

    def end_all(self) -> None:
        while spare := self.take():
            pid, channel = spare
            channel.close()
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
