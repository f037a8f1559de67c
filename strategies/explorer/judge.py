"""The oracle's state as a value, so that equal states are merged and each of their steps is worked out once.

In memory the oracle only nominates. What it takes for a break is reported only if a real run breaks too.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, cast

from lockfuzz.data import history
from lockfuzz.data.history import BACKGROUND, RESOURCES, WORKERS, Action, Death, Event, Point, Reply, Syscall
from lockfuzz.data.target import SIGNALS, Traits
from lockfuzz.hazards import ACTION_KINDS, HAZARDS, SEMANTICS
from lockfuzz.hazards.base import View
from lockfuzz.hazards.calls import seconds_before_a_probe
from lockfuzz.oracle import transitions
from lockfuzz.oracle.invariants import INVARIANTS
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import CALL_KINDS, Call, Hold, Sight, State, Step
from lockfuzz.strategies.actions import changed_calls, keeps_time, next_actions, wait_for
from lockfuzz.strategies.explorer.tree import Fact, Unknown
from lockfuzz.trial.verifier import Verifier
from lockfuzz.world.time.clock import SECOND

_MODELLED = frozenset((*CALL_KINDS, "resume", "wait", "exit", "crash", "clock"))
WITH_A_TURN = _MODELLED - {"wait", "clock", "beat"}  # These actions begin with a turn of their own worker.
_ANYWHERE = Point(history.ANY)
# For each turn of a step: the worker's slot, what it did, and when the turn began.
Said = tuple[tuple[int, tuple[Fact, ...], int], ...]


class _Unseen:
    """Stands in for the sight of files that no real run has shown."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Unknown


class Ruling(NamedTuple):
    judge: "Judge"
    broken: tuple[str, ...]
    to_verify: tuple[tuple[str, int, int], ...]  # The arguments of each call of `verify` that is now due.
    # If a contender has just been kept from a lock that ought to be free, the step that tests it further.
    follow_up: Action | None
    load: tuple[str, int] | None  # If a used worker is idle again after one whole call: its status and descriptors.


class Offer:
    """An action that a judge's state allows, with all that playing it needs."""

    def __init__(self, judge: "Judge", action: Action) -> None:
        state, kind, traits = judge.state, action.kind, judge.state.traits
        self.action, self.judge = action, judge
        self.hazard = ""  # The hazard of which it is a use, if any.
        self.slot = WORKERS.index(action.worker) if action.worker else -1
        self.is_a_birth = kind in CALL_KINDS and action.worker not in state.living
        is_plain = not (action.pause or action.fault or action.alias or action.container or action.beside)
        self.is_modelled = kind in _MODELLED and is_plain and action.thread != 1
        # What the worker is told, if the step begins with a turn of its own.
        self.order = ""
        if kind in WITH_A_TURN:
            told = traits.entry if CALL_KINDS.get(kind) == "acquire" else kind
            self.order = repr(replace(action, kind=told, worker=action.worker if judge.model.tells_names else ""))
        # All that decides how much time passes before the worker's turn, and after it.
        self.before = seconds_before_a_probe(state) if kind == "probe" else 0.0
        self.after: Hashable = None if self.order else (kind, action.seconds, action.thread)
        if kind == "wait":
            self.after = self.after, state.past.had_a_fault_or_pause
        self.rulings: dict[tuple[Said, int, int], Ruling] = {}

    def ruling(self, said: Said, called_at: int, elapsed: int) -> Ruling:
        if (ruling := self.rulings.get(key := (said, called_at, elapsed))) is None:
            ruling = self.rulings[key] = self.judge.rule_on(self.action, said, called_at, elapsed)
        return ruling


class Judges:
    def __init__(self, traits: Traits, *, knows_the_dead: bool) -> None:
        self._all: dict[Hashable, Judge] = {}
        self._knows_the_dead = knows_the_dead
        self.model = model_of(traits)
        # A leak shows in a count that grows over many steps. As state, that count would keep equal states apart.
        checks = [each for each in self.model.new_checks() if not INVARIANTS[each[0]].is_growth]
        self.first = self.one_with(self.model.new_state(), checks, Verifier(), ())

    def one_with(self, state: State, checks: list[Any], verifier: Verifier, log: tuple[Hashable, ...]) -> "Judge":
        self._drop_what_cannot_matter(state)
        counts = [tuple(getattr(check, "__dict__", {}).values()) for _, check in checks]
        key = state.value(), state.step.died, tuple(counts), verifier.may_have_changed, log
        if key not in self._all:
            self._all[key] = Judge(self, state, checks, verifier, log)
        return self._all[key]

    def _drop_what_cannot_matter(self, state: State) -> None:
        """Forgets the latest step, and counts all times from now."""
        traits, now = state.traits, state.time

        def moved(time: float) -> float:
            return round(time - now, 9) if traits.lease.seconds else 0.0

        timed: set[Hold | Call] = {*state.holds, *state.calls.values()}
        for each in timed.union(call.hold for call in state.calls.values() if call.hold):
            since = "renewed" if isinstance(each, Hold) else "began"
            is_held_up = traits.lease.renews and each.held_up_until >= getattr(each, since)
            each.held_up_until = moved(each.held_up_until) if is_held_up else -math.inf
            setattr(each, since, moved(getattr(each, since)))
        for call in state.calls.values():
            call.has_written &= bool(traits.lease.seconds)
        state.past.last_change = max(round(state.past.last_change - now, 9), -traits.lease.seconds_to_expire)
        state.time, state.step = 0.0, Step(died=state.step.died if self._knows_the_dead else ())
        state.past.had_a_pause &= not self.model.is_judged_at_the_end
        state.past.has_refused_a_writer &= traits.has_shared
        state.dead = state.dead[-1:] if self._knows_the_dead else ("",) * bool(state.dead)


def _slots(names: Iterable[str]) -> int:
    return sum({1 << WORKERS.index(name) for name in names})


class Judge:
    def __init__(
        self, judges: Judges, state: State, checks: list[Any], verifier: Verifier, log: tuple[Hashable, ...]
    ) -> None:
        self._judges, self.state, self._checks, self._verifier = judges, state, checks, verifier
        self.model = judges.model
        self.log = log  # For a race, all that its serial orders are made from.
        self.idle = _slots(name for name in state.living if not state.holds_or_calls(name))
        self.calling = tuple(WORKERS.index(name) for name, _ in state.calls)  # The oldest call comes first.
        self.waiting = sum(not call.paused_at for call in state.calls.values())
        self._offers: dict[Action, Offer] = {}
        self._menus: dict[Hashable, list[Offer]] = {}
        self._without: dict[int, Judge] = {}

    def offer(self, action: Action) -> Offer:
        if action.kind == "acquire" and self.state.traits.operations:
            action = replace(action, kind="work")
        if action.pause and action.pause.syscall != history.LINE:
            action = replace(action, pause=None)
        if action.fault and action.fault.at.syscall != history.AWAIT:
            action = replace(action, fault=None)
        if action not in self._offers:
            self._offers[action] = Offer(self, action)
        return self._offers[action]

    def menu(self, hazards: frozenset[str], newcomer: int, forgets: bool, sight: Sight | None) -> list[Offer]:
        """Returns each possible next step. Raises `Unknown` if a hazard needs a `sight`, and there is none."""
        if (menu := self._menus.get(key := (hazards, newcomer, forgets, sight))) is None:
            menu = []
            for action, hazard in self._actions(hazards, WORKERS[newcomer], sight):
                offer = self.offer(action)
                is_retired = forgets and offer.slot >= 0 and self.idle >> offer.slot & 1
                if offer not in menu and (action.kind == "exit" or not is_retired):
                    offer.hazard = hazard
                    menu.append(offer)
            self._menus[key] = menu
        return menu

    def _actions(self, hazards: frozenset[str], newcomer: str, sight: Sight | None) -> Iterator[tuple[Action, str]]:
        state = copy(self.state)
        state.sight = sight or cast(Sight, _Unseen())
        traits, view = state.traits, View(state, (newcomer,))
        changers = sorted(name for name in hazards if HAZARDS[name].plain)
        for action, hazard in next_actions(state, view.workers, hazards):
            # Where no time passes before it, a probe is an acquire. With no handler, SIGTERM is SIGKILL.
            if action.kind == "probe" and (self.model.is_judged_at_the_end or not keeps_time(traits)):
                continue
            if action.how == "SIGTERM" and SIGNALS not in traits.uses:
                continue
            if action.resource == RESOURCES[0] or action.worker == newcomer:
                yield action, hazard
            if action.kind in CALL_KINDS and action.kind != "probe" and action.resource == RESOURCES[0]:
                fitting = (name for name in changers if hazard in ("", *HAZARDS[name].requires))  # Both are one fault.
                yield from ((each, name) for name in fitting for each in changed_calls(name, view, action))

    def without(self, slots: int) -> "Judge":
        """Returns the judge that has forgotten these idle workers."""
        if slots not in self._without:
            state = self.state.copy()
            state.living = {name: life for name, life in state.living.items() if not _slots(name) & slots}
            state.dead = state.dead or ("",)
            self._without[slots] = self._judges.one_with(state, self._checks, self._verifier, self.log)
        return self._without[slots]

    def rule_on(self, action: Action, said: Said, called_at: int, elapsed: int) -> Ruling:
        state, checks, verifier = self.state.copy(), [(c, copy(k)) for c, k in self._checks], copy(self._verifier)
        transitions.begin(state, action)
        SEMANTICS.mark(state, action)
        event = _event(state, action, said, called_at, elapsed)
        transitions.finish(state, event)
        due = verifier.due(state, event) if state.traits.has_work else []
        verifier.may_have_changed &= state.traits.has_work
        broken = tuple(code for code, check in checks if any(check(state, event)))
        log = self.log + self.model.gist_of(event)
        whole = [(reply.status, reply.descriptors) for call, reply in state.step.ended if call is state.step.started]
        is_idle_again = action.worker in self.state.living and action.worker in state.living
        load = whole[0] if whole and is_idle_again and not state.is_holding(action.worker) else None
        to_verify = tuple((name, *state.past.works_on(name)) for name in due)
        follow_up = None if state.step.has_won or self.model.is_judged_at_the_end else _follow_up(state, action)
        return Ruling(self._judges.one_with(state, checks, verifier, log), broken, to_verify, follow_up, load)


def _follow_up(state: State, action: Action) -> Action | None:
    if action.kind in ("acquire", "probe") and state.call_of(action) and state.is_open_to(action):
        step = wait_for(action)
    elif refused := [call.action for call, reply in state.step.ended if reply.status == "busy"]:
        step = replace(refused[0], kind="probe", pause=None, fault=None)
    else:
        return None
    return step if ACTION_KINDS[step.kind].applies(state, step) else None


def _event(state: State, action: Action, said: Said, called_at: int, elapsed: int) -> Event:
    syscalls, replies, deaths, lost, granted = [], [], [], [], []
    for slot, facts, began in said:
        worker = WORKERS[slot]
        for fact in facts:
            if fact.kind in ("write", "fault"):
                syscall = Syscall(worker, "", fact.text, "", fact.number, fact.thread, fault=fact.text)
                syscall.writes, syscall.injected = fact.kind == "write", fact.kind == "fault"
                syscall.time, syscall.since = (began + fact.delay) / SECOND, began / SECOND
                syscalls.append(syscall)
            elif fact.kind == "reply" and (worker, fact.thread) in state.calls:
                reply = Reply(worker, fact.text, fact.thread, faulted=fact.is_faulted, descriptors=fact.number)
                reply.at, reply.result = _ANYWHERE if fact.text == "paused" else None, fact.result
                reply.names = "" if fact.names is None else WORKERS[fact.names] if fact.names >= 0 else "a stranger"
                replies.append(reply)
                granted += [worker] * fact.is_granted
            elif fact.kind == "death":
                deaths.append(Death(worker, fact.number, fact.is_faulted))
            elif fact.kind == "lost session":
                lost.append(worker)
    accounted = {(each.worker, each.thread) for each in replies} | {(each.worker, BACKGROUND) for each in deaths}
    for (worker, thread), call in state.calls.items():
        if thread == BACKGROUND and not call.paused_at and (worker, thread) not in accounted:
            replies.append(Reply(worker, "rested", thread))
    event = Event(action, elapsed / SECOND, tuple(replies), tuple(syscalls), tuple(deaths))
    event.lost, event.granted, event.called_at = tuple(lost), tuple(granted), called_at / SECOND
    return event
