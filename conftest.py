import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the engine's slow tests")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a skipped test is one that was lost."""
    report = yield
    if report.skipped and os.environ.get("LOCKFUZZ_NO_SKIPS"):
        report.outcome, report.longrepr = ("failed", f"Skipped, though LOCKFUZZ_NO_SKIPS is set: {report.longrepr}")
    return report


def pytest_collection_modifyitems(config, items):
    """Tests that take seconds are for --slow, and those that take minutes for the nightly profile."""
    if config.getoption("lockfuzz_profile") != "nightly":
        marks = ("nightly",) if config.getoption("slow") else ("nightly", "slow")
        left_out = {item for item in items if any(map(item.get_closest_marker, marks))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
