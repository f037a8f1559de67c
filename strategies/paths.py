"""What runs have shown of the paths through a lock's calls. A random walk needs that to name a point before it calls.

The schedule that first led to each path is kept, so that later walks, and the next night's, can start from it. They are
stored as schedules and not as Hypothesis's choices, which another version of Hypothesis would not read.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from lockfuzz.data.codec import decode, encode
from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Action, Point, Schedule
from lockfuzz.data.target import Traits
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.trial.trial import Trial
from lockfuzz.trial.validate import check_schedule

_MOST_KEPT = 150  # Of the points of one kind of call, and of saved schedules.
_LONGEST_SAVED = 24  # In steps.
_FINDS_A_PATH = ("stat", "access", "readlink")


def kind_of(call: Action, traits: Traits) -> str:
    """Calls of one kind share their points."""
    return f"operation {call.operation}" if traits.operations else CALL_KINDS[call.kind]


@dataclass(frozen=True)
class SavedStart:
    """A schedule whose last step takes a call along a path that was new."""

    schedule: Schedule
    hazards: tuple[str, ...]


@dataclass
class Paths:
    points: defaultdict[str, dict[Point, str]] = field(default_factory=lambda: defaultdict(dict))  # With their flags.
    used_files: set[str] = field(default_factory=set)  # Those that the lock does more with than to look for them.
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
                kind, look = kinds.get((each.worker, each.thread)), (each.name, each.outcome)
                is_own = (each.worker, each.thread) == (action.worker, action.thread) and action.kind != "wait"
                if kind and each.nth and (is_own or look not in looks):
                    looks[look] = None
                    points = self.points[kind]
                    if len(points) < _MOST_KEPT:
                        points.setdefault(Point(each.name, each.nth), each.detail)
            if looks and position < _LONGEST_SAVED and not trial.past and len(self.saved) < 2 * _MOST_KEPT:
                path = action.kind, action.operation, *looks
                if path not in self.saved:
                    self.saved[path] = SavedStart(trial.schedule[: position + 1], tuple(sorted(hazards)))

    def load(self, examples: Iterable[str]) -> list[SavedStart]:
        loaded = []
        for example in islice(examples, _MOST_KEPT):
            with suppress(UsageError, ValueError, RecursionError):  # A damaged example is only a lost hint.
                saved = decode(SavedStart, json.loads(example))
                check_schedule(saved.schedule)
                loaded.append(saved)
        return loaded

    def dump(self) -> tuple[str, ...]:
        """The latest are the rarest, so those are kept."""
        return tuple(dict.fromkeys(json.dumps(encode(each)) for each in list(self.saved.values())[-_MOST_KEPT:]))
