"""Every finding file in regressions/ is a test: it no longer breaks its lock, or it is expected and still does."""

import json
from pathlib import Path

import pytest

import lockfuzz

SUITE = Path(__file__).parent


def is_expected(finding):
    files = (json.loads(path.read_text()) for path in SUITE.glob("expected/*/*.json"))
    wanted = finding.target, finding.invariant, set(finding.hazards)
    return any((each["target"], each["invariant"], set(each["hazards"])) == wanted for each in files)


@pytest.mark.parametrize("path", sorted(SUITE.glob("regressions/*.json")), ids=lambda path: path.stem)
def test_regression(path):
    replay = lockfuzz.replay(path)
    assert replay.verdict == ("failed" if is_expected(replay.finding) else "passed"), str(replay)
