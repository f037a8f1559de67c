import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a skipped test is one that was lost."""
    report = yield
    if report.skipped and os.environ.get("LOCKFUZZ_NO_SKIPS"):
        report.outcome, report.longrepr = ("failed", f"Skipped, though LOCKFUZZ_NO_SKIPS is set: {report.longrepr}")
    return report


def pytest_collection_modifyitems(config, items):
    """Tests that take minutes belong to the nightly profile."""
    if config.getoption("lockfuzz_profile") != "nightly":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("nightly")])
        items[:] = [item for item in items if not item.get_closest_marker("nightly")]
