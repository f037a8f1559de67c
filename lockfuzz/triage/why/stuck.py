"""Explains a lock that cannot be had, by saying who or what keeps it.

The contender's last try shows what is in its way: a kernel lock that it is refused, or a file or key that it finds.
The history then shows who left that behind, and what became of that worker.
"""

import re

from lockfuzz.data.history import BODY_RAISES, CANCEL, POWER_LOSS
from lockfuzz.data.words import joined
from lockfuzz.triage.why import fixes
from lockfuzz.triage.why.accesses import OUTSIDE, Access, AccessLog, TracedCall, is_change_to, last
from lockfuzz.triage.why.explanation import Explanation
from lockfuzz.triage.why.phrases import (
    actor,
    actor_in_context,
    call_name,
    does,
    does_all,
    ending,
    file_name,
    sentence,
    series,
)

_REFUSALS = ("EAGAIN", "EACCES", "EADDRINUSE", "waits")
_MAY_SET_AN_EXPIRY = re.compile(r"(?i)\b(EX|PX|EXAT|PXAT|P?EXPIRE(AT)?|P?SETEX|EVAL(SHA)?|FCALL)\b")


def explain(log: AccessLog) -> Explanation:
    action = log.history[-1].action
    contender = log.latest_call(action.worker, action.thread)
    if not contender:
        return Explanation()
    attempt = last([each for each in contender.accesses if each.asks_for_a_lock])
    if attempt and attempt.syscall.error in _REFUSALS and (found := _kept_by_a_kernel_lock(log, attempt)):
        return found
    if found := _kept_by_a_record(log, contender):
        return found
    if not contender.accesses:
        return Explanation(sentence(f"{call_name(contender)} makes no system call, so its own process keeps it out"))
    failure = last([each for each in contender.accesses if not each.is_ok]) or contender.accesses[-1]
    text = f"{actor(contender)} {does(failure)}, and gets no further"
    return Explanation(sentence(text), [failure])


def _kept_by_a_kernel_lock(log: AccessLog, refusal: Access) -> Explanation | None:
    def is_the_same_lock(other: Access) -> bool:
        return other.concerns(refusal) or (other.syscall.name == "bind" and file_name(other) == file_name(refusal))

    earlier = [each for each in log.accesses[: refusal.order] if each.call is not refusal.call]
    taken = last([each for each in earlier if each.takes_a_lock and is_the_same_lock(each)])
    if not taken:
        return None
    worker, name, cited = taken.call.worker, file_name(taken), [taken, refusal]
    owners = {lock.worker for lock in log.history[-1].locks if lock.inode == refusal.syscall.inode}
    if any(holder.worker == worker for holder in log.holders):
        return _kept_by_a_holder(log, taken, refusal)
    fate, more = _fate(log, taken)
    if child := next((each for each in sorted(owners) if log.parent_of(each) == worker), ""):
        text = (
            f"{worker}'s forked child {child} keeps the kernel lock on {name}. {worker} locks the file{fate}, but the"
            " child has inherited the descriptor, and the lock lasts as long as any copy of it"
        )
        fix = fixes.HOLD_OFF_FORKS if "pause" in log.hazards else fixes.CLOSE_IN_THE_CHILD
    elif log.death_after(taken):
        text = (
            f"an orphan keeps the kernel lock on {name}. {worker} locks the file{fate}, but a process that it started"
            " lives on with the descriptor"
        )
        fix = fixes.KEEP_IT_FROM_THE_CHILD
    elif cancel := _cancelled_before(log, taken):
        text = (
            f"{worker} is alive and keeps the kernel lock on {name}. Its acquire {does(cancel)}, but a thread or task"
            " that the acquire had started goes on and locks the file, for nobody"
        )
        fix, more = fixes.SHIELD_THE_ATTEMPT, [cancel]
    else:
        text = f"{worker} is alive and keeps the kernel lock on {name}. It locks the file{fate}"
        text, fix = f"{text} without giving that lock up", _fix_for_a_living_keeper(log, taken)
    return Explanation(sentence(text), [*cited, *more], fix)


def _cancelled_before(log: AccessLog, taken: Access) -> Access | None:
    """Returns the point at which an acquire was cancelled, if its kernel lock was taken only after that."""
    call = log.lock_call_of(taken)
    cancels = [each for each in call.accesses if each.syscall.fault == CANCEL and each.order <= taken.order]
    return last(cancels) if call.kind == "acquire" else None


def _kept_by_a_holder(log: AccessLog, taken: Access, refusal: Access) -> Explanation:
    """Explains why a holder's kernel lock wrongly keeps out a second reader, or a contender for another resource."""
    holder, name = actor(taken.call), file_name(taken)
    if log.case.code == "independent":
        text, fix = f"both resources use {name}, which {holder} has locked", fixes.A_FILE_FOR_EACH
    elif taken.syscall.request.is_exclusive:
        text, fix = f"the reader {holder} takes an exclusive lock on {name}, and keeps it", fixes.LET_READERS_SHARE
    else:
        text, fix = (
            f"the reader {holder} has a shared lock on {name}, but the next reader asks for an exclusive one",
            "",
        )
    return Explanation(sentence(text), [taken, refusal], fix)


def _kept_by_a_record(log: AccessLog, contender: TracedCall) -> Explanation | None:
    """Explains a refusal by the file or key that the refused worker finds, and says who wrote it.

    Only writes from before the schedule's closing attempts to acquire count, and writes by a dead worker's child.
    """
    is_a_try = [event.action.kind in ("probe", "wait") for event in log.history]
    first_try = min(contender.step, len(is_a_try) - [*is_a_try[::-1], False].index(False) + 1)
    looks = [each for each in contender.accesses if each.looks and each.syscall.error != "ENOENT"]
    written = [
        each
        for each in log.accesses
        if (each.call.step < first_try or each.call.is_an_orphans) and each.call is not contender
        if any(is_change_to(each, look) for look in looks) and _is_still_there(log, each)
        if log.is_shared(each) or any(each.syscall.file == look.syscall.file for look in looks)
    ]
    # Skip the requests of a release. The key is still there, so they were lost or refused and did not write it.
    record = last([each for each in written if not (each.is_a_request and each.call.kind == "release")])
    if not record:
        return None
    related = [each for each in looks if each.concerns(record)]
    look = next((each for each in related if each.syscall.name in ("read", "readlink")), related[0])
    probe = last([each for each in contender.accesses if each.is_a_probe])
    fate, more = _fate(log, record)
    story = sentence(f"{actor_in_context(log, record.call)} {does(record)}{fate}")
    outcome = "gives up" if contender.reply else "keeps waiting"
    finding = sentence(f"{actor_in_context(log, contender)} {does_all([look, probe])}, and {outcome}")
    text = joined(" ", (sentence(_keeper(log, record)), story, finding, _about_the_pid(log, probe)))
    return Explanation(text, [record, *more, look, probe], _fix_for_a_record(log, record, look, probe))


def _is_still_there(log: AccessLog, change: Access) -> bool:
    inodes = {file.inode for file in log.history[-1].files}
    return change.is_a_request or change.call.kind == OUTSIDE or change.syscall.inode in inodes


def _keeper(log: AccessLog, record: Access) -> str:
    """Says in one clause what keeps the lock."""
    worker = record.call.worker
    thing = record.syscall.subject or ("data in the server" if record.is_a_request else file_name(record))
    if record.call.is_an_orphans:
        return f"a living orphan keeps the lock: {worker} is dead, but its child process goes on renewing {thing}"
    if record.call.kind == OUTSIDE:
        origin = "was changed from outside"
    elif _has_no_expiry(log, record):
        origin = "has no expiry"
    elif any(holder.worker == worker for holder in log.holders):
        origin = f"belongs to the holder {worker}"
    else:
        origin = f"the dead worker {worker} left behind" if log.death_after(record) else f"{worker} left behind"
    return f"the lock is kept by {thing}, which {origin}"


def _has_no_expiry(log: AccessLog, record: Access) -> bool:
    """Returns whether this request wrote a Redis key, and nothing in the same lock call could have made it expire."""
    requests = (each.syscall.other for each in record.call.accesses if each.is_a_request)
    return record.syscall.subject.startswith("the key ") and not any(map(_MAY_SET_AN_EXPIRY.search, requests))


def _fate(log: AccessLog, access: Access) -> tuple[str, list[Access]]:
    """Returns a clause on what the worker did after this system call or request, such as ", and is killed".

    Also returns the failed system call, if any, that the explanation should cite for that clause.
    """
    call = log.lock_call_of(access)
    if call.kind == OUTSIDE or call.is_an_orphans:
        return "", []
    releases = [each for each in log.calls if each.kind == "release" and each.worker == call.worker]
    decisive = next((each for each in releases if each.step >= call.step and each.reply), call)
    death = log.death_after(access)
    if death and decisive.status not in ("released", "raised", "busy"):
        if death.action.kind == POWER_LOSS:
            return ", and the power fails", []
        return f", and {'exits' if death.action.how == 'exit' or death.action.kind == 'exit' else 'is killed'}", []
    if not decisive.reply or decisive.status == "held":
        return "", []
    failures = [each for each in decisive.accesses if each.syscall.injected]
    if decisive.kind == "release" and not failures:
        failures = [each for each in decisive.accesses if not each.is_ok and each.syscall.name in ("unlink", "rmdir")]
    cause = does(failures[0]) if failures and failures[0] is not access else ""
    outcome = f"its {decisive.kind.replace('work', 'call')} {series([cause, ending(decisive)])}"
    if decisive.action.how == BODY_RAISES:
        return f", its with block raises, and {outcome}", failures[:1]
    return f", and {outcome}", failures[:1]


def _about_the_pid(log: AccessLog, probe: Access | None) -> str:
    """Says why the contender found a process with a dead worker's PID."""
    if not probe or not probe.is_ok or not (probe.syscall.whom and probe.syscall.whom.is_dead):
        return ""
    if log.has_step("zombie"):
        return "That process is dead, but it stays visible as a zombie until its parent reaps it."
    return "An unrelated process has that PID now." if log.hazards & {"pid-reuse", POWER_LOSS} else ""


def _fix_for_a_record(log: AccessLog, record: Access, look: Access, probe: Access | None) -> str:
    if record.call.kind == OUTSIDE:
        return ""
    if record.call.is_an_orphans:
        return fixes.STOP_THE_ORPHAN
    if log.case.code != "frees-up":
        return fixes.A_FILE_FOR_EACH if log.case.code == "independent" and not record.is_a_request else ""
    if not log.death_after(record):
        return _fix_for_a_living_keeper(log, record)
    if record.is_a_request:
        return fixes.EXPIRE_AT_ONCE if _has_no_expiry(log, record) else ""
    if _about_the_pid(log, probe) and POWER_LOSS not in log.hazards:
        return fixes.KNOW_A_ZOMBIE if log.has_step("zombie") else fixes.RECORD_THE_START_TIME
    if (
        look.syscall.name == "read"
        and not (look.syscall.error or look.syscall.answer.value)
        and record.call.was_killed
        and POWER_LOSS not in log.hazards
    ):
        return fixes.LINK_A_WHOLE_RECORD
    return fixes.USE_A_KERNEL_LOCK


def _fix_for_a_living_keeper(log: AccessLog, taken: Access) -> str:
    call = log.lock_call_of(taken)
    if call.kind == "acquire" and call.status == "raised":
        was_cancelled = any(each.syscall.fault == CANCEL for each in call.accesses)
        return fixes.SHIELD_THE_ATTEMPT if was_cancelled else fixes.UNDO_ON_ANY_EXCEPTION
    releases = [each for each in log.calls if each.kind == "release" and each.worker == call.worker]
    if releases and releases[-1].action.how == BODY_RAISES:
        return fixes.RELEASE_IN_FINALLY
    if len(releases) > 1 and releases[-2].status == "raised" and not log.shared_changes(releases[-1].accesses):
        return fixes.FORGET_AFTER_RELEASING
    return fixes.ABSOLUTE_PATH if log.has_step("chdir") and call.action.alias == "relative" else ""
