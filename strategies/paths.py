"""Records the paths that runs have taken through a lock's calls, that is, the system calls that each call made.

A random walk needs this record, because it must name a pause point before it makes the call.

The schedule that first led to each path is kept, so that later walks can start from it, in this run and in the next
nightly run. These starts are stored as schedules and not as Hypothesis's choices, which another version of Hypothesis
could not read.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from lockfuzz.data.codec import decode, encode
from lockfuzz.data.errors import UsageError
from lockfuzz.data.exchange import Request
from lockfuzz.data.history import Action, Point, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.trial.trial import Trial
from lockfuzz.trial.validate import check_schedule

# At most this many points are kept for each kind of call, and at most this many schedules are stored between runs.
_MOST_KEPT = 150
_LONGEST_SAVED = 24  # A schedule with more steps than this is not saved as a start for later walks.
_FINDS_A_PATH = ("stat", "access", "readlink")


def kind_of(call: Action, traits: Traits) -> str:
    """Returns the kind of the call, such as "acquire". All calls of one kind share one list of pause points."""
    return f"operation {call.operation}" if traits.operations else CALL_KINDS[call.kind]


@dataclass(frozen=True)
class SavedStart:
    """A schedule from which later random walks can start, together with the hazards that it uses.

    It was saved because its last step made a series of system calls that had not been seen before.
    """

    schedule: Schedule
    hazards: tuple[str, ...]


@dataclass
class Paths:
    # For each kind of call, this maps each point that was passed to the outline of its request.
    points: defaultdict[str, dict[Point, Request]] = field(default_factory=lambda: defaultdict(dict))
    used_files: set[str] = field(default_factory=set)  # Those at which the lock has done more than look.
    # For each distinct series of system calls that a step has made, this has the first schedule that produced it.
    saved: dict[object, SavedStart] = field(default_factory=dict)

    def learn(self, trial: Trial) -> None:
        kinds: dict[tuple[str, int], str] = {}
        hazards: frozenset[str] = frozenset()
        for position, event in enumerate(trial.history):
            action, looks = event.action, dict[tuple[str, str], None]()
            hazards |= trial.uses[position]
            if action.kind in CALL_KINDS:
                kinds[action.worker, action.thread] = kind_of(action, trial.state.traits)
            for each in event.syscalls:
                if each.name not in _FINDS_A_PATH:
                    self.used_files.add(each.file)
                kind, look = kinds.get((each.worker, each.thread)), (each.name, each.error)
                is_own = (each.worker, each.thread) == (action.worker, action.thread) and action.kind != "wait"
                # A waiting call may poll many times in one step, so only the first with each outcome is recorded.
                if kind and each.nth and (is_own or look not in looks):
                    looks[look] = None
                    points = self.points[kind]
                    if len(points) < _MOST_KEPT and trial.world.host.points.allows(each.file, each.other, each.subject):
                        points.setdefault(Point(each.name, each.nth), each.request.outline)
            if looks and position < _LONGEST_SAVED and not trial.past and len(self.saved) < 2 * _MOST_KEPT:
                path = action.kind, action.operation, *looks
                if path not in self.saved:
                    self.saved[path] = SavedStart(trial.schedule[: position + 1], tuple(sorted(hazards)))

    def load(self, examples: Iterable[str]) -> list[SavedStart]:
        loaded = []
        for example in islice(examples, _MOST_KEPT):
            # A damaged example is skipped, since an example is only a hint for the search.
            with suppress(UsageError, ValueError, RecursionError):
                saved = decode(SavedStart, json.loads(example))
                check_schedule(saved.schedule)
                loaded.append(saved)
        return loaded

    def dump(self) -> tuple[str, ...]:
        """Returns the latest saved schedules as JSON texts. Those found last are likely to reach the rarest code."""
        return tuple(dict.fromkeys(json.dumps(encode(each)) for each in list(self.saved.values())[-_MOST_KEPT:]))
