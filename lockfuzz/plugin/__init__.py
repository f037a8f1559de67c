"""The pytest plugin, which runs the tests of `lockfuzz.campaigns` and writes one report for the whole session.

Every pytest run on the machine loads this file, so it imports and does next to nothing until a test uses lockfuzz.

A campaign is one test's search. Its result is attached to pytest's report of that test, which reaches pytest's
controlling process from any xdist worker, on any machine. Only the controlling process writes the run's folder.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Generator
from typing import Any

import pytest

_MARK = "lockfuzz"
_SESSION = pytest.StashKey[dict[str, Any]]()  # What each xdist worker is sent: a seed, and what earlier runs found.
_SHARED_RUN = pytest.StashKey[Any]()
RESULTS = pytest.StashKey[list[str]]()  # A test's results, each as JSON.
# The target's name for each selected campaign. It goes to the controlling process with the first test's report.
_PLANNED = pytest.StashKey[dict[str, str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("lockfuzz").addoption
    add(
        "--lockfuzz-profile",
        choices=("quick", "nightly"),
        help="quick (the default) runs a fixed number of schedules with a fixed seed;"
        " nightly uses a fresh seed and a time limit",
    )
    add(
        "--lockfuzz-seed",
        type=int,
        metavar="N",
        help="the random seed; give an earlier run's seed to repeat its search",
    )
    add(
        "--lockfuzz-budget",
        type=float,
        metavar="SECONDS",
        help="let each test of lockfuzz.campaigns search for this long, instead of for a fixed number of schedules",
    )
    add(
        "--lockfuzz-shard", metavar="I/N", help="run as machine I of N, where each machine searches different schedules"
    )
    add("--lockfuzz-reports", metavar="FOLDER", help="the folder that holds each run's report (default: reports)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK}(target): a campaign made by lockfuzz.campaigns")
    if hasattr(config, "workerinput"):
        config.stash[_SESSION] = config.workerinput.get(_MARK, {})
    else:
        config.stash[_SESSION] = {"fresh_seed": int.from_bytes(os.urandom(4), "big") // 2, "started": time.time()}
        config.pluginmanager.register(_Collector(config))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """An xdist worker may be on another machine, where it could not read the reports folder itself."""
    config: pytest.Config = node.config
    if "memory" not in config.stash[_SESSION] and _may_have_runs(config):
        shared_run(config).remember()
    node.workerinput[_MARK] = config.stash[_SESSION]


def shared_run(config: pytest.Config) -> Any:
    """Returns the session's `SharedRun`. It is made on first use, because making it imports most of lockfuzz."""
    if _SHARED_RUN not in config.stash:
        from lockfuzz.plugin.shared import SharedRun

        config.stash[_SHARED_RUN] = SharedRun(config, config.stash[_SESSION])
    return config.stash[_SHARED_RUN]


def _may_have_runs(config: pytest.Config) -> bool:
    """Guesses cheaply whether the project has reports of earlier lockfuzz runs, without importing more of lockfuzz."""
    if config.getoption("lockfuzz_reports") or (config.rootpath / "reports/latest/findings").is_dir():
        return True
    project = config.rootpath / "pyproject.toml"
    return project.is_file() and b"[tool.lockfuzz" in project.read_bytes()


def pytest_collection_finish(session: pytest.Session) -> None:
    marks = ((item, item.get_closest_marker(_MARK)) for item in session.items)
    session.config.stash[_PLANNED] = {item.nodeid: mark.args[0] for item, mark in marks if mark}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if planned := item.config.stash.get(_PLANNED, None):
        report.lockfuzz_planned = planned
        item.config.stash[_PLANNED] = {}
    if call.when != "teardown" and item.get_closest_marker(_MARK):
        report.lockfuzz = {"results": item.stash.get(RESULTS, [])}
    elif call.when == "call" and (machines := sys.modules.get("lockfuzz.lock_machine")):
        from lockfuzz.data.codec import to_text

        results, unreported = machines.take_results()
        if results:
            report.lockfuzz = {"results": [to_text(each) for each in results]}
        if unreported and report.passed:  # The test has run a machine without its `TestCase`, which would raise.
            report.outcome, report.longrepr = "failed", "\n\n".join(map(str, unreported))
    return report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes a test for each hazard. They can depend on the configuration, which `campaigns` does not know yet."""
    if list_hazards := getattr(metafunc.function, "lockfuzz_hazards", None):
        metafunc.parametrize("hazard", list_hazards(metafunc.config, metafunc.definition.path))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if api := sys.modules.get("lockfuzz.api"):  # Importing it here would slow down suites that do not use lockfuzz.
        api.serve_session(item.config.rootpath, item.config.getoption("lockfuzz_reports"), shared_run(item.config).name)


def pytest_unconfigure() -> None:
    if api := sys.modules.get("lockfuzz.api"):
        api.end_session()


class _Collector:
    """Gathers the results in the controlling process. A selected campaign that gave none is inconclusive."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.planned: dict[str, str] = {}
        self.begun: set[str] = set()
        self.ended: set[str] = set()
        self.results: dict[str, list[str]] = {}
        self.lines: list[str] = []  # For pytest's terminal summary.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.planned |= getattr(report, "lockfuzz_planned", {})
        if carried := getattr(report, _MARK, None):
            self.begun.add(report.nodeid)
            if carried["results"] or report.skipped:
                self.ended.add(report.nodeid)
                self.results[report.nodeid] = carried["results"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        lost = [
            (target, f"The campaign {test} did not finish." if test in self.begun else "")
            for test, target in self.planned.items()
            if test not in self.ended
        ]
        results = [each for some in self.results.values() for each in some]
        if results or lost:
            self.lines, is_written = shared_run(self.config).write(results, lost, has_campaigns=bool(self.planned))
            if not is_written and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)  # The statistics then stand under Hypothesis's heading.
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.planned and self.config.getoption("--hypothesis-show-statistics", None):
            from lockfuzz.plugin.shared import statistics_of

            for test in filter(self.results.get, self.planned):
                terminalreporter.write_line(statistics_of(test, self.results[test]))
        if self.lines:
            terminalreporter.section("lockfuzz")
            terminalreporter.write_line("\n".join(self.lines))
