"""Reason a lock broke and how to mend it, read from the history. Where no pattern fits, there is no advice."""

from collections.abc import Callable
from dataclasses import dataclass

from lockfuzz.oracle.checker import Case
from lockfuzz.triage.racing import is_only_a_kill
from lockfuzz.triage.story import Story


@dataclass(frozen=True)
class Advice:
    fits: Callable[[Story], object]
    why: str
    fix: str


_AS_NFS_LOCK = "take flock on a regular file that is open for writing and is never deleted, as nfs-lock does."
_AS_DURABLE_COUNTER = "write a new file, fsync it, rename it into place and fsync the folder, as durable-counter does."

# These come first, and no other advice is given under their hazards, since all the rest is about a local disk.
STORAGE_ADVICE = {
    "nolock": Advice(
        lambda s: "nfs-nolock" in s.hazards and s.was_told("nolock"),
        "with nolock, a kernel lock is granted on each machine by itself, and no error says so.",
        "mount without nolock, or make the lock with O_EXCL, link or mkdir, which the server decides.",
    ),
    "lost-in-a-partition": Advice(
        lambda s: "nfs-partition" in s.hazards and s.was_told("cut off"),
        "the server gives the lock of a machine that is cut off to a rival, and the holder gets no signal.",
        "no lock can prevent that. Have the guarded store refuse an old fencing token, as fenced-lease does.",
    ),
    "fails-for-its-own-success": Advice(
        lambda s: "nfs-resend" in s.hazards and s.stuck and s.was_told("twice", "mkdir", "link", "symlink"),
        "the request made the marker and then failed on it, so its maker takes the lock for another's.",
        "use O_EXCL, which is safe to repeat. After a failed link, see whether your file's link count is 2.",
    ),
    "folder-locked-on-nfs": Advice(
        lambda s: s.was_told("lock on a folder is local"),
        "on NFS, a lock on a folder never reaches the server, so each machine grants its own.",
        _AS_NFS_LOCK,
    ),
    "wrong-access-on-nfs": Advice(
        lambda s: s.case.code == "clean-calls" and s.was_told("LOCK_EX needs"),
        "on NFS 4, flock is a record lock, and needs a descriptor that is open for its kind of access.",
        "open the file with O_RDWR, as nfs-lock does.",
    ),
    "cached-answer": Advice(
        lambda s: s.two_holders and s.hazards <= {"nfs", "pause", "crash"} and s.was_told("from its cache"),
        "a machine answers from what it has cached, for up to a minute, and no lock on a file refreshes a name.",
        f"let the server decide: {_AS_NFS_LOCK}",
    ),
    "writes-cross-on-nfs": Advice(
        lambda s: s.loses_data and "nfs" in s.hazards and s.was_told("after another machine's"),
        "each machine writes at the size that it has cached, even with O_APPEND, so one overwrites the other.",
        f"write only under a kernel lock: {_AS_NFS_LOCK}",
    ),
    "write-not-synced": Advice(
        lambda s: s.loses_data and "write" in s.lost_writes and not s.has("rename") and not s.has("link"),
        "written data can stay in memory for half a minute, unless the file is synced.",
        "fsync the file before the work counts as done.",
    ),
    "name-before-content": Advice(
        lambda s: s.loses_data and "write" in s.lost_writes,
        "a file's name can reach the disk long before its content does.",
        _AS_DURABLE_COUNTER,
    ),
    "name-not-synced": Advice(
        lambda s: s.loses_data and s.lost_writes,
        "a change of a name is not on the disk until its folder is synced, or five seconds have passed.",
        _AS_DURABLE_COUNTER,
    ),
    "marker-outlasts-the-boot": Advice(
        lambda s: s.stuck and "power-loss" in s.hazards and not s.lock_kinds,
        "the lock's file is there after the restart, and any PID in it now belongs to another process.",
        "use a kernel lock, which no restart survives, or keep the file in /run.",
    ),
}
_OF_STORAGE = {"nfs", "nfs-nolock", "power-loss"}

ADVICE = {
    "deleted-under-holder": Advice(
        lambda s: s.two_holders and s.hazards == {"unlink"} and s.on_two_inodes,
        "the lock belongs to the file, and the path now names a different file.",
        "never delete a live lock file, or lock something that cannot be deleted.",
    ),
    "marker-deleted": Advice(
        lambda s: s.two_holders and s.hazards == {"unlink"} and not s.lock_kinds,
        "the file's existence is the lock, so deleting it frees the lock behind the holder's back.",
        "never delete a live lock file, or take a kernel lock on something that cannot be deleted.",
    ),
    "release-unlinks": Advice(
        lambda s: s.two_holders and s.hazards <= {"pause", "mixed"} and s.on_two_inodes and s.removes("release"),
        "release deletes the file, so one contender locks the deleted file while another locks a new one.",
        "leave the file in place. Or delete it before unlocking, and after locking check that the path still names it.",
    ),
    "loser-cleans-up": Advice(
        lambda s: s.two_holders and not s.hazards and s.removes_a_rivals("exit"),
        "a process that does not hold the lock deletes the holder's file as it exits.",
        "clean up only what this process has acquired.",
    ),
    "stale-marker-race": Advice(
        lambda s: (
            (s.two_holders or s.case.code == "clean-calls")
            and s.hazards in ({"crash", "pause"}, {"clock", "pause"})
            and s.removes_a_rivals("acquire")
            and not s.paused_before_writing
        ),
        "a contender judges the marker stale, and by the time it removes it, the marker is a live successor's.",
        "judge and remove the marker under a kernel lock, or use the kernel lock alone.",
    ),
    "empty-marker": Advice(
        lambda s: (
            s.two_holders
            and s.hazards <= {"pause", "clock"}
            and s.paused_before_writing
            and (s.removes_a_rivals("acquire") or s.overwrites_an_empty_marker)
        ),
        "the marker is empty between its creation and its first write, and a contender takes that for stale.",
        "write the record to a temporary file, then link that into place.",
    ),
    "check-then-create": Advice(
        lambda s: (
            s.two_holders
            and s.hazards == {"pause"}
            and not s.lock_kinds
            and not s.removes_a_rivals("acquire", "release")
            and "release" not in s.kinds
            and s.creates_what_it_missed
        ),
        "both see that there is no file, and then both create it.",
        "make the check and the creation one step: O_CREAT | O_EXCL, link or mkdir.",
    ),
    "dead-holders-marker": Advice(
        lambda s: s.stuck and s.hazards == {"crash"} and not s.lock_kinds and s.dead_workers_file_stays,
        "the holder died, and nothing removes its marker.",
        "use a kernel lock, which dies with its process.",
    ),
    "dead-writers-empty-marker": Advice(
        lambda s: (
            s.stuck
            and s.hazards == {"crash", "pause"}
            and not (s.lock_kinds or s.case.operations)
            and s.leaves_an_empty_marker
        ),
        "a contender died between creating the marker and writing it, and an empty marker is never taken for stale.",
        "write the record to a temporary file, then link that into place. Or use a kernel lock.",
    ),
    "killed-operations-marker": Advice(
        lambda s: s.stuck and s.case.operations and s.hazards == {"crash", "pause"} and s.dead_workers_file_stays,
        "an operation was killed, and nothing removes the file with which it kept the others out.",
        "use a kernel lock, such as flock, which dies with its process.",
    ),
    "recycled-pid": Advice(
        lambda s: s.stuck and "pid-reuse" in s.hazards,
        "the recorded PID is alive, but it is no longer the holder's.",
        "record the process's start time beside its PID and compare both, or use a kernel lock.",
    ),
    "fork-during-release": Advice(
        lambda s: s.stuck and s.hazards == {"fork", "pause", "thread"} and s.child_has_it,
        "one thread forks while another is releasing, so the child keeps a descriptor that it no longer knows of.",
        "release under a mutex, and have os.register_at_fork take that mutex before a fork.",
    ),
    "inherited-descriptor": Advice(
        lambda s: s.stuck and "fork" in s.hazards and s.child_has_it,
        "the child inherited the descriptor, and the lock lives as long as any copy of it.",
        "close the descriptor in the child, with os.register_at_fork.",
    ),
    "child-unlocks": Advice(
        lambda s: s.two_holders and s.hazards == {"fork"} and s.child_let_go,
        "the child inherited the lock object, and its release or exit frees the parent's lock.",
        "remember which PID acquired, and in any other process only close the descriptor.",
    ),
    "record-lock-dropped": Advice(
        lambda s: s.two_holders and s.hazards == {"same-process"} and s.lock_kinds == {"POSIX"} and "peek" in s.kinds,
        "closing any descriptor of a file drops all of the process's record locks (fcntl, lockf) on it.",
        "use flock or an open file description lock (F_OFD_SETLK).",
    ),
    "relative-path": Advice(
        lambda s: s.stuck and s.hazards == {"alias", "same-process"} and "chdir" in s.kinds,
        "the relative path is resolved again at release, from another directory.",
        "make the path absolute once, when the lock is made.",
    ),
    "unresolved-symlink": Advice(
        lambda s: (
            s.two_holders
            and s.hazards == {"alias"}
            and any(e.action.alias == "symlink" for e in s.case.history)
            and len({file.name for file in s.case.history[-1].files if not file.name.startswith("~")}) > 1
        ),
        "the lock file's name comes from the path as given, so two names for one resource get two locks.",
        "resolve the path with os.path.realpath first.",
    ),
    "uncounted-nesting": Advice(
        lambda s: s.two_holders and s.hazards == {"reenter"} and s.kinds.count("release") == 1,
        "the nested acquire succeeds but is not counted, so the first release frees the lock.",
        "count nested holds and unlock at zero, or refuse a nested acquire.",
    ),
    "threads-share-count": Advice(
        lambda s: s.two_holders and s.hazards == {"thread"} and len({e.action.worker for e in s.case.history}) == 1,
        "the lock object does not know which thread holds it, so a second thread passes for the holder.",
        'keep the hold for each thread, or declare holder_is = "process" if that is meant.',
    ),
    "shared-lock": Advice(
        lambda s: (
            s.case.code.startswith("one-holder")
            and not s.hazards
            and s.has("flock", "LOCK_SH")
            and not s.has("flock", "LOCK_EX")
        ),
        "the lock is taken with LOCK_SH, which any number of processes can have at once.",
        "use LOCK_EX.",
    ),
    "expired-holder-releases": Advice(
        lambda s: s.two_holders and s.hazards == {"clock"} and s.removes_a_rivals("release"),
        "a holder whose lease ran out removes its successor's marker on release.",
        "write a token into the marker, and under a kernel lock remove only one's own.",
    ),
    "pid-of-another-namespace": Advice(
        lambda s: s.two_holders and s.hazards == {"container"},
        "a PID means nothing in another container: the holder looks dead there, or looks like the contender itself.",
        "use a kernel lock on a file in the shared volume, which needs no PID.",
    ),
    "waits-for-another-host": Advice(
        lambda s: s.stuck and {"container", "crash"} <= s.hazards,
        "the dead holder's record has another host name, or a PID that is alive here, so it is never taken for stale.",
        "use a kernel lock, which dies with its process, or let the record run out.",
    ),
    "eperm-means-alive": Advice(
        lambda s: s.two_holders and "other-user" in s.kinds,
        "the probe of another user's process fails with EPERM, and that is taken to mean that it is dead.",
        "take only ESRCH to mean dead.",
    ),
    "zombie-holder": Advice(
        lambda s: s.stuck and "zombie" in s.kinds,
        "a dead process answers to its PID until its parent has reaped it.",
        "use a kernel lock, or take the state Z in /proc/PID/stat to mean dead.",
    ),
    "cancelled-but-goes-on": Advice(
        lambda s: s.stuck and s.met("cancel", "acquire"),
        "the acquire is cancelled, but what it had set going still wins the lock, for nobody.",
        "shield the attempt. When cancelled, wait for it, and release what it has won.",
    ),
    "no-clean-up-when-cut-short": Advice(
        lambda s: s.stuck and (s.met("interrupt", "acquire") or s.fails_to_start_a_thread),
        "the acquire is cut short after it has won, and does not give the lock back.",
        "undo it on every exception: catch BaseException, release, and raise again.",
    ),
    "release-cannot-be-repeated": Advice(
        lambda s: s.stuck and any(s.met(fault, "release") for fault in ("interrupt", "cancel", "lost-request")),
        "release forgets the lock before it has freed it, so a second try has nothing to free.",
        "forget the token or the descriptor only after the release has succeeded.",
    ),
    "threads-race-in-python": Advice(
        lambda s: "preempt" in s.hazards,
        "two threads read and change the lock object's own state, with no mutex around both steps.",
        "hold a threading.Lock for as long as the count and the lock disagree.",
    ),
    "fallback-clears-a-marker": Advice(
        lambda s: s.two_holders and "no-locks" in s.kinds,
        "where the file system has no locks, the fallback lets a second process in.",
        "pass the error on, or fall back to a marker that only its own maker removes.",
    ),
    "locks-of-two-kinds": Advice(
        lambda s: s.two_holders and s.hazards == {"mixed"},
        "the two locks do not see each other: they use different files, or different kinds of kernel lock.",
        "have the new version take the old lock too, until no old process is left.",
    ),
    "one-file-for-all": Advice(
        lambda s: s.case.code == "independent" and s.resources_share_a_file,
        "both resources use the same lock file.",
        "make the lock file's name from the resource's whole name.",
    ),
    "readers-exclude": Advice(
        lambda s: s.case.code == "readers-share" and not s.has("flock", "LOCK_SH") and s.has("flock", "LOCK_EX"),
        "a reader takes the exclusive kernel lock, and keeps it while it holds.",
        "let a reader take LOCK_SH.",
    ),
    "reads-an-empty-record": Advice(
        lambda s: (
            s.case.code == "clean-calls"
            and s.hazards == {"pause"}
            and s.paused_before_writing
            and s.reads_an_empty_file
        ),
        "the record is empty until its holder has written it, and a contender that reads it then raises.",
        "take a record that cannot be parsed to mean that the holder is unknown.",
    ),
    "loser-signs": Advice(
        lambda s: s.case.code == "names-holder" and s.loser_writes,
        "a contender writes its own PID before it knows that it has won.",
        "write the record only after winning the lock.",
    ),
    "left-open": Advice(
        lambda s: s.case.code == "no-leak" and s.opens_more_than_it_closes and "release" not in s.kinds,
        "a call that does not get the lock leaves its file open.",
        "close the descriptor on every way out but success.",
    ),
    "never-looks": Advice(
        lambda s: s.case.code == "knows-loss" and not s.case.history[-1].syscalls,
        "held() answers from memory, and does not look at the lock.",
        "have it check that the lock still has this holder's token, or that its session still answers.",
    ),
    "writes-after-its-lease": Advice(
        lambda s: s.loses_data and "clock" in s.hazards,
        "a holder's lease runs out before it writes, and nothing stops that write. No check of the lease can.",
        "give each holder a higher fencing token, and have the store refuse an older one, as fenced-lease does.",
    ),
    "heartbeat-ends": Advice(
        lambda s: s.two_holders and "clock" in s.hazards and s.background_was_failed,
        "one error ends the renewals, and the holder goes on as if it still had its lease.",
        "catch the error inside the renewing loop, and try again well before the lease ends.",
    ),
    "dead-renewer-lingers": Advice(
        lambda s: s.case.code == "clean-calls" and "beat" in s.kinds and s.kinds[-2:] == ["release", "acquire"],
        "the renewing thread has ended by itself, and release leaves what the next acquire trips over.",
        "have release forget the thread, whether or not it is still alive.",
    ),
    "removed-twice": Advice(
        lambda s: s.case.code == "clean-calls" and s.hazards == {"pause"} and s.misses_what_it_removes,
        "release deletes a file that another process has deleted first.",
        "leave the file in place, or delete it only while holding the lock on that very file.",
    ),
    "gap-in-renewal": Advice(
        lambda s: s.two_holders and s.hazards == {"clock", "pause"} and s.removes("beat"),
        "a renewal removes the marker before it makes the new one, and a contender gets in between.",
        "renew in one step: rename a new marker over the old, or change only its time.",
    ),
    "trusts-wall-clocks": Advice(
        lambda s: s.two_holders and s.hazards == {"clock-skew"},
        "one process's wall clock sets the end of the lease, and another's judges it.",
        "use one clock: the server's, or on one host the monotonic clock.",
    ),
    "expiry-comes-later": Advice(
        lambda s: s.stuck and s.hazards == {"crash", "pause"} and s.paused_before_sending("EXPIRE", "PEXPIRE"),
        "the key is set by one command and given its expiry by another, so a death between them leaves it for ever.",
        "do both in one: SET key token NX PX milliseconds.",
    ),
    "deletes-a-successors-key": Advice(
        lambda s: s.two_holders and "clock" in s.hazards and s.sends("release", "DEL", "UNLINK", "DELETE"),
        "a holder whose lease ran out deletes what is now its successor's.",
        "compare the token and delete in one step: in a script, or in the WHERE of one statement.",
    ),
    "asks-then-takes": Advice(
        lambda s: s.two_holders and s.hazards == {"pause"} and s.paused_before_sending("SET", "UPDATE", "INSERT"),
        "both are told that the lock is free, and then both take it.",
        "make taking it conditional, and heed the answer: SET with NX, or UPDATE with the condition in its WHERE.",
    ),
    "locked-file-replaced": Advice(
        lambda s: (s.loses_data or s.two_holders) and s.hazards <= {"pause"} and s.replaces_what_it_locks,
        "the lock is on a file that is then replaced, so one process locks the old file and another the new.",
        "lock a separate file that is never replaced.",
    ),
    "unlock-before-flush": Advice(
        lambda s: s.loses_data and s.hazards <= {"pause", "crash"} and s.writes_after_unlocking,
        "the lock is given up while the new data is still in a buffer, so the next holder reads the old.",
        "flush or close the data file before unlocking.",
    ),
    "truncate-in-place": Advice(
        lambda s: s.loses_data and s.hazards & {"crash", "errno"} and s.leaves_a_file_empty,
        "the file is emptied and then written, and a death or an error in between loses what it held.",
        "write a new file, and rename it over the old one.",
    ),
    "read-half-written": Advice(
        lambda s: s.loses_data and s.hazards <= {"pause", "crash"} and s.reads_what_is_unfinished,
        "a file gets its name before it has its content, and another process takes it for finished.",
        "write a temporary file in the same folder, and then rename it into place.",
    ),
    "killed-halfway": Advice(
        lambda s: s.case.code == "serializable" and s.hazards == {"crash", "pause"} and is_only_a_kill(s.case.history),
        "an operation is killed with half of its changes made, and running it again does not put that right.",
        "make the changes in one step, such as one rename or transaction. If a kill is no concern, pass"
        " --no-promise crash.",
    ),
    "no-lock": Advice(
        lambda s: s.loses_data and s.hazards == {"pause"} and s.takes_no_lock,
        "nothing keeps a second process out between reading the data and writing it back.",
        "hold a lock, such as flock on a separate file, from before the read until after the write.",
    ),
}


def explain(case: Case) -> tuple[str, str]:
    story, table = Story(case), ADVICE if case.hazards.isdisjoint(_OF_STORAGE) else STORAGE_ADVICE
    return next(((advice.why, advice.fix) for advice in table.values() if advice.fits(story)), ("", ""))
