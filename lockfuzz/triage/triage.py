"""Turns the many violations that a search meets into a few confirmed cases, without losing any violation.

A case is a history whose last step breaks an invariant. To examine a case is to shrink it and then confirm it. A case
that no confirmed case can explain is examined at once. A case that a confirmed case *may* explain could still turn out
to need other hazards, or to be a different race. Such cases wait in a queue and are examined too, but the runs spent on
them are limited to a fixed share of the search's schedules. In the end, every violation is confirmed, is explained by a
confirmed case, or is recorded in the ledger of unconfirmed violations.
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
from lockfuzz.triage.known import Known, category_of
from lockfuzz.triage.ledger import Ledger, Reason
from lockfuzz.triage.needed_setting import setting_needed
from lockfuzz.triage.places import Faults, Location, faults_in, location_of, with_latest_pauses
from lockfuzz.triage.reducer import Reducer, size
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial
from lockfuzz.world.launcher import Start

# Each schedule of the search earns this many runs for examining queued cases. A larger share tells similar bugs apart
# sooner, but leaves less time for the search.
_SHARE_OF_SCHEDULES = 0.35
# Repeats of a confirmed bug are queued until cases with its invariant and hazards have been examined this many times.
_MOST_EXAMINATIONS_OF_A_BUG = 3
# An invariant and set of hazards is given up after this many of its cases have failed to repeat.
_TRIES_AT_A_FLAKY_CASE = 3
_OVERTIME = 2.0  # Triage may run this many seconds past the budget on what could be the run's first failing bug.
# A test may run this many seconds past its budget, since a slow test is better than one that fails for lack of time.
_PATIENT_OVERTIME = 120.0
_RUNS_TO_SHRINK_A_CASE = 20  # Shrinking one case takes roughly this many runs.
_MOST_WAITING = 300  # Once this many cases are queued, new cases are not told apart by where they pause or fail.


class Slot(NamedTuple):
    """Identifies a group of similar cases in the triage queue. Only the smallest case of each group is kept."""

    key: Key
    # This set describes the only pause or failed system call of a possible bug. It is empty for a limit, and for a case
    # that has no such point or several.
    site: frozenset[str]
    has_a_known_place: bool
    faults: Faults


class Triage:
    """Shrinks and confirms the violations of one search, and adds each outcome to `known` or to the ledger."""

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
        self._examinations: Counter[Key] = Counter()
        self._examined: set[Slot] = set()
        self._stated: set[tuple[str, Reason, bool]] = set()
        # This holds the runs that may be spent on queued cases: under False for bugs, and under True for limits.
        self._credit = dict.fromkeys((False, True), 0.0)

    def offer(self, trial: Trial) -> None:
        """Takes the violations of one schedule of the search, and examines a queued case if there is credit for that.

        The search must call this once for each schedule, since each call earns credit.
        """
        for case in self._traced(trial):
            self.consider(case)
        # A schedule that used an unpromised hazard earns credit for examining limits. Any other schedule earns credit
        # for examining bugs.
        is_a_limit = not trial.hazards <= self.promised
        self._credit[is_a_limit] += _SHARE_OF_SCHEDULES
        slots = [slot for slot in self._waiting if self._is_a_limit(slot) == is_a_limit]
        if slots and self._credit[is_a_limit] > 0 and self.time_left() > 0:
            began = self.executor.schedules
            self._examine(self._most_urgent(slots))
            self._credit[is_a_limit] -= self.executor.schedules - began

    def consider(self, case: Case) -> None:
        """Decides whether a case is examined at once, queued, recorded in the ledger, or ignored as a duplicate."""
        if self._flaky[case.key] >= _TRIES_AT_A_FLAKY_CASE:
            return
        if case.blind_spot:
            self._state_once(case, Reason.BLIND)
        elif not case.hazards <= self.hazards:
            self._without_unasked(case)
        elif not self.known.may_explain(case):
            self._examine(case)
        elif self._is_worth_examining(case):
            slot = self._slot(case)
            self._waiting[slot] = min(case, self._waiting.get(slot, case), key=size)

    def seconds_to_finish(self) -> float:
        """Estimates how many seconds `finish` would need for the cases that are queued."""
        runs = sum(_RUNS_TO_SHRINK_A_CASE if self._could_be_a_new_bug(case) else 1 for case in self._waiting.values())
        return runs * self.executor.timing.mean_schedule

    def finish(self, *, everything: bool = False) -> bool:
        """Empties the queue, and examines the cases that could be a new bug. Returns whether no case was passed over.

        With `everything`, the cases that a confirmed case explains are examined too, for as long as there is time.
        """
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
                # A limit may hide a bug, so the case is run once more without its unpromised hazards.
                stripped = self._without(case, case.hazards - self.promised)
                if stripped and stripped.hazards <= self.promised:
                    self.consider(stripped)
        return is_whole

    def adopt(self, case: Case, location: Location | None = None, *, minimal: bool = True) -> None:
        """Adds a confirmed case to the known cases, and calls `on_confirmed`."""
        case = replace(case, setting=setting_needed(self.executor, case))
        self.known.add(case, location or location_of(case), minimal=minimal)
        self.on_confirmed()

    def _traced(self, trial: Trial) -> list[Case]:
        """Returns the trial's cases. If an untraced trial shows something new, it is first run again with the tracer.

        A case that shows only without the tracer is recorded in the ledger, unless a confirmed case may explain it.
        """
        if trial.world.traced or not self.executor.can_trace or all(self.known.has(case.key) for case in trial.cases):
            return trial.cases
        cases, only_untraced = self.executor.retrace(trial)
        for case in only_untraced:
            if not self.known.may_explain(case):
                self.ledger.enter(case.key, Reason.UNTRACED)
        return cases

    def _state_once(self, case: Case, why: Reason) -> None:
        """Records the case in the ledger, unless a case with the same invariant and reason was recorded before.

        Possible bugs and limits are counted separately, so that a limit does not hide a bug. A case that may come from
        a blind spot is shrunk first, and is recorded with its timeline.
        """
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
        """Handles a case that used hazards which nobody asked for, by running it again without those hazards.

        For example, a lease can run out while a call waits, although the `clock` hazard was not asked for.
        """
        if self.known.may_explain(case):
            return
        stripped = self._without(case, case.hazards - self.hazards)
        if stripped and stripped.hazards <= self.hazards:
            self.consider(stripped)
        else:
            self._state_once(case, Reason.NOT_ASKED)

    def _without(self, case: Case, hazards: frozenset[str]) -> Case | None:
        """Runs the case once with all of the given hazards removed, and returns the new case if it still breaks."""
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
        return Slot(
            key=case.key,
            site=sites if is_told_apart else frozenset(),
            has_a_known_place=self.known.has_its_place(case),
            faults=faults if len(faults) == 1 else frozenset(),
        )

    def _is_worth_examining(self, case: Case) -> bool:
        """Returns whether a case should be queued, although a confirmed case may explain it.

        The case may be a different race, may shrink further than the confirmed case, or may turn out to need other
        hazards.
        """
        if not self.known.explains(case):
            return True
        if self.known.has(case.key):
            return case.hazards <= self.promised and self._examinations[case.key] < _MOST_EXAMINATIONS_OF_A_BUG
        slot = self._slot(case)
        return not slot.site or slot not in self._examined

    def _could_be_a_new_bug(self, case: Case) -> bool:
        """Returns whether the case uses only promised hazards, and could be a bug that is not yet confirmed.

        A case that no confirmed case explains could be a new bug. While no confirmed bug fails the run, so could a case
        whose invariant and set of hazards were never examined.
        """
        if not case.hazards <= self.promised or self._flaky[case.key] >= _TRIES_AT_A_FLAKY_CASE:
            return False
        return not self.known.explains(case) or not (
            self.known.fails or self.known.has(case.key) or self._examinations[case.key]
        )

    def _is_a_limit(self, slot: Slot) -> bool:
        _, hazards = slot.key
        return not hazards <= self.promised

    def _most_urgent(self, slots: Iterable[Slot]) -> Case:
        """Removes the most urgent case among the slots from the queue, and returns that case.

        Bugs come before limits, and new places before known ones. After that, cases come first that have few hazards
        and were seldom examined.
        """

        def urgency(slot: Slot) -> tuple[object, ...]:
            invariant, hazards = slot.key
            turns = self._examinations[slot.key] + len(hazards)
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
        """Returns whether time is left. Overtime counts too, while the case could be the run's first failing bug."""
        may_fail_the_run = not self.known.fails and (case is None or case.hazards <= self.promised)
        return self.time_left() + (self.overtime if may_fail_the_run else 0) > 0

    def _reproduce(self, schedule: Schedule, code: str) -> Case | None:
        """Runs the schedule, and returns its case of the invariant `code`, unless that may come from a blind spot."""
        case = self.executor.reproduce(schedule, code)
        return None if case and case.blind_spot else case

    def _examine(self, raw: Case) -> None:
        """Shrinks a case, moves its pauses as late as possible, and confirms the result if it adds anything new."""
        known = self.known
        self._examinations[raw.key] += 1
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
        # Stop if the case has turned into a confirmed one. Only a direct repeat of a confirmed bug is shrunk further,
        # since it may give a shorter schedule.
        if known.has(best.key) and known.explains(best) and (best.key != raw.key or not raw.hazards <= self.promised):
            return
        if not reducer.finished and not known.fails and not best.hazards <= self.promised:
            # A bug must not be reported as a limit, so one run without the unpromised hazards is made even though the
            # time is up.
            stripped = self._without(best, best.hazards - self.promised)
            if stripped and stripped.hazards <= self.promised:
                self._examine(stripped)
                return
        shrunk = reducer.shrink()
        case, location = with_latest_pauses(self.executor, shrunk, partial(self._has_time, shrunk))
        if not self._is_worth_confirming(case, location):
            return
        if not self.executor.is_serializable_after_all(case):
            self._settle(case, location, is_minimal=reducer.finished)
        elif case.history != raw.history and not self.executor.is_serializable_after_all(raw):
            # The original case differs from every serial order, but it shrank into a difference that is only noise,
            # such as a timestamp. The executor has learned about that noise, so the original is shrunk again.
            self._examine(raw)

    def _without_its_past(self, case: Case) -> None:
        """Handles a case whose workers had run earlier schedules, by running the case's own schedule in new workers.

        If that schedule does not break alone, it is joined to the earlier schedules and treated as one long schedule.
        """
        if alone := self._reproduce(case.schedule, case.code):
            # The caller has counted an examination, but the real one is the call below, which counts itself.
            self._examinations[case.key] -= 1
            self._examine(alone)
        elif whole := self._reproduce(case.past + case.schedule, case.code):
            self.consider(whole)
        else:
            self._flaky[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location_of(case).place)

    def _is_worth_confirming(self, case: Case, location: Location) -> bool:
        """Returns whether a shrunk case is smaller than the confirmed case at its place, or adds a place that has room.

        As a side effect, the confirmed case at the same place takes over the sites in the new case's window.
        """
        existing = self.known.at(case.key, location)
        if existing is None:
            return self.known.has_room_for(category_of(case))
        existing.location = existing.location.widened(location.window)
        return size(case) < size(existing.case)

    def _settle(self, case: Case, location: Location, *, is_minimal: bool) -> None:
        """Confirms and adopts a shrunk case, or records in the ledger that there was no time for that.

        A case that could be the run's first failing bug is confirmed even after the budget has ended.
        """
        may_be_the_first_bug = case.hazards <= self.promised and not self.known.fails
        if not may_be_the_first_bug and not (is_minimal and self.time_left() > 0):
            self.ledger.enter(case.key, Reason.NO_TIME, location.place)
        elif confirmed := self._confirm(case, location):
            self.adopt(confirmed, location, minimal=is_minimal)

    def _confirm(self, case: Case, location: Location) -> Case | None:
        """Runs the case again, first in fresh interpreters, to check that it breaks every time.

        Returns the case with source lines and kernel locks added, or None if it was not confirmed.
        """
        executor, again = self.executor, partial(self.executor.reproduce, case.schedule, case.code)
        patience = executor.timing.patience
        fresh = again(start=Start.FRESH, detailed=True)
        if not fresh and executor.timing.patience > patience:
            return None  # The call was only slow and had not hung. From here on, the search waits longer for it.
        if fresh and fresh.blind_spot:
            self._state_once(fresh, Reason.BLIND)
            return None
        repeats = [Start.FRESH, None, None] if case.hazards <= self.promised else [None]
        if fresh and all(again(start=start) for start in repeats):
            return None if is_bounded(executor, fresh) else fresh
        if fresh or not executor.blames_forking(case):
            self._flaky[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location.place)
        return None
