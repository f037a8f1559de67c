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

# Findings are in the same category if they have the same invariant, hazards and kinds of injected errors. Such findings
# are often symptoms of one mistake.
Category = tuple[Key, Faults]

# Findings that differ only in where they pause or fail would crowd the report, so at most this many are kept. The
# second number is for findings that need a hazard which the lock does not promise to survive.
_MOST_PLACES_OF_A_BUG, _MOST_PLACES_OF_A_LIMIT = 3, 2


@dataclass(eq=False)
class Confirmed:
    """Holds a case that broke its invariant again when it was rerun, and that is reported as a finding."""

    case: Case
    location: Location
    minimal: bool  # This is false if the budget ended before the case was fully shrunk.
    # If the user's configuration says that this violation must not fail the run, this is the entry that says so.
    acceptance: Accepted | None

    @cached_property
    def category(self) -> Category:
        return category_of(self.case)


class Known:
    """Holds the violations of one target that have been confirmed by running them again."""

    def __init__(self, promised: frozenset[str], accepted: Sequence[Accepted]) -> None:
        self.promised = promised
        self.accepted = accepted
        self.confirmed: list[Confirmed] = []

    def add(self, case: Case, location: Location, *, minimal: bool) -> None:
        """Adds a confirmed violation, replacing any with the same invariant, hazards and equivalent pause points."""
        if existing := self.at(case.key, location):
            self.confirmed.remove(existing)
            location = location.widened(existing.location.window)
        fitting = (each for each in self.accepted if each.key == case.key)
        acceptance = next((each for each in fitting if not each.place or location.is_called(each.place)), None)
        self.confirmed.append(Confirmed(case, location, minimal, acceptance))

    def at(self, key: Key, location: Location) -> Confirmed | None:
        """Returns the confirmed violation with this invariant, these hazards and equivalent pause points, or None."""
        return next((each for each in self._of(key) if each.location.is_same(location)), None)

    def has(self, key: Key) -> bool:
        return bool(self._of(key))

    def has_room_for(self, category: Category) -> bool:
        """Returns whether one more finding with this invariant, these hazards and these kinds of error may be kept.

        A finding that the user has accepted at one specific pause point is not counted, since it could crowd out a
        finding that is not accepted.
        """
        (_, hazards), faults = category
        places = [e for e in self.confirmed if e.category == category and not (e.acceptance and e.acceptance.place)]
        if hazards <= self.promised:
            return len(places) < _MOST_PLACES_OF_A_BUG
        # These findings need a hazard that the lock does not promise to survive. If they also need an injected error,
        # only one is kept for each kind of error, because there are many kinds.
        return len(places) < (1 if faults else _MOST_PLACES_OF_A_LIMIT)

    @property
    def fails(self) -> bool:
        """Returns whether the run fails, which it does once a bug is confirmed that the user has not accepted."""
        return any(each.case.hazards <= self.promised and not each.acceptance for each in self.confirmed)

    def may_explain(self, case: Case) -> bool:
        """Returns whether this violation has the invariant and all the hazards of some confirmed violation."""
        return any(fits(each.case.key, case) for each in self.confirmed)

    def explains(self, case: Case) -> bool:
        """Returns whether a confirmed violation accounts for this one, so that it is unlikely to be a new finding.

        This violation must break the same invariant as the confirmed one, and use all of its hazards. It must also
        pause or fail at equivalent points, unless so many similar findings are confirmed that no more would be kept.
        """
        full_categories = (each.category for each in self.confirmed if not self.has_room_for(each.category))
        own_faults = faults_in(case.history)
        is_full = any(fits(key, case) and faults <= own_faults for key, faults in full_categories)
        return is_full or self.has_its_place(case)

    def has_its_place(self, case: Case) -> bool:
        """Returns whether a confirmed violation may explain this one, and both pause or fail at equivalent points."""
        sites = location_of(case).sites
        return any(fits(each.case.key, case) and each.location.is_among(sites) for each in self.confirmed)

    def _of(self, key: Key) -> list[Confirmed]:
        return [each for each in self.confirmed if each.case.key == key]


def category_of(case: Case) -> Category:
    return case.key, faults_in(case.history)


def fits(key: Key, case: Case) -> bool:
    """Returns whether the violation breaks the invariant in `key`, and uses at least the hazards in `key`."""
    invariant, hazards = key
    return hazards <= case.hazards and reported_as(case.code, hazards) == invariant
