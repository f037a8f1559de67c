"""The pytest plugin. It is loaded by every pytest run on the machine, so it imports and does next to nothing.

A campaign's result rides on its test report. That reaches the controlling process from any xdist worker,
on any machine, and only that process writes the run's folder.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_MARK = "lockfuzz"
SESSION = pytest.StashKey[dict[str, Any]]()  # what the controlling process tells its workers
_SHARED_RUN = pytest.StashKey[Any]()
RESULTS = pytest.StashKey[list[str]]()
_PLANNED = pytest.StashKey[dict[str, str]]()  # each campaign's target, by its test, until the controller has been told


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("lockfuzz").addoption
    add(
        "--lockfuzz-profile",
        choices=("quick", "nightly"),
        help="quick: fixed seeds and counts; nightly: fresh seeds, a time budget",
    )
    add("--lockfuzz-seed", type=int, metavar="N", help="repeat a search")
    add("--lockfuzz-budget", type=float, metavar="SECONDS", help="search each campaign for this long")
    add("--lockfuzz-shard", metavar="I/N", help="be one of N machines that search different schedules")
    add("--lockfuzz-reports", metavar="FOLDER", help="where runs are kept (default: reports)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK}(target): a campaign made by lockfuzz.campaigns")
    if hasattr(config, "workerinput"):
        config.stash[SESSION] = config.workerinput.get(_MARK, {})
    else:
        config.stash[SESSION] = {"fresh_seed": int.from_bytes(os.urandom(4), "big") // 2}
        config.pluginmanager.register(_Collector(config))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """A worker may be on another machine, so it is told what earlier runs found."""
    config: pytest.Config = node.config
    if "memory" not in config.stash[SESSION] and _may_have_runs(config):
        shared_run(config).remember()
    node.workerinput[_MARK] = config.stash[SESSION]


def shared_run(config: pytest.Config) -> Any:
    """Made on first use, since it imports the engine."""
    if _SHARED_RUN not in config.stash:
        from lockfuzz.plugin.shared import SharedRun

        config.stash[_SHARED_RUN] = SharedRun(config, config.stash[SESSION])
    return config.stash[_SHARED_RUN]


def _may_have_runs(config: pytest.Config) -> bool:
    if config.getoption("lockfuzz_reports") or (config.rootpath / "reports/latest/findings").is_dir():
        return True
    project = Path(config.rootpath / "pyproject.toml")
    return project.is_file() and b"[tool.lockfuzz" in project.read_bytes()


def pytest_collection_finish(session: pytest.Session) -> None:
    marks = ((item, item.get_closest_marker(_MARK)) for item in session.items)
    session.config.stash[_PLANNED] = {item.nodeid: mark.args[0] for item, mark in marks if mark}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if planned := item.config.stash.get(_PLANNED, None):
        report.lockfuzz_planned, item.config.stash[_PLANNED] = planned, {}
    if call.when != "teardown" and item.get_closest_marker(_MARK):
        report.lockfuzz = {"results": item.stash.get(RESULTS, [])}
    elif call.when == "call" and (machines := sys.modules.get("lockfuzz.lock_machine")):
        from lockfuzz.data.codec import to_text

        if results := machines.take_results():
            report.lockfuzz = {"results": [to_text(each) for each in results]}
        # One that was run without its TestCase has had no way to say so.
        if (unsaid := machines.take_unsaid()) and report.passed:
            report.outcome, report.longrepr = "failed", "\n\n".join(map(str, unsaid))
    return report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Which campaigns there are can depend on the configuration, which is not known where they are declared."""
    if list_hazards := getattr(metafunc.function, "lockfuzz_hazards", None):
        metafunc.parametrize("hazard", list_hazards(metafunc.config, metafunc.definition.path))


def pytest_runtest_setup(item: pytest.Item) -> None:
    # Only if the tests use it: one supervisor then serves test after test.
    if api := sys.modules.get("lockfuzz.api"):
        api.serve_session(item.config.rootpath)


def pytest_unconfigure() -> None:
    if api := sys.modules.get("lockfuzz.api"):
        api.end_session()


class _Collector:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.planned: dict[str, str] = {}  # each campaign's target, by its test
        self.begun: set[str] = set()
        self.ended: set[str] = set()
        self.results: list[str] = []
        self.lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.planned |= getattr(report, "lockfuzz_planned", {})
        if carried := getattr(report, _MARK, None):
            self.begun.add(report.nodeid)
            if carried["results"] or report.skipped:
                self.ended.add(report.nodeid)
                self.results += carried["results"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        lost = [
            (target, f"The campaign {test} did not finish." if test in self.begun else "")
            for test, target in self.planned.items()
            if test not in self.ended
        ]
        if self.results or lost:
            self.lines, is_whole = shared_run(self.config).write(self.results, lost, has_campaigns=bool(self.planned))
            if not is_whole and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.lines:
            terminalreporter.section("lockfuzz")
            terminalreporter.write_line("\n".join(self.lines))
