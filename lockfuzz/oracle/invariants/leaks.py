"""Repeating a call must leak neither file descriptors nor files."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from lockfuzz.data.history import CTRL_C, Event
from lockfuzz.oracle.invariants.base import DESCRIPTORS, FILES, Invariant, Leak
from lockfuzz.oracle.state import State

# With fewer rises in a row, a cache that is filling up would look like a leak. More would lengthen every finding.
_GROWTHS = 3
_PERIODS = (1, 2)  # A repeated cycle has one call (a refused acquire) or two (an acquire and its release).
_depth = attrgetter("depth")


@dataclass(slots=True)
class _Sample:
    what_happened: object  # A call repeats another only if this is equal.
    descriptors: int
    files: int


class _Growth:
    def __init__(self) -> None:
        self.caller: object = None
        self.samples: list[_Sample] = []

    def __call__(self, state: State, event: Event) -> Iterator[Leak]:
        action, step = event.action, state.step
        if len(step.ended) != 1 or step.ended[0][0] is not step.started or event.deaths or _has_ctrl_c(event):
            self.caller = None
            return
        caller = action.worker, action.thread, action.slot, action.resource, action.alias
        if caller != self.caller:
            self.caller, self.samples = caller, []
        call, reply = step.ended[0]
        depth = sum(map(_depth, state.holds))
        what_happened = call.kind, action.shared, action.fault, reply.status, depth
        self.samples.append(_Sample(what_happened, reply.descriptors, len(event.files)))
        # A semaphore may rightly create one file or descriptor for each of its slots.
        needed = _GROWTHS + state.traits.capacity - 1
        if len(self.samples) <= needed:
            return
        for measure, what in ((DESCRIPTORS, f"{action.worker}'s descriptors"), (FILES, "the folder's files")):
            if counts := self._grown(measure, needed):
                self.samples = []
                more = counts[-1] - counts[0]
                yield Leak(f"Each repeat of the call adds to {what}: {more} more after {needed} repeats.", measure)

    def _grown(self, measure: str, needed: int) -> list[int]:
        """Returns the latest counts if they rose in each of `needed` repeats of a cycle with the same outcomes."""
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
    """Nobody presses Ctrl-C often enough for a leak to matter. A timeout can cancel a call again and again, though."""
    return bool(event.syscalls) and any(each.fault == CTRL_C for each in event.syscalls)


INVARIANTS = (
    Invariant(
        "no-leak",
        "repeating a call does not leave more and more file descriptors open or files in the folder",
        _Growth,
        is_growth=True,
    ),
)
