"""Keeps the confirmed cases, and decides whether one of them explains a new violation.

A case is a history whose last step breaks an invariant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lockfuzz.data.finding import Accepted, Key
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.triage.places import Faults, Location, faults_in, location_of

# A category is an invariant, a set of hazards and the kinds of injected errors. Findings in the same category are often
# symptoms of one mistake.
Category = tuple[Key, Faults]

# At most this many places are kept in each category of findings. More would crowd the report.
_MOST_PLACES_OF_A_BUG, _MOST_PLACES_OF_A_LIMIT = 3, 2


@dataclass(eq=False)
class Confirmed:
    """Holds a case that broke its invariant again when it was rerun, and that is reported as a finding."""

    case: Case
    location: Location
    minimal: bool  # This is false if the budget ended before the case was fully shrunk.
    acceptance: Accepted | None  # This is the entry of the user's configuration that accepts the case, if any does.

    @cached_property
    def category(self) -> Category:
        return category_of(self.case)


class Known:
    """Holds the confirmed cases of one target."""

    def __init__(self, promised: frozenset[str], accepted: Sequence[Accepted]) -> None:
        self.promised = promised
        self.accepted = accepted
        self.confirmed: list[Confirmed] = []

    def add(self, case: Case, location: Location, *, minimal: bool) -> None:
        """Adds a confirmed case, replacing any case that has the same invariant, hazards and place."""
        if existing := self.at(case.key, location):
            self.confirmed.remove(existing)
            location = location.widened(existing.location.window)
        fitting = (each for each in self.accepted if each.key == case.key)
        acceptance = next((each for each in fitting if not each.place or location.is_called(each.place)), None)
        self.confirmed.append(Confirmed(case, location, minimal, acceptance))

    def at(self, key: Key, location: Location) -> Confirmed | None:
        """Returns the confirmed case that has this invariant, these hazards and this location, if there is one."""
        return next((each for each in self._of(key) if each.location.is_same(location)), None)

    def has(self, key: Key) -> bool:
        return bool(self._of(key))

    def has_room_for(self, category: Category) -> bool:
        """Returns whether a finding at one more place may be kept in this category.

        A place that the user has accepted by name is not counted, since it could crowd out a place that is not
        accepted.
        """
        (_, hazards), faults = category
        places = [e for e in self.confirmed if e.category == category and not (e.acceptance and e.acceptance.place)]
        if hazards <= self.promised:
            return len(places) < _MOST_PLACES_OF_A_BUG
        # Injected errors fall into many categories, so a limit that needs one keeps only one place in each category.
        return len(places) < (1 if faults else _MOST_PLACES_OF_A_LIMIT)

    @property
    def fails(self) -> bool:
        """Returns whether the run fails, which it does once a bug is confirmed that the user has not accepted."""
        return any(each.case.hazards <= self.promised and not each.acceptance for each in self.confirmed)

    def may_explain(self, case: Case) -> bool:
        """Returns whether the case breaks the invariant of some confirmed case, and uses all hazards of that case."""
        return any(fits(each.case.key, case) for each in self.confirmed)

    def explains(self, case: Case) -> bool:
        """Returns whether a confirmed case accounts for this case, so that this case is unlikely to be a new finding.

        The case must break the same invariant as the confirmed case, and use all of its hazards. It must also pause or
        fail at the same place, unless the confirmed case's category has no room for another place.
        """
        full_categories = (each.category for each in self.confirmed if not self.has_room_for(each.category))
        own_faults = faults_in(case.history)
        is_full = any(fits(key, case) and faults <= own_faults for key, faults in full_categories)
        return is_full or self.has_its_place(case)

    def has_its_place(self, case: Case) -> bool:
        """Returns whether the case pauses or fails at the place of a confirmed case that may explain it."""
        sites = location_of(case).sites
        return any(fits(each.case.key, case) and each.location.is_among(sites) for each in self.confirmed)

    def _of(self, key: Key) -> list[Confirmed]:
        return [each for each in self.confirmed if each.case.key == key]


def category_of(case: Case) -> Category:
    return case.key, faults_in(case.history)


def fits(key: Key, case: Case) -> bool:
    """Returns whether the case breaks the key's invariant, and uses at least the key's hazards."""
    invariant, hazards = key
    return hazards <= case.hazards and reported_as(case.code, hazards) == invariant
