"""The whole sweep of every bundled lock, with the hazards that it promises.

Letting a lease run out at each pause point doubles its sweep, so that part is for `--slow` and the night.
So are the few locks whose sweep has several hundred schedules.
"""

import os
from dataclasses import replace

import pytest
from bundled import EXPECTED, accepted, marks

import lockfuzz
from lockfuzz.campaign.parallel import run_check
from lockfuzz.config.options import options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.codec import to_text
from lockfuzz.plugin import RESULTS
from lockfuzz.targets import BUNDLED

IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # it is faster
LARGE = (
    "durable-counter",
    "nfs-lock",
    "filelock-rw",
    "filelock-soft",
    "flufl-lock",
    "lease-anchored",
    "pals",
    "portalocker-semaphore",
)
BROKEN = [name for name in BUNDLED if name.startswith("broken-")]


def sweep(target, schedules=1, **options):
    """And then so many schedules of the search."""
    plan = plan_check(
        target, options_from(hazards=[], schedules=schedules, jobs=1, budget=300, dir=IN_MEMORY, **options), Config()
    )
    return run_check(replace(plan, settings=replace(plan.settings, with_promised=True, sweep_is_extra=True)))


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(name, marks=[*marks(name), pytest.mark.lockfuzz(name), *[pytest.mark.slow] * (name in LARGE)])
        for name in BUNDLED
        if name not in BROKEN
    ],
)
def test_it_has_no_bug_but_those_expected(target, request):
    result = sweep(target, accepted=accepted(target), no_promise="clock")
    request.node.stash[RESULTS] = [to_text(result)]  # for the run's report
    assert result.passed, str(result)
    # No saved schedule is replayed here, so a lock with a known bug shows it only if the sweep finds it afresh.
    known = [each for each in EXPECTED.values() if each.target == target and each.kind == "bug"]
    assert result.bugs or all("clock" in each.hazards for each in known)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=marks(name)) for name in ("timed-lease", "fenced-lease", "lease-row", "redis-py")],
)
def test_a_lease_may_run_out_at_any_point(target):
    result = sweep(target)
    assert (result.verdict, "clock" in result.promises) == ("passed", True), str(result)


@pytest.mark.parametrize("target", BROKEN)
def test_a_lock_that_is_broken_on_purpose_is_found_and_explained(target):
    name = target.removeprefix("broken-")
    invariant = {"unfenced": "guarded-data", "nfs": "one-holder", "power-loss": "guarded-data"}.get(name, name)
    result = sweep(target, 1000, until_bug=True)
    assert invariant in [bug.invariant for bug in result.bugs if bug.why and bug.fix], str(result)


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
    assert expected.kind == "limit" or (replay.finding.why and replay.finding.fix)
