"""Turns the many violations that a search meets into a few confirmed cases. None is dropped.

A violation that no known case can explain is shrunk at once. One that a known case *may* explain could still need
other hazards, or be another race, so those are shrunk too, but only in a fixed share of the schedules. In the end
each is confirmed, explained by one that is, or in the ledger.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lockfuzz.data.finding import Key
from lockfuzz.data.history import Schedule
from lockfuzz.data.table import table
from lockfuzz.data.words import printable
from lockfuzz.hazards import HAZARDS, label_of
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.triage.growth import is_bounded
from lockfuzz.triage.known import Known, sort_of
from lockfuzz.triage.ledger import Ledger, Reason
from lockfuzz.triage.needed_setting import setting_needed
from lockfuzz.triage.places import Faults, Location, faults_in, location_of, with_latest_pauses
from lockfuzz.triage.reducer import Reducer, size
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial
from lockfuzz.world.launcher import Start

_SHARE_OF_SCHEDULES = 0.35  # more tells variants apart sooner, and leaves less for the search
_SECOND_LOOKS_AT_A_BUG = 3
_TRIES_AT_A_FLAKY_CASE = 3
_OVERTIME = 2.0  # seconds past the budget for what could be the run's first failing bug
_PATIENT_OVERTIME = 120.0  # for a test, which had better take longer than fail for want of time
_RUNS_FOR_A_SUSPECT = 20  # about what it takes to shrink one
_MOST_WAITING = 300


class Slot(NamedTuple):
    """Of the cases that wait in one slot, only the smallest is kept."""

    key: Key
    site: frozenset[str]  # of what would be a bug, if it has just one
    has_a_known_place: bool
    faults: Faults


class Triage:
    def __init__(
        self,
        executor: Executor,
        hazards: frozenset[str],
        known: Known,
        time_left: Callable[[], float],
        on_confirmed: Callable[[], None],
        *,
        is_patient: bool = False,
    ) -> None:
        self.executor = executor
        self.hazards = hazards
        self.known = known
        self.promised = known.promised
        self.time_left = time_left
        self.on_confirmed = on_confirmed
        self.overtime = _PATIENT_OVERTIME if is_patient else _OVERTIME
        self.ledger = Ledger(known.promised, known.accepted)
        self._flaky: Counter[Key] = Counter()
        self._waiting: dict[Slot, Case] = {}
        self._looks: Counter[Key] = Counter()
        self._examined: set[Slot] = set()
        self._stated: set[tuple[str, Reason, bool]] = set()
        self._credit = dict.fromkeys((False, True), 0.0)  # In runs, for second looks at bugs and at limits.

    def offer(self, trial: Trial) -> None:
        """Once for each schedule of the search."""
        for case in self._traced(trial):
            self.consider(case)
        # A schedule that looked for limits pays for a second look at one, and any other for a second look at a bug.
        is_a_limit = not trial.hazards <= self.promised
        self._credit[is_a_limit] += _SHARE_OF_SCHEDULES
        slots = [slot for slot in self._waiting if self._is_a_limit(slot) == is_a_limit]
        if slots and self._credit[is_a_limit] > 0 and self.time_left() > 0:
            began = self.executor.schedules
            self._examine(self._most_urgent(slots))
            self._credit[is_a_limit] -= self.executor.schedules - began

    def consider(self, case: Case) -> None:
        if self._flaky[case.key] >= _TRIES_AT_A_FLAKY_CASE:
            return
        if case.rests_on:
            self._state_once(case, Reason.BLIND)
        elif not case.hazards <= self.hazards:
            self._without_unasked(case)
        elif not self.known.may_explain(case):
            self._examine(case)
        elif self._is_worth_a_look(case):
            slot = self._slot(case)
            self._waiting[slot] = min(case, self._waiting.get(slot, case), key=size)

    def seconds_to_finish(self) -> float:
        runs = sum(_RUNS_FOR_A_SUSPECT if self._could_be_a_new_bug(case) else 1 for case in self._waiting.values())
        return runs * self.executor.timing.mean_schedule

    def finish(self, *, everything: bool = False) -> bool:
        """Settle what still waits. `everything` also shrinks what is explained. Say whether there was time for that."""
        is_whole = True
        while self._waiting:
            case = self._most_urgent(self._waiting)
            if self.time_left() > 0 and everything:
                self._examine(case)
                continue
            is_whole = False
            if self._could_be_a_new_bug(case):
                if self._has_time():
                    self._examine(case)
                else:
                    self.ledger.enter(case.key, Reason.NO_TIME, location_of(case).place)
            elif self._has_time() and not self.known.fails and not case.hazards <= self.promised:
                stripped = self._without(case, case.hazards - self.promised)  # a limit may have hidden a bug
                if stripped and stripped.hazards <= self.promised:
                    self.consider(stripped)
        return is_whole

    def adopt(self, case: Case, location: Location | None = None, *, minimal: bool = True) -> None:
        case = replace(case, setting=setting_needed(self.executor, case))
        self.known.add(case, location or location_of(case), minimal=minimal)
        self.on_confirmed()

    def _traced(self, trial: Trial) -> list[Case]:
        if trial.world.traced or not self.executor.can_trace or all(self.known.has(case.key) for case in trial.cases):
            return trial.cases
        cases, only_untraced = self.executor.retrace(trial)
        for case in only_untraced:
            if not self.known.may_explain(case):
                self.ledger.enter(case.key, Reason.UNTRACED)
        return cases

    def _state_once(self, case: Case, why: Reason) -> None:
        """The first of each invariant stands for the rest. One that may be a bug is not hidden by a limit."""
        if (kind := (case.code, why, case.hazards <= self.promised)) in self._stated:
            return
        self._stated.add(kind)
        run = partial(self.executor.reproduce, code=case.code)
        if why is not Reason.BLIND:
            self.ledger.enter(case.key, why)
        elif self._has_time() and not run(case.schedule):
            self.ledger.enter(case.key, Reason.FLAKY)
        else:
            case = Reducer(case, run, self._has_time).shrink()
            labels = [label_of(action, self.executor.traits) for action in case.schedule]
            self.ledger.enter(case.key, why, timeline=f"{printable(case.message)}\n\n{table(labels, case.history)}")

    def _without_unasked(self, case: Case) -> None:
        """A lease can run out while a call waits, though nobody asked for time to pass."""
        if self.known.may_explain(case):
            return
        stripped = self._without(case, case.hazards - self.hazards)
        if stripped and stripped.hazards <= self.hazards:
            self.consider(stripped)
        else:
            self._state_once(case, Reason.NOT_ASKED)

    def _without(self, case: Case, hazards: frozenset[str]) -> Case | None:
        """In one run, with all of these hazards taken out."""
        kept = [
            action
            for action, used in zip(case.schedule, case.uses, strict=True)
            if not used & hazards or action.kind in CALL_KINDS
        ]
        schedule = tuple(kept)
        for name in sorted(hazards):
            schedule = next(HAZARDS[name].removals(schedule, [False] * len(schedule)))
        return self._reproduce(schedule, case.code)

    def _slot(self, case: Case) -> Slot:
        sites = location_of(case).sites
        is_told_apart = len(sites) == 1 and len(self._waiting) < _MOST_WAITING and case.hazards <= self.promised
        faults = faults_in(case.history)
        site, known = sites if is_told_apart else frozenset(), self.known.has_its_place(case)
        return Slot(case.key, site, known, faults if len(faults) == 1 else frozenset())

    def _is_worth_a_look(self, case: Case) -> bool:
        """It may be another race, shrink further than the first, or turn out to need other hazards."""
        if not self.known.explains(case):
            return True
        if self.known.has(case.key):
            return case.hazards <= self.promised and self._looks[case.key] < _SECOND_LOOKS_AT_A_BUG
        slot = self._slot(case)
        return not slot.site or slot not in self._examined

    def _could_be_a_new_bug(self, case: Case) -> bool:
        """One at a new place. Or, while every bug so far is accepted, one with hazards that were never looked at."""
        if not case.hazards <= self.promised or self._flaky[case.key] >= _TRIES_AT_A_FLAKY_CASE:
            return False
        return not self.known.explains(case) or not (
            self.known.fails or self.known.has(case.key) or self._looks[case.key]
        )

    def _is_a_limit(self, slot: Slot) -> bool:
        return not slot.key[1] <= self.promised

    def _most_urgent(self, slots: Iterable[Slot]) -> Case:
        def urgency(slot: Slot) -> tuple[object, ...]:
            invariant, hazards = slot.key
            turns = self._looks[slot.key] + len(hazards)
            return (
                self._is_a_limit(slot),
                slot.has_a_known_place,
                turns,
                invariant,
                sorted(hazards),
                sorted(slot.site),
                sorted(slot.faults),
            )

        return self._waiting.pop(min(slots, key=urgency))

    def _has_time(self, case: Case | None = None) -> bool:
        may_fail_the_run = not self.known.fails and (case is None or case.hazards <= self.promised)
        return self.time_left() + (self.overtime if may_fail_the_run else 0) > 0

    def _reproduce(self, schedule: Schedule, code: str) -> Case | None:
        case = self.executor.reproduce(schedule, code)
        return None if case and case.rests_on else case

    def _examine(self, raw: Case) -> None:
        known = self.known
        self._looks[raw.key] += 1
        self._examined.add(self._slot(raw))
        if raw.past:
            self._without_its_past(raw)
            return
        if is_bounded(self.executor, raw):
            return
        reducer = Reducer(raw, partial(self._reproduce, code=raw.code), lambda: self._has_time(reducer.best))
        reducer.drop_refusals()
        reducer.drop_the_start()
        reducer.drop_hazards(first=raw.hazards - self.promised)
        best = reducer.best
        if known.has(best.key) and known.explains(best) and (best.key != raw.key or not raw.hazards <= self.promised):
            return
        if not reducer.finished and not known.fails and not best.hazards <= self.promised:
            # Out of time or not, a bug must not pass for a limit.
            stripped = self._without(best, best.hazards - self.promised)
            if stripped and stripped.hazards <= self.promised:
                self._examine(stripped)
                return
        shrunk = reducer.shrink()
        case, location = with_latest_pauses(self.executor, shrunk, partial(self._has_time, shrunk))
        if not self._is_news(case, location):
            return
        if not self.executor.is_serializable_after_all(case):
            self._settle(case, location, is_minimal=reducer.finished)
        elif case.history != raw.history and not self.executor.is_serializable_after_all(
            raw
        ):  # A real difference shrank into noise.
            self._examine(raw)

    def _without_its_past(self, case: Case) -> None:
        """Its workers had run other schedules. It needs none of them, or it is one long schedule with them."""
        if alone := self._reproduce(case.schedule, case.code):
            self._looks[case.key] -= 1  # the look has yet to come
            self._examine(alone)
        elif whole := self._reproduce(case.past + case.schedule, case.code):
            self.consider(whole)
        else:
            self._flaky[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location_of(case).place)

    def _is_news(self, case: Case, location: Location) -> bool:
        rival = self.known.at(case.key, location)
        if rival is None:
            return self.known.has_room_for(sort_of(case))
        rival.location = rival.location.widened(location.window)
        return size(case) < size(rival.case)

    def _settle(self, case: Case, location: Location, *, is_minimal: bool) -> None:
        may_be_the_first_bug = case.hazards <= self.promised and not self.known.fails
        if not may_be_the_first_bug and not (is_minimal and self.time_left() > 0):
            self.ledger.enter(case.key, Reason.NO_TIME, location.place)
        elif confirmed := self._confirm(case, location):
            self.adopt(confirmed, location, minimal=is_minimal)

    def _confirm(self, case: Case, location: Location) -> Case | None:
        """In fresh interpreters. Return the case with source lines and kernel locks."""
        executor, again = self.executor, partial(self.executor.reproduce, case.schedule, case.code)
        patience = executor.timing.patience
        fresh = again(start=Start.FRESH, detailed=True)
        if not fresh and executor.timing.patience > patience:
            return None  # the call was only slow, and the search now knows to wait for it
        if fresh and fresh.rests_on:
            self._state_once(fresh, Reason.BLIND)
            return None
        repeats = [Start.FRESH, None, None] if case.hazards <= self.promised else [None]
        if fresh and all(again(start=start) for start in repeats):
            return None if is_bounded(executor, fresh) else fresh
        if fresh or not executor.blames_forking(case):
            self._flaky[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location.place)
        return None
