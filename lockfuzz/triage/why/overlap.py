"""Explains how a second worker got a lock that was held, when no race let it in."""

from lockfuzz.data.history import KernelLock
from lockfuzz.data.words import duration
from lockfuzz.oracle.invariants.exclusion import significant_locks
from lockfuzz.triage.why import fixes
from lockfuzz.triage.why.accesses import BETWEEN_CALLS, OUTSIDE, Access, AccessLog, TracedCall, last
from lockfuzz.triage.why.explanation import Explanation, combined
from lockfuzz.triage.why.phrases import (
    actor,
    actor_in_context,
    call_name,
    does,
    does_all,
    ending,
    file_name,
    ignored_answer,
    sentence,
    time_passes,
)

_KINDS_OF_LOCK = {"FLOCK": "flock", "POSIX": "fcntl or lockf", "OFDLCK": "fcntl"}


def explain(log: AccessLog) -> Explanation:
    """Explains how a second worker acquired the lock while an earlier holder still held it."""
    # One step can give both locked resources a new holder. So the wrongly admitted worker is the last holder that
    # shares its resource with another holder.
    resources = [each.action.resource for each in log.holders]
    resource = next(each for each in reversed(resources) if resources.count(each) > 1)
    *rivals, newcomer = (each for each in log.holders if each.action.resource == resource)
    holder = next((each for each in rivals if not each.action.shared), rivals[0])
    if not newcomer.accesses:
        text = f"{call_name(newcomer)} makes no system call, so it succeeds on what the process has in memory"
        is_a_thread = newcomer.worker == holder.worker and newcomer.action.thread != holder.action.thread
        return Explanation(sentence(text), fix=fixes.HOLD_FOR_EACH_THREAD if is_a_thread else "")
    if taken := _kernel_lock_of(log, holder):
        return _despite_a_kernel_lock(log, taken, newcomer)
    # Another thread may have ended the holder's kernel lock before the holder's acquire had even returned.
    taken = last([each for each in holder.accesses if each.takes_a_lock and not _is_given_up(each)])
    second = _kernel_lock_of(log, newcomer)
    if taken and second and _loss_of(log, taken, second):
        return _despite_a_kernel_lock(log, taken, newcomer)
    return _after_a_failed_conversion(log, holder, newcomer) or _despite_a_record(log, holder, newcomer)


def _after_a_failed_conversion(log: AccessLog, holder: TracedCall, newcomer: TracedCall) -> Explanation | None:
    """Explains a holder that lost its flock when it tried to change it between shared and exclusive, and failed."""
    flocks = [each for each in holder.accesses if each.syscall.name == "flock"][-2:]
    if len(flocks) < 2 or not flocks[0].is_ok or flocks[1].is_ok or _is_given_up(flocks[0]) or flocks[0].unlocks:
        return None
    if not flocks[0].concerns(flocks[1]) or not (second := _kernel_lock_of(log, newcomer)):
        return None
    text = (
        f"{actor(holder)} {does(flocks[0])}, and then fails to change the mode of that flock. Linux drops the old lock"
        f" before it tries the new one, so {actor(holder)} holds with no kernel lock. {actor(newcomer)} {does(second)}"
    )
    return Explanation(sentence(text), [*flocks, second])


def _kernel_lock_of(log: AccessLog, acquire: TracedCall) -> Access | None:
    """Returns the access that took the kernel lock which an acquire still had when it returned, if it had one."""
    inodes = {lock.inode for lock in significant_locks(log.event(acquire.last_step)) if lock.worker == acquire.worker}
    own = [each for each in log.accesses if each.call.worker == acquire.worker and each.step <= acquire.last_step]
    taken = [each for each in own if each.takes_a_lock]
    # The kernel's table of locks does not list NFS locks. So on NFS, use the last lock that the acquire took and did
    # not unlock or close.
    if log.surprises and not inodes:
        inodes = {each.syscall.inode for each in taken if each.call is acquire and not _is_given_up(each)}
    return last([each for each in taken if each.syscall.inode in inodes])


def _is_given_up(taken: Access) -> bool:
    later = (each for each in taken.call.accesses if each.order > taken.order and each.concerns(taken))
    return any(each.unlocks or each.syscall.name == "close" for each in later)


def _locks_like(log: AccessLog, taken: Access, step: int) -> list[KernelLock]:
    """Returns the kernel locks that the worker which made `taken` has on the same file after a step."""
    key = taken.call.worker, taken.syscall.inode
    return [lock for lock in log.event(step).locks if (lock.worker, lock.inode) == key]


def _despite_a_kernel_lock(log: AccessLog, first: Access, newcomer: TracedCall) -> Explanation:
    holder, name = actor(first.call), file_name(first)
    opening = sentence(f"{holder} {does(first)}")
    second = _kernel_lock_of(log, newcomer)
    if not second or second is first:
        attempt = last([each for each in newcomer.accesses if each.asks_for_a_lock])
        did = "succeeds without taking any kernel lock"
        if attempt:
            outcome = "but no longer has that kernel lock when it succeeds" if attempt.is_ok else "and still succeeds"
            did = f"{does(attempt)}, {outcome}"
        return Explanation(f"{opening} {sentence(f'{call_name(newcomer)} {did}')}", [first, attempt])
    rival = actor(newcomer)
    if second.syscall.inode != first.syscall.inode:
        return _on_another_file(log, first, second)
    if loss := _loss_of(log, first, second):
        state = "is still in its acquire" if loss.step < first.call.last_step else "still holds"
        text = sentence(f"{call_name(loss.call)} {does(loss)}, which ends that kernel lock while {holder} {state}")
        then = sentence(f"{rival} then {does(second)}")
        return Explanation(f"{opening} {text} {then}", [first, loss, second], _fix_for_a_loss(log, first, loss))
    locks = [lock for each in (first, second) for lock in _locks_like(log, each, len(log.history))[:1]]
    text, fix = sentence(f"{rival} also {does(second)}"), ""
    if log.surprises or len(locks) < 2:
        pass
    elif (locks[0].kind == "FLOCK") != (locks[1].kind == "FLOCK"):
        kinds = [_KINDS_OF_LOCK[lock.kind] for lock in locks]
        opening = sentence(f"{holder} locks {name} with {kinds[0]}, and {rival} locks it with {kinds[1]}")
        text, fix = "Linux keeps these two kinds of lock apart, so neither sees the other.", fixes.TAKE_BOTH_LOCKS
    elif log.traits.capacity == 1 and all("READ" in lock.extent for lock in locks):
        text, fix = (
            f"{text} Both locks are shared ones, which any number of processes can have.",
            fixes.LOCK_EXCLUSIVELY,
        )
    elif first.call.worker == second.call.worker:
        text += " The kernel grants that, because the lock already belongs to this process."
    return Explanation(f"{opening} {text}", [first, second], fix)


def _on_another_file(log: AccessLog, first: Access, second: Access) -> Explanation:
    holder, rival = actor(first.call), actor(second.call)
    earlier = log.accesses[: second.order]
    removal = last([each for each in earlier if each.removes and each.concerns(first) and each.names & second.names])
    if removal:
        text = (
            f"{holder} {does(first)}, and {call_name(removal.call)} {does(removal)}. A kernel lock belongs to the file"
            f" and not to its name, so {rival} gets a lock of its own on the new file at that path"
        )
        fix = _fix_for_an_undoing(log, removal)
        return Explanation(sentence(text), [first, removal, second], fix)
    text = f"{holder} {does(first)}, and {rival} {does(second)}, which is a different file"
    return Explanation(sentence(text), [first, second], _fix_for_two_files(log))


def _fix_for_two_files(log: AccessLog) -> str:
    if "mixed" in log.hazards:
        return fixes.TAKE_BOTH_LOCKS
    return fixes.RESOLVE_THE_PATH if any(each.action.alias == "symlink" for each in log.holders) else ""


def _loss_of(log: AccessLog, first: Access, second: Access) -> Access | None:
    """Returns the unlock or close that ended the kernel lock taken by `first` before `second` took one, or None."""
    steps = range(first.step + 1, second.step + 1)
    gone = next((step for step in steps if _locks_like(log, first, step - 1) and not _locks_like(log, first, step)), 0)
    candidates = [each for each in log.accesses[: second.order] if each.step == gone and each.concerns(first)]
    return next((each for each in candidates if each.unlocks or each.syscall.name == "close"), None)


def _fix_for_a_loss(log: AccessLog, first: Access, loss: Access) -> str:
    if loss.call.parent == first.call.worker:
        return fixes.UNLOCK_IN_OWN_PROCESS
    if loss.syscall.name == "close" and first.syscall.name == "fcntl" and loss.call.kind != "release":
        return fixes.NO_RECORD_LOCKS
    return fixes.COUNT_NESTED_HOLDS if log.hazards == {"reenter"} and loss.call.kind == "release" else ""


def _despite_a_record(log: AccessLog, holder: TracedCall, newcomer: TracedCall) -> Explanation:
    """Explains two holders of a lock that is held by writing a file, key or row, and not by a kernel lock."""
    record = _record_of(log, holder, newcomer)
    related = [each for each in newcomer.accesses if record and each.concerns(record) and log.is_shared(each)]
    winning, probe = _winning(log, newcomer, related or newcomer.accesses)
    winning = combined([winning, Explanation(ignored_answer(log, newcomer))])
    if not record:
        return combined(
            [
                Explanation(sentence(f"{call_name(holder)} ends without keeping a kernel lock or writing anything")),
                winning,
            ]
        )
    writing = Explanation(sentence(f"{actor_in_context(log, record.call)} {does(record)}"), [record])
    if not related:
        ignoring = sentence(f"{actor(newcomer)} never looks at that")
        return combined([writing, Explanation(ignoring, fix=_fix_for_two_files(log)), winning])
    between = log.shared_changes(log.accesses[record.order + 1 : related[0].order])
    undoings = [each for each in between if each.call is not newcomer and each.concerns(record)]
    undoing = next((each for each in undoings if each.removes), last(undoings))
    if undoing:
        text = sentence(f"while {actor(holder)} still holds, {call_name(undoing.call)} {does(undoing)}")
        middle = Explanation(text, [undoing])
    else:
        middle = _idle_time(log, holder, record, newcomer)
    fix = _fix_for_an_undoing(log, undoing) if undoing else _fix_for_a_misread_record(log, probe)
    return combined([writing, middle, winning, Explanation(fix=fix)])


def _record_of(log: AccessLog, holder: TracedCall, newcomer: TracedCall) -> Access | None:
    """Returns the holder's latest write or renewal, preferring one that the newcomer came across."""
    renewals = [each for each in log.calls if each.worker == holder.worker and each.kind in ("beat", BETWEEN_CALLS)]
    calls = [holder, *(each for each in renewals if each.step > holder.step)]
    written = [each for call in calls for each in log.shared_changes(call.accesses) if not each.syscall.injected]
    return last([each for each in written if any(map(each.concerns, newcomer.accesses))]) or last(written)


def _winning(log: AccessLog, newcomer: TracedCall, related: list[Access]) -> tuple[Explanation, Access | None]:
    """Describes how the second holder got the lock, using its system calls or requests in `related`.

    Also returns its last check of whether a PID is alive, if it made one.
    """
    changes = log.shared_changes(related)
    look = last([each for each in related if each.looks and (not changes or each.order < changes[0].order)])
    probe = last([each for each in newcomer.accesses if each.is_a_probe])
    error = next((each for each in newcomer.accesses if each.syscall.injected), None)
    removal = next((each for each in changes if each.removes), None)
    claim = last(changes or log.shared_changes(newcomer.accesses))
    cited = list(dict.fromkeys([error, look, probe, removal, claim]))
    did = does_all(cited) or does(related[-1])
    return Explanation(sentence(f"{actor_in_context(log, newcomer)} {did}, and its acquire succeeds"), cited), probe


def _idle_time(log: AccessLog, holder: TracedCall, record: Access, newcomer: TracedCall) -> Explanation:
    """Says how long the holder left its lock file or key unrenewed before the second holder began to acquire.

    The explanation is empty if less than a second passed.
    """
    seconds, lease = log.event(max(1, newcomer.step - 1)).time - record.syscall.time, log.traits.lease_seconds
    if not time_passes(seconds):
        is_about_time = lease and log.hazards & {"clock", "clock-skew"}
        return Explanation(f"Its lease of {duration(lease)} has only just begun." if is_about_time else "")
    own = [each for each in log.accesses[record.order :] if each.call.worker == holder.worker]
    error = next((each for each in own if each.syscall.injected and each.call.kind == "beat"), None)
    if error and own[-1].call is error.call:
        since = duration(seconds - (error.syscall.time - record.syscall.time))
        text = f"{actor(error.call)} {does(error)}, and never tries to renew again in the next {since}"
        return Explanation(sentence(text), [error], fixes.KEEP_RENEWING)
    if not log.traits.renews:
        shortfall = f", which is less than the declared lease of {duration(lease)}" * (seconds < lease)
        return Explanation(sentence(f"then {time_passes(seconds)}{shortfall}"))
    text = f"the lock is meant to renew itself, but {time_passes(seconds)} with no renewal"
    calls = [each for each in log.calls if each.worker == holder.worker and each.reply and each.kind != "beat"]
    if later := [each for each in calls if holder.step < each.step < newcomer.step]:
        text += f". No renewal comes after {call_name(later[-1])} {ending(later[-1])}"
    elif any(each.kind == "release" and each.step < holder.step for each in calls):
        text += f". {holder.worker} has held and released the lock before, with the same lock object"
    return Explanation(sentence(text))


def _fix_for_an_undoing(log: AccessLog, undoing: Access) -> str:
    """Returns the fix for a holder's file or key that someone else has deleted or overwritten."""
    call = undoing.call
    if call.kind == OUTSIDE:
        return fixes.PROTECT_THE_FILE if undoing.removes else ""
    if call.parent:
        return fixes.UNLOCK_IN_OWN_PROCESS
    if call.action.kind == "exit":
        return fixes.CLEAN_UP_ONLY_IF_HELD
    if call.kind != "release" or call.is_a_retry:
        return ""
    if "clock" in log.hazards:
        return fixes.COMPARE_AND_DELETE if undoing.is_a_request or undoing.database else fixes.REMOVE_ONLY_ONES_OWN
    return fixes.COUNT_NESTED_HOLDS if log.hazards == {"reenter"} else ""


def _fix_for_a_misread_record(log: AccessLog, probe: Access | None) -> str:
    """Returns the fix for a newcomer that got in although the holder's file or key was untouched."""
    if probe and probe.syscall.error == "EPERM":
        return fixes.ONLY_ESRCH_IS_DEAD
    if log.hazards == {"container"} or (probe and not probe.is_ok and log.hazards == {"nfs"}):
        return fixes.NO_PID_ACROSS_MACHINES
    if log.hazards == {"clock-skew"}:
        return fixes.ONE_CLOCK
    return fixes.PASS_THE_ERROR_ON if log.has_step("no-locks") else ""
