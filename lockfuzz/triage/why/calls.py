"""Explains a single call that misbehaves: it raises, hangs, gives a wrong answer, or leaks."""

from collections import Counter
from collections.abc import Sequence

from lockfuzz.data.words import joined
from lockfuzz.triage.why import fixes
from lockfuzz.triage.why.accesses import Access, AccessLog, TracedCall, last
from lockfuzz.triage.why.explanation import Explanation
from lockfuzz.triage.why.phrases import actor, call_name, does, ending, file_name, sentence


def explain_failure(log: AccessLog, unless_among: Sequence[Access | None] = ()) -> Explanation:
    """Explains a call that raised, hung or ended its process, by pointing to its last suspicious system call.

    That is one which failed, or which read something that another worker had changed. The explanation is empty if that
    system call is in `unless_among`, which holds those that are explained already.
    """
    call = _failing_call(log)
    if not call:
        return Explanation()
    outcome = ending(call) or ("ends its process" if call.was_killed else "waits for ever")
    suspect = last([each for each in call.accesses if not each.is_ok or _reads_from_another(log, each)])
    if suspect and suspect in unless_among:
        return Explanation()
    if not suspect:
        request = last([each for each in call.accesses if each.is_a_request])
        evidence = "before it has made any system call on the lock's files"
        if call.accesses:
            evidence = f"after it {does(request)}" if request else "although no system call on the lock's files failed"
        return Explanation(sentence(f"{call_name(call)} {outcome} {evidence}"), [request])
    change = None if suspect.syscall.injected else log.last_change_to(suspect)
    if change in unless_among:
        change = None
    text = sentence(f"{call_name(call)} {does(suspect)}, and then {outcome}")
    return Explanation(joined(" ", (_told(change), text)), [change, suspect])


def _reads_from_another(log: AccessLog, access: Access) -> bool:
    change = log.last_change_to(access) if access.looks else None
    return change is not None and change.call.worker != access.call.worker


def explain_wrong_name(log: AccessLog) -> Explanation:
    """Explains a refusal that names the wrong holder, by who last wrote the record that it read."""
    call = _last_call(log)
    if own := last(log.shared_changes(call.accesses)):
        text = f"{actor(call)} {does(own)} although it is refused, so the record no longer names the holder"
        return Explanation(sentence(text), [own], fixes.SIGN_AFTER_WINNING)
    look = last([each for each in call.accesses if each.looks])
    if not look:
        return Explanation(sentence(f"{call_name(call)} reads no record, so the name comes from its own memory"))
    change = log.last_change_to(look)
    return Explanation(joined(" ", (_told(change), sentence(f"{call_name(call)} {does(look)}"))), [change, look])


def explain_false_held(log: AccessLog) -> Explanation:
    """Explains a held() that says yes after the lock was lost."""
    call = _last_call(log)
    rivals = (each for each in log.holders if each.worker != call.worker)
    takeover = last([access for rival in rivals for access in log.shared_changes(rival.accesses)])
    lost = next((step for step, event in enumerate(log.history, 1) if call.worker in event.lost), 0)
    loss = sentence(f"{call.worker}'s session with the server ends in step {lost}") if lost else _told(takeover)
    look = last([each for each in call.accesses if each.looks])
    if look:
        text, fix = f"{call_name(call)} {does(look)}, and still says yes", ""
    else:
        text, fix = f"{call_name(call)} answers from memory, without looking at the lock", fixes.CHECK_THE_LOCK
    return Explanation(joined(" ", (loss, sentence(text))), [None if lost else takeover, look], fix)


def explain_leak(log: AccessLog) -> Explanation:
    """Explains a leak, by the file that the repeated calls open without closing or create without deleting."""
    call = _last_call(log)
    recent = [each for each in log.calls if each.worker == call.worker and each.reply][-2:]
    cycle = recent if any(each.kind == "release" for each in recent) else [call]
    accesses = [access for each in cycle for access in each.accesses if access.is_ok]
    if "descriptors" not in log.case.message:
        remaining = {file.inode for file in log.history[-1].files}
        culprit = last([each for each in accesses if each.creates and each.syscall.inode in remaining])
        verb, fix = "and nothing deletes it", ""
    else:
        still_open = Counter(each.syscall.inode for each in accesses if each.syscall.name == "open")
        still_open -= Counter(each.syscall.inode for each in accesses if each.syscall.name == "close")
        culprit = last([each for each in accesses if each.syscall.name == "open" and each.syscall.inode in still_open])
        verb, fix = "and never closes it", fixes.CLOSE_ON_EVERY_PATH
    if not culprit:
        return Explanation(
            "What each repeat leaves behind is none of the lock's files, so look for a pipe or a socket."
        )
    did = "creates" if culprit.creates else "opens"
    return Explanation(sentence(f"each {culprit.call.kind} {did} {file_name(culprit)}, {verb}"), [culprit], fix)


def _last_call(log: AccessLog) -> TracedCall:
    """Returns the call that the last step of the history ended."""
    return max((each for each in log.calls if each.reply), key=lambda each: (each.last_step, each.step))


def _failing_call(log: AccessLog) -> TracedCall | None:
    ended = [each for each in log.calls if each.last_step == len(log.history)]
    failed = [each for each in ended if each.was_killed or each.status in ("raised", "hung")]
    action = log.history[-1].action
    if failed or action.kind != "wait":
        return failed[-1] if failed else None
    return log.latest_call(action.worker, action.thread)


def _told(change: Access | None) -> str:
    return sentence(f"{call_name(change.call)} {does(change)}") if change else ""
