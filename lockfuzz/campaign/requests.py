"""The functions that a caller can ask a supervisor to run.

Each takes a fixture (the loaded target) and a callback for progress reports, and then the request's own arguments.
"""

from collections.abc import Callable
from dataclasses import replace

from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding
from lockfuzz.data.history import Action
from lockfuzz.data.results import Replay, Result
from lockfuzz.data.settings import Settings
from lockfuzz.data.target import Recipe, Traits
from lockfuzz.triage.replayer import Replayer
from lockfuzz.triage.write_up import with_history

Report = Callable[[Result], None]


def check(fixture: Fixture, report: Report, settings: Settings, began: float) -> Result:
    return Campaign(fixture, settings, began, report).run()


def replay(fixture: Fixture, report: Report, finding: Finding) -> Replay:
    outcome = Replayer(fixture.executor, finding).run()
    if outcome.case:
        again = replace(fixture.write_up(outcome.case, frozenset()), kind=finding.kind)
    else:
        traits, folder = fixture.executor.traits, fixture.workspace.working_folder
        again = with_history(replace(finding, target=fixture.target.name), outcome.history, traits, folder)
    return Replay(verdict=outcome.verdict, reason=outcome.reason, finding=again)


def learn(fixture: Fixture, report: Report) -> tuple[Recipe, Traits, bool]:
    """Returns how to call the target, what kind of lock it is, and whether it is asynchronous."""
    with fixture.executor.trial() as trial:
        trial.step(Action("acquire", "A"))
        is_async = trial.state.is_holding("A") and bool(trial.ask("A", "is_async"))
    return fixture.executor.setup.calling.recipe, fixture.executor.traits, is_async
