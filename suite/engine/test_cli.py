"""Tests the command line as a user meets it."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from helpers import NEW_PROCESS, SUITE, check_within, cli, command_line, denying, summary

from lockfuzz.data.errors import UsageError
from lockfuzz.world.kernel.requirements import check_machine

BROKEN = "from lockfuzz.targets.broken import UnlinksOnRelease as MyLock\n"
MENDED = "from lockfuzz.targets.broken import Flock as MyLock\n"
RACE = next(SUITE.glob("formats/1/2*/findings/broken-one-holder-one-holder-pause.json"))
QUICKLY = "--jobs", 1, "--budget", 300


@pytest.fixture
def lockfuzz(tmp_path, monkeypatch):
    """Gives a function that runs a `lockfuzz` command and returns its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = cli(tmp_path, *arguments)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_a_bug_is_found_replayed_and_exported_as_a_test_that_passes_once_the_lock_is_mended(lockfuzz, tmp_path):
    (tmp_path / "mine.py").write_text(BROKEN)
    check = "check", "mine.py:MyLock", "--hazards", "pause", *QUICKLY
    status, output = lockfuzz(*check, "--until-bug")
    [entry] = summary(tmp_path)["targets"][0]["findings"]
    assert (status, entry["status"], entry["steps"]) == (1, "new", 5)
    finding = (tmp_path / "reports/latest" / entry["file"]).resolve()
    assert f"lockfuzz replay {finding.relative_to(tmp_path)}\n" in output
    assert "until-bug" not in output
    assert finding.with_suffix(".md").is_file()
    assert lockfuzz("replay", finding)[0] == 1

    assert lockfuzz(*check, "--until-bug")[0] == 1
    [again] = summary(tmp_path)["targets"]
    # The finding of the earlier run is replayed first, so --until-bug stops before any search.
    assert (again["schedules"], again["findings"][0]["status"]) == (0, "known")

    def exported_test():
        return subprocess.run([sys.executable, "-m", "pytest", "-q", "test_race.py"], capture_output=True, text=True)

    assert lockfuzz("export", finding, "-o", "test_race.py")[0] == 0
    assert "It breaks again" in exported_test().stdout
    (tmp_path / "mine.py").write_text(MENDED)
    assert exported_test().returncode == 0
    assert lockfuzz(*check, "--schedules", 0)[0] == 0
    assert summary(tmp_path)["targets"][0]["fixed"] == ["one-holder (needs: pause)"]


@pytest.mark.slow
def test_replay_tries_every_pause_point_when_the_recorded_one_is_gone(lockfuzz, tmp_path):
    finding = json.loads(RACE.read_text())
    for action in finding["schedule"]:
        if "pause" in action:
            action["pause"]["syscall"] = "fcntl"
    (tmp_path / "moved.json").write_text(json.dumps(finding))
    status, output = lockfuzz("replay", "moved.json")
    assert status == 1
    assert "at another pause point" in output
    status, output = lockfuzz("replay", "moved.json", "--target", "flock")
    assert status == 0
    assert "others were tried" in output


@pytest.mark.slow
def test_check_with_no_target_runs_the_configured_targets(lockfuzz, tmp_path):
    (tmp_path / "pyproject.toml").write_text("""
        [tool.lockfuzz]
        targets = ["broken-names-holder"]
        hazards = []
        schedules = 0
        accepted = [
            {invariant = "names-holder", hazards = [], reason = "only a hint"},
            {invariant = "no-leak", hazards = [], reason = "long gone"},
        ]""")
    status, output = lockfuzz("check", *QUICKLY)
    assert status == 0
    assert "1 accepted bug" in output
    assert "Accepted, but it did not occur in this run: no-leak" in output


@pytest.mark.parametrize("name", ["AcquiresWhenMade", "async_context", "in_a_folder"])
@pytest.mark.slow
def test_init_writes_an_adapter_that_works(name, lockfuzz, tmp_path):
    shutil.copy(SUITE / "locks" / "shapes.py", tmp_path / "their_locks.py")
    assert lockfuzz("init", f"their_locks.py:{name}")[0] == 0
    result = check_within("lockfuzz_adapter.py:Adapter", (4, 0, 0), hazards=[])
    assert result.passed, str(result)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check"], "name a target"),
        (["check", "leese"], "Did you mean 'lease'"),
        (["check", "absent.py:Lock"], "no file absent.py"),
        (["check", "mine.py"], "Write mine.py:Name"),
        (["check", "mine.py:MyLok", "--jobs", 1], "Did you mean 'MyLock'"),
        (["check", "faulty.py:Lock", "--jobs", 1], "No module named 'nowhere'"),
        (["check", "lease", "--hazards", "crahs"], "Did you mean 'crash'"),
        (["check", "lease", "--budget", "nan"], "budget must be"),
        (["check", "lease", "--shard", "3/2"], "I from 1 to N"),
        (["check", "lease", "--reports", "mine.py/reports"], "cannot write to the reports folder"),
        (["check", "lease", "--dir", "absent"], "does not exist"),
        (["check", "--command", "flock -n {path} true"], "must run {hold}"),
        (["check", "--command", "no-such-program {hold}", "--jobs", 1], "not found"),
        (["replay", "absent.json"], "cannot read absent.json"),
        (["replay", "mine.py"], "not valid JSON"),
        (["export", RACE, "-o", "mine.py"], "File exists"),
        (["merge", "absent"], "no run to merge"),
    ],
)
def test_bad_input_exits_with_2_and_names_its_cause(arguments, words, lockfuzz, tmp_path):
    (tmp_path / "mine.py").write_text(MENDED)
    (tmp_path / "faulty.py").write_text("import nowhere\n")
    status, output = lockfuzz(*arguments)
    assert status == 2, output
    assert words in output, output
    assert "Traceback" not in output, output
    assert not list(tmp_path.glob("reports/*"))
    assert (tmp_path / "mine.py").read_text() == MENDED


@pytest.mark.slow
def test_a_commands_script_is_found_in_the_users_folder(lockfuzz, tmp_path):
    (tmp_path / "lock.sh").write_text('flock -n "$1" "$2"')
    command = "sh lock.sh {path} {hold}"
    assert lockfuzz("check", "--command", command, "--hazards", "none", "--schedules", 0, *QUICKLY)[0] == 0


def test_list_names_targets_hazards_and_invariants(lockfuzz):
    status, output = lockfuzz("list")
    assert status == 0
    assert {"lease", "pid-reuse", "knows-loss"} <= set(output.split())


@pytest.mark.slow
def test_nightly_runs_and_shards_search_differently_and_a_seed_repeats_a_search(lockfuzz, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")

    def night(*flags):
        """Runs a nightly check, and returns its summary and the counts that tell one search from another."""
        arguments = "--profile", "nightly", "--hazards", "crash", "--schedules", 4
        status, output = lockfuzz("check", "flock", *arguments, *QUICKLY, *flags)
        assert status == 0, output
        run = summary(tmp_path)
        return run, [run["targets"][0].get(name) for name in ("actions", "wins", "refusals", "tried", "pause_points")]

    (first, first_search), (second, second_search) = night(), night()
    assert first["seed"] != second["seed"]
    assert first_search != second_search
    assert second["examples_from"] != first.get("examples_from")
    assert night("--seed", second["seed"])[1] == second_search
    assert night("--seed", 1, "--shard", "1/2")[1] != night("--seed", 1, "--shard", "2/2")[1]
    assert lockfuzz("prune", "--keep", 2) == (0, "Removed 3 runs.\n")


@pytest.mark.slow
def test_merge_keeps_the_shortest_finding_and_reports_a_missing_shard(lockfuzz, tmp_path):
    for shard in (1, 2):
        flags = "--shard", f"{shard}/2", "--reports", shard, "--hazards", "unlink", "--schedules", 6
        assert lockfuzz("check", "flock", *flags, *QUICKLY)[0] == 0
    longer = tmp_path / "1/latest/findings/flock-one-holder-unlink.json"
    finding = json.loads(longer.read_text())
    longer.write_text(json.dumps(finding | {"schedule": finding["schedule"] * 2}))

    assert lockfuzz("merge", 1, 2)[0] == 0
    [merged] = summary(tmp_path)["targets"]
    both = sum(summary(tmp_path, shard)["targets"][0]["schedules"] for shard in "12")
    assert (merged["schedules"], [each["steps"] for each in merged["findings"]]) == (both, [3])
    status, output = lockfuzz("merge", 2)
    assert status == 3
    assert "Shard 1/2 is missing" in output
    assert len(summary(tmp_path)["targets"][0]["findings"]) == 1


@pytest.mark.slow
def test_without_tracing_whole_calls_are_tried_and_the_run_is_inconclusive(tmp_path, monkeypatch):
    prefix = denying("ptrace")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as stranger:
        targets = [f"{SUITE}/locks/awkward.py:{name}" for name in ("Blocking", "SignalsAStranger")]
        flags = "--hazards", "pause,crash,unlink", "--schedules", 8
        done = cli(tmp_path, "check", *targets, *flags, *QUICKLY, prefix=prefix, STRANGER=str(stranger.pid))
    assert (done.returncode, stranger.returncode) == (3, 0)
    assert "Not tried: pause, because tracing is denied" in done.stdout
    assert "SYS_PTRACE" in done.stdout
    results = summary(tmp_path)["targets"]
    assert len(results) == len(targets)
    for result in results:
        assert ["unlink"] in [each["hazards"] for each in result["findings"]]
    assert cli(tmp_path, "replay", RACE, prefix=prefix).returncode == 3


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = command_line("check", "flock", "--hazards", "none", "--schedules", 0, "--jobs", 2)
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output error"):
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert b"\r\x1b[K[" in shown
    assert b"PASSED" in shown


@pytest.mark.slow
def test_a_run_whose_tracer_cannot_read_paths_is_inconclusive(tmp_path):
    done = cli(
        tmp_path,
        "check",
        "broken-one-holder",
        "--hazards",
        "pause",
        "--schedules",
        0,
        *QUICKLY,
        prefix=denying("process_vm_readv"),
    )
    assert done.returncode == 3
    assert "tracing is denied (process_vm_readv" in done.stdout


@pytest.mark.slow
def test_a_machine_without_pidfd_open_is_refused_with_the_reason(tmp_path):
    done = cli(tmp_path, "check", "flock", *QUICKLY, prefix=denying("pidfd_open"))
    assert done.returncode == 2
    assert "needs the system call pidfd_open" in done.stderr


def test_an_old_kernel_is_refused_with_its_version(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "4.19.0-27-amd64")
    with pytest.raises(UsageError, match=r"needs Linux 5\.3 or later, and this is 4\.19"):
        check_machine()


@pytest.mark.parametrize("redirect", [">&-", ">/dev/full", ">/dev/full 2>&-"])
@pytest.mark.slow
def test_a_closed_or_full_output_changes_no_status(redirect, tmp_path):
    prefix = "sh", "-c", f'exec "$@" {redirect}', "sh"
    assert (
        cli(tmp_path, "check", "flock", "--hazards", "none", "--schedules", 0, *QUICKLY, prefix=prefix).returncode == 0
    )
    assert summary(tmp_path)["targets"][0]["verdict"] == "passed"
    assert cli(tmp_path, "--help", prefix=prefix).returncode == 0


@pytest.mark.parametrize("arguments", [[], ["mine.py:Two"]], ids=["bare", "named"])
@pytest.mark.slow
def test_two_configured_entries_for_one_target_both_run(arguments, lockfuzz, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"{MENDED}class Two(MyLock):\n    def careless(self):\n        return self.acquire() or True\n"
    )
    (tmp_path / "pyproject.toml").write_text("""
        [tool.lockfuzz]
        hazards = []
        schedules = 0
        targets = [{target = "mine.py:Two"}, {target = "mine.py:Two", acquire = "careless"}]""")
    assert lockfuzz("check", *arguments, "--until-bug", *QUICKLY)[0] == 1
    first, second = summary(tmp_path)["targets"]
    assert (first["verdict"], second["target"]) == ("passed", "mine.py:Two #2")
    assert lockfuzz("replay", tmp_path / "reports/latest" / second["findings"][0]["file"])[0] == 1


@pytest.mark.parametrize("flags", [("--command", "nosuch {path} {hold}"), ("--command", "nosuch", "--ready", "up")])
def test_a_missing_program_is_named_once_and_is_no_syntax_error(flags, lockfuzz):
    status, output = lockfuzz("check", *flags, *QUICKLY)
    assert status == 2
    assert output.count("nosuch: not found") == 1
    assert "SyntaxError" not in output


def test_replaying_a_finding_that_the_latest_run_lacks_names_the_run_that_has_it(lockfuzz, tmp_path):
    earlier = shutil.copytree(RACE.parents[1], tmp_path / "reports" / RACE.parents[1].name)
    (tmp_path / "reports/latest/findings").mkdir(parents=True)
    status, output = lockfuzz("replay", f"reports/latest/findings/{RACE.name}")
    assert status == 2
    assert f"An earlier run has it: reports/{earlier.name}/findings/{RACE.name}" in output


def test_race_offers_only_what_it_takes(tmp_path):
    offered = {name: cli(tmp_path, name, "--help").stdout for name in ("check", "race")}
    for words in ("exhaustive", "--bounds", "returns None"):
        assert (words in " ".join(offered["check"].split()), words in " ".join(offered["race"].split())) == (
            True,
            False,
        )


@pytest.mark.parametrize("module", ["argparse", "lockfuzz.config.options", "lockfuzz.campaign.parallel"])
def test_ctrl_c_during_the_imports_prints_no_traceback(module, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"sys.addaudithook(lambda event, of: event == 'import' and of[0] == {module!r} and os.kill(os.getpid(), 2))"
    )
    done = cli(tmp_path, "check", "flock", prefix=NEW_PROCESS, PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout, done.stderr) == (-2, "", "")
