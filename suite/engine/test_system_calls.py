"""Checks that each system call is handled, harmless or a blind spot, and that handled calls follow the manual pages."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import acquire, check, check_floor, keys, lock, release, run_schedule, step

from lockfuzz.world.kernel.numbers import NUMBERS
from lockfuzz.world.kernel.syscalls import BLIND, DENIED, HANDLED, HARMLESS

pytestmark = pytest.mark.slow


def numbers_in_the_headers(machine):
    """Returns the number of each system call in the kernel's headers, or skips the test if they are missing."""
    pattern = {"x86_64": "*/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}[machine]
    text = "".join(path.read_text() for path in Path("/usr/include").glob(pattern))
    if not text or (machine == "x86_64" and "__NR_arch_prctl" not in text):
        pytest.skip("the kernel's headers are not installed")
    numbers = {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", text)}
    # aarch64 uses the generic table, which also has calls for 32-bit machines and constants that are not calls.
    if machine == "aarch64":
        numbers["newfstatat"] = numbers.pop("fstatat")
        other = r"\w+time64|(syscalls|arch_specific_syscall|sync_file_range2|stat|lstat)"
        numbers = {
            name: number
            for name, number in numbers.items()
            if not re.fullmatch(other, name) and not 403 <= number <= 423
        }
    return numbers


@pytest.mark.parametrize("machine", NUMBERS)
def test_the_table_of_system_call_numbers_matches_the_kernels_headers(machine):
    """Headers that are newer than lockfuzz's table may have more system calls, which are then blind spots."""
    ours, theirs = NUMBERS[machine], numbers_in_the_headers(machine)
    last_in_both = min(max(ours.values()), max(theirs.values()))
    assert {name: number for name, number in theirs.items() if number <= last_in_both}.items() <= ours.items()
    assert {name for name, number in ours.items() if number <= last_in_both} - set(theirs) <= {"uretprobe", "uprobe"}


def test_each_call_is_of_exactly_one_kind():
    every_name = {name for numbers in NUMBERS.values() for name in numbers}
    assert sorted([*HANDLED, *HARMLESS, *DENIED, *BLIND]) == sorted(every_name)


@pytest.mark.parametrize(
    "name",
    [
        *("pwritev", "fallocate", "splice", "copy_file_range", "utimes", "birth_time", "start_time", "sigtimedwait"),
        *(
            "timerfd",
            "timer_delete",
            "execve",
            "time_left",
            "ignored_signal",
            "sa_restart",
            "no_sa_restart",
            "stop_signal",
            "zombie",
        ),
    ],
)
def test_a_handled_system_call_behaves_as_its_manual_page_says(name):
    schedule = acquire("A"), step("check", "A"), step("clock", seconds=1000), step("wait", "A")
    run = run_schedule(lock("rare_calls:Checks"), *schedule, call=f"target(path, {name!r})")
    replies = [reply for event in run.history for reply in event.replies]
    assert (replies[-1].status, replies[-1].detail) == ("yes", "")


@pytest.mark.parametrize("name", ["OverwritesAnAttribute", "GrowsAFile", "LocksALog", "KeepsAJournal"])
def test_a_race_between_rare_calls_is_found(name):
    assert keys(check(lock(f"rare_calls:{name}"), hazards=["pause"], until_bug=True)) == {("one-holder", "pause")}


def test_an_extended_attribute_does_not_outlast_its_schedule():
    assert [run_schedule(lock("rare_calls:SetsAnAttribute"), acquire("A")).said for _ in range(2)] == [["A held"]] * 2
    assert check_floor(lock("rare_calls:SetsAnAttribute"), hazards=["pause"]).passed


@pytest.fixture
def free_port():
    """Gives a free port below the range that the kernel assigns, so that no other test is given it meanwhile."""
    for port in range(20_000 + os.getpid() % 10_000, 32_000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


@pytest.mark.parametrize("kind", ["port", "abstract"])
def test_parallel_jobs_do_not_collide_on_a_port_or_an_abstract_socket(kind, free_port, monkeypatch):
    monkeypatch.setenv("NAME", str(free_port) if kind == "port" else f"lockfuzz-test-{os.getpid()}")
    result = check(lock("rare_calls:Binds"), hazards=["pause", "crash"], jobs=2, schedules=40)
    assert (result.verdict, result.findings) == ("passed", ()), str(result)
    assert "bind" in result.exercised.pause_points


@pytest.mark.parametrize("kind", ["port", "abstract"])
def test_a_worker_can_be_paused_before_it_closes_a_bound_socket(kind, free_port, monkeypatch):
    monkeypatch.setenv("NAME", str(free_port) if kind == "port" else f"lockfuzz-test-{os.getpid()}")
    result = run_schedule(lock("rare_calls:Binds"), acquire("A"), release("A", pause="close"), acquire("B"))
    assert [reply.at.syscall for event in result.history for reply in event.replies if reply.at] == ["close"]
    assert [reply.status for reply in result.history[-1].replies] == ["busy"]


def test_a_race_on_a_port_is_found(free_port, monkeypatch):
    monkeypatch.setenv("NAME", str(free_port))
    result = check(lock("rare_calls:OnlyTriesThePort"), hazards=["pause"], until_bug=True)
    assert keys(result) == {("one-holder", "pause")}


def test_a_port_that_is_bound_outside_the_run_is_a_blind_spot(free_port, monkeypatch):
    monkeypatch.setenv("NAME", str(free_port))
    with socket.create_server(("127.0.0.1", free_port)):
        result = check(lock("rare_calls:Binds"))
    assert result.verdict == "inconclusive"
    assert result.blind_spots == ("a port or socket name that a process outside the run is using",)


@pytest.mark.parametrize(
    ("name", "hazard", "spot"),
    [
        ("MapsAFlag", "pause", "a mapped file"),
        ("WaitsInRealTime", "pause", "a timeout that the kernel keeps in real time"),
        ("MakesAnUnknownCall", "crash", "system call 999"),
    ],
)
def test_a_blind_spot_is_named_and_no_verdict_rests_on_it(name, hazard, spot):
    result = check_floor(lock(f"rare_calls:{name}"), hazards=[hazard], schedules=12)
    assert (result.verdict, result.findings, result.blind_spots) == ("inconclusive", (), (spot,)), str(result)
    assert spot in str(result)


def test_a_search_with_a_blind_spot_is_not_called_exhausted():
    result = check(lock("rare_calls:MapsAFlag"), hazards=[], search="exhaustive")
    assert result.verdict == "inconclusive"
    assert not result.exhausted


@pytest.mark.parametrize("listens", [True, False])
def test_only_a_server_that_answers_is_a_blind_spot(listens, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER", str(tmp_path / "server"))
    with socket.socket(socket.AF_UNIX) as server:
        if listens:
            server.bind(os.environ["SERVER"])
            server.listen(1000)
        result = check_floor(lock("rare_calls:AsksAServer"), hazards=[])
    assert result.passed == (not listens)
    assert bool(result.blind_spots) == listens


@pytest.mark.parametrize(("name", "found"), [("KeepsARing", set()), ("KeepsEverything", {("no-leak",)})])
def test_a_bounded_number_of_files_is_no_leak_but_endless_growth_is(name, found):
    assert keys(check_floor(lock(f"rare_calls:{name}"), hazards=[], schedules=8, until_bug=True)) == found


def test_a_process_that_reuses_a_dead_holders_pid_has_a_different_start_time():
    schedule = acquire("A"), step("crash", "A", how="SIGKILL"), step("reuse-pid", "A"), acquire("B")
    assert run_schedule(lock("twins:KnowsStartTime"), *schedule).said[-1] == "B held"
