import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a skipped test is one that was lost."""
    report = yield
    if report.skipped and os.environ.get("LOCKFUZZ_NO_SKIPS"):
        report.outcome, report.longrepr = (
            "failed",
            f"Skipped, though LOCKFUZZ_NO_SKIPS is set: {report.longrepr}",
        )
    return report
