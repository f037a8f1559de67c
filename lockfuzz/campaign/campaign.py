"""Checks one target within a budget: replays what is known, searches, and gives a verdict."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding, Key, name_of
from lockfuzz.data.results import Result, Unconfirmed
from lockfuzz.data.settings import Settings
from lockfuzz.data.verdict import with_verdict
from lockfuzz.hazards import HAZARDS
from lockfuzz.oracle.checker import Case
from lockfuzz.triage.replayer import Replayer
from lockfuzz.triage.triage import Triage
from lockfuzz.triage.write_up import write_up
from lockfuzz.trial.executor import Trial

TRACING_HELP = (
    "allow ptrace and seccomp (in Docker: --cap-add=SYS_PTRACE; with Yama: kernel.yama.ptrace_scope of 0 or 1), "
    "and do not run under strace or a debugger"
)
_PROGRESS_SECONDS = 0.25
_MOST_EXTRA_SCHEDULES = 25  # past a count that was asked for, while a hazard is untried
_MOST_PAUSE_POINTS = 200  # named in a report
_SHARE_KEPT_BACK = 0.02  # of the budget, for ending and writing the report
_MOST_KEPT_BACK = 0.25  # of the budget, for one more schedule as slow as the slowest


class Campaign:
    """It is the context of its search."""

    def __init__(self, fixture: Fixture, settings: Settings, began: float, report: Callable[[Result], None]) -> None:
        self.fixture = fixture
        self.executor = fixture.executor
        self.settings = settings
        self.began = began
        self.report = report
        traits = self.executor.traits
        fitting = frozenset(name for name, hazard in HAZARDS.items() if hazard.fits(traits))
        by_default = {name for name in fitting if HAZARDS[name].is_promised(traits)}
        self.promised = frozenset({*by_default, *traits.promises, *settings.promise} - settings.no_promise)
        self.asked = fitting if settings.hazards is None else settings.hazards
        if settings.with_promised:
            self.asked |= self.promised & fitting
        self.impossible = dict.fromkeys(self.asked - fitting, "it does not apply to this kind of lock")
        if denial := self.executor.host.denial:
            denied = [name for name in self.asked & fitting if HAZARDS[name].needs_tracer]
            self.impossible |= dict.fromkeys(denied, f"tracing is denied ({denial})")
        self.hazards = self.asked - set(self.impossible)
        self.triage = Triage(
            self.executor, self.hazards, self.promised, self._time_left, self._confirmed, fixture.inbox.news
        )
        self.findings: dict[Key, Finding] = {}
        self.fixed: list[str] = []
        self.tried: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.pause_points: set[str] = set()
        self.covered = ""
        self.examples: tuple[str, ...] = ()
        self._reported = 0.0

    def run(self) -> Result:
        self.report(self.result())
        self._replay_earlier()
        if self.executor.setup.can_win:
            self._search()
        return self.result()

    def untried(self) -> list[str]:
        return sorted(self.hazards - set(self.tried))

    def goes_on(self) -> bool:
        settings = self.settings
        if self._has_its_bug():
            return False
        # A few more schedules are better than a verdict that says something was never tried.
        is_short = self.untried() or not (self.counts["busy"] or self.counts["waiting"])
        limit = settings.schedules + (_MOST_EXTRA_SCHEDULES if is_short and settings.schedules else 0)
        return not 0 < limit <= self.counts["schedules"] and self._time_left() > settings.budget * _SHARE_KEPT_BACK

    def finished(self, trial: Trial) -> None:
        self.counts["schedules"] += 1
        self.counts["actions"] += len(trial.history)
        self.tried.update(trial.hazards or ["none"])
        for event in trial.history:
            for reply in event.replies:
                self.counts[reply.status] += 1
                if reply.at and len(self.pause_points) < _MOST_PAUSE_POINTS:
                    nth = f" #{reply.at.nth}" if reply.at.nth > 1 else ""
                    self.pause_points.add(f"{reply.at.syscall} {reply.at.file}".strip() + nth)
        self.triage.offer(self._traced_cases(trial))
        if self._seconds() - self._reported > _PROGRESS_SECONDS:
            self._reported = self._seconds()
            self.report(replace(self.result(), findings=()))

    def result(self) -> Result:
        flaky = [key for key in self.triage.flaky if key not in self.findings]
        unsure = {key: f"{name_of(key)} broke once, but not every time its schedule was run again." for key in flaky}
        notes = [*self.fixture.learned.notes, *(text for key, text in unsure.items() if not key[1] <= self.promised)]
        if self.settings.search == "exhaustive" and not self.covered:
            advice = "" if self._has_its_bug() else " Raise --budget, or lower --bounds."
            notes.append(f"The exhaustive search did not finish, so it claims nothing.{advice}")
        if self.executor.host.denial:
            notes.append(f"Only whole calls were tried. To try the rest, {TRACING_HELP}.")
        result = Result(
            target=self.fixture.target.name,
            verdict="",
            schedules=self.counts["schedules"],
            actions=self.counts["actions"],
            seconds=round(self._seconds(), 2),
            exhausted=bool(self.covered),
            covered=self.covered,
            learned=self.fixture.description,
            version=self.fixture.version,
            promises=tuple(sorted(self.promised)),
            tried=dict(sorted(self.tried.items())),
            not_tried=dict.fromkeys(self.untried(), "the search ended before any schedule used it") | self.impossible,
            wins=self.counts["held"],
            refusals=self.counts["busy"] + self.counts["waiting"],
            pause_points=tuple(sorted(self.pause_points)),
            file_system=self.fixture.file_system,
            doubts=tuple(text for key, text in unsure.items() if key[1] <= self.promised),
            notes=tuple(notes),
            fixed=tuple(self.fixed),
            findings=tuple(self.findings.values()),
            unconfirmed=tuple(Unconfirmed(key[0], tuple(sorted(key[1])), text) for key, text in unsure.items()),
            _examples=self.examples,
        )
        return with_verdict(result)

    def _traced_cases(self, trial: Trial) -> list[Case]:
        if not trial.cases or trial.world.traced or not self.executor.can_trace or self.triage.explains(trial.cases):
            return trial.cases
        return self.executor.traced_cases(trial)

    def _search(self) -> None:
        if self.settings.search == "exhaustive":
            from lockfuzz.strategies.exhaustive.explorer import run_search as search_exhaustively

            covered = search_exhaustively(self)
            self.triage.finish()
            self.covered = covered if self._time_left() > 0 else ""
        else:
            from lockfuzz.strategies.machine import run_search

            self.examples = run_search(self)

    def _replay_earlier(self) -> None:
        accepted = {each.key for each in self.settings.accepted}
        for earlier in self.settings.earlier:
            if not set(earlier.hazards) <= self.hazards or earlier.key in self.findings or self._time_left() <= 0:
                continue
            now = self.fixture.blank_finding()
            if (earlier.pooler, earlier.flags, earlier.lease_seconds) != (now.pooler, now.flags, now.lease_seconds):
                continue  # driven another way, it would not be fixed but only not tried
            # It was confirmed when it was first found. That is enough, unless it is to fail this run.
            would_fail = set(earlier.hazards) <= self.promised and earlier.key not in accepted
            outcome = Replayer(self.executor, earlier, thorough=would_fail).run()
            if outcome.case and outcome.verdict == "failed":
                if outcome.case.key == earlier.key:
                    self.triage.adopt(outcome.case, minimal=earlier.minimal)
                else:
                    self.triage.offer([outcome.case])
            elif outcome.verdict == "passed":
                self.fixed.append(name_of(earlier.key))

    def _confirmed(self, case: Case, minimal: bool) -> None:
        finding = write_up(
            self.fixture.blank_finding(), case, self.promised, self.executor.traits, self.fixture.place.working_folder
        )
        reason = next((each.reason for each in self.settings.accepted if each.key == case.key), "")
        self.findings[case.key] = replace(finding, minimal=minimal, accepted=reason)
        self.report(self.result())

    def _has_its_bug(self) -> bool:
        return self.settings.until_bug and any(finding.fails for finding in self.findings.values())

    def _seconds(self) -> float:
        return time.monotonic() - self.began

    def _time_left(self) -> float:
        """For starting another run, which may take as long as the slowest so far."""
        budget = self.settings.budget
        return budget - self._seconds() - min(self.executor.timing.slowest_schedule, budget * _MOST_KEPT_BACK)
