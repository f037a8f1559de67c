"""Tests locks as they are deployed: in containers, beside other users or versions, interrupted, or unedited."""

import sys

import pytest
from helpers import (
    SUITE,
    acquire,
    check,
    check_floor,
    check_within,
    cli,
    keys,
    kill,
    lock,
    release,
    run_schedule,
    step,
    summary,
)

import lockfuzz

pytestmark = pytest.mark.slow
A, B = acquire("A"), acquire("B")
DEPLOYMENT_HAZARDS = ["container", "pid-probe", "interrupt", "preempt", "clock-skew"]
UNTIL_A_BUG = "--hazards", "none", "--until-bug", "--jobs", 1


def field(name):
    return lock(f"in_the_field:{name}")


def program(guard, seconds=10**6):
    """Returns a command that calls the function `guard`, prints "up and running", and runs for `seconds`."""
    return f"{sys.executable} {SUITE / 'locks/in_the_field.py'} {guard} {{path}} {seconds}"


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("PidRecord", "one-holder container"),
        ("NeverWaitsForItself", "one-holder container"),
        ("TakesAnyErrorForDeath", "one-holder pid-probe"),
        ("PidRecord", "frees-up crash pid-probe"),
        ("UndoesOnlyErrors", "frees-up interrupt"),
        ("UndoesOnlyErrors", "frees-up errno"),
        ("ForgetsItsMarker", "frees-up interrupt"),
        ("AcquiresInAThread", "frees-up interrupt"),
        ("GuardsOneAwait", "frees-up interrupt"),
        ("ForgetsBeforeItsAwait", "frees-up interrupt"),
        ("CarriesOnWithoutFlock", "one-holder errno"),
        ("CountsCarelessly", "one-holder preempt thread"),
    ],
)
def test_a_bug_under_a_deployment_hazard_is_found_shrunk_and_replayed(name, found):
    invariant, *hazards = found.split()
    result = check_floor(field(name), hazards=hazards, promise=hazards, until_bug=True)
    [bug] = [each for each in result.bugs if each.key == (invariant, frozenset(hazards))]
    assert len(bug.schedule) <= 6, str(bug)
    assert bug.why, str(bug)
    assert lockfuzz.replay(bug).verdict == "failed"


@pytest.mark.parametrize(
    "target", ["flock", *map(field, ("UndoesEverything", "GivesBackWhenCancelled", "GuardsEachAwait"))]
)
def test_a_sound_lock_survives_the_deployment_hazards(target):
    hazards = [name for name in DEPLOYMENT_HAZARDS if name != "preempt"]
    result = check_floor(target, hazards=[*hazards, "crash"], promise=hazards, schedules=8)
    assert (result.verdict, result.findings) == ("passed", ()), str(result)


def test_a_hazard_that_cannot_matter_is_not_tried():
    result = check_floor("flock", hazards=DEPLOYMENT_HAZARDS, schedules=20)
    assert set(result.inapplicable) & set(result.not_tried) == {"clock-skew", "pid-probe"}


def test_a_second_lock_is_named_in_the_timeline_and_must_be_given_again_to_replay(tmp_path):
    done = cli(tmp_path, "check", lock("twins:RecordLock"), "--beside", "flock", *UNTIL_A_BUG)
    assert done.returncode == 1
    assert "acquire with the other lock -> held" in done.stdout
    assert "ran, is flock." in done.stdout
    finding = tmp_path / "reports/latest" / summary(tmp_path)["targets"][0]["findings"][0]["file"]
    assert "Give --beside again" in cli(tmp_path, "replay", finding).stderr
    assert cli(tmp_path, "replay", finding, "--beside", "flock").returncode == 1


def test_promising_preempt_also_promises_thread():
    result = check_within(field("CountsCarelessly"), (2, 0, 1), hazards="preempt", promise="preempt", until_bug=True)
    assert {"preempt", "thread"} <= {*result.promises} & {*result.tried}


@pytest.mark.parametrize("target", ["mine:Lock", "mine.py:Lock"])
def test_beside_path_runs_another_version_of_the_same_module(target, tmp_path):
    for folder, suffix in (("", ".lock"), ("old", ".pid")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "mine.py").write_text(
            "from lockfuzz.targets.broken import Flock\n"
            f"class Lock(Flock):\n    def __init__(self, path):\n        super().__init__(path + {suffix!r})\n"
        )
    assert cli(tmp_path, "check", target, "--beside-path", "old", *UNTIL_A_BUG).returncode == 1
    wrong = cli(tmp_path, "check", target, "--beside-path", "reports", *UNTIL_A_BUG)
    assert wrong.returncode == 2
    assert "imports nothing from reports" in wrong.stderr


def test_a_second_command_is_refused_with_a_pointer_to_beside(tmp_path):
    done = cli(tmp_path, "check", "--command", "a {hold}", "--command", "b {hold}")
    assert done.returncode == 2
    assert "--beside" in done.stderr


def test_a_guard_with_no_release_is_held_until_exit():
    run = run_schedule(field("only_one"), A, B, acquire("A", resource="other.db"), release("A"), B)
    assert run.said == ["A held", "B busy", "A released", "B held"]
    assert [[death.worker for death in event.deaths] for event in run.history] == [[], ["B"], ["A"], []]


def test_a_locks_exit_handler_is_paused_too():
    assert keys(check(field("tidies_up_at_exit"), hazards="pause", until_bug=True)) == {("one-holder", "pause")}


def test_a_whole_program_holds_from_its_ready_line_until_it_is_ended():
    run = run_schedule(None, A, B, release("A"), B, kill("B"), A, command=program("only_one"), ready="up and")
    assert (run.said, run.broken) == (["A held", "B busy", "A released", "B held", "", "A held"], [])


def test_a_program_that_ends_by_itself_no_longer_holds():
    run = run_schedule(None, A, step("clock", seconds=200), B, command=program("only_one", 100), ready="up and")
    assert (run.said[-1], run.broken) == ("B held", [])


def test_a_program_that_never_prints_its_ready_line_is_wrong_usage():
    with pytest.raises(lockfuzz.UsageError, match="must print a line that matches 'serving'"):
        check(None, command=program("only_one"), ready="serving")


def test_a_ready_pattern_that_also_matches_the_refusal_is_wrong_usage():
    with pytest.raises(lockfuzz.UsageError, match="narrow the pattern"):
        check(None, command=program("only_one"), ready="running")


def test_env_and_setup_take_effect_in_the_workers():
    run = run_schedule(field("from_the_environment"), A, B, env="DATA=file:{path}", setup="IS_SET_UP.append(1)")
    assert run.said == ["A held", "B busy"]


def test_argv_sets_the_command_line_that_workers_show_in_proc():
    assert run_schedule(field("ReadsCommandLines"), A, B, argv="'my server' --now").said == ["A held", "B busy"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": "NAME"}, "must be NAME=VALUE"),
        ({"ready": "("}, "not a regular expression"),
        ({"ready": "up"}, "--ready is for a --command"),
        ({"setup": "1 +"}, "not a Python expression"),
        ({"setup": "no_such_module.go()"}, "--setup raised"),
        ({"argv": "'"}, "not a command line"),
        ({"beside_path": "nowhere"}, "does not exist"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(options, words):
    with pytest.raises(lockfuzz.UsageError, match=words):
        check("flock", **options)
