"""Tries every schedule within some bounds, breadth-first, so that the first break which it meets is the shortest.

Equal situations are merged. A step that cannot be played in memory waits until the rest of its layer has been, and then
gets a real run, unless one for another step has shown it meanwhile.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from enum import IntEnum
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
from lockfuzz.strategies.explorer.tree import Node, Unknown
from lockfuzz.world.trace import IS_WAITING, SLEEPS

MOST_WAITING = 2  # The default search goes no further once more calls than this wait at the same time.
# A call is long if it makes more system calls than the first number, or more calls of `fcntl` than the second, as
# each transaction of SQLite does.
_MOST_POINTS, _MOST_RECORD_LOCKS = 40, 8
_SITUATIONS_IN_A_TURN = 300
# A step that this many real runs have failed to show is left out.
_MOST_TRIES = 3
# These actions count against a bound on a worker's calls. A holder's `work` has a bound of its own.
_COUNTED = frozenset(CALL_KINDS.keys() - {"work"} | {"exit"})


class Scouting(IntEnum):
    """A *scout* is a search that leaves out what costs most real runs, in order to go deeper. It claims nothing.

    In its schedules no call waits or is paused while it has a kernel lock, a holder works once, and all jumps in time
    have one length.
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


def _is_scouted(offer: Offer) -> bool:
    action, state = offer.action, offer.judge.state
    if action.kind == "work" and (hold := state.hold_of(action)):
        return not hold.works
    return action.kind not in ("probe", "clock") or action == long_jump(state.traits)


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
        self.is_complete = False
        self.states = 0
        self.gaps = 0  # Counts the steps that did not repeat, so that what follows them was not tried.
        self.has_hidden_stores = self.has_polls = self.has_long_calls = False
        self._hazards = frozenset(goal.hazards)
        self._failing = sorted(name for name in goal.hazards if HAZARDS[name].at_points and name != PAUSE)
        self._most_waiting = 0 if self.scouting else MOST_WAITING
        self._needs_sight = any(HAZARDS[name].picks_a_file for name in goal.hazards)
        self._stepper: Stepper
        # For each situation, a bit for each number of pauses and faults with which it need not be tried again.
        self._seen: dict[Hashable, int] = {}
        width = goal.faults + 1
        costs = [divmod(number, width) for number in range((goal.pauses + 1) * width)]
        self._covered = {
            cost: sum(1 << number for number, (p, f) in enumerate(costs) if p >= cost[0] and f >= cost[1])
            for cost in costs
        }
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
        at = trail.at
        if self._needs_sight and at.store.sight is None and trail.before:
            self._unknown.append((trail, None))
            return
        self.states += 1
        for offer in self._menu(trail):
            self._try(trail, offer, ())

    def _menu(self, trail: Trail) -> list[Offer]:
        at, goal = trail.at, self.goal
        sight = at.store.sight if self._needs_sight else None
        menu = at.judge.menu(self._hazards, at.newcomer, self._mode.forgets, sight)
        if trail.faults >= goal.faults:
            menu = [offer for offer in menu if not offer.hazard or self._is_free(offer)]
        if self.scouting:
            menu = list(filter(_is_scouted, menu))
        return [offer for offer in menu if self._is_within_counts(trail, offer)] if goal.workers else menu

    def _is_free(self, offer: Offer) -> bool:
        """A setting is no fault. Nor is a crash or a beat in the lane of another hazard, which it may lead up to."""
        is_a_prelude = self.goal.steps and self._mode.counts and offer.action.kind in ("crash", "beat")
        return bool(is_a_prelude) or ACTION_KINDS[offer.action.kind].is_a_setting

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
        if broken or (ruling.load and not offer.is_a_birth) or offer.hazard or triggers:
            self._nominate(child, broken, ruling.load)
        if self._add(child, offer, broken) and ruling.follow_up and extra < 2 * TRIES:
            self._follow_up(child, ruling.follow_up)
        if turns and not extra:
            for trigger in self._triggers(turns, child, offer):
                self._try(trail, offer, (*triggers, trigger))

    def _calls_after(self, trail: Trail, offer: Offer) -> tuple[int, ...]:
        calls = trail.calls + (0,) * (offer.is_a_birth or bool(offer.action.child))
        return tuple(each + (slot == offer.slot and self._is_counted(offer)) for slot, each in enumerate(calls))

    def _add(self, trail: Trail, offer: Offer, broken: tuple[str, ...]) -> bool:
        """Adds a situation to the next layer, unless an earlier visit covers it. Returns whether it is new."""
        at, goal = trail.at, self.goal
        if trail.extra or offer.action.resource != RESOURCES[0]:
            return not broken
        key = (at, trail.calls) if goal.workers else at
        covered, seen = self._covered[trail.pauses, trail.faults], self._seen.get(key, 0)
        if seen & covered == covered:
            return False
        self.has_hidden_stores |= not (at.store.shared or self._mode.ticks)
        if at.judge.waiting and not self.has_polls:
            self.has_polls = any(mind.node.flags == SLEEPS | IS_WAITING for mind in at.minds)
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
        return not broken

    def _follow_up(self, trail: Trail, action: Action) -> None:
        at = trail.at
        is_gone = action.worker not in at.judge.state.living
        if is_gone or (self._mode.forgets and action.kind == "probe"):
            action = replace(action, worker=WORKERS[at.newcomer], thread=0, slot=0)
        self._try(trail, at.judge.offer(action), (), trail.extra + 1)

    def _triggers(self, turns: list[tuple[int, Walk]], trail: Trail, offer: Offer) -> list[Trigger]:
        """Returns each further pause or fault that the bounds allow in the step that has just been played."""
        found = []
        # A pause in the last step could break something only through a call that waits or a thread that sleeps.
        assert trail.before
        has_a_future = self.depth + 1 != self.goal.steps or any(mind.node.flags for mind in trail.before.at.minds)
        for slot, walk in turns:
            if len(walk.points) > _MOST_RECORD_LOCKS and not self.has_long_calls:
                locks = sum(bool(node.site and node.site.name == "fcntl") for node in walk.points)
                self.has_long_calls = len(walk.points) > _MOST_POINTS or locks > _MOST_RECORD_LOCKS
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

    def _nominate(self, trail: Trail, broken: tuple[str, ...], load: tuple[str, int] | None) -> None:
        """Asks for a real run of a break, of the first use of each hazard, and of a count that may be leaking."""
        runner, move = self._runner, trail.move
        assert move
        self._nominees += [(trail, code) for code in broken if runner.is_worth_a_run(code, trail.moves)]
        use = move.hazard or (move.triggers and (move.triggers[-1].error or PAUSE))
        if use and use not in runner.uses:
            runner.uses.add(use)
            runner.offered |= {use, *(name for name in self._failing if use in getattr(HAZARDS[name], "errors", ()))}
            self._nominees.append((trail, ""))
        is_idle = move.action.worker in trail.at.judge.state.living and not trail.at.judge.state.is_holding(
            move.action.worker
        )
        if (
            load
            and load[0] in ("busy", "released", "worked")
            and is_idle
            and not (move.is_a_birth or trail.at.judge.log)
        ):
            count = load[1] + (len(trail.at.store.shared.inodes) if trail.at.store.shared else 0)
            if runner.loads[load[0]] < count and runner.loads[load[0], "runs"] < 2 * _MOST_TRIES:
                runner.loads[load[0]] = count
                runner.loads[load[0], "runs"] += 1
                self._nominees.append((trail, LEAK))

    def _confirm(self) -> Iterator[None]:
        while self._nominees:
            trail, code = self._nominees.pop(0)
            if code in ("", LEAK) or self._runner.is_worth_a_run(code, trail.moves):
                self._runner.confirm(trail.moves, code, self._mode, self._hazards)
                yield

    def _resolve(self) -> Iterator[None]:
        """Makes real runs until every step of the layer is known."""
        runner, tries = self._runner, Counter[Hashable]()
        done = 0
        while self._unknown:
            waiting, self._unknown = runner.in_this_jobs_order(self._unknown), []
            for number, (trail, move) in enumerate(waiting):
                while not self._is_settled(trail, move):
                    if runner.hear_from_other_jobs():
                        yield
                        continue
                    if (tried := tries[id(trail), move]) == _MOST_TRIES:
                        self.gaps += 1
                        break
                    tries[id(trail), move] = tried + 1
                    moves = [*trail.moves, move] if move and move.action.kind else trail.moves
                    runner.run(moves, self._mode, self._hazards, self._next_unknown(trail, move))
                    yield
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
        if self._unknown[before:] == [(trail, move)]:
            del self._unknown[before:]
            return False
        return True

    def _next_unknown(self, trail: Trail, move: Move | None) -> Chooser:
        """Returns a function that leads a real run on to further steps which are unknown, and within the bounds."""
        steps, faults = (
            self.depth + 1,
            trail.faults + bool(move and (move.hazard or any(each.error for each in move.triggers))),
        )

        def choose(at: Situation) -> Action | None:
            nonlocal steps, faults
            if (
                (steps := steps + 1) > self.goal.steps
                or not move
                or move.extra
                or at.judge.waiting > self._most_waiting
            ):
                return None
            for offer in self._menu(Trail(at, faults=faults)):
                if offer.action.resource != RESOURCES[0]:
                    continue
                try:
                    self._stepper.step(at, offer)
                except Unknown:
                    faults += bool(offer.hazard)
                    return offer.action
            return None

        return choose
