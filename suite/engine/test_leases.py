"""Tests leases, which are locks that run out, and the holders that renew them."""

import pytest
from helpers import acquire, check, check_floor, keys, lock, run_schedule, step

from lockfuzz.data.history import BACKGROUND

pytestmark = pytest.mark.slow

A, B = acquire("A"), acquire("B")


def lease(name):
    return lock(f"renewing:{name}")


def clock(seconds):
    return step("clock", seconds=seconds)


def beat(**fields):
    """Returns the step that lets time pass until the background thread of worker A has its next turn."""
    return step("beat", "A", thread=BACKGROUND, **fields)


def test_a_lease_counts_from_the_start_of_its_call():
    schedule = acquire("A", pause="rename"), clock(8), step("resume", "A"), clock(8), B
    run = run_schedule(lease("WritesItsExpiry"), *schedule)
    assert (run.said[-1], run.broken) == ("B held", [])


@pytest.mark.parametrize(("name", "renews"), [("WritesItsExpiry", False), ("Renews", True), ("RenewsInATask", True)])
def test_whether_a_lease_renews_in_the_background_is_learned(name, renews):
    run = run_schedule(lease(name), A, clock(100), B)
    assert run.traits.lease.renews == renews
    assert run.traits.has_background == renews
    assert (run.said[-1], run.broken) == ("B busy" if renews else "B held", [])


def test_a_lease_that_claims_to_renew_must_not_run_out():
    assert run_schedule(lease("OnlySaysThatItRenews"), A, clock(14), B).broken == [("one-holder", "clock")]


@pytest.mark.parametrize("name", ["Renews", "RenewsInATask"])
def test_a_lease_may_run_out_while_its_renewal_is_paused(name):
    schedule = A, beat(pause="rename"), clock(10), step("resume", "A", thread=BACKGROUND), clock(2.5), B
    run = run_schedule(lease(name), *schedule)
    assert (run.said[1], run.said[3], run.said[-1], run.broken) == ("A paused", "A rested", "B held", [])


OUTAGE = step("outage", "A", how="begins")


@pytest.mark.parametrize(
    "renewal",
    [
        (beat(fail="write ENOSPC"), OUTAGE),
        (beat(fail="rename ENOSPC"), OUTAGE),
        (beat(pause="rename"), OUTAGE, step("resume", "A", thread=BACKGROUND)),
    ],
    ids=["write", "rename", "paused"],
)
def test_a_renewal_that_wrote_only_a_draft_does_not_lengthen_the_lease(renewal):
    run = run_schedule(lease("Renews"), A, *renewal, clock(10), B)
    assert (len(run.history), run.said[-1], run.broken) == (len(renewal) + 3, "B held", [])


def test_a_renewal_that_waited_for_a_rivals_mutex_goes_on():
    schedule = A, acquire("B", pause="read"), clock(4), step("resume", "B"), clock(100), B
    run = run_schedule(lease("Renews"), *schedule)
    assert (run.said[-1], run.broken) == ("B busy", [])


def test_a_background_thread_shows_its_source_line():
    [finding] = run_schedule(lease("RemovesThenRenews"), A, beat(pause="rename"), B).findings
    assert "os.replace" in finding.history[1].replies[0].line


@pytest.mark.parametrize(
    ("name", "hazards"),
    [
        ("StopsAtAnError", ["clock", "errno"]),
        ("RemovesThenRenews", ["clock", "pause"]),
        ("WritesItsExpiry", ["clock-skew"]),
    ],
)
def test_a_second_holder_of_a_broken_lease_is_found(name, hazards):
    assert ("one-holder", *hazards) in keys(check(lease(name), hazards=hazards, promise=hazards, until_bug=True))


@pytest.mark.parametrize(
    ("name", "hazards"),
    [("Renews", "pause,crash,clock"), ("Renews", "errno,clock"), ("ByTheMonotonicClock", "crash,clock,clock-skew")],
)
def test_a_sound_lease_has_no_second_holder(name, hazards):
    result = check_floor(lease(name), hazards=hazards, schedules=25)
    assert (result.verdict, [each for each in result.findings if each.invariant == "one-holder"]) == ("passed", [])


def test_a_declared_lease_promises_clock_unless_told_not_to():
    target, options = lock("twins:RemovesAnyLease"), {"hazards": ["clock"], "schedules": 30}
    assert check(target, until_bug=True, **options).verdict == "failed"
    result = check_floor(target, no_promise="clock", **options)
    assert (result.verdict, keys(result)) == ("passed", {("one-holder", "clock")})


def test_a_lock_that_never_reads_the_wall_clock_is_not_skewed():
    result = check_floor("flock", hazards=["clock-skew"], promise="clock-skew")
    assert result.verdict == "passed"
    assert "clock-skew" in result.inapplicable
