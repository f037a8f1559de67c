"""The floor of a pass."""

import re
import time

import pytest
from helpers import check, cli, keys, lock, summary

from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_request, with_sweep_doubt
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config


def _sweep_alone(fixture, report, settings, budget_ends_after=None):
    class Alone(Campaign):
        def _sweep(self, sweep, plots):
            super()._sweep(sweep, plots)
            self.goes_on = lambda: False

        def finished(self, trial):
            super().finished(trial)
            if self.counts.schedules == budget_ends_after:
                self._budget_began -= settings.budget

    return Alone(fixture, settings, time.monotonic(), report).run()


def sweep(target, hazards, budget_ends_after=None, **options):
    plan = plan_check(target, options_from(hazards=hazards, until_bug=True, budget=300, **options), Config())
    return run_request(_sweep_alone, plan, plan.settings, budget_ends_after)


@pytest.mark.parametrize(
    ("target", "found"),
    [
        ("broken-one-holder", "one-holder pause"),
        ("twins:ChecksThenCreates", "one-holder pause"),
        ("twins:CleansUpAtExit", "one-holder"),
        ("twins:TakesOverByAge", "one-holder crash pause"),
        ("subtle:PatientMarker", "frees-up crash"),
        ("subtle:RacesAfterWaiting", "one-holder pause"),
        ("subtle:Deadlocks", "clean-calls"),
        ("awkward:CleansUpOnSigterm", "one-holder crash"),
    ],
)
@pytest.mark.slow
def test_the_sweep_alone_finds_it(target, found):
    invariant, *hazards = found.split()
    assert keys(sweep(lock(target) if ":" in target else target, hazards)) == {(invariant, *hazards)}


@pytest.mark.slow
def test_it_has_no_chance_in_it_and_only_promised_hazards():
    first, second = (sweep("flock", ["pause", "crash", "unlink"], seed=seed) for seed in (1, 2))
    assert (first.actions, first.tried) == (second.actions, second.tried)
    assert (first.sweep.done, set(first.tried)) == (first.sweep.of, {"none", "pause", "crash"})


@pytest.mark.slow
def test_jobs_share_it_and_every_report_shows_it(tmp_path):
    done = cli(tmp_path, "check", "flock", "--hazards", "pause,crash", "--schedules", 44, "--jobs", 2, "--budget", 300)
    [target] = summary(tmp_path)["targets"]
    total = sweep("flock", ["pause", "crash"]).sweep.of
    assert (target["sweep"], target["blind_spots"]) == ({"done": total, "of": total}, [])
    reports = ((tmp_path / "reports/latest" / name).read_text() for name in ("index.html", "summary.md", "junit.xml"))
    assert all(f"sweep {total} of {total}" in text for text in (done.stdout, *reports))


def test_a_count_keeps_its_verdict():
    result = check("flock", hazards=["pause", "crash"], schedules=4)
    assert (result.verdict, 0 < result.sweep.done < result.sweep.of) == ("passed", True)


def test_a_budget_that_ends_inside_it_is_no_pass():
    result = with_sweep_doubt(sweep("flock", ["pause", "crash"], budget_ends_after=20))
    assert (result.verdict, 20 <= result.sweep.done < result.sweep.of) == ("inconclusive", True)
    assert re.search(r"inside the sweep, after \d+ of \d+\. Raise --budget by about \d+ s", str(result))


def test_a_budget_that_learning_uses_up_says_so():
    result = check(lock("subtle:Slow"), budget=0.01)
    assert (result.verdict, "learning how to call" in str(result), "Nobody" in str(result)) == (
        "inconclusive",
        True,
        False,
    )


def test_a_promised_hazard_with_nothing_to_act_on_is_no_doubt():
    """The lock is a folder, which cannot be overwritten, and it has no database session."""
    hazards = ["corrupt", "disconnect"]
    result = check("broken-frees-up", hazards=hazards, promise=hazards, schedules=3)
    assert (result.verdict, result.inapplicable) == ("passed", tuple(hazards))
    assert "Not tried: corrupt, because this lock gives it nothing to act on." in str(result)
