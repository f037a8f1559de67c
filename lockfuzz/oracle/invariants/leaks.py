"""Repeating a call uses nothing up."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from lockfuzz.data.history import CTRL_C, Event
from lockfuzz.oracle.invariants.base import Invariant
from lockfuzz.oracle.state import State

# So many rises in a row are a leak. Fewer would take a cache that fills for one; more lengthen every finding.
_GROWTHS = 3
_PERIODS = (1, 2)  # a refused acquire, or an acquire and its release
_depth = attrgetter("depth")


@dataclass(slots=True)
class _Sample:
    what_happened: object
    descriptors: int
    files: int


class _Growth:
    """Watches one worker repeat a call, or an acquire and its release."""

    def __init__(self) -> None:
        self.caller: object = None
        self.samples: list[_Sample] = []

    def __call__(self, state: State, event: Event) -> Iterator[str]:
        action = event.action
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
        # A semaphore may fill one slot after another.
        needed = _GROWTHS + state.traits.capacity - 1
        if len(self.samples) <= needed:
            return
        for measure, what in (("descriptors", f"{action.worker}'s descriptors"), ("files", "the folder's files")):
            if counts := self._grown(measure, needed):
                self.samples = []
                yield f"Each repeat of the call adds to {what}: {counts[-1] - counts[0]} more in {needed}."

    def _grown(self, measure: str, needed: int) -> list[int]:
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
    """Nobody presses that often enough for a leak to matter. A timeout does cancel a call again and again."""
    return bool(event.syscalls) and any(each.fault == CTRL_C for each in event.syscalls)


INVARIANTS = (
    Invariant(
        "no-leak",
        "repeating a call does not grow a worker's descriptors or the folder's files",
        _Growth,
        is_growth=True,
    ),
)
