"""Checks that a search reaches every file and call of a lock, and that a verdict says what it left out."""

import pytest
from helpers import acquire, check, check_floor, cli, keys, lock, run_schedule, step

import lockfuzz
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import Options
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.strategies.actions import next_actions

QUICKLY = {"schedules": 1, "until_bug": True}


@pytest.mark.parametrize("name", ["SortsLast", "HasANamesake", pytest.param("InALargeTree", marks=pytest.mark.nightly)])
def test_unlink_reaches_every_file_in_use(name):
    result = check(lock(f"many_files:{name}"), hazards=["unlink"], promise=["unlink"], **QUICKLY)
    assert ("one-holder", "unlink") in keys(result)
    assert lockfuzz.replay(result.bugs[0]).verdict == "failed"


def _offers_to_a_holder(fixture, report):
    with fixture.executor.trial() as trial:
        trial.step(acquire("A"))
        return [action for action, _ in next_actions(trial.state, ["B"], ["unlink"])]


def test_unlink_is_offered_for_the_file_in_use_in_a_large_tree():
    target, unlink = lock("many_files:InALargeTree"), step("unlink", file="app.db.lock")
    offers = run_request(_offers_to_a_holder, plan_check(target, Options(), Config()))
    assert unlink in offers
    assert run_schedule(target, acquire("A"), unlink, acquire("B")).broken == [("one-holder", "unlink")]


def test_a_replaced_file_is_copied_whole(tmp_path):
    source = "import os\nfrom lockfuzz.targets.broken import Flock\n"
    source += "class Large(Flock):\n    def __init__(self, path):\n        super().__init__(path)\n"
    source += "        if not os.path.exists('data'): open('data', 'wb').write(bytes(10**5))\n"
    source += "        assert os.path.getsize('data') == 10**5\n"
    (tmp_path / "large.py").write_text(source)
    run = run_schedule(
        f"{tmp_path}/large.py:Large", acquire("A"), step("unlink", file="data", how="replace"), acquire("B")
    )
    assert run.said == ["A held", "", "B busy"]


@pytest.mark.slow
def test_a_call_is_paused_however_many_system_calls_came_before():
    result = check(lock("many_files:SlowToDecide"), hazards=["pause"], **QUICKLY)
    assert ("one-holder", "pause") in keys(result)
    assert "more system calls than this finding lists" in str(result)


@pytest.mark.parametrize("how", [("--schedules", 5), ("--search", "exhaustive", "--bounds", "workers=2,calls=1")])
@pytest.mark.slow
def test_a_file_may_have_any_name(tmp_path, how):
    done = cli(tmp_path, "check", lock("many_files:OddlyNamed"), "--hazards", "pause", "--jobs", 1, *how)
    assert done.returncode == 0


def test_reenter_is_promised_only_if_a_whole_nested_hold_works():
    result = check_floor(lock("many_files:NestsByAccident"), hazards=["reenter"], schedules=20)
    assert result.passed
    assert "reenter" not in result.promises
    assert any("reenter" in finding.hazards for finding in result.limits)


def test_a_pass_gives_its_bounds_and_the_promises_that_were_left_out():
    text = str(check_floor("lease", hazards=["reenter"], schedules=1))
    assert "Not tried: crash, pause, which this lock promises." in text
    assert "Bounds: 1 resource, and one try at a second; a clock that stands still between sleeps and jumps" in text
    assert "; in a random schedule, 4 workers, 2 waiting calls, 4 steps in a row that change nothing" in text
    assert "; holds nested up to 3 deep." in text


@pytest.mark.slow
def test_a_race_without_pauses_is_not_said_to_be_safe_from_kills(tmp_path):
    done = cli(tmp_path, "race", "--command", "echo > {path}/x", "--hazards", "crash", "--schedules", 1, "--jobs", 1)
    assert done.returncode == 3
    assert "Not tried: crash, because without the hazard pause, no fault can strike inside an operation." in done.stdout


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("Plain", "64k", "is nearly full"),
        ("WritesALot", "1m", "really failed: No space left on device"),
        ("LogsALot", "1m", "is nearly full"),
    ],
)
def test_a_full_disk_is_not_the_locks_bug(tmp_path, name, size, cause):
    (tmp_path / "disk").mkdir()
    small_disk = "unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} none disk && exec "$@"', "sh"
    done = cli(tmp_path, "check", lock(f"many_files:{name}"), "--dir", "disk", "--jobs", 1, prefix=small_disk)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "--dir" in done.stderr
