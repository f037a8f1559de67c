"""Collects the findings of one campaign: those of earlier runs that still occur, and those that triage confirms."""

from collections.abc import Callable, Collection
from dataclasses import replace

from lockfuzz.campaign.budget import Budget
from lockfuzz.campaign.choice import HazardChoice
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding, name_of
from lockfuzz.data.history import Schedule
from lockfuzz.data.secrets import without_value
from lockfuzz.data.settings import Settings
from lockfuzz.triage.known import Confirmed, Known
from lockfuzz.triage.ledger import Reason
from lockfuzz.triage.replayer import Replayer
from lockfuzz.triage.triage import Triage
from lockfuzz.triage.write_up import write_up


class Findings:
    def __init__(
        self,
        fixture: Fixture,
        settings: Settings,
        choice: HazardChoice,
        budget: Budget,
        on_a_change: Callable[[], None],
        is_known_to_hold: Callable[[Schedule, str], bool],
    ) -> None:
        self._fixture, self._settings, self._choice, self._budget = fixture, settings, choice, budget
        self._on_a_change = on_a_change
        self.known = Known(choice.promised, settings.accepted)
        self.triage = Triage(
            fixture.executor,
            choice.usable,
            self.known,
            budget.left,
            self._confirmed,
            is_patient=settings.budget_starts_at_the_floor,
            is_known_to_hold=is_known_to_hold,
        )
        self.fixed: list[str] = []  # The names of the earlier findings that passed when they were replayed.
        self._written: dict[Confirmed, Finding] = {}

    @property
    def all(self) -> Collection[Finding]:
        return self._written.values()

    def replay_earlier(self) -> None:
        """Replays the findings of earlier runs, and records whether each is fixed, still occurs, or is undecided."""
        now, settings, usable = self._fixture.blank_finding(), self._settings, self._choice.usable
        for earlier in settings.earlier:
            if not set(earlier.hazards) <= usable or any(map(earlier.stands_for, self.all)):
                continue
            if _way_of_driving(earlier) != _way_of_driving(now):
                continue  # A replay that passed could then be due to the options, and not to a fix.
            is_accepted = any(
                each.key == earlier.key and each.place in ("", earlier.place) for each in settings.accepted
            )
            would_fail = set(earlier.hazards) <= self._choice.promised and not is_accepted
            if self._budget.left() <= 0:
                if would_fail:
                    self.triage.ledger.enter(earlier.key, Reason.NOT_REPLAYED, earlier.place)
                continue
            # An earlier run has already confirmed this finding, so one replay is enough. Only a finding that would fail
            # the present run is replayed several times in fresh interpreters.
            outcome = Replayer(self._fixture.executor, earlier, thorough=would_fail).run()
            if outcome.verdict == "passed":
                self.fixed.append(name_of(earlier.key))
            elif not outcome.case:
                self.triage.ledger.enter(earlier.key, Reason.UNSURE_REPLAY, earlier.place)
            elif outcome.case.key == earlier.key:
                self.triage.adopt(outcome.case, minimal=earlier.minimal)
            else:
                self.triage.consider(outcome.case)

    def _confirmed(self) -> None:
        self._written = {each: self._written.get(each) or self._write_up(each) for each in self.known.confirmed}
        self._on_a_change()

    def _write_up(self, confirmed: Confirmed) -> Finding:
        fixture, folder = self._fixture, self._fixture.workspace.working_folder
        finding = write_up(fixture.blank_finding(), confirmed.case, self._choice.promised, fixture.executor, folder)
        reason = confirmed.acceptance.reason if confirmed.acceptance else ""
        return replace(finding, minimal=confirmed.minimal, accepted=reason)


def _way_of_driving(finding: Finding) -> object:
    """Returns the options of the run that made this finding, to tell whether two runs called the target alike."""
    flags = zip(finding.flags[::2], finding.flags[1::2], strict=False)
    return finding.pooler, finding.lease_seconds, [without_value(v) if f == "--env" else v for f, v in flags]
