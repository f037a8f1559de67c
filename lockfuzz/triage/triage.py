"""Turns the many violations that a search meets into a few confirmed cases, without losing any.

A case that no confirmed case can explain is examined at once. One that a confirmed case *may* explain could still turn
out to need other hazards, or to be a different race. Such cases wait in the backlog, and get a fixed share of the runs.
In the end, every violation is confirmed, is explained by a confirmed case, or is in the ledger.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lockfuzz.data.finding import Finding, name_of
from lockfuzz.data.history import Schedule
from lockfuzz.data.settings import Settings
from lockfuzz.data.table import table
from lockfuzz.data.words import printable
from lockfuzz.hazards import ACTION_KINDS, HAZARDS, label_of
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.triage.backlog import Backlog
from lockfuzz.triage.growth import is_bounded
from lockfuzz.triage.known import Known
from lockfuzz.triage.ledger import Ledger, Reason
from lockfuzz.triage.places import Location, location_of, with_latest_pauses
from lockfuzz.triage.reducer import Reducer, size
from lockfuzz.triage.replayer import Replayer
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial
from lockfuzz.world.launch.launcher import Start

# The runs that each schedule of the search earns for the backlog. More would tell similar bugs apart sooner.
_SHARE_OF_SCHEDULES = 0.35
# Seconds past the budget for a possible first bug. A slow test is better than one that fails for lack of time.
_OVERTIME, _PATIENT_OVERTIME = 2.0, 120.0


class Triage:
    def __init__(
        self,
        executor: Executor,
        settings: Settings,
        hazards: frozenset[str],
        promised: frozenset[str],
        time_left: Callable[[], float],
        on_confirmed: Callable[[], None],
        is_known_to_hold: Callable[[Schedule, str], bool],
    ) -> None:
        self._executor, self._hazards, self.time_left = executor, hazards, time_left
        self._on_confirmed, self._is_known_to_hold = on_confirmed, is_known_to_hold
        self._overtime = _PATIENT_OVERTIME if settings.budget_starts_at_the_floor else _OVERTIME
        self.known = Known(promised, settings.accepted)
        self.ledger = Ledger(promised, settings.accepted)
        self.fixed: list[str] = []  # The names of the earlier findings that passed when they were replayed.
        self._backlog = Backlog(self.known)
        self._stated: set[tuple[str, Reason, bool]] = set()
        # The runs left for the backlog's limits (True) and bugs (False). Each is earned by schedules of its own kind.
        self._credit = {False: 0.0, True: 0.0}

    def offer(self, trial: Trial) -> None:
        """A search must offer each schedule once, even one that breaks nothing, because each earns credit."""
        for case in self._on_a_ticking_clock(trial):
            self.consider(case)
        is_a_limit = not trial.hazards <= self.known.promised
        self._credit[is_a_limit] += _SHARE_OF_SCHEDULES
        slots = [slot for slot in self._backlog.waiting if slot.is_a_limit == is_a_limit]
        if slots and self._credit[is_a_limit] > 0 and self.time_left() > 0:
            began = self._executor.schedules
            self._examine(self._backlog.pop_most_urgent(slots))
            self._credit[is_a_limit] -= self._executor.schedules - began

    def consider(self, case: Case) -> None:
        if self._backlog.is_flaky(case):
            return
        if case.blind_spot:
            self._state_once(case, Reason.BLIND)
        elif not case.hazards <= self._hazards:
            # For example, a lease can run out while a call waits, although `clock` was not asked for.
            if self.known.may_explain(case):
                return
            if stripped := self._with_only(case, self._hazards):
                self.consider(stripped)
            else:
                self._state_once(case, Reason.NOT_ASKED)
        elif self._backlog.is_new(case):
            self._examine(case)
        else:
            self._backlog.add(case)

    def replay(self, earlier: Finding) -> None:
        """Records whether a finding of an earlier run is fixed, still occurs, or is undecided."""
        is_accepted = any(each.key == earlier.key and each.place in ("", earlier.place) for each in self.known.accepted)
        would_fail = set(earlier.hazards) <= self.known.promised and not is_accepted
        if self.time_left() <= 0:
            if would_fail:
                self.ledger.enter(earlier.key, Reason.NOT_REPLAYED, earlier.place)
            return
        # An earlier run has already confirmed this finding, so one replay is enough. Only a finding that would fail
        # the present run is replayed several times in fresh interpreters.
        outcome = Replayer(self._executor, earlier, thorough=would_fail).run()
        if outcome.verdict == "passed":
            self.fixed.append(name_of(earlier.key))
        elif not outcome.case:
            self.ledger.enter(earlier.key, Reason.UNSURE_REPLAY, earlier.place)
        elif outcome.case.key == earlier.key:
            self._adopt(outcome.case, location_of(outcome.case), earlier.minimal)
        else:
            self.consider(outcome.case)

    def seconds_to_finish(self) -> float:
        return self._backlog.runs_to_finish() * self._executor.timing.mean_schedule

    def finish(self, *, everything: bool = False) -> bool:
        """Empties the backlog, and examines what could be a new bug, or `everything` for as long as there is time.

        Returns True if the backlog was already empty, or if the time sufficed for `everything`.
        """
        backlog, is_whole = self._backlog, True
        while backlog.waiting:
            case = backlog.pop_most_urgent(backlog.waiting)
            if self.time_left() > 0 and everything:
                self._examine(case)
                continue
            is_whole = False
            if backlog.could_be_a_new_bug(case):
                if self._has_time():
                    self._examine(case)
                else:
                    self.ledger.enter(case.key, Reason.NO_TIME, location_of(case).place)
            elif self._has_time() and (bug := self._bug_behind(case)):
                self.consider(bug)
        return is_whole

    def _adopt(self, case: Case, location: Location, minimal: bool) -> None:
        """Adds a confirmed case. If it starts with a setting, such as a version of NFS, the others are tried too."""
        first, *rest = case.schedule
        kind, setting = ACTION_KINDS[first.kind], ""
        if kind.is_a_setting:
            others = (replace(first, how=how) for how in kind.hows if how != first.how)
            too = [each.how for each in others if self._executor.reproduce((each, *rest), case.code)]
            setting = kind.needs_in_words(sorted([first.how, *too]))
        self.known.add(replace(case, setting=setting), location, minimal=minimal)
        self._on_confirmed()

    def _on_a_ticking_clock(self, trial: Trial) -> list[Case]:
        """Returns the trial's cases. If a new one showed on a still clock, the schedule is run again without that."""
        if trial.is_still and not all(self.known.has(case.key) for case in trial.cases):
            return self._executor.recheck(trial)
        return trial.cases

    def _has_time(self, case: Case | None = None) -> bool:
        """There is overtime while nothing fails the run, unless the case is a limit."""
        may_fail_the_run = not self.known.fails and (case is None or self.known.is_a_bug(case))
        return self.time_left() + (self._overtime if may_fail_the_run else 0) > 0

    def _examine(self, raw: Case) -> None:
        """Shrinks the case, moves its pauses later, and confirms it by running it again."""
        known = self.known
        self._backlog.note_examination(raw)
        if is_bounded(self._executor, raw):
            return

        def run(schedule: Schedule) -> Case | None:
            if raw.code == SERIALIZABLE and schedule == reducer.best.schedule[: len(schedule)]:
                return self._executor.break_in(reducer.best.history[: len(schedule)])
            return None if self._is_known_to_hold(schedule, raw.code) else self._reproduce(schedule, raw.code)

        reducer = Reducer(raw, run, lambda: self._has_time(reducer.best))
        reducer.drop_the_bulk()
        reducer.drop_hazards(first=raw.hazards - known.promised)
        best = reducer.best
        # A repeat of a confirmed bug that had the same hazards from the start goes on, since it may get shorter.
        if known.has(best.key) and known.explains(best) and (best.key != raw.key or not known.is_a_bug(raw)):
            return
        # Even when time is up, a bug must not be reported as a limit, which would not fail the run.
        if not reducer.finished and (bug := self._bug_behind(best)):
            self._examine(bug)
            return
        shrunk = reducer.shrink()
        case, location = with_latest_pauses(self._executor, shrunk, partial(self._has_time, shrunk))
        if existing := known.at(case.key, location):
            existing.location = existing.location.widened(location.window)
            if size(case) >= size(existing.case):
                return
        elif not known.has_room_for(case):
            return
        if not self._executor.is_serializable_after_all(case):
            self._settle(case, location, is_minimal=reducer.finished)
        elif case.history != raw.history and not self._executor.is_serializable_after_all(raw):
            # The shrunk case differs from a serial run only in noise, which the executor now knows to ignore.
            self._examine(raw)

    def _bug_behind(self, case: Case) -> Case | None:
        """While nothing fails the run, tries whether a limit also breaks with only the promised hazards."""
        return None if self.known.fails or self.known.is_a_bug(case) else self._with_only(case, self.known.promised)

    def _with_only(self, case: Case, hazards: frozenset[str]) -> Case | None:
        """Runs the case once without its other hazards, and returns the new case if that needs none of them."""
        others, steps = case.hazards - hazards, zip(case.schedule, case.uses, strict=True)
        schedule = tuple(action for action, used in steps if not used & others or action.kind in CALL_KINDS)
        for name in sorted(others):
            schedule = next(HAZARDS[name].removals(schedule, [False] * len(schedule)))
        stripped = self._reproduce(schedule, case.code)
        return stripped if stripped and stripped.hazards <= hazards else None

    def _state_once(self, case: Case, why: Reason) -> None:
        """Enters one case for each invariant and reason in the ledger. Limits count apart, so that they hide no bug."""
        if (kind := (case.code, why, self.known.is_a_bug(case))) in self._stated:
            return
        self._stated.add(kind)
        run = partial(self._executor.reproduce, code=case.code)
        if why is not Reason.BLIND:
            self.ledger.enter(case.key, why)
        elif self._has_time() and not run(case.schedule):
            self.ledger.enter(case.key, Reason.FLAKY)
        else:
            case = Reducer(case, run, self._has_time).shrink()
            labels = [label_of(action, self._executor.traits) for action in case.schedule]
            self.ledger.enter(case.key, why, timeline=f"{printable(case.message)}\n\n{table(labels, case.history)}")

    def _reproduce(self, schedule: Schedule, code: str) -> Case | None:
        case = self._executor.reproduce(schedule, code)
        return None if case and case.blind_spot else case

    def _settle(self, case: Case, location: Location, *, is_minimal: bool) -> None:
        """Adopts the case if it breaks every time, first in fresh interpreters. A first bug gets time for that."""
        executor, known = self._executor, self.known
        may_be_the_first_bug = known.is_a_bug(case) and not known.fails
        if not may_be_the_first_bug and not (is_minimal and self.time_left() > 0):
            self.ledger.enter(case.key, Reason.NO_TIME, location.place)
            return
        again = partial(executor.reproduce, case.schedule, case.code)
        patience = executor.timing.patience
        fresh = again(start=Start.FRESH, detailed=True)
        if not fresh and executor.timing.patience > patience:
            return  # The call was only slow and had not hung. From here on, the search waits longer for it.
        # A race has broken in forked workers already, and each of its runs starts several whole programs.
        repeats = [Start.FRESH, None, None] if known.is_a_bug(case) and not case.operations else [None]
        if fresh and fresh.blind_spot:
            self._state_once(fresh, Reason.BLIND)
        elif fresh and all(again(start=start) for start in repeats):
            if not is_bounded(executor, fresh):
                self._adopt(fresh, location, is_minimal)
        elif fresh or not executor.blames_forking(case):
            self._backlog.failures_to_repeat[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location.place)
