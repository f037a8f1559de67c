"""Checks the flags and variants of file calls that change what a call means, and what each kind of sync keeps."""

from types import SimpleNamespace

import pytest
from helpers import acquire, cli, denying, lock, release, run_schedule, step

from lockfuzz.hazards.power_loss import HAZARD
from lockfuzz.oracle.state import Sight


def test_a_path_under_resolve_in_root_is_followed_to_the_file_that_the_kernel_opens():
    run = run_schedule(lock("limited_paths:InItsRoot"), acquire("A"), acquire("B"), release("A"), acquire("B"))
    assert run.said == ["A held", "B busy", "A released", "B held"]
    assert [(each.name, each.file) for each in run.history[1].syscalls if each.result == "EEXIST"] == [("open", "held")]


def test_resolve_flags_hold_for_a_file_that_is_redirected_into_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(tmp_path))
    assert run_schedule(lock("limited_paths:BeneathAFixedFolder"), acquire("A")).said == ["A held"]
    assert list(tmp_path.iterdir()) == []


def test_no_file_system_gets_to_clone_a_file():
    assert run_schedule(lock("limited_paths:Clones"), acquire("A")).said == ["A held"]


def test_on_nfs_the_names_of_a_rename_are_checked_before_its_flag():
    run = run_schedule(lock("limited_paths:RenamesWithoutReplacing"), step("mount", how="4"), acquire("A"))
    assert [each.result for each in run.history[-1].syscalls if each.name == "rename"] == ["EEXIST", "EINVAL", "ENOENT"]


@pytest.mark.slow
def test_a_denied_pidfd_getfd_is_named_with_its_remedy(tmp_path):
    flags = "--hazards", "crash", "--schedules", 0, "--jobs", 1
    done = cli(tmp_path, "check", lock("limited_paths:SetsATimer"), *flags, prefix=denying("pidfd_getfd"))
    assert done.returncode == 3
    assert "--cap-add=SYS_PTRACE" in done.stdout


OVERWRITE = "mv a b; printf 2 | dd of=old status=none conv=notrunc"


@pytest.mark.parametrize(
    ("command", "seconds", "cut", "left"),
    [
        ("printf 22 >new; mv -f new old; sync .", 0, {}, "a 00"),
        ("printf 22 >new; mv -f new old", 6, {}, "a 22"),
        (f"{OVERWRITE},fdatasync", 0, {"undone": 1}, "a 2"),
        (f"{OVERWRITE} oflag=dsync", 0, {"undone": 1}, "a 2"),
        (OVERWRITE, 0, {"undone": 1, "how": "keeps-data"}, "a 2"),
        (f"{OVERWRITE},fsync", 0, {"undone": 1}, "b 2"),
        (f"{OVERWRITE},fdatasync oflag=append", 0, {"undone": 1}, "b 12"),
    ],
)
@pytest.mark.slow
def test_a_sync_keeps_only_what_ext4_waits_for(command, seconds, cut, left):
    schedule = step("work", "A"), step("clock", seconds=seconds), step("power-loss", **{"how": "loses-data"} | cut)
    routines = {"prepare": "printf 1 >old; touch a", "observe": "cd {path}; echo [ab] $(tr '\\0' 0 <old)"}
    run = run_schedule(None, *schedule, step("look"), race=f"cd {{path}}; {command}", **routines)
    assert f"'{left}\\n'" in str(run.history[-1].observed[0])


def test_a_power_cut_is_tried_at_every_depth_of_the_journal():
    view = SimpleNamespace(state=SimpleNamespace(sight=Sight(uncommitted=20)))
    assert {cut.undone for cut in HAZARD.actions(view)} == set(range(21))
