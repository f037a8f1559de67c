"""Searches every bundled lock up to its floor, with the hazards that the lock promises.

Letting a lease run out at each pause point costs many runs, so that is done only with `--slow` and in nightly runs.
The same goes for each lock whose search takes more than a second or two.
"""

import os
from dataclasses import replace

import pytest
from bundled import EXPECTED, accepted, marks
from helpers import check, check_within, run_briefly

import lockfuzz
from lockfuzz.campaign.parallel import run_request
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.codec import to_text
from lockfuzz.data.finding import citations
from lockfuzz.plugin import RESULTS
from lockfuzz.targets import BUNDLED

IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # A sandbox in memory is faster than one on disk.
QUICK = ("flock", "lease", "timed-lease", "counter", "fasteners", "locket", "redis-py")
SLOW_TO_BREAK = ("broken-power-loss", "broken-unfenced")
# These hazards can strike at any system call or line, and `lease-anchored`, which promises them, has long calls.
AT_EVERY_POINT = ("errno", "interrupt", "preempt")
BROKEN = [name for name in BUNDLED if name.startswith("broken-")]


def to_the_floor(target, schedules=1, **options):
    """Reaches the target's floor and then runs `schedules` more schedules, and returns the result."""
    plan = plan_check(
        target, options_from(hazards=[], schedules=schedules, jobs=1, budget=300, dir=IN_MEMORY, **options), Config()
    )
    return run_request(run_briefly, plan, replace(plan.settings, with_promised=True, budget_starts_at_the_floor=True))


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[*marks(name), pytest.mark.lockfuzz(name), *[pytest.mark.slow] * (name not in QUICK)])
        for name in BUNDLED
        if name not in BROKEN
    ],
)
def test_a_bundled_lock_has_only_its_expected_bugs(target, request):
    left_out = ["clock", *AT_EVERY_POINT * (target == "lease-anchored")]
    result = to_the_floor(target, accepted=accepted(target), no_promise=left_out)
    request.node.stash[RESULTS] = [to_text(result)]  # The plugin adds the stashed result to the session's report.
    assert result.passed, str(result)
    # No saved schedule is replayed here, so a lock with a known bug shows it only if the search finds it afresh.
    known = [each for each in EXPECTED.values() if each.target == target and each.kind == "bug"]
    if any("clock" not in each.hazards for each in known):
        assert result.bugs or check(target, no_promise="clock", until_bug=True, budget=900, dir=IN_MEMORY).bugs


@pytest.mark.slow
@pytest.mark.parametrize("hazard", AT_EVERY_POINT)
def test_the_anchored_lease_survives_a_fault_at_any_point_of_two_steps(hazard):
    result = check_within("lease-anchored", (2, 0, 1), hazards=hazard, dir=IN_MEMORY)
    assert (result.verdict, result.findings) == ("passed", ()), str(result)
    assert hazard in result.promises
    assert hazard in result.tried


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=marks(name)) for name in ("timed-lease", "fenced-lease", "lease-row", "redis-py")],
)
def test_a_sound_lease_survives_running_out_at_any_pause_point(target):
    result = to_the_floor(target)
    assert result.verdict == "passed", str(result)
    assert "clock" in result.promises, str(result)


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TO_BREAK)) for name in BROKEN]
)
def test_a_lock_that_is_broken_on_purpose_is_found_and_explained(target):
    name = target.removeprefix("broken-")
    invariant = {"unfenced": "guarded-data", "nfs": "one-holder", "power-loss": "guarded-data"}.get(name, name)
    result = to_the_floor(target, 1000, until_bug=True)
    assert invariant in [bug.invariant for bug in result.bugs if bug.why], str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=marks(each.target)) for path, each in EXPECTED.items()],
    ids=lambda path: path.stem,
)
def test_an_expected_finding_still_breaks_its_lock(path):
    replay, expected = lockfuzz.replay(path), EXPECTED[path]
    assert (replay.verdict, replay.finding.key) == ("failed", expected.key)
    assert expected.accepted
    if expected.kind != "limit":
        assert replay.finding.why
        assert citations(replay.finding)
