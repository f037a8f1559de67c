"""Keeps the confirmed cases of one target, and decides whether one of them explains a new case."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockfuzz.data.finding import Accepted, Key
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.triage.places import Faults, Location, faults_in, location_of

# Findings with the same key and faults are often symptoms of one mistake, and more would crowd the report.
_MOST_PLACES_OF_A_BUG, _MOST_PLACES_OF_A_LIMIT = 3, 2


@dataclass(eq=False)
class Confirmed:
    case: Case
    location: Location
    faults: Faults
    minimal: bool  # False if the budget ended before the case was fully shrunk.
    acceptance: Accepted | None


class Known:
    def __init__(self, promised: frozenset[str], accepted: Sequence[Accepted]) -> None:
        self.promised = promised
        self.accepted = accepted
        self.confirmed: list[Confirmed] = []

    def is_a_bug(self, case: Case) -> bool:
        """A case that uses a hazard which the target does not promise to survive is a limit instead."""
        return case.hazards <= self.promised

    def add(self, case: Case, location: Location, *, minimal: bool) -> None:
        if existing := self.at(case.key, location):
            self.confirmed.remove(existing)
            location = location.widened(existing.location.window)
        fitting = (each for each in self.accepted if each.key == case.key)
        acceptance = next((each for each in fitting if not each.place or location.is_called(each.place)), None)
        self.confirmed.append(Confirmed(case, location, faults_in(case.history), minimal, acceptance))

    def at(self, key: Key, location: Location) -> Confirmed | None:
        return next((each for each in self._of(key) if each.location.is_same(location)), None)

    def has(self, key: Key) -> bool:
        return bool(self._of(key))

    def has_room_for(self, case: Case) -> bool:
        return not self._is_full(case, faults_in(case.history))

    @property
    def fails(self) -> bool:
        return any(self.is_a_bug(each.case) and not each.acceptance for each in self.confirmed)

    def may_explain(self, case: Case) -> bool:
        return any(fits(each.case.key, case) for each in self.confirmed)

    def explains(self, case: Case) -> bool:
        """A confirmed case that fits must have the same place too, unless no more of its kind would be kept."""
        faults = faults_in(case.history)
        similar = (each for each in self.confirmed if fits(each.case.key, case) and each.faults <= faults)
        return any(self._is_full(each.case, each.faults) for each in similar) or self.has_its_place(case)

    def has_its_place(self, case: Case) -> bool:
        sites = location_of(case).sites
        return any(fits(each.case.key, case) and each.location.is_among(sites) for each in self.confirmed)

    def _is_full(self, case: Case, faults: Faults) -> bool:
        # A finding that is accepted at one place does not count, since it could crowd out one that is not accepted.
        alike = (each for each in self._of(case.key) if each.faults == faults)
        places = sum(not (each.acceptance and each.acceptance.place) for each in alike)
        if self.is_a_bug(case):
            return places >= _MOST_PLACES_OF_A_BUG
        return places >= (1 if faults else _MOST_PLACES_OF_A_LIMIT)  # There are many kinds of fault.

    def _of(self, key: Key) -> list[Confirmed]:
        return [each for each in self.confirmed if each.case.key == key]


def fits(key: Key, case: Case) -> bool:
    """Returns whether the case breaks the key's invariant, and uses at least its hazards."""
    invariant, hazards = key
    return hazards <= case.hazards and reported_as(case.code, hazards) == invariant
