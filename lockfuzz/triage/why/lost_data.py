"""Explains data that is wrong after a power cut, or after calls that did not race with each other."""

from lockfuzz.triage.why import fixes
from lockfuzz.triage.why.accesses import AccessLog, last
from lockfuzz.triage.why.explanation import Explanation
from lockfuzz.triage.why.phrases import actor, does, does_all, ending, file_name, sentence


def explain_power_cut(log: AccessLog) -> Explanation:
    lost = [each for event in log.history for each in event.lost_writes]
    write = next((each for each in lost if each.name == "write"), None)
    if not write:
        change = lost[0]
        text = (
            f"the power fails before {change.worker}'s {change.name} is on the disk, because its folder was not synced"
        )
        return Explanation(sentence(text), fix=fixes.SYNC_AND_RENAME)
    own = [each for each in log.accesses if each.syscall.inode == write.inode and each.is_ok]
    naming = last([each for each in own if each.destination])
    text = f"the power fails before the data that {write.worker} wrote is on the disk, because the file was not synced"
    if not naming:
        return Explanation(sentence(text), fix=fixes.SYNC_THE_FILE)
    is_kept = any(file.name == naming.destination and file.inode == write.inode for file in log.history[-1].files)
    kept = f". The file's new name does reach the disk, so {naming.destination} is there without its data"
    return Explanation(sentence(text + kept * is_kept), [naming], fixes.SYNC_AND_RENAME)


def explain(log: AccessLog) -> Explanation:
    """Explains wrong data by pointing to the last write that an operation made to that data."""
    works = [each for each in log.calls if each.kind == "work"]
    for call in works:
        error = next((each for each in call.accesses if each.syscall.injected), None)
        if error and (change := last(log.shared_changes(call.accesses[: call.accesses.index(error)]))):
            outcome = ending(call) or "stops"
            text = f"{actor(call)} {does_all([change, error])}, and its call {outcome} with that change made"
            empties = change.syscall.name == "truncate" or change.syscall.request.empties
            return Explanation(sentence(text), [change, error], fixes.RENAME_INTO_PLACE if empties else "")
    change = last(log.shared_changes([each for each in log.accesses if each.call.kind in ("work", "release")]))
    if not change:
        return Explanation()
    earlier = log.last_change_to(change)
    if not earlier:
        return Explanation(sentence(f"the last change is that {actor(change.call)} {does(change)}"), [change])
    since = [each for each in log.accesses[earlier.order : change.order] if each.call.worker == change.call.worker]
    has_read = any(each.looks and each.concerns(change) for each in since)
    unread = "" if has_read else f", without having read {file_name(change)} since"
    text = f"{actor(earlier.call)} {does(earlier)}, and later {actor(change.call)} {does(change)}{unread}"
    return Explanation(sentence(text), [earlier, change])
