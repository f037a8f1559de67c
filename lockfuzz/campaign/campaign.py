"""Checks one target within a budget: replays what is known, sweeps, searches, and gives a verdict."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from lockfuzz.campaign.choice import HazardChoice
from lockfuzz.campaign.counts import Counts
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding, name_of
from lockfuzz.data.results import NOBODY_WON, Result, SweepCount
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import Settings
from lockfuzz.data.verdict import shortest_of_each, with_verdict
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.strategies.exhaustive.explorer import explore
from lockfuzz.strategies.sweep import Plot, Sweep
from lockfuzz.strategies.turns import run_search
from lockfuzz.triage.known import Confirmed, Known
from lockfuzz.triage.ledger import Why
from lockfuzz.triage.replayer import Replayer
from lockfuzz.triage.triage import Triage
from lockfuzz.triage.write_up import write_up
from lockfuzz.trial.trial import Trial
from lockfuzz.world.kernel.requirements import TRACING_HELP

_PROGRESS_SECONDS = 0.25
_MOST_EXTRA_SCHEDULES = 25  # past a count that was asked for, while a hazard is untried
_SHARE_KEPT_BACK = 0.02  # of the budget, for ending and writing the report
_MOST_KEPT_BACK = 0.25  # of the budget, for each of: one more slow schedule, what waits in triage, and the sweep
_SHARE_OF_A_HOPELESS_SWEEP = 0.4  # of the budget
_FAR_FROM_FITTING = 1.5  # times what is left. Less would give up on a sweep whose later runs each stand for several
_FEWEST_FOR_A_SEARCH = 100  # schedules. A slow lock's few go further in the sweep, whose breaks are quick to shrink
_EASE = 4  # times what the sweep is expected to take
_SWEEP_MARGIN = 2  # its schedules are about so much longer than the looks that it is planned from


class Campaign:
    """It is the context of its searches."""

    def __init__(self, fixture: Fixture, settings: Settings, began: float, report: Callable[[Result], None]) -> None:
        self.fixture = fixture
        self.executor = fixture.executor
        self.settings = settings
        self.began = began
        self.report = report
        self.choice = HazardChoice(settings, self.executor.traits, self.executor.host.denial)
        self.promised = self.choice.promised
        self.known = Known(self.promised, settings.accepted, fixture.inbox.news)
        self.triage = Triage(
            self.executor,
            self.choice.usable,
            self.known,
            self._time_left,
            self._confirmed,
            is_patient=settings.sweep_is_extra,
        )
        self.counts = Counts(self.executor.setup.calling)
        self.findings: dict[Confirmed, Finding] = {}
        self.fixed: list[str] = []
        self.doubts = list(fixture.learned.doubts)
        self.sweep = SweepCount(0, 0)
        self.covered = ""
        self.examples: tuple[str, ...] = ()
        self._budget_began = math.inf if settings.sweep_is_extra else began
        self._not_counted = math.inf if settings.sweep_is_extra else 0  # schedules
        self._kept_for_the_sweep = 0.0
        self._reported = 0.0

    @property
    def hazards(self) -> frozenset[str]:
        """They grow if the lock is seen to ask for something new."""
        return self.choice.that_can_matter(self.executor.traits)

    def run(self) -> Result:
        self.report(self.result())
        learning = self._seconds()
        self._replay_earlier()
        if not self.executor.setup.can_win:
            self.doubts.append(NOBODY_WON)
        elif (plots := (sweep := Sweep(self)).plan()) is not None:
            self.choice.have_nothing_to_act_on(self.choice.usable - sweep.applicable)
            self._search(sweep, plots)
        elif not self._has_its_bug():
            self.doubts.append(
                f"The budget of {self.settings.budget:g} s ended before the first schedule: learning how to call the"
                f" lock took {math.ceil(learning)} s. Raise --budget."
            )
        if not self._has_its_bug():
            self.triage.finish()
        return self.result()

    def untried(self) -> list[str]:
        return sorted(self.hazards - set(self.counts.tried) - self.choice.inapplicable)

    def goes_on(self) -> bool:
        if self._has_its_bug() or self._has_its_count():
            return False
        may_run_late = (
            self.settings.sweep_is_extra and self.counts.schedules - self._not_counted < _MOST_EXTRA_SCHEDULES
        )
        return self._has_time() or (may_run_late and self._has_gaps())

    def _has_gaps(self) -> bool:
        """A few more schedules are better than a verdict that says something was never tried."""
        return bool(self.untried()) or not (self.counts.refusals or self.counts.overlaps)

    def discovered(self, trial: Trial) -> None:
        self.triage.offer(trial)

    def finished(self, trial: Trial) -> None:
        self.counts.add(trial)
        self.triage.offer(trial)
        if self._seconds() - self._reported > _PROGRESS_SECONDS:
            self._reported = self._seconds()
            self.report(replace(self.result(), findings=()))

    def result(self) -> Result:
        counts, spots = self.counts, tuple(dict.fromkeys(spot.name for spot in self.executor.blind_spots))
        blind = [
            f"Blind spot: the lock uses {spot.name}, which lockfuzz cannot pause, time or reset. {spot.advice}".strip()
            for spot in self.executor.blind_spots
        ]
        covered = "" if spots or self.triage.ledger.has_doubts else self.covered
        result = Result(
            target=self.fixture.target.name,
            verdict="",
            schedules=counts.schedules,
            actions=counts.actions,
            seconds=round(self._seconds(), 2),
            exhausted=bool(covered),
            covered=covered,
            learned=self.fixture.description,
            version=self.fixture.version,
            promises=tuple(sorted(self.promised)),
            tried=dict(sorted(counts.tried.items())),
            not_tried=self.choice.not_tried(
                {*counts.tried, *(name for f in self.findings.values() for name in f.hazards)}
            ),
            inapplicable=tuple(sorted(self.choice.inapplicable - set(counts.tried))),
            sweep=self._sweep_unless_all_are_exhausted() if covered else self.sweep,
            blind_spots=spots,
            wins=counts.wins,
            refusals=counts.refusals,
            overlaps=counts.overlaps,
            pause_points=tuple(sorted(counts.pause_points)),
            file_system=self.fixture.file_system,
            doubts=(*self.doubts, *blind),
            notes=tuple(self._notes()),
            fixed=tuple(self.fixed),
            findings=shortest_of_each(self.findings.values()),
            _examples=self.examples,
        )
        return with_verdict(self.triage.ledger.stated_in(result))

    def _sweep_unless_all_are_exhausted(self) -> SweepCount:
        """If another job is cut short, this one's part of the sweep is missing."""
        return SweepCount(0, self.sweep.of, self.sweep.of * self.executor.timing.mean_schedule)

    def _notes(self) -> Iterator[str]:
        yield from self.fixture.learned.notes
        yield from self.counts.notes()
        if self.settings.search == "exhaustive" and not self.covered:
            advice = "" if self._has_its_bug() else " Raise --budget, or lower --bounds."
            yield f"The exhaustive search did not finish, so it claims nothing.{advice}"
        if self.executor.traits.locks_for_itself and PAUSE not in self.choice.usable:
            yield "Calls of a work that locks for itself can meet only under pause."
        if self.settings.search == "machine":
            yield "The machine ran alone, without the sweep."
        if self.executor.host.denial:
            yield f"Only whole calls were tried. To try the rest, {TRACING_HELP}."

    def _search(self, sweep: Sweep, plots: list[Plot]) -> None:
        part, parts = self.settings.sweep_part or (0, 1)
        plots = plots[part::parts] if self.settings.sweep_part else []
        self.sweep = SweepCount(0, sum(map(len, plots)))
        if self.settings.search != "exhaustive":
            if self.settings.search == "stateful":
                self._sweep(sweep, plots)
            if self.settings.sweep_is_extra:
                self._budget_began, self._not_counted = time.monotonic(), self.counts.schedules
            self.examples = run_search(self, sweep)
            return
        # Bounds that were asked for may leave out what the sweep has. It runs only if they are not exhausted.
        self._kept_for_the_sweep = _SWEEP_MARGIN * self.sweep.of * self.executor.timing.mean_schedule
        covered = explore(self)
        self._kept_for_the_sweep = 0
        if covered and self.triage.finish(everything=True):
            self.covered = covered
        else:
            self._sweep(sweep, plots)

    def _take_first_looks(self, sweep: Sweep) -> float:
        """For as long as this job's part of the sweep will still fit with ease. Return the seconds."""
        began, timing = self._seconds(), self.executor.timing
        while sweep.short_list.first_looks and self._time_left() >= _EASE * self.sweep.of * timing.mean_schedule:
            sweep.short_list.run_one()
        return self._seconds() - began

    def _sweep(self, sweep: Sweep, plots: list[Plot]) -> None:
        settings, count, began = self.settings, self.settings.schedules, self._seconds()
        _, jobs = settings.sweep_part or (0, 1)
        # Only while another job goes on with the sweep.
        may_look = jobs > 1 and settings.search == "stateful" and not (count or settings.until_bug)
        # A count that the sweep could use up is shared with the search.
        is_shared = 0 < count <= self.sweep.of and not self.settings.sweep_is_extra
        left = deque(plots)
        while left and not (self._has_its_bug() or self._has_its_count()):
            if may_look and self.sweep.done >= sweep.plain_count / jobs:
                began += self._take_first_looks(sweep)
            done, of = self.sweep.done, self.sweep.of
            if is_shared and self.counts.schedules >= count // 2:
                return
            each = (self._seconds() - began) / done if done else self.executor.timing.mean_schedule * _SWEEP_MARGIN
            # One that is far from fitting can give no pass. It has had its share, and leaves the rest to the search.
            is_hopeless = each * (of - done) > _FAR_FROM_FITTING * self._time_left()
            has_had_its_share = self._time_left() < self.settings.budget * (1 - _SHARE_OF_A_HOPELESS_SWEEP)
            search_would_pay = self._time_left() > _FEWEST_FOR_A_SEARCH * self.executor.timing.mean_schedule
            if self._time_left() <= 0 or (is_hopeless and has_had_its_share and search_would_pay):
                self.sweep = SweepCount(done, of, each * (of - done))
                return
            plot = left.popleft()
            settled = sweep.run(plot)
            if plot[settled:]:
                left.appendleft(plot[settled:])
            self.sweep = SweepCount(done + settled, of)

    def _replay_earlier(self) -> None:
        now = self.fixture.blank_finding()
        for earlier in self.settings.earlier:
            if not set(earlier.hazards) <= self.choice.usable or any(map(earlier.stands_for, self.findings.values())):
                continue
            if _way_of_driving(earlier) != _way_of_driving(now):
                continue  # driven another way, it would not be fixed but only not tried
            is_accepted = any(
                each.key == earlier.key and each.place in ("", earlier.place) for each in self.settings.accepted
            )
            would_fail = set(earlier.hazards) <= self.promised and not is_accepted
            if self._time_left() <= 0:
                if would_fail:
                    self.triage.ledger.enter(earlier.key, Why.NOT_REPLAYED, earlier.place)
                continue
            # It was confirmed when it was first found. That is enough, unless it is to fail this run.
            outcome = Replayer(self.executor, earlier, thorough=would_fail).run()
            if outcome.verdict == "passed":
                self.fixed.append(name_of(earlier.key))
            elif not outcome.case:
                self.triage.ledger.enter(earlier.key, Why.UNSURE_REPLAY, earlier.place)
            elif outcome.case.key == earlier.key:
                self.triage.adopt(outcome.case, minimal=earlier.minimal)
            else:
                self.triage.consider(outcome.case)

    def _confirmed(self) -> None:
        self.findings = {each: self.findings.get(each) or self._write_up(each) for each in self.known.confirmed}
        self.report(self.result())

    def _write_up(self, confirmed: Confirmed) -> Finding:
        blank, folder = self.fixture.blank_finding(), self.fixture.place.working_folder
        finding = write_up(blank, confirmed.case, self.promised, self.executor.traits, folder)
        reason = confirmed.acceptance.reason if confirmed.acceptance else ""
        return replace(finding, minimal=confirmed.minimal, accepted=reason)

    def _has_its_bug(self) -> bool:
        return self.settings.until_bug and self.known.fails

    def _has_its_count(self) -> bool:
        count = self.settings.schedules
        if count and self._has_gaps():
            count += _MOST_EXTRA_SCHEDULES
        return 0 < count <= self.counts.schedules - self._not_counted

    def _has_time(self) -> bool:
        most = self.settings.budget * _MOST_KEPT_BACK
        kept = min(self.triage.seconds_to_finish(), most) + min(self._kept_for_the_sweep, most)
        return self._time_left() > self.settings.budget * _SHARE_KEPT_BACK + kept

    def _seconds(self) -> float:
        return time.monotonic() - self.began

    def _time_left(self) -> float:
        """For starting another run, which may take as long as the slowest so far."""
        budget = self.settings.budget
        spent = time.monotonic() - self._budget_began
        return budget - spent - min(self.executor.timing.slowest_schedule, budget * _MOST_KEPT_BACK)


def _way_of_driving(finding: Finding) -> object:
    flags = zip(finding.flags[::2], finding.flags[1::2], strict=False)
    return finding.pooler, finding.lease_seconds, [without_value(v) if f == "--env" else v for f, v in flags]
