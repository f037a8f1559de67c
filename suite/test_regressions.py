"""Every finding file in regressions/ is a test: it no longer breaks its lock, or it is expected and still does."""

from pathlib import Path

import pytest
from bundled import EXPECTED

import lockfuzz

SUITE = Path(__file__).parent


def is_expected(finding):
    return any((each.target, each.key) == (finding.target, finding.key) for each in EXPECTED.values())


@pytest.mark.parametrize("path", sorted(SUITE.glob("regressions/*.json")), ids=lambda path: path.stem)
def test_regression(path):
    replay = lockfuzz.replay(path)
    assert replay.verdict == ("failed" if is_expected(replay.finding) else "passed"), str(replay)
