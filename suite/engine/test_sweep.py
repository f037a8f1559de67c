"""Tests the sweep, which is the least that a passing run has tried, and the order of the searches that follow it."""

import time
from dataclasses import replace

import pytest
from helpers import check, cli, keys, lock, run_pytest, summary

from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.settings import Bounds


def _recorded(fixture, report, settings, sweep_only, budget_ends_after):
    """Runs a campaign in a supervisor, and returns its result and the purpose, steps and hazards of each schedule.

    With `sweep_only`, the campaign stops after the sweep. With `budget_ends_after`, its time runs out after that number
    of schedules.
    """
    runs = []

    class Recorded(Campaign):
        def should_continue(self):
            return not (sweep_only and self.is_swept) and super().should_continue()

        def finished(self, trial, purpose):
            runs.append((purpose, trial.schedule, trial.hazards))
            super().finished(trial, purpose)
            if len(runs) == budget_ends_after:
                self._budget_began -= settings.budget

    return Recorded(fixture, settings, time.monotonic(), report).run(), runs


def record(target, *, sweep_only=False, budget_ends_after=None, reduce=True, **options):
    plan = plan_check(target, options_from(**{"budget": 300, **options}), Config())
    settings = replace(plan.settings, bounds=Bounds(reduce=reduce))
    return run_request(_recorded, plan, settings, sweep_only, budget_ends_after)


def sweep(target, hazards, **options):
    """Runs only the sweep of a target, and returns the result."""
    return record(target, hazards=hazards, sweep_only=True, **options)[0]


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
        ("orders:PollsInsideItsMutex", "clean-calls"),
        ("awkward:CleansUpOnSigterm", "one-holder crash"),
        ("orders:TrustsOneLook", "one-holder pause"),
        ("orders:Queue", "one-holder pause"),
        ("orders:RenewsOnlyItsFirstHold", "one-holder clock"),
        ("orders:LinksAnOldClaim", "one-holder clock pause"),
        ("orders:SkipsTheCheckLater", "one-holder pause"),
    ],
)
@pytest.mark.slow
def test_the_sweep_alone_finds_the_bug(target, found):
    invariant, *hazards = found.split()
    result = sweep(lock(target) if ":" in target else target, hazards, until_bug=True)
    assert keys(result) == {(invariant, *hazards)}


@pytest.mark.parametrize(
    "target",
    [
        "broken-one-holder",
        "broken-clean-calls",
        *map(lock, ("twins:UnlinksAndChecks", "twins:PidMarker", "orders:TrustsOneLook", "orders:LooksAgain")),
    ],
    ids=lambda target: target.rpartition(":")[2],
)
@pytest.mark.slow
def test_the_sweep_finds_the_same_with_its_reduction_off(target):
    reduced, full = (sweep(target, ["pause"], reduce=reduce) for reduce in (True, False))
    assert keys(reduced) == keys(full)
    assert reduced.sweep.is_complete
    assert reduced.sweep.done < full.sweep.done == full.sweep.of


@pytest.mark.slow
def test_the_sweep_ignores_the_seed_and_uses_only_promised_hazards():
    hazards = ["pause", "crash", "unlink"]
    (result, first), (_, second) = (record("flock", hazards=hazards, sweep_only=True, seed=seed) for seed in (1, 2))
    assert first
    assert first == second
    assert set(result.tried) == {"none", "pause", "crash"}


@pytest.mark.slow
def test_a_short_run_is_the_beginning_of_a_long_one():
    _, long = record("flock", seed=5, schedules=90)
    _, by_count = record("flock", seed=5, schedules=40, budget=200)
    _, by_time = record("flock", seed=5, budget=1000, budget_ends_after=len(long) - 30)
    assert {purpose for purpose, *_ in by_count} == {"sweep", "deeper", "limits", "random"}
    assert by_count == long[: len(by_count)]
    assert by_time == long[:-30]
    assert record("flock", seed=6, schedules=40)[1] != by_count


@pytest.mark.slow
def test_after_the_sweep_a_third_of_the_schedules_are_random_and_most_use_only_promised_hazards():
    result, runs = record("lease", schedules=200)
    later = [(purpose, hazards) for purpose, _, hazards in runs if purpose != "sweep"]
    assert 3 * sum(purpose == "random" for purpose, _ in later) >= len(later)
    assert 2 * sum(hazards <= set(result.promises) for _, hazards in later) > len(later)
    assert result.limits
    assert sum(result.spent.values()) == result.schedules == len(runs)


@pytest.mark.slow
def test_unpromised_hazards_get_their_turns_soon_after_a_large_sweep():
    result = check(lock("orders:LooksAgain"), schedules=120)
    assert 4 * result.spent["limits"] >= result.schedules - result.spent["sweep"]
    assert not result.not_tried.keys() - set(result.inapplicable)


@pytest.mark.slow
def test_a_contender_that_needs_time_and_several_tries_gets_them_during_a_pause():
    result = check(lock("orders:ClearsWhatStaysEmpty"), hazards=["pause", "clock"], schedules=80)
    assert keys(result) == {("one-holder", "clock", "pause")}


def test_until_bug_spends_nothing_on_limits():
    result = check("flock", schedules=20, until_bug=True)
    assert set(result.tried) == {"none", "pause", "crash"}
    assert "--until-bug" in result.not_tried["unlink"]
    assert result.passed


@pytest.mark.slow
def test_jobs_share_the_sweep_and_every_report_shows_its_size(tmp_path):
    done = cli(tmp_path, "check", "flock", "--hazards", "pause,crash", "--schedules", 44, "--jobs", 2, "--budget", 300)
    [target] = summary(tmp_path)["targets"]
    total, alone = target["spent"]["sweep"], sweep("flock", ["pause", "crash"]).sweep.of
    assert target["sweep"] == {"done": total, "of": total}
    assert alone <= total < 2 * alone
    reports = [(tmp_path / "reports/latest" / name).read_text() for name in ("index.html", "summary.md", "junit.xml")]
    for text in (done.stdout, *reports):
        assert f"({total} in the sweep, " in text
        assert "Complete: every order of up to 4 steps. Each was also tried with one call paused" in text


@pytest.mark.parametrize("flags", ["--schedules 1", "--search machine", "--search exhaustive --bounds pauses=0"])
def test_no_count_of_schedules_and_no_choice_of_search_skips_the_sweep(flags, tmp_path):
    done = cli(tmp_path, "check", "broken-one-holder", "--until-bug", "--jobs", 1, "--budget", 300, *flags.split())
    assert done.returncode == 1, done.stdout + done.stderr
    [target] = summary(tmp_path)["targets"]
    assert target["verdict"] == "failed"
    assert set(target["spent"]) == {"sweep"}


@pytest.mark.slow
def test_no_selection_of_tests_skips_the_sweep(tmp_path):
    source = "import lockfuzz\ntest_it = lockfuzz.campaigns('broken-one-holder', schedules=1)"
    output = run_pytest(tmp_path, source, "-k", "crash")
    assert "1 failed" in output, output
    assert "(needs: pause)" in output


def test_a_budget_that_ends_inside_the_sweep_is_inconclusive():
    result = sweep("flock", ["pause", "crash"], budget_ends_after=10)
    assert result.verdict == "inconclusive"
    assert "inside the sweep, after 10 schedules" in str(result)


def test_a_budget_that_learning_uses_up_says_so():
    result = check(lock("subtle:Slow"), budget=0.01)
    assert result.verdict == "inconclusive"
    assert "learning how to call" in str(result)
    assert "Nobody" not in str(result)


def test_a_promised_hazard_with_nothing_to_act_on_is_no_doubt():
    """The lock is a folder, so `corrupt` has no file to overwrite, and `disconnect` has no session to end."""
    hazards = ["corrupt", "disconnect"]
    result = check("broken-frees-up", hazards=hazards, promise=hazards, schedules=3)
    assert result.verdict == "passed"
    assert set(hazards) <= set(result.inapplicable)
    assert "Not tried: corrupt, because no schedule that ran had anything for such a fault to affect." in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ClearsWhatHasGone", {"no_promise": "crash"}),
        pytest.param("GuardsWithASecondMarker", {"schedules": 6000}, marks=pytest.mark.nightly),
    ],
)
def test_a_bug_beyond_the_sweep_is_found_after_it(name, options):
    assert not sweep(lock(f"orders:{name}"), ["pause", "crash"], until_bug=True, **options).bugs
    [bug] = check(lock(f"orders:{name}"), until_bug=True, **options).bugs
    assert bug.invariant == "one-holder"
    assert sum(action.pause is not None for action in bug.schedule) == 2


@pytest.mark.slow
def test_a_lease_in_a_database_row_has_a_small_sweep():
    result = sweep(lock("orders:RowLease"), ["pause", "crash", "clock"])
    assert result.passed, str(result)
    assert result.sweep.of < 600
