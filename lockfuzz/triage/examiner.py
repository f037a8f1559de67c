"""Examines a case: shrinks it, moves its pauses later, and confirms it by running it again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lockfuzz.data.history import Schedule
from lockfuzz.data.table import table
from lockfuzz.data.words import printable
from lockfuzz.hazards import HAZARDS, label_of
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants.operations import SERIALIZABLE
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.triage.backlog import Backlog
from lockfuzz.triage.growth import is_bounded
from lockfuzz.triage.ledger import Ledger, Reason
from lockfuzz.triage.places import Location, with_latest_pauses
from lockfuzz.triage.reducer import Reducer, size
from lockfuzz.trial.executor import Executor
from lockfuzz.world.launch.launcher import Start


@dataclass
class Examiner:
    executor: Executor
    backlog: Backlog
    ledger: Ledger
    time_left: Callable[[], float]
    overtime: float
    is_known_to_hold: Callable[[Schedule, str], bool]
    adopt: Callable[[Case, Location, bool], None]  # The last argument says whether the case is fully shrunk.
    _stated: set[tuple[str, Reason, bool]] = field(default_factory=set)

    def has_time(self, case: Case | None = None) -> bool:
        """There is overtime while nothing fails the run, unless the case is a limit."""
        known = self.backlog.known
        may_fail_the_run = not known.fails and (case is None or known.is_a_bug(case))
        return self.time_left() + (self.overtime if may_fail_the_run else 0) > 0

    def examine(self, raw: Case) -> None:
        known = self.backlog.known
        self.backlog.note_examination(raw)
        if is_bounded(self.executor, raw):
            return

        def run(schedule: Schedule) -> Case | None:
            if raw.code == SERIALIZABLE and schedule == reducer.best.schedule[: len(schedule)]:
                return self.executor.break_in(reducer.best.history[: len(schedule)])
            return None if self.is_known_to_hold(schedule, raw.code) else self._reproduce(schedule, raw.code)

        reducer = Reducer(raw, run, lambda: self.has_time(reducer.best))
        reducer.drop_the_bulk()
        reducer.drop_hazards(first=raw.hazards - known.promised)
        best = reducer.best
        # A repeat of a confirmed bug that had the same hazards from the start goes on, since it may get shorter.
        if known.has(best.key) and known.explains(best) and (best.key != raw.key or not known.is_a_bug(raw)):
            return
        # Even when time is up, a bug must not be reported as a limit, which would not fail the run.
        if not reducer.finished and (bug := self.bug_behind(best)):
            self.examine(bug)
            return
        shrunk = reducer.shrink()
        case, location = with_latest_pauses(self.executor, shrunk, partial(self.has_time, shrunk))
        if existing := known.at(case.key, location):
            existing.location = existing.location.widened(location.window)
            if size(case) >= size(existing.case):
                return
        elif not known.has_room_for(case):
            return
        if not self.executor.is_serializable_after_all(case):
            self._settle(case, location, is_minimal=reducer.finished)
        elif case.history != raw.history and not self.executor.is_serializable_after_all(raw):
            # The shrunk case differs from a serial run only in noise, which the executor now knows to ignore.
            self.examine(raw)

    def bug_behind(self, case: Case) -> Case | None:
        """While nothing fails the run, tries whether a limit also breaks with only the promised hazards."""
        known = self.backlog.known
        return None if known.fails or known.is_a_bug(case) else self.with_only(case, known.promised)

    def with_only(self, case: Case, hazards: frozenset[str]) -> Case | None:
        """Runs the case once without its other hazards, and returns the new case if that needs none of them."""
        others, steps = case.hazards - hazards, zip(case.schedule, case.uses, strict=True)
        schedule = tuple(action for action, used in steps if not used & others or action.kind in CALL_KINDS)
        for name in sorted(others):
            schedule = next(HAZARDS[name].removals(schedule, [False] * len(schedule)))
        stripped = self._reproduce(schedule, case.code)
        return stripped if stripped and stripped.hazards <= hazards else None

    def state_once(self, case: Case, why: Reason) -> None:
        """Enters one case for each invariant and reason in the ledger. Limits count apart, so that they hide no bug."""
        if (kind := (case.code, why, self.backlog.known.is_a_bug(case))) in self._stated:
            return
        self._stated.add(kind)
        run = partial(self.executor.reproduce, code=case.code)
        if why is not Reason.BLIND:
            self.ledger.enter(case.key, why)
        elif self.has_time() and not run(case.schedule):
            self.ledger.enter(case.key, Reason.FLAKY)
        else:
            case = Reducer(case, run, self.has_time).shrink()
            labels = [label_of(action, self.executor.traits) for action in case.schedule]
            self.ledger.enter(case.key, why, timeline=f"{printable(case.message)}\n\n{table(labels, case.history)}")

    def _reproduce(self, schedule: Schedule, code: str) -> Case | None:
        case = self.executor.reproduce(schedule, code)
        return None if case and case.blind_spot else case

    def _settle(self, case: Case, location: Location, *, is_minimal: bool) -> None:
        """Adopts the case if it breaks every time, first in fresh interpreters. A first bug gets time for that."""
        executor, known = self.executor, self.backlog.known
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
            self.state_once(fresh, Reason.BLIND)
        elif fresh and all(again(start=start) for start in repeats):
            if not is_bounded(executor, fresh):
                self.adopt(fresh, location, is_minimal)
        elif fresh or not executor.blames_forking(case):
            self.backlog.failures_to_repeat[case.key] += 1
            self.ledger.enter(case.key, Reason.FLAKY, location.place)
