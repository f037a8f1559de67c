"""Tries every schedule within some bounds, breadth-first, so that the first break which it meets is the shortest.

Equal situations are merged. A step that cannot be played in memory waits until the rest of its layer has been, and then
gets a real run, unless one for another step has shown it meanwhile.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product

from lockfuzz.data.history import RESOURCES, WORKERS, Action
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.strategies.explorer.bounds import Allowance, Cost, Goal, Trail
from lockfuzz.strategies.explorer.judge import Offer
from lockfuzz.strategies.explorer.runs import LEAK, Chooser, Move, Runner
from lockfuzz.strategies.explorer.steps import GUARDED_DATA, Mode, Situation, Stepper, Trigger, Walk
from lockfuzz.strategies.explorer.tree import Unknown
from lockfuzz.world.record.trace import IS_WAITING, SLEEPS

MOST_WAITING = 2  # The default search goes no further once more calls than this wait at the same time.
# A call is long if it makes more system calls than the first number, or more of `fcntl` than the second, as in SQLite.
_MOST_POINTS, _MOST_RECORD_LOCKS = 40, 8
_SITUATIONS_IN_A_TURN = 300
_MOST_TRIES = 3  # A step that this many real runs have failed to show is left out.


class Progress:
    """How far a search has come in its current layer, and how long that has taken."""

    def __init__(self) -> None:
        self.share_done = self._last_layer = 0.0
        self._layer_began = time.monotonic()

    def begin_a_layer(self) -> None:
        self._layer_began, self._last_layer = time.monotonic(), time.monotonic() - self._layer_began

    def seconds_left(self, more_layers: int) -> float:
        """Estimates the time to the end of this layer and of some more, from the growth of the last two."""
        spent = time.monotonic() - self._layer_began
        layer = spent / max(self.share_done, 0.05)
        growth = min(max(layer / self._last_layer, 1.0), 2.5) if self._last_layer else 1.0
        return layer - spent + sum(layer * growth**number for number in range(1, more_layers + 1))


class Search:
    def __init__(self, runner: Runner, wanted: Goal, mode: Mode) -> None:
        goal, self.scouting = wanted
        self.goal, self._runner, self._mode = goal, runner, mode
        self.depth = 0  # Every schedule of up to this many steps has been tried.
        self.states, self.is_complete = 0, False
        self.cost = Cost.USUAL
        self._hazards = frozenset(goal.hazards)
        self._allowance, self._progress = Allowance(wanted, mode), Progress()
        self._most_waiting = 0 if self.scouting else MOST_WAITING
        self._stepper: Stepper
        # For each situation, a bit for each number of pauses and faults with which it need not be tried again.
        self._seen: dict[Hashable, int] = {}
        uses = list(product(range(goal.pauses + 1), range(goal.faults + 1)))
        self._covered = {(p, f): sum(1 << n for n, (q, g) in enumerate(uses) if q >= p and g >= f) for p, f in uses}
        self._next: list[Trail] = []
        self._unknown: list[tuple[Trail, Move | None]] = []
        self._nominees: list[tuple[Trail, str]] = []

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
            self._progress.begin_a_layer()
            for number, trail in enumerate(layer, 1):
                self._expand(trail)
                if self._nominees or not number % _SITUATIONS_IN_A_TURN:
                    self._progress.share_done = number / (len(layer) + len(self._unknown))
                    yield from self._confirm()
                    yield
            yield from self._resolve()
            self.depth += 1
        self.is_complete = True

    def seconds_left(self, more_layers: int) -> float:
        """Estimates the time to the end of the goal and of some more layers."""
        return self._progress.seconds_left(max(0, self.goal.steps - self.depth - 1) + more_layers)

    def _expand(self, trail: Trail) -> None:
        try:
            menu = self._allowance.menu(trail)
        except Unknown:
            self._unknown.append((trail, None))
            return
        self.states += 1
        for offer in menu:
            self._try(trail, offer, ())

    def _try(self, trail: Trail, offer: Offer, triggers: tuple[Trigger, ...], extra: int = 0) -> None:
        stepper, allowance = self._stepper, self._allowance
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
            faults += not allowance.is_free(offer)
            pauses -= allowance.is_given_back(trail, offer)
        for trigger in triggers:
            pauses, faults = pauses + (not trigger.error), faults + bool(trigger.error)
        calls = allowance.calls_after(trail, offer) if self.goal.workers else ()
        child = Trail(at, trail, move, pauses, faults, calls, extra)
        turns, ruling, broken = stepper.turns, stepper.ruling, stepper.broken
        if broken or ruling.load or offer.hazard or triggers:
            self._nominate(child, move, broken, ruling.load)
        if not extra and offer.action.resource == RESOURCES[0]:
            self._add(child, broken)
        if ruling.follow_up and not broken and extra <= 2 * TRIES and (at, ruling.follow_up) not in self._seen:
            self._seen[at, ruling.follow_up] = 1
            self._follow_up(child, ruling.follow_up)
        if turns and not extra:
            self._note_long_calls(turns)
            for trigger in allowance.triggers(turns, child, offer, self.depth):
                self._try(trail, offer, (*triggers, trigger))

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

    def _note_long_calls(self, turns: list[tuple[int, Walk]]) -> None:
        for _, walk in turns:
            if len(walk.points) > _MOST_RECORD_LOCKS and self.cost < Cost.LONG_CALLS:
                locks = sum(bool(node.site and node.site.name == "fcntl") for node in walk.points)
                if len(walk.points) > _MOST_POINTS or locks > _MOST_RECORD_LOCKS:
                    self.cost = Cost.LONG_CALLS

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
                self._progress.share_done = done / (done + len(waiting) - number + len(self._unknown))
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
            menu = self._allowance.menu(Trail(at, faults=faults))
            for offer in sorted(menu, key=lambda each: each.action.kind != "resume"):
                try:
                    if offer.action.resource == RESOURCES[0]:
                        self._stepper.step(at, offer)
                except Unknown:
                    faults += bool(offer.hazard)
                    return offer.action
            return None

        return choose
