"""Checks that programs written against a released version keep working.

Every name in this file is one that the user documentation of a release shows.
"""

import inspect
import json
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from helpers import SUITE, cli

import lockfuzz
from lockfuzz.cli.arguments import run as run_command

DRIVING = "command call acquire release busy lease dsn pooler"
CHOOSING = "hazards promise no_promise accepted schedules"
# Each public callable has the arguments that may be given by position, in order, and then those given by name.
SIGNATURES = {
    "check": ("target", f"{DRIVING} {CHOOSING} budget until_bug seed jobs search dir reports"),
    "replay": ("finding target", f"{DRIVING} dir"),
    "campaigns": ("target", f"{DRIVING} {CHOOSING} expected"),
    "Accepted": ("invariant hazards reason target", ""),
}
ATTRIBUTES = {"Result": "verdict findings passed bugs limits", "Replay": "passed"}
DRIVING_FLAGS = "--command --call --acquire --release --busy --lease --dir --dsn --pooler"
FLAGS = {
    "": "--version",
    "check": f"{DRIVING_FLAGS} --reports --hazards --promise --no-promise --budget --schedules --until-bug --seed"
    " --profile --shard --jobs --search --bounds",
    "replay": f"{DRIVING_FLAGS} --target -v --verbose",
    "export": f"{DRIVING_FLAGS} --target -o --output",
    "init": f"{DRIVING_FLAGS} -o --output",
    "merge": "--reports",
    "prune": "--keep --reports",
    "list": "",
}
NAMES = """
    crash corrupt unlink reenter alias pause errno clock fork thread same-process pid-reuse disconnect
    one-holder one-holder-per-inode last-release frees-up independent clean-calls names-holder no-leak knows-loss
    lease lease-anchored flock timed-lease filelock filelock-soft filelock-rw portalocker portalocker-rlock
    portalocker-temporary portalocker-semaphore fasteners fasteners-rw zc-lockfile locket flufl-lock pid
    scheduler-lock sqlalchemy-dlock pals broken-one-holder broken-one-holder-per-inode broken-last-release
    broken-frees-up broken-independent broken-clean-calls broken-names-holder broken-no-leak broken-knows-loss
"""
# These configuration keys are valid both in [tool.lockfuzz] and in the entry of one target.
COMMON_KEYS = """
hazards = ["pause"]
promises = ["fork"]
no-promises = ["crash"]
budget = 20
schedules = 1
pooler = false
accepted = [{invariant = "one-holder", hazards = ["fork"], reason = "never forks", target = "flock"}]
"""
EVERY_KEY = f"""
[tool.lockfuzz]
seed = 7
jobs = 1
profile = "quick"
dir = "."
reports = "out"
{COMMON_KEYS}
[[tool.lockfuzz.targets]]
target = "flock"
call = "target(path)"
acquire = "acquire"
release = "release"
busy = "KeyError"
lease = 30
{COMMON_KEYS}
[[tool.lockfuzz.targets]]
command = "flock -n {{path}} {{hold}}"
"""


def test_the_released_names_are_still_public():
    names = {*SIGNATURES, *ATTRIBUTES, "Finding", "UsageError"}
    assert names <= set(lockfuzz.__all__)
    assert all(callable(getattr(lockfuzz, name)) for name in lockfuzz.__all__ if name in names)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_released_arguments_are_still_accepted(name):
    by_position, by_name = (text.split() for text in SIGNATURES[name])
    signature = inspect.signature(getattr(lockfuzz, name))
    assert list(signature.parameters)[: len(by_position)] == by_position
    assert set(signature.bind(*by_position, **dict.fromkeys(by_name)).arguments) == {*by_position, *by_name}


@pytest.mark.parametrize(
    ("name", "keyword"), [("check", "hazard"), ("race", "lease"), ("replay", "budget"), ("campaigns", "seed")]
)
def test_a_keyword_that_a_function_does_not_take_is_refused(name, keyword):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument '{keyword}'"):
        getattr(lockfuzz, name)("flock", **{keyword: 1})


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_results_still_have_their_released_attributes(name):
    assert set(ATTRIBUTES[name].split()) <= set(dir(getattr(lockfuzz, name)))


@pytest.mark.parametrize("command", FLAGS)
def test_each_released_command_still_has_its_flags(command, capsys):
    with pytest.raises(SystemExit) as ended:
        run_command([*command.split(), "--help"])
    shown = {word.strip(",") for word in capsys.readouterr().out.split()}
    assert (ended.value.code, set(FLAGS[command].split()) - shown) == (0, set())


def test_the_released_hazards_invariants_and_targets_are_still_listed(tmp_path):
    assert set(NAMES.split()) <= set(cli(tmp_path, "list").stdout.split())


def test_the_released_configuration_keys_are_still_accepted(tmp_path):
    (tmp_path / "pyproject.toml").write_text(EVERY_KEY)
    assert cli(tmp_path, "check", "flock", "--hazards", "none").returncode == 0
    assert json.loads((tmp_path / "out/latest/summary.json").read_text())["seed"] == 7


@pytest.mark.parametrize(
    ("target", "status"),
    [("flock", 0), ("broken-names-holder", 1), ("leese", 2), (f"{SUITE}/locks/awkward.py:NeverWins", 3)],
    ids=["passed", "failed", "usage", "inconclusive"],
)
@pytest.mark.slow
def test_each_outcome_keeps_its_exit_status(target, status, tmp_path):
    assert cli(tmp_path, "check", target, "--hazards", "none", "--schedules", 0, "--jobs", 1).returncode == status


def test_the_entry_points_and_pytest_options_are_still_installed(pytestconfig):
    entries = {(each.group, each.name): each.value for each in metadata.distribution("lockfuzz").entry_points}
    assert entries["console_scripts", "lockfuzz"] == "lockfuzz.cli:main"
    assert entries["pytest11", "lockfuzz"] == "lockfuzz.plugin"
    assert pytestconfig.pluginmanager.has_plugin("lockfuzz")
    for name in ("profile", "seed", "budget", "shard", "reports"):
        assert pytestconfig.getoption(f"--lockfuzz-{name}", "absent") != "absent"


@pytest.mark.parametrize("release", sorted(SUITE.glob("released/*")), ids=lambda path: path.name)
@pytest.mark.slow
class TestFilesThatAReleaseWrote:
    def test_an_exported_test_fails_until_the_lock_is_mended(self, release, tmp_path):
        def run():
            command = [sys.executable, "-m", "pytest", "-q", "exported.py"]
            return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

        shutil.copytree(release, tmp_path, dirs_exist_ok=True)
        assert "It breaks again" in run().stdout
        source = tmp_path / "their_lock.py"
        source.write_text(source.read_text().replace("os.unlink(self.path)", "pass"))
        assert run().returncode == 0

    def test_an_adapter_drives_its_lock(self, release):
        result = lockfuzz.check(f"{release}/adapter.py:Adapter", hazards=["pause"], until_bug=True, jobs=1, budget=300)
        assert [(bug.invariant, bug.hazards) for bug in result.bugs] == [("one-holder", ("pause",))]
