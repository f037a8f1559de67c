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
from lockfuzz.world.launcher import Start

_RUNS = 3
_MOST_VARIANTS = 400  # At most this many variants of a schedule are run. If more are left, the replay is inconclusive.


@dataclass(frozen=True)
class ReplayOutcome:
    verdict: str
    reason: str
    history: History = ()
    case: Case | None = None


class Replayer:
    def __init__(self, executor: Executor, finding: Finding, *, thorough: bool = True) -> None:
        """With `thorough`, the schedule runs several times in fresh interpreters. Otherwise it runs once."""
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
        variants = 0
        for variant in self._variants(schedule, 0):
            if variants == _MOST_VARIANTS:
                reason = (
                    f"The finding's pause points or files are gone. {variants} others were tried, and more are left."
                )
                return ReplayOutcome("inconclusive", reason, outcome.history)
            variants += 1
            if self._case(self._run(variant)) and (moved := self._repeat(variant)).verdict != "passed":
                return replace(
                    moved, reason=f"{moved.reason} It now breaks at another pause point or file than the finding names."
                )
        spots = [spot for spot in self.executor.blind_spots if spot.outlasts or self._has_lost_a_point]
        if spots:
            reason = f"It did not break, but it uses {spots[0].name}, which lockfuzz cannot pause, time or reset."
            return ReplayOutcome("inconclusive", reason, outcome.history)
        if not variants:
            return outcome
        return replace(
            outcome,
            reason=f"{outcome.reason} The finding's pause point or file is gone, so {variants} others were tried.",
        )

    def _obstacle(self) -> str:
        """Returns why the schedule cannot run on this target or machine, or an empty string if it can run."""
        needed = {*self.finding.hazards}
        needed |= {name for name, hazard in HAZARDS.items() if any(map(hazard.is_in, self.finding.schedule))}
        for name in sorted(needed):
            if HAZARDS[name].needs_tracer and not self.executor.can_trace:
                return f"it needs {name}, and tracing is denied ({self.executor.host.denial})"
            if not HAZARDS[name].fits(self.executor.traits):
                return f"it needs {name}, which does not apply to this kind of {model_of(self.executor.traits).noun}"
        if any(action.kind == LOOK for action in self.finding.schedule) and not self.executor.traits.has_observe:
            return "it needs --observe"
        return ""

    def _run(self, schedule: Schedule, start: Start | None = None, *, detailed: bool = False) -> Trial:
        """Runs the schedule. If racing operations are unfinished and nothing broke, reruns it and lets them finish.

        Once a race is fixed, one operation may wait for another, so that its result comes only after the schedule's
        last step.
        """
        trial = self.executor.run(schedule, start=start, detailed=detailed)
        is_waiting = any(not call.paused_at for call in trial.state.calls.values())
        if self.executor.traits.is_race and not self._case(trial) and (is_waiting or trial.state.journal.owed):
            return self.executor.run(schedule, start=start, detailed=detailed, to_its_end=True)
        return trial

    def _case(self, trial: Trial) -> Case | None:
        return trial.first_case(self.codes)

    def _repeat(self, schedule: Schedule) -> ReplayOutcome:
        """Runs the schedule, several times if the replay is thorough, and returns the verdict of those runs."""
        start = Start.FRESH if self.thorough else None
        trials = [self._run(schedule, start, detailed=not n) for n in range(_RUNS if self.thorough else 1)]
        cases = [case for trial in trials if (case := self._case(trial))]
        history = tuple(trials[0].history)
        if cases and is_bounded(self.executor, cases[0]):
            return ReplayOutcome(
                "passed", "The count grows at first, but only up to a bound, so this is no leak.", history
            )
        if blind := next((case.blind_spot for case in cases if case.blind_spot), ""):
            return ReplayOutcome("inconclusive", f"It broke, but that may come only from {blind}.", history)
        if len(cases) == len(trials):
            return ReplayOutcome("failed", "It breaks again.", cases[0].history, cases[0])
        if cases:
            return ReplayOutcome(
                "inconclusive", f"It broke in only {len(cases)} of {len(trials)} runs.", cases[0].history
            )
        if self.executor.undecided:
            return ReplayOutcome("inconclusive", UNDECIDED, history)
        if not history or not self.executor.setup.can_win:
            return ReplayOutcome("inconclusive", "The schedule cannot run: nobody can acquire this lock.", history)
        reason = "It no longer breaks."
        if others := ", ".join(dict.fromkeys(name_of(case.key) for case in trials[0].cases)):
            reason += f" The schedule does break {others}."
        return ReplayOutcome("passed", reason, history)

    def _variants(self, schedule: Schedule, start: int) -> Iterator[Schedule]:
        """Yields copies of the schedule that replace each pause point, fault point or file that the lock has lost.

        Every one that the lock has now is tried as the replacement. Only the steps from position `start` on are
        changed.
        """
        for position in range(start, len(schedule)):
            action = schedule[position]
            if action.file:
                changes = [replace(action, file=name) for name in self._files_if_gone(schedule, position)]
            elif action.pause and action.pause.syscall == LINE:
                # Any edit of the lock's code can shift its lines, so try the pause before each line of the call in
                # turn.
                count = dict(self.executor.traits.lines).get(CALL_KINDS.get(action.kind, ""), 0)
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
        """Returns the files that this step could act on instead, if it can no longer act on the file that it names.

        The list is empty if the step still works as written.
        """
        with self.executor.trial() as trial:
            for earlier in schedule[:position]:
                trial.step(earlier)
            names = dict.fromkeys(file.name for file in trial.state.files)
            if trial.step(schedule[position]):
                return []
        return [name for name in names if name != schedule[position].file]

    def _points_if_gone(self, schedule: Schedule, position: int) -> list[tuple[Point, Request]]:
        """Returns replacements for this step's pause point or fault point, if its call no longer reaches that point.

        The replacements are all the system calls that the call now makes, each with its details, such as its flags. The
        list is empty if the call still reaches the original point.
        """
        action, points = schedule[position], []
        thread_key = action.worker, action.thread
        with self.executor.trial() as trial:
            for earlier in schedule[:position]:
                trial.step(earlier)
            for step, later in enumerate(schedule[position:]):
                if step and (
                    trial.state.call_of(action) is None or (later.kind in CALL_KINDS and later.worker == thread_key[0])
                ):
                    break
                event = trial.step(later)
                if event is None:
                    continue
                own = [each for each in event.syscalls if (each.worker, each.thread) == thread_key and each.nth]
                paused = any(reply.at and (reply.worker, reply.thread) == thread_key for reply in event.replies)
                was_reached = paused if action.pause else any(each.injected for each in own)
                if was_reached:
                    return []
                points += [(Point(each.name, each.nth), each.request.outline) for each in own]
        self._has_lost_a_point = True
        return list(dict.fromkeys(points))


def _moves(action: Action, points: list[tuple[Point, Request]]) -> list[Action]:
    """Returns copies of the action with its pause or its fault moved to each of the points."""
    if action.pause or not action.fault:
        return [replace(action, pause=point) for point, _ in points]
    # Inject the original error at each system call that can fail with it. If a system call has the same name as the
    # original one but cannot fail with that errno, try every errno that it can fail with.
    fault, faults = action.fault, []
    for at, request in points:
        errors = errors_for(request)
        if fault.error in errors:
            faults.append(Fault(at, fault.error))
        elif at.syscall == fault.at.syscall and fault.error in ERRNOS:
            faults += [Fault(at, error) for error in errors if error in ERRNOS]
    return [replace(action, fault=each) for each in faults]
