"""Checks the Why and the Fix of findings.

Each case has a broken lock, a mended one that follows any Fix, and a schedule that breaks only the first.
"""

import re
from dataclasses import replace
from functools import partial

import pytest
from helpers import SUITE, acquire, cli, kill, lock, probes, release, run_schedule, step, summary
from requirements import needs_postgres, needs_redis

from lockfuzz.data.finding import by_cause, citations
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
# Some words of each case's Why.
WORDS = {
    "deleted-under-holder": "creates app.db.lock, locks it, which is not the file that A has locked",
    "marker-deleted": "Something outside the lock deletes app.db.lock. B's acquire creates",
    "dead-holders-marker": "A is killed. B's acquire finds that app.db.lock exists and gives up",
    "release-unlinks": "A's release deletes app.db.lock. B's acquire then locks app.db.lock through its old descriptor",
    "readers-exclude": "B's acquire, as a reader, is refused the lock",
    "loser-cleans-up": "B's exit handler deletes app.db.lock",
    "stale-marker-race": "B's acquire then deletes app.db.pid without looking again",
    "empty-marker": "B's acquire reads app.db.pid while it is empty, deletes it",
    "check-then-create": "and is paused. B's acquire creates app.db.lock, so what A saw is out of date",
    "recycled-pid": "A's PID is reused. B's acquire reads app.db.pid, finds a process with A's PID",
    "inherited-descriptor": "which B keeps through the descriptor that it has inherited",
    "fork-during-release": "is paused before its next close on app.db.lock. A forks B",
    "child-unlocks": "B's release unlocks app.db.lock, which ends A's kernel lock",
    "record-lock-dropped": "A closes a descriptor of app.db.lock, which ends A's kernel lock",
    "relative-path": "A changes directory. A's release finds no ~/app.db.lock",
    "unresolved-symlink": "locks ../app.db.lock, which is not the file that A has locked",
    "uncounted-nesting": "nested in its own hold, makes no system call and succeeds. A's release closes",
    "threads-share-count": "in a second thread, makes no system call",
    "shared-lock": "both are shared locks",
    "expired-holder-releases": "A's release deletes app.db.lease while B holds",
    "dead-writers-empty-marker": "reads app.db.lock while it is empty and gives up",
    "pid-of-another-namespace": "same host name but other PIDs, reads the link app.db, finds no process",
    "waits-for-another-host": "with another host name and other PIDs, reads the link app.db",
    "eperm-means-alive": "gets EPERM when it probes A's PID",
    "zombie-holder": "A stays a zombie",
    "cancelled-but-goes-on": "is cancelled at its flock, which still locks app.db.lock",
    "no-clean-up-when-cut-short": "locks app.db.lock, gets Ctrl-C at its write",
    "release-cannot-be-repeated": "A's release makes no system call",
    "threads-race-in-python": "is paused between two lines of Python",
    "fallback-clears-a-marker": "B's acquire gets ENOSYS from flock",
    "locks-of-two-kinds": "Linux keeps flock and fcntl apart",
    "one-file-for-all": "for other.db, is refused the lock on folder.lock",
    "reads-an-empty-record": "reads app.db.lock while it is empty and raises ValueError",
    "loser-signs": "B's acquire writes app.db.lock, reads it, and gives up, naming B",
    "left-open": "opens app.db.lock, which nothing closes",
    "never-looks": "A's held() makes no system call and says yes",
    "locked-file-replaced": "A's work then locks app.db through its old descriptor",
    "unlock-before-flush": "which gives up its lock, and is paused before its next write on app.db",
    "truncate-in-place": "B's work empties app.db and is killed before its next write",
    "writes-after-its-lease": "40 s pass, so A's lease of 30 s runs out",
    "heartbeat-ends": "gets ENOSPC from rename on app.db.new. 40 s pass, so A's lease of 12 s runs out with no renewal",
    "dead-renewer-lingers": "and raises AlreadyStarted",
    "removed-twice": "C's release then finds no app.db.pid and raises FileNotFoundError",
    "gap-in-renewal": "A's background thread deletes app.db and is paused",
    "trusts-wall-clocks": "B's clock goes 40 s ahead",
    "expiry-comes-later": "is killed before it sends EXPIRE",
    "deletes-a-successors-key": "A's release then sends `DEL job` (answer: 1)",
    "asks-then-takes": "sends `EXISTS job` (answer: 0) and is paused",
    "read-half-written": "B reads copy while it is empty",
    "killed-operations-marker": "A creates marker and is killed",
    "killed-halfway": "is killed before its next open on names. The next run of A reads names",
    "no-lock": "A's work finds no app.db and is paused. B's work renames a temporary file to app.db",
    "orphan-renews": "A process that A had started renames app.db.new to app.db",
    "orphan-has-the-descriptor": "which a process that A had started keeps",
    "nolock": "since the mount is nolock",
    "lost-in-a-partition": "was cut off for longer than its lease",
    "fails-for-its-own-success": "the server ran it twice",
    "folder-locked-on-nfs": "a lock on a folder is local",
    "wrong-access-on-nfs": "gets EBADF from flock",
    "cached-answer": "finds no app.db.held (from its cache; on the server it is there)",
    "writes-cross-on-nfs": "its write reaches the server only now",
    "name-before-content": "undoes what was never synced: A's write of app.db",
    "name-not-synced": "undoes what was never synced: A's rename",
    "marker-outlasts-the-boot": "The power fails. B's acquire reads app.db, finds a process with A's PID",
}
FIXES = {
    "deleted-under-holder": fixes.PROTECT_THE_FILE,
    "marker-deleted": fixes.PROTECT_THE_FILE,
    "release-unlinks": fixes.KEEP_THE_FILE,
    "stale-marker-race": fixes.GUARD_THE_REMOVAL,
    "empty-marker": fixes.LINK_A_WHOLE_RECORD,
    "check-then-create": fixes.CREATE_EXCLUSIVELY,
    "recycled-pid": fixes.RECORD_THE_START_TIME,
    "child-unlocks": fixes.UNLOCK_IN_OWN_PROCESS,
    "record-lock-dropped": fixes.NO_RECORD_LOCKS,
    "pid-of-another-namespace": fixes.NO_PID_ACROSS_MACHINES,
    "eperm-means-alive": fixes.ONLY_ESRCH_IS_DEAD,
    "zombie-holder": fixes.KNOW_A_ZOMBIE,
    "unlock-before-flush": fixes.UNLOCK_LAST,
    "killed-halfway": fixes.ONE_STEP,
    "truncate-in-place": fixes.RENAME_INTO_PLACE,
    "trusts-wall-clocks": fixes.ONE_CLOCK,
    "deletes-a-successors-key": fixes.COMPARE_AND_DELETE,
    "name-before-content": fixes.SYNC_AND_RENAME,
    "name-not-synced": fixes.SYNC_AND_RENAME,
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
    broken, mended, schedule = CASES[name]
    finding = run_on(broken, schedule).findings[0]
    assert WORDS[name] in finding.why
    assert finding.fix == FIXES.get(name, "")
    assert set(re.findall(r"\b[A-C]\b", finding.message.removeprefix("A refusal"))) <= set(
        re.findall(r"\b[A-C]\b", finding.why)
    )
    assert run_on(mended, schedule).broken == []


def test_a_why_cites_the_lines_that_saw_changed_and_acted():
    broken, _, schedule = CASES["release-unlinks"]
    cited = citations(run_on(broken, schedule).findings[0])
    saw, changed, acted = (next(each for each in cited if each.startswith(f"step {n},")) for n in (2, 3, 4))
    assert (saw.split()[3], changed.split()[3], acted.split()[3]) == ("open", "unlink", "flock")
    assert "os.unlink(" in changed


@needs_redis
@pytest.mark.slow
def test_a_lock_in_a_server_is_named_by_its_key():
    broken, _, schedule = CASES["asks-then-takes"]
    assert run_on(broken, schedule).findings[0].message == 'B and A hold the key "job" at once.'


def explained(name, *schedule, **options):
    return run_schedule(None, *schedule, race=lock(f"distractions:{name}"), **options).findings[0].why


def test_a_log_that_nobody_reads_is_left_out():
    why = explained("build_with_a_log", work("A", pause="mkdir"), work("B"), step("resume", "A"))
    assert why == (
        "A finds no db and is paused. B creates db, so what A saw is out of date."
        " A then finds that db exists and raises FileExistsError."
    )


@needs_postgres
@pytest.mark.slow
def test_a_stale_query_is_blamed_and_the_sound_guard_after_it_is_not():
    paused = Action("work", "A", pause=Point("send", 1, "UPDATE"))
    options = {
        "needs": "postgres",
        "prepare": lock("distractions:make_tables"),
        "observe": lock("distractions:applied"),
    }
    why = explained("migrate", paused, work("B"), step("resume", "A"), step("look"), **options)
    assert why.startswith("A sends `select step from applied` (answer: 0 rows) and is paused.")
    assert "values ('one')` (answer: 1 row), so what A saw is out of date." in why
    assert "guard" not in why


def test_a_read_that_goes_stale_while_its_call_waits_is_blamed():
    schedule = A, work("A", pause="rename"), LATER, B, work("B"), step("resume", "A"), release("A"), release("B")
    [finding] = run_schedule("broken-unfenced", *schedule).findings
    assert "B's work finds no app.db and waits for the lock on app.db.store" in finding.why
    assert "so what B saw is out of date" in finding.why


def test_a_fault_is_told_with_what_the_call_makes_of_it():
    why = explained("add_a_host", work("A"), work("B", fail="open EMFILE"))
    assert "B gets EMFILE from open on hosts, empties it" in why


def test_findings_with_one_cause_are_shown_as_the_worst_of_them(tmp_path):
    target = "broken-one-holder-per-inode"
    done = cli(tmp_path, "check", target, "--hazards", "pause", "--jobs", 1, "--schedules", 0)
    invariants = {each["invariant"] for each in summary(tmp_path)["targets"][0]["findings"]}
    assert invariants == {"one-holder", "one-holder-per-inode"}
    assert re.findall(r"(?m)^BUG  (\S+)", done.stdout) == ["one-holder"]
    assert "  Same cause: one-holder-per-inode (needs: no hazard)" in done.stdout
    assert f"FAILED  {target}  1 bug  in " in done.stdout


def test_a_finding_that_needs_two_causes_does_not_make_them_one():
    bug = read_finding(SUITE.parent / "reports/example.json")
    first, second, both, old = (replace(bug, causes=each) for each in (("x",), ("y",), ("x", "y"), ()))
    assert sorted(map(len, by_cause([both, first, second, old, old]))) == [1, 1, 1, 2]


def test_a_kill_long_after_a_pause_is_told_where_it_happens():
    schedule = acquire("A", pause="write"), B, kill("A"), *probes("B")
    [finding] = run_schedule("filelock-soft", *schedule).findings
    assert re.search(r"is paused before its next write.* A is killed\.", finding.why), finding.why
