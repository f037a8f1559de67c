"""Tests the floor, which is the least that a passing run has tried, and the order of the searches that follow it."""

import re
import time
from dataclasses import replace
from unittest.mock import patch

import pytest
from helpers import check, check_floor, cli, keys, lock, run_pytest, summary

import lockfuzz
from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.results import FLOOR, FURTHER, OTHER_HAZARDS, RANDOM, Claim, Floor, Result
from lockfuzz.data.verdict import with_doubt


def _recorded(fixture, report, settings, budget_ends_after):
    """Runs a campaign in a supervisor, and returns its result and the purpose, steps and hazards of each schedule.

    With `budget_ends_after`, its time runs out after that number of schedules.
    """
    runs = []

    class Recorded(Campaign):
        def finished(self, trial, purpose):
            runs.append((purpose, trial.schedule, trial.hazards))
            super().finished(trial, purpose)
            if len(runs) == budget_ends_after:
                self.budget.start -= settings.budget

    return Recorded(fixture, settings, time.monotonic(), report).run(), runs


def record(target, *, budget_ends_after=None, **options):
    plan = plan_check(target, options_from(**{"budget": 300, **options}), Config())
    return run_request(_recorded, plan, plan.settings, budget_ends_after)


def floor(target, hazards, **options):
    return record(target, hazards=hazards, schedules=0, **options)[0]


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
        ("awkward:CleansUpOnSigtermBriefly", "one-holder crash pause"),
        ("orders:TrustsOneLook", "one-holder pause"),
        ("orders:Queue", "one-holder pause"),
        ("orders:RenewsOnlyItsFirstHold", "one-holder clock"),
    ],
)
@pytest.mark.slow
def test_the_floor_and_its_spare_runs_find_the_bug(target, found):
    invariant, *hazards = found.split()
    result, _ = record(lock(target) if ":" in target else target, hazards=hazards, schedules=1, until_bug=True)
    assert keys(result) == {(invariant, *hazards)}
    assert set(result.spent) == {FLOOR}


def test_no_schedules_means_the_floor_and_nothing_more():
    bare, usual = (record("timed-lease", hazards="pause", schedules=count)[0] for count in (0, 1))
    assert bare.passed
    assert bare.schedules < usual.spent[FLOOR]


def test_more_time_is_not_advised_if_something_else_ended_the_run():
    short = Result(target="lock", verdict="inconclusive", schedules=3, sweep=Floor(3, 9, 12.0))
    assert "raise --budget" in str(short)
    assert "--budget" not in str(with_doubt(short, "The run was interrupted."))


@pytest.mark.slow
def test_the_floor_ignores_the_seed_and_uses_only_promised_hazards():
    hazards = ["pause", "crash", "unlink"]
    (result, first), (_, second) = (record("flock", hazards=hazards, schedules=0, seed=seed) for seed in (1, 2))
    assert first
    assert first == second
    assert set(result.tried) == {"none", "pause", "crash"}


@pytest.mark.slow
def test_a_short_run_is_the_beginning_of_a_long_one():
    _, long = record("flock", seed=5, schedules=60)
    _, by_count = record("flock", seed=5, schedules=30, budget=200)
    _, by_time = record("flock", seed=5, budget=1000, budget_ends_after=len(long) - 15)
    assert {purpose for purpose, *_ in by_count} == {FLOOR, FURTHER, OTHER_HAZARDS, RANDOM}
    assert by_count == long[: len(by_count)]
    assert by_time == long[:-15]
    assert record("flock", seed=6, schedules=30)[1] != by_count


@pytest.mark.slow
def test_beyond_the_floor_some_schedules_are_random_and_some_use_other_hazards():
    result, runs = record("flock", schedules=120)
    assert min(result.spent[purpose] for purpose in (RANDOM, FURTHER, OTHER_HAZARDS)) >= 12
    assert result.limits
    assert sum(result.spent.values()) == result.schedules == len(runs)


@pytest.mark.slow
def test_unpromised_hazards_get_their_turns_soon_after_the_floor():
    result = check(lock("orders:LooksAgain"), schedules=150)
    assert 6 * result.spent[OTHER_HAZARDS] >= result.schedules - result.spent[FLOOR]
    assert not result.not_tried.keys() - set(result.inapplicable)


@pytest.mark.slow
def test_a_contender_that_needs_time_and_several_tries_gets_them_during_a_pause():
    result = check(lock("orders:ClearsWhatStaysEmpty"), hazards=["pause", "clock"], promise="clock", until_bug=True)
    assert keys(result) == {("one-holder", "clock", "pause")}


@pytest.mark.slow
def test_until_bug_spends_nothing_on_limits():
    result = check("flock", schedules=5, until_bug=True)
    assert set(result.tried) == {"none", "pause", "crash"}
    assert "--until-bug" in result.not_tried["unlink"]
    assert result.passed


@pytest.mark.slow
def test_jobs_share_their_runs_and_every_report_shows_the_bounds(tmp_path):
    target = lock("deep:Seats")
    done = cli(tmp_path, "check", target, "--hazards", "pause,crash", "--schedules", 0, "--jobs", 2, "--budget", 300)
    [result] = summary(tmp_path)["targets"]
    assert result["sweep"] == {"done": result["schedules"], "of": result["schedules"]}
    reports = [(tmp_path / "reports/latest" / name).read_text() for name in ("index.html", "summary.md", "junit.xml")]
    for text in (done.stdout, *reports):
        assert "No schedule of up to 5 steps, with up to 1 pause and 1 fault (crash), breaks it." in text
        assert "up to 4 steps, with up to 2 pauses, if a process remembers nothing" in text
        assert "up to 7 steps, with up to 1 pause and 1 fault (crash), on that assumption." in text


def _after_another_job(fixture, report, settings):
    """Reaches the floor twice, as two jobs would that ran one after the other. Returns how many real runs each made."""
    first = Campaign(fixture, settings, time.monotonic(), report).run()
    with patch("os.getpid", lambda: 1):
        second = Campaign(fixture, settings, time.monotonic(), report)
        second.search.runner.hear_from_other_jobs()
    return first.schedules, second.run().schedules


def test_a_job_needs_no_run_that_another_has_made(tmp_path):
    (runs := tmp_path / "runs").touch()
    plan = plan_check("flock", options_from(hazards="pause,crash", schedules=0, budget=300), Config())
    first, second = run_request(_after_another_job, plan, replace(plan.settings, shared_runs=str(runs)))
    assert second < first / 2


@pytest.mark.slow
def test_a_check_with_no_budget_ends_when_it_has_the_standard():
    result = lockfuzz.check("flock", jobs=1)
    standard = [(7, 2, 2, False), (8, 2, 2, True), (10, 1, 0, True)]
    assert result.passed
    assert all(
        any(each.covers(Claim(steps=steps, pauses=pauses, faults=faults, forgets=forgets)) for each in result.claims)
        for steps, pauses, faults, forgets in standard
    )
    assert not result.not_tried.keys() - set(result.inapplicable)


def _with_little_memory(fixture, report, settings):
    with patch("lockfuzz.strategies.default_search.MOST_MEGABYTES", -1000):
        return Campaign(fixture, settings, time.monotonic(), report).run()


def test_a_search_that_outgrows_its_memory_says_so_and_is_no_pass():
    plan = plan_check("flock", options_from(hazards="pause,crash", schedules=0, budget=300), Config())
    result = run_request(_with_little_memory, plan, plan.settings)
    assert result.verdict == "inconclusive"
    assert "The systematic search ended when a job had grown by" in str(result)
    assert "--budget" not in str(result)


@pytest.mark.parametrize("flags", ["--schedules 1", "--search machine", "--search exhaustive --bounds pauses=0"])
def test_no_count_of_schedules_and_no_choice_of_search_skips_the_floor(flags, tmp_path):
    done = cli(tmp_path, "check", "broken-one-holder", "--until-bug", "--jobs", 1, "--budget", 300, *flags.split())
    assert done.returncode == 1, done.stdout + done.stderr
    [target] = summary(tmp_path)["targets"]
    assert target["verdict"] == "failed"
    assert set(target["spent"]) == {"sweep"}


@pytest.mark.slow
def test_no_selection_of_tests_skips_the_floor(tmp_path):
    source = "import lockfuzz\ntest_it = lockfuzz.campaigns('broken-one-holder', schedules=1)"
    output = run_pytest(tmp_path, source, "-k", "crash")
    assert "1 failed" in output, output
    assert "(needs: pause)" in output


def test_a_budget_that_ends_inside_the_floor_is_inconclusive():
    result = floor("flock", ["pause", "crash"], budget_ends_after=12)
    assert result.verdict == "inconclusive"
    assert re.search(
        r"before it had the floor .* after 12 real schedules. That would take about \d+ s more", str(result)
    )
    assert "No schedule of up to 2 steps, with up to 1 fault" in str(result)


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
    ("name", "steps", "options"),
    [
        ("orders:ClearsWhatHasGone", 6, {"no_promise": "crash"}),
        ("orders:GuardsWithASecondMarker", 8, {}),
        ("orders:SkipsTheCheckLater", 7, {"hazards": "pause"}),
        ("deep:CountsItsRefusals", 5, {"schedules": 0, "no_promise": "crash"}),
        ("deep:WearsOut", 9, {"hazards": "pause"}),
    ],
)
def test_a_deep_bug_is_found_at_its_shortest(name, steps, options):
    [bug] = check(lock(name), until_bug=True, **options).bugs
    assert (bug.invariant, len(bug.schedule)) == ("one-holder", steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "invariant"), [("deep:ReusesItsToken", "guarded-data"), ("orders:LinksAnOldClaim", "one-holder")]
)
def test_a_lease_that_ends_during_a_pause_deep_in_a_schedule_is_found(name, invariant):
    assert keys(check(lock(name), hazards="pause,clock", until_bug=True)) == {(invariant, "clock", "pause")}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orders:RowLease", "deep:FencedInSQLite", "deep:Seats"])
def test_a_sound_lock_reaches_its_floor_in_few_runs(name):
    result = floor(lock(name), ["pause", "crash", "clock"])
    assert result.passed, str(result)
    assert result.schedules < 600


@pytest.mark.slow
def test_the_second_thread_that_preempt_needs_is_no_further_fault():
    result = floor(lock("deep:ReleasesWithoutItsMutex"), ["thread", "preempt"], until_bug=True)
    assert ("one-holder", "preempt", "thread") in keys(result)


def test_the_three_tries_at_a_free_lock_are_those_of_one_contender():
    result = check_floor(lock("deep:PoliteAtFirst"), hazards="pause")
    assert (result.verdict, result.findings) == ("passed", ()), str(result)
