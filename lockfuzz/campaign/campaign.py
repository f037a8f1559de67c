"""Checks one target within a time budget.

It replays earlier findings, searches up to the floor that a pass needs, searches further, and gives a verdict.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from lockfuzz.campaign.choice import HazardChoice
from lockfuzz.campaign.counts import Counts
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding, name_of
from lockfuzz.data.points import Points
from lockfuzz.data.results import FLOOR, NOBODY_WON, RANDOM, Floor, Result
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import MOST_SECONDS, USUAL_SECONDS, Settings
from lockfuzz.data.target import WALL_CLOCK
from lockfuzz.data.verdict import shortest_of_each, with_verdict
from lockfuzz.data.words import count, shortened
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.calls import MOST_WORKS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.model import model_of
from lockfuzz.strategies.actions import MOST_WORKERS
from lockfuzz.strategies.default_search import MOST_CALLS_IN_MEMORY, MOST_MEGABYTES, DefaultSearch
from lockfuzz.strategies.explorer.search import MOST_WAITING
from lockfuzz.strategies.explorer.steps import FIRST_TURNS
from lockfuzz.strategies.pace import PACE
from lockfuzz.triage.known import Confirmed, Known
from lockfuzz.triage.ledger import Reason
from lockfuzz.triage.replayer import Replayer
from lockfuzz.triage.triage import Triage
from lockfuzz.triage.write_up import write_up
from lockfuzz.trial.serial import UNDECIDED
from lockfuzz.trial.trial import Trial
from lockfuzz.world.kernel.requirements import TRACING_HELP

_PROGRESS_SECONDS = 0.25
# A search may run this many more schedules than were asked for, as long as some hazard has not been tried or no two
# workers have competed for the lock.
_MOST_EXTRA_SCHEDULES = 25
_SHARE_KEPT_BACK = 0.02  # This fraction of the budget is reserved for shutting down and writing the report.
# The search stops early to leave time for one more slow schedule, and for shrinking and confirming the violations that
# are still queued. Each of the two reserves is at most this fraction of the time budget.
_MOST_KEPT_BACK = 0.25


class Campaign:
    """Runs the searches on one target until the time or the number of schedules runs out, and collects findings.

    This class tells each search when to stop, but the search itself chooses which schedules to try.
    """

    def __init__(self, fixture: Fixture, settings: Settings, began: float, report: Callable[[Result], None]) -> None:
        self.fixture = fixture
        self.executor = fixture.executor
        self.settings = settings
        self.began = began
        self.report = report
        self.choice = HazardChoice(settings, self.executor.traits, self.executor.host.denial)
        self.executor.may_use = self.choice.usable
        self.promised = self.choice.promised
        self.known = Known(self.promised, settings.accepted)
        self.triage = Triage(
            self.executor,
            self.choice.usable,
            self.known,
            self._time_left,
            self._confirmed,
            is_patient=settings.budget_starts_at_the_floor,
            is_known_to_hold=lambda schedule, code: self.search.runner.is_known_to_hold(schedule, code),
        )
        self.counts = Counts(self.executor.setup.calling)
        self.findings: dict[Confirmed, Finding] = {}
        self.fixed: list[str] = []  # These are the names of the earlier findings that passed when they were replayed.
        self.doubts = list(fixture.learned.doubts)
        if settings.epoch:
            self.executor.begin_at(settings.epoch)
        self.executor.host.points = Points(settings.focus)
        self.search = DefaultSearch(self)
        self._is_beyond_the_floor = False
        self.covered = ""  # If an exhaustive search has finished, this describes what it covered.
        self.examples: tuple[str, ...] = ()
        self._budget_began = began + MOST_SECONDS * settings.budget_starts_at_the_floor
        self._reported = 0.0

    @property
    def hazards(self) -> frozenset[str]:
        """The hazards that can affect this lock. The set grows when the lock first reads a PID or the clock."""
        return self.choice.that_can_matter(self.executor.traits)

    def run(self) -> Result:
        self.report(self.result())
        learning = self._seconds()
        self._replay_earlier()
        if not self.executor.setup.can_win:
            self.doubts.insert(0, NOBODY_WON)
        elif not self.settings.has_a_floor or self.search.reach_the_floor():
            self._go_beyond_the_floor()
        elif not (self._stops_for_a_bug() or self.counts.schedules or self.executor.blind_spots):
            self.doubts.append(
                f"The budget of {self.settings.budget:g} s ended before the first schedule: learning how to call the"
                f" {model_of(self.executor.traits).noun} took {math.ceil(learning)} s. Raise --budget."
            )
        if not self._stops_for_a_bug():
            self.triage.finish()
        return self.result()

    def should_continue(self) -> bool:
        """Returns whether the search should take another turn."""
        self._report_progress()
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
            is_enough = (search.has_the_floor and not search.is_surveying) or self.known.fails
            if self._seconds() > USUAL_SECONDS and is_enough:
                return False
            if has_the_floor and settings.schedules is None and search.is_done:
                return False
        may_run_late = settings.budget_starts_at_the_floor and beyond_the_floor < _MOST_EXTRA_SCHEDULES
        return self._has_time() or (may_run_late and has_the_floor and self._has_left_something_out())

    def _has_left_something_out(self) -> bool:
        """Returns whether some hazard has not been tried yet, or no two workers have competed for the lock yet.

        In either case, a few more schedules are better than a verdict that says something was never tried.
        """
        untried = self.hazards - set(self.counts.tried) - self.search.inapplicable
        return bool(untried) or not (self.counts.refusals or self.counts.overlaps)

    def finished(self, trial: Trial, purpose: str) -> None:
        """Counts a schedule that has ended, submits its violations to be confirmed, and reports progress if due."""
        self.counts.add(trial, purpose)
        self.triage.offer(trial)

    def _report_progress(self) -> None:
        if self._seconds() - self._reported > _PROGRESS_SECONDS:
            self._reported = self._seconds()
            self.report(replace(self.result(), findings=()))

    def result(self) -> Result:
        """Returns the result of checking the target so far, with its verdict."""
        counts, spots = self.counts, tuple(dict.fromkeys(spot.name for spot in self.executor.blind_spots))
        host = self.executor.host
        lines = (line for spot in host.blind_spots for line in host.blind_spots.describe(spot))
        blind = [host.masked(line) for line in lines]
        undecided = [UNDECIDED] if any(hazards <= self.promised for hazards in self.executor.undecided) else []
        covered = "" if spots or self.triage.ledger.has_doubts or self.search.runner.knowledge.gaps else self.covered
        if self._is_beyond_the_floor:
            self.choice.mark_inapplicable(self.search.inapplicable | (self.choice.usable - self.hazards))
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
                {*counts.tried, *(name for f in self.findings.values() for name in f.hazards)},
                has_stopped=self._stops_for_a_bug(),
            ),
            inapplicable=tuple(sorted(self.choice.inapplicable - set(counts.tried))),
            bounds=tuple(dict.fromkeys(self._bounds())),
            claims=self.search.claims,
            survey=self.search.survey.summary() if self.search.survey else None,
            sweep=self._floor(),
            spent=dict(counts.spent),
            rules=dict(self.search.rules),
            blind_spots=spots,
            wins=counts.wins,
            refusals=counts.refusals,
            overlaps=counts.overlaps,
            operations=self.executor.traits.operations if self.executor.traits.is_race else (),
            pause_points=tuple(sorted(counts.pause_points)),
            file_system=self.fixture.file_system,
            doubts=(*self.doubts, *undecided, *blind),
            notes=tuple(self._notes()),
            fixed=tuple(self.fixed),
            findings=shortest_of_each(self.findings.values()),
            _examples=self.examples,
        )
        return with_verdict(self.triage.ledger.added_to(result))

    def _floor(self) -> Floor:
        done = self.counts.spent[FLOOR]
        if self.search.has_the_floor:
            return Floor(done, done)
        seconds = 0 if self.search.is_out_of_memory else math.ceil(self.search.seconds_to_the_floor())
        return Floor(done, done + 1 + round(done * seconds / max(self._seconds(), 1)), seconds)

    def _bounds(self) -> Iterator[str]:
        traits, search = self.executor.traits, self.search
        if traits.has_second_resource and not traits.is_race:
            yield "1 resource, and one try at a second"
        points = self.executor.host.points
        if points.focus:
            yield f"pauses and kills only at calls on {', '.join(points.focus)}"
        if search.survey and not search.claims:
            yield "one of any places that the other operation could tell apart only by the clock or a folder's times"
        if points.private and (search.claims or self.counts.spent[RANDOM]):
            yield f"no pause or kill inside {', '.join(points.private)}, in which nothing was seen to be shared"
        if self.counts.waits:
            if not traits.is_race and self.settings.search != "exhaustive":
                yield f"{MOST_WAITING} calls waiting at once"
            yield f"a pause or fault in a waiting call's first {FIRST_TURNS} polls of a step, or its last"
        if search.runner.knowledge.latest and search.runner.knowledge.latest.start and WALL_CLOCK in traits.uses:
            yield "a clock that stands still between sleeps and jumps, except in random schedules"
        if self.counts.spent[RANDOM]:
            yield f"in a random schedule, {traits.capacity + MOST_WORKERS - 1} workers, {PACE}"
        if traits.has_work and not traits.operations:
            yield f"{MOST_WORKS} calls of work in a hold"
        for name in sorted(self.hazards & set(self.counts.tried)):
            yield from HAZARDS[name].bounds(traits)

    def _notes(self) -> Iterator[str]:
        yield from self.fixture.learned.notes
        yield from self.counts.notes()
        yield from self.executor.host.blind_spots.denials()
        yield from self.executor.warnings.notes()
        traits, serial = self.executor.traits, self.executor.serial
        for number, example in serial.noise.items():
            name = "observe" if number is None else traits.operations[number]
            result = f"{name} {shortened(example, 200)}"
            yield f"Not compared, because it differs between serial runs: each * in `{result}`."
        if any(not hazards <= self.promised for hazards in self.executor.undecided):
            yield f"{UNDECIDED} That schedule uses a hazard that is not promised."
        if traits.operations and PAUSE not in self.choice.usable:
            calls = "Operations" if traits.is_race else "Calls of a work that locks for itself"
            yield f"{calls} can overlap only with the hazard pause."
        if self.search.is_too_long_for_memory:
            yield f"An operation makes over {MOST_CALLS_IN_MEMORY:,} system calls, so only random schedules go further."
        if self.search.is_out_of_memory:
            yield f"The systematic search ended when a job had grown by {MOST_MEGABYTES} MB."
        if gaps := self.search.runner.knowledge.gaps:
            yield f"{count(gaps, 'step')} did not repeat, so the bounds above leave out what would follow."
        if self.search.runner.knowledge.varies or (self.search.survey and self.search.survey.varies):
            yield (
                "A process did not always do the same after the same system calls and answers. It may have threads or"
                " children that race, so a schedule that ran once may also end otherwise."
            )
        if self.executor.host.denial:
            yield f"Only whole calls were tried. To try the rest, {TRACING_HELP}."

    def _go_beyond_the_floor(self) -> None:
        self._is_beyond_the_floor = True
        if self.settings.budget_starts_at_the_floor:
            self._budget_began = time.monotonic()
        if self.settings.search != "exhaustive":
            self.search.go_on()
            self.examples = () if self.settings.examples is None else self.search.examples
        elif (search := self.search.exhaust()) and self.triage.finish(everything=True):
            goal = search.goal
            others = ", ".join(name for name in goal.hazards if name != PAUSE)
            parts = (
                count(goal.workers, "worker"),
                f"{count(goal.calls, 'call')} each (an exit counts as one)",
                count(goal.pauses, "pause"),
                f"{goal.faults} of {others}" if others else "no other hazard",
            )
            self.covered = f"every schedule on one resource with up to {', '.join(parts)}: {search.states:,} states."
        elif not self._stops_for_a_bug():
            advice = "" if self.executor.blind_spots else " Raise --budget, or lower --bounds."
            self.doubts.append(f"The exhaustive search did not finish.{advice}")

    def _replay_earlier(self) -> None:
        """Replays the findings of earlier runs, and records whether each is fixed, still occurs, or is undecided."""
        now = self.fixture.blank_finding()
        for earlier in self.settings.earlier:
            if not set(earlier.hazards) <= self.choice.usable or any(map(earlier.stands_for, self.findings.values())):
                continue
            if _way_of_driving(earlier) != _way_of_driving(now):
                # The earlier run called the target with different options. If the replay passed now, that could be due
                # to the options, and would not show that the finding is fixed.
                continue
            is_accepted = any(
                each.key == earlier.key and each.place in ("", earlier.place) for each in self.settings.accepted
            )
            would_fail = set(earlier.hazards) <= self.promised and not is_accepted
            if self._time_left() <= 0:
                if would_fail:
                    self.triage.ledger.enter(earlier.key, Reason.NOT_REPLAYED, earlier.place)
                continue
            # An earlier run has already confirmed this finding, so one replay is enough. Only a finding that would fail
            # the present run is replayed several times in fresh interpreters.
            outcome = Replayer(self.executor, earlier, thorough=would_fail).run()
            if outcome.verdict == "passed":
                self.fixed.append(name_of(earlier.key))
            elif not outcome.case:
                self.triage.ledger.enter(earlier.key, Reason.UNSURE_REPLAY, earlier.place)
            elif outcome.case.key == earlier.key:
                self.triage.adopt(outcome.case, minimal=earlier.minimal)
            else:
                self.triage.consider(outcome.case)

    def _confirmed(self) -> None:
        """Turns each newly confirmed violation into a finding, and reports the result so far."""
        self.findings = {each: self.findings.get(each) or self._write_up(each) for each in self.known.confirmed}
        self.report(self.result())

    def _write_up(self, confirmed: Confirmed) -> Finding:
        blank, folder = self.fixture.blank_finding(), self.fixture.workspace.working_folder
        finding = write_up(blank, confirmed.case, self.promised, self.executor, folder)
        reason = confirmed.acceptance.reason if confirmed.acceptance else ""
        return replace(finding, minimal=confirmed.minimal, accepted=reason)

    def _stops_for_a_bug(self) -> bool:
        """Returns whether --until-bug was given and a bug has been confirmed."""
        return self.settings.until_bug and self.known.fails

    def _has_time(self) -> bool:
        """Returns whether another schedule would leave time to confirm the queued violations and write the report."""
        kept = min(self.triage.seconds_to_finish(), self.settings.budget * _MOST_KEPT_BACK)
        return self._time_left() > self.settings.budget * _SHARE_KEPT_BACK + kept

    def _seconds(self) -> float:
        return time.monotonic() - self.began

    def _time_left(self) -> float:
        """Returns the seconds left in the budget, less a reserve in case the next schedule is as slow as any so far."""
        budget = self.settings.budget
        spent = time.monotonic() - self._budget_began
        return budget - spent - min(self.executor.timing.slowest_schedule, budget * _MOST_KEPT_BACK)


def _way_of_driving(finding: Finding) -> object:
    """Returns the options of the run that made this finding, to tell whether two runs called the target alike."""
    flags = zip(finding.flags[::2], finding.flags[1::2], strict=False)
    return finding.pooler, finding.lease_seconds, [without_value(v) if f == "--env" else v for f, v in flags]
