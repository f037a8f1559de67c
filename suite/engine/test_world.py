"""Tests pausing, failing, waiting and the clock, with hand-written schedules on real processes."""

import subprocess
import sys

import pytest
from helpers import acquire, cli, denying, kill, lock, probes, release, run_schedule, step

from lockfuzz.world.kernel import procfs


def calls(event):
    """Returns the name and the result of each system call that was made during a step."""
    return [(each.name, each.result) for each in event.syscalls]


def test_a_call_pauses_resumes_and_pauses_again():
    run = run_schedule(
        "flock", acquire("A", pause="open"), step("resume", "A", pause="flock"), acquire("B"), step("resume", "A")
    )
    assert run.said == ["A paused", "A paused", "B held", "A busy"]
    assert [calls(event) for event in run.history[:2]] == [[], [("open", "ok")]]
    assert "broken.py" in run.history[1].replies[0].line


def test_a_history_has_paths_results_and_inodes():
    run = run_schedule("flock", acquire("A"), step("unlink", file="app.db.lock"), acquire("B"))
    first, second = (event.syscalls[1] for event in run.history[::2])
    assert (first.name, first.file, first.detail, first.result) == ("flock", "app.db.lock", "LOCK_EX|LOCK_NB", "ok")
    assert 0 not in (first.inode, second.inode)
    assert first.inode != second.inode


def test_a_failed_call_leaves_the_kernel_as_it_was_but_a_failed_close_closes():
    run = run_schedule(
        "flock", acquire("A", fail="flock ENOLCK"), acquire("B"), release("B", fail="close EIO"), acquire("C")
    )
    assert run.said == ["A raised", "B held", "B raised", "C held"]
    assert run.broken == []


def test_an_error_that_the_call_cannot_give_is_not_injected():
    assert run_schedule("flock", acquire("A", fail="flock ENOSPC")).said == ["A held"]


def test_calls_through_ctypes_are_seen():
    assert run_schedule(lock("awkward:ThroughCtypes"), acquire("A", pause="flock")).said == ["A paused"]


def test_a_worker_killed_between_create_and_write_leaves_an_empty_file():
    run = run_schedule(lock("twins:CreatesThenWrites"), acquire("A", pause="write"), kill("A"))
    [file] = run.history[-1].files
    assert file.name == "app.db.pid"
    assert file.empty


def test_a_short_write_is_followed_by_a_write_of_the_rest():
    run = run_schedule(lock("twins:CreatesThenWrites"), acquire("A", fail="write short"))
    assert [name for name, _ in calls(run.history[0])].count("write") == 2


@pytest.mark.parametrize("name", ["Blocking", "Polling", "Spinning"])
def test_waiters_are_known_to_wait_and_win_in_turn(name):
    run = run_schedule(lock(f"awkward:{name}"), *map(acquire, "ACB"), step("wait", "B"), release("A"), kill("C"))
    assert run.said == ["A held", "C waiting", "B waiting", "B waiting", "A released, C held", "B held"]
    assert run.broken == []


def test_a_process_that_only_prepares_to_sleep_is_not_at_rest():
    """The kernel briefly marks a process as sleeping (S) in each `waitpid` with WNOHANG, though it never waits."""
    busy = "import os, sys; os.fork() or os._exit(len(sys.stdin.read())); print(flush=True)\nwhile 1: os.waitpid(-1, 1)"
    with subprocess.Popen([sys.executable, "-c", busy], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        states = {procfs.activity(process.pid)[0] for _ in range(3000)}
        process.kill()
    assert "R" in states
    assert "S" not in states


def test_a_timeout_runs_out_without_any_hazard():
    run = run_schedule(lock("awkward:HoldsAfterItsTimeout"), acquire("A"), acquire("B"), step("wait", "B"))
    assert run.broken == [("one-holder",)]
    assert 10 <= run.history[-1].time < 12


def test_the_clocks_and_file_times_agree_after_a_jump():
    run = run_schedule(lock("awkward:ComparesClocks"), acquire("A"), step("clock", seconds=86400), release("A"))
    assert run.said[-1] == "A released"
    assert run.history[-1].time > 86400


def test_each_reading_of_the_clock_is_later_and_a_loop_of_them_lets_time_pass():
    run = run_schedule(lock("subtle:SpinsOnTheClock"), acquire("A"), step("wait", "A"))
    assert run.said[-1] == "A held"
    assert run.broken == []
    assert run.history[-1].time >= 0.05


def test_a_lease_runs_out_and_its_holder_may_overlap_the_next():
    jump = step("clock", seconds=20)
    run = run_schedule("timed-lease", acquire("A"), jump, acquire("B"), jump, acquire("B"), step("check", "A"))
    assert run.said == ["A held", "", "B busy", "", "B held", "A no"]
    assert run.broken == []


def test_a_dead_holders_lease_is_waited_out():
    assert run_schedule("timed-lease", acquire("A"), kill("A"), step("probe", "B")).said[-1] == "B held"


def test_a_heartbeat_keeps_a_lease_unless_its_worker_is_paused():
    jump, target = step("clock", seconds=100), lock("awkward:Heartbeat")
    assert run_schedule(target, acquire("A"), jump, acquire("B")).said[-1] == "B busy"
    paused = run_schedule(target, acquire("A"), step("check", "A", pause="open"), jump, acquire("B"))
    assert (paused.said[-1], paused.broken) == ("B held", [])


@pytest.mark.parametrize("prefix", [(), denying("ptrace")], ids=["traced", "tracing denied"])
@pytest.mark.slow
def test_no_signal_reaches_a_process_outside_the_run(prefix, tmp_path):
    flags = "--hazards", "none", "--no-promise", "pause", "--schedules", 0, "--jobs", 1
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as stranger:
        done = cli(
            tmp_path, "check", lock("awkward:SignalsAStranger"), *flags, prefix=prefix, STRANGER=str(stranger.pid)
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert stranger.returncode == 0


def test_tampering_never_follows_a_symlink_out(tmp_path, monkeypatch):
    precious = tmp_path / "precious"
    precious.write_text("keep me")
    monkeypatch.setenv("OUTSIDE", str(precious))
    tampering = [
        step(kind, file=file, how=how)
        for file in ("app.db.folder/precious", "app.db.link", "app.db.folder")
        for kind, how in (("corrupt", "empty"), ("unlink", "replace"), ("unlink", ""))
    ]
    run = run_schedule(lock("awkward:LeadsOutside"), acquire("A"), *tampering)
    assert [file.name for file in run.history[-1].files] == ["app.db.lock"]
    assert precious.read_text() == "keep me"


def test_nothing_is_left_from_the_last_schedule():
    run_schedule("broken-frees-up", acquire("A"), acquire("B", resource="other.db"), step("fork", "A", child="C"))
    run = run_schedule("broken-frees-up", acquire("B"))
    assert (run.said, len(run.history[0].files)) == (["B held"], 1)


def test_a_forked_child_is_no_holder_and_is_reaped():
    run = run_schedule(
        "flock", acquire("A"), step("fork", "A", child="B"), release("A"), step("exit", "B"), *probes("C")
    )
    assert [(death.worker, death.status) for death in run.history[3].deaths] == [("B", 0)]
    assert (run.said[-1], run.broken) == ("C held", [])


def test_a_fork_happens_during_another_threads_paused_release_unless_the_lock_delays_it():
    fork = step("fork", "A", child="B")
    schedule = acquire("A", thread=1), release("A", thread=1, pause="close"), fork, step("resume", "A", thread=1)
    unguarded = run_schedule(lock("twins:ClosesInChild"), *schedule, *probes("C"))
    assert (unguarded.said[2], unguarded.broken) == ("", [("frees-up", "fork", "pause", "thread")])
    guarded = run_schedule(lock("twins:HoldsOffForks"), *schedule, *probes("C"))
    assert (guarded.said[2:], guarded.broken) == (["A released", "C held"], [])


def test_other_processes_of_the_machine_are_no_part_of_a_history():
    run = run_schedule(lock("awkward:ScansProcesses"), acquire("A"))
    assert [each.file for each in run.history[0].syscalls] == ["/proc/A/fd", "app.db.lock", "app.db.lock"]


def test_threads_and_objects_of_a_process_wide_lock_share_one_count():
    holds = [{}, {"thread": 1}, {"slot": 1}]
    releases = [each for hold in holds for each in (release("A", **hold), acquire("B"))]
    run = run_schedule("lease", *(acquire("A", **hold) for hold in holds), *releases)
    assert (run.said[4::2], run.broken) == (["B busy", "B busy", "B held"], [])


def test_a_command_is_paused_and_killed_as_a_whole(tmp_path):
    folder = tmp_path / """it's "odd" $HOME"""
    folder.mkdir()
    schedule = acquire("A"), acquire("B"), kill("A"), acquire("B", pause="flock"), step("resume", "B")
    run = run_schedule(None, *schedule, command="""flock -n "{path}" sh -c '{hold}; test -f {path}'""", dir=folder)
    assert run.said == ["A held", "B busy", "", "B paused", "B held"]
