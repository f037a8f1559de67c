"""Compares the model of NFS with a real kernel's recorded answers, and tests the verdicts that the model gives."""

import pytest
from helpers import (
    acquire,
    check,
    check_floor,
    check_within,
    cli,
    keys,
    kill,
    lock,
    probes,
    release,
    run_schedule,
    step,
)
from nfs import ours, recorded
from nfs.scripts import RANDOM_SCRIPTS, SCRIPTS

import lockfuzz
from lockfuzz.data.finding import explanation, timeline

REAL = recorded.load()
V3, V4 = step("mount", how="3"), step("mount", how="4")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "mount"),
    [(name, mount) for name in SCRIPTS if name not in RANDOM_SCRIPTS for mount in SCRIPTS[name].mounts],
)
@slow
def test_a_script_gets_the_real_kernels_answers(name, mount):
    assert ours.answers(SCRIPTS[name].lines, mount) == REAL[name][mount], "After changing a script, run .ci/nfs."


@pytest.mark.parametrize("name", RANDOM_SCRIPTS)
@slow
def test_the_model_is_never_stale_where_the_real_client_is_not(name):
    lines = SCRIPTS[name].lines
    local = ours.answers(lines, "")
    assert REAL[name], "After changing a script, run .ci/nfs."
    for mount, real in REAL[name].items():
        for theirs, own, true in zip(real, ours.answers(lines, mount), local, strict=True):
            # After their first difference, the model and the real client may have different files, so the
            # comparison stops there. The model's answer must then be the up-to-date one, as on a local disk.
            if own != theirs:
                assert own == true, f"{mount}: {theirs}"
                break


def test_a_finding_shows_the_stale_answer_beside_the_truth():
    schedule = acquire("A"), release("A"), acquire("B"), acquire("A")
    assert run_schedule(lock("on_storage:LooksUnderAGuard"), *schedule).broken == []
    [finding] = run_schedule(lock("on_storage:LooksUnderAGuard"), V4, *schedule).findings
    assert finding.key == ("one-holder", {"nfs"})
    assert "stat(app.db.held) = ENOENT  [from its cache; on the server it is there]" in timeline(finding)


@pytest.mark.parametrize(
    ("target", "found", "needs"),
    [
        ("LooksUnderAGuard", ("one-holder", "nfs"), "NFS 3 or 4"),
        ("ReadOnly", ("clean-calls", "nfs"), "With version 3, this schedule does not break it"),
        ("Appends", ("guarded-data", "nfs", "pause"), "NFS 3 or 4"),
        ("ChecksItsInode", ("one-holder", "nfs", "pause"), "NFS 4"),
    ],
)
@slow
def test_the_search_breaks_a_lock_that_is_sound_only_on_a_local_disk(target, found, needs):
    options = {"hazards": "pause,nfs", "until_bug": True}
    assert check_floor(lock(f"on_storage:{target}"), **options).passed
    bugs = check(lock(f"on_storage:{target}"), promise="nfs", schedules=1, **options).bugs
    [bug] = [each for each in bugs if (each.invariant, *each.hazards) == found]
    assert needs in " ".join(explanation(bug))
    assert lockfuzz.replay(bug, lock(f"on_storage:{target}")).verdict == "failed"


@pytest.mark.parametrize("target", ["Exclusive", "PollsForARelease", "LinksAndCounts"])
@slow
def test_a_lock_that_lets_the_server_decide_passes_though_it_may_see_a_release_late(target):
    breaks_a_lock_that_only_looks = V4, acquire("A"), release("A"), acquire("B"), acquire("A")
    assert run_schedule(lock(f"on_storage:{target}"), *breaks_a_lock_that_only_looks).broken == []
    options = {"hazards": "pause,nfs", "promise": "nfs", "until_bug": True, "schedules": 2}
    result = check_within(lock(f"on_storage:{target}"), (4, 0, 1), (3, 1, 1), **options)
    assert result.passed, str(result)


@slow
def test_promising_nfs_tries_its_rare_faults_without_promising_them():
    result = check_floor("flock", hazards="nfs", promise="nfs", schedules=80)
    assert result.passed
    assert keys(result) == {("one-holder", "nfs-nolock"), ("one-holder", "nfs", "nfs-partition")}


@slow
def test_a_request_sent_twice_breaks_a_mkdir_lock_but_not_a_lock_that_counts_links():
    options = {"hazards": "nfs", "promise": "nfs-resend", "until_bug": True, "schedules": 1}
    assert ("frees-up", "nfs", "nfs-resend") in keys(check(lock("on_storage:Folder"), **options))
    run = run_schedule(lock("on_storage:LinksAndCounts"), V3, acquire("A", fail="link sent-twice"), acquire("B"))
    assert run.said[1:] == ["A held", "B busy"]


@slow
def test_a_pid_file_has_two_holders_on_two_machines():
    assert run_schedule(lock("twins:PidMarker"), V4, acquire("A"), acquire("B")).broken == [("one-holder", "nfs")]


@slow
def test_a_dead_holders_kernel_lock_is_free_on_every_machine():
    assert run_schedule("flock", V3, acquire("A"), kill("A"), *probes("B")).said[3] == "B held"


@pytest.mark.parametrize(
    ("target", "reason"),
    [("AbstractSocket", "None of those reaches another machine"), ("InTheTemporaryFolder", "a folder of its own")],
)
@slow
def test_a_lock_that_cannot_reach_another_machine_is_inconclusive(target, reason):
    result = check_floor(lock(f"on_storage:{target}"), hazards="nfs", promise="nfs")
    assert result.verdict == "inconclusive"
    assert reason in str(result)


@slow
def test_a_copy_lands_at_the_offset_that_it_names():
    run = run_schedule(lock("on_storage:CopiesToAnOffset"), V4, acquire("A"), step("work", "A"))
    assert run.said[-1] == "A worked"


@slow
def test_nfs_and_power_loss_are_tried_only_when_named_or_promised(tmp_path):
    result = check_floor("flock")
    assert not {*result.tried, *result.not_tried} & {"nfs", "nfs-nolock", "power-loss"}
    assert "unlink" in result.not_tried
    assert "nfs" in check_within("nfs-lock", (2, 0, 1)).tried
    done = cli(tmp_path, "check", "flock", "--hazards", "nfs", "--search", "exhaustive")
    assert done.returncode == 2
    assert "cannot prove anything about nfs" in done.stderr
