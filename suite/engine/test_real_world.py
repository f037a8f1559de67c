"""Checks that lockfuzz injects the faults that a real machine has, and raises no alarm that a real one could not."""

import fcntl
import os

import pytest
from helpers import acquire, check, check_floor, cli, keys, kill, lock, probes, release, run_schedule, step

from lockfuzz.data.exchange import Request, Span
from lockfuzz.data.history import BACKGROUND
from lockfuzz.world.kernel.faults import errors_for

pytestmark = pytest.mark.slow
A, B = acquire("A"), acquire("B")


def real(name):
    return lock(f"real_world:{name}")


@pytest.mark.parametrize(
    ("sound", "broken", "hazards", "invariant"),
    [
        ("Deadline", "EndsTooSoon", ["clock"], "one-holder"),
        ("RenewedByAChild", "RenewedByAnOrphan", ["crash"], "frees-up"),
        ("NoticesAnOutage", "MissesAnOutage", ["clock", "errno"], "knows-loss"),
        ("keeps_its_task", "async_without_finally", [], "frees-up"),
        ("with_finally", "LeavesOnlyAfterSuccess", [], "frees-up"),
        ("ReadsThenWrites", "IgnoresADeadlock", ["pause"], "clean-calls"),
        ("Readers", "ReadersThatQueue", [], "readers-share"),
        ("RowInWal", "FreesAnyRowInWal", ["clock"], "one-holder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_sound_lock_passes_and_the_broken_one_fails(sound, broken, hazards, invariant):
    passed = check_floor(real(sound), hazards=hazards, promise=hazards, schedules=3)
    assert passed.passed, str(passed)
    failed = check_floor(real(broken), hazards=hazards, promise=hazards, until_bug=True, schedules=3)
    assert [bug.invariant for bug in failed.bugs] == [invariant], str(failed)


def test_a_containers_host_name_and_pid_already_apply_while_the_lock_is_imported():
    options = {"hazards": ["container"], "promise": ["container"], "until_bug": True}
    assert check_floor(lock("named_at_import:SignsWithAToken"), **options).passed
    assert ("one-holder", "container") in keys(check_floor(lock("named_at_import:SignsWithItsImport"), **options))


def test_a_paused_child_goes_on_once_its_parent_is_killed():
    beat = step("beat", "A", thread=BACKGROUND, pause="rename")
    run = run_schedule(real("RenewedByAChild"), A, beat, kill("A"), *probes("B"))
    assert run.said[1] == "A paused"
    assert "B held" in run.said
    assert not run.broken


@pytest.mark.parametrize(
    ("asked", "error"),
    [
        (Request("flock", flags=fcntl.LOCK_UN), "ENOLCK"),
        (Request("fcntl", flags=fcntl.F_SETLK, span=Span(fcntl.F_UNLCK)), "ENOLCK"),
        (Request("read"), "EINTR"),
        (Request("write"), "EINTR"),
        (Request("utime"), "EIO"),
        (Request("close", flags=os.O_RDONLY), "EIO"),
    ],
)
def test_no_error_is_injected_that_a_disk_cannot_give(asked, error):
    assert errors_for(Request(asked.name, flags=os.O_RDWR, span=Span(0))), "This system call can never be failed."
    assert error not in errors_for(asked)


def test_a_lock_that_relies_on_its_unlock_survives_every_error():
    result = check_floor(real("KeepsItsDescriptor"), hazards=["errno"], promise=["errno"], schedules=8)
    assert result.passed, str(result)


def test_a_busy_thread_is_a_blind_spot_and_no_bug():
    result = check(real("ComputesInAThread"), hazards=[], budget=1)
    assert (result.verdict, result.findings) == ("inconclusive", ())
    assert "a thread that keeps running between calls" in str(result)
    assert f"The lock uses it at: {real('').rstrip(':')}:" in str(result)
    assert "--budget" not in str(result)


def test_a_long_call_that_makes_progress_is_not_taken_for_a_busy_loop():
    run = run_schedule(real("WritesALongLog"), A, B, release("A"), B)
    assert run.said == ["A held", "B busy", "A released", "B held"]


def test_when_nobody_acquires_the_result_says_what_the_call_did():
    text = str(check(real("SpinsOnAFileThatStays")))
    assert "Nobody ever acquired the lock." in text
    assert "keeps making system calls" in text
    assert "stat(app.db)" in text
    assert "It printed: waiting for the marker to go" in text


def test_when_a_command_never_acquires_the_result_has_its_output():
    result = check(None, command="echo cannot read settings >&2; false && {hold} {path}")
    assert "It printed: cannot read settings" in str(result)


def test_a_break_that_may_come_from_a_blind_spot_is_shown_with_the_blind_spots_source_line(tmp_path):
    done = cli(tmp_path, "check", real("MapsItsDeadline"), "--hazards", "clock", "--schedules", 0, "--jobs", 1)
    assert done.returncode == 3
    reports = [(tmp_path / "reports/latest" / name).read_text() for name in ("index.html", "summary.md", "junit.xml")]
    for text in (done.stdout, *reports):
        assert "IN DOUBT  one-holder (needs: clock)" in text
        assert "22 s pass" in text
        assert "mmap.mmap(file.fileno(), 16)" in text.replace("\\", "")
    assert "a mapped file (app.db)" in done.stdout


def test_f_getlk_gives_no_pid_for_a_holder_in_another_container():
    assert run_schedule(real("AsksWhoHolds"), A, B).said[1] == "B busy"
    run = run_schedule(real("AsksWhoHolds"), A, acquire("B", container="own name"))
    assert run.broken == [("one-holder", "container")]


def test_a_folder_for_bytecode_is_no_blind_spot(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "cache"))
    result = check_floor(real("ImportsLate"), hazards=["pause"])
    assert result.passed, str(result)
    assert not keys(result)
