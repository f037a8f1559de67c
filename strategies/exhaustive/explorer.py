"""Runs the exhaustive search, which tries every schedule within the bounds.

The search is explicit-state model checking of the real lock. It keeps a priority queue of states, those with the fewest
pauses, faults and steps first. From each state it takes every possible action, and then the same action with a pause or
a fault at each system call that was made during it. On top of the bounds, workers probe the lock wherever they ought to
win it.

Two shortcuts make that affordable (see `fingerprint` for what a state is):

- A state that was already reached, under any naming of the workers, is not explored again.
- What a step does depends on its worker's own state and on the shared state, and on no other worker's. So each such
  step runs once on real processes, and is looked up from then on. Orders that differ only in independent system calls
  thereby cost no run at all. Unlike partial-order reduction, this saves runs but still visits those orders.

Each real run checks the state that was predicted for it, though a step that is only looked up is not checked. A target
that turns out not to be deterministic is searched again without either shortcut.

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
from lockfuzz.strategies.endings import probe_until_won, repeat_while_leaking
from lockfuzz.strategies.exhaustive.fingerprint import MID_CALL, Fingerprint, Sensitivity, sensitivity_in
from lockfuzz.strategies.exhaustive.knowledge import ActorChoices, Effect, Knowledge, SensitivityGrew
from lockfuzz.strategies.exhaustive.nodes import COUNTS_AS_A_CALL, ProofNode, points_passed
from lockfuzz.strategies.moves import Move, MoveTrigger, position_of_call, with_move
from lockfuzz.strategies.naming import Abbreviations, Renaming, anonymous, sign_of, worker_of
from lockfuzz.trial.trial import Trial


class _Unpredictable(Exception):
    """Reports that a real run reached a different state from the one that was predicted for it."""


class _OutOfTime(Exception):
    pass


class _RunByAnotherJob(Exception):
    """Reports that another job has already begun the real run that the current state needs."""


class Explorer:
    """Makes one attempt at the exhaustive search, with a fixed way of describing states.

    With `reduce`, it merges equal states and looks up known steps. Without it, every schedule really runs.
    """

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
        # For each state that was reached, this lists the numbers of pauses and faults that were used to reach it.
        self._reached: dict[object, list[tuple[int, int]]] = {}
        # An acquire has already been repeated in these situations, to see whether it leaks descriptors or files.
        self._repeated: set[object] = set()
        # While this is true, a state is left until later if another parallel job has begun the real run that it needs.
        self._defers_to_other_jobs = True
        self._runs = 0

    def explore(self) -> None:
        """Tries every step from every reachable state. Raises `_OutOfTime` if the search is told to stop first.

        A state is put off if another parallel job has begun the real run that it needs. When only such states are left,
        this job runs them itself.
        """
        with self.search.executor.trial() as trial:
            start = ProofNode(
                (), dict.fromkeys(self.workers, ""), Fingerprint(trial, self.sensitivity, self._short).shared()
            )
            self._note_offers(start, trial.state)
        order = itertools.count()
        queue = [(0, 0, 0, next(order), start)]
        put_off: list[tuple[int, int, int, int, ProofNode]] = []
        while queue or put_off:
            if not self.search.should_continue():
                raise _OutOfTime
            self._defers_to_other_jobs, runs = bool(queue), self._runs
            entry = heapq.heappop(queue) if queue else put_off.pop()
            try:
                for child in filter(self._is_new, list(self._children(entry[-1]))):
                    heapq.heappush(queue, (child.pauses, child.faults, len(child.schedule), next(order), child))
                self.states += 1
            except _RunByAnotherJob:
                put_off.append(entry)
            # If this job has just finished a real run, other jobs have probably finished theirs too. So retry the
            # states that were put off because another job was running them.
            while put_off and self._runs > runs:
                heapq.heappush(queue, put_off.pop())

    def _children(self, node: ProofNode) -> Iterator[ProofNode]:
        """Yields the state after each move from the node, including the moves with pauses and faults."""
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
        """Returns the workers that need a real run in this state, to list their actions or check that they can acquire.

        An empty name stands for the actions that have no worker, or for an acquire by a new worker.
        """
        unseen = [actor for actor in self._actors(node) if self._key(node, actor) not in self.known.offers]
        return unseen or self._unprobed(node)

    def _begin(self, run: object, is_known: Callable[[], bool]) -> bool:
        """Claims a run for this job and returns True, or returns False if another job has already shared its result.

        Raises `_RunByAnotherJob` if another job is making the run and this job has other work to do.
        """
        self.known.exchange()
        if is_known():
            return False
        if self._defers_to_other_jobs and self.known.is_anothers(run):
            raise _RunByAnotherJob
        self.known.add("begun", run, os.getpid())
        self.known.exchange()
        return True

    def _actors(self, node: ProofNode) -> list[str]:
        """Returns "" for actions that have no worker, then the workers that have started, and then one that has not.

        Workers that have not started are all alike, so one of them stands for the rest.
        """
        started = [name for name in self.workers if node.own[name]]
        return ["", *started, *[name for name in self.workers if name not in started][:1]]

    def _plain_actions(self, node: ProofNode) -> Iterator[Action]:
        """Yields the actions from the node that are within the bounds, before any pause or error is added to them."""
        unborn = next((name for name in self.workers if not node.own[name]), "")
        for actor in self._actors(node):
            has_calls_left = node.calls_of(actor) < self.bounds.calls
            for action, hazard in self.known.offers[self._key(node, actor)].actions:
                too_many_calls = action.kind in COUNTS_AS_A_CALL and not has_calls_left
                too_many_faults = hazard and node.faults >= self.bounds.faults
                if not (too_many_calls or too_many_faults or (action.child and not unborn)):
                    yield replace(action, worker=actor, child=action.child and unborn)

    def _variants(self, node: ProofNode, move: Move, effect: Effect) -> Iterator[Move]:
        """Yields the move with one more pause or fault at each point that a call passed, as far as the bounds allow."""
        spent = node.after(move, {}, "", effect.hazards)
        may_pause, may_fail = spent.pauses < self.bounds.pauses, spent.faults < self.bounds.faults
        hazards = [HAZARDS[name] for name in sorted(self.search.hazards) if (may_pause if name == PAUSE else may_fail)]
        hazards = [hazard for hazard in hazards if hazard.at_points]
        view = self._view(node, move.action.worker, move.action.child)
        if not hazards:
            return
        for sign, thread in dict.fromkeys((passed.sign, passed.thread) for passed in effect.points):
            worker = worker_of(view.undo(sign, ""))
            call = spent.schedule[position_of_call(MoveTrigger(worker, thread, "", None), spent.schedule)]
            if call.pause:
                continue
            points = [each for each in effect.points if (each.sign, each.thread) == (sign, thread)]
            for hazard in hazards:
                if any(getattr(call, field) for field in hazard.plain):
                    continue
                # Skip the system calls up to and including one that was made to fail. A pause before any of those is
                # already tried, starting from the same step without the failure.
                first = max((number + 1 for number, each in enumerate(points) if each.injected), default=0)
                is_own = (worker, thread) == (move.action.worker, move.action.thread)
                if hazard.name == PAUSE and is_own and self._has_no_first_point(move.action):
                    first = max(first, 1)
                trace = tuple((each.point, each.request) for each in points[first:])
                for change in hazard.changes(View(State(self.search.executor.traits), self.workers, trace), call):
                    yield Move(
                        move.action, move.triggers | {MoveTrigger(worker, thread, *item) for item in change.items()}
                    )

    def _has_no_first_point(self, action: Action) -> bool:
        """Returns whether it would be redundant to pause this action before its first system call.

        A resumed call was already paused just there. For a new call that has done and seen nothing, such a pause is the
        same as starting the call later.
        """
        has_no_past = self.reduce and self.sensitivity in Sensitivity.FILE_TIMES and self.search.hazards == {PAUSE}
        return action.kind == "resume" or (has_no_past and action.kind in CALL_KINDS)

    def _note_offers(self, node: ProofNode, state: State) -> None:
        """Records what each worker can do in a node that a real run has reached. `state` is that run's `State`."""
        names = [name for name in self._actors(node) if name and name not in state.dead]
        # A "probe" action is an acquire that first lets a dead holder's lease run out. For a lock that never reads the
        # clock it is the same as a plain acquire, so it is left out.
        offers = [
            (action, hazard)
            for action, hazard in next_actions(state, self.workers, self.search.hazards)
            if action.resource == RESOURCES[0] and (action.kind != "probe" or Sensitivity.CLOCK in self.sensitivity)
        ]
        offers = [
            (action, hazard) for action, hazard in offers if action.kind not in CALL_KINDS or action.worker in names
        ]
        waited_for = [wait_for(call.action) for call in state.calls.values() if call.was_waited_for]
        offers = [(action, hazard) for action, hazard in offers if action not in waited_for]
        calls = [action for action, hazard in offers if action.kind in CALL_KINDS and not hazard]
        for name in sorted(self.search.hazards):
            offers += [(each, name) for call in calls for each in changed_calls(name, View(state, self.workers), call)]
        for actor in self._actors(node):
            actions = [(action, hazard) for action, hazard in dict.fromkeys(offers) if action.worker == actor]
            self.known.add("offers", self._key(node, actor), ActorChoices(actions, _ought_to_win(state, actor)))

    def _view(self, node: ProofNode, worker: str, child: str = "") -> Renaming:
        """Returns the canonical text of all that a step of this worker can depend on: its own and the shared state."""
        if (worker, child) not in node.views:
            text = f"{sign_of(worker)}{sign_of(child)}{node.own.get(worker, '')}\n{node.shared}"
            node.views[worker, child] = Renaming(text, workers_in_order=self._in_order)
        return node.views[worker, child]

    def _key(self, node: ProofNode, actor: str) -> object:
        """Returns the key under which the search stores what it knows of the worker `actor` in this state.

        That is the worker's possible actions, and whether it has checked that it can acquire the free lock.
        """
        return self._view(node, actor).text if self.reduce else (node.schedule, actor)

    def _effect_key(self, node: ProofNode, move: Move) -> object:
        view = self._view(node, move.action.worker, move.action.child)
        if not self.reduce:
            return view.text, node.schedule, move
        triggers = frozenset(trigger._replace(worker=view.apply(sign_of(trigger.worker))) for trigger in move.triggers)
        return view.text, replace(move.action, worker="", child=""), triggers

    def _take(self, node: ProofNode, move: Move) -> tuple[Effect, ProofNode]:
        """Returns the move's effect and the node that it leads to, after a real run if the effect is not known yet."""
        if not self._knows(node, move) and self._begin(self._effect_key(node, move), lambda: self._knows(node, move)):
            self._run(node, move)
        effect = self.known.effects[self._effect_key(node, move)]
        # The stored effect numbers its workers and inodes in a standard order. Translate those numbers back to the ones
        # that this state uses, and give unused numbers to anything new, such as a file that the step created.
        view = self._view(node, move.action.worker, move.action.child)
        shared, *lines = view.undo(effect.after, node.shared + "".join(node.own.values())).split("\n")
        changed = {worker_of(line[0]): line[1:] for line in lines}
        return effect, node.after(move, node.own | changed, shared, effect.hazards)

    def _knows(self, node: ProofNode, move: Move) -> bool:
        """Returns whether the step's effect is already stored, so that the step need not run on real processes.

        A step that violates an invariant must really run once for each set of hazards and pauses that leads to it.
        """
        effect = self.known.effects.get(self._effect_key(node, move))
        if effect and effect.breaks:
            return _violation_key(effect, node.after(move, {}, "", effect.hazards)) in self.known.shown
        return effect is not None

    def _is_new(self, node: ProofNode) -> bool:
        """Returns whether the node needs exploring, and if so records it as reached.

        It needs none if an equal state was reached with the same hazards, and with no more pauses and no more faults.
        Only a hash of each state is kept.
        """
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
        """Returns whether the worker has made all the calls that the search allows it, and no more faults can occur.

        Such a worker will never act again, so two states that differ only in its past can be treated as equal.
        """
        is_safe = node.faults >= self.bounds.faults or self.search.hazards <= {PAUSE}
        return is_safe and node.calls_of(worker) >= self.bounds.calls and not node.own[worker].startswith(MID_CALL)

    def _run(self, node: ProofNode, move: Move | None) -> None:
        """Runs the node's schedule on real processes, then the move if there is one, and then any probe that is due.

        While the workers are alive, the run goes on with moves that are not known yet, which saves a run for each.
        Raises `_Unpredictable` if the schedule does not lead to the state that the node describes.
        """
        if not self.search.should_continue():
            raise _OutOfTime
        with self.search.executor.trial() as trial:
            fingerprint = Fingerprint(trial, self.sensitivity, self._short)
            for action in with_move(node.schedule, move)[:-1] if move else node.schedule:
                self._observed(trial, fingerprint, action)
            own, shared = {name: fingerprint.local(name) for name in self.workers}, fingerprint.shared()
            if self.reduce and _outline(own, shared) != _outline(node.own, node.shared):
                raise _Unpredictable
            # The real state matches the predicted one, but its text may list files and locks in another order. Keep the
            # real text.
            node.own, node.shared, node.views = own, shared, {}
            self._note_offers(node, trial.state)
            while move:
                node = self._step(trial, fingerprint, node, move)
                move = self._unknown_move(node) if self.reduce and not trial.has_hung else None
            self._probe(trial, node)
        self._runs += 1
        self.known.exchange()
        self.search.finished(trial, EXHAUSTIVE)

    def _observed(self, trial: Trial, fingerprint: Fingerprint, action: Action) -> Event | None:
        """Runs one action and adds its event to the fingerprint.

        Raises `SensitivityGrew` if the step shows that states need a finer description.
        """
        event = trial.step(action)
        if event:
            if (sensitivity := sensitivity_in(event, trial.world.clock_readers)) not in self.sensitivity:
                raise SensitivityGrew(sensitivity)
            fingerprint.add(event)
        return event

    def _step(self, trial: Trial, fingerprint: Fingerprint, node: ProofNode, move: Move) -> ProofNode:
        """Makes one move in a real run, stores its effect, and returns the node that it leads to."""
        cases, event = len(trial.cases), self._observed(trial, fingerprint, with_move(node.schedule, move)[-1])
        own, shared = {name: fingerprint.local(name) for name in self.workers}, fingerprint.shared()
        after = "\n".join([shared, *(sign_of(name) + text for name, text in own.items() if text != node.own[name])])
        key, view = self._effect_key(node, move), self._view(node, move.action.worker, move.action.child)
        # The calls of `view.apply` below change the `Renaming` that `node.views` has cached, so the cache is dropped.
        node.views = {}
        effect = Effect(
            view.apply(after),
            trial.uses[-1] if event else frozenset(),
            tuple(each._replace(sign=view.apply(each.sign)) for each in points_passed(trial.history)) if event else (),
            frozenset(case.code for case in trial.cases[cases:]),
        )
        child = node.after(move, own, shared, effect.hazards)
        self.known.add("effects", key, effect)
        if effect.breaks:
            self.known.add("shown", _violation_key(effect, child))
        self._note_offers(child, trial.state)
        return child

    def _unknown_move(self, node: ProofNode) -> Move | None:
        """Returns a next step that no parallel job has run or begun, and that the run in progress can still take.

        A pause or an error is set up when a call starts or resumes, so the run cannot add one to a call that is already
        under way.
        """
        known = self.known
        known.exchange()
        for move in map(Move, self._plain_actions(node)):
            effect = known.effects.get(self._effect_key(node, move))
            candidates = self._variants(node, move, effect) if effect else [move]
            for each in candidates:
                key = self._effect_key(node, each)
                if not (each.is_late or key in known.effects or known.is_anothers(key)):
                    return each
        return None

    def _unprobed(self, node: ProofNode) -> list[str]:
        """Returns the actors that ought to win the lock in this node and have not tried. "" stands for a new worker."""
        keys = {actor: self._key(node, actor) for actor in self._actors(node)}
        due = (actor for actor, key in keys.items() if self.known.offers[key].ought_to_win)
        probed = self.known.probed
        return [actor for actor in due if not any(hazards <= node.hazards for hazards in probed.get(keys[actor], ()))]

    def _probe(self, trial: Trial, node: ProofNode) -> None:
        """Ends a real run by having a worker try to acquire where it ought to win, if that is still unchecked here.

        In simple states, it also repeats an acquire to see whether descriptors or files leak. These calls do not count
        against the search's bounds. The states that they lead to are not recorded, so the run explores no further.
        """
        state, newcomer = trial.state, WORKERS[len(self.workers)]
        if unprobed := self._unprobed(node):
            actor = unprobed[0]
            key = self._key(node, actor)
            self.known.add("probed", key, self.known.probed.get(key, frozenset()) | {node.hazards})
            probe = Action("probe", actor or newcomer, self.known.offers[key].ought_to_win)
            probe_until_won(state, trial.step, probe)
            trial.step(replace(probe, kind="release"))
        situation = len(state.holds), tuple(file.name for file in state.files), node.hazards
        is_plain = not (node.pauses or state.calls or trial.cases) and (not state.holds or len(node.schedule) == 1)
        if is_plain and situation not in self._repeated:
            self._repeated.add(situation)
            repeat_while_leaking(state, trial.step, Action("acquire", newcomer))


def _ought_to_win(state: State, actor: str) -> str:
    """Returns the resource that the actor must get if it tries, or "" if there is none.

    Where nobody holds, any idle worker must win the lock. Where somebody holds, a new worker (the actor "") must win
    the second resource.
    """
    if actor and (state.holds or actor not in state.idle_workers):
        return ""
    is_calm = state.traits.has_second_resource and not (state.had_a_fault_or_pause or state.calls)
    resource = RESOURCES[1] if is_calm and state.holds else RESOURCES[0]
    return resource if state.is_free(resource) else ""


def _violation_key(effect: Effect, node: ProofNode) -> object:
    """Returns a key for the effect's violations, together with the hazards and pauses that led to them."""
    return effect.breaks, node.hazards, frozenset(action.pause for action in node.schedule)


def _outline(own: dict[str, str], shared: str) -> object:
    """Returns a state without its names or the order of its shared parts, for comparing a run with its prediction."""
    return [anonymous(text) for text in own.values()], sorted(anonymous(shared).split("|"))


def explore(search: SearchContext) -> str:
    """Runs the exhaustive search, and returns a sentence that says what it covered, or "" if it was cut short.

    The search starts again whenever states turn out to need a finer description, or a run contradicts a prediction.
    """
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
            # The prediction may have failed only because it came from another parallel job, whose server has another
            # port, for example. So first search again without sharing results between jobs. If that fails too, run
            # every schedule for real, without merging states or looking up steps.
            if notes:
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
