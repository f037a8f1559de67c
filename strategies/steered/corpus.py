"""A target's openings as text, so that the next night starts where this one ended.

They are stored as schedules, not as Hypothesis's choices, which another version of it would not read.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from lockfuzz.data.codec import decode, encode
from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import Point, Schedule
from lockfuzz.oracle.model import CALL_KINDS
from lockfuzz.strategies.steered.steering import Opening, Steering
from lockfuzz.trial.validate import check_schedule

_MOST_KEPT = 150


@dataclass(frozen=True)
class _Stored:
    schedule: Schedule
    hazards: tuple[str, ...]
    points: tuple[Point, ...]
    details: tuple[str, ...]


def load(steering: Steering, examples: Iterable[str]) -> None:
    for example in islice(examples, _MOST_KEPT):
        with suppress(UsageError, ValueError, RecursionError):  # a damaged example is only a lost hint
            stored = decode(_Stored, json.loads(example))
            check_schedule(stored.schedule)
            if stored.schedule[-1].kind in CALL_KINDS:
                trace = tuple(zip(stored.points, stored.details, strict=True))
                steering.offer(example, Opening(stored.schedule, frozenset(stored.hazards), trace))


def dump(steering: Steering) -> tuple[str, ...]:
    """One for each trace, and tonight's rather than an older one."""
    kept = {opening.trace: opening for opening in steering.openings.values()}
    return tuple(_as_text(opening) for opening in list(kept.values())[-_MOST_KEPT:])


def _as_text(opening: Opening) -> str:
    points, details = zip(*opening.trace, strict=True)
    return json.dumps(encode(_Stored(opening.schedule, tuple(sorted(opening.hazards)), points, details)))
