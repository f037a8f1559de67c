"""Checks the known behaviours of the bundled lease, each with a schedule written by hand."""

import pytest
from helpers import acquire, kill, release, run_schedule, step

from lockfuzz.targets import lease, lease_anchored

FILE = "app.db.backend-lease"


def answers(run):
    """Returns the status of each reply in a run, with the worker that the reply names as the holder."""
    return [(reply.status, reply.names) for event in run.history for reply in event.replies]


def test_a_second_process_is_refused_and_told_the_live_holder():
    assert answers(run_schedule("lease", acquire("A"), acquire("B"))) == [("held", ""), ("busy", "A")]


def test_a_process_that_comes_through_a_symlink_is_refused_and_told_the_live_holder():
    assert answers(run_schedule("lease", acquire("A"), acquire("B", alias="symlink")))[-1] == ("busy", "A")


def test_another_database_in_the_same_folder_has_its_own_lease():
    assert run_schedule("lease", acquire("A"), acquire("B", resource="other.db")).said == ["A held", "B held"]


@pytest.mark.parametrize("how", ["empty", "cut-off", "binary", "json-list", "json-wrong-types", "deep-nesting"])
def test_a_corrupt_record_still_refuses_but_names_nobody(how):
    run = run_schedule("lease", acquire("A"), step("corrupt", file=FILE, how=how), acquire("B"))
    assert answers(run) == [("held", ""), ("busy", "")]
    assert len({file.inode for event in run.history for file in event.files if file.name == FILE}) == 1


@pytest.mark.parametrize(("how", "status"), [("SIGTERM", -15), ("SIGKILL", -9)])
def test_after_a_signal_the_record_remains_and_the_next_winner_replaces_it(how, status):
    run = run_schedule("lease", acquire("A"), kill("A", how), acquire("B"), acquire("C"))
    assert [death.status for death in run.history[1].deaths] == [status]
    [record] = [file for file in run.history[1].files if file.name == FILE]
    assert not record.empty
    assert answers(run)[1:] == [("held", ""), ("busy", "B")]


def test_two_acquires_need_two_releases():
    run = run_schedule("lease", acquire("A"), acquire("A"), release("A"), acquire("B"), release("A"), acquire("B"))
    assert run.said == ["A held", "A held", "A released", "B busy", "A released", "B held"]
    first, nested = ([syscall.name for syscall in event.syscalls] for event in run.history[:2])
    assert "open" in first
    assert "open" not in nested


@pytest.mark.parametrize("module", [lease, lease_anchored])
def test_two_acquires_give_the_same_lease(module, tmp_path):
    first, second = module.acquire(tmp_path / "app.db"), module.acquire(tmp_path / "app.db")
    first.release()
    second.release()
    assert first is second


def test_unlinking_the_live_file_splits_the_lease():
    run = run_schedule(
        "lease",
        *(acquire("A"), step("unlink", file=FILE), acquire("B"), acquire("C")),
        *(kill("A"), acquire("C"), kill("B"), acquire("C")),
    )
    assert answers(run) == [("held", ""), ("held", ""), ("busy", "B"), ("busy", "B"), ("held", "")]
    inodes = {lock.worker: lock.inode for lock in run.history[2].locks}
    assert inodes["A"] != inodes["B"]
    assert run.broken == [("one-holder", "unlink")]
