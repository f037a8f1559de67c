"""The supervisor's side of a user's `LockMachine`. It runs the steps that the machine sends, and judges violations."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding
from lockfuzz.data.history import RESOURCES, WORKERS, Action, Event, KernelLock
from lockfuzz.data.results import RANDOM, Result
from lockfuzz.data.settings import Settings
from lockfuzz.data.target import Recipe, Traits
from lockfuzz.data.verdict import with_verdict
from lockfuzz.hazards.pause import PAUSE
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.state import State
from lockfuzz.strategies.actions import MOST_WORKERS
from lockfuzz.strategies.endings import Take
from lockfuzz.strategies.explorer.bounds import Cost
from lockfuzz.strategies.explorer.runs import MODELLED, Runner
from lockfuzz.strategies.goals import Goals
from lockfuzz.strategies.lanes import Lane
from lockfuzz.strategies.paths import Paths
from lockfuzz.strategies.walk import Walk
from lockfuzz.triage.known import fits
from lockfuzz.trial.trial import Trial


@dataclass(frozen=True)
class Briefing:
    """The facts about a target that a `LockMachine` needs before it can choose steps."""

    traits: Traits
    recipe: Recipe
    hazards: frozenset[str]
    paths: Paths
    address: str

    def walk(self, state: State, step: Take) -> Walk:
        return Walk(state, step, WORKERS[: MOST_WORKERS + self.traits.capacity - 1], sorted(self.hazards), self.paths)


@dataclass(frozen=True)
class Judgement:
    finding: Finding | None  # The confirmed bug that explains a violation.
    # True if the violation did not recur in lockfuzz's own steps alone. It is then put down to the user's own rules.
    needs_own_rules: bool = False
    program: tuple[str, ...] = ()  # The calls of rules and of an invariant that show the finding, if there are any.


def drive(fixture: Fixture, answer: Callable[[Any], None], settings: Settings) -> Result:
    """Sends a `Briefing`, and then carries out the machine's orders until it sends "finish"."""
    with ExitStack() as world:
        driven = Driven(fixture, settings, world)
        answer(driven.brief())
        while (order := fixture.caller.receive())[0] != "finish":
            answer(getattr(driven, order[0])(*order[1:]))
        return driven.finish()


class Driven:
    """The machine, in another process, calls a method by sending its name and its arguments."""

    def __init__(self, fixture: Fixture, settings: Settings, world: ExitStack) -> None:
        """`world` is to hold the schedule that is under way."""
        settings = replace(settings, budget_starts_at_the_floor=True, has_a_floor=False, ends_when_done=False)
        self.campaign = Campaign(fixture, settings, time.monotonic(), lambda _: None)
        self.executor = fixture.executor
        self._world = world
        self._trial: Trial | None = None
        self._briefing: Briefing

    def brief(self) -> Briefing:
        """Runs the shortest schedules without pauses first, because a machine names a system call to pause there."""
        executor, campaign, paths = self.executor, self.campaign, Paths()

        def learn(trial: Trial) -> None:
            paths.learn(trial)
            campaign.triage.offer(trial)

        goals = Goals(executor.traits, campaign.hazards & MODELLED - {PAUSE}).floor(Cost.HIDDEN)
        lane = Lane(Runner(campaign, learn), lambda: goals, set())
        while lane.has_work:
            lane.take_a_turn()
        with executor.trial() as trial:
            address = trial.world.address_of(RESOURCES[0])
        self._briefing = Briefing(trial.state.traits, executor.setup.calling.recipe, campaign.hazards, paths, address)
        return self._briefing

    def begin(self) -> None:
        self.end()
        self._trial = self._world.enter_context(self.executor.trial())

    def step(self, action: Action) -> tuple[Event | None, dict[str, str]]:
        """Runs one action. Returns its event, and a message for each invariant whose violation looks like a bug."""
        trial = self._under_way
        known = len(trial.cases)
        # A rule of the user's own may have changed the sandbox's files since the last step.
        trial.world.files_changed()
        event = trial.step(action)
        return event, {case.code: case.message for case in trial.cases[known:] if self._would_fail(case)}

    def invoke(self, worker: str, request: bytes) -> Any:
        """Calls a method of a worker's lock object. `request` has the method's name and arguments, pickled."""
        world = self._under_way.world
        return world.workers.order(worker, "invoke", RESOURCES[0], world.address_of(RESOURCES[0]), request)

    def kernel_locks(self) -> tuple[KernelLock, ...]:
        return self._trial.world.kernel_locks() if self._trial else ()

    def judge(self, code: str) -> Judgement:
        """Shrinks and confirms a violation. That ends its schedule, because it runs others in the same sandbox."""
        trial, campaign = self._under_way, self.campaign
        case = next(each for each in trial.cases if each.code == code and self._would_fail(each))
        self._close()
        campaign.counts.add(trial, RANDOM)
        has_own_rules = any(action.kind == "observe" for action in case.schedule)
        if has_own_rules or not self._bug_behind(case):
            again = self.executor.reproduce(case.schedule, code)
            if again is None:
                return Judgement(None, needs_own_rules=True)
            campaign.triage.consider(again)
            campaign.triage.finish()
        finding = self._bug_behind(case)
        return Judgement(finding, program=self._program_for(finding) if finding else ())

    def _program_for(self, finding: Finding) -> tuple[str, ...]:
        """Writes a shrunk schedule with the machine's rules, and runs it to see that it still breaks the lock."""
        lines = []
        with self.executor.trial() as trial:
            walk = self._briefing.walk(trial.state, trial.step)
            for rule, arguments in filter(None, map(walk.call_for, finding.history)):
                walk.make(rule, arguments)
                shown = (f"{name}={value!r}" for name, value in arguments.items() if name != "operation")
                lines.append(f"{rule}({', '.join(shown)})")
                if case := next((each for each in trial.cases if fits(finding.key, each)), None):
                    return (*lines, f"{case.code.replace('-', '_')}()")
        return ()

    def end(self) -> None:
        """Ends and counts the current schedule. Submits its violations to be confirmed, unless a bug is known."""
        trial = self._trial
        self._close()
        # After a confirmed bug, Hypothesis is shrinking its example, and confirming more violations would slow it down.
        if trial and self.campaign.triage.known.fails:
            self.campaign.counts.add(trial, RANDOM)
        elif trial:
            self.campaign.finished(trial, RANDOM)

    def finish(self) -> Result:
        self.end()
        if not self.campaign.triage.known.fails:
            self.campaign.triage.finish()
        # The user's Hypothesis settings decide how much is tried, so a missing floor or hazard leaves no doubt, unless
        # the hazard is missing because this machine does not allow tracing.
        result = self.campaign.result()
        not_tried = result.not_tried if self.executor.host.denial else {}
        return with_verdict(replace(result, not_tried=not_tried, sweep=None))

    @property
    def _under_way(self) -> Trial:
        assert self._trial
        return self._trial

    def _close(self) -> None:
        self._trial = None
        self._world.close()

    def _would_fail(self, case: Case) -> bool:
        """A violation that looks like a bug fails the example at once. Any other waits until the schedule has ended."""
        may_be_accepted = any(fits(each.key, case) for each in self.campaign.settings.accepted)
        return case.hazards <= self.campaign.promised and not case.blind_spot and not may_be_accepted

    def _bug_behind(self, case: Case) -> Finding | None:
        """Returns an already confirmed bug of which this violation could be another occurrence, or None."""
        return next((each for each in self.campaign.result().findings if each.fails and fits(each.key, case)), None)
