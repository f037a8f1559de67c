"""One schedule of the steered search, made of moves that are each a few actions long.

The moves know nothing of any lock. They follow from what any bug needs: something at stake, a mishap,
and then a contender to show the damage.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from random import Random

from lockfuzz.data.history import BACKGROUND, Action, Change, Event, Syscall
from lockfuzz.hazards import HAZARDS, OPERATIONS, endings
from lockfuzz.hazards.base import BirthHazard
from lockfuzz.hazards.calls import as_holder, next_calls
from lockfuzz.hazards.pause import PAUSE, resumes
from lockfuzz.oracle.model import CALL_KINDS, State
from lockfuzz.strategies.probes import insist, repeat, use, wait_for
from lockfuzz.strategies.steered.coverage import Coverage
from lockfuzz.strategies.steered.steering import STOP, FaultKind, Opening, Steering, Trace
from lockfuzz.strategies.steered.swarm import Swarm
from lockfuzz.trial.trial import Trial

_MOST_ACTIONS = 48  # longer schedules share one start of the workers, and take longer to shrink

# Chances. Each trades more of what it names against more schedules in the same time.
_CHANGE_A_CALL = 0.3
# A real exit and a successor cost as much as thirty traced calls, or a hundred whole ones.
_EXIT, _EXIT_WITHOUT_HAZARDS = 0.01, 0.001
_PLAY_A_SCRIPT = 0.5
_START_A_CHALLENGER_DIFFERENTLY = 0.5
_CALL_BEFORE_A_FAULT = 0.6  # when nothing is at stake yet
_CHALLENGE_AFTER_A_FAULT = 0.45
_SECOND_FAULT = 0.5  # when there was no challenge
_CHALLENGE_BEFORE_FAULTS = 0.7  # a contender may remember what it saw before
_CHALLENGE_A_FREE_LOCK = 0.5  # between faults. Winning it ends the situation
_LOOK_FOR_A_LEAK, _FAIL_THE_REPEATED_CALL = 0.2, 0.5
_WAIT_IT_OUT = 0.04  # a wait costs many polls
_RESUME_AN_INNER_RACE, _PAUSE_AGAIN = 0.5, 0.15
# What the others do while a call is paused. One draw is held against these in turn; past them it is a plain call.
_UP_TO_A_FAULT, _UP_TO_AN_INNER_RACE, _UP_TO_A_CHALLENGE = 0.25, 0.4, 0.55
_MOVES_DURING_A_PAUSE = (1, 1, 2, 2, 3)
_SPARE_ENDINGS = 4  # beyond two for each worker, for nested holds and second threads


class ScheduleGenerator:
    def __init__(self, trial: Trial, swarm: Swarm, steering: Steering, random: Random) -> None:
        self.trial = trial
        self.state: State = trial.state
        self.swarm = swarm
        self.workers = swarm.workers
        self.steering = steering
        self.random = random
        self.coverage = Coverage(trial, steering)
        self._stuck = False
        self._changers = [name for name in swarm.hazards if HAZARDS[name].plain]

    @property
    def is_over(self) -> bool:
        return len(self.trial.history) >= _MOST_ACTIONS or self.trial.has_hung

    def points(self, call: Action) -> Trace:
        return self.coverage.points(call)

    def call(self, worker: str) -> None:
        """The worker does what comes naturally, now and then with a twist."""
        action = self._natural(worker)
        if action is None:
            return
        if self._changers and self._chance(_CHANGE_A_CALL):
            action = self._changed(action, self.random.choice(self._changers))
        self._take(action)
        exits = self._chance(_EXIT if self.swarm.hazards else _EXIT_WITHOUT_HAZARDS)
        if exits and not self.state.is_holding(action.worker):
            self._take(Action("exit", action.worker))

    def race(self, worker: str, depth: int = 0) -> None:
        """One call stops halfway, others act, and it goes on."""
        action = self._natural(worker)
        if action is None or PAUSE not in self.swarm.hazards:
            self.call(worker)
        else:
            self._interleave(self._changed(self._after_the_lease(action), PAUSE), depth)

    def disturb(self, worker: str, hazard: str = "") -> None:
        """A hazard strikes, and a contender looks at what is left."""
        names = [hazard] if hazard else [name for name in self.swarm.hazards if name != PAUSE]
        if self._play_a_script(names, must=bool(hazard)):
            return
        if not self.state.holds and not self.state.calls and self._chance(_CALL_BEFORE_A_FAULT):
            self.call(worker)
        injected = self._inject(worker, names)
        if hazard and not injected:  # perhaps it needs a worker that has gone
            for leaving in (Action("release", worker), Action("exit", worker)):
                self.step(leaving)
            injected = self._inject(worker, names)
        if not injected:
            self.call(worker)
        elif self._chance(_CHALLENGE_AFTER_A_FAULT):
            self._challenge()
        elif self._chance(_SECOND_FAULT):
            self._inject(worker, names)

    def look_for_a_leak(self, worker: str) -> None:
        acquire = Action("acquire", worker)
        if self.state.is_holding(worker):
            self.call(worker)
            return
        for name in self.swarm.hazards:
            if name != PAUSE and HAZARDS[name].at_points and self._chance(_FAIL_THE_REPEATED_CALL):
                acquire = self._changed(acquire, name)
        repeat(self.state, self.step, acquire)

    def open_with(self, opening: Opening, hazard: str, others: Sequence[str]) -> None:
        """Take a known path again, and pause it, fail it, or reach it by another name or from another thread."""
        *prefix, call = opening.schedule
        if caller := HAZARDS[hazard].changes_caller:  # that leaves the usual caller free to act during a pause
            *prefix, call = (replace(each, **caller) if _is_by(each, call) else each for each in opening.schedule)
        for action in prefix:
            self.step(action)
        self.coverage.expect(call, opening.trace)
        call = replace(call, kind=CALL_KINDS[call.kind])
        if hazard == PAUSE:
            self._interleave(self._changed(self._after_the_lease(call), hazard), 0)
        elif caller:
            self._take(self._changed(call, PAUSE) if PAUSE in others else call)
            self._try_each_fault(others)
        else:
            self._take(self._changed(call, hazard))
            if self.state.entered or call.thread == BACKGROUND:  # it holds, but not in the ordinary way
                self._try_each_fault(others)
            else:
                self._challenge()

    def revisit(self, situation: Opening, hazards: Sequence[str]) -> None:
        """Go back to a situation, and try hazard after hazard for as long as it lasts."""
        for action in situation.schedule:
            self.step(action)
        self._try_each_fault(hazards)

    def wrap_up(self) -> None:
        """Let everything end, and see that the lock can still be had."""
        state = self.state
        if self._chance(_LOOK_FOR_A_LEAK):
            self.look_for_a_leak(self.random.choice(self.workers))
        if state.holds:
            self._challenge()
        use(state, self.step)
        for _ in range(2 * len(self.workers) + _SPARE_ENDINGS):
            ending = endings(state) + [as_holder("release", hold) for hold in state.holds]
            if not any(self.step(action) for action in ending):
                break
        for call in list(state.calls.values()):
            self.step(wait_for(call.action))
        self._challenge()

    def let_go(self) -> None:
        """So that the workers can be kept."""
        for _ in range(len(self.workers)):
            if self.trial.cases or not any(self.step(as_holder("release", hold)) for hold in list(self.state.holds)):
                return

    def _play_a_script(self, names: Sequence[str], *, must: bool) -> bool:
        """Scripts begin a schedule."""
        if self.trial.history or self.trial.past or not (must or self._chance(_PLAY_A_SCRIPT)):
            return False
        scripts = [script for name in names for script in HAZARDS[name].scripts(self.state.traits)]
        for action in self.steering.choose(self.random, scripts, lambda script: script) if scripts else ():
            self._take(action)
        return bool(scripts)

    def _try_each_fault(self, hazards: Sequence[str]) -> None:
        """Each kind of fault once, until the situation gives way. To stop and end in order is one choice."""
        state, steering, situation = self.state, self.steering, self.coverage.situation()
        if state.files and self._chance(_CHALLENGE_BEFORE_FAULTS):
            self._challenge()
        stakes, used = self._stakes(), list[FaultKind]()
        while True:
            sorts: dict[FaultKind, list[Action]] = {}
            for name in hazards:
                for action in self._actions(name):
                    sorts.setdefault((name, (action.kind, action.thread, action.slot)), []).append(action)
            choices = [sort for sort in sorts if sort not in used]
            if used or not choices:
                choices.append(STOP)
            chosen = steering.least_tried_first(self.random, choices, situation)[0]
            used.append(chosen)
            if chosen == STOP:
                break
            self._take(self._least_tried(sorts[chosen], situation))
            if state.holds or state.calls or self._chance(_CHALLENGE_A_FREE_LOCK):
                self._challenge()
            is_over = stakes != self._stakes()
            steering.note_harshness(chosen, ended_it=is_over)
            if is_over:
                used = [chosen]  # what the others would have led to is still unknown
                break
        for kind in used:
            steering.injected(kind, situation)
        for action in resumes(state):
            self._take(action)
        for hold in list(state.holds):
            for inner in reversed(range(hold.depth)):
                self._take(as_holder("release", hold))
                if inner:  # only the last release may free it
                    self._challenge()
        self._challenge()

    def _stakes(self) -> object:
        state = self.state
        return list(state.holds), list(state.calls), state.tampered, len(self.trial.cases)

    def _after_the_lease(self, call: Action) -> Action:
        """A dead holder's lease runs out by itself, and the race to take it over comes after that."""
        state = self.state
        is_abandoned = state.traits.lease_seconds and state.unclean and not state.holds and not state.calls
        return replace(call, kind="probe") if is_abandoned and call.kind == "acquire" else call

    def _chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def _natural(self, worker: str) -> Action | None:
        state, random = self.state, self.random
        resource = random.choice(self.swarm.resources)
        first = self.workers.index(worker)
        for name in self.workers[first:] + self.workers[:first]:
            options = [action for action in resumes(state) if action.worker == name] if state.calls else []
            options += next_calls(state, name, resource)
            if options:
                return random.choice(options)
            if (call := state.calls.get((name, 0))) and not state.any_paused and self._chance(_WAIT_IT_OUT):
                return wait_for(call.action)
        return None

    def _changed(self, call: Action, hazard: str) -> Action:
        changes = HAZARDS[hazard].changes(self, call) if call.kind != "wait" else []
        changes = changes if call.kind != "resume" or HAZARDS[hazard].at_points else []
        if not changes or (call.fault and hazard != PAUSE and HAZARDS[hazard].at_points):
            return call
        context = self.coverage.context(call)

        def key(change: Change) -> Hashable:
            return context, *change.values()

        return replace(call, **self.steering.choose(self.random, changes, key))

    def _actions(self, hazard: str) -> list[Action]:
        return [each for each in HAZARDS[hazard].actions(self) if OPERATIONS[each.kind].applies(self.state, each)]

    def _least_tried(self, actions: list[Action], situation: Hashable) -> Action:
        return self.steering.choose(self.random, actions, lambda each: (situation, self.coverage.mishap(each)))

    def _inject(self, worker: str, names: Sequence[str]) -> bool:
        situation = self.coverage.situation()
        for name, _ in self.steering.least_tried_first(self.random, [(name, None) for name in names], situation):
            action = None
            if actions := self._actions(name):
                action = self._least_tried(actions, situation)
            elif (call := self._natural(worker)) and (changed := self._changed(call, name)) != call:
                action = changed
            if action and self._take(action):
                self.steering.injected((name, None), situation)
                return True
        return False

    def _interleave(self, action: Action, depth: int) -> None:
        random, lane = self.random, Action("resume", action.worker, thread=action.thread)
        self._take(action)
        others = [name for name in self.workers if name != action.worker]
        for _ in range(random.choice(_MOVES_DURING_A_PAUSE)):
            holders = [name for name in others if self.state.is_holding(name)]
            other, draw = random.choice(holders or others), random.random()
            if draw < _UP_TO_A_FAULT and self._inject(other, [name for name in self.swarm.hazards if name != PAUSE]):
                continue
            if draw < _UP_TO_AN_INNER_RACE and depth == 0 and self.state.any_paused:
                self.race(random.choice(others), depth + 1)
            elif draw < _UP_TO_A_CHALLENGE:
                self._challenge()
            else:
                self.call(other)
        if depth == 0 or self._chance(_RESUME_AN_INNER_RACE):
            pauses_again = self._chance(_PAUSE_AGAIN) and self.state.call_of(lane)
            self._take(self._changed(lane, PAUSE) if pauses_again else lane)
        self._challenge()

    def _challenge(self) -> None:
        """Someone who has no part in it tries the lock."""
        state = self.state
        free = [name for name in self.workers if not state.is_at_stake(name)]
        if free:
            users = [*(call.action for call in state.calls.values()), *(hold.by for hold in state.holds)]
            resource = users[-1].resource if users else self.swarm.resources[0]
            call = Action("acquire", self.random.choice([n for n in free if n in state.living] or free), resource)
            births = [name for name in self.swarm.hazards if isinstance(HAZARDS[name], BirthHazard)]
            if births and self._chance(_START_A_CHALLENGER_DIFFERENTLY):
                call = self._changed(call, self.random.choice(births))
            self._take(call)
            use(state, self.step)

    def _take(self, action: Action) -> Event | None:
        """Take a step, and follow up a refusal that looks odd."""
        event = self.step(action)
        state = self.state
        if event is None:
            return None
        refused = [call for call, reply in state.ended if reply.status == "busy"]
        if not (refused or state.calls):
            return event
        contender = next(iter(refused or state.calls.values())).action
        if state.is_free(contender.resource) and not self._stuck:
            insist(state, self.step, contender)
            self._stuck = state.is_free(contender.resource) and not state.has_won
        elif refused and event.syscalls and any(map(_clears_something_away, event.syscalls)):
            self.step(replace(contender, pause=None, fault=None))
        return event

    def step(self, action: Action) -> Event | None:
        event = None if self.trial.has_hung else self.coverage.step(action)  # each hang costs real time
        if event and self.state.has_won:
            self._stuck = False
        return event


def _is_by(action: Action, call: Action) -> bool:
    return (
        action.worker == call.worker and action.kind in (*CALL_KINDS, "resume", "wait") and action.thread != BACKGROUND
    )


def _clears_something_away(syscall: Syscall) -> bool:
    return syscall.writes and syscall.name not in ("write", "open")
