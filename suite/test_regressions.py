"""Replays every finding file in regressions/.

A finding must no longer break its lock, unless it is also listed in expected/, in which case it must still break it.
"""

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
