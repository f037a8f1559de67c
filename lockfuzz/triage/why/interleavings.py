"""Explains a race from the way in which one call was interleaved with others.

A call is interrupted when it is paused, or when it waits. That can do harm in two ways. Either the call had looked at
something, another worker changes it, and the call then acts on what it saw. Or the call had made only some of its
changes, and another worker sees that unfinished state.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile

from lockfuzz.data.history import LINE, STORE, Point
from lockfuzz.data.words import joined
from lockfuzz.triage.why import fixes
from lockfuzz.triage.why.accesses import Access, AccessLog, TracedCall, is_change_to, last
from lockfuzz.triage.why.explanation import Explanation
from lockfuzz.triage.why.phrases import (
    actor,
    before,
    call_name,
    does,
    does_all,
    ending,
    events,
    file_name,
    ignored_answer,
    sentence,
    series,
    time_passes,
)

_KEEPS_ITS_SNAPSHOT = re.compile(r"(?i)(begin|start) .*(repeatable read|serializable)")
# A request that matches has the server check a condition, so the server does look at the data again.
_IS_CONDITIONAL = re.compile(r"(?i)advisory_\w*lock|\b(where|nx|xx|setnx|eval\w*|fcall|on conflict)\b")
_MOST_CHANGES = 3  # An explanation mentions at most this many of the changes that other workers made in a gap.


@dataclass(frozen=True)
class Gap:
    """Describes one interruption of a call, with the call's own accesses on either side of it."""

    call: TracedCall
    point: Point | None  # The call was paused at this point. It is None if the call was waiting.
    earlier: list[Access]
    # Other calls made these system calls or requests while this call was paused or waiting, or after it was killed
    # there.
    meanwhile: list[Access]
    later: list[Access]
    seconds: float
    locked: set[int]  # When the call was interrupted, its worker had kernel locks on the files with these inodes.

    @property
    def is_fatal(self) -> bool:
        return self.call.was_killed and not self.later

    @property
    def interruption(self) -> str:
        return "is paused" if self.point else "then has to wait"


def explain_interleavings(log: AccessLog) -> list[Explanation]:
    """Returns an explanation for each pause that let other workers interfere with the paused call.

    If there are pauses but none did that, it explains the first time that a call was interfered with while it waited.
    """
    by_outcome: dict[object, Explanation] = {}
    gaps = list(_pauses(log))
    # Killing a paused call cannot by itself give two holders, so prefer to blame the pauses that a call survived.
    if log.has_two_holders:
        gaps = [gap for gap in gaps if not gap.is_fatal] or gaps
    for gap in gaps:
        if found := _stale_knowledge(log, gap):
            told = {access for each in by_outcome.values() for access in each.cited}
            if told.issuperset(filter(None, found.cited[:-1])):  # This is the same race, seen from the other call.
                continue
            # If two pauses of one call lead to the same harmful system call, keep the later pause, which is the direct
            # cause.
            by_outcome[found.cited[-1]] = found
        elif found := _unfinished_change(log, gap):
            by_outcome[gap.call, gap.point] = found
    if by_outcome or not any(call.pauses for call in log.calls):
        return list(by_outcome.values())
    for explain_gap in (_stale_knowledge, _unfinished_change):
        for gap in _waits(log):
            if found := explain_gap(log, gap):
                return [found]
    return []


def explain_preemptions(log: AccessLog) -> list[Explanation]:
    """Describes the pauses between two lines of Python. Those race on memory, which a history does not record."""
    names = [call_name(gap.call) for gap in _pauses(log) if gap.point and gap.point.syscall == LINE]
    text = "is paused between two lines of Python, while the other thread uses the same lock object"
    return [Explanation(sentence(f"{name} {text}"), fix=fixes.USE_A_MUTEX) for name in names]


def explain_pauses(log: AccessLog) -> list[Explanation]:
    """Describes the pauses during which nobody touched what the paused call had accessed."""
    parts = []
    for gap in _pauses(log):
        if not gap.point or gap.point.syscall == LINE:
            continue
        text = f"{call_name(gap.call)} is paused {before(gap.point)}"
        if gap.meanwhile and not gap.earlier:
            text = (
                f"{call_name(gap.call)} is paused before its first system call, so whatever it has worked out by then,"
                f" such as the time, is older than {call_name(gap.meanwhile[-1].call)}"
            )
        parts.append(Explanation(sentence(text)))
    return parts


def _pauses(log: AccessLog) -> Iterator[Gap]:
    pauses = sorted(((call, pause) for call in log.calls for pause in call.pauses), key=lambda pair: pair[1].step)
    for call, pause in pauses:
        position = sum(each.step <= pause.step for each in call.accesses)
        yield _gap(log, call, position, pause.step, pause.point)


def _waits(log: AccessLog) -> Iterator[Gap]:
    for call in log.calls:
        for position, (first, second) in enumerate(pairwise(call.accesses), 1):
            if second.order > first.order + 1 and not any(pause.step == first.step for pause in call.pauses):
                yield _gap(log, call, position, first.step, None)


def _gap(log: AccessLog, call: TracedCall, position: int, step: int, point: Point | None) -> Gap:
    """Describes the interruption of a call that begins in `step`, just before `call.accesses[position]`."""
    earlier, later = call.accesses[:position], call.accesses[position:]
    if log.loses_data and call.kind == "release":  # A release may write what a `work` call of the same hold prepared.
        own = [each for each in log.calls if each.worker == call.worker and each.step < call.step]
        hold = own[max((number for number, each in enumerate(own) if each.kind == "acquire"), default=0) :]
        earlier = [access for each in hold for access in each.accesses] + earlier
    end_step = later[0].step if later else call.last_step if call.reply else len(log.history)
    start = earlier[-1].order + 1 if earlier else 0
    others = log.accesses[start : later[0].order if later else None]
    meanwhile = [each for each in others if step <= each.step <= end_step]
    locked = {lock.inode for lock in log.event(step).locks if lock.worker == call.worker}
    return Gap(call, point, earlier, meanwhile, later, log.event(end_step).time - log.event(step).time, locked)


def _stale_knowledge(log: AccessLog, gap: Gap) -> Explanation | None:
    """Explains how another worker changed something that a paused or waiting call had already read, or returns None."""
    candidates = []
    for seen in gap.earlier:
        changes = _changes_to(seen, gap)
        if changes and (act := _act_on(seen, changes, log, gap)):
            looks_again = any(each.looks and each.concerns(seen) for each in gap.later if each.order < act.order)
            # Choose which out-of-date read to blame. In order of importance, prefer one whose file or key the call then
            # acts on, one that changed nothing itself, one that the call did not repeat, and the latest.
            rank = act.concerns(seen), not seen.changes, not looks_again, seen.order
            candidates.append((rank, seen, changes, act, looks_again))
    if not candidates:
        return None
    _, seen, changes, act, looks_again = max(candidates, key=lambda candidate: candidate[0])
    who, unlock = actor(gap.call), _unlock_after(seen, gap)
    probe = last([each for each in gap.call.accesses if each.is_a_probe and seen.order < each.order < act.order])
    early_probe, late_probe = (probe, None) if probe in gap.earlier else (None, probe)
    pause = f"is paused {before(gap.point)}" if gap.point and gap.point.syscall == STORE else gap.interruption
    action = series([does_all([late_probe]), _acting(seen, act)])
    if not act.is_ok:
        action += f", and {ending(gap.call) or 'goes on'}"
    elif act.syscall.name == STORE:
        action += ", whose condition it had evaluated before the pause" * (seen.syscall.file == "INSERT")
    elif not (looks_again or act.asks_for_a_lock or _IS_CONDITIONAL.search(act.syscall.other)):
        action += ", without looking again"
    text: tuple[str, ...] = (
        sentence(f"{who} {series([does_all([seen, early_probe]), _unlocking(unlock), pause])}"),
        sentence(f"meanwhile {joined(', and ', (_time_in(log, gap), events(changes)))}"),
        sentence(f"{who} then {action}"),
    )
    if any(_KEEPS_ITS_SNAPSHOT.match(each.syscall.other) for each in gap.earlier) and looks_again:
        text += ("Its transaction still reads from the snapshot that it took before the pause.",)
    text += (ignored_answer(log, gap.call),)
    is_certain = not (looks_again and act.is_a_request)
    fix = _fix_for_stale_knowledge(log, seen, changes, act, unlock) if is_certain else ""
    return Explanation(joined(" ", text), [seen, probe, unlock, *changes, act], fix)


def _time_in(log: AccessLog, gap: Gap) -> str:
    """Says how much time passes during the gap, and whether that ends the lease of the interrupted worker."""
    ends_a_lease = gap.call.kind != "acquire" and 0 < log.traits.lease_seconds < gap.seconds
    return time_passes(gap.seconds) + f", so {gap.call.worker}'s lease runs out" * ends_a_lease


def _acting(seen: Access, act: Access) -> str:
    """Returns what a call does on the strength of what it has seen, as a verb phrase."""
    if act.asks_for_a_lock:
        return "locks the file that it had opened, which keeps out nobody who opens that path now"
    if seen.syscall.error == "ENOENT" and act.syscall.name == "open" and act.is_ok and not act.creates:
        return f"opens {file_name(act)} as if to create it" + ", which empties it" * (act.syscall.request.empties)
    return does(act)


def _unlocking(unlock: Access | None) -> str:
    return f"gives up its lock on {file_name(unlock)}" if unlock else ""


def _changes_to(seen: Access, gap: Gap) -> list[Access]:
    """Returns the changes of other workers during the gap that made `seen` out of date."""
    changes = [each for each in gap.meanwhile if is_change_to(each, seen)]
    if seen.syscall.name == "open" and seen.is_ok:
        # What a call learned by opening a file goes out of date only if that file is deleted or renamed, and that
        # matters only if the call then locks the descriptor.
        will_lock = any(each.asks_for_a_lock and each.syscall.inode == seen.syscall.inode for each in gap.later)
        return [each for each in changes if each.removes][:1] if will_lock and not seen.database else []
    # A statement that is paused inside the server has been sent, but has not changed anything yet.
    completed = gap.earlier[:-1] if gap.point and gap.point.syscall == STORE else gap.earlier
    is_overtaken = any(each.order > seen.order and is_change_to(each, seen) for each in completed)
    if not seen.looks or is_overtaken:
        return []
    # Mention only one change for each call, so that several writes to one file are not all listed.
    by_call: dict[TracedCall, Access] = {}
    for each in changes:
        kept = by_call.get(each.call)
        if not kept or (each.syscall.name != STORE and (each.changes_a_name or not kept.changes_a_name)):
            by_call[each.call] = each
    return sorted(by_call.values(), key=lambda each: each.order)[-_MOST_CHANGES:]


def _act_on(seen: Access, changes: list[Access], log: AccessLog, gap: Gap) -> Access | None:
    """Returns the system call or request in which an interrupted call goes on to rely on its earlier read, `seen`."""
    related = [each for each in gap.later if each.concerns(seen)]
    if seen.syscall.name == "open" and seen.is_ok:
        return next((each for each in related if each.takes_a_lock), None)
    affected = [each for each in gap.later if each in related or any(map(each.concerns, changes))]
    failures = [each for each in affected if not each.is_ok] if gap.call.status == "raised" else []
    # An open with O_CREAT counts as acting on the earlier check, even if it created nothing because another worker had
    # created the file in the meantime.
    acts = [each for each in related if each.changes or (each.is_ok and each.syscall.request.creates)]
    if seen.syscall.error != "ENOENT" or seen.database:
        acts = [each for each in acts if each.changes]
    # Setting a file's time is seldom what does the harm, and neither is a request about another key or table.
    acts.sort(key=lambda each: (each.syscall.name == "utime", each.syscall.subject != changes[-1].syscall.subject))
    return next(iter(failures[-1:] or acts or log.shared_changes(gap.later)), None)


def _unlock_after(access: Access, gap: Gap) -> Access | None:
    """Returns the access with which the call gave up a kernel lock between `access` and the gap, if it did."""
    taken = {each.syscall.inode for each in gap.earlier if each.takes_a_lock and not each.database}
    later = (each for each in gap.earlier if each.order > access.order and each.syscall.inode in taken - gap.locked)
    return next((each for each in later if each.unlocks or each.syscall.name == "close"), None)


def _fix_for_stale_knowledge(
    log: AccessLog, seen: Access, changes: list[Access], act: Access, unlock: Access | None
) -> str:
    if not act.concerns(seen):
        return ""
    if act.asks_for_a_lock:
        return fixes.KEEP_THE_FILE
    if log.loses_data:
        return _fix_for_a_lost_update(log, act, unlock)
    if act.is_a_request:
        return _fix_for_a_request(log, seen, act)
    if (
        act.removes
        and act.syscall.file == seen.syscall.file
        and any(each.creates or each.destination for each in changes)
    ):
        return fixes.GUARD_THE_REMOVAL
    overwrites = act.syscall.name == "rename" or (
        act.syscall.name == "open" and not act.syscall.request.insists_on_creating
    )
    if log.has_two_holders and seen.syscall.error == "ENOENT" and overwrites and act.call.kind == "acquire":
        return fixes.CREATE_EXCLUSIVELY
    return ""


def _fix_for_a_lost_update(log: AccessLog, write: Access, unlock: Access | None) -> str:
    if "clock" in log.hazards and log.traits.lease_seconds:
        return fixes.FENCE
    if write.database:
        return fixes.ONE_TRANSACTION
    if unlock:
        return fixes.UNLOCK_LAST if write.syscall.name == "write" else fixes.HOLD_A_LOCK
    has_a_lock = any(
        each.asks_for_a_lock
        or each.is_a_request
        or each.call.kind == "acquire"
        or each.syscall.request.insists_on_creating
        for each in log.accesses
        if log.is_shared(each)
    )
    return "" if has_a_lock else fixes.HOLD_A_LOCK


def _fix_for_a_request(log: AccessLog, seen: Access, act: Access) -> str:
    if not log.has_two_holders:
        return ""
    if act.syscall.file == "INSERT":
        return fixes.UNIQUE_INDEX
    if seen.changes:
        return ""
    if act.syscall.file in ("DEL", "UNLINK", "DELETE"):
        return fixes.COMPARE_AND_DELETE
    return fixes.TAKE_CONDITIONALLY if act.call.kind == "acquire" else ""


def _unfinished_change(log: AccessLog, gap: Gap) -> Explanation | None:
    """Explains harm done because a call was interrupted after only some of its changes, or returns None."""
    failures = [each for each in gap.later if not (each.is_ok or each.syscall.injected or each.database)]
    locks = [each for each in gap.later if each.takes_a_lock and not each.database]
    begun, remaining = log.shared_changes(gap.earlier), log.shared_changes(gap.later)
    # Changes to temporary files are considered last, since they matter only if two workers use the same file.
    for change in (*reversed(begun), *(each for each in reversed(gap.earlier) if each.changes and each not in begun)):
        unfinished = remaining or list(filter(change.concerns, failures))
        if not unfinished and not change.creates:  # To create a file and then lock it is no unfinished change.
            unfinished = locks
        rest = next(iter(unfinished), None)
        seen = [each for each in gap.meanwhile if each.concerns(change) and (each.looks or each.changes)]
        if seen and (rest or not gap.call.reply):
            # Prefer to cite a read of the file, since that tells more than a check that the file exists.
            first_looks = takewhile(lambda each: not each.changes, seen)
            witness = next((each for each in first_looks if each.syscall.name == "read"), seen[0])
            return _describe_unfinished(log, gap, change, witness, rest)
    if not (begun and gap.is_fatal):
        return None
    return _describe_unfinished(log, gap, begun[-1], None, None)


def _describe_unfinished(
    log: AccessLog, gap: Gap, change: Access, witness: Access | None, rest: Access | None
) -> Explanation:
    """Describes how a call was interrupted after making `change`, and what came of that.

    `witness` is the system call or request in which another call came across the half-done work. `rest` is the next
    change that the interrupted call made after it was resumed. Either may be None.
    """
    who, unlock = actor(gap.call), _unlock_after(change, gap)
    stop = f"is {'killed' if gap.is_fatal else 'paused'} {before(gap.point)}" if gap.point else gap.interruption
    text = [sentence(f"{who} {series([does(change), _unlocking(unlock), stop])}")]
    reaction = None
    if witness:
        other = witness.call
        changes = log.shared_changes(
            [each for each in gap.meanwhile if each.call is other and each.order > witness.order]
        )
        reaction = next(filter(change.concerns, changes), next(iter(changes), None))
        did = f"{actor(other)} {does_all([witness, reaction])}"
        ends_meanwhile = other.reply and other.accesses[-1] in gap.meanwhile
        if ends_meanwhile and (other.status == "held" or not rest):
            did += f", and its {other.kind.replace('work', 'call')} {ending(other)}"
        passed = "" if gap.is_fatal else time_passes(gap.seconds)
        text.append(sentence(f"{'later' if gap.is_fatal else 'meanwhile'} {joined(', and ', (passed, did))}"))
    if rest:
        text.append(sentence(f"{who} then goes on, and {does(rest)}"))
    fix = _fix_for_unfinished_change(log, gap, change, reaction, unlock)
    return Explanation(" ".join(text), [change, unlock, witness, reaction, rest], fix)


def _fix_for_unfinished_change(
    log: AccessLog, gap: Gap, change: Access, reaction: Access | None, unlock: Access | None
) -> str:
    next_call = gap.point.syscall if gap.point else ""
    is_on_the_same_file = bool(gap.point and gap.point.file == change.syscall.file)
    if next_call == "write" and is_on_the_same_file and not change.database:
        if unlock:
            return fixes.UNLOCK_LAST
        if log.has_two_holders:
            return fixes.LINK_A_WHOLE_RECORD if change.syscall.request.insists_on_creating else fixes.USE_A_KERNEL_LOCK
        if not log.loses_data:
            return fixes.TOLERATE_AN_EMPTY_RECORD if gap.call.kind == "acquire" else fixes.RENAME_INTO_PLACE
        if reaction and reaction.concerns(change) and not gap.is_fatal:
            return _fix_for_a_lost_update(log, reaction, None)
        return fixes.RENAME_INTO_PLACE
    if change.removes and next_call in ("symlink", "rename", "link", "open") and gap.call.kind == "beat":
        return fixes.RENEW_IN_ONE_STEP
    return fixes.ONE_STEP if gap.is_fatal and log.case.code == "serializable" else ""
