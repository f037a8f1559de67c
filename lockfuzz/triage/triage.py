"""Turns the many violations that a search meets into a few confirmed cases, without losing any.

A case that no confirmed case can explain is examined at once. One that a confirmed case *may* explain could still turn
out to need other hazards, or to be a different race. Such cases wait in the backlog, and get a fixed share of the runs.
In the end, every violation is confirmed, is explained by a confirmed case, or is in the ledger.
"""

from collections.abc import Callable
from dataclasses import replace

from lockfuzz.data.history import Schedule
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.oracle.checker import Case
from lockfuzz.triage.backlog import Backlog
from lockfuzz.triage.examiner import Examiner
from lockfuzz.triage.known import Known
from lockfuzz.triage.ledger import Ledger, Reason
from lockfuzz.triage.places import Location, location_of
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial

# The runs that each schedule of the search earns for the backlog. More would tell similar bugs apart sooner.
_SHARE_OF_SCHEDULES = 0.35
# Seconds past the budget for a possible first bug. A slow test is better than one that fails for lack of time.
_OVERTIME, _PATIENT_OVERTIME = 2.0, 120.0


class Triage:
    def __init__(
        self,
        executor: Executor,
        hazards: frozenset[str],
        known: Known,
        time_left: Callable[[], float],
        on_confirmed: Callable[[], None],
        *,
        is_patient: bool,
        is_known_to_hold: Callable[[Schedule, str], bool],
    ) -> None:
        self._executor = executor
        self._hazards = hazards
        self._known = known
        self._on_confirmed = on_confirmed
        self._backlog = Backlog(known)
        self.ledger = Ledger(known.promised, known.accepted)
        overtime = _PATIENT_OVERTIME if is_patient else _OVERTIME
        self.examiner = Examiner(
            executor, self._backlog, self.ledger, time_left, overtime, is_known_to_hold, self.adopt
        )
        # The runs left for the backlog's limits (True) and bugs (False). Each is earned by schedules of its own kind.
        self._credit = {False: 0.0, True: 0.0}

    def offer(self, trial: Trial) -> None:
        """A search must offer each schedule once, even one that breaks nothing, because each earns credit."""
        for case in self._on_a_ticking_clock(trial):
            self.consider(case)
        is_a_limit = not trial.hazards <= self._known.promised
        self._credit[is_a_limit] += _SHARE_OF_SCHEDULES
        slots = [slot for slot in self._backlog.waiting if slot.is_a_limit == is_a_limit]
        if slots and self._credit[is_a_limit] > 0 and self.examiner.time_left() > 0:
            began = self._executor.schedules
            self.examiner.examine(self._backlog.pop_most_urgent(slots))
            self._credit[is_a_limit] -= self._executor.schedules - began

    def consider(self, case: Case) -> None:
        if self._backlog.is_flaky(case):
            return
        if case.blind_spot:
            self.examiner.state_once(case, Reason.BLIND)
        elif not case.hazards <= self._hazards:
            # For example, a lease can run out while a call waits, although `clock` was not asked for.
            if self._known.may_explain(case):
                return
            if stripped := self.examiner.with_only(case, self._hazards):
                self.consider(stripped)
            else:
                self.examiner.state_once(case, Reason.NOT_ASKED)
        elif self._backlog.is_new(case):
            self.examiner.examine(case)
        else:
            self._backlog.add(case)

    def seconds_to_finish(self) -> float:
        return self._backlog.runs_to_finish() * self._executor.timing.mean_schedule

    def finish(self, *, everything: bool = False) -> bool:
        """Empties the backlog, and examines what could be a new bug, or `everything` for as long as there is time.

        Returns True if the backlog was already empty, or if the time sufficed for `everything`.
        """
        backlog, examiner = self._backlog, self.examiner
        is_whole = True
        while backlog.waiting:
            case = backlog.pop_most_urgent(backlog.waiting)
            if examiner.time_left() > 0 and everything:
                examiner.examine(case)
                continue
            is_whole = False
            if backlog.could_be_a_new_bug(case):
                if examiner.has_time():
                    examiner.examine(case)
                else:
                    self.ledger.enter(case.key, Reason.NO_TIME, location_of(case).place)
            elif examiner.has_time() and (bug := examiner.bug_behind(case)):
                self.consider(bug)
        return is_whole

    def adopt(self, case: Case, location: Location | None = None, minimal: bool = True) -> None:
        """Adds a confirmed case. If it starts with a setting, such as a version of NFS, the others are tried too."""
        first, *rest = case.schedule
        kind, setting = ACTION_KINDS[first.kind], ""
        if kind.is_a_setting:
            others = (replace(first, how=how) for how in kind.hows if how != first.how)
            too = [each.how for each in others if self._executor.reproduce((each, *rest), case.code)]
            setting = kind.needs_in_words(sorted([first.how, *too]))
        self._known.add(replace(case, setting=setting), location or location_of(case), minimal=minimal)
        self._on_confirmed()

    def _on_a_ticking_clock(self, trial: Trial) -> list[Case]:
        """Returns the trial's cases. If a new one showed on a still clock, the schedule is run again without that."""
        if trial.is_still and not all(self._known.has(case.key) for case in trial.cases):
            return self._executor.recheck(trial)
        return trial.cases
