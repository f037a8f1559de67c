"""Runs a finding's schedule again, on a lock that may have been mended since."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from .hazards import HAZARDS
from .history import Action, Fault, History, Point, Schedule
from .judge import Case
from .lab import Lab, Trial
from .model import CALL_KINDS
from .results import Finding, name_of
from .world.faults import errors_for
from .world.stage import Start

_RUNS = 3
_MOST_VARIANTS = 400


@dataclass(frozen=True)
class Outcome:
    verdict: str
    reason: str
    history: History = ()
    case: Case | None = None


class Replayer:
    def __init__(self, lab: Lab, finding: Finding, *, thorough: bool = True) -> None:
        """`thorough` runs it several times, in fresh interpreters."""
        self.lab = lab
        self.finding = finding
        self.thorough = thorough
        self.codes = ("one-holder", "frees-up") if finding.invariant == "last-release" else (finding.invariant,)

    def run(self) -> Outcome:
        schedule = self.finding.schedule
        if obstacle := self._obstacle():
            return Outcome("inconclusive", f"The schedule cannot run: {obstacle}.")
        outcome = self._repeat(schedule)
        if outcome.verdict != "passed":
            return outcome
        variants = 0
        for variant in islice(self._variants(schedule, 0), _MOST_VARIANTS):
            variants += 1
            if self._case(self.lab.run(variant)) and (moved := self._repeat(variant)).verdict != "passed":
                return replace(moved, reason=f"{moved.reason} Its point inside the call has moved.")
        tried = f" Its point inside the call is gone, so {variants} others were tried." * bool(variants)
        return replace(outcome, reason=outcome.reason + tried)

    def _obstacle(self) -> str:
        needed = {*self.finding.hazards}
        needed |= {name for name, hazard in HAZARDS.items() if any(map(hazard.is_in, self.finding.schedule))}
        for name in sorted(needed):
            if HAZARDS[name].needs_tracer and not self.lab.can_trace:
                return f"it needs {name}, and tracing is denied ({self.lab.stage.denial})"
            if not HAZARDS[name].fits(self.lab.traits):
                return f"it needs {name}, which does not apply to this kind of lock"
        return ""

    def _case(self, trial: Trial) -> Case | None:
        return next((case for case in trial.cases if case.code in self.codes), None)

    def _repeat(self, schedule: Schedule) -> Outcome:
        start = Start.FRESH if self.thorough else None
        trials = [self.lab.run(schedule, start=start, detailed=not n) for n in range(_RUNS if self.thorough else 1)]
        cases = [case for trial in trials if (case := self._case(trial))]
        history = tuple(trials[0].history)
        if len(cases) == len(trials):
            return Outcome("failed", "It breaks again.", cases[0].history, cases[0])
        if cases:
            return Outcome("inconclusive", f"It broke in only {len(cases)} of {len(trials)} runs.", cases[0].history)
        if not history or not self.lab.can_win:
            return Outcome("inconclusive", "The schedule cannot run: nobody can acquire this lock.", history)
        others = ", ".join(dict.fromkeys(name_of(case.key) for case in trials[0].cases))
        return Outcome("passed", "It no longer breaks." + f" The schedule does break {others}." * bool(others), history)

    def _variants(self, schedule: Schedule, start: int) -> Iterator[Schedule]:
        """The schedule with each point that is gone put at every other point of its call."""
        for position in range(start, len(schedule)):
            action = schedule[position]
            if not (action.pause or action.fault):
                continue
            points = self._points_if_gone(schedule, position)
            for change in _moves(action, points):
                variant = (*schedule[:position], change, *schedule[position + 1 :])
                yield variant
                yield from self._variants(variant, position + 1)
            if points:
                return

    def _points_if_gone(self, schedule: Schedule, position: int) -> list[tuple[Point, str]]:
        action, points = schedule[position], []
        lane = action.worker, action.thread
        with self.lab.trial() as trial:
            for earlier in schedule[:position]:
                trial.step(earlier)
            for step, later in enumerate(schedule[position:]):
                if step and (
                    trial.state.call_of(action) is None or (later.kind in CALL_KINDS and later.worker == lane[0])
                ):
                    break
                event = trial.step(later)
                if event is None:
                    continue
                own = [each for each in event.syscalls if (each.worker, each.thread) == lane and each.nth]
                paused = any(reply.at and (reply.worker, reply.thread) == lane for reply in event.replies)
                if paused if action.pause else any(each.injected for each in own):
                    return []
                points += [(Point(each.name, each.nth), each.detail) for each in own]
        return list(dict.fromkeys(points))


def _moves(action: Action, points: list[tuple[Point, str]]) -> list[Action]:
    if action.pause or not action.fault:
        return [replace(action, pause=point) for point, _ in points]
    error = action.fault.error
    return [replace(action, fault=Fault(at, error)) for at, detail in points if error in errors_for(at.syscall, detail)]
