"""Turns the many violations that a search meets into a few confirmed cases: one for each invariant and set of hazards.

A violation that no known case can explain is shrunk at once. One that a known case *may* explain could still
need more hazards, or fewer, so those are shrunk too, but only in a fixed share of the schedules.
"""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

from lockfuzz.data.finding import Key
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import reported_as
from lockfuzz.triage.reducer import Reducer, size
from lockfuzz.trial.executor import Executor
from lockfuzz.world.launcher import Start

_SHARE_OF_SCHEDULES = 0.35  # more tells variants apart sooner, and leaves less for the search
_SECOND_LOOKS_AT_A_BUG = 3
_TRIES_AT_A_FLAKY_CASE = 3
_OVERTIME_FOR_THE_FIRST_BUG = 2.0  # seconds


class Triage:
    def __init__(
        self,
        executor: Executor,
        hazards: frozenset[str],
        promised: frozenset[str],
        time_left: Callable[[], float],
        on_confirmed: Callable[[Case, bool], None],
        known_elsewhere: Collection[Key],
    ) -> None:
        self.known_elsewhere = known_elsewhere  # to the searches beside this one. It grows as they go
        self.executor = executor
        self.hazards = hazards
        self.promised = promised
        self.time_left = time_left
        self.on_confirmed = on_confirmed
        self.known: dict[Key, Case] = {}
        self.flaky: Counter[Key] = Counter()
        self._waiting: dict[Key, Case] = {}
        self._looks: Counter[Key] = Counter()
        self._credit = 0.0

    def offer(self, cases: list[Case]) -> None:
        """Once for each schedule of the search."""
        self._credit += _SHARE_OF_SCHEDULES
        for case in cases:
            if not case.hazards <= self.hazards or self.flaky[case.key] >= _TRIES_AT_A_FLAKY_CASE:
                continue
            if not self._is_explained(case):
                self._examine(case)
            elif not self._is_known(case.key) or self._deserves_a_second_look(case.key):
                rival = self._waiting.get(case.key)
                self._waiting[case.key] = min(case, rival, key=size) if rival else case
        if self._waiting and self._credit > 0:
            before = self.executor.schedules
            self._examine(self._waiting.pop(min(self._waiting, key=self._urgency)))
            self._credit -= self.executor.schedules - before

    def explains(self, cases: list[Case]) -> bool:
        return all(self._is_known(case.key) for case in cases)

    def finish(self) -> None:
        """Look at all that still waits, as an exhaustive search must before it claims anything."""
        while self._waiting and self.time_left() > 0:
            self._examine(self._waiting.pop(min(self._waiting, key=self._urgency)))

    def adopt(self, case: Case, *, minimal: bool = True) -> None:
        self.known[case.key] = case
        self.on_confirmed(case, minimal)

    def confirm(self, case: Case) -> Case | None:
        """In fresh interpreters. Return the case with source lines and kernel locks."""
        executor, again = self.executor, partial(self.executor.reproduce, case.schedule, case.code)
        patience = executor.timing.patience
        fresh = again(start=Start.FRESH, detailed=True)
        if not fresh and executor.timing.patience > patience:
            return None  # the call was only slow, and the search now knows to wait for it
        repeats = [Start.FRESH, None, None] if case.hazards <= self.promised else [None]
        if fresh and all(again(start=start) for start in repeats):
            return fresh
        if fresh or not executor.blames_forking(case):
            self.flaky[case.key] += 1
        return None

    def _is_explained(self, case: Case) -> bool:
        keys = (*self.known, *self.known_elsewhere)
        return any(hazards <= case.hazards and reported_as(case.code, hazards) == name for name, hazards in keys)

    def _is_known(self, key: Key) -> bool:
        """To this search, or to another beside it."""
        return key in self.known or key in self.known_elsewhere

    def _deserves_a_second_look(self, key: Key) -> bool:
        """It may shrink further than the first, or turn out to need fewer hazards."""
        return key[1] <= self.promised and self._looks[key] < _SECOND_LOOKS_AT_A_BUG

    def _urgency(self, key: Key) -> tuple[object, ...]:
        return not key[1] <= self.promised, self._looks[key] + len(key[1]), key[0], sorted(key[1])

    def _examine(self, raw: Case) -> None:
        is_first_bug = raw.hazards <= self.promised and not any(key[1] <= self.promised for key in self.known)
        overtime = _OVERTIME_FOR_THE_FIRST_BUG if is_first_bug else 0
        if self.time_left() <= 0 and not is_first_bug:
            return
        self._looks[raw.key] += 1
        reducer = Reducer(raw, partial(self.executor.reproduce, code=raw.code), lambda: self.time_left() + overtime > 0)
        reducer.drop_refusals()
        reducer.drop_hazards(first=raw.hazards - self.promised)
        if self._is_known(reducer.best.key) and (reducer.best.key != raw.key or not raw.hazards <= self.promised):
            return
        case = reducer.shrink()
        rival = self.known.get(case.key)
        if rival and size(rival) <= size(case):
            return
        if not rival and case.key in self.known_elsewhere:
            return
        is_worth_it = is_first_bug or (reducer.finished and self.time_left() > 0)
        if is_worth_it and (confirmed := self.confirm(case)):
            self.adopt(confirmed, minimal=reducer.finished)
