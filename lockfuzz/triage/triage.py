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
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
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

# For each schedule that the search runs, this many runs may be spent on shrinking queued violations. A larger number
# tells similar bugs apart sooner, but leaves less time for the search.
_SHARE_OF_SCHEDULES = 0.35
# A confirmed bug that is seen again may shrink to a shorter schedule. So its repeats are queued, until violations with
# its invariant and hazards have been shrunk this many times.
_MOST_EXAMINATIONS_OF_A_BUG = 3
# Once this many violations with the same invariant and hazards have failed to repeat, further ones are ignored.
_TRIES_AT_A_FLAKY_CASE = 3
# While no bug fails the run yet, shrinking a possible bug may go on for this many seconds past the time budget.
_OVERTIME = 2.0
# A test may run this many seconds past its budget, since a slow test is better than one that fails for lack of time.
_PATIENT_OVERTIME = 120.0
_RUNS_TO_SHRINK_A_CASE = 20  # Shrinking one case takes roughly this many runs.
# Once this many violations are queued, new ones are no longer told apart by where they pause or fail.
_MOST_WAITING = 300


class Slot(NamedTuple):
    """Identifies a group of similar violations that wait to be shrunk. Only the smallest of each group is kept."""

    key: Key
    # For a possible bug with exactly one pause or failed system call, this set describes that point. It is empty if
    # there is no such point or several, or if the violation uses a hazard that the lock need not survive.
    site: frozenset[str]
    has_a_known_place: bool
    faults: Faults


class Triage:
    """Shrinks and reruns the violations of one search, and records each as confirmed or unconfirmed."""

    def __init__(
        self,
        executor: Executor,
        hazards: frozenset[str],
        known: Known,
        time_left: Callable[[], float],
        on_confirmed: Callable[[], None],
        *,
        is_patient: bool = False,
        is_known_to_hold: Callable[[Schedule, str], bool] = lambda schedule, code: False,
    ) -> None:
        self.executor = executor
        self._is_known_to_hold = is_known_to_hold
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
        self._results: set[tuple[str, ...]] = set()
        self._stated: set[tuple[str, Reason, bool]] = set()
        # This is how many runs may still be spent on shrinking queued violations. The key is False for possible bugs,
        # and True for violations that use a hazard which the lock need not survive.
        self._credit = dict.fromkeys((False, True), 0.0)

    def offer(self, trial: Trial) -> None:
        """Takes the violations of one schedule that the search has run, and may shrink and confirm a queued violation.

        The search must call this once for each schedule, because each call adds to the number of runs that may be spent
        on queued violations.
        """
        for case in self._traced(trial):
            self.consider(case)
        # Two allowances of runs are kept for shrinking queued violations. A schedule that used a hazard which the lock
        # need not survive adds to the allowance for violations with such hazards. Any other adds to the one for bugs.
        is_a_limit = not trial.hazards <= self.promised
        self._credit[is_a_limit] += _SHARE_OF_SCHEDULES
        slots = [slot for slot in self._waiting if self._is_a_limit(slot) == is_a_limit]
        if slots and self._credit[is_a_limit] > 0 and self.time_left() > 0:
            began = self.executor.schedules
            self._examine(self._most_urgent(slots))
            self._credit[is_a_limit] -= self.executor.schedules - began

    def consider(self, case: Case) -> None:
        """Decides whether a violation is shrunk at once, queued, recorded as unconfirmed, or ignored as a duplicate."""
        if self._flaky[case.key] >= _TRIES_AT_A_FLAKY_CASE:
            return
        if case.blind_spot:
            self._state_once(case, Reason.BLIND)
        elif not case.hazards <= self.hazards:
            self._without_unasked(case)
        elif self._is_new(case):
            self._examine(case)
        elif self._is_worth_examining(case):
            slot = self._slot(case)
            self._waiting[slot] = min(case, self._waiting.get(slot, case), key=size)

    def _is_new(self, case: Case) -> bool:
        """A race that has other results than any before, at another place, is likely to be another race."""
        if not self.known.may_explain(case):
            return True
        has_new_results = case.code == SERIALIZABLE and case.results not in self._results
        return has_new_results and case.hazards <= self.promised and not self.known.explains(case)

    def seconds_to_finish(self) -> float:
        """Estimates how many seconds `finish` would need to work through the queued violations."""
        runs = sum(_RUNS_TO_SHRINK_A_CASE if self._could_be_a_new_bug(case) else 1 for case in self._waiting.values())
        return runs * self.executor.timing.mean_schedule

    def finish(self, *, everything: bool = False) -> bool:
        """Empties the queue of violations, and shrinks and confirms those that could be a new bug.

        With `everything`, the others are shrunk and confirmed too, for as long as there is time. Returns True if the
        queue was already empty, or if `everything` was set and the time sufficed.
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
                # This violation used hazards that the lock need not survive. If it also happens without them it is a
                # bug, so run it once more with those hazards removed.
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
        """Returns the violations of a schedule. If it showed a new one by a shortcut, it is rerun without.

        The shortcuts are a clock that stands still, and a run with no tracer.

        A violation that shows only without the tracer is recorded as unconfirmed, unless a confirmed one may explain
        it.
        """
        if not self.executor.can_trace or all(self.known.has(case.key) for case in trial.cases):
            return trial.cases
        if trial.world.traced:
            return self.executor.recheck(trial) if trial.world.clock.is_still else trial.cases
        cases, only_untraced = self.executor.retrace(trial)
        for case in only_untraced:
            if not self.known.may_explain(case):
                self.ledger.enter(case.key, Reason.UNTRACED)
        return cases

    def _state_once(self, case: Case, why: Reason) -> None:
        """Records a violation as unconfirmed, unless one with the same invariant and reason was recorded before.

        Violations that use a hazard which the lock need not survive are counted separately, so that they cannot hide a
        possible bug. A violation that may be due to something that lockfuzz cannot control is shrunk first, and is
        recorded with a table of its steps.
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
        """Runs a violation's schedule again without the hazards that it used although the user did not ask for them.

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
        """Runs a violation's schedule once without the given hazards, and returns the new violation if there is one."""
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
        """Returns whether a violation should be queued for shrinking, although it resembles a confirmed one.

        It may be a different race, may shrink further than the confirmed one, or may turn out to need other hazards.
        """
        if (
            case.code == SERIALIZABLE
            and self.known.fails
            and self.known.has(case.key)
            and case.results in self._results
        ):
            return False
        if not self.known.explains(case):
            return True
        if self.known.has(case.key):
            return case.hazards <= self.promised and self._examinations[case.key] < _MOST_EXAMINATIONS_OF_A_BUG
        slot = self._slot(case)
        return not slot.site or slot not in self._examined

    def _could_be_a_new_bug(self, case: Case) -> bool:
        """Returns whether a violation could be a bug that is not yet confirmed.

        It must use only hazards that the lock has to survive. It then qualifies if no confirmed violation explains it.
        While no bug fails the run yet, it also qualifies if no violation with its invariant and hazards was ever
        shrunk.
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
        """Removes and returns the queued violation that should be shrunk next, choosing among the groups in `slots`.

        Possible bugs come before violations that use a hazard which the lock need not survive. Next, those that pause
        or fail at new points come first, and then those that have few hazards and whose kind was seldom shrunk before.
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
        """Returns whether time is left to work on a violation.

        Extra time is allowed while no bug fails the run yet and this violation could be one.
        """
        may_fail_the_run = not self.known.fails and (case is None or case.hazards <= self.promised)
        return self.time_left() + (self.overtime if may_fail_the_run else 0) > 0

    def _reproduce(self, schedule: Schedule, code: str) -> Case | None:
        """Runs the schedule, and returns its violation of the invariant `code`, or None if it has none.

        A violation that may be due to something that lockfuzz cannot control also gives None.
        """
        case = self.executor.reproduce(schedule, code)
        return None if case and case.blind_spot else case

    def _examine(self, raw: Case) -> None:
        """Shrinks a violation, moves its pauses later, and confirms it if it is new or shorter than before."""
        known = self.known
        self._examinations[raw.key] += 1
        self._examined.add(self._slot(raw))
        self._results.add(raw.results)
        if is_bounded(self.executor, raw):
            return

        def run(schedule: Schedule) -> Case | None:
            if raw.code == SERIALIZABLE and schedule == reducer.best.schedule[: len(schedule)]:
                return self.executor.break_in(reducer.best.history[: len(schedule)])
            return None if self._is_known_to_hold(schedule, raw.code) else self._reproduce(schedule, raw.code)

        reducer = Reducer(raw, run, lambda: self._has_time(reducer.best))
        reducer.drop_the_end()
        reducer.drop_most_pauses()
        reducer.drop_refusals()
        reducer.drop_the_start()
        reducer.drop_hazards(first=raw.hazards - self.promised)
        best = reducer.best
        # Stop if a confirmed violation explains what is left after dropping hazards. The exception is a repeat of a
        # confirmed bug that had the same hazards from the start. That is shrunk further, since it may give a shorter
        # schedule.
        if known.has(best.key) and known.explains(best) and (best.key != raw.key or not raw.hazards <= self.promised):
            return
        if not reducer.finished and not known.fails and not best.hazards <= self.promised:
            # Time is up, but the schedule still has hazards that the lock need not survive. Run it once without them
            # anyway, because otherwise a real bug could be reported as a finding that does not fail the run.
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
            # The original schedule gave results that no one-at-a-time order gives, but the shrunk one differs only in
            # noise, such as a timestamp. The executor now knows to ignore that noise, so shrink the original again.
            self._examine(raw)

    def _is_worth_confirming(self, case: Case, location: Location) -> bool:
        """Returns whether a shrunk violation is a shorter form of a confirmed one, or is a new one.

        A new one counts only while the report has fewer than the maximum number of similar findings. If the violation
        repeats a confirmed race, this also records that pausing at the violation's system calls shows that race.
        """
        existing = self.known.at(case.key, location)
        if existing is None:
            return self.known.has_room_for(category_of(case))
        existing.location = existing.location.widened(location.window)
        return size(case) < size(existing.case)

    def _settle(self, case: Case, location: Location, *, is_minimal: bool) -> None:
        """Confirms a shrunk violation by rerunning it and keeps it, or records that there was no time for that.

        While no bug fails the run yet, a violation that could be one is confirmed even after the time budget has ended.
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
        # A race has broken in forked workers already, and each of its runs starts several whole programs.
        repeats = [Start.FRESH, None, None] if case.hazards <= self.promised and not case.operations else [None]
        if fresh and all(again(start=start) for start in repeats):
            return None if is_bounded(executor, fresh) else fresh
        if fresh or not executor.blames_forking(case):
            self._flaky[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location.place)
        return None
