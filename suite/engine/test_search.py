"""Checks that the search, given no schedule, finds the bug in each broken lock and none in a sound lock."""

import shutil
from pathlib import Path

import pytest
from helpers import check, check_floor, check_within, keys, lock

import lockfuzz
import lockfuzz.targets

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "hazards", "invariant", "steps"),
    [
        ("broken-one-holder", ["pause"], "one-holder", 5),
        ("broken-last-release", ["reenter"], "last-release", 4),
        ("broken-frees-up", ["crash"], "frees-up", 5),
        ("broken-independent", [], "independent", 4),
        ("broken-clean-calls", ["pause"], "clean-calls", 2),
        ("broken-names-holder", [], "names-holder", 2),
        ("broken-no-leak", [], "no-leak", 5),
        ("broken-knows-loss", ["clock"], "knows-loss", 4),
        (lock("twins:CleansUpAtExit"), [], "one-holder", 5),
        (lock("twins:ChecksThenCreates"), ["pause"], "one-holder", 3),
        (lock("twins:ForgetsBeforeUnlocking"), ["errno"], "frees-up", 6),
        (lock("twins:Unlocks"), ["fork"], "one-holder", 4),
        (lock("twins:Counted"), ["thread"], "one-holder", 2),
        (lock("awkward:LeavesAFileAtEachRefusal"), [], "no-leak", 5),
        (lock("awkward:OneSlotTooMany"), [], "one-holder", 3),
        (lock("awkward:ReadersIgnoreTheWriter"), [], "one-holder", 2),
        (lock("awkward:FileForEachImport"), [], "one-holder", 2),
    ],
    ids=lambda value: value.rpartition(":")[2] if isinstance(value, str) else "",
)
def test_a_broken_lock_is_found_and_shrunk(target, hazards, invariant, steps):
    result = check(target, hazards=hazards, promise=hazards, until_bug=True)
    assert result.verdict == "failed"
    [bug] = result.bugs
    assert bug.invariant == invariant, str(bug)
    assert list(bug.hazards) == hazards, str(bug)
    assert len(bug.schedule) <= steps, str(bug)


@pytest.mark.parametrize(
    ("name", "hazards"),
    [
        ("PidMarker", ["crash", "pause"]),
        ("TakesOverByAge", ["crash", "pause"]),
        ("GivesEmptyMarkersTime", ["clock", "pause"]),
        ("IgnoresFailedWrite", ["clock", "errno"]),
        ("GuardedPidMarker", ["crash", "pid-reuse"]),
    ],
)
def test_a_break_that_takes_two_hazards_is_found(name, hazards):
    others = [lockfuzz.Accepted(code, hazards[1:], "another break") for code in ("one-holder", "frees-up", "no-leak")]
    result = check(lock(f"twins:{name}"), hazards=hazards, promise=hazards, accepted=others, until_bug=True)
    [bug] = [bug for bug in result.bugs if bug.fails]
    assert list(bug.hazards) == hazards
    assert len(bug.schedule) <= 8


def test_an_error_is_injected_at_a_system_call_that_only_another_hazard_reaches(tmp_path):
    """A lenient `realpath` swallows an error from `stat`, which matters only if the path is a symlink."""
    package = shutil.copytree(Path(lockfuzz.targets.__file__).parent, tmp_path / "lenient")
    source = package / "lease_anchored.py"
    source.write_text(source.read_text().replace("realpath(path, strict=True)", "realpath(path)"))
    result = check(f"{package}/leases.py:AnchoredLease", hazards=["alias", "errno"], schedules=300, until_bug=True)
    assert keys(result) == {("one-holder", "alias", "errno")}


def test_one_step_can_break_two_invariants():
    result = check_within("broken-one-holder-per-inode", (2, 0, 0), hazards=[])
    assert keys(result) == {("one-holder",), ("one-holder-per-inode",)}


def test_an_easy_limit_hides_no_bug():
    result = check_floor("broken-one-holder", hazards=["unlink", "pause"], schedules=20)
    assert {("limit", "unlink"), ("bug", "pause")} <= {(each.kind, *each.hazards) for each in result.findings}


def test_unlinking_the_lease_file_gives_a_limit_of_three_steps():
    result = check_floor("lease", hazards=["unlink"], schedules=20)
    assert (result.verdict, keys(result)) == ("passed", {("one-holder", "unlink")})
    assert [action.kind for action in result.limits[0].schedule] == ["acquire", "unlink", "acquire"]


@pytest.mark.parametrize(
    "target",
    [
        "flock",
        "timed-lease",
        *map(lock, ("twins:UnlinksAndChecks", "twins:Counted", "awkward:Blocking", "awkward:Polling")),
        *map(lock, ("awkward:Heartbeat", "awkward:TwoSlots", "awkward:ReadWrite")),
    ],
    ids=lambda target: target.rpartition(":")[2],
)
def test_a_sound_lock_passes(target):
    result = check_floor(target, hazards=["crash", "pause", "clock"], schedules=4)
    assert (result.verdict, result.findings, result.not_tried) == ("passed", (), {}), str(result)


def test_a_release_beside_a_contender_that_polls_is_no_deadlock():
    result = check_within(lock("orders:PollsOutsideItsMutex"), (4, 0, 0), (3, 1, 0), hazards=["pause"])
    assert result.passed, str(result)
    assert check_within(lock("orders:PollsInsideItsMutex"), (4, 0, 0), hazards=[], until_bug=True).bugs


def test_a_token_that_forked_workers_would_share_from_the_import_causes_no_false_alarm():
    result = check_within(lock("awkward:OwnsByToken"), (4, 0, 0), hazards=[])
    assert result.passed
    assert "before the target's import" in result.subject.learned


def test_no_worker_inherits_what_another_worker_left_in_memory():
    result = check_floor(lock("awkward:LeavesTraces"), hazards=["pause"], schedules=5)
    assert result.verdict == "passed"
    assert "each worker is" not in result.subject.learned


@pytest.mark.parametrize(("name", "hazards", "fewest"), [("RotatesItsFile", ["pause"], 16), ("WearsOut", [], 50)])
def test_a_break_that_needs_a_long_history_is_one_schedule_that_replays(name, hazards, fewest):
    [bug] = check(lock(f"subtle:{name}"), hazards=hazards, until_bug=True, schedules=20_000).bugs
    assert bug.key == ("one-holder", frozenset(hazards)), str(bug)
    assert len(bug.schedule) >= fewest, str(bug)
    assert lockfuzz.replay(bug).verdict == "failed"


def test_a_slow_call_is_not_taken_for_a_hang():
    result = check_within(lock("awkward:SlowToRefuse"), (2, 0, 0), hazards=[])
    assert (result.verdict, result.findings) == ("passed", ()), str(result)


def test_a_lock_that_nobody_gets_is_inconclusive():
    result = check(lock("awkward:NeverWins"))
    assert (result.verdict, result.findings) == ("inconclusive", ())
    assert "Nobody ever acquired" in str(result)


def test_a_break_that_does_not_reproduce_is_inconclusive(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(tmp_path / "once"))
    result = check(lock("awkward:RaisesOnce"), allow=tmp_path, hazards=[], schedules=10)
    assert (result.verdict, result.findings) == ("inconclusive", ())
    assert "not every time" in str(result)


def test_a_lock_that_prints_and_reads_standard_input_passes():
    assert check_floor(lock("awkward:Chatters"), hazards=["pause"], schedules=4).passed


@pytest.mark.parametrize(("name", "words"), [("KillsItself", "dies in its acquire"), ("EatsMemory", "MemoryError")])
def test_a_lock_that_kills_itself_or_exhausts_memory_breaks_clean_calls(name, words):
    [bug] = check(lock(f"awkward:{name}"), hazards=[], until_bug=True).bugs
    assert bug.invariant == "clean-calls"
    assert words in bug.message


def test_a_waiting_flock_command_that_removes_its_file_has_two_holders():
    result = check(None, command="flock {path} sh -c '{hold}; rm {path}'", hazards=[], until_bug=True)
    assert keys(result) == {("one-holder",)}


def test_a_plain_flock_command_passes():
    assert check_floor(None, command="flock -n {path} {hold}", hazards=["crash", "pause"], schedules=3).passed


def test_a_call_is_also_paused_after_an_injected_error():
    hazards = ["errno", "pause"]
    others = [lockfuzz.Accepted("frees-up", each, "another break") for each in (hazards[:1], hazards)]
    result = check(lock("subtle:TrustsHalfARecord"), hazards=hazards, promise=hazards, accepted=others, until_bug=True)
    assert ("one-holder", *hazards) in keys(result)
