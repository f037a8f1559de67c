"""Runs a finding's schedule again, on a lock that may have been mended since the finding was made.

An edit of the lock can remove the pause points or files that the schedule names, and yet leave the bug. So if the
schedule does not break the lock, variants that use the lock's current points and files are tried too.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lockfuzz.data.exchange import Request
from lockfuzz.data.finding import Finding, name_of
from lockfuzz.data.history import LINE, LOOK, Action, Fault, History, Point, Schedule
from lockfuzz.hazards import HAZARDS
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import codes_of
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.triage.growth import is_bounded
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.serial import UNDECIDED
from lockfuzz.trial.trial import Trial
from lockfuzz.world.kernel.faults import ERRNOS, errors_for
from lockfuzz.world.launch.launcher import Start

_RUNS = 3
_MOST_VARIANTS = 400


@dataclass(frozen=True)
class ReplayOutcome:
    verdict: str
    reason: str
    history: History = ()
    case: Case | None = None


class Replayer:
    def __init__(self, executor: Executor, finding: Finding, *, thorough: bool = True) -> None:
        """With `thorough`, the schedule runs several times in fresh interpreters, and otherwise once."""
        self.executor = executor
        self.finding = finding
        self.thorough = thorough
        self._has_lost_a_point = False
        self.codes = codes_of(finding.invariant)

    def run(self) -> ReplayOutcome:
        schedule = self.finding.schedule
        if obstacle := self._obstacle():
            return ReplayOutcome("inconclusive", f"The schedule cannot run: {obstacle}.")
        outcome = self._repeat(schedule)
        if outcome.verdict != "passed":
            return outcome
        tried = 0
        for variant in self._variants(schedule, 0):
            if tried == _MOST_VARIANTS:
                reason = f"The finding's pause points or files are gone. {tried} others were tried, and more are left."
                return ReplayOutcome("inconclusive", reason, outcome.history)
            tried += 1
            if self._run(variant).first_case(self.codes) and (moved := self._repeat(variant)).verdict != "passed":
                remark = " It now breaks at another pause point or file than the finding names."
                return replace(moved, reason=moved.reason + remark)
        spots = [spot for spot in self.executor.blind_spots if spot.outlasts or self._has_lost_a_point]
        if spots:
            reason = f"It did not break, but it uses {spots[0].name}, which lockfuzz cannot pause, time or reset."
            return ReplayOutcome("inconclusive", reason, outcome.history)
        remark = f" The finding's pause point or file is gone, so {tried} others were tried." if tried else ""
        return replace(outcome, reason=outcome.reason + remark)

    def _obstacle(self) -> str:
        needed, model = {*self.finding.hazards}, model_of(self.executor.traits)
        needed |= {name for name, hazard in HAZARDS.items() if any(map(hazard.is_in, self.finding.schedule))}
        for name in sorted(needed):
            if HAZARDS[name].needs_tracer and not self.executor.can_trace:
                return f"it needs {name}, and tracing is denied ({self.executor.host.denial})"
            if not HAZARDS[name].fits(self.executor.traits):
                return f"it needs {name}, which does not apply to this kind of {model.noun}"
        if any(action.kind == LOOK for action in self.finding.schedule) and not model.race.has_observe:
            return "it needs --observe"
        return ""

    def _run(self, schedule: Schedule, start: Start | None = None, *, detailed: bool = False) -> Trial:
        """Once a race is fixed, one operation may wait for another, so that its result comes after the last step."""
        trial = self.executor.run(schedule, start=start, detailed=detailed)
        if trial.model.has_results_to_come(trial.state) and not trial.first_case(self.codes):
            return self.executor.run(schedule, start=start, detailed=detailed, to_its_end=True)
        return trial

    def _repeat(self, schedule: Schedule) -> ReplayOutcome:
        start = Start.FRESH if self.thorough else None
        trials = [self._run(schedule, start, detailed=not n) for n in range(_RUNS if self.thorough else 1)]
        cases = [case for trial in trials if (case := trial.first_case(self.codes))]
        history = tuple(trials[0].history)
        if cases and is_bounded(self.executor, cases[0]):
            reason = "The count grows at first, but only up to a bound, so this is no leak."
            return ReplayOutcome("passed", reason, history)
        if blind := next((case.blind_spot for case in cases if case.blind_spot), ""):
            return ReplayOutcome("inconclusive", f"It broke, but that may come only from {blind}.", history)
        if len(cases) == len(trials):
            return ReplayOutcome("failed", "It breaks again.", cases[0].history, cases[0])
        if cases:
            reason = f"It broke in only {len(cases)} of {len(trials)} runs."
            return ReplayOutcome("inconclusive", reason, cases[0].history)
        if self.executor.undecided:
            return ReplayOutcome("inconclusive", UNDECIDED, history)
        if not history or not self.executor.setup.can_win:
            return ReplayOutcome("inconclusive", "The schedule cannot run: nobody can acquire this lock.", history)
        reason = "It no longer breaks."
        if others := ", ".join(dict.fromkeys(name_of(case.key) for case in trials[0].cases)):
            reason += f" The schedule does break {others}."
        return ReplayOutcome("passed", reason, history)

    def _variants(self, schedule: Schedule, start: int) -> Iterator[Schedule]:
        """From position `start` on, replaces each point or file that the lock has lost by every one that it has now."""
        for position in range(start, len(schedule)):
            action = schedule[position]
            if action.file:
                changes = [replace(action, file=name) for name in self._files_if_gone(schedule, position)]
            elif action.pause and action.pause.syscall == LINE:
                # Any edit of the lock's code can shift its lines.
                count = dict(self.executor.traits.python.lines).get(CALL_KINDS.get(action.kind, ""), 0)
                changes = _moves(action, [(Point(LINE, nth), Request(LINE)) for nth in range(1, count + 1)])
            elif action.pause or action.fault:
                changes = _moves(action, self._points_if_gone(schedule, position))
            else:
                continue
            for change in changes:
                variant = (*schedule[:position], change, *schedule[position + 1 :])
                yield variant
                yield from self._variants(variant, position + 1)
            if changes:
                return

    def _files_if_gone(self, schedule: Schedule, position: int) -> list[str]:
        """Returns the other files that the step could act on, unless it still works as written."""
        with self.executor.trial() as trial:
            for earlier in schedule[:position]:
                trial.step(earlier)
            names = dict.fromkeys(file.name for file in trial.state.files)
            if trial.step(schedule[position]):
                return []
        return [name for name in names if name != schedule[position].file]

    def _points_if_gone(self, schedule: Schedule, position: int) -> list[tuple[Point, Request]]:
        """Returns every point that the step's call now passes, unless it still reaches its own pause or fault point."""
        action, points = schedule[position], []
        with self.executor.trial() as trial:
            for earlier in schedule[:position]:
                trial.step(earlier)
            for step, later in enumerate(schedule[position:]):
                is_another_call = later.kind in CALL_KINDS and later.worker == action.worker
                if step and (is_another_call or trial.state.call_of(action) is None):
                    break
                event = trial.step(later)
                if event is None:
                    continue
                own = [each for each in event.syscalls if action.is_by(each) and each.nth]
                paused = any(reply.at and action.is_by(reply) for reply in event.replies)
                was_reached = paused if action.pause else any(each.injected for each in own)
                if was_reached:
                    return []
                points += [(Point(each.name, each.nth), each.request.outline) for each in own]
        self._has_lost_a_point = True
        return list(dict.fromkeys(points))


def _moves(action: Action, points: list[tuple[Point, Request]]) -> list[Action]:
    if action.pause or not action.fault:
        return [replace(action, pause=point) for point, _ in points]
    # A system call that has the original's name, but cannot fail with its errno, is tried with all of its own.
    fault, faults = action.fault, []
    for at, request in points:
        errors = errors_for(request)
        if fault.error in errors:
            faults.append(Fault(at, fault.error))
        elif at.syscall == fault.at.syscall and fault.error in ERRNOS:
            faults += [Fault(at, error) for error in errors if error in ERRNOS]
    return [replace(action, fault=each) for each in faults]
