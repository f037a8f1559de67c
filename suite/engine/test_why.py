"""Checks the Why and the Fix of findings.

Each case has a broken lock, a twin that follows the Fix, and a schedule that breaks only the first.
"""

from functools import partial

import pytest
from helpers import SUITE, acquire, kill, lock, probes, release, run_schedule, step
from requirements import needs_redis

from lockfuzz.data.finding import citations
from lockfuzz.data.history import BACKGROUND, Action, Point
from lockfuzz.report.files import read_finding
from lockfuzz.triage.why import fixes

A, B, C = map(acquire, "ABC")
UNLINK, FORK = step("unlink", file="app.db.lock"), step("fork", "A", child="B")
SIGNED, LOCKS_FOR_ITSELF = "lockfuzz.targets.broken:Signed", lock("counters:LocksForItself")
RENEWS, KEY, LATER = lock("renewing:Renews"), lock("kept:Key"), step("clock", seconds=40)
work, beat = partial(step, "work"), partial(step, "beat", "A", thread=BACKGROUND)


def field(name):
    return lock(f"in_the_field:{name}")


def on_storage(name):
    return lock(f"on_storage:{name}")


V3, V4, CUT = step("mount", how="3"), step("mount", how="4"), partial(step, "power-loss", how="loses-data")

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
    "orphan-renews": (
        lock("renewing:RenewsInAChild"),
        lock("renewing:ChildEndsWithItsParent"),
        [A, kill("A"), *probes("B")],
    ),
    "orphan-has-the-descriptor": (":ForksAHelper", ":HelperClosesTheLock", [A, kill("A"), *probes("B")]),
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
# For each case, this has some words of its Why, and its Fix.
EXPECTED = {
    "deleted-under-holder": (
        "something outside the lock deletes app.db.lock. A kernel lock belongs to the file",
        fixes.PROTECT_THE_FILE,
    ),
    "marker-deleted": ("While A still holds, something outside the lock deletes app.db.lock", fixes.PROTECT_THE_FILE),
    "dead-holders-marker": ("kept by app.db.lock, which the dead worker A left behind", fixes.USE_A_KERNEL_LOCK),
    "release-unlinks": (
        "B opens app.db.lock and is paused. Meanwhile A deletes app.db.lock. B then locks",
        fixes.KEEP_THE_FILE,
    ),
    "readers-exclude": ("The reader A takes an exclusive lock", fixes.LET_READERS_SHARE),
    "loser-cleans-up": ("the exit handler of B deletes app.db.lock", fixes.CLEAN_UP_ONLY_IF_HELD),
    "stale-marker-race": (
        "Meanwhile C links a new file to app.db.pid. B then deletes app.db.pid",
        fixes.GUARD_THE_REMOVAL,
    ),
    "empty-marker": (
        "Meanwhile B reads app.db.pid while it is empty and deletes app.db.pid",
        fixes.LINK_A_WHOLE_RECORD,
    ),
    "check-then-create": (
        "A finds no app.db.lock and is paused. Meanwhile B creates app.db.lock",
        fixes.CREATE_EXCLUSIVELY,
    ),
    "recycled-pid": ("An unrelated process has that PID now", fixes.RECORD_THE_START_TIME),
    "inherited-descriptor": ("A's forked child B keeps the kernel lock", fixes.CLOSE_IN_THE_CHILD),
    "fork-during-release": ("A's forked child B keeps the kernel lock", fixes.HOLD_OFF_FORKS),
    "child-unlocks": (
        "The release of A's forked child B unlocks app.db.lock, which ends that kernel lock",
        fixes.UNLOCK_IN_OWN_PROCESS,
    ),
    "record-lock-dropped": ("A closes a descriptor of app.db.lock, which ends that kernel lock", fixes.NO_RECORD_LOCKS),
    "relative-path": ("its release finds no ~/app.db.lock", fixes.ABSOLUTE_PATH),
    "unresolved-symlink": ("B locks ../app.db.lock, which is a different file", fixes.RESOLVE_THE_PATH),
    "uncounted-nesting": ("ends that kernel lock while A still holds", fixes.COUNT_NESTED_HOLDS),
    "threads-share-count": ("A's second thread makes no system call", fixes.HOLD_FOR_EACH_THREAD),
    "shared-lock": ("Both locks are shared ones", fixes.LOCK_EXCLUSIVELY),
    "expired-holder-releases": ("While B still holds, A's release deletes app.db.lease", fixes.REMOVE_ONLY_ONES_OWN),
    "dead-writers-empty-marker": ("B reads app.db.lock while it is empty, and gives up", fixes.LINK_A_WHOLE_RECORD),
    "pid-of-another-namespace": (
        "same host name but other PIDs, reads the link app.db, finds no process",
        fixes.NO_PID_ACROSS_MACHINES,
    ),
    "waits-for-another-host": ("with another host name and other PIDs, reads the link app.db", fixes.USE_A_KERNEL_LOCK),
    "eperm-means-alive": ("gets EPERM when it probes A's PID", fixes.ONLY_ESRCH_IS_DEAD),
    "zombie-holder": ("stays visible as a zombie", fixes.KNOW_A_ZOMBIE),
    "cancelled-but-goes-on": (
        "a thread or task that the acquire had started goes on and locks the file",
        fixes.SHIELD_THE_ATTEMPT,
    ),
    "no-clean-up-when-cut-short": ("its acquire gets Ctrl-C at its write", fixes.UNDO_ON_ANY_EXCEPTION),
    "release-cannot-be-repeated": ("its release gets Ctrl-C at its rmdir", fixes.FORGET_AFTER_RELEASING),
    "threads-race-in-python": ("is paused between two lines of Python", fixes.USE_A_MUTEX),
    "fallback-clears-a-marker": ("B gets ENOSYS from flock", fixes.PASS_THE_ERROR_ON),
    "locks-of-two-kinds": ("Linux keeps these two kinds of lock apart", fixes.TAKE_BOTH_LOCKS),
    "one-file-for-all": ("Both resources use folder.lock", fixes.A_FILE_FOR_EACH),
    "reads-an-empty-record": (
        "B reads app.db.lock while it is empty, and its acquire raises",
        fixes.TOLERATE_AN_EMPTY_RECORD,
    ),
    "loser-signs": ("B writes app.db.lock although it is refused", fixes.SIGN_AFTER_WINNING),
    "left-open": ("Each acquire opens app.db.lock, and never closes it", fixes.CLOSE_ON_EVERY_PATH),
    "never-looks": ("A's held() answers from memory", fixes.CHECK_THE_LOCK),
    "locked-file-replaced": ("Meanwhile B renames a new file to app.db. A then locks", fixes.KEEP_THE_FILE),
    "unlock-before-flush": ("gives up its lock on app.db.lock and is paused", fixes.UNLOCK_LAST),
    "truncate-in-place": ("B empties app.db and is killed before its next write", fixes.RENAME_INTO_PLACE),
    "writes-after-its-lease": (
        "Meanwhile 40 s pass, so A's lease runs out, and B renames a new file to app.db",
        fixes.FENCE,
    ),
    "heartbeat-ends": ("gets ENOSPC from rename on app.db.new, and never tries to renew again", fixes.KEEP_RENEWING),
    "dead-renewer-lingers": ("A's acquire raises AlreadyStarted after it sends `SET", ""),
    "removed-twice": ("C then finds no app.db.pid, and raises FileNotFoundError", fixes.KEEP_THE_FILE),
    "gap-in-renewal": ("A's background thread deletes app.db and is paused", fixes.RENEW_IN_ONE_STEP),
    "trusts-wall-clocks": ("B, whose wall clock is 40 s ahead, reads app.db", fixes.ONE_CLOCK),
    "expiry-comes-later": ('kept by the key "job", which has no expiry', fixes.EXPIRE_AT_ONCE),
    "deletes-a-successors-key": ("A then sends `DEL job`, without looking again", fixes.COMPARE_AND_DELETE),
    "asks-then-takes": ("A sends `EXISTS job` and is paused. Meanwhile B sends `SET job", fixes.TAKE_CONDITIONALLY),
    "read-half-written": ("Meanwhile B reads copy while it is empty", fixes.RENAME_INTO_PLACE),
    "killed-operations-marker": ("kept by marker, which the dead worker A left behind", fixes.USE_A_KERNEL_LOCK),
    "killed-halfway": ("is killed before its next open. Later the next run of A reads names", fixes.ONE_STEP),
    "no-lock": ("A finds no app.db and is paused. Meanwhile B renames a new file to app.db", fixes.HOLD_A_LOCK),
    "orphan-renews": ("A is dead, but its child process goes on renewing app.db", fixes.STOP_THE_ORPHAN),
    "orphan-has-the-descriptor": ("An orphan keeps the kernel lock on app.db.lock", fixes.KEEP_IT_FROM_THE_CHILD),
    "nolock": ("since the mount is nolock", fixes.NO_NOLOCK),
    "lost-in-a-partition": ("was cut off for longer than its lease", fixes.FENCE),
    "fails-for-its-own-success": ("the server ran it twice", fixes.SAFE_TO_REPEAT),
    "folder-locked-on-nfs": ("a lock on a folder is local", fixes.AS_NFS_LOCK),
    "wrong-access-on-nfs": ("gets EBADF from flock", fixes.AS_NFS_LOCK),
    "cached-answer": ("finds no app.db.held (from its cache; on the server it is there)", fixes.LET_THE_SERVER_DECIDE),
    "writes-cross-on-nfs": ("its write reaches the server only now", fixes.WRITE_UNDER_AN_NFS_LOCK),
    "name-before-content": ("so app.db is there without its data", fixes.SYNC_AND_RENAME),
    "name-not-synced": ("before A's rename is on the disk", fixes.SYNC_AND_RENAME),
    "marker-outlasts-the-boot": ("A writes app.db, and the power fails", fixes.USE_A_KERNEL_LOCK),
}


def run_on(target, schedule):
    if target.startswith("race:"):
        busy = "Busy" if "marker" in target else None
        return run_schedule(None, *schedule, race=lock(target.replace("race", "operations", 1)), busy=busy)
    options = {"beside": "flock"} if any(action.beside for action in schedule) else {}
    return run_schedule(lock(f"twins{target}") if target.startswith(":") else target, *schedule, **options)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[needs_redis] * (CASES[name][1] == KEY)) for name in CASES])
@pytest.mark.slow
def test_a_break_is_explained_and_its_fix_mends_the_lock(name):
    (broken, mended, schedule), (words, fix) = CASES[name], EXPECTED[name]
    finding = run_on(broken, schedule).findings[0]
    assert words in finding.why
    assert finding.fix == fix
    assert run_on(mended, schedule).broken == []


def test_a_race_cites_the_lines_that_saw_changed_and_acted():
    broken, _, schedule = CASES["release-unlinks"]
    saw, changed, acted = citations(run_on(broken, schedule).findings[0])
    assert saw.startswith("step 2, B: open ")
    assert changed.startswith("step 3, A: unlink ")
    assert "os.unlink(" in changed
    assert acted.startswith("step 4, B: flock ")


def test_a_race_with_no_certain_fix_is_still_explained():
    run = run_schedule(lock("rare_calls:OverwritesAnAttribute"), acquire("A", pause="setxattr"), B, step("resume", "A"))
    [finding] = run.findings
    assert "Meanwhile B sets an attribute of the folder. A then sets an attribute of the folder" in finding.why
    assert finding.fix == ""


def test_an_overlap_with_no_race_and_no_certain_fix_is_still_explained():
    [finding] = run_schedule(lock("awkward:OneSlotTooMany"), A, B, C).findings
    assert "which is a different file" in finding.why
    assert finding.fix == ""


@pytest.mark.slow
def test_a_renewal_by_rename_is_not_said_to_delete_anything():
    schedule = A, beat(pause="open#2"), LATER, B, step("resume", "A", thread=BACKGROUND), release("A"), C
    finding = run_schedule(lock("renewing:RenewsWithoutLooking"), *schedule).findings[0]
    assert "A's background thread then renames a new file to app.db, without looking again" in finding.why
    assert "deletes" not in finding.why
    assert finding.fix == ""


@needs_redis
@pytest.mark.slow
def test_a_lock_in_a_server_is_named_by_its_key():
    broken, _, schedule = CASES["asks-then-takes"]
    assert run_on(broken, schedule).findings[0].message == 'B and A hold the key "job" at once.'


@pytest.mark.slow
def test_a_write_that_release_flushes_is_traced_back_to_the_read_in_work():
    schedule = A, work("A"), release("A", pause="write"), B, work("B"), release("B"), step("resume", "A")
    [finding] = run_schedule(lock("twins:FlushesInRelease"), *schedule).findings
    assert "gives up its lock on app.db and is paused. Meanwhile B writes app.db." in finding.why
    assert finding.fix == fixes.UNLOCK_LAST
