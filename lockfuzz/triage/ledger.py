"""Records the violations that no finding explains, so that none is lost silently."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

from lockfuzz.data.finding import Accepted, Key, name_of
from lockfuzz.data.results import Result, Unconfirmed


class Reason(Enum):
    """Each value completes a sentence that starts with the invariant."""

    FLAKY = "broke once, but not every time its schedule was run again."
    NO_TIME = "broke in one more schedule, which the budget left no time to confirm. Raise --budget."
    NOT_REPLAYED = "is known from an earlier run, but the budget ended before it was replayed. Raise --budget."
    UNSURE_REPLAY = "is known from an earlier run, but its replay was inconclusive."
    BLIND = "broke, but that may come only from a blind spot."
    NOT_ASKED = "broke, but not all of these hazards were asked for."


class Ledger:
    def __init__(self, promised: frozenset[str], accepted: Sequence[Accepted]) -> None:
        self._promised = promised
        self._accepted_anywhere = {each.key for each in accepted if not each.place}
        self._entries: dict[Unconfirmed, bool] = {}  # True for a doubt, which would be a bug, and false for a note.

    def enter(self, key: Key, why: Reason, place: str = "", timeline: str = "") -> None:
        invariant, hazards = key
        is_doubt = hazards <= self._promised and why is not Reason.NOT_ASKED
        anywhere = key in self._accepted_anywhere or not is_doubt
        remark = f"{name_of(key)} {why.value}" + (f" Place: {place}." if place and not anywhere else "")
        entry = Unconfirmed(invariant, tuple(sorted(hazards)), remark, None if anywhere else place, timeline)
        self._entries[entry] = is_doubt

    @property
    def has_doubts(self) -> bool:
        return any(self._entries.values())

    def added_to(self, result: Result) -> Result:
        entries = [each for each in self._entries if not any(map(each.is_settled_by, result.findings))]
        doubts = dict.fromkeys(each.remark for each in entries if self._entries[each])
        notes = dict.fromkeys(each.remark for each in entries if not self._entries[each])
        return replace(
            result, unconfirmed=tuple(entries), doubts=(*result.doubts, *doubts), notes=(*result.notes, *notes)
        )
