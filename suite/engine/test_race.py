"""Tests `lockfuzz race`, which compares operations that run side by side with the same ones run one at a time."""

import json
import shlex
import shutil
from collections import Counter

import pytest
from helpers import SUITE, check_floor, cli, kill, lock, run_briefly, run_pytest, run_schedule, step, summary
from requirements import needs_postgres, needs_program, needs_redis

import lockfuzz
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.config.races import operations_to_replay
from lockfuzz.data.finding import A_COMMAND, citations
from lockfuzz.oracle import noise
from lockfuzz.oracle.journal import SerialStep
from lockfuzz.triage.write_up import write_up
from lockfuzz.trial.serial import SerialRuns
from lockfuzz.worker.results import canonical

slow = pytest.mark.slow
LOOK = step("look")
COUNT_IN_THE_SHELL = "n=$(cat {path}/n); echo $((n + 1)) > {path}/n"


def code(name):
    """Returns the target for a function in suite/locks/operations.py, or None if the name is None."""
    return name and lock(f"operations:{name}")


def race(*operations, prepare=None, observe=None, **options):
    defaults = {"jobs": 1, "budget": 300, "schedules": 15, "until_bug": True}
    return lockfuzz.race(*map(code, operations), prepare=code(prepare), observe=code(observe), **defaults | options)


def race_briefly(*operations, prepare=None, observe=None, schedules=4, **options):
    routines = {"race": list(map(code, operations)), "prepare": code(prepare), "observe": code(observe)}
    return check_floor(None, schedules=schedules, until_bug=True, **routines, **options)


def run(worker, **fields):
    """Returns the step in which a worker runs an operation of the race."""
    return step("work", worker, **fields)


def run_race(operation, *schedule, observe=None, **options):
    return run_schedule(None, *schedule, race=[code(operation)], observe=code(observe), **options)


@pytest.mark.parametrize(
    ("operations", "options", "found"),
    [
        ("enroll", {"observe": "names"}, "serializable pause"),
        pytest.param("download", {}, "serializable pause", marks=slow),
        pytest.param("enroll_later", {"observe": "names"}, "serializable pause", marks=slow),
        pytest.param("enroll_at_exit", {"observe": "names"}, "serializable pause", marks=slow),
        pytest.param("enroll_in_place", {"observe": "names"}, "serializable crash pause", marks=slow),
        pytest.param("append_in_place forget", {"observe": "the_list"}, "serializable crash pause", marks=slow),
        pytest.param("upload sweep", {"observe": "missing_parts"}, "serializable pause", marks=slow),
        pytest.param("chatter_about_a_part", {}, "serializable pause", marks=slow),
        pytest.param("enroll_behind_a_marker", {}, "serializable pause", marks=slow),
        pytest.param("enroll_behind_a_marker", {"busy": "Busy"}, "frees-up crash pause", marks=slow),
        pytest.param("enroll_once_a_marker_has_gone", {}, "frees-up crash pause", marks=slow),
        pytest.param("one_way the_other_way", {}, "frees-up pause", marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_race_is_found_and_replayed(operations, options, found):
    [bug] = race(*operations.split(), **options).bugs
    assert [bug.invariant, *bug.hazards] == found.split()
    again = lockfuzz.replay(bug, observe=code(options.get("observe")), busy=options.get("busy"))
    assert again.verdict == "failed"


@slow
@pytest.mark.parametrize(
    ("operations", "options"),
    [
        ("enroll_under_a_lock", {"observe": "names"}),
        ("enroll_in_place", {"observe": "names", "hazards": "pause"}),
        ("enroll_behind_a_marker", {"observe": "names", "busy": "Busy", "hazards": "pause"}),
        ("upload_under_a_lock sweep", {"observe": "missing_parts"}),
        ("take_a_number", {}),
        ("download_then_rename", {"observe": "everything"}),
        # A long random schedule of so noisy an operation takes minutes to compare with its serial orders.
        ("chatter", {"schedules": 0}),
        ("log_with_a_time", {"observe": "print_the_journal"}),
        ("enroll_under_a_lock first_name", {}),
        ("one_way", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sound_operations_pass(operations, options):
    result = race_briefly(*operations.split(), **options)
    assert result.passed, str(result)
    assert result.findings == ()


@slow
@pytest.mark.parametrize(
    ("suffix", "needs"),
    [
        ("", None),
        pytest.param("_in_redis", "redis", marks=needs_redis),
        pytest.param("_in_postgres", "postgres", marks=needs_postgres),
    ],
    ids=["sqlite", "redis", "postgres"],
)
def test_a_lost_update_in_a_database_is_found_and_an_atomic_update_passes(suffix, needs):
    options = {"prepare": f"open{suffix or '_an_account'}", "observe": f"balance{suffix}", "needs": needs}
    [bug] = race_briefly(f"deposit_from_memory{suffix}", **options).bugs
    assert bug.message == "observe returns 1, unlike in any serial order."
    sound = race_briefly(f"deposit{suffix}", schedules=0, **options)
    assert sound.passed, str(sound)


def test_a_finding_shows_each_order_and_the_accesses_that_raced():
    [finding] = run_race(
        "enroll", run("A", pause="rename"), run("B"), step("resume", "A"), LOOK, observe="names"
    ).findings
    together, *orders = finding.comparison
    read, changed, acted = citations(finding)
    assert together == "Side by side: observe returns ['A']"
    assert sorted(orders) == ["A, then B: observe returns ['A', 'B']", "B, then A: observe returns ['B', 'A']"]
    assert read.startswith("step 1, A: open ")
    assert read.endswith('return json.loads(Path(path, "names").read_text())')
    assert changed.startswith("step 2, B: rename ")
    assert "os.replace" in changed
    assert acted.startswith("step 3, A: rename ")
    assert not [word for word in ("hold", "app.db", "acquire", "work ") if word in str(finding).partition("Why:")[0]]


@pytest.mark.parametrize(("point", "names"), [("rename", "['A']"), ("close#2", "['A', 'A']")])
def test_a_killed_operation_may_count_once_or_twice(point, names):
    schedule = run("A", pause=point), kill("A"), LOOK, run("A"), LOOK
    result = run_race("enroll_under_a_lock", *schedule, observe="names")
    assert [event.observed[0] for event in result.history if event.observed] == [f"returns {names}"]
    assert result.broken == []


@needs_program("flock")
def test_a_kill_between_two_writes_is_not_called_a_race():
    """The shell's children close their copies of the lock's file descriptor, which must not count as an unlock."""
    command = "exec 9>lock; flock 9; (exec 9>&-); echo x >>orders; mkdir -p done; echo y >>orders"
    schedule = run("A", pause="mkdir"), kill("A"), run("A"), LOOK
    [finding] = run_schedule(None, *schedule, race=command, observe="cat orders").findings
    assert finding.why.startswith("A writes orders and is killed before its next mkdir on done.")
    assert "--no-promise crash" in finding.fix


def test_a_temporary_file_that_is_left_behind_is_no_difference():
    schedule = run("A", pause="rename"), kill("A"), run("A"), LOOK
    result = run_race("download_then_rename", *schedule, observe="everything")
    with_it, without_it = result.history[-1].observed
    assert "tmp" in with_it
    assert without_it == "returns ['copy']"
    assert result.broken == []


def test_a_folder_that_stays_is_not_hidden_with_a_temporary_file():
    command = "mkdir -p outputs; new=$(mktemp -p . XXXXXXXX); mv $new outputs/result"
    schedule = run("A", pause="rename"), kill("A"), run("A"), LOOK
    result = run_schedule(None, *schedule, race=command, observe="ls -R")
    assert len(result.history[-1].observed) == 2
    assert result.broken == []


def test_a_slowed_serial_run_that_times_out_does_not_turn_a_difference_into_noise():
    def results(actions, variation):
        return ["raises TimeoutError", "returns 0"] if variation.stretch else ["returns None", "returns 1"]

    steps = [SerialStep(run("A"), 1, 1, 1, ("returns None",), False), SerialStep(LOOK, 2, 2, 2, ("returns 7",), False)]
    assert not SerialRuns(results).explain(steps, 5, thorough=True)


def _write_up_a_look(fixture, report):
    case = fixture.executor.run((LOOK,), detailed=True).case_of("serializable", "No order gives that.")
    return write_up(fixture.blank_finding(), case, frozenset(), fixture.executor, "/")


def test_a_finding_whose_schedule_has_no_call_is_written_up():
    """A break shrinks to a lone look if the observer disagrees with itself."""
    plan = plan_check(None, options_from(race=code("enroll"), observe=code("names")), Config())
    finding = run_request(_write_up_a_look, plan)
    assert finding.schedule == (LOOK,)
    assert finding.causes
    assert "No order gives that." in str(finding)


def test_replay_takes_no_command_from_a_finding():
    finding = {"format": 1, "target": "x", "invariant": "serializable", "schedule": [{"kind": "work", "worker": "A"}]}
    with pytest.raises(lockfuzz.UsageError, match="Give each command with --command"):
        lockfuzz.replay(finding | {"operations": ["touch made"]})


def test_replay_keeps_each_operation_in_its_position():
    finding = lockfuzz.Finding(target="x", invariant="serializable", schedule=(), operations=(A_COMMAND, "old.py:put"))
    assert operations_to_replay(finding, ["tool gc"]) == ("tool gc", "old.py:put")
    assert operations_to_replay(finding, ["new.py:put", "tool gc"]) == ("tool gc", "new.py:put")


def test_a_secret_in_a_command_reaches_no_finding():
    command = ": a-rather-long-start s3cr3t-t0ken-of-length; mkdir made; rmdir made"
    schedule = run("A", pause="rmdir"), run("B"), step("resume", "A")
    [finding] = run_schedule(None, *schedule, race=command, env="TOKEN=s3cr3t-t0ken-of-length").findings
    assert "s3cr3t" not in repr(finding)


def test_the_order_in_which_files_were_made_is_no_difference():
    """A tmpfs lists files by when they were made, so lockfuzz must sort the listings that workers see."""
    schedule = run("A", pause="open#2"), run("B"), step("resume", "A"), LOOK
    options = {"race": ": > {worker}1; : > {worker}2", "observe": "ls -U", "dir": "/dev/shm"}
    result = run_schedule(None, *schedule, **options)
    assert result.said[0] == "A paused"
    assert result.history[-1].observed == (r"prints 'A1\nA2\nB1\nB2\n'",)


def test_a_serial_order_may_contradict_real_time_within_one_batch():
    def turns(actions, _):
        return [f"returns {turn}" for turn in range(len(actions))]

    # Each worker has the step at which it began, the step at which it ended, and its turn in the only serial order
    # that gives its result. B ends before C begins, yet B has the later turn.
    spans = {"A": (1, 4, 1), "B": (2, 2, 2), "C": (3, 3, 0)}
    steps = [
        SerialStep(run(name), 1, began, ended, (f"returns {turn}",), False)
        for name, (began, ended, turn) in spans.items()
    ]
    runs = SerialRuns(turns)
    assert not runs.explain(steps, 0, thorough=False)
    assert runs.explain(steps, 0, thorough=True)
    assert runs.explain(steps, 0, thorough=False)
    steps[2].batch = 2  # A new batch means that C began when nothing else was under way, so C must come last.
    assert not runs.explain(steps, 0, thorough=True)


def _count_serial_runs(fixture, report, settings):
    """Runs a campaign in a supervisor, and returns its verdict and how often each serial order was run."""
    serial, runs = fixture.executor.serial, Counter()
    run_serially = serial._run

    def count_and_run(actions, variation):
        runs[actions] += 1
        return run_serially(actions, variation)

    serial._run = count_and_run
    return run_briefly(fixture, report, settings).verdict, list(runs.values())


@slow
def test_each_serial_order_is_run_once():
    options = options_from(
        race=code("enroll_under_a_lock"), observe=code("names"), hazards="pause", schedules=30, budget=300
    )
    plan = plan_check(None, options, Config(SUITE / "engine"))
    verdict, runs = run_request(_count_serial_runs, plan, plan.settings)
    assert verdict == "passed"
    assert set(runs) == {1}


@slow
def test_a_pass_says_what_it_did_not_compare():
    notes = race_briefly("chatter", hazards="pause", schedules=0).notes
    assert [note for note in notes if "With no --observe, only the operations' own results were compared" in note]
    assert [note for note in notes if "`chatter returns ('all of it', *, " in note]


@pytest.mark.parametrize(
    ("samples", "result", "fits"),
    [
        (["returns (1, 4711)", "returns (1, 4712)"], "returns (1, 99)", True),
        (["returns (1, 4711)", "returns (1, 4712)"], "returns (2, 4711)", False),
        (
            ["prints 'A 10:00:01\\nB 10:00:02\\n'", "prints 'A 10:00:03\\nB 10:00:04\\n'"],
            "prints 'B 10:00:05\\n'",
            False,
        ),
        (["returns ['x', 'a!b']", "returns ['x', 'c']"], "returns ['x', 'd;e;f']", True),
        (["returns ['x', 'a!b']", "returns ['x', 'c']"], "returns ['y', 'c']", False),
        (["prints 'B:2:1700.25'", "prints 'B:2:1701.5'"], "prints 'B:1:1702.75'", False),
        (
            ["returns [(5, 1), 'A', 'B', (6, 2)]", "returns [(7), 'A', 'B', (8, 3)]"],
            "returns [(5, 9), 'B', (6, 9)]",
            False,
        ),
        (
            ["returns [(5, 1), 'A', 'B', (6, 2)]", "returns [(7), 'A', 'B', (8, 3)]"],
            "returns [(4), 'A', 'B', (9, 9)]",
            True,
        ),
        (["returns 1", "returns 1"], "returns 2", False),
    ],
)
def test_only_what_differs_between_serial_runs_is_left_out(samples, result, fits):
    assert noise.fits(result, samples) == fits


def test_equal_values_give_equal_text():
    assert canonical({"b": {2, 1}, "a": [object()]}) == "{'a': [<object object>], 'b': {1, 2}}"
    assert canonical(map(str, {"k": 1}.values())) == "['1']"


@pytest.mark.parametrize(
    ("operations", "options", "message"),
    [
        (["first_name"], {}, r"first_name fails when it runs alone. It raises IndexError.*operations.py, line \d+"),
        (["wants_three"], {}, r"wants_three takes \(path, worker, more\), but it is called with"),
        (["enroll"], {"observe": "the_time"}, "--observe gives nothing to compare"),
        (["download"], {"observe": "print_the_journal"}, "--observe fails even after.*FileNotFoundError"),
        (["enroll"], {"observe": "a_handle"}, "--observe returns an object of the class object,"),
        (["enroll"], {"prepare": "first_name"}, "its prepare raises IndexError"),
        (["enroll"], {"busy": "Bussy"}, "--busy names 'Bussy'"),
        (["enroll"], {"search": "exhaustive"}, "not for a race"),
        ([], {}, "must be from 1 to 8"),
        ([], {"command": "echo no luck; exit 3"}, "It exits with 3. Its output:\n  no luck"),
        ([], {"command": "cat data/ledger"}, "a fresh folder, and not in yours"),
        ([], {"command": "exit 75", "busy": 75}, "which --busy calls a refusal"),
        ([], {"command": 'test -n "$APP_MODE"'}, "pass --env APP_MODE=VALUE"),
        ([], {"command": "flock {path} {hold}"}, "is for `lockfuzz check`"),
    ],
)
@slow
def test_wrong_usage_names_its_cause(operations, options, message):
    with pytest.raises(lockfuzz.UsageError, match=message):
        race(*operations, **options)


@slow
def test_a_variable_that_the_workers_did_not_get_is_named(tmp_path):
    done = cli(tmp_path, "race", code("wants_a_variable"), "--jobs", 1, DATABASE_URL="postgres://me:hunter22@db/app")
    assert done.returncode == 2
    assert "looking for the database" in done.stderr
    assert "do not get your DATABASE_URL" in done.stderr
    assert "--env" in done.stderr
    assert "hunter22" not in done.stderr


@slow
def test_operations_that_share_nothing_are_inconclusive():
    result = race_briefly("stays_at_home")
    assert result.verdict == "inconclusive"
    assert "Do they use {path}?" in str(result)


@slow
def test_an_operation_may_remove_the_whole_folder():
    [bug] = race("download_then_rename", "clear", hazards="pause").bugs
    assert "FileNotFoundError" in str(bug.comparison)


@slow
def test_prepare_runs_in_the_folder_of_the_operations():
    [event] = run_schedule(None, run("A"), race="test -f made", prepare="touch made").history
    assert event.replies[0].result == "exits with 0"


@slow
def test_a_large_tree_is_made_once_and_restored(tmp_path):
    (tally := tmp_path / "plantings").touch()
    options = {"prepare": "plant_a_forest", "allow": tally, "hazards": "pause"}
    result = race_briefly("fell", schedules=0, env={"PLANTINGS": str(tally)}, **options)
    assert result.passed, str(result)
    assert tally.read_text() == "x"
    with pytest.raises(lockfuzz.UsageError, match="more than 10,000 files or 200 MB"):
        lockfuzz.race("true", prepare="truncate -s 201M {path}/large", jobs=1)


@slow
@needs_program("flock")
def test_a_command_is_found_replayed_exported_and_mended(tmp_path):
    around = "--prepare", "echo 0 > {path}/n", "--observe", "cat {path}/n"
    done = cli(
        tmp_path, "race", "--command", COUNT_IN_THE_SHELL, *around, "--hazards", "pause", "--until-bug", "--jobs", 1
    )
    assert done.returncode == 1
    assert "in the program cat" in done.stdout
    [printed] = [shlex.split(line)[2:] for line in done.stdout.splitlines() if "lockfuzz replay" in line]
    assert cli(tmp_path, "replay", *printed).returncode == 1
    assert "--command" in cli(tmp_path, "replay", printed[0]).stderr
    assert "Give --prepare again" in cli(tmp_path, "replay", printed[0], "--command", COUNT_IN_THE_SHELL).stderr
    mended = f"flock {{path}}/lock sh -c '{COUNT_IN_THE_SHELL}'"
    assert cli(tmp_path, "replay", printed[0], "--command", mended, *around).returncode == 0
    assert cli(tmp_path, "export", *printed, "-o", "exported.py").returncode == 0
    output = run_pytest(tmp_path, (tmp_path / "exported.py").read_text())
    assert "1 failed" in output
    assert "It breaks again" in output


@slow
def test_a_configured_race_is_found_and_its_exported_test_passes_once_it_is_mended(tmp_path):
    shutil.copy(SUITE / "locks/operations.py", tmp_path / "app.py")
    entry = '{ race = ["app.py:upload", "app.py:sweep"], observe = "app.py:missing_parts", hazards = ["pause"] }'
    (tmp_path / "pyproject.toml").write_text(f'[tool.lockfuzz]\njobs = 1\ntargets = ["flock", {entry}]')
    assert cli(tmp_path, "race", "--until-bug").returncode == 1
    [result] = summary(tmp_path)["targets"]
    assert result["operations"] == ["upload", "sweep"]
    path = tmp_path / "reports/latest" / result["findings"][0]["file"]
    assert json.loads(path.read_text())["operations"] == ["app.py:upload", "app.py:sweep"]
    assert cli(tmp_path, "replay", path).returncode == 1
    assert cli(tmp_path, "export", path, "-o", "exported.py").returncode == 0
    source = (tmp_path / "exported.py").read_text()
    output = run_pytest(tmp_path, source)
    assert "1 failed" in output
    assert "It breaks again" in output
    (tmp_path / "app.py").write_text((tmp_path / "app.py").read_text() + "\nupload = upload_under_a_lock\n")
    assert "1 passed" in run_pytest(tmp_path, source)


@slow
def test_campaigns_race_the_closures_of_a_test_file(tmp_path):
    source = """
import os, lockfuzz

def make(flags):
    return lambda path: os.path.exists(f"{path}/made") or os.close(os.open(f"{path}/made", flags)) or True

test_careless = lockfuzz.campaigns(race=[make(os.O_CREAT | os.O_EXCL)], hazards="pause", schedules=0)
test_careful = lockfuzz.campaigns(race=[make(os.O_CREAT)], hazards="pause", schedules=0)
"""
    output = run_pytest(tmp_path, source, "-k", "all")
    assert "raises FileExistsError" in output
    assert "1 failed, 1 passed" in output


def test_a_listing_that_is_longer_than_a_page_of_memory_arrives_whole_and_sorted():
    run_result = run_race("lists_many_files", run("A"))
    assert run_result.history[0].replies[0].result == "returns True"
