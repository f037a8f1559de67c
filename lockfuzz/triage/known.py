"""The cases that have been confirmed, and what they explain."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lockfuzz.data.finding import Accepted, Key
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.triage.places import Faults, Location, faults_in, location_of

# Findings of one sort may well be the faces of one mistake.
Sort = tuple[Key, Faults]

# Places kept for each sort. More would fill a report.
_MOST_PLACES_OF_A_BUG, _MOST_PLACES_OF_A_LIMIT = 3, 2


@dataclass(eq=False)
class Confirmed:
    case: Case
    location: Location
    minimal: bool
    acceptance: Accepted | None

    @cached_property
    def sort(self) -> Sort:
        return sort_of(self.case)


class Known:
    def __init__(self, promised: frozenset[str], accepted: Sequence[Accepted]) -> None:
        self.promised = promised
        self.accepted = accepted
        self.confirmed: list[Confirmed] = []

    def add(self, case: Case, location: Location, *, minimal: bool) -> None:
        if rival := self.at(case.key, location):
            self.confirmed.remove(rival)
            location = location.widened(rival.location.window)
        fitting = (each for each in self.accepted if each.key == case.key)
        acceptance = next((each for each in fitting if not each.place or location.is_called(each.place)), None)
        self.confirmed.append(Confirmed(case, location, minimal, acceptance))

    def at(self, key: Key, location: Location) -> Confirmed | None:
        return next((each for each in self._of(key) if each.location.is_same(location)), None)

    def has(self, key: Key) -> bool:
        return bool(self._of(key))

    def has_room_for(self, sort: Sort) -> bool:
        """A place that is accepted by name takes none, or it could crowd out one that is not."""
        key, faults = sort
        places = [e for e in self.confirmed if e.sort == sort and not (e.acceptance and e.acceptance.place)]
        most = _MOST_PLACES_OF_A_BUG if key[1] <= self.promised else _MOST_PLACES_OF_A_LIMIT
        if faults and not key[1] <= self.promised:
            most = 1  # errors come in many sorts
        return len(places) < most

    @property
    def fails(self) -> bool:
        return any(each.case.hazards <= self.promised and not each.acceptance for each in self.confirmed)

    def may_explain(self, case: Case) -> bool:
        """Whether the case has the invariant of a known one, and at least its hazards."""
        return any(fits(each.case.key, case) for each in self.confirmed)

    def explains(self, case: Case) -> bool:
        """Whether it also pauses or fails where that one does, or no further place of that one is wanted."""
        full, own = (each.sort for each in self.confirmed if not self.has_room_for(each.sort)), faults_in(case.history)
        is_full = any(fits(key, case) and faults <= own for key, faults in full)
        return is_full or self.has_its_place(case)

    def has_its_place(self, case: Case) -> bool:
        sites = location_of(case).sites
        return any(fits(each.case.key, case) and each.location.is_among(sites) for each in self.confirmed)

    def _of(self, key: Key) -> list[Confirmed]:
        return [each for each in self.confirmed if each.case.key == key]


def sort_of(case: Case) -> Sort:
    return case.key, faults_in(case.history)


def fits(key: Key, case: Case) -> bool:
    invariant, hazards = key
    return hazards <= case.hazards and reported_as(case.code, hazards) == invariant
