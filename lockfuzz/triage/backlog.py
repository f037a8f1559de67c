"""Decides which cases are worth examining although they resemble a confirmed one, and in which order."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from lockfuzz.data.finding import Key
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.triage.known import Known
from lockfuzz.triage.places import Faults, faults_in, location_of
from lockfuzz.triage.reducer import size

_MOST_EXAMINATIONS_OF_A_BUG = 3  # A confirmed bug that is seen again may shrink to a shorter schedule.
_TRIES_AT_A_FLAKY_CASE = 3
_RUNS_TO_SHRINK_A_CASE = 20
_MOST_WAITING = 300  # Beyond this, cases are no longer told apart by their sites.


class Slot(NamedTuple):
    """A group of similar cases, of which only the smallest waits."""

    key: Key
    is_a_limit: bool
    site: frozenset[str]  # Empty, except for a possible bug with exactly one site.
    has_a_known_place: bool
    faults: Faults


class Backlog:
    def __init__(self, known: Known) -> None:
        self.known = known
        self.waiting: dict[Slot, Case] = {}
        self.failures_to_repeat: Counter[Key] = Counter()
        self._examinations: Counter[Key] = Counter()
        self._examined: set[Slot] = set()
        self._results: set[tuple[str, ...]] = set()

    def is_flaky(self, case: Case) -> bool:
        return self.failures_to_repeat[case.key] >= _TRIES_AT_A_FLAKY_CASE

    def is_new(self, case: Case) -> bool:
        """A race that has other results than any before, at another place, is likely to be another race."""
        if not self.known.may_explain(case):
            return True
        has_new_results = case.code == SERIALIZABLE and case.results not in self._results
        return has_new_results and self.known.is_a_bug(case) and not self.known.explains(case)

    def could_be_a_new_bug(self, case: Case) -> bool:
        """While nothing fails the run, even an explained case could, if none with its key has been examined."""
        known = self.known
        if not known.is_a_bug(case) or self.is_flaky(case):
            return False
        return not known.explains(case) or not (known.fails or known.has(case.key) or self._examinations[case.key])

    def add(self, case: Case) -> None:
        if self._is_worth_examining(case):
            slot = self._slot(case)
            self.waiting[slot] = min(case, self.waiting.get(slot, case), key=size)

    def note_examination(self, case: Case) -> None:
        self._examinations[case.key] += 1
        self._examined.add(self._slot(case))
        self._results.add(case.results)

    def runs_to_finish(self) -> int:
        return sum(_RUNS_TO_SHRINK_A_CASE if self.could_be_a_new_bug(case) else 1 for case in self.waiting.values())

    def pop_most_urgent(self, slots: Iterable[Slot]) -> Case:
        def urgency(slot: Slot) -> tuple[object, ...]:
            invariant, hazards = slot.key
            turns = self._examinations[slot.key] + len(hazards)
            tie_breakers = invariant, sorted(hazards), sorted(slot.site), sorted(slot.faults)
            return slot.is_a_limit, slot.has_a_known_place, turns, tie_breakers

        return self.waiting.pop(min(slots, key=urgency))

    def _slot(self, case: Case) -> Slot:
        sites, faults = location_of(case).sites, faults_in(case.history)
        is_told_apart = len(sites) == 1 and len(self.waiting) < _MOST_WAITING and self.known.is_a_bug(case)
        return Slot(
            key=case.key,
            is_a_limit=not self.known.is_a_bug(case),
            site=sites if is_told_apart else frozenset(),
            has_a_known_place=self.known.has_its_place(case),
            faults=faults if len(faults) == 1 else frozenset(),
        )

    def _is_worth_examining(self, case: Case) -> bool:
        """It is if it may be a different race, shrink further than the confirmed case, or need other hazards."""
        known = self.known
        if case.code == SERIALIZABLE and known.fails and known.has(case.key) and case.results in self._results:
            return False
        if not known.explains(case):
            return True
        if known.has(case.key):
            return known.is_a_bug(case) and self._examinations[case.key] < _MOST_EXAMINATIONS_OF_A_BUG
        slot = self._slot(case)
        return not slot.site or slot not in self._examined
