"""Tries every schedule within some bounds, breadth-first, so that the first break which it meets is the shortest.

Equal situations are merged. A step that cannot be played in memory waits until the rest of its layer has been, and then
gets a real run, unless one for another step has shown it meanwhile.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from lockfuzz.data.history import RESOURCES, WORKERS, Action, Point
from lockfuzz.data.results import Claim
from lockfuzz.hazards import ACTION_KINDS, HAZARDS
from lockfuzz.hazards.base import View
from lockfuzz.hazards.clock import long_jump
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.explorer.judge import Offer
from lockfuzz.strategies.explorer.runs import LEAK, Chooser, Move, Runner
from lockfuzz.strategies.explorer.steps import GUARDED_DATA, Mode, Situation, Stepper, Trigger, Walk
from lockfuzz.strategies.explorer.stores import Sight
from lockfuzz.strategies.explorer.tree import Node, Unknown
from lockfuzz.world.trace import IS_WAITING, SLEEPS

MOST_WAITING = 2  # The default search goes no further once more calls than this wait at the same time.
# A call is long if it makes more system calls than the first number, or more of `fcntl` than the second, as in SQLite.
_MOST_POINTS, _MOST_RECORD_LOCKS = 40, 8
_SITUATIONS_IN_A_TURN = 300
_MOST_TRIES = 3  # A step that this many real runs have failed to show is left out.
# These actions count against a bound on a worker's calls. A holder's `work` has a bound of its own.
_COUNTED = frozenset(CALL_KINDS.keys() - {"work"} | {"exit"})


class Cost(IntEnum):
    """Kinds of lock, by how many real runs they need. The more they need, the lower their floor."""

    USUAL = 0
    KEEPS_TIME = 1  # Each length of jump, and each poll, shows it a time that it has not seen.
    LONG_CALLS = 2
    HIDDEN = 3


class Scouting(IntEnum):
    """A *scout* is a search that leaves out what costs most real runs, in order to go deeper. It claims nothing.

    In its schedules no call waits or is paused while it has a kernel lock, a holder works once and asks `held()` only
    when in doubt, and all jumps in time have one length.
    """

    NONE = 0
    ALL = 1
    HOLDERS = 2  # Only a worker that holds the lock is paused.
    TICKS = 3  # The clock ticks, so that no two readings are equal.


class Goal(NamedTuple):
    claim: Claim
    scouting: Scouting = Scouting.NONE

    def covers(self, other: "Goal") -> bool:
        is_as_wide = self.scouting <= other.scouting < Scouting.TICKS or self.scouting == other.scouting
        return is_as_wide and self.claim.covers(other.claim)


def _is_scouted(offer: Offer, may_probe: bool) -> bool:
    action, state = offer.action, offer.judge.state
    if action.kind in ("work", "check") and (hold := state.hold_of(action)):
        return not hold.works if action.kind == "work" else bool(hold.doubt)
    return action == long_jump(state.traits) if action.kind == "clock" else action.kind != "probe" or may_probe


class Trail(NamedTuple):
    """A situation, and the shortest way to it."""

    at: Situation
    before: "Trail | None" = None
    move: Move | None = None
    pauses: int = 0
    faults: int = 0
    calls: tuple[int, ...] = ()  # How many calls each worker has made, if there is a bound on that.
    extra: int = 0  # How many of its last steps only test whether the lock is free.

    @property
    def moves(self) -> list[Move]:
        return [*self.before.moves, self.move] if self.before and self.move else []


class Search:
    def __init__(self, runner: Runner, wanted: Goal, mode: Mode) -> None:
        goal, self.scouting = wanted
        self.goal, self._runner, self._mode = goal, runner, mode
        self.depth = 0  # Every schedule of up to this many steps has been tried.
        self.states, self.is_complete = 0, False
        self.cost = Cost.USUAL
        self._hazards = frozenset(goal.hazards)
        self._failing = sorted(name for name in goal.hazards if HAZARDS[name].at_points and name != PAUSE)
        self._most_waiting = 0 if self.scouting else MOST_WAITING
        self._stepper: Stepper
        # For each situation, a bit for each number of pauses and faults with which it need not be tried again.
        self._seen: dict[Hashable, int] = {}
        uses = list(product(range(goal.pauses + 1), range(goal.faults + 1)))
        self._covered = {(p, f): sum(1 << n for n, (q, g) in enumerate(uses) if q >= p and g >= f) for p, f in uses}
        self._next: list[Trail] = []
        self._unknown: list[tuple[Trail, Move | None]] = []
        self._nominees: list[tuple[Trail, str]] = []
        self._errors: dict[Hashable, list[str]] = {}
        self._layer_began, self._last_layer, self._share_done = time.monotonic(), 0.0, 0.0

    def turns(self) -> Iterator[None]:
        """Yields after each real run, and now and then in between."""
        runner = self._runner
        if not runner.knowledge.latest:
            runner.run([Move(Action("acquire", WORKERS[0]), is_a_birth=True)], Mode(), self._hazards)
            yield
        self._stepper = Stepper(runner.knowledge.memory, self._mode)
        self._next = [Trail(self._stepper.start(runner.knowledge.first_store(self._mode)))]
        while self._next and (self.depth < self.goal.steps or not self.goal.steps):
            layer, self._next = self._next, []
            self._layer_began, self._last_layer = time.monotonic(), time.monotonic() - self._layer_began
            for number, trail in enumerate(layer, 1):
                self._expand(trail)
                if self._nominees or not number % _SITUATIONS_IN_A_TURN:
                    self._share_done = number / (len(layer) + len(self._unknown))
                    yield from self._confirm()
                    yield
            yield from self._resolve()
            self.depth += 1
        self.is_complete = True

    def seconds_left(self, more_layers: int) -> float:
        """Estimates the time to the end of the goal and of some more layers, from the growth of the last two."""
        spent = time.monotonic() - self._layer_began
        layer = spent / max(self._share_done, 0.05)
        growth = min(max(layer / self._last_layer, 1.0), 2.5) if self._last_layer else 1.0
        layers = max(0, self.goal.steps - self.depth - 1) + more_layers
        return layer - spent + sum(layer * growth**number for number in range(1, layers + 1))

    def _expand(self, trail: Trail) -> None:
        try:
            menu = self._menu(trail)
        except Unknown:
            self._unknown.append((trail, None))
            return
        self.states += 1
        for offer in menu:
            self._try(trail, offer, ())

    def _menu(self, trail: Trail) -> list[Offer]:
        at, goal = trail.at, self.goal
        sight = (at.store.sight or (None if at.minds or trail.before else Sight())) if self._mode.counts else None
        menu = at.judge.menu(self._hazards, at.newcomer, self._mode.forgets, sight)
        if trail.faults >= goal.faults:
            menu = [offer for offer in menu if not offer.hazard or self._is_free(offer)]
        if self.scouting:
            menu = [offer for offer in menu if _is_scouted(offer, "crash" in goal.hazards)]
        return [offer for offer in menu if self._is_within_counts(trail, offer)] if goal.workers else menu

    def _is_free(self, offer: Offer) -> bool:
        """A mount is no fault. Nor is a crash, a beat or a required call that may lead up to the lane's own hazard."""
        kind, is_in_a_lane = offer.action.kind, bool(self.goal.steps and self._mode.counts)
        is_required = kind in CALL_KINDS and any(offer.hazard in HAZARDS[name].requires for name in self._hazards)
        is_a_mount = ACTION_KINDS[kind].is_a_setting and not HAZARDS[offer.hazard].at_points
        return is_a_mount or (is_in_a_lane and (is_required or kind in ("crash", "beat")))

    def _is_given_back(self, trail: Trail, offer: Offer) -> bool:
        """Beyond the floor, a pause in which the worker is killed counts as part of that fault."""
        call = offer.action.kind == "crash" and offer.judge.state.call_of(offer.action)
        return bool(call and call.paused_at and trail.pauses and max(self.goal.pauses, self.goal.faults) > 1)

    def _is_within_counts(self, trail: Trail, offer: Offer) -> bool:
        action, goal = offer.action, self.goal
        if offer.is_a_birth or action.child or offer.slot >= len(trail.calls):
            return len(trail.calls) < goal.workers
        if action.kind == "wait":
            call = trail.at.judge.state.call_of(action)
            return not (call and call.was_waited_for)
        return not self._is_counted(offer) or trail.calls[offer.slot] < goal.calls

    def _is_counted(self, offer: Offer) -> bool:
        return offer.action.kind in _COUNTED or offer.action.kind == offer.judge.state.traits.entry

    def _try(self, trail: Trail, offer: Offer, triggers: tuple[Trigger, ...], extra: int = 0) -> None:
        stepper, goal = self._stepper, self.goal
        move = Move(offer.action, triggers, offer.is_a_birth, offer.hazard, extra)
        try:
            at = stepper.step(trail.at, offer, triggers)
        except Unknown:
            self._unknown.append((trail, move))
            return
        if at is None:
            return
        pauses, faults = trail.pauses, trail.faults
        if offer.hazard and not extra:
            faults += not self._is_free(offer)
            pauses -= self._is_given_back(trail, offer)
        for trigger in triggers:
            pauses, faults = pauses + (not trigger.error), faults + bool(trigger.error)
        child = Trail(at, trail, move, pauses, faults, self._calls_after(trail, offer) if goal.workers else (), extra)
        turns, ruling, broken = stepper.turns, stepper.ruling, stepper.broken
        if broken or ruling.load or offer.hazard or triggers:
            self._nominate(child, move, broken, ruling.load)
        if not extra and offer.action.resource == RESOURCES[0]:
            self._add(child, broken)
        if ruling.follow_up and not broken and extra <= 2 * TRIES and (at, ruling.follow_up) not in self._seen:
            self._seen[at, ruling.follow_up] = 1
            self._follow_up(child, ruling.follow_up)
        if turns and not extra:
            for trigger in self._triggers(turns, child, offer):
                self._try(trail, offer, (*triggers, trigger))

    def _calls_after(self, trail: Trail, offer: Offer) -> tuple[int, ...]:
        calls = trail.calls + (0,) * (offer.is_a_birth or bool(offer.action.child))
        return tuple(each + (slot == offer.slot and self._is_counted(offer)) for slot, each in enumerate(calls))

    def _add(self, trail: Trail, broken: tuple[str, ...]) -> None:
        """Adds a situation to the next layer, unless an earlier visit covers it."""
        at, goal = trail.at, self.goal
        key = (at, trail.calls) if goal.workers else at
        covered, seen = self._covered[trail.pauses, trail.faults], self._seen.get(key, 0)
        if seen & covered == covered:
            return
        if not (at.store.shared or self._mode.ticks):
            self.cost = Cost.HIDDEN
        elif at.judge.waiting and any(mind.node.flags == SLEEPS | IS_WAITING for mind in at.minds):
            self.cost = max(self.cost, Cost.KEEPS_TIME)
        if at.judge.log and not at.judge.calling and (at.store, at.judge.log) not in self._stepper.tree.judged:
            if trail.pauses or trail.faults:
                self._unknown.append((trail, Move(Action(""))))
            else:
                self._stepper.tree.judged.add((at.store, at.judge.log))
        # Data that is wrong stays wrong, so all that follows would break too.
        goes_on = GUARDED_DATA not in broken and (goal.workers or at.judge.waiting <= self._most_waiting)
        if goes_on and self.depth + 1 != goal.steps:
            self._seen[key] = seen | covered
            self._next.append(trail)

    def _follow_up(self, trail: Trail, action: Action) -> None:
        if action.worker not in trail.at.judge.state.living or (self._mode.forgets and action.kind == "probe"):
            action = replace(action, worker=WORKERS[trail.at.newcomer], thread=0, slot=0)
        self._try(trail, trail.at.judge.offer(action), (), trail.extra + 1)

    def _triggers(self, turns: list[tuple[int, Walk]], trail: Trail, offer: Offer) -> list[Trigger]:
        """Returns each further pause or fault that the bounds allow in the step that has just been played."""
        found = []
        assert trail.before
        # A pause in the last step could break something only through a call that waits or a thread that sleeps.
        has_a_future = self.depth + 1 != self.goal.steps or any(mind.node.flags for mind in trail.before.at.minds)
        for slot, walk in turns:
            if len(walk.points) > _MOST_RECORD_LOCKS and self.cost < Cost.LONG_CALLS:
                locks = sum(bool(node.site and node.site.name == "fcntl") for node in walk.points)
                is_long = len(walk.points) > _MOST_POINTS or locks > _MOST_RECORD_LOCKS
                self.cost = Cost.LONG_CALLS if is_long else self.cost
            may_pause = self.scouting is not Scouting.HOLDERS or offer.judge.state.is_holding(WORKERS[slot])
            if has_a_future and may_pause and trail.pauses < self.goal.pauses:
                sites = walk.pauses.keys() - walk.locked if self.scouting else walk.pauses
                found += [Trigger(slot, node.site) for node in walk.points if node.site and node.site in sites]
            for node in walk.points if self._failing and trail.faults < self.goal.faults else ():
                found += [Trigger(slot, node.site, each) for each in self._errors_at(node, slot, offer) if node.site]
        return found

    def _errors_at(self, node: Node, slot: int, offer: Offer) -> list[str]:
        assert node.site and node.request
        state = offer.judge.state
        call = state.calls.get((WORKERS[slot], node.site.thread))
        action = call.action if call else offer.action
        if (call and call.has_met_a_fault) or action.fault or action.kind not in CALL_KINDS.keys() - {"probe"}:
            return []
        if (key := (node.request.outline, action.kind, action.thread, state.mount)) not in self._errors:
            view = View(state, (), [(Point(node.site.name), node.request)])
            names = (name for name in self._failing if state.mount or not HAZARDS[name].comes_after)
            faults = (each.get("fault") for name in names for each in HAZARDS[name].changes(view, action))
            self._errors[key] = [each.error for each in faults if each and each.at.syscall == node.site.name]
        return self._errors[key]

    def _nominate(self, trail: Trail, move: Move, broken: tuple[str, ...], load: tuple[str, int] | None) -> None:
        """Asks for a real run of a break, of the first use of each hazard, and of a count that may be leaking."""
        runner, shared = self._runner, trail.at.store.shared
        self._nominees += [(trail, code) for code in broken if runner.is_worth_a_run(code, trail.moves)]
        use = move.hazard or (move.triggers and (move.triggers[-1].error or PAUSE))
        # A hazard that is not promised gets few turns, so it is run during each pause, and the ending sees further.
        is_unpromised = move.hazard and move.hazard not in runner.promised
        sites = frozenset(mind.node.site for mind in trail.at.minds if is_unpromised and mind.is_paused)
        if use and (use, sites) not in runner.uses:
            runner.uses.add((use, sites))
            self._nominees.append((trail, ""))
        if load and runner.loads[load[0]] < (count := load[1] + len(shared.inodes if shared else ())):
            runner.loads[load[0]] = count
            self._nominees.append((trail, LEAK))

    def _confirm(self) -> Iterator[None]:
        while self._nominees:
            trail, code = self._nominees.pop(0)
            if code in ("", LEAK) or self._runner.is_worth_a_run(code, trail.moves):
                self._runner.confirm(trail.moves, code, self._mode, self._hazards)
                yield

    def _resolve(self) -> Iterator[None]:
        """Makes real runs until every step of the layer is known."""
        runner, done = self._runner, 0
        while self._unknown:
            # Each job begins at another place, so that they seldom make the same run.
            first = len(self._unknown) * runner.job[0] // runner.job[1]
            waiting, self._unknown = self._unknown[first:] + self._unknown[:first], []
            for number, (trail, move) in enumerate(waiting):
                tries = 0
                while tries <= _MOST_TRIES and not self._is_settled(trail, move):
                    if not runner.hear_from_other_jobs() and (tries := tries + 1) <= _MOST_TRIES:
                        moves = [*trail.moves, move] if move and move.action.kind else trail.moves
                        runner.run(moves, self._mode, self._hazards, self._next_unknown(trail, move))
                    yield
                runner.knowledge.gaps += tries > _MOST_TRIES
                done += 1
                self._share_done = done / (done + len(waiting) - number + len(self._unknown))
                yield from self._confirm()
                if not done % _SITUATIONS_IN_A_TURN:
                    yield

    def _is_settled(self, trail: Trail, move: Move | None) -> bool:
        """Plays a step that was unknown, and returns whether that has become possible."""
        at = trail.at
        if move is None:
            if at.store.sight:
                self._expand(trail)
            return bool(at.store.sight)
        if not move.action.kind:
            return (at.store, at.judge.log) in self._stepper.tree.judged
        before = len(self._unknown)
        self._try(trail, at.judge.offer(move.action), move.triggers, move.extra)
        return self._unknown[before:] != [(trail, move)] or not self._unknown.pop()

    def _next_unknown(self, trail: Trail, move: Move | None) -> Chooser:
        """Returns a function that leads a real run on to further steps which are unknown, and within the bounds."""
        steps, is_a_fault = self.depth + 1, move and (move.hazard or any(each.error for each in move.triggers))
        faults, is_a_step = trail.faults + bool(is_a_fault), move and not move.extra

        def choose(at: Situation) -> Action | None:
            nonlocal steps, faults
            if (steps := steps + 1) > self.goal.steps or not is_a_step or at.judge.waiting > self._most_waiting:
                return None
            for offer in sorted(self._menu(Trail(at, faults=faults)), key=lambda each: each.action.kind != "resume"):
                try:
                    if offer.action.resource == RESOURCES[0]:
                        self._stepper.step(at, offer)
                except Unknown:
                    faults += bool(offer.hazard)
                    return offer.action
            return None

        return choose
