"""Each piece of advice fits its broken lock, and following it mends the lock."""

from functools import partial

import pytest
from helpers import SUITE, acquire, kill, lock, probes, release, run_schedule, step
from requirements import needs_redis

from lockfuzz.data.history import BACKGROUND, Action, Point
from lockfuzz.report.files import read_finding
from lockfuzz.triage.advice import ADVICE, STORAGE_ADVICE

A, B, C = map(acquire, "ABC")
UNLINK, FORK = step("unlink", file="app.db.lock"), step("fork", "A", child="B")
SIGNED, LOCKS_FOR_ITSELF = "lockfuzz.targets.broken:Signed", lock("counters:LocksForItself")
RENEWS, KEY, LATER = lock("renewing:Renews"), lock("kept:Key"), step("clock", seconds=40)
work, beat = partial(step, "work"), partial(step, "beat", "A", thread=BACKGROUND)


def field(name):
    return lock(f"in_the_field:{name}")


CASES = {
    "deleted-under-holder": ("flock", ":LocksTheFolder", [A, UNLINK, B]),
    "marker-deleted": ("broken-frees-up", ":LocksTheFolder", [A, UNLINK, B]),
    "dead-holders-marker": ("broken-frees-up", "flock", [A, kill("A"), *probes("B")]),
    "release-unlinks": (
        "broken-one-holder",
        ":UnlinksAndChecks",
        [A, acquire("B", pause="flock"), release("A"), step("resume", "B"), C],
    ),
    "readers-exclude": (
        "broken-readers-share",
        lock("real_world:Readers"),
        [acquire("A", shared=True), *probes("B", shared=True)],
    ),
    "loser-cleans-up": (":CleansUpAtExit", ":CleansUpItsOwn", [A, B, step("exit", "B"), C]),
    "stale-marker-race": (
        ":PidMarker",
        ":GuardedPidMarker",
        [A, kill("A"), acquire("B", pause="unlink"), C, step("resume", "B")],
    ),
    "empty-marker": (":CreatesThenWrites", ":PidMarker", [acquire("A", pause="write"), B, step("resume", "A")]),
    "check-then-create": (
        ":ChecksThenCreates",
        ":CreatesExclusively",
        [acquire("A", pause="open"), B, step("resume", "A")],
    ),
    "recycled-pid": (":GuardedPidMarker", ":KnowsStartTime", [A, kill("A"), step("reuse-pid", "A"), *probes("B")]),
    "inherited-descriptor": ("flock", ":ClosesInChild", [A, FORK, release("A"), *probes("C")]),
    "fork-during-release": (
        ":ClosesInChild",
        ":HoldsOffForks",
        [
            acquire("A", thread=1),
            release("A", thread=1, pause="close"),
            FORK,
            step("resume", "A", thread=1),
            *probes("C"),
        ],
    ),
    "child-unlocks": (":Unlocks", ":UnlocksInOwnProcess", [A, FORK, release("B"), C]),
    "record-lock-dropped": (":RecordLock", "flock", [A, step("peek", "A", file="app.db.lock"), B]),
    "relative-path": (
        "broken-frees-up",
        ":AbsoluteMarker",
        [acquire("A", alias="relative"), step("chdir", "A"), release("A"), *probes("B")],
    ),
    "unresolved-symlink": ("flock", ":Resolves", [A, acquire("B", alias="symlink")]),
    "uncounted-nesting": ("broken-last-release", ":Counted", [A, A, release("A"), B]),
    "threads-share-count": (":Counted", ":CountedForEachThread", [A, acquire("A", thread=1)]),
    "shared-lock": ("broken-one-holder-per-inode", "flock", [A, B]),
    "expired-holder-releases": (":RemovesAnyLease", "timed-lease", [A, step("clock", seconds=40), B, release("A"), C]),
    "dead-writers-empty-marker": ("filelock-soft", "flock", [acquire("A", pause="write"), kill("A"), *probes("B")]),
    "pid-of-another-namespace": (field("PidRecord"), "flock", [A, acquire("B", container="same name")]),
    "waits-for-another-host": (field("TrustsOtherHosts"), "flock", [A, kill("A"), *probes("B", container="own name")]),
    "eperm-means-alive": (field("TakesAnyErrorForDeath"), field("PidRecord"), [A, step("other-user", "A"), B]),
    "zombie-holder": (field("PidRecord"), field("KnowsAZombie"), [A, kill("A"), step("zombie", "A"), *probes("B")]),
    "cancelled-but-goes-on": (
        field("AcquiresInAThread"),
        field("GivesBackWhenCancelled"),
        [acquire("A", fail="flock cancel"), *probes("B")],
    ),
    "no-clean-up-when-cut-short": (
        field("UndoesOnlyErrors"),
        field("UndoesEverything"),
        [acquire("A", fail="write interrupt"), *probes("B")],
    ),
    "release-cannot-be-repeated": (
        field("ForgetsItsMarker"),
        field("RemembersItsMarker"),
        [A, release("A", fail="rmdir interrupt"), release("A"), *probes("B")],
    ),
    "threads-race-in-python": (
        field("CountsCarelessly"),
        field("CountsUnderItsMutex"),
        [A, acquire("A", thread=1, pause="line#5"), A, step("resume", "A", thread=1), release("A"), release("A"), B],
    ),
    "fallback-clears-a-marker": (field("CarriesOnWithoutFlock"), "flock", [step("no-locks", how="ENOSYS"), A, B]),
    "locks-of-two-kinds": (":RecordLock", field("TakesBothKinds"), [A, acquire("B", beside=True)]),
    "one-file-for-all": ("broken-independent", "flock", [A, *probes("B", resource="other.db")]),
    "reads-an-empty-record": ("broken-clean-calls", SIGNED, [acquire("A", pause="write"), B]),
    "loser-signs": ("broken-names-holder", SIGNED, [A, B]),
    "left-open": ("broken-no-leak", "flock", [A, B, B, B, B]),
    "never-looks": ("broken-knows-loss", "timed-lease", [A, step("clock", seconds=40), B, step("check", "A")]),
    "locked-file-replaced": (
        lock("counters:LocksWhatItReplaces"),
        LOCKS_FOR_ITSELF,
        [work("A", pause="flock"), work("B"), work("C", pause="rename"), step("resume", "A"), step("resume", "C")],
    ),
    "unlock-before-flush": (
        lock("counters:FlushesLate"),
        LOCKS_FOR_ITSELF,
        [work("A", pause="write"), work("B"), step("resume", "A")],
    ),
    "truncate-in-place": (
        "broken-guarded-data",
        "counter",
        [A, work("A"), release("A"), B, work("B", pause="write"), kill("B")],
    ),
    "writes-after-its-lease": (
        "broken-unfenced",
        "fenced-lease",
        [A, work("A", pause="flock"), LATER, B, work("B"), release("B"), step("resume", "A"), release("A")],
    ),
    "heartbeat-ends": (lock("renewing:StopsAtAnError"), RENEWS, [A, beat(fail="rename ENOSPC"), LATER, B]),
    "dead-renewer-lingers": (
        "python-redis-lock",
        KEY,
        [A, beat(pause="send"), LATER, step("resume", "A", thread=BACKGROUND), release("A"), A],
    ),
    "removed-twice": (
        "pid",
        "flock",
        read_finding(SUITE / "expected/pid-clean-calls-pause.json").schedule,
    ),
    "gap-in-renewal": (lock("renewing:RemovesThenRenews"), RENEWS, [A, beat(pause="rename"), B]),
    "trusts-wall-clocks": (
        lock("renewing:WritesItsExpiry"),
        lock("renewing:ByTheMonotonicClock"),
        [A, step("skew", "B", how="ahead", seconds=40), B],
    ),
    "expiry-comes-later": (
        lock("kept:ExpiresInAPipeline"),
        KEY,
        [Action("acquire", "A", pause=Point("send", 1, "EXPIRE")), kill("A"), *probes("B")],
    ),
    "deletes-a-successors-key": (
        lock("kept:ComparesThenDeletes"),
        KEY,
        [A, Action("release", "A", pause=Point("send", 1, "DEL")), LATER, B, step("resume", "A"), C],
    ),
    "asks-then-takes": (
        lock("kept:AsksFirst"),
        KEY,
        [Action("acquire", "A", pause=Point("send", 1, "SET")), B, step("resume", "A")],
    ),
    "read-half-written": ("race:download", "race:download_then_rename", [work("A", pause="write"), work("B")]),
    "killed-operations-marker": (
        "race:enroll_behind_a_marker",
        "race:enroll_under_a_lock",
        [work("A", pause="rename"), kill("A"), *probes("B")],
    ),
    "killed-halfway": (
        "race:take_two_numbers",
        "race:take_a_number",
        [work("A", pause="open#4"), kill("A"), work("A")],
    ),
    "no-lock": (lock("counters:NoLock"), LOCKS_FOR_ITSELF, [work("A", pause="rename"), work("B"), step("resume", "A")]),
}


def play_on(target, schedule):
    if target.startswith("race:"):
        busy = "Busy" if "marker" in target else None
        return run_schedule(None, *schedule, race=lock(target.replace("race", "operations", 1)), busy=busy)
    options = {"beside": "flock"} if any(action.beside for action in schedule) else {}
    return run_schedule(lock(f"twins{target}") if target.startswith(":") else target, *schedule, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_redis] if CASES[name][1] == KEY else []) for name in ADVICE]
)
@pytest.mark.slow
def test_advice(name):
    broken, mended, schedule = CASES[name]
    assert play_on(broken, schedule).findings[0].why == ADVICE[name].why
    assert play_on(mended, schedule).broken == []


def on_storage(name):
    return lock(f"on_storage:{name}")


V3, V4, CUT = step("mount", how="3"), step("mount", how="4"), partial(step, "power-loss", how="loses-data")
STORAGE_CASES = {
    "nolock": ("flock", on_storage("Exclusive"), [step("mount-nolock"), A, B]),
    "lost-in-a-partition": ("flock", "fenced-lease", [V4, A, step("partition", "A"), B]),
    "fails-for-its-own-success": (
        on_storage("Folder"),
        on_storage("Exclusive"),
        [V3, acquire("A", fail="mkdir sent-twice"), *probes("B")],
    ),
    "folder-locked-on-nfs": ("broken-nfs", "nfs-lock", [V4, A, B]),
    "wrong-access-on-nfs": (on_storage("ReadOnly"), "nfs-lock", [V4, A]),
    "cached-answer": (on_storage("LooksUnderAGuard"), "nfs-lock", [V3, A, release("A"), B, A]),
    "writes-cross-on-nfs": (
        on_storage("Appends"),
        LOCKS_FOR_ITSELF,
        [V4, work("A", pause="close"), work("B"), step("resume", "A")],
    ),
    "name-before-content": ("broken-power-loss", "durable-counter", [A, work("A"), CUT()]),
    "name-not-synced": (on_storage("ClaimsToLast"), "durable-counter", [A, work("A"), release("A"), CUT(undone=1)]),
    "marker-outlasts-the-boot": (on_storage("PidFile"), "flock", [A, CUT(how="keeps-data"), *probes("B")]),
}


@pytest.mark.parametrize("name", STORAGE_ADVICE)
@pytest.mark.slow
def test_advice_on_storage(name):
    broken, mended, schedule = STORAGE_CASES[name]
    assert run_schedule(broken, *schedule).findings[0].why == STORAGE_ADVICE[name].why
    assert run_schedule(mended, *schedule).broken == []


def test_no_advice_where_no_pattern_fits():
    [finding] = run_schedule(lock("awkward:OneSlotTooMany"), A, B, C).findings
    assert (finding.invariant, finding.why, finding.fix) == ("one-holder", "", "")


def test_a_race_that_creates_no_file_is_not_told_how_to_create_one():
    """It does miss a file, as a database driver misses its password file."""
    run = run_schedule(lock("rare_calls:OverwritesAnAttribute"), acquire("A", pause="setxattr"), B, step("resume", "A"))
    assert [(finding.invariant, finding.fix) for finding in run.findings] == [("one-holder", "")]
