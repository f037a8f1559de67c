"""Tests the random part of a check, in which Hypothesis runs the state machine."""

import shutil

import pytest
from helpers import SUITE, check_floor, cli, lock, summary

import lockfuzz
from lockfuzz.data.results import FLOOR, RANDOM
from lockfuzz.hazards import HAZARDS
from lockfuzz.report.examples import load_examples
from lockfuzz.report.memory import recall
from lockfuzz.strategies.saved import saved_schedules


@pytest.mark.slow
def test_walks_make_a_third_of_the_real_runs_after_the_floor():
    result = check_floor("lease", schedules=90)
    assert 3 * result.spent[RANDOM] >= result.schedules - result.spent[FLOOR] >= 90
    assert {"acquire", "release", "pause", "resume", "crash"} <= result.exercised.rules.keys()


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.nightly) for each in range(1, 5))])
@pytest.mark.slow
def test_a_default_check_finds_a_lock_that_remembers_nine_holds(seed):
    target = lock("subtle:TiresAtTheTenth")
    assert "if a process remembers nothing" in str(check_floor(target, hazards="pause,crash"))
    [bug] = lockfuzz.check(target, seed=seed, jobs=2).bugs
    assert (bug.invariant, bug.hazards) == ("one-holder", ())


@pytest.mark.slow
def test_a_night_replays_the_examples_that_the_last_one_saved(tmp_path):
    def night(seed, reports):
        flags = "--profile", "nightly", "--jobs", 1, "--hazards", "pause", "--schedules", 12, "--reports", reports
        cli(tmp_path, "check", "flock", *flags, "--seed", seed)
        return summary(tmp_path, reports)["targets"][0]["rules"]

    night(1, "kept")
    assert load_examples(tmp_path / "kept/latest", "flock")
    assert night(2, "fresh") == night(2, "fresh too") != night(2, "kept")


@pytest.mark.slow
def test_a_night_runs_the_schedules_that_format_1_saved(tmp_path):
    shutil.copytree(SUITE / "formats/1", tmp_path / "reports")
    saved = recall(tmp_path / "reports", 5, with_examples=True).examples["lease"]
    assert len(list(saved_schedules(saved, frozenset(HAZARDS)))) == len(saved) > 1
    cli(tmp_path, "check", "lease", "--profile", "nightly", "--seed", 5, "--jobs", 1, "--schedules", 1)
    assert summary(tmp_path)["targets"][0]["spent"][RANDOM] >= len(saved)
