"""Chooses which of this project's tests run, and turns skipped tests into failures in CI."""

import compileall
import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the engine's slow tests")


def pytest_sessionstart(session):
    """Updates the bytecode. Where Python may not write any, each process would compile its imports anew."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("lockfuzz", "strategies", "suite/locks"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Fails a skipped test if LOCKFUZZ_NO_SKIPS is set. CI installs everything, so no test should be skipped there."""
    report = yield
    if report.skipped and os.environ.get("LOCKFUZZ_NO_SKIPS"):
        report.outcome, report.longrepr = ("failed", f"Skipped, though LOCKFUZZ_NO_SKIPS is set: {report.longrepr}")
    return report


def pytest_collection_modifyitems(config, items):
    """Deselects the tests marked `nightly`, and also those marked `slow` unless --slow is given.

    Slow tests take seconds, and nightly tests take minutes. The nightly profile runs both kinds.
    """
    # The longest tests are in test_bundled.py. If they came last, the other cores would have to wait for them.
    items.sort(key=lambda item: item.path.name != "test_bundled.py")
    if config.getoption("lockfuzz_profile") != "nightly":
        marks = ("nightly",) if config.getoption("slow") else ("nightly", "slow")
        left_out = {item for item in items if any(map(item.get_closest_marker, marks))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
