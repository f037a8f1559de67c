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
from lockfuzz.oracle.checker import Case
from lockfuzz.oracle.state import State
from lockfuzz.strategies.actions import MOST_WORKERS
from lockfuzz.strategies.default_search import learn_paths
from lockfuzz.strategies.endings import Take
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
    """The outcome of trying to confirm a violation that occurred in a user's Hypothesis state machine."""

    finding: Finding | None  # This is the confirmed bug that explains the violation, if there is one.
    # This is true if the violation did not recur when only lockfuzz's own steps were replayed. It is then taken to
    # depend on the rules that the user added to the Hypothesis state machine.
    needs_own_rules: bool = False
    program: tuple[str, ...] = ()  # The calls of rules and of an invariant that show the finding, if there are any.


class Driven:
    """Runs schedules one step at a time for a user's Hypothesis state machine (a `LockMachine`).

    The machine runs in another process, and calls each public method except `serve` by sending the method's name.
    """

    def __init__(self, fixture: Fixture, settings: Settings) -> None:
        self.campaign = Campaign(
            fixture,
            replace(settings, budget_starts_at_the_floor=True, has_a_floor=False, ends_when_done=False),
            time.monotonic(),
            lambda _: None,
        )
        self.executor = fixture.executor
        self._world = ExitStack()
        self._trial: Trial | None = None
        self._briefing: Briefing

    def brief(self) -> Briefing:
        """Returns the facts about the target that a user's Hypothesis state machine needs to choose its steps.

        It first runs a fixed set of short schedules without pauses, to learn where the lock's calls can be paused.
        """
        executor, campaign = self.executor, self.campaign
        paths = learn_paths(campaign, campaign.triage.offer)
        with executor.trial() as trial:
            address = trial.world.address_of(RESOURCES[0])
        self._briefing = Briefing(trial.state.traits, executor.setup.calling.recipe, campaign.hazards, paths, address)
        return self._briefing

    def begin(self) -> None:
        """Ends the current schedule, if there is one, and starts a new one."""
        self.end()
        self._trial = self._world.enter_context(self.executor.trial())

    def step(self, action: Action) -> tuple[Event | None, dict[str, str]]:
        """Runs one action. Returns its event, and a message for each invariant whose violation looks like a bug."""
        trial = self._under_way
        known = len(trial.cases)
        # A rule of the user's Hypothesis state machine may have changed the sandbox's files since the last step.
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
        """Shrinks and confirms the current schedule's violation of the invariant named `code`, and returns the outcome.

        This ends the current schedule, because shrinking and confirming run other schedules in the same sandbox.
        """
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
        if trial and self.campaign.known.fails:
            self.campaign.counts.add(trial, RANDOM)
        elif trial:
            self.campaign.finished(trial, RANDOM)

    def finish(self) -> Result:
        self.end()
        if not self.campaign.known.fails:
            self.campaign.triage.finish()
        # The user's Hypothesis settings decide how much is tried, so the result is not inconclusive merely because a
        # hazard or one of lockfuzz's standard schedules was left out. It is still inconclusive if hazards were left out
        # because this machine does not allow tracing.
        result = self.campaign.result()
        not_tried = result.not_tried if self.executor.host.denial else {}
        return with_verdict(replace(result, not_tried=not_tried, sweep=None))

    def serve(self, receive: Callable[[], Any], answer: Callable[[Any], None]) -> Result:
        """Carries out the machine's orders until it sends "finish", and then returns the result."""
        with self._world:
            while (order := receive())[0] != "finish":
                answer(getattr(self, order[0])(*order[1:]))
            return self.finish()

    @property
    def _under_way(self) -> Trial:
        assert self._trial
        return self._trial

    def _close(self) -> None:
        self._trial = None
        self._world.close()

    def _would_fail(self, case: Case) -> bool:
        """Returns whether a violation looks like a bug, and so should fail the current Hypothesis example at once.

        Any other violation is examined only after its schedule has ended.
        """
        may_be_accepted = any(fits(each.key, case) for each in self.campaign.settings.accepted)
        return case.hazards <= self.campaign.promised and not case.blind_spot and not may_be_accepted

    def _bug_behind(self, case: Case) -> Finding | None:
        """Returns an already confirmed bug of which this violation could be another occurrence, or None."""
        return next((each for each in self.campaign.result().findings if each.fails and fits(each.key, case)), None)
