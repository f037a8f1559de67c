"""Makes the real runs that a search asks for, learns from them, and hands them in to be judged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lockfuzz.data.history import WORKERS, Action, Fault, Point, Schedule, unused_name
from lockfuzz.oracle.model import model_of
from lockfuzz.oracle.state import CALL_KINDS
from lockfuzz.strategies.closings import Closings
from lockfuzz.strategies.context import SearchContext
from lockfuzz.strategies.endings import conclude, probe_until_won, release_all, repeat_while_leaking, take_step
from lockfuzz.strategies.explorer.follower import Follower
from lockfuzz.strategies.explorer.learn import Knowledge
from lockfuzz.strategies.explorer.playback import play
from lockfuzz.strategies.explorer.sharing import Exchange
from lockfuzz.strategies.explorer.steps import Mode, Situation, Trigger
from lockfuzz.strategies.explorer.tree import Unknown
from lockfuzz.strategies.explorer.turns import Run, real_step, snapshot_anywhere
from lockfuzz.trial.trial import Trial

# The model has all that these hazards do. Any other hides the store, so that nearly every schedule costs a real run.
MODELLED = frozenset(("pause", "crash", "clock", "reenter"))
LEAK = "no-leak"
Chooser = Callable[[Situation], Action | None]


class Move(NamedTuple):
    """A step in memory, whose workers are named after their slots. A trigger may strike a call that began earlier."""

    action: Action
    triggers: tuple[Trigger, ...] = ()
    is_a_birth: bool = False
    hazard: str = ""
    extra: int = 0


def schedule_of(moves: Sequence[Move]) -> list[Action]:
    """Gives each new worker a name of its own, and sets each pause and fault on the action of its call."""
    names: dict[str, str] = {}
    schedule: list[Action] = []
    born = 0
    for move in moves:
        action = move.action
        if newborn := action.child or (action.worker if move.is_a_birth else ""):
            names[newborn], born = WORKERS[min(born, len(WORKERS) - 1)], born + 1
        worker, child = (names.get(name, name) for name in (action.worker, action.child))
        schedule.append(replace(action, worker=worker, child=child))
        for slot, site, error in move.triggers:
            kinds = CALL_KINDS if error else (*CALL_KINDS, "resume")
            own = [n for n, each in enumerate(schedule) if each.worker == names[WORKERS[slot]] and each.kind in kinds]
            at = max((n for n in own if schedule[n].thread == site.thread), default=own[-1])
            point = Point(site.name, site.nth)
            call = schedule[at]
            schedule[at] = replace(call, fault=Fault(point, error)) if error else replace(call, pause=point)
    return schedule


def _uses(moves: Sequence[Move]) -> frozenset[Hashable]:
    hazards = (move.hazard for move in moves if move.hazard)
    return frozenset((*hazards, *((move.action.kind, *each[1:]) for move in moves for each in move.triggers)))


def run_of(trial: Trial, mode: Mode) -> Run:
    trace, root = trial.world.trace, trial.world.sandbox.root
    assert trace
    run = Run(mode, trace.start and snapshot_anywhere(trace.start, root), trace.origin)
    _add_the_new_steps(trial, run)
    return run


def _add_the_new_steps(trial: Trial, run: Run) -> None:
    world = trial.world
    assert world.trace
    new = world.trace.steps[len(run.steps) :]
    run.steps += [real_step(step, world.sandbox.root, world.host.points, is_traced=world.traced) for step in new]


class Runner:
    def __init__(self, search: SearchContext, hand_in: Callable[[Trial], None]) -> None:
        self._search, self._executor, self._hand_in, self.promised = search, search.executor, hand_in, search.promised
        self.knowledge = Knowledge(self._executor.traits)
        self.closings: Closings | None = None
        # True once a schedule has broken on a ticking clock. What holds in memory, on a still one, may then break too.
        self.may_need_ticks = False
        self.uses: set[Hashable] = set()  # The hazards and errors that some real run has been asked to use.
        self.loads: Counter[str] = Counter()  # The most descriptors and files so far, after a call with each status.
        self.job, self._exchange = search.settings.job, Exchange(search.settings.shared_runs, Run)
        self._confirmed: defaultdict[str, list[frozenset[Hashable]]] = defaultdict(list)

    def is_worth_a_run(self, code: str, moves: Sequence[Move]) -> bool:
        """Returns false if the invariant has been broken with only some of these hazards, pauses and faults."""
        return not any(map(_uses(moves).issuperset, self._confirmed[code]))

    def confirm(self, moves: Sequence[Move], code: str, mode: Mode, hazards: frozenset[str]) -> None:
        if self.run(moves, mode, hazards, code=code).first_case([code]):
            self._confirmed[code].append(_uses(moves))

    def run(
        self, moves: Sequence[Move], mode: Mode, hazards: frozenset[str], choose: Chooser | None = None, code: str = ""
    ) -> Trial:
        schedule = schedule_of(moves)
        with self._executor.trial(still=True, ticks=mode.ticks) as trial:
            run = replace(run_of(trial, mode), planned=len(schedule))
            for action in schedule:
                take_step(trial, action)
            if trial.state.any_paused and not trial.hazards <= self.promised & MODELLED:
                choose = None  # The ending has contenders try the lock before it resumes the call.
            while (follower := self._learn(trial, run)).at and choose and (chosen := choose(follower.at)):
                if not take_step(trial, _with_real_names(chosen, follower, trial)):
                    break
            if code == LEAK:
                repeat_while_leaking(trial.state, partial(take_step, trial), Action("acquire", schedule[-1].worker))
            elif code and schedule[-1].kind == "probe":  # In memory, several workers may stand in for one contender.
                probe_until_won(trial.state, partial(take_step, trial), schedule[-1])
            # What the model has is searched in memory, so there a run needs no contenders to bring damage to light.
            is_modelled = follower.at and follower.at.store.shared and hazards <= self.promised & MODELLED
            if is_modelled and not trial.model.is_judged_at_the_end:
                release_all(trial)
            else:
                allowed = hazards if hazards <= self.promised else self._search.hazards
                conclude(trial, allowed, self.closings if hazards <= MODELLED else None)
        self._finish(trial, run)
        self._hand_in(trial)
        if self.knowledge.tree.has_a_new_writer:
            with self._executor.trial(still=True, seeds=1, judged=False) as again:
                run = replace(run_of(again, mode), has_other_seeds=True)
                for action in trial.schedule:
                    take_step(again, action)
            self._finish(again, run)
            self.knowledge.tree.has_a_new_writer = False
        return trial

    def is_known_to_hold(self, schedule: Schedule, code: str) -> bool:
        """Returns whether the schedule can be played in memory, and does not break the invariant there."""
        knowledge = self.knowledge
        needs_a_real_run = code == LEAK or model_of(self._executor.traits).is_judged_at_the_end
        if not knowledge.latest or knowledge.tree.varies or self.may_need_ticks or needs_a_real_run:
            return False
        try:
            return code not in play(knowledge, schedule)
        except Unknown:
            return False

    def check(self, trial: Trial) -> None:
        """Compares a random schedule with what the tree and the model predict of it."""
        if trial.world.trace and trial.world.trace.start:
            self._learn(trial, replace(run_of(trial, Mode()), is_random=True))

    def hear_from_other_jobs(self) -> bool:
        """Learns from the runs that other jobs have made, and returns whether there were any."""
        runs = self._exchange.receive() if self.knowledge.tree.trusts_other_jobs else []
        for run in runs:
            self._executor.host.uses |= run.uses
            self.knowledge.use(self._executor.traits)
            self.knowledge.add(run)
            self.knowledge.keep(run)
        self.knowledge.tree.has_a_new_writer = False
        return bool(runs)

    def _learn(self, trial: Trial, run: Run) -> Follower:
        _add_the_new_steps(trial, run)
        self.knowledge.use(self._executor.traits)
        return self.knowledge.add(run)

    def _finish(self, trial: Trial, run: Run) -> None:
        done = self._learn(trial, run).done
        run = replace(run, steps=run.steps[: done + 1], uses=self._executor.traits.uses)
        self.knowledge.keep(run)
        self._exchange.send(replace(run, is_foreign=True))


def _with_real_names(action: Action, follower: Follower, trial: Trial) -> Action:
    names = {WORKERS[slot]: name for name, slot in follower.slots.items() if name in WORKERS}
    assert follower.at
    names[WORKERS[follower.at.newcomer]] = unused_name({*trial.state.living, *trial.state.dead})
    return replace(action, worker=names.get(action.worker, ""), child=names.get(action.child, ""))
