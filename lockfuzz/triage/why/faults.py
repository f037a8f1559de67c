"""Mentions the injected errors and the answers of NFS that an explanation has not covered."""

from lockfuzz.triage.why import fixes
from lockfuzz.triage.why.accesses import Access, AccessLog
from lockfuzz.triage.why.explanation import Explanation
from lockfuzz.triage.why.phrases import actor, does, sentence

_MOST_SURPRISES = 2
# The simulated NFS attaches a note to each system call that it answers differently from a local disk. This maps words
# in such a note to the fix to suggest. The first entry that matches any note is used.
_FIXES_ON_NFS = {
    "nolock": fixes.NO_NOLOCK,
    "cut off": fixes.FENCE,
    "twice": fixes.SAFE_TO_REPEAT,
    "lock on a folder is local": fixes.AS_NFS_LOCK,
    "LOCK_EX needs": fixes.AS_NFS_LOCK,
    "overwrite another machine's": fixes.WRITE_UNDER_AN_NFS_LOCK,
}


def explain_faults(log: AccessLog, so_far: Explanation) -> list[Explanation]:
    """Describes the first injected error, and the first system calls that NFS answered differently from a local disk.

    Those that the explanation `so_far` already mentions are left out.
    """
    injected = [each for each in log.accesses if each.syscall.injected and not each.syscall.truth]
    parts = []
    if injected and not any(each in so_far.cited for each in injected):
        parts.append(_mention(f"earlier, in step {injected[0].step},", injected[0]))
    firsts = {each.syscall.truth: each for each in reversed(log.surprises)}
    told = {each.syscall.truth for each in so_far.cited if each}
    untold = sorted((each for truth, each in firsts.items() if truth not in told), key=lambda each: each.order)
    parts += [_mention("on NFS,", each) for each in untold[:_MOST_SURPRISES]]
    fix = next((fix for words, fix in _FIXES_ON_NFS.items() if any(words in truth for truth in firsts)), "")
    is_stale = any(each and "from its cache" in each.syscall.truth for each in so_far.cited)
    if not fix and is_stale and log.has_two_holders:
        fix = fixes.LET_THE_SERVER_DECIDE
    return [*parts, Explanation(fix=fix)]


def _mention(opening: str, access: Access) -> Explanation:
    return Explanation(sentence(f"{opening} {actor(access.call)} {does(access)}"), [access])
