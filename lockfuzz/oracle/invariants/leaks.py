"""Defines the invariant which says that repeating a call leaks neither file descriptors nor files."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from lockfuzz.data.history import CTRL_C, Event
from lockfuzz.oracle.invariants.base import Invariant
from lockfuzz.oracle.state import State

# A count that rises this many times in a row is a leak. With fewer, a cache that is filling up would look like a leak.
# With more, every finding would be longer.
_GROWTHS = 3
_PERIODS = (1, 2)  # A repeated cycle has one call (a refused acquire) or two (an acquire and its release).
_depth = attrgetter("depth")


@dataclass(slots=True)
class _Sample:
    """Records the numbers of file descriptors and files after one call."""

    # This summarizes the call, such as its kind and outcome. A call repeats another only if their summaries are equal.
    what_happened: object
    descriptors: int
    files: int


class _Growth:
    """Checks whether descriptors or files pile up while one worker repeats a call, or an acquire and its release."""

    def __init__(self) -> None:
        self.caller: object = None
        self.samples: list[_Sample] = []

    def __call__(self, state: State, event: Event) -> Iterator[str]:
        action = event.action
        # Start counting repeats afresh unless the step was exactly one whole call, with no death and no Ctrl-C.
        if len(state.ended) != 1 or state.ended[0][0] is not state.started or event.deaths or _has_ctrl_c(event):
            self.caller = None
            return
        caller = action.worker, action.thread, action.slot, action.resource, action.alias
        if caller != self.caller:
            self.caller, self.samples = caller, []
        call, reply = state.ended[0]
        depth = sum(map(_depth, state.holds))
        what_happened = call.kind, action.shared, action.fault, reply.status, depth
        self.samples.append(_Sample(what_happened, reply.descriptors, len(event.files)))
        # A semaphore may rightly create one file or descriptor for each of its slots, so its count must rise more times
        # before it is called a leak.
        needed = _GROWTHS + state.traits.capacity - 1
        if len(self.samples) <= needed:
            return
        for measure, what in (("descriptors", f"{action.worker}'s descriptors"), ("files", "the folder's files")):
            if counts := self._grown(measure, needed):
                self.samples = []
                yield f"Each repeat of the call adds to {what}: {counts[-1] - counts[0]} more after {needed} repeats."

    def _grown(self, measure: str, needed: int) -> list[int]:
        """Returns the latest counts of descriptors or files if they rose `needed` times in a row, or else [].

        Each rise must come from repeating the same call, or the same pair of calls, with the same outcome.
        """
        for period in _PERIODS:
            window = self.samples[-(needed * period + 1) :]
            if len(window) <= needed * period:
                break
            counts = [getattr(sample, measure) for sample in window[::period]]
            grows = all(earlier < later for earlier, later in pairwise(counts))
            if grows and all(a.what_happened == b.what_happened for a, b in zip(window, window[period:], strict=False)):
                return counts
        return []


def _has_ctrl_c(event: Event) -> bool:
    """Returns whether the step's call was interrupted by Ctrl-C.

    Such a call is not checked for leaks, since nobody presses Ctrl-C often enough for a leak to matter. A cancelled
    call is checked, because a timeout can cancel a call again and again.
    """
    return bool(event.syscalls) and any(each.fault == CTRL_C for each in event.syscalls)


INVARIANTS = (
    Invariant(
        "no-leak",
        "repeating a call does not leave more and more file descriptors open or files in the folder",
        _Growth,
        is_growth=True,
    ),
)
