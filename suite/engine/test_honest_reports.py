"""Checks that a report reveals no secret, loses no finding, and shows a pass only if the run really passed."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile

import pytest
from helpers import NEW_PROCESS, SUITE, cli, command_line, lock, run_pytest, summary
from requirements import needs_postgres, needs_redis

import lockfuzz
from lockfuzz.data.secrets import Secrets, without_value

QUICKLY = "--jobs", 1, "--budget", 300, "--until-bug"
# In this finding, the lease has two holders after its file is deleted.
SPLIT = SUITE.parent / "reports/example.json"


def test_no_secret_reaches_any_format(tmp_path):
    settings = {"DB_PWD": "tr0ub4", "NOTIFY": "https://9f8e7d6c5b4a@errors.test/1", "AUTHORIZATION": "Bearer eyjhbgcio"}
    flags = [word for name, value in settings.items() for word in ("--env", f"{name}={value}")]
    flags += ["--call", "target(path or 'tr0ub4')"]
    done = cli(tmp_path, "check", lock("reaching:Tells"), *flags, "--hazards", "none", *QUICKLY, SOME_NAME="wJal/K7MD'")
    assert done.returncode == 1
    files = [path for path in (tmp_path / "reports/latest").rglob("*") if path.is_file()]
    assert len(files) == 6
    for path in files:
        for secret in ("tr0ub4", "9f8e7d6c5b4a", "eyjh", "K7MD"):
            assert secret not in path.read_text(), path.name
    assert "cannot notify with" in (tmp_path / "reports/latest/junit.xml").read_text()


def test_a_secret_in_a_command_is_masked(tmp_path):
    command = "true redis://:hunter2@cache hunter-33; {hold}"
    assert cli(tmp_path, "check", "--command", command, *QUICKLY, API_TOKEN="hunter-33").returncode == 1
    paths = list((tmp_path / "reports/latest").rglob("*"))
    assert any(path.parent.name == "findings" for path in paths)
    for path in paths:
        assert "hunter" not in path.name
        if path.is_file():
            assert "hunter" not in path.read_text(), path.name


@pytest.mark.parametrize(
    ("setting", "stored"),
    [("A=sqlite:///{path}.db", "A=sqlite:///{path}.db"), ("A=1", "A=***"), ("A={path}&key=abc", "A=***")],
)
def test_a_variables_value_is_stored_only_if_it_is_a_path_template(setting, stored):
    assert without_value(setting) == stored


def test_ordinary_words_and_paths_are_not_masked():
    secrets = Secrets(["MODE=lock", "PID_FILE=/tmp/app.pid"], {"PATH": "/usr/bin:/bin", "LANG": "en_US.UTF-8"})
    text = "flock of /tmp/app.pid by /usr/bin/env fails in en_US.UTF-8"
    assert secrets.mask(text) == text


@pytest.mark.slow
def test_the_printed_replay_command_works_and_the_stored_one_asks_for_the_masked_value(tmp_path):
    done = cli(
        tmp_path, "check", lock("reaching:NeedsItsKey"), "--env", "LOCK_KEY=jobs", "--hazards", "pause", *QUICKLY
    )
    [printed] = [shlex.split(line)[1:] for line in done.stdout.splitlines() if "lockfuzz replay" in line]
    assert cli(tmp_path, *printed).returncode == 1
    stored = json.loads((tmp_path / printed[1]).read_text())["flags"]
    assert stored == ["--env", "LOCK_KEY=***"]
    asks = cli(tmp_path, *printed[:2], *stored)
    assert asks.returncode == 2
    assert "export LOCK_KEY" in asks.stderr
    assert cli(tmp_path, *printed[:2], *stored, LOCK_KEY="jobs").returncode == 1


def test_targets_that_were_not_reached_are_listed_as_inconclusive(tmp_path):
    os.mkfifo(tmp_path / "gate")
    (tmp_path / "slow.py").write_text(f"open({str(tmp_path / 'gate')!r}).read()\n")
    command = command_line("check", "flock", "slow.py:Lock", "lease", "--hazards", "none", "--schedules", 0, *QUICKLY)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process, open(tmp_path / "gate", "w"):
        process.send_signal(signal.SIGTERM)
        assert b"INCONCLUSIVE  lease" in process.stdout.read()
    verdicts = {each["target"]: each["verdict"] for each in summary(tmp_path)["targets"]}
    assert verdicts == {"flock": "passed", "slow.py:Lock": "inconclusive", "lease": "inconclusive"}
    assert "Not tried" in (tmp_path / "reports/latest/summary.md").read_text()
    assert cli(tmp_path, "merge", "reports", "--reports", "merged").returncode == 3


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_campaigns_that_pytest_did_not_reach_are_listed(workers, tmp_path):
    source = """
import lockfuzz, pytest
test_first = lockfuzz.campaigns("flock", hazards=[], schedules=0)
def test_stops():
    pytest.exit("enough")
test_last = lockfuzz.campaigns("lease", hazards=[], schedules=0)
"""
    run_pytest(tmp_path, source, "-n", workers)
    verdicts = {each["target"]: each["verdict"] for each in summary(tmp_path)["targets"]}
    assert verdicts == {"flock": "passed", "lease": "inconclusive"}


def test_a_bug_is_shown_though_the_reports_disk_is_full(tmp_path):
    full = """
import errno, sys, tempfile
from lockfuzz.cli import main
def mkstemp(**_):
    raise OSError(errno.ENOSPC, "No space left on device")
tempfile.mkstemp = mkstemp
sys.exit(main())"""
    command = [sys.executable, "-c", full, "check", "broken-names-holder", "--hazards", "none", *map(str, QUICKLY)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "BUG  names-holder" in done.stdout
    assert "No space left on device" in done.stderr
    assert done.returncode == 2


@pytest.mark.parametrize(("target", "verdict"), [(lock("reaching:Renamed"), "failed"), ("lease-anchored", "passed")])
def test_replay_tries_the_files_that_the_lock_has_now(target, verdict):
    assert lockfuzz.replay(SPLIT, target).verdict == verdict


@pytest.mark.slow
def test_the_hint_to_repeat_a_session_has_the_shard_and_budget_and_is_only_for_campaigns(tmp_path):
    flags = "--lockfuzz-shard", "2/3", "--lockfuzz-budget", "0.5"
    output = run_pytest(tmp_path, "import lockfuzz\ntest_it = lockfuzz.campaigns('flock', hazards=[])", *flags)
    assert f"--lockfuzz-seed 0 {' '.join(flags)}" in output
    machine = "class M(lockfuzz.LockMachine):\n    target = 'broken-names-holder'\nTestIt = M.TestCase"
    output = run_pytest(tmp_path, f"import lockfuzz\n{machine}")
    assert "Report:" in output
    assert "To repeat" not in output


@pytest.mark.slow
def test_a_finding_with_a_byte_that_is_not_utf_8_reaches_the_report_through_xdist(tmp_path):
    target = lock("reaching:RaisesAStrayByte")
    source = f"import lockfuzz\ntest_it = lockfuzz.campaigns({target!r}, hazards=[], schedules=0)"
    for _ in range(2):  # The second pytest session also sends the first session's finding to its xdist worker.
        output = run_pytest(tmp_path, source, "-n", "1")
        assert "1 failed" in output, output
        assert summary(tmp_path)["targets"][0]["verdict"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [pytest.param("scheduler-lock", marks=needs_postgres), pytest.param("redis-py", marks=needs_redis)]
)
def test_servers_start_whatever_the_temporary_folder_is_called(target, tmp_path):
    schedule = [{"kind": "acquire", "worker": name} for name in "AB"]
    finding = {"format": 1, "target": target, "invariant": "one-holder", "schedule": schedule}
    (tmp_path / "finding.json").write_text(json.dumps(finding))
    with tempfile.TemporaryDirectory(prefix='o\'n "x", ', dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        done = cli(tmp_path, "replay", "finding.json", prefix=NEW_PROCESS, TMPDIR=folder)
    assert done.returncode == 0, done.stderr


def test_each_shards_artifact_has_its_own_folder():
    """If there is only one artifact, GitHub's download-artifact makes no folder for it.

    The merge would then miss that shard, so each artifact must contain a folder of its own.
    """
    workflow = (SUITE.parent / ".github/workflows/nightly.yml").read_text()
    assert "cp -rL reports/latest shards/shard-${{ matrix.shard }}" in workflow
    assert "merge-multiple: true" in workflow
