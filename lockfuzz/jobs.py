"""What a supervisor can be asked to do. Each job gets a bench, and a way to report as it goes."""

from collections.abc import Callable
from dataclasses import replace

from .bench import Bench
from .campaign import Campaign
from .findings import with_history, write_up
from .history import Action
from .replayer import Replayer
from .results import Finding, Replay, Result
from .settings import Settings
from .target import Recipe, Traits

Report = Callable[[Result], None]


def check(bench: Bench, report: Report, settings: Settings, began: float) -> Result:
    return Campaign(bench, settings, began, report).run()


def replay(bench: Bench, report: Report, finding: Finding) -> Replay:
    outcome = Replayer(bench.lab, finding).run()
    traits, folder = bench.lab.traits, bench.place.working_folder
    if outcome.case:
        again = replace(write_up(bench.blank_finding(), outcome.case, frozenset(), traits, folder), kind=finding.kind)
    else:
        again = with_history(replace(finding, target=bench.target.name), outcome.history, traits, folder)
    return Replay(verdict=outcome.verdict, reason=outcome.reason, finding=again)


def learn(bench: Bench, report: Report) -> tuple[Recipe, Traits, bool]:
    """How to call the target, what it is, and whether it is asynchronous."""
    with bench.lab.trial() as trial:
        trial.step(Action("acquire", "A"))
        is_async = trial.state.is_holding("A") and bool(trial.world.order("A", "is_async"))
    return bench.learned.attempt.recipe, bench.lab.traits, is_async
