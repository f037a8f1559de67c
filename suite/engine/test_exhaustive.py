"""Tests the exhaustive search."""

from collections import Counter
from dataclasses import replace

import pytest
from helpers import check_floor, keys, lock
from requirements import needs_postgres

import lockfuzz
from lockfuzz.campaign.parallel import run_check
from lockfuzz.config.options import Options, options_from
from lockfuzz.config.planning import plan_check
from lockfuzz.config.pyproject import Config
from lockfuzz.data.history import RESOURCES
from lockfuzz.data.settings import Bounds
from lockfuzz.hazards import CALL_CHANGERS
from lockfuzz.oracle.state import CALL_KINDS

pytestmark = pytest.mark.slow
CHANGERS = [each for each in CALL_CHANGERS if each.name != "pause"]


def exhaust(target, hazards, bounds, jobs=1):
    """Runs the exhaustive search within the bounds, and returns its result."""
    options = options_from(
        hazards=hazards, no_promise=["pause", "crash", "reenter"], search="exhaustive", budget=1800, bounds=bounds
    )
    return run_check(plan_check(target, Options(options, jobs=jobs), Config()), keep_fixture=True)


def case(target, found, workers, calls, *, quick=False):
    """Returns the test parameters for a broken lock, with the bounds within which it breaks.

    `found` names an invariant and then its hazards, each of which the search may use once. A case that is not `quick`
    runs only nightly.
    """
    invariant, *hazards = found.split()
    bounds = Bounds(workers=workers, calls=calls, pauses=1, faults=len(set(hazards) - {"pause"}))
    marks = [] if quick else [pytest.mark.nightly]
    if target.startswith("leaders:"):
        marks.append(needs_postgres)
    named = lock(target) if ":" in target else target
    return pytest.param(named, hazards, bounds, (invariant, *hazards), id=target.rpartition(":")[2], marks=marks)


BROKEN_LOCKS = [
    case("broken-one-holder", "one-holder pause", 3, 2),
    case("broken-one-holder-per-inode", "one-holder-per-inode", 2, 2, quick=True),
    case("broken-last-release", "last-release reenter", 2, 3),
    case("broken-frees-up", "frees-up crash", 2, 1, quick=True),
    case("broken-independent", "independent", 2, 2, quick=True),
    case("broken-clean-calls", "clean-calls pause", 2, 1, quick=True),
    case("broken-names-holder", "names-holder", 2, 2, quick=True),
    case("broken-no-leak", "no-leak", 2, 4),
    case("broken-knows-loss", "knows-loss clock", 2, 2),
    case("flock", "one-holder unlink", 2, 1, quick=True),
    case("twins:CleansUpAtExit", "one-holder", 3, 2),
    case("twins:PidMarker", "one-holder crash pause", 3, 1),
    case("twins:GuardedPidMarker", "frees-up crash pid-reuse", 2, 1),
    case("twins:CreatesThenWrites", "one-holder pause", 2, 1),
    case("twins:GivesEmptyMarkersTime", "one-holder clock pause", 2, 1),
    case("twins:IgnoresFailedWrite", "one-holder clock errno", 2, 1),
    case("twins:ChecksThenCreates", "one-holder pause", 2, 1, quick=True),
    case("twins:ClosesInChild", "frees-up fork pause thread", 2, 2),
    case("twins:Unlocks", "one-holder fork", 3, 1),
    case("twins:ForgetsBeforeUnlocking", "frees-up errno", 2, 3),
    case("twins:RecordLock", "one-holder same-process", 2, 1),
    case("twins:Counted", "one-holder thread", 2, 2),
    case("twins:RemovesAnyLease", "one-holder clock", 3, 2),
    case("twins:TakesOverByAge", "one-holder clock pause", 3, 1),
    case("awkward:HoldsAfterItsTimeout", "one-holder", 2, 1),
    case("awkward:SpinsForEver", "clean-calls", 2, 2),
    case("awkward:Floods", "clean-calls", 2, 2),
    case("awkward:EatsMemory", "clean-calls", 2, 2),
    case("awkward:KillsItself", "clean-calls", 2, 2),
    case("awkward:FileForEachImport", "one-holder", 2, 2),
    case("awkward:LeavesAFileAtEachRefusal", "no-leak", 2, 4),
    case("awkward:StaysRefused", "frees-up", 2, 2, quick=True),
    case("awkward:CleansUpOnSigterm", "one-holder crash", 3, 1),
    case("awkward:OneSlotTooMany", "one-holder", 3, 2),
    case("awkward:ReadersIgnoreTheWriter", "one-holder", 2, 2),
    case("subtle:EarliestTicket", "one-holder pause", 2, 1, quick=True),
    case("subtle:LowestPid", "one-holder", 2, 3),
    case("subtle:CountsAtTheEnd", "one-holder", 4, 1),
    case("subtle:TrustsHalfARecord", "one-holder errno pause", 2, 1),
    case("subtle:RacesAfterWaiting", "one-holder pause", 2, 3),
    case("leaders:ReturnsItLocked", "frees-up", 2, 2),
    case("leaders:CachesTheFlag", "knows-loss disconnect", 2, 2),
    case("leaders:ReconnectsSilently", "knows-loss disconnect", 2, 2),
    case("leaders:StacksHeartbeats", "frees-up", 2, 3),
    case("leaders:LocksForATransaction", "one-holder", 2, 2),
    case("leaders:SaysYesOnError", "one-holder disconnect", 2, 2),
    case("leaders:TellsItsPassword", "clean-calls", 2, 2),
]


def test_a_race_is_found_only_within_large_enough_bounds_and_the_bounds_are_reported():
    def search(pauses):
        options = options_from(
            jobs=1, hazards="pause", search="exhaustive", bounds=f"workers=3,calls=2,pauses={pauses}"
        )
        plan = plan_check("broken-one-holder", options, Config())
        # The floor has a pause, whatever the bounds are.
        return run_check(replace(plan, settings=replace(plan.settings, has_a_floor=False)))

    result = search(pauses=0)
    assert keys(result) == set()
    assert "3 workers, 2 calls each" in result.covered
    assert keys(search(pauses=1)) == {("one-holder", "pause")}


def test_an_exhaustive_search_that_is_cut_short_is_inconclusive():
    options = options_from(search="exhaustive", bounds="calls=6", schedules=2, hazards="pause", budget=300, jobs=1)
    result = run_check(plan_check("lease", options, Config()))
    assert not result.exhausted
    assert result.covered == ""
    assert result.verdict == "inconclusive"
    assert "The exhaustive search did not finish" in str(result)


@pytest.mark.parametrize(
    ("name", "hazards", "bounds"),
    [
        ("twins:TakesOverByAge", ["crash", "pause"], "workers=3,calls=1,pauses=1"),
        ("subtle:LowestPid", [], "workers=2,calls=3"),
        ("subtle:CountsAtTheEnd", [], "workers=4,calls=1"),
        ("subtle:TrustsHalfARecord", ["errno", "pause"], "workers=2,calls=1,pauses=1"),
        ("subtle:RacesAfterWaiting", ["pause"], "workers=2,calls=3,pauses=1"),
    ],
)
def test_the_exhaustive_search_skips_no_state_or_pause_point_that_a_bug_needs(name, hazards, bounds):
    """Each lock's bug depends on a detail that a search which merges states could overlook.

    In order, these are a takeover of a stale marker, the order of PIDs, a number deep in a file, a pause after a
    fault, and a pause after a wait.
    """
    stuck = [lockfuzz.Accepted("frees-up", each, "another break") for each in (["errno"], ["errno", "pause"])]
    options = options_from(hazards=hazards, promise=hazards, accepted=stuck, bounds=bounds, until_bug=True, budget=300)
    plan = plan_check(lock(name), Options(options, search="exhaustive", jobs=1), Config())
    # The floor is left out, since it would find the bug before the exhaustive search began.
    result = run_check(replace(plan, settings=replace(plan.settings, has_a_floor=False)))
    assert ("one-holder", *hazards) in keys(result)


@pytest.mark.parametrize(("target", "hazards", "bounds", "found"), BROKEN_LOCKS)
def test_the_exhaustive_search_finds_what_the_default_search_finds_in_one_job_or_several(
    target, hazards, bounds, found
):
    default = check_floor(target, hazards=hazards, no_promise=["pause", "crash", "reenter"], schedules=25)
    within = {(each.invariant, *each.hazards) for each in default.findings if is_within(each, bounds)}
    result = exhaust(target, hazards, bounds)
    assert result.exhausted
    assert {found, *within} <= keys(result)
    together = exhaust(target, hazards, bounds, jobs=2)
    assert (together.exhausted, together.verdict, keys(together)) == (True, result.verdict, keys(result))


def is_within(finding, bounds):
    """Returns whether a finding's schedule is small enough to lie within the bounds of an exhaustive search."""
    workers, calls = set(), Counter()
    for action in finding.schedule:
        workers |= {action.worker, action.child} - {""}
        calls[action.worker] += action.kind in (*CALL_KINDS.keys() - {"work"}, "exit")
    faults = sum(action.kind not in (*CALL_KINDS, "resume", "wait", "exit") for action in finding.schedule)
    faults += sum(
        any(each.changed(action) for each in CHANGERS) or action.kind == "beat" for action in finding.schedule
    )
    pauses = sum(bool(action.pause) for action in finding.schedule)
    on_one_resource = all(action.resource == RESOURCES[0] for action in finding.schedule)
    counts = (
        (len(workers), bounds.workers),
        (max(calls.values()), bounds.calls),
        (pauses, bounds.pauses),
        (faults, bounds.faults),
    )
    return on_one_resource and all(count <= most for count, most in counts)
