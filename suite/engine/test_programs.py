"""Tests what `lockfuzz race` does for a large program: where it spends its runs, its limits, and what it tells."""

import shlex

import pytest
from helpers import check, check_floor, check_within, cli, lock, run_pytest, run_schedule, step
from requirements import needs_postgres, needs_program

import lockfuzz

slow = pytest.mark.slow
NAMES = lock("operations:names")
MAKE_A_FOLDER = "test -d {path}/made || mkdir {path}/made"
UNTIL_A_BUG = "--until-bug", "--jobs", 1


def code(name):
    return lock(f"programs:{name}")


def race(*operations, **options):
    """Runs the floor, and nothing more."""
    return check_floor(None, race=list(map(code, operations)), **{"hazards": "pause,crash"} | options)


@pytest.mark.parametrize(
    ("operation", "observe"),
    [("publish", None), ("enroll_and_then_tidy", NAMES), ("repair", None), pytest.param("commit", NAMES, marks=slow)],
)
@pytest.mark.slow
def test_a_race_among_many_calls_is_found_in_a_few_runs(operation, observe):
    result = race(operation, observe=observe, busy="Busy", until_bug=True)
    assert [bug.invariant for bug in result.bugs] == ["serializable"]
    assert result.schedules <= 24


def test_private_work_costs_no_runs():
    result = race("publish_the_manifest_last")
    assert result.passed, str(result)
    assert result.survey.settled == result.survey.places > 400
    assert not any("build-" in each.name for each in result.survey.shared)


def test_a_race_lists_what_is_shared_with_its_lock_and_its_line(tmp_path):
    done = cli(tmp_path, "race", code("enroll_in_two_lists"), "--observe", code("both_lists"), *UNTIL_A_BUG)
    rows = {line.split()[0]: line for line in (done.stdout + done.stderr).replace("Shared:", "").splitlines() if line}
    assert "only under safe/lock" in rows["safe/names"]
    assert "under no lock" in rows["racy/names"]
    assert "operations.py:" in rows["racy/names"]


@pytest.mark.slow
def test_focus_leaves_out_the_other_paths_and_a_pass_says_so():
    options = {"observe": code("both_lists"), "hazards": "pause"}
    result = race("enroll_in_two_lists", focus="safe/*", **options)
    assert result.passed, str(result)
    assert "only at calls on safe/*" in str(result)
    assert race("enroll_in_two_lists", focus="racy", until_bug=True, **options).bugs


def test_a_focus_that_matches_nothing_is_refused_with_what_is_shared():
    with pytest.raises(lockfuzz.UsageError, match=r"--focus matches no path .* racy/names"):
        race("enroll_in_two_lists", focus="sfae/*")


@slow
def test_an_operation_that_computes_for_long_is_not_called_hung():
    run = run_schedule(None, step("work", "A"), race=code("compute"))
    assert (run.said, run.broken) == (["A worked"], [])


@slow
def test_an_operation_with_thousands_of_files_is_not_called_hung():
    result = race("unpack_thousands", hazards="pause", budget=900)
    assert result.passed, str(result)


@pytest.mark.parametrize(
    ("operation", "limit"),
    [
        pytest.param("spin", "10 s of processor time. To allow more, raise --budget", marks=slow),
        ("doze", "10,000 sleeps"),
    ],
)
def test_an_endless_operation_is_refused_with_the_name_of_the_limit(operation, limit):
    with pytest.raises(lockfuzz.UsageError, match=f"has not ended after {limit}"):
        lockfuzz.race(code(operation), budget=10, jobs=1)


@needs_program("unshare")
def test_a_denied_call_that_the_program_gets_over_withholds_no_finding():
    result = check_floor(None, race=f"unshare --user true; {MAKE_A_FOLDER}", until_bug=True)
    assert result.verdict == "failed"
    assert "unshare was made to fail with EPERM" in str(result)


def test_a_warning_that_only_a_racing_operation_writes_is_a_note():
    result = race("warn_on_losing")
    assert result.passed, str(result)
    assert "no serial run wrote: warning: the cache has appeared" in str(result)
    assert "this tool is old" not in str(result)


def test_a_command_that_expects_the_project_is_shown_a_prepare_that_works(tmp_path):
    (project := tmp_path / "my project").mkdir()
    (project / "recipe.txt").write_text("flour")
    arguments = "race", "--command", f"cat recipe.txt && {{ {MAKE_A_FOLDER}; }}", *UNTIL_A_BUG
    refused = cli(project, *arguments)
    assert refused.returncode == 2
    assert "It needs recipe.txt, which is in your folder." in refused.stderr
    advice = shlex.split(refused.stderr.partition(", pass ")[2].splitlines()[0])
    assert cli(project, *arguments, *advice).returncode == 1


def test_bytes_are_shown_as_bytes():
    [bug] = lockfuzz.race(lock("operations:enroll"), observe=code("as_bytes"), until_bug=True, jobs=1).bugs
    assert r"b'\x00 [" in bug.message


@slow
def test_check_prepares_a_lock_and_so_do_its_replay_and_its_exported_test(tmp_path):
    arguments = "check", code("NeedsATable"), "--hazards", "pause", *UNTIL_A_BUG
    assert cli(tmp_path, *arguments).returncode == 2
    prepare = "--prepare", code("migrate")
    done = cli(tmp_path, *arguments, *prepare)
    assert done.returncode == 1
    [finding] = (tmp_path / "reports/latest/findings").glob("*.json")
    [replay] = [line for line in done.stdout.splitlines() if "lockfuzz replay" in line]
    assert cli(tmp_path, *shlex.split(replay.partition("lockfuzz ")[2])).returncode == 1
    assert cli(tmp_path, "export", finding, *prepare, "-o", "exported.py").returncode == 0
    assert "one-holder" in run_pytest(tmp_path, (tmp_path / "exported.py").read_text())


def test_check_prepares_a_command_with_a_command():
    options = {"command": "flock -n {path}/inner/lock {hold}", "hazards": "pause"}
    assert check_within(None, (3, 1, 0), prepare="mkdir -p {path}/inner", **options).passed


@slow
@needs_postgres
def test_check_prepares_a_server():
    options = {"needs": "postgres", "hazards": "pause", "until_bug": True}
    [bug] = check(code("NeedsATableInPostgres"), prepare=code("migrate_postgres"), **options).bugs
    assert bug.invariant == "one-holder"
