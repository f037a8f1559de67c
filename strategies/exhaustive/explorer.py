"""Every schedule within the bounds, those with the fewest pauses, faults and steps first.

Two things make that affordable (see `fingerprint` for what a state is):

- A state that was already reached, under any naming of the workers, is not explored again.
- What a step does depends on its worker's own state and on the shared state, and on no other worker's.
  So each such step runs once on real processes, and is looked up from then on. Orders that differ only in
  independent system calls thereby cost no run at all.

Each real run checks the state that was predicted for it, though a step that is only looked up is not checked.
A target that turns out not to be deterministic is searched again without either shortcut.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from lockfuzz.data.history import RESOURCES, WORKERS, Action, Point, Schedule
from lockfuzz.data.words import count
from lockfuzz.hazards import HAZARDS, OPERATIONS
from lockfuzz.hazards.calls import next_calls
from lockfuzz.hazards.pause import PAUSE, resumes
from lockfuzz.oracle.invariants.progress import TRIES
from lockfuzz.oracle.model import CALL_KINDS, State
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.exhaustive.fingerprint import PAUSED, Fingerprint, Renaming, anonymous, sign_of
from lockfuzz.trial.executor import Trial

_COUNTS_AS_A_CALL = (*CALL_KINDS, "exit")


class _Unpredictable(Exception):
    pass


class _OutOfTime(Exception):
    pass


@dataclass(slots=True)
class Node:
    schedule: Schedule
    own: dict[str, str]  # each worker's state; empty for one that has not started
    shared: str
    pauses: int = 0
    faults: int = 0
    hazards: frozenset[str] = frozenset()

    def calls_of(self, worker: str) -> int:
        return sum(action.worker == worker and action.kind in _COUNTS_AS_A_CALL for action in self.schedule)

    def view_of(self, worker: str, child: str = "") -> Renaming:
        """All that a step of this worker can depend on."""
        return Renaming(f"{sign_of(worker)}{sign_of(child)}{self.own.get(worker, '')}\n{self.shared}")


@dataclass(frozen=True, slots=True)
class Effect:
    """What one step did, in the names of the view that it was taken from."""

    after: str  # the shared state, then a line for each worker that changed
    hazards: frozenset[str]
    points: tuple[tuple[Point, str], ...]
    breaks: frozenset[str]


@dataclass(slots=True)
class _PointsView:
    state: State
    workers: Sequence[str]
    known_points: Sequence[tuple[Point, str]] = field(default_factory=tuple)

    def points(self, call: Action) -> Sequence[tuple[Point, str]]:
        return self.known_points


class Explorer:
    def __init__(self, search: SearchContext, *, reduce: bool) -> None:
        self.search = search
        self.bounds = search.settings.bounds
        self.reduce = reduce
        self.workers = WORKERS[: self.bounds.workers]
        self.states = 0
        self._offers: dict[object, list[tuple[Action, str]]] = {}
        self._effects: dict[object, Effect] = {}
        self._reached: dict[object, list[tuple[int, int]]] = {}
        self._probed: set[object] = set()
        self._shown: set[object] = set()

    def explore(self) -> None:
        with self.search.executor.trial() as trial:
            start = Node((), dict.fromkeys(self.workers, ""), Fingerprint(trial).shared())
            self._note_offers(start, trial.state)
        order = itertools.count()
        queue = [(0, 0, 0, next(order), start)]
        while queue:
            node = heapq.heappop(queue)[-1]
            if not self.search.goes_on():
                raise _OutOfTime
            self.states += 1
            for child in self._children(node):
                if self._is_new(child):
                    heapq.heappush(queue, (child.pauses, child.faults, len(child.schedule), next(order), child))

    def _children(self, node: Node) -> Iterator[Node]:
        if any(self._key(node, actor) not in self._offers for actor in self._actors(node)):
            self._run(node, None)
        for action in list(self._plain_actions(node)):
            effect, child = self._take(node, action)
            yield child
            yield from (self._take(node, variant)[1] for variant in self._variants(node, action, effect))

    def _actors(self, node: Node) -> list[str]:
        """Workers that have not started are all alike, so one of them stands for the rest."""
        started = [name for name in self.workers if node.own[name]]
        return ["", *started, *[name for name in self.workers if name not in started][:1]]

    def _plain_actions(self, node: Node) -> Iterator[Action]:
        unborn = next((name for name in self.workers if not node.own[name]), "")
        for actor in self._actors(node):
            for action, hazard in self._offers.get(self._key(node, actor), ()):
                too_many_calls = action.kind in _COUNTS_AS_A_CALL and node.calls_of(actor) >= self.bounds.calls
                too_many_faults = hazard and node.faults >= self.bounds.faults
                if not (too_many_calls or too_many_faults or (action.child and not unborn)):
                    yield replace(action, worker=actor, child=action.child and unborn)

    def _variants(self, node: Node, action: Action, effect: Effect) -> Iterator[Action]:
        """The same call, paused or failed at each of its points."""
        if action.kind not in (*CALL_KINDS, "resume"):
            return
        hazards = self.search.hazards
        spare_faults = self.bounds.faults - node.faults - bool(effect.hazards - {PAUSE})
        if PAUSE in hazards and node.pauses < self.bounds.pauses:
            skip = int(action.kind == "resume")  # its first point is where it is
            yield from (replace(action, pause=point) for point, _ in effect.points[skip:])
        view = _PointsView(State(self.search.executor.traits), self.workers, effect.points[action.kind == "resume" :])
        for name in sorted(hazards - {PAUSE}) if spare_faults > 0 else ():
            if HAZARDS[name].at_points:
                yield from (replace(action, **change) for change in HAZARDS[name].changes(view, action))

    def _note_offers(self, node: Node, state: State) -> None:
        view = _PointsView(state, self.workers)
        names = [name for name in self._actors(node) if name and name not in state.dead]
        calls = [call for name in names for call in next_calls(state, name, RESOURCES[0])]
        waits = [Action("wait", *lane[:1], thread=lane[1]) for lane in state.calls]
        waits = [wait for wait in waits if wait not in node.schedule]
        offers = [
            (action, "") for action in (*calls, *resumes(state), *waits, *(Action("exit", name) for name in names))
        ]
        for name in sorted(self.search.hazards):
            hazard = HAZARDS[name]
            offers += [(action, name) for action in hazard.actions(view)]
            offers += [(replace(call, **change), name) for call in calls for change in hazard.changes(view, call)]
        usable = [
            (action, hazard)
            for action, hazard in dict.fromkeys(offers)
            if OPERATIONS[action.kind].applies(state, action)
        ]
        for actor in self._actors(node):
            self._offers[self._key(node, actor)] = [each for each in usable if each[0].worker == actor]

    def _key(self, node: Node, actor: str) -> object:
        return node.view_of(actor).text if self.reduce else (node.schedule, actor)

    def _effect_key(self, node: Node, action: Action) -> object:
        if not self.reduce:
            return node.schedule, action
        return node.view_of(action.worker, action.child).text, replace(action, worker="", child="")

    def _take(self, node: Node, action: Action) -> tuple[Effect, Node]:
        effect = self._effects.get(self._effect_key(node, action))
        # A break is shown for real under each set of hazards that leads to it.
        if effect is None or (effect.breaks and (effect.breaks, node.hazards | effect.hazards) not in self._shown):
            self._run(node, action)
            effect = self._effects[self._effect_key(node, action)]
        # The effect is in the names of its view. Put this state's own names back, and new ones for new inodes.
        context = f"{node.shared}{''.join(node.own.values())}{sign_of(WORKERS[-1])}"
        shared, *lines = node.view_of(action.worker, action.child).undo(effect.after, context).split("\n")
        changed = {name: line[1:] for line in lines for name in self.workers if line[0] == sign_of(name)}
        return effect, _after(node, action, node.own | changed, shared, effect.hazards)

    def _is_new(self, node: Node) -> bool:
        if not self.reduce:
            return True
        own = {name: "done" if self._is_done(node, name) else text for name, text in node.own.items()}
        workers = sorted(own, key=lambda name: anonymous(own[name]))
        text = Renaming("\n".join([*(sign_of(name) + own[name] for name in workers), node.shared])).text
        earlier = self._reached.setdefault((hash(text), node.hazards - {PAUSE}), [])
        if any(pauses <= node.pauses and faults <= node.faults for pauses, faults in earlier):
            return False
        earlier.append((node.pauses, node.faults))
        return True

    def _is_done(self, node: Node, worker: str) -> bool:
        """One that has made all its calls, and can come to no harm, has no future to tell it from another."""
        is_safe = node.faults >= self.bounds.faults or self.search.hazards <= {PAUSE}
        return is_safe and node.calls_of(worker) >= self.bounds.calls and PAUSED not in node.own[worker]

    def _run(self, node: Node, action: Action | None) -> None:
        """Go to a state for real and take the step, if one is given.

        While the workers are there, go on with steps that nothing is known of yet, which saves a run for each.
        """
        if not self.search.goes_on():
            raise _OutOfTime
        with self.search.executor.trial() as trial:
            fingerprint = Fingerprint(trial)
            for earlier in node.schedule:
                if event := trial.step(earlier):
                    fingerprint.add(event)
            own, shared = {name: fingerprint.local(name) for name in self.workers}, fingerprint.shared()
            if self.reduce and _outline(own, shared) != _outline(node.own, node.shared):
                raise _Unpredictable
            node.own, node.shared = own, shared  # the same, but perhaps listed in another order
            self._note_offers(node, trial.state)
            if action:
                node = self._step(trial, fingerprint, node, action)
            while not self._probe(trial, node) and self.reduce and (action := self._unknown_step(node)):
                node = self._step(trial, fingerprint, node, action)
        self.search.finished(trial)

    def _step(self, trial: Trial, fingerprint: Fingerprint, node: Node, action: Action) -> Node:
        cases, event = len(trial.cases), trial.step(action)
        if event:
            fingerprint.add(event)
        own, shared = {name: fingerprint.local(name) for name in self.workers}, fingerprint.shared()
        after = "\n".join([shared, *(sign_of(name) + text for name, text in own.items() if text != node.own[name])])
        hazards = trial.uses[-1] if event else frozenset()
        breaks = frozenset(case.code for case in trial.cases[cases:])
        syscalls = (each for each in (event.syscalls if event else ()) if each.worker == action.worker and each.nth)
        points = tuple(dict.fromkeys((Point(each.name, each.nth), each.detail) for each in syscalls))
        renamed = node.view_of(action.worker, action.child).apply(after)
        self._effects[self._effect_key(node, action)] = Effect(renamed, hazards, points, breaks)
        child = _after(node, action, own, shared, hazards)
        self._shown.add((breaks, child.hazards))
        self._note_offers(child, trial.state)
        return child

    def _unknown_step(self, node: Node) -> Action | None:
        for action in self._plain_actions(node):
            effect = self._effects.get(self._effect_key(node, action))
            for step in self._variants(node, action, effect) if effect else [action]:
                if self._effect_key(node, step) not in self._effects:
                    return step
        return None

    def _probe(self, trial: Trial, node: Node) -> bool:
        """Where nobody holds, anyone must win; where someone does, a newcomer must win another resource.

        These tries come on top of the bounds. Return whether any was made, after which the run is off the map.
        """
        state, newcomer = trial.state, WORKERS[len(self.workers)]
        is_calm = state.traits.takes_path and not (state.unclean or state.calls)
        resource = RESOURCES[1] if is_calm and state.holds else RESOURCES[0]
        veterans = [] if state.holds else state.idle_workers
        keys = {name: (self._key(node, name), node.hazards) for name in (*veterans, "")}
        due = [name for name, key in keys.items() if key not in self._probed] if state.is_free(resource) else []
        self._probed.update(keys[name] for name in due)
        for name in due:
            _insist(trial, name or newcomer, resource)
        return bool(due)


def _insist(trial: Trial, worker: str, resource: str) -> None:
    for _ in range(TRIES):
        for kind in ("probe", "wait"):
            if trial.state.is_free(resource):
                trial.step(Action(kind, worker, resource))
    trial.step(Action("release", worker, resource))


def _outline(own: dict[str, str], shared: str) -> object:
    return [anonymous(text) for text in own.values()], sorted(anonymous(shared).split("|"))


def _after(node: Node, action: Action, own: dict[str, str], shared: str, hazards: frozenset[str]) -> Node:
    # A release has its acquire's alias or thread, and that is no second fault.
    is_fault = bool(action.fault) or (action.kind not in ("release", "check", "resume") and bool(hazards - {PAUSE}))
    return Node(
        (*node.schedule, action),
        own,
        shared,
        node.pauses + bool(action.pause),
        node.faults + is_fault,
        node.hazards | hazards,
    )


def run_search(search: SearchContext) -> str:
    """Say what was covered. If the budget ended first, say nothing."""
    bounds = search.settings.bounds
    explorer = Explorer(search, reduce=bounds.reduce)
    try:
        try:
            explorer.explore()
        except _Unpredictable:
            explorer = Explorer(search, reduce=False)
            explorer.explore()
    except _OutOfTime:
        return ""
    others = ", ".join(sorted(search.hazards - {PAUSE}))
    parts = [
        f"{bounds.workers} workers",
        f"{count(bounds.calls, 'call')} each (an exit counts as one)",
        count(bounds.pauses if PAUSE in search.hazards else 0, PAUSE),
        f"{bounds.faults} of {others}" if others else "no other hazard",
    ]
    return f"every schedule on one resource with up to {', '.join(parts)}: {explorer.states:,} states."
