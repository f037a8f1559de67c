"""Checks one target within a time budget.

It replays earlier findings, searches up to the floor that a pass needs, searches further, and gives a verdict.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from lockfuzz.campaign.budget import Budget
from lockfuzz.campaign.choice import HazardChoice
from lockfuzz.campaign.coverage import bounds_of, covered_by, notes_on
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding
from lockfuzz.data.points import Points
from lockfuzz.data.results import FLOOR, NOBODY_WON, Exercised, Floor, Result
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import USUAL_SECONDS, Settings
from lockfuzz.data.verdict import shortest_of_each, with_verdict
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.counts import Counts
from lockfuzz.strategies.default_search import DefaultSearch
from lockfuzz.triage.known import Confirmed
from lockfuzz.triage.triage import Triage
from lockfuzz.trial.serial import UNDECIDED
from lockfuzz.trial.trial import Trial

_PROGRESS_SECONDS = 0.25
# A search that has left something out may run this many more schedules than were asked for. That is better than a
# verdict which says that something was never tried.
_MOST_EXTRA_SCHEDULES = 25


class Campaign:
    """Tells the search when to stop. The search itself chooses which schedules to try."""

    def __init__(self, fixture: Fixture, settings: Settings, began: float, report: Callable[[Result], None]) -> None:
        self._fixture, self.executor, self.settings, self._report = fixture, fixture.executor, settings, report
        self.budget = Budget(settings, began, self.executor)
        self._choice = HazardChoice(settings, self.executor.traits, self.executor.host.denial)
        self.executor.may_use, self.promised = self._choice.usable, self._choice.promised
        if settings.epoch:
            self.executor.clocks.begin_at(settings.epoch)
        self.executor.host.points = Points(settings.focus)
        self.counts = Counts(self.executor.setup.calling)
        self.search = DefaultSearch(self)
        usable, holds = self._choice.usable, self.search.runner.is_known_to_hold
        self.triage = Triage(self.executor, settings, usable, self.promised, self.budget.left, self._write_up, holds)
        self._findings: dict[Confirmed, Finding] = {}
        self._doubts = list(fixture.learned.doubts)
        self._is_beyond_the_floor = False
        self._covered = ""  # By an exhaustive search that has finished.
        self._examples: tuple[str, ...] = ()
        self._reported = 0.0

    @property
    def hazards(self) -> frozenset[str]:
        """The hazards that can affect this lock. The set grows when the lock first reads a PID or the clock."""
        return self._choice.that_can_matter(self.executor.traits)

    def run(self) -> Result:
        self._report(self.result())
        learning = self.budget.elapsed()
        self._replay_earlier()
        if not self.executor.setup.can_win:
            self._doubts.insert(0, NOBODY_WON)
        elif not self.settings.has_a_floor or self.search.reach_the_floor():
            self._go_beyond_the_floor()
        elif not (self._stops_for_a_bug() or self.counts.schedules or self.executor.blind_spots):
            self._doubts.append(
                f"The budget of {self.settings.budget:g} s ended before the first schedule: learning how to call the"
                f" {model_of(self.executor.traits).noun} took {math.ceil(learning)} s. Raise --budget."
            )
        if not self._stops_for_a_bug():
            self.triage.finish()
        return self.result()

    def should_continue(self) -> bool:
        if self.budget.elapsed() - self._reported > _PROGRESS_SECONDS:
            self._reported = self.budget.elapsed()
            self._report(replace(self.result(), findings=()))
        settings, search = self.settings, self.search
        is_blind = any(spot.outlasts for spot in self.executor.blind_spots)  # No schedule can then settle anything.
        if self._stops_for_a_bug() or (is_blind and (self.triage.ledger.has_doubts or search.has_the_floor)):
            return False
        beyond_the_floor = self.counts.schedules - self.counts.spent[FLOOR]
        has_the_floor = self._is_beyond_the_floor and (search.has_the_floor or not settings.has_a_floor)
        if has_the_floor and settings.schedules is not None:
            extra = _MOST_EXTRA_SCHEDULES if settings.schedules and self._has_left_something_out() else 0
            if beyond_the_floor >= settings.schedules + extra:
                return False
        if settings.ends_when_done and settings.search != "exhaustive":
            is_enough = (search.has_the_floor and search.survey.is_over) or self.triage.known.fails
            if self.budget.elapsed() > USUAL_SECONDS and is_enough:
                return False
            if has_the_floor and settings.schedules is None and search.is_done:
                return False
        may_run_late = settings.budget_starts_at_the_floor and beyond_the_floor < _MOST_EXTRA_SCHEDULES
        has_time = self.budget.allows_a_schedule(self.triage.seconds_to_finish())
        return has_time or (may_run_late and has_the_floor and self._has_left_something_out())

    def _has_left_something_out(self) -> bool:
        """Returns whether some hazard has not been tried yet, or no two workers have competed for the lock."""
        untried = self.hazards - set(self.counts.tried) - self.search.lanes.inapplicable
        return bool(untried) or not (self.counts.refusals or self.counts.overlaps)

    def finished(self, trial: Trial, purpose: str) -> None:
        self.counts.add(trial, purpose)
        self.triage.offer(trial)

    def result(self) -> Result:
        """Returns the result so far, with its verdict."""
        counts, spots = self.counts, tuple(dict.fromkeys(spot.name for spot in self.executor.blind_spots))
        host = self.executor.host
        lines = (line for spot in host.blind_spots for line in host.blind_spots.describe(spot))
        blind = [host.masked(line) for line in lines]
        undecided = [UNDECIDED] if any(hazards <= self.promised for hazards in self.executor.undecided) else []
        covered = "" if spots or self.triage.ledger.has_doubts or self.search.runner.knowledge.gaps else self._covered
        idle = frozenset[str]()
        if self._is_beyond_the_floor:
            idle = self.search.lanes.inapplicable | (self._choice.usable - self.hazards)
        tried = {*counts.tried, *(name for finding in self._findings.values() for name in finding.hazards)}
        result = Result(
            target=self._fixture.target.name,
            verdict="",
            schedules=counts.schedules,
            actions=counts.actions,
            seconds=round(self.budget.elapsed(), 2),
            exhausted=bool(covered),
            covered=covered,
            subject=self._fixture.subject,
            promises=tuple(sorted(self.promised)),
            tried=dict(sorted(counts.tried.items())),
            not_tried=self._choice.not_tried(tried, idle, has_stopped=self._stops_for_a_bug()),
            inapplicable=tuple(sorted(self._choice.inapplicable(idle) - set(counts.tried))),
            bounds=tuple(dict.fromkeys(bounds_of(self, self.search))),
            claims=self.search.lanes.claims,
            survey=self.search.survey.summary(),
            sweep=self._floor(),
            spent=dict(counts.spent),
            blind_spots=spots,
            operations=model_of(self.executor.traits).operations,
            exercised=Exercised(
                wins=counts.wins,
                refusals=counts.refusals,
                overlaps=counts.overlaps,
                pause_points=tuple(sorted(counts.pause_points)),
                rules=dict(self.search.rules),
            ),
            doubts=(*self._doubts, *undecided, *blind),
            notes=(*self._fixture.learned.notes, *notes_on(self, self.search, self._choice.usable)),
            fixed=tuple(self.triage.fixed),
            findings=shortest_of_each(self._findings.values()),
            _examples=self._examples,
        )
        return with_verdict(self.triage.ledger.added_to(result))

    def _replay_earlier(self) -> None:
        way_of_driving = _way_of_driving(self._fixture.blank_finding())
        for earlier in self.settings.earlier:
            if not set(earlier.hazards) <= self._choice.usable or any(map(earlier.stands_for, self._findings.values())):
                continue
            # With other options, a replay that passed could be due to those, and not to a fix.
            if _way_of_driving(earlier) == way_of_driving:
                self.triage.replay(earlier)

    def _write_up(self) -> None:
        """Turns each newly confirmed case into a finding, and reports it at once."""
        written, self._findings = self._findings, {}
        for each in self.triage.known.confirmed:
            finding = written.get(each) or self._fixture.write_up(each.case, self.promised)
            reason = each.acceptance.reason if each.acceptance else ""
            self._findings[each] = replace(finding, minimal=each.minimal, accepted=reason)
        self._report(self.result())

    def _floor(self) -> Floor:
        done = self.counts.spent[FLOOR]
        if self.search.has_the_floor:
            return Floor(done, done)
        seconds = 0 if self.search.is_out_of_memory else math.ceil(self.search.seconds_to_the_floor())
        return Floor(done, done + 1 + round(done * seconds / max(self.budget.elapsed(), 1)), seconds)

    def _go_beyond_the_floor(self) -> None:
        self._is_beyond_the_floor = True
        if self.settings.budget_starts_at_the_floor:
            self.budget.start = time.monotonic()
        if self.settings.search != "exhaustive":
            examples = self.search.go_on()
            self._examples = () if self.settings.examples is None else examples
        elif (search := self.search.exhaust()) and self.triage.finish(everything=True):
            self._covered = covered_by(search)
        elif not self._stops_for_a_bug():
            advice = "" if self.executor.blind_spots else " Raise --budget, or lower --bounds."
            self._doubts.append(f"The exhaustive search did not finish.{advice}")

    def _stops_for_a_bug(self) -> bool:
        return self.settings.until_bug and self.triage.known.fails


def _way_of_driving(finding: Finding) -> object:
    """Returns the options of the run that made this finding, to tell whether two runs called the target alike."""
    flags = zip(finding.flags[::2], finding.flags[1::2], strict=False)
    return finding.pooler, finding.lease_seconds, [without_value(v) if f == "--env" else v for f, v in flags]
