"""Records the paths that runs have taken through a lock's calls, that is, the system calls that each call made.

A random walk needs this record, because it must name a pause point before it makes the call.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lockfuzz.data.exchange import ONLY_LOOK, Request
from lockfuzz.data.history import Action, Point
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.trial.trial import Trial

_MOST_POINTS = 150  # For each kind of call.


def kind_of(call: Action, traits: Traits) -> str:
    """All calls of one kind share one list of pause points."""
    return f"operation {call.operation}" if traits.operations else CALL_KINDS[call.kind]


def paths_in(trial: Trial) -> Iterator[object]:
    """Yields each step's path: the kinds of system call that it made, with their errors, in their first order."""
    for event in trial.history:
        if looks := dict.fromkeys((each.name, each.error) for each in event.syscalls):
            yield event.action.kind, event.action.operation, *looks


@dataclass
class Paths:
    # For each kind of call, each point that was passed, with the outline of its request.
    points: defaultdict[str, dict[Point, Request]] = field(default_factory=lambda: defaultdict(dict))
    used_files: set[str] = field(default_factory=set)  # Those at which the lock has done more than look.
    # For each kind of call, those that it passes if it is kept out, and those if not. They leave out a call's first
    # point and each `close`, where a pause seldom shows what a neighbouring one would not.
    likely: defaultdict[tuple[str, bool], set[Point]] = field(default_factory=lambda: defaultdict(set))
    seen: set[object] = field(default_factory=set)

    def learn(self, trial: Trial) -> None:
        self.seen.update(paths_in(trial))
        kinds: dict[tuple[str, int], str] = {}
        for event in trial.history:
            action, looks = event.action, set[tuple[str, str]]()
            if action.kind in CALL_KINDS:
                kinds[action.worker, action.thread] = kind_of(action, trial.state.traits)
                own = [each for each in event.syscalls if each.worker == action.worker and each.nth][1:_MOST_POINTS]
                statuses = {each.status for each in event.replies if each.worker == action.worker}
                if "paused" not in statuses:
                    likely = self.likely[kinds[action.worker, action.thread], bool(statuses & {"busy", "waiting"})]
                    likely.update(Point(each.name, each.nth) for each in own if each.name != "close")
            for each in event.syscalls:
                if each.name not in ONLY_LOOK:
                    self.used_files.add(each.file)
                kind, look = kinds.get((each.worker, each.thread)), (each.name, each.error)
                is_own = action.is_by(each) and action.kind != "wait"
                # A waiting call may poll many times in one step, so only the first with each outcome is recorded.
                if kind and each.nth and (is_own or look not in looks):
                    looks.add(look)
                    points = self.points[kind]
                    is_allowed = trial.world.host.points.allows(each.file, each.other, each.subject)
                    if len(points) < _MOST_POINTS and is_allowed:
                        points.setdefault(Point(each.name, each.nth), each.request.outline)
