"""Uses each entry point and each dependency once. `.ci/versions` runs this file on old and new versions."""

from pathlib import Path

import pytest
from helpers import acquire, check_within, keys, lock, run_schedule, step
from hypothesis import seed, settings
from hypothesis.stateful import invariant, rule

import lockfuzz
from lockfuzz.targets.broken import Flock, UnlinksOnRelease

BRIEFLY = {"jobs": 1, "budget": 120, "schedules": 10, "until_bug": True}


def test_the_random_search_passes_a_sound_lock():
    result = check_within("lease-anchored", (2, 1, 1), search="machine", hazards="pause,crash", schedules=20)
    assert result.passed, str(result)


def test_a_check_breaks_a_local_class_and_its_finding_replays(tmp_path):
    class Local(UnlinksOnRelease):
        """Reaches the workers through dill, since they cannot import it."""

    result = lockfuzz.check(Local, hazards="pause", reports=tmp_path, **BRIEFLY)
    assert keys(result) == {("one-holder", "pause")}, str(result)
    [finding] = tmp_path.glob("latest/findings/*.json")
    assert lockfuzz.replay(finding, target=Local).verdict == "failed"


def test_a_race_of_commands_loses_an_update():
    count = "echo $(($(cat {path}/n 2>/dev/null) + 1)) >{path}/n"
    result = lockfuzz.race(command=count, observe="cat {path}/n", hazards="pause", **BRIEFLY)
    assert keys(result) == {("serializable", "pause")}, str(result)


def test_a_machine_runs_a_users_rule_and_shrinks_a_failure(tmp_path):
    @seed(0)
    class Machine(lockfuzz.LockMachine):
        target, hazards, reports = Flock, (), tmp_path

        @rule(worker=lockfuzz.workers)
        def tidy_up(self, worker):
            if worker in self.holders:
                Path(f"{self.path}.lock").unlink(missing_ok=True)

        @invariant()
        def a_holder_has_a_file(self):
            assert not self.holders or Path(f"{self.path}.lock").exists(), "the file is gone"

    Machine.TestCase.settings = settings(Machine.TestCase.settings, database=None, stateful_step_count=10)
    with pytest.raises(AssertionError, match="the file is gone"):
        Machine.TestCase().runTest()


def test_a_race_in_postgresql_loses_an_update():
    deposit, prepare, balance = (
        lock(f"operations:{name}_in_postgres") for name in ("deposit_from_memory", "open", "balance")
    )
    result = lockfuzz.race(deposit, prepare=prepare, observe=balance, needs="postgres", hazards="pause", **BRIEFLY)
    assert keys(result) == {("serializable", "pause")}, str(result)


def test_an_advisory_lock_is_lost_with_its_session_and_with_a_restart():
    terminate, restart = step("disconnect", "A", how="terminate"), step("disconnect", how="restart")
    run = run_schedule("scheduler-lock", acquire("A"), acquire("B"), terminate, acquire("B"), restart, acquire("C"))
    assert run.said == ["A held", "B busy", "", "B held", "", "C held"]
    assert run.broken == []


test_the_plugin = lockfuzz.campaigns(Flock, hazards="crash", schedules=5)
