"""Tests the pytest plugin in a user's project: with xdist, with remote workers, and in a project with no campaigns."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import SUITE, lock, run_pytest, summary

CAMPAIGNS = """
import lockfuzz

test_sound = lockfuzz.campaigns("flock", hazards=["unlink"], schedules=5)
test_broken = lockfuzz.campaigns("broken-names-holder", hazards=[], schedules=3)
"""
# This script stands in for another machine. It prints a port, and serves one remote xdist worker there.
GATEWAY = """
import os, socket
from execnet.script import socketserver
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
from execnet.gateway_base import get_execmodel
socketserver.execmodel = get_execmodel("main_thread_only")
socketserver.startserver(server, loop=False)
"""


def verdicts(folder):
    """Returns the verdict and the number of findings of each target in the folder's latest run."""
    return {each["target"]: (each["verdict"], len(each["findings"])) for each in summary(folder)["targets"]}


@pytest.mark.slow
def test_two_socket_gateways_with_their_own_folders_give_one_report(tmp_path):
    here, gateways = tmp_path / "here", []
    here.mkdir()
    with ExitStack() as stack:
        for name in ("one", "two"):
            (tmp_path / name).mkdir()
            server = subprocess.Popen([sys.executable, "-c", GATEWAY], cwd=tmp_path / name, stdout=subprocess.PIPE)
            stack.enter_context(server)
            stack.callback(server.kill)
            gateways += ["--tx", f"socket=127.0.0.1:{int(server.stdout.readline())}//chdir={tmp_path / name}"]
        output = run_pytest(here, CAMPAIGNS, "--dist", "load", "--rsyncdir", str(here), *gateways)
    assert "1 failed, 1 passed, 1 xfailed" in output, output
    assert verdicts(here) == {"flock": ("passed", 1), "broken-names-holder": ("failed", 1)}
    assert len(list(here.glob("reports/latest/findings/*.json"))) == 2
    assert [path.parts[-3] for path in sorted(tmp_path.glob("*/here/test_mine.py"))] == ["one", "two"]
    assert list(tmp_path.glob("*/**/reports")) == [here / "reports"]


@pytest.mark.slow
def test_a_dead_xdist_worker_makes_its_target_inconclusive_and_loses_no_other_result(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import os\ndef pytest_runtest_call(item):\n    if item.name == 'test_sound[all]':\n        os._exit(1)\n"
    )
    run_pytest(tmp_path, CAMPAIGNS, "-n", "1")
    assert verdicts(tmp_path) == {"flock": ("inconclusive", 1), "broken-names-holder": ("failed", 1)}


@pytest.mark.slow
def test_a_campaign_fails_on_an_unexpected_finding_and_on_an_expected_one_that_is_gone(tmp_path):
    (tmp_path / "expected").mkdir()
    split = json.loads((SUITE.parent / "reports/example.json").read_text())
    stale = split | {"target": "lease-anchored", "accepted": "it once did"}
    (tmp_path / "expected/stale.json").write_text(json.dumps(stale))
    shutil.copy(SUITE / "locks/twins.py", tmp_path)
    output = run_pytest(
        tmp_path,
        "import lockfuzz, twins\n"
        "test_stale = lockfuzz.campaigns('lease-anchored', hazards=['unlink'], schedules=2, expected='expected')\n"
        "test_new = lockfuzz.campaigns(twins.Resolves, hazards=['unlink'], schedules=5, expected='expected')\n",
        *("-k", "all"),
    )
    assert "2 failed" in output, output
    assert "This finding is expected, but its schedule no longer breaks the lock: one-holder (needs: unlink)" in output
    assert "LIMIT  one-holder  twins.py:Resolves  (needs: unlink)" in output
    assert "The test test_new[all] found no bug, but fails because" in output


def test_a_project_with_no_campaigns_imports_no_engine_and_gets_no_report(tmp_path):
    output = run_pytest(
        tmp_path,
        "import sys\ndef test_it():\n"
        "    assert {name for name in sys.modules if name[:8] == 'lockfuzz'} == {'lockfuzz', 'lockfuzz.plugin'}\n"
        "    assert 'multiprocess' not in sys.modules\n",
    )
    assert "1 passed" in output, output
    assert not (tmp_path / "reports").exists()


def test_campaigns_keep_to_the_configured_hazards(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.lockfuzz]\nhazards = ['crash']\n")
    output = run_pytest(tmp_path, "import lockfuzz\ntest_it = lockfuzz.campaigns('flock')\n", "--collect-only")
    assert [line.partition("::")[2] for line in output.splitlines() if "::" in line] == [
        "test_it[all]",
        "test_it[crash]",
    ]


@pytest.mark.slow
def test_a_limit_is_an_expected_failure_and_the_options_of_hypothesis_apply(tmp_path):
    source = 'import lockfuzz\ntest_lock = lockfuzz.campaigns("lease", hazards="unlink", schedules=30)'
    output = run_pytest(tmp_path, source, "-rx", "--hypothesis-seed=77", "--hypothesis-show-statistics")
    assert "1 passed, 1 xfailed" in output, output
    assert re.search(r"XFAIL .*test_lock\[unlink\] - .*one-holder", output), output
    assert summary(tmp_path)["seed"] == 77
    assert re.search(r"Hypothesis Statistics =+\n.*test_lock\[all\]:\n\n  - \d+ examples(?s:.*)%, acquire", output), (
        output
    )


@pytest.mark.slow
def test_a_bug_that_needs_only_a_pause_stops_at_all(tmp_path):
    source = f'import lockfuzz\ntest_lock = lockfuzz.campaigns("{lock("twins:ChecksThenCreates")}", schedules=1)'
    assert "FAILED test_mine.py::test_lock[all]" in run_pytest(tmp_path, source, "-x")
