"""Suggests a fix for the few shapes of slice that leave no doubt about it."""

from collections.abc import Iterator

from lockfuzz.data.exchange import NO_REQUEST
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.triage.why.accesses import OUTSIDE
from lockfuzz.triage.why.slicing import Slice
from lockfuzz.triage.why.windows import Window

KEEP_THE_FILE = (
    "never delete or replace the lock file. If you must, do so only while holding the lock, and have each acquire"
    " check, once it has the lock, that the path still names the file that it locked."
)
PROTECT_THE_FILE = "keep other programs from deleting the lock's file, or lock a folder that cannot be deleted."
CREATE_EXCLUSIVELY = "make the check and the creation one step, with O_CREAT | O_EXCL, link or mkdir."
GUARD_THE_REMOVAL = (
    "check and remove the file under a kernel lock (flock) that is also held whenever the file is created."
    " Or use the kernel lock alone."
)
COMPARE_AND_DELETE = "compare the token and delete in one step: in a script, or in the WHERE of one statement."
LINK_A_WHOLE_RECORD = "write the record to a temporary file and link that into place, so that it is never seen empty."
RENAME_INTO_PLACE = "write a temporary file in the same folder, and then rename it into place."
ONE_STEP = (
    "make the changes in one step, such as one rename or one transaction. If a kill is no concern, pass"
    " --no-promise crash."
)
UNLOCK_LAST = "finish the write, and flush or close the file, before unlocking."
RECORD_THE_START_TIME = "record the process's start time beside its PID and compare both, or use a kernel lock."
KNOW_A_ZOMBIE = "use a kernel lock, or take the state Z in /proc/PID/stat to mean dead."
ONLY_ESRCH_IS_DEAD = "take only ESRCH to mean that the process is dead."
NO_PID_ACROSS_MACHINES = "use a kernel lock on a shared file, which needs no PID or host name."
ONE_CLOCK = "let one clock decide when a lease ends: the server's, or on one host the monotonic clock."
UNLOCK_IN_OWN_PROCESS = (
    "remember which PID acquired, and have a release in any other process only close its descriptor."
)
NO_RECORD_LOCKS = "use flock or an open file description lock (F_OFD_SETLK), which other descriptors cannot drop."
SYNC_AND_RENAME = "write a new file, fsync it, rename it into place and fsync the folder, as durable-counter does."

_BY_A_KILL = "serializable", frozenset(("crash", "pause"))


def fix_for(kept: Slice) -> str:
    """With several pauses, it is not certain which race is the one to mend."""
    if len(kept.windows) > 1:
        return ""
    offers = _for_a_window(kept, kept.windows[0]) if kept.windows else _for_a_hazard(kept)
    return next((fix for fix, applies in offers if applies), "")


def _for_a_window(kept: Slice, window: Window) -> Iterator[tuple[str, object]]:
    opens = window.opens
    overlaps, is_a_write = INVARIANTS[kept.case.code].is_overlap, window.point.syscall == "write"
    if window.is_fatal and kept.case.key == _BY_A_KILL and not (opens and opens.syscall.request.empties):
        yield ONE_STEP, opens
    if not opens or opens.database:
        return
    spoiler, act = kept.spoilers.get(opens), kept.acts.get(opens)
    if spoiler and act and act.things & opens.things:
        yield KEEP_THE_FILE, act.asks_for_a_lock and spoiler.removes
        removes_it = act.removes and act.syscall.file == opens.name
        yield GUARD_THE_REMOVAL, overlaps and removes_it and (spoiler.creates or spoiler.destination)
        yield COMPARE_AND_DELETE, overlaps and act.syscall.file in ("DEL", "UNLINK", "DELETE")
        overwrites = act.changes and act.name == opens.name and not act.syscall.request.insists_on_creating
        takes_over = any(each.syscall.name == "read" for each in kept.accesses)  # That would still race.
        yield CREATE_EXCLUSIVELY, overlaps and opens.syscall.error == "ENOENT" and overwrites and not takes_over
    elif is_a_write and not window.is_stale:
        request = opens.syscall.request if window.point.file == opens.syscall.file else NO_REQUEST
        yield UNLOCK_LAST, opens.is_on_a_lock and not opens.asks_for_a_lock
        yield LINK_A_WHOLE_RECORD, overlaps and request.insists_on_creating
        yield RENAME_INTO_PLACE, window.is_fatal and window.call.kind == "work" and request.empties


def _for_a_hazard(kept: Slice) -> Iterator[tuple[str, object]]:
    hazards, accesses, overlaps = kept.case.hazards, kept.accesses, INVARIANTS[kept.case.code].is_overlap
    probes = {each.syscall.error for each in accesses if each.is_a_probe}
    unlockers = {each.call.worker for each in accesses if each.syscall.request.unlocks}
    steps = {each.kind for each in kept.case.schedule}
    yield PROTECT_THE_FILE, overlaps and any(each.call.kind == OUTSIDE and each.removes for each in accesses)
    yield ONLY_ESRCH_IS_DEAD, overlaps and "EPERM" in probes
    yield NO_PID_ACROSS_MACHINES, overlaps and hazards == {"container"} and probes - {""}
    yield KNOW_A_ZOMBIE, "zombie" in steps and "" in probes
    yield RECORD_THE_START_TIME, "pid-reuse" in hazards and "" in probes
    yield ONE_CLOCK, overlaps and hazards == {"clock-skew"}
    yield UNLOCK_IN_OWN_PROCESS, overlaps and unlockers & kept.log.parents.keys()
    yield NO_RECORD_LOCKS, overlaps and "peek" in steps and any(each.syscall.request.span for each in accesses)
    yield SYNC_AND_RENAME, kept.case.code == "guarded-data" and any(each.lost_writes for each in kept.case.history)
