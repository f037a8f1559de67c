"""Finds the accesses that played a part in a break, by comparing its history with those of its twins.

A *twin* is a nearby schedule that does not break: the same one with a pause moved just out of its window, or without
one hazard, or the last call alone. A call's *turn* is the answer at which it leaves the path that it takes in a twin.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import TypeVar

from lockfuzz.data.history import Schedule
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.oracle.invariants.base import DESCRIPTORS
from lockfuzz.triage.places import location_of
from lockfuzz.triage.why.accesses import OUTSIDE, Access, AccessLog, TracedCall
from lockfuzz.triage.why.windows import Window
from lockfuzz.trial.executor import Executor
from lockfuzz.trial.trial import Trial

_T = TypeVar("_T")


class Slice:
    def __init__(self, case: Case, executor: Executor) -> None:
        self.case, self.log, self._executor = case, AccessLog(case.history, executor.traits), executor
        self._run = cache(self._run_for_real)
        self._kept: set[Access] = set()
        self._turned: set[TracedCall] = set()
        # For each answer, what the call does next with the same thing, and another call's change to it in between.
        self.acts: dict[Access, Access] = {}
        self.spoilers: dict[Access, Access] = {}
        self.leak: Access | None = None
        self._turns: dict[TracedCall, list[Access | None]] = defaultdict(list)
        self.subjects = self._subjects()
        self.windows = [
            Window(case, self.log, each, pause, self._run) for each in self.log.calls for pause in each.pauses
        ]
        for window in self.windows:
            self._follow_a_pause(window)
        for name in sorted(case.hazards - {PAUSE}):
            twin = next(HAZARDS[name].removals(case.schedule, [name in used for used in case.uses]))
            if not (name == "crash" and any(each.is_fatal for each in self.windows)):
                self._find_turns(twin, focus=None)
        self._keep_faults()
        if case.leak:
            self._keep_what_piles_up()
        # From the break backwards, a call plays a part if it has given an answer to a later one that does.
        for call in reversed(self.log.calls):
            if call in self.subjects or call.status == "held" or not self._kept.isdisjoint(call.accesses):
                for turn in self._turns[call]:
                    self._keep_an_answer(turn)
        for call in reversed(self.subjects):
            self._follow_a_subject(call)
        self._follow_releases()
        for call in {each.call for each in self._kept if each.is_a_request and self.windows}:
            self._keep(*{each.syscall.file: each for each in reversed(call.accesses) if each.sets_isolation}.values())

    @property
    def accesses(self) -> list[Access]:
        return sorted(self._kept, key=lambda each: each.order)

    @property
    def causes(self) -> tuple[str, ...]:
        """What opens each window, or else the first invariant that breaks and what it takes."""
        causes = {
            f"{self._name_of(each.call)} {'looks at' if each.is_stale else 'changes'} {each.opens.name}"
            for each in self.windows
            if each.opens
        }
        first = self.log.first_break or self.case.code
        in_the_way = sorted({e.name for e in self._kept if e.call in self.subjects and e.call.status == "busy"})
        how = ", ".join(in_the_way) or location_of(self.case).place
        parts = "overlap" if INVARIANTS[first].is_overlap else first, *sorted(self.case.hazards), how
        return tuple(sorted(causes)) or (" ".join(parts).strip(),)

    def _name_of(self, call: TracedCall) -> str:
        return self.case.operations[call.action.operation] if self.case.operations else call.kind

    def _subjects(self) -> list[TracedCall]:
        """Returns the calls that the finding's message is about."""
        log, case, last = self.log, self.case, self.case.history[-1].action
        calls = [each for each in log.current.values() if each.last_step == len(log.history) and each.kind != "beat"]
        if INVARIANTS[case.code].is_overlap:
            resources = Counter(each.action.resource for each in log.holders)
            return [each for each in log.holders if resources[each.action.resource] > 1]
        if case.code == "serializable":
            return [each for each in log.calls if (each.worker, each.last_step) == case.blamed]
        if case.code == "guarded-data":
            return list({each.worker: each for each in log.calls if each.kind == "work"}.values())
        waiting = [each for each in log.current.values() if last.kind == "wait" and not each.last_step]
        rivals = log.holders if case.code != "clean-calls" else []
        return list(dict.fromkeys([*rivals, *waiting, *calls]))

    def _is_a_repeat(self, call: TracedCall) -> bool:
        return call.action.kind == "probe" and call.status == "busy" and call not in self.subjects

    def _run_for_real(self, schedule: Schedule) -> Trial:
        detailed = bool(self._executor.service or self.log.databases)
        return self._executor.run(schedule, until=self.case.code, detailed=detailed)

    def _keep(self, *accesses: Access | None) -> None:
        self._kept.update(filter(None, accesses))

    def _keep_an_answer(self, access: Access | None) -> None:
        """Keeps it with the change that gave it. Of a file that the call goes on to read, the read says most."""
        if not access:
            return
        later = (each for each in access.call.accesses if each.order >= access.order and each.step == access.step)
        related = _related(later, access) if access.syscall.error != "ENOENT" else []
        telling = _first(each for each in related if each.changes or each.syscall.name in ("read", "readlink"))
        told = telling if telling and not telling.changes else access
        self._keep(told, _last(each for each in access.call.accesses if each.is_a_probe))
        if told.giver and told.is_given:
            self._keep(giver if (giver := _published(told.giver)).order < told.order else told.giver)
        if access.asks_for_a_lock and access.giver and access.giver.removes:
            self._keep(_first(each for each in _related(access.call.accesses, access) if each.creates))
        if not (told.changes or told.is_on_a_lock) and told.call.status != "busy":
            self._keep_what_follows(access)
        self._turned.add(access.call)

    def _keep_what_follows(self, answer: Access) -> None:
        call = answer.call
        later = [each for each in _related(call.accesses, answer) if each.order > answer.order]
        tries = [each for each in later if each.alters or each.asks_for_a_lock]
        refusals = [each for each in later if each.is_refused and not each.is_incidental]
        resumed = [each for each in tries if each.step > answer.step]
        tries = refusals[-1:] * (call.status == "raised") or resumed or tries or refusals
        act = _first(each for each in tries if each.syscall.name != "utime") or _first(tries)
        act = act or _first(each for each in call.accesses if each.step > answer.step and each.alters)
        end = act.order if act and act.step > answer.step else call.accesses[-1].order
        between = self.log.accesses[answer.order : end]
        changes = [e for e in between if e.call is not call and e.alters]
        changes = [each for each in changes if each.touches & answer.about or each.name == answer.name]
        if act and act.asks_for_a_lock:
            changes = [each for each in changes if each.removes][:1]
        if spoiler := _last(each for each in changes if each.creates or each.removes) or _last(changes):
            self.spoilers[answer] = spoiler
            again = (e for e in later if e.order > spoiler.order and e.syscall.name == "read" and e.tells)
            alike = (e for e in spoiler.call.accesses if e.is_a_request and e.syscall.other == answer.syscall.other)
            self._keep(_last(again), _first(alike))
        if act:
            self.acts[answer] = act = _published(act)
        self._keep(act, spoiler)

    def _follow_a_pause(self, window: Window) -> None:
        opens, closes = window.opens, _first(window.later)
        if not opens:
            return self._keep(_first(each for each in window.later if each.changes))
        self._turned.add(window.call)
        # A kernel lock that the paused call has, and that another call gets all the same, was meant to prevent this.
        held = {each.inode for each in self.log.history[window.step - 1].locks if each.worker == window.call.worker}
        passed = (e for e in window.meanwhile if e.asks_for_a_lock and e.changes and e.syscall.inode in held)
        self._keep_an_answer(None if window.is_fatal else _first(passed))
        if window.is_stale:
            self._keep_an_answer(opens)
            self._keep_what_follows(opens)
            return self._find_turns(window.paused_before(opens), opens.things | self.spoilers.get(opens, opens).things)
        meanwhile = [each for each in window.meanwhile if not self._is_a_repeat(each.call)]
        asked = frozenset[Hashable]().union(*(each.about for each in meanwhile if not each.changes))
        rest = [each for each in window.later if each.alters]
        if not closes or closes.is_on_a_lock or not (closes.changes or closes.is_a_request):
            closes = _first(each for each in rest if each.touches & asked) or _first(rest)
        self._keep(opens, closes and _published(closes))
        commit = closes if closes and closes.is_incidental else None
        if commit:  # It stands for the change that it lets others see.
            closes = _last(each for each in window.call.accesses if each.alters and each.order < commit.order)
            meanwhile += [each for each in self.log.accesses[commit.order :] if each.call is not window.call]
            self._keep(closes)
        for unfinished in (opens.touches, closes.touches if closes else {window.point.file}):
            met = [each for each in meanwhile if each.about & unfinished and each.syscall.name != "close"]
            # Of several calls that meet it, one that goes on to change it matters most, and then the latest.
            writers = {each.call for each in self.log.accesses if each.alters and each.about & unfinished}
            witness = max(met, key=lambda e: (e.call in writers, e.call.step, e.tells, -e.order), default=None)
            self._keep_an_answer(witness)
            if commit and witness and not witness.changes and witness.step < commit.step <= witness.call.last_step:
                self.spoilers[witness] = commit
            self._keep(_first(each for each in met if each.alters))
        undone = (e for e in meanwhile if e.removes and e.giver and e.giver.call is window.call)
        self._keep_an_answer(_first(undone))
        return self._find_turns(window.paused_before(None), opens.things | (closes or opens).things)

    def _find_turns(self, schedule: Schedule, focus: frozenset[Hashable] | None) -> None:
        """Notes the turn of each call that takes another path in this twin. With `focus`, only on those things."""
        twins = {each.key: each for each in AccessLog(tuple(self._run(schedule).history), self.log.traits).calls}
        for call in self.log.calls:
            twin = twins.get(call.key)
            is_settled = self._is_a_repeat(call) or (focus and call in self._turned)
            if twin and not is_settled and _path(call) != _path(twin):
                self._turns[call].append(_turn(call, twin, focus))

    def _keep_faults(self) -> None:
        """Keeps the first access that met each fault, and each write that a power cut undid."""
        lost = {(each.worker, each.name, each.inode) for event in self.log.history for each in event.lost_writes}
        firsts: dict[Hashable, Access] = {}
        for access in self.log.accesses:
            call = access.syscall
            if call.injected or call.truth:
                firsts.setdefault(call.truth or (call.worker, call.fault), access)
            elif access.call.kind == OUTSIDE or (call.worker, call.name, call.inode) in lost:
                firsts.setdefault((access.call, call.name), access)
        self._keep(*firsts.values())
        for fault in (each for each in firsts.values() if each.syscall.injected):
            self._keep_what_follows(fault)
            self._turned.add(fault.call)

    def _keep_what_piles_up(self) -> None:
        """A leak has no twin. The last two calls are left out, because what they have made may still be in use."""
        done = [each for each in self.log.accesses if not each.syscall.error]
        unclosed = Counter(each.name for each in done if each.syscall.name == "open")
        unclosed -= Counter(each.name for each in done if each.syscall.name == "close")
        remaining = {file.inode for file in self.log.history[-1].files}
        earlier = [each for each in done if each.call in self.log.calls[1:-2]]
        if self.case.leak == DESCRIPTORS:
            self.leak = _last(each for each in earlier if each.syscall.name == "open" and unclosed[each.name] > 2)
        else:
            self.leak = _last(each for each in earlier if each.creates and each.syscall.inode in remaining)
        self._keep(self.leak)
        self.subjects = [] if self.leak else self.subjects

    def _follow_a_subject(self, call: TracedCall) -> None:
        """Keeps what decided the call's ending, and the change by which it left its mark."""
        log, is_the_last = self.log, call is self.subjects[-1]
        answers = [each for each in call.accesses if each.tells]
        if call not in self._turned and is_the_last and call.kind == log.traits.entry:
            settings = (each for each in self.case.schedule if ACTION_KINDS[each.kind].is_a_setting)
            alone = self._run((*settings, replace(call.action, pause=None, fault=None)))
            for twin in AccessLog(tuple(alone.history), log.traits).calls[:1]:
                self._keep_an_answer(_turn(call, twin, None))
        if call not in self._turned and is_the_last:
            given = [each for each in answers if each.is_given]
            self._keep_an_answer(_last(each for each in given if not each.changes) or _first(given))
        if call.status == "raised" and not (call.reply and call.reply.faulted):
            failures = [each for each in answers if each.is_refused or each.database]
            # In a race, a failed call can be the cause only if some change has made it fail.
            self._keep_an_answer(_last(each for each in failures if each.giver or not log.model.is_one_call_each))
        changes = [each for each in call.accesses if each.alters]
        names = {each.name for each in self._kept}
        marks = [each for each in changes if each.name in names or each.syscall.file in names]
        if call.status == "held":
            kept = {lock.inode for lock in log.history[call.last_step - 1].locks if lock.worker == call.worker}
            locks = [each for each in call.accesses if each.asks_for_a_lock]
            marks = [each for each in locks if each.syscall.inode in kept] or marks or locks[-2:] or changes
            marks = marks or answers[-1:]
        if call.status != "busy" or self.case.code == "names-holder":
            marks = marks or changes * (not self._kept)
            removal = _first(each for each in marks if each.removes and each.syscall.file in names)
            claims = [each for each in marks if each is not removal]
            if not any(each in self._kept and each.step == claims[-1].step for each in claims):
                self._keep(_last(each for each in claims if each.creates or each.destination) or _last(claims))
            self._keep(removal, *(each for each in marks[-2:] if marks[-1].syscall.error))

    def _follow_releases(self) -> None:
        """Keeps the release that has left in place what a refused call meets."""
        met = [each.giver for each in self._kept if each.call in self.subjects and each.call.status in ("busy", "")]
        for giver in filter(None, met):
            later = (each for each in self.log.calls if each.worker == giver.call.worker and each.step > giver.step)
            if release := _last(each for each in later if each.kind == "release"):
                self.subjects.insert(0, release)
                self._keep(_last(each for each in release.accesses if each.tells or each.changes))


def _outlines(call: TracedCall) -> Iterator[tuple[Hashable, Access]]:
    """Yields each answer with a key that is the same for the same question in a twin."""
    counts: Counter[Hashable] = Counter()
    for each in call.accesses:
        if each.tells or each.syscall.name == "open":
            counts[outline := (each.database or (each.syscall.name, each.syscall.file), each.name)] += 1
            yield (outline, counts[outline]), each


def _path(call: TracedCall) -> Hashable:
    reply = call.reply and (call.status, call.reply.result)
    return reply, frozenset((each.syscall.name, each.name) for each in call.accesses)


def _turn(call: TracedCall, twin: TracedCall, focus: frozenset[Hashable] | None) -> Access | None:
    """Of the questions that both ask, returns the last one whose answer differs most plainly."""

    def gist(access: Access) -> Hashable:
        value = access.syscall.answer.value
        return access.syscall.error, value > 0, value < 0, bool(access.database) and access.changes

    def giver(access: Access) -> Hashable:
        return access.giver and (access.giver.call.key, access.giver.syscall.name)

    theirs = dict(_outlines(twin))
    pairs = [(own, theirs[key]) for key, own in _outlines(call) if key in theirs]
    pairs = [pair for pair in pairs if not focus or focus & pair[0].things]
    pairs = [(own, other) for own, other in pairs if own.is_given or not own.giver]
    looks = [(own, other) for own, other in pairs if own.tells and not (own.is_on_a_lock or own.changes)]
    return (
        _last(own for own, other in pairs if gist(own) != gist(other))
        or _last(own for own, other in looks if giver(own) != giver(other))
        # Equal answers can still be judged differently: against the time, or from another process.
        or _last(own for own, _ in looks if own.is_given and not focus)
    )


def _published(change: Access) -> Access:
    """A change to a temporary file is told as the rename or link that gives the file its real name."""
    later = (each for each in change.call.accesses if each.order > change.order and each.destination)
    moves = (each for each in later if each.syscall.file == change.name and each.changes)
    return change if change.destination else _first(moves) or change


def _related(accesses: Iterable[Access], to: Access) -> list[Access]:
    return [each for each in accesses if each.things & to.things]


def _first(items: Iterable[Access]) -> Access | None:
    return next(iter(items), None)


def _last(items: Iterable[_T]) -> _T | None:
    return next(reversed(list(items)), None)
