"""Makes the virtual clock for each run of one target."""

from lockfuzz.world.host import Host
from lockfuzz.world.record.trace import Snapshot, Trace, snapshot_of
from lockfuzz.world.time.clock import SECOND, Clock, Epoch

# What `prepare` makes is compared with its first result twice in this many runs, to see whether it depends on the time.
_RUNS_BETWEEN_SNAPSHOTS = 32


class Clocks:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._epoch, self._still_runs = Epoch.now(), 0
        self._start: Snapshot = {}
        self._size = 0  # How many files the sandbox had at that snapshot.

    def begin_at(self, wall: int) -> None:
        """Sets the time of day, in seconds, at which a still clock starts. Jobs that share runs must agree on it."""
        self._epoch, self._size = self._epoch._replace(wall=wall), 0

    def ticking(self, *, is_compared: bool) -> Clock:
        """Runs whose results are compared all start at the same time of day."""
        epoch = Epoch.now()
        return Clock(self._host.shared_clock, epoch._replace(wall=self._epoch.wall) if is_compared else epoch)

    def still(self, *, is_prepared: bool) -> tuple[Clock, Trace] | None:
        """Returns a still clock and an empty trace, or None if the files that `prepare` makes differ between runs."""
        host, size = self._host, len(self._host.sandbox.contents.baseline)
        # A lock that stores a monotonic time must not seem to store the same in every run.
        epoch = self._epoch._replace(monotonic=self._epoch.monotonic + self._still_runs)
        clock = Clock(host.shared_clock, epoch, is_still=True, set_up_since=host.began - 2 * SECOND)
        is_due = is_prepared and self._still_runs % _RUNS_BETWEEN_SNAPSHOTS < 2
        self._still_runs += 1
        if size != self._size:
            self._size, self._start = size, snapshot_of(host.sandbox.box, clock)
        elif is_due and snapshot_of(host.sandbox.box, clock) != self._start:
            return None
        return clock, Trace(self._start, clock.at(0, 0))
