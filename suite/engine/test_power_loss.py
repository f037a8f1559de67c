"""Tests what a power cut on ext4 can leave on the disk, and how locks fare after the restart."""

from itertools import count

import pytest
from helpers import acquire, check_floor, check_within, keys, lock, probes, release, run_schedule, step

from lockfuzz.data.finding import details
from lockfuzz.data.history import ANY

slow = pytest.mark.slow
WORK = step("work", "A")


def cut(how="loses-data", **fields):
    return step("power-loss", how=how, **fields)


def files_after(command, power_cut, *, seconds=0):
    """Runs a shell command, lets `seconds` pass, cuts the power, and returns "name=content" for each file left.

    A folder is listed as "name/". The command starts in a folder with one file, `old`, which contains "before".
    """
    show = 'cd {path}; for each in *; do [ -d "$each" ] && echo "$each/" || echo "$each=$(cat "$each")"; done'
    schedule = WORK, step("clock", seconds=seconds), power_cut, step("look")
    run = run_schedule(None, *schedule, race=f"cd {{path}}; {command}", prepare="echo before >old", observe=show)
    return run.history[-1].observed[0].removeprefix("prints '").removesuffix("\\n'").split("\\n")


@pytest.mark.parametrize(
    ("command", "power_cut", "left"),
    [
        ("echo x >new", cut(), ["new=", "old=before"]),
        ("echo x >new", cut("keeps-data"), ["new=x", "old=before"]),
        ("echo x >new", cut(undone=1), ["old=before"]),
        ("echo x >new; sync new", cut(undone=1), ["new=x", "old=before"]),
        ("echo x >new; sync .", cut(undone=1), ["new=", "old=before"]),
        ("echo x >new; sync old", cut(undone=1), ["old=before"]),
        ("echo x >new; sync", cut(undone=1), ["new=x", "old=before"]),
        ("echo x >new; mv -f new old", cut("keeps-data"), ["old=x"]),
        ("echo x >new; mv -f new old", cut("keeps-data", undone=1), ["new=x", "old=before"]),
        ("echo x >new; mv -f new other", cut(), ["old=before", "other="]),
        ("echo x >new; ln -f new other; rm new", cut(undone=1), ["new=", "old=before", "other="]),
        ("echo x >>old", cut(), ["old=before"]),
        ("exec 3>old; echo x >&3; kill -9 $$ & exit 0", cut(), ["old="]),
        ("echo x >old", cut(undone=1), ["old=before"]),
        ("rm old", cut(undone=1), ["old=before"]),
        ("mkdir -p a b c", cut(undone=2), ["a/", "old=before"]),
        ("echo x >one; echo y >two", cut(file="one"), ["old=before", "one=", "two=y"]),
    ],
)
@slow
def test_a_power_cut_leaves_the_files_that_ext4_could_leave(command, power_cut, left):
    assert files_after(command, power_cut) == left


@pytest.mark.parametrize(("seconds", "left"), [(6, "new="), (36, "new=x")])
@slow
def test_names_and_data_reach_the_disk_by_themselves_in_time(seconds, left):
    assert files_after("echo x >new", cut(undone=1), seconds=seconds) == [left, "old=before"]


def test_a_finding_names_the_lost_write_and_the_sync_that_would_have_kept_it():
    [finding] = run_schedule("broken-power-loss", acquire("A"), WORK, cut()).findings
    assert finding.key == ("guarded-data", {"power-loss"})
    assert details(finding)[0].startswith("Step 3 loses A's write(app.db), which an fsync of that file would have")
    assert details(finding)[0].endswith("file.flush()")


@pytest.mark.parametrize(
    ("target", "invariant"),
    [
        ("SyncsOnlyTheFile", None),
        ("ClaimsToLast", "guarded-data"),
        ("SyncsEverything", None),
        ("WritesInPlace", None),
        ("WritesInPlaceUnsynced", "guarded-data"),
        ("PidFile", "frees-up"),
        ("KnowsItsBoot", None),
        ("EndsByTheMonotonicClock", "frees-up"),
    ],
)
@slow
def test_the_search_tells_which_locks_survive_a_power_cut(target, invariant):
    options = {"hazards": "pause,power-loss", "promise": "power-loss", "until_bug": True}
    result = check_within(lock(f"on_storage:{target}"), (2, 1, 1), (4, 0, 1), **options)
    assert keys(result) == ({(invariant, "power-loss")} if invariant else set()), str(result)
    assert result.verdict == ("failed" if invariant else "passed")


@pytest.mark.parametrize("target", ["SyncsOnlyTheFile", "SyncsEverything", "WritesInPlace"])
@slow
def test_a_sound_counter_survives_a_cut_at_each_point_of_its_work(target):
    for nth in count(1):
        paused = step("work", "A", pause=f"{ANY}#{nth}")
        for undone in range(3):
            run = run_schedule(lock(f"on_storage:{target}"), acquire("A"), paused, cut(undone=undone), acquire("B"))
            assert (run.said[-1], run.broken) == ("B held", [])
        if run.said[1] != "A paused":
            break
    assert nth > 3


@pytest.mark.parametrize(
    "target",
    [
        *("RunsWhatItWrote", "CopiesToAnOffset", "SyncsByAFlagOfTheWrite", "WritesThroughAMapping"),
        "PidFileInTheRuntimeFolder",
    ],
)
@slow
def test_a_sound_lock_with_rare_calls_survives_a_cut(target):
    hold = (acquire("A"),) if target.startswith("Pid") else (acquire("A"), WORK, release("A"))
    run = run_schedule(lock(f"on_storage:{target}"), *hold, cut(), acquire("B"))
    assert run.broken == []
    assert run.said[-1] == "B held"


@pytest.mark.parametrize("point", ["write#1", "write#5", "fsync#1", "fsync#2", "fsync#3", "unlink"])
@slow
def test_sqlite_survives_a_cut_in_the_middle_of_a_commit(point):
    schedule = acquire("A"), WORK, release("A"), acquire("A"), step("work", "A", pause=point), cut(), *probes("B")
    run = run_schedule(lock("on_storage:CountsInSqlite"), *schedule)
    assert run.said[4] == "A paused"
    assert run.broken == []


@pytest.mark.parametrize(("operation", "found"), [("add", {("serializable", "power-loss")}), ("add_and_sync", set())])
@slow
def test_a_race_may_lose_whole_operations_but_not_half_of_one(operation, found):
    options = {"hazards": "pause,power-loss", "promise": "power-loss", "until_bug": True, "schedules": 3}
    result = check_floor(None, race=lock(f"on_storage:{operation}"), observe=lock("on_storage:names"), **options)
    assert keys(result) == found, str(result)
    assert result.verdict == ("failed" if found else "passed")
