"""Every schedule within the bounds, those with the fewest pauses, faults and steps first.

Two things make that affordable (see `fingerprint` for what a state is):

- A state that was already reached, under any naming of the workers, is not explored again.
- What a step does depends on its worker's own state and on the shared state, and on no other worker's.
  So each such step runs once on real processes, and is looked up from then on. Orders that differ only in
  independent system calls thereby cost no run at all.

Each real run checks the state that was predicted for it, though a step that is only looked up is not checked.
A target that turns out not to be deterministic is searched again without either shortcut.

Jobs share what they learn: see `knowledge`.
"""

import heapq
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from lockfuzz.data.history import RESOURCES, WORKERS, Action, Event
from lockfuzz.data.results import EXHAUSTIVE
from lockfuzz.data.words import count
from lockfuzz.hazards import HAZARDS
from lockfuzz.hazards.base import View
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.state import CALL_KINDS, State
from lockfuzz.strategies.actions import changed_calls, next_actions, wait_for
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.endings import insist, repeat
from lockfuzz.strategies.exhaustive.fingerprint import MID_CALL, Fingerprint, Sensitivity, sensitivity_in
from lockfuzz.strategies.exhaustive.knowledge import ActorChoices, Effect, Knowledge, SensitivityGrew
from lockfuzz.strategies.exhaustive.nodes import COUNTS_AS_A_CALL, ProofNode, points_passed
from lockfuzz.strategies.moves import Arm, Move, armed, carrier_of
from lockfuzz.strategies.naming import Abbreviations, Renaming, anonymous, sign_of, worker_of
from lockfuzz.trial.trial import Trial


class _Unpredictable(Exception):
    pass


class _OutOfTime(Exception):
    pass


class _Begun(Exception):
    """Another job is at the run that this state needs."""


class Explorer:
    def __init__(self, search: SearchContext, known: Knowledge, sensitivity: Sensitivity, *, reduce: bool) -> None:
        self.search = search
        self.known = known
        self.bounds = search.settings.bounds
        self.sensitivity = sensitivity
        self.reduce = reduce
        self.workers = WORKERS[: self.bounds.workers]
        self.states = 0
        self._in_order = Sensitivity.PIDS in sensitivity
        self._short = Abbreviations(workers_in_order=self._in_order)
        self._reached: dict[object, list[tuple[int, int]]] = {}
        self._repeated: set[object] = set()
        self._gives_way = True
        self._runs = 0

    def explore(self) -> None:
        with self.search.executor.trial() as trial:
            start = ProofNode(
                (), dict.fromkeys(self.workers, ""), Fingerprint(trial, self.sensitivity, self._short).shared()
            )
            self._note_offers(start, trial.state)
        order = itertools.count()
        queue = [(0, 0, 0, next(order), start)]
        put_off: list[tuple[int, int, int, int, ProofNode]] = []
        while queue or put_off:
            if not self.search.goes_on():
                raise _OutOfTime
            self._gives_way, runs = bool(queue), self._runs
            entry = heapq.heappop(queue) if queue else put_off.pop()
            try:
                for child in filter(self._is_new, list(self._children(entry[-1]))):
                    heapq.heappush(queue, (child.pauses, child.faults, len(child.schedule), next(order), child))
                self.states += 1
            except _Begun:
                put_off.append(entry)
            while put_off and self._runs > runs:  # the others will have ended a run too
                heapq.heappush(queue, put_off.pop())

    def _children(self, node: ProofNode) -> Iterator[ProofNode]:
        while unknown := self._unknown_actors(node):
            if self._begin((self._key(node, unknown[0]), node.hazards), lambda: not self._unknown_actors(node)):
                self._run(node, None)
        moves = deque(map(Move, self._plain_actions(node)))
        seen = set(moves)
        while moves:
            move = moves.popleft()
            effect, child = self._take(node, move)
            yield child
            variants = [each for each in self._variants(node, move, effect) if each not in seen]
            seen.update(variants)
            moves += variants

    def _unknown_actors(self, node: ProofNode) -> list[str]:
        unseen = [actor for actor in self._actors(node) if self._key(node, actor) not in self.known.offers]
        return unseen or self._unprobed(node)

    def _begin(self, run: object, is_known: Callable[[], bool]) -> bool:
        """Say whether this job must make the run."""
        self.known.exchange()
        if is_known():
            return False
        if self._gives_way and self.known.is_anothers(run):
            raise _Begun
        self.known.add("begun", run, os.getpid())
        self.known.exchange()
        return True

    def _actors(self, node: ProofNode) -> list[str]:
        """Workers that have not started are all alike, so one of them stands for the rest. "" is no worker."""
        started = [name for name in self.workers if node.own[name]]
        return ["", *started, *[name for name in self.workers if name not in started][:1]]

    def _plain_actions(self, node: ProofNode) -> Iterator[Action]:
        unborn = next((name for name in self.workers if not node.own[name]), "")
        for actor in self._actors(node):
            has_calls_left = node.calls_of(actor) < self.bounds.calls
            for action, hazard in self.known.offers[self._key(node, actor)].actions:
                too_many_calls = action.kind in COUNTS_AS_A_CALL and not has_calls_left
                too_many_faults = hazard and node.faults >= self.bounds.faults
                if not (too_many_calls or too_many_faults or (action.child and not unborn)):
                    yield replace(action, worker=actor, child=action.child and unborn)

    def _variants(self, node: ProofNode, move: Move, effect: Effect) -> Iterator[Move]:
        """The same move, with one more pause or fault at a point that some call passed in it."""
        spent = node.after(move, {}, "", effect.hazards)
        has_room = {True: spent.pauses < self.bounds.pauses, False: spent.faults < self.bounds.faults}
        hazards = [HAZARDS[name] for name in sorted(self.search.hazards) if has_room[name == PAUSE]]
        hazards = [hazard for hazard in hazards if hazard.at_points]
        view = self._view(node, move.action.worker, move.action.child)
        for sign, thread in dict.fromkeys(passed[:2] for passed in effect.points) if hazards else ():
            worker = worker_of(view.undo(sign, ""))
            call = spent.schedule[carrier_of(Arm(worker, thread, "", None), spent.schedule)]
            points = [each for each in effect.points if each[:2] == (sign, thread)]
            for hazard in hazards if not call.pause else ():
                if any(getattr(call, field) for field in hazard.plain):
                    continue
                # A pause before the fault is another move's.
                first = max((number + 1 for number, each in enumerate(points) if each.injected), default=0)
                is_own = (worker, thread) == (move.action.worker, move.action.thread)
                if hazard.name == PAUSE and is_own and self._has_no_first_point(move.action):
                    first = max(first, 1)
                trace = tuple((each.point, each.detail) for each in points[first:])
                for change in hazard.changes(View(State(self.search.executor.traits), self.workers, trace), call):
                    yield Move(move.action, move.arms | {Arm(worker, thread, *item) for item in change.items()})

    def _has_no_first_point(self, action: Action) -> bool:
        """A call that resumes is already there. And to stop before anything is done or seen is only to start later."""
        has_no_past = self.reduce and self.sensitivity in Sensitivity.FILE_TIMES and self.search.hazards == {PAUSE}
        return action.kind == "resume" or (has_no_past and action.kind in CALL_KINDS)

    def _note_offers(self, node: ProofNode, state: State) -> None:
        names = [name for name in self._actors(node) if name and name not in state.dead]
        # A probe differs from an acquire only for a lock that looks at the clock.
        offers = [
            (action, hazard)
            for action, hazard in next_actions(state, self.workers, self.search.hazards)
            if action.resource == RESOURCES[0] and (action.kind != "probe" or Sensitivity.CLOCK in self.sensitivity)
        ]
        offers = [each for each in offers if each[0].kind not in CALL_KINDS or each[0].worker in names]
        waited_for = [wait_for(call.action) for call in state.calls.values() if call.was_waited_for]
        offers = [each for each in offers if each[0] not in waited_for]
        calls = [action for action, hazard in offers if action.kind in CALL_KINDS and not hazard]
        for name in sorted(self.search.hazards):
            offers += [(each, name) for call in calls for each in changed_calls(name, View(state, self.workers), call)]
        for actor in self._actors(node):
            actions = [each for each in dict.fromkeys(offers) if each[0].worker == actor]
            self.known.add("offers", self._key(node, actor), ActorChoices(actions, _ought_to_win(state, actor)))

    def _view(self, node: ProofNode, worker: str, child: str = "") -> Renaming:
        """All that a step of this worker can depend on."""
        if (worker, child) not in node.views:
            text = f"{sign_of(worker)}{sign_of(child)}{node.own.get(worker, '')}\n{node.shared}"
            node.views[worker, child] = Renaming(text, workers_in_order=self._in_order)
        return node.views[worker, child]

    def _key(self, node: ProofNode, actor: str) -> object:
        return self._view(node, actor).text if self.reduce else (node.schedule, actor)

    def _effect_key(self, node: ProofNode, move: Move) -> object:
        view = self._view(node, move.action.worker, move.action.child)
        if not self.reduce:
            return view.text, node.schedule, move
        arms = frozenset(arm._replace(worker=view.apply(sign_of(arm.worker))) for arm in move.arms)
        return view.text, replace(move.action, worker="", child=""), arms

    def _take(self, node: ProofNode, move: Move) -> tuple[Effect, ProofNode]:
        if not self._knows(node, move) and self._begin(self._effect_key(node, move), lambda: self._knows(node, move)):
            self._run(node, move)
        effect = self.known.effects[self._effect_key(node, move)]
        # The effect is in the names of its view. Put this state's own names back, and new ones for what is new.
        view = self._view(node, move.action.worker, move.action.child)
        shared, *lines = view.undo(effect.after, node.shared + "".join(node.own.values())).split("\n")
        changed = {worker_of(line[0]): line[1:] for line in lines}
        return effect, node.after(move, node.own | changed, shared, effect.hazards)

    def _knows(self, node: ProofNode, move: Move) -> bool:
        """A break is shown for real under each set of hazards and of pauses that leads to it."""
        effect = self.known.effects.get(self._effect_key(node, move))
        if effect and effect.breaks:
            return _sight(effect, node.after(move, {}, "", effect.hazards)) in self.known.shown
        return effect is not None

    def _is_new(self, node: ProofNode) -> bool:
        if not self.reduce:
            return True
        own = {name: "done" if self._is_done(node, name) else text for name, text in node.own.items()}
        workers = list(own) if self._in_order else sorted(own, key=lambda name: anonymous(own[name]))
        lines = [*(sign_of(name) + own[name] for name in workers), node.shared]
        text = Renaming("\n".join(lines), workers_in_order=self._in_order).text
        earlier = self._reached.setdefault((hash(text), node.hazards - {PAUSE}), [])
        if any(pauses <= node.pauses and faults <= node.faults for pauses, faults in earlier):
            return False
        earlier.append((node.pauses, node.faults))
        return True

    def _is_done(self, node: ProofNode, worker: str) -> bool:
        """One that has made all its calls, and can come to no harm, has no future to tell it from another."""
        is_safe = node.faults >= self.bounds.faults or self.search.hazards <= {PAUSE}
        return is_safe and node.calls_of(worker) >= self.bounds.calls and not node.own[worker].startswith(MID_CALL)

    def _run(self, node: ProofNode, move: Move | None) -> None:
        """Go to a state for real, and make the move or a probe.

        While the workers are there, go on with moves that nothing is known of yet, which saves a run for each.
        """
        if not self.search.goes_on():
            raise _OutOfTime
        with self.search.executor.trial() as trial:
            fingerprint = Fingerprint(trial, self.sensitivity, self._short)
            for action in armed(node.schedule, move)[:-1] if move else node.schedule:
                self._observed(trial, fingerprint, action)
            own, shared = {name: fingerprint.local(name) for name in self.workers}, fingerprint.shared()
            if self.reduce and _outline(own, shared) != _outline(node.own, node.shared):
                raise _Unpredictable
            node.own, node.shared, node.views = own, shared, {}  # the same, but perhaps listed in another order
            self._note_offers(node, trial.state)
            while move:
                node = self._step(trial, fingerprint, node, move)
                move = self._unknown_move(node) if self.reduce and not trial.has_hung else None
            self._probe(trial, node)
        self._runs += 1
        self.known.exchange()
        self.search.finished(trial, EXHAUSTIVE)

    def _observed(self, trial: Trial, fingerprint: Fingerprint, action: Action) -> Event | None:
        event = trial.step(action)
        if event:
            if (sensitivity := sensitivity_in(event, trial.world.clock_readers)) not in self.sensitivity:
                raise SensitivityGrew(sensitivity)
            fingerprint.add(event)
        return event

    def _step(self, trial: Trial, fingerprint: Fingerprint, node: ProofNode, move: Move) -> ProofNode:
        cases, event = len(trial.cases), self._observed(trial, fingerprint, armed(node.schedule, move)[-1])
        own, shared = {name: fingerprint.local(name) for name in self.workers}, fingerprint.shared()
        after = "\n".join([shared, *(sign_of(name) + text for name, text in own.items() if text != node.own[name])])
        key, view = self._effect_key(node, move), self._view(node, move.action.worker, move.action.child)
        node.views = {}  # this one is about to learn the names that are new
        effect = Effect(
            view.apply(after),
            trial.uses[-1] if event else frozenset(),
            tuple(each._replace(sign=view.apply(each.sign)) for each in points_passed(trial.history)) if event else (),
            frozenset(case.code for case in trial.cases[cases:]),
        )
        child = node.after(move, own, shared, effect.hazards)
        self.known.add("effects", key, effect)
        if effect.breaks:
            self.known.add("shown", _sight(effect, child))
        self._note_offers(child, trial.state)
        return child

    def _unknown_move(self, node: ProofNode) -> Move | None:
        known = self.known
        known.exchange()
        for move in map(Move, self._plain_actions(node)):
            effect = known.effects.get(self._effect_key(node, move))
            for each in self._variants(node, move, effect) if effect else [move]:
                key = self._effect_key(node, each)
                if not (each.is_late or key in known.effects or known.is_anothers(key)):
                    return each
        return None

    def _unprobed(self, node: ProofNode) -> list[str]:
        """The actors that ought to win here, and have not tried. "" stands for a newcomer."""
        keys = {actor: self._key(node, actor) for actor in self._actors(node)}
        due = (actor for actor, key in keys.items() if self.known.offers[key].ought_to_win)
        probed = self.known.probed
        return [actor for actor in due if not any(hazards <= node.hazards for hazards in probed.get(keys[actor], ()))]

    def _probe(self, trial: Trial, node: ProofNode) -> None:
        """These tries come on top of the bounds, and after them the run is off the map."""
        state, newcomer = trial.state, WORKERS[len(self.workers)]
        for actor in self._unprobed(node)[:1]:
            key = self._key(node, actor)
            self.known.add("probed", key, self.known.probed.get(key, frozenset()) | {node.hazards})
            probe = Action("probe", actor or newcomer, self.known.offers[key].ought_to_win)
            insist(state, trial.step, probe)
            trial.step(replace(probe, kind="release"))
        situation = len(state.holds), tuple(file.name for file in state.files), node.hazards
        is_plain = not (node.pauses or state.calls or trial.cases) and (not state.holds or len(node.schedule) == 1)
        if is_plain and situation not in self._repeated:
            self._repeated.add(situation)
            repeat(state, trial.step, Action("acquire", newcomer))


def _ought_to_win(state: State, actor: str) -> str:
    """Where nobody holds, anyone must win; where someone does, a newcomer must win another resource."""
    if actor and (state.holds or actor not in state.idle_workers):
        return ""
    is_calm = state.traits.has_second_resource and not (state.unclean or state.calls)
    resource = RESOURCES[1] if is_calm and state.holds else RESOURCES[0]
    return resource if state.is_free(resource) else ""


def _sight(effect: Effect, node: ProofNode) -> object:
    return effect.breaks, node.hazards, frozenset(action.pause for action in node.schedule)


def _outline(own: dict[str, str], shared: str) -> object:
    return [anonymous(text) for text in own.values()], sorted(anonymous(shared).split("|"))


def explore(search: SearchContext) -> str:
    """Say what was covered. If the budget ended first, say nothing."""
    bounds, sensitivity = search.settings.bounds, Sensitivity(0)
    reduce, notes = bounds.reduce, search.settings.shared_notes
    while True:
        try:
            with closing(Knowledge(notes, sensitivity, reduce=reduce)) as known:
                explorer = Explorer(search, known, sensitivity, reduce=reduce)
                explorer.explore()
            break
        except SensitivityGrew as more:
            sensitivity |= more.sensitivity
        except _Unpredictable:
            if notes:  # it may only differ from job to job, as a server's port does
                notes = ""
            else:
                reduce, notes = False, search.settings.shared_notes
        except _OutOfTime:
            return ""
    others = ", ".join(sorted(search.hazards - {PAUSE}))
    parts = [
        f"{bounds.workers} workers",
        f"{count(bounds.calls, 'call')} each (an exit counts as one)",
        count(bounds.pauses if PAUSE in search.hazards else 0, "pause"),
        f"{bounds.faults} of {others}" if others else "no other hazard",
    ]
    covered = f"every schedule on one resource with up to {', '.join(parts)}: {explorer.states:,} states."
    return (
        covered if reduce == bounds.reduce else f"{covered} The lock acts by chance, and each schedule ran only once."
    )
