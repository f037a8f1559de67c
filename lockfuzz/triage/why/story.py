"""Tells a slice in the order in which it happened, with a sentence for each stretch of one call."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise, starmap
from typing import NamedTuple

from lockfuzz.data.exchange import WAITS
from lockfuzz.data.history import AWAIT, LINE, LOOK, POWER_LOSS, STORE, Event
from lockfuzz.data.words import duration, joined
from lockfuzz.hazards import ACTION_KINDS
from lockfuzz.hazards.files import Tamper
from lockfuzz.oracle.invariants.base import DESCRIPTORS
from lockfuzz.oracle.invariants.exclusion import significant_locks
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.oracle.transitions import sure_seconds
from lockfuzz.triage.why.accesses import Access, AccessLog, TracedCall
from lockfuzz.triage.why.phrases import call_name, circumstances, does, ending
from lockfuzz.triage.why.slicing import Slice
from lockfuzz.triage.why.windows import Window

# Steps of these kinds, and those of a `Tamper`, are told by their accesses, by their deaths or by the time that passes.
_TOLD_OTHERWISE = (*CALL_KINDS, "resume", "wait", "clock", "peek", "exit", "crash", LOOK)
_MOST_LOSSES = 3


class _Clause(NamedTuple):
    step: int
    order: float
    time: float
    call: TracedCall | None  # Without one, the words are a whole sentence.
    words: str
    name: str = ""  # That of its file.


def story(kept: Slice) -> str:
    log, sentences, introduced = kept.log, [], set()
    clauses = sorted(_clauses(kept), key=lambda each: each[:2])
    for call, group in groupby(_with_time(kept, clauses), key=lambda each: each.call):
        stretch = [next(alike) for _, alike in groupby(group, key=lambda each: each.words)]
        words = [stretch[0].words, *starmap(_after, pairwise(stretch))]
        if not call:
            sentences += words
            continue
        *others, final = words
        how = "" if call in introduced else circumstances(log, call)
        opening = call_name(log, call) + (f", {how}," if how else " then" * (call in introduced))
        start = ", ".join(others)
        sentences.append(f"{opening} {joined(', and ' if ',' in start else ' and ', (start, final))}")
        introduced.add(call)
    return " ".join(f"{each[:1].upper()}{each[1:]}." for each in sentences)


def _after(previous: _Clause, clause: _Clause) -> str:
    """Says "it" for a file that the previous clause has just named."""
    if not (clause.name and previous.name == clause.name and ", " not in previous.words):
        return clause.words
    return re.sub(rf"^(\w+s) {re.escape(clause.name)}(?=$|[ ,])(?! to )", r"\1 it", clause.words)


def _clauses(kept: Slice) -> Iterator[_Clause]:
    log, accesses = kept.log, kept.accesses

    def after(call: TracedCall, step: int, words: str) -> _Clause:
        own = [each for each in call.accesses if each.step == step]
        order = own[-1].order if own else len(log.accesses)
        return _Clause(step, order + 0.5, own[-1].syscall.time if own else log.history[step - 1].time, call, words)

    kills = {(step, each.action.worker) for step, each in enumerate(log.history) if each.action.kind == "crash"}
    struck = {each.call.worker for each in kept.windows if each.is_fatal and (each.step, each.call.worker) in kills}
    for each in accesses:
        yield _Clause(each.step, each.order, each.syscall.time, each.call, does(each) + _remark(kept, each), each.name)
    for window in kept.windows:
        yield after(window.call, window.step, _interruption(window, is_struck=window.call.worker in struck))
    nested = (each for each in log.calls if each.kind == "acquire" and "reenter" in kept.case.uses[each.step - 1])
    for step, event in enumerate(log.history, 1):
        sleepers = {reply.worker for reply in event.replies if reply.status == "waiting"}
        for call in {each.call for each in accesses if each.step == step and each.call.worker in sleepers}:
            if call.reply and not any(each.call is call and each.syscall.error == WAITS for each in accesses):
                yield after(call, step, "has to wait")
    told = dict.fromkeys([*kept.subjects, *(each.call for each in accesses), *nested])
    for call in told:
        is_notable = call in kept.subjects or call.status in ("held", "raised") or call.is_a_rerun
        if is_notable and not call.accesses and call.reply:
            yield after(call, call.step, "makes no system call")
        if is_notable and (words := ending(call)):
            yield after(call, call.last_step or len(log.history), words)
    if log.traits.lease.seconds and len(log.holders) > 1 and not kept.windows:
        first, *_, last = log.holders
        age = log.history[-1].time - log.history[first.step - 1].time
        if age < 1 and first.worker != last.worker and not any(e.call.kind == "release" for e in accesses):
            words = f"{first.worker} has only just taken a lease of {log.traits.lease.seconds:g} s"
            yield _Clause(last.step, -0.5, log.history[-1].time, None, words)
    for step, event in enumerate(log.history, 1):
        before = log.history[step - 2].time if step > 1 else 0
        if event.action.kind not in _TOLD_OTHERWISE and not isinstance(ACTION_KINDS[event.action.kind], Tamper):
            yield _Clause(step, -1, before, None, _happening(event))
        for words in _losses(event, struck | _finished(log, step)):
            yield _Clause(step, len(log.accesses) + 1, event.time, None, words)


def _happening(event: Event) -> str:
    action, label = event.action, ACTION_KINDS[event.action.kind].told(event.action)
    if event.lost_writes:
        lost = dict.fromkeys(f"{each.worker}'s {each.name} of {each.file}" for each in event.lost_writes)
        more = f", and {len(lost) - _MOST_LOSSES} more" * (len(lost) > _MOST_LOSSES)
        return f"{label}, which undoes what was never synced: {', '.join(list(lost)[:_MOST_LOSSES])}{more}"
    if "its " in label or not action.worker:
        return label.replace("its ", f"{action.worker}'s ", 1)
    return f"{action.worker} {label}"


def _finished(log: AccessLog, step: int) -> set[str]:
    """In a race, a worker's process ends after its operation, which is not worth telling."""
    latest = {each.worker: each for each in log.calls if each.kind == "work" and each.step <= step}
    return {name for name, call in latest.items() if log.model.is_one_call_each and call.reply}


def _losses(event: Event, untold: set[str]) -> Iterator[str]:
    action = event.action
    yield from (f"{name}'s session with the server ends" for name in event.lost if action.kind != "disconnect")
    for death in event.deaths:
        if death.worker not in untold and action.kind != POWER_LOSS:
            yield f"{death.worker} {'is killed' if death.status < 0 else 'exits'}"


def _interruption(window: Window, *, is_struck: bool) -> str:
    point, verb = window.point, "is killed" if window.is_fatal and is_struck else "is paused"
    if point.syscall in (LINE, AWAIT):
        return f"{verb} between two lines of Python, while the other thread uses the same lock object"
    statement = next((e for e in reversed(window.call.accesses) if e.step <= window.step and e.tells), None)
    if point.syscall == STORE and window.opens in (None, statement):
        return f"{verb} inside its {point.file}, after that has taken its snapshot and before it writes"
    if point.syscall == STORE or (window.is_stale and point.file != "COMMIT"):
        return verb
    if window.is_fatal and statement and window.opens and window.opens is not statement and window.opens.database:
        return f"{verb} after it has committed that, and before it has committed its next write"
    if point.syscall == "send":
        return f"{verb} before it sends {point.file}"
    return joined(" on ", (f"{verb} before its next {point.syscall}", point.file))


def _remark(kept: Slice, access: Access) -> str:
    """Says what an access means for a pause, a leak or the kernel's locks."""
    for window in kept.windows:
        if access is window.opens and access.syscall.name == "close" and access.changes and not access.syscall.writes:
            return ", which gives up its lock"
    for look, spoiler in kept.spoilers.items():
        if access is spoiler and not (look in kept.acts and kept.acts[look].asks_for_a_lock):
            return f", so what {look.call.worker} saw is out of date"
        again = [e for e in look.call.accesses if e.tells and e.order > spoiler.order and e.things & look.things]
        if access in again and access.syscall.name == "read":
            return " again" * (look.syscall.inode not in (0, access.syscall.inode) or look.syscall.name == "read")
        is_blind = access.alters and not any(each.order < access.order for each in again)
        if access is kept.acts.get(look) and is_blind and access.name == spoiler.name and access.syscall.inode:
            return " without looking again" * (not access.database)
    holding = kept.log.holding
    rivals = sorted(holding[access.step - 1] & holding[max(0, access.step - 2)] - {access.call.worker})
    if rivals and access.alters and access.call.kind == "release" and not access.syscall.injected:
        return f" while {rivals[0]} holds"
    if access is kept.leak:
        return f", which nothing {'closes' if kept.case.leak == DESCRIPTORS else 'deletes'}"
    return _about_kernel_locks(kept.log, access) if access.is_on_a_lock and not access.syscall.truth else ""


def _about_kernel_locks(log: AccessLog, access: Access) -> str:
    event, worker, inode = log.history[access.step - 1], access.call.worker, access.syscall.inode
    own = next((each for each in event.locks if (each.worker, each.inode) == (worker, inode)), None)
    others = [each for each in significant_locks(event) if each.worker != worker]
    rival = next((each for each in others if each.inode == inode), None)
    if not access.asks_for_a_lock:
        had = {each.worker for each in log.history[max(0, access.step - 2)].locks if each.inode == inode}
        had |= {worker} if access.giver and not access.is_given and access.giver.asks_for_a_lock else set()
        has = {each.worker for each in event.locks if each.inode == inode}
        ended = sorted((had - has) & log.holding[access.step - 1])
        return f", which ends {ended[0]}'s kernel lock although {ended[0]} counts as a holder" if ended else ""
    if access.syscall.error:
        taker = access.giver.call if access.giver and not access.syscall.injected else None
        if taker and rival and log.parents.get(rival.worker) == taker.worker:
            return f", which {rival.worker} keeps through the descriptor that it has inherited"
        dead = {each.worker for event in log.history[taker.step if taker else 0 : access.step] for each in event.deaths}
        is_an_orphans = taker and taker.worker in dead and all(each.worker in dead for each in others)
        return f", which a process that {taker.worker} had started keeps" if taker and is_an_orphans else ""
    if own and rival and (own.kind == "FLOCK") != (rival.kind == "FLOCK"):
        return f", although {rival.worker} has the other kind of lock on it (Linux keeps flock and fcntl apart)"
    if rival and access.giver and access.giver.asks_for_a_lock:
        are_shared = "READ" in rival.extent and not access.syscall.request.is_exclusive
        return f", although {rival.worker} has a lock on it too" + " (both are shared locks)" * are_shared
    opens = [each.order for each in access.call.accesses if (each.syscall.name, each.syscall.inode) == ("open", inode)]
    since = log.accesses[min(opens, default=access.order) : access.order]
    if any(each.removes and access.name in each.touches for each in since):
        return " through its old descriptor, although that is no longer the file at this path"
    return f", which is not the file that {others[0].worker} has locked" if own and others else ""


def _with_time(kept: Slice, clauses: list[_Clause]) -> Iterator[_Clause]:
    """Adds a sentence wherever time passes between two clauses, if time can matter."""
    lease, now = kept.log.traits.lease.seconds, clauses[0].time if clauses else 0
    for clause in clauses:
        is_a_renewal = clause.call and clause.call.kind == "beat" and clause.time - now < lease
        if clause.time - now >= 1 and (lease or "clock" in kept.case.hazards) and not is_a_renewal:
            words = f"{duration(clause.time - now)} pass{_about_leases(kept.log, clause, now)}"
            yield clause._replace(call=None, words=words, name="")
        now = max(now, clause.time)
        yield clause


def _about_leases(log: AccessLog, then: _Clause, since: float) -> str:
    lease = log.traits.lease.seconds
    earlier = log.renewals[max(0, then.step - 2)]
    renewed = {name: log.renewals[then.step - 1].get(name, time) for name, time in earlier.items()}
    for name, time in renewed.items():
        if lease and since - time < sure_seconds(lease) <= then.time - time:
            return f", so {name}'s lease of {lease:g} s runs out" + " with no renewal" * log.traits.lease.renews
    for name, time in renewed.items():
        if lease and then.time - time < sure_seconds(lease):
            return f", and {name}'s lease of {lease:g} s has not run out"
    return f", which is longer than the lease of {lease:g} s" * (0 < lease < then.time - since)
