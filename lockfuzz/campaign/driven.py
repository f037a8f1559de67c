"""The supervisor's side of a user's machine: it takes the steps that the machine sends, and judges what they break."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from lockfuzz.campaign.campaign import Campaign
from lockfuzz.campaign.fixture import Fixture
from lockfuzz.data.finding import Finding
from lockfuzz.data.history import RESOURCES, Action, Event, KernelLock
from lockfuzz.data.results import RANDOM, Result
from lockfuzz.data.settings import Settings
from lockfuzz.data.target import Recipe, Traits
from lockfuzz.data.verdict import with_verdict
from lockfuzz.oracle.checker import Case
from lockfuzz.strategies.context import can_be_quick
from lockfuzz.strategies.default_search import learn_paths
from lockfuzz.strategies.paths import Paths
from lockfuzz.triage.known import fits
from lockfuzz.trial.trial import Trial


@dataclass(frozen=True)
class Briefing:
    """What a machine must know of its target."""

    traits: Traits
    recipe: Recipe
    hazards: frozenset[str]
    paths: Paths
    address: str


@dataclass(frozen=True)
class Judgement:
    finding: Finding | None  # the confirmed bug that explains the break
    needs_own_rules: bool = False  # our actions alone do not break it again


class Driven:
    """Each public method is an order that the machine can send."""

    def __init__(self, fixture: Fixture, settings: Settings) -> None:
        self.campaign = Campaign(
            fixture, replace(settings, sweep_is_extra=True, sweep_part=None), time.monotonic(), lambda _: None
        )
        self.executor = fixture.executor
        self._world = ExitStack()
        self._trial: Trial | None = None

    def brief(self) -> Briefing:
        executor, campaign = self.executor, self.campaign
        paths = learn_paths(campaign, campaign.triage.offer)
        with executor.trial() as trial:
            address = trial.world.address_of(RESOURCES[0])
        return Briefing(trial.state.traits, executor.setup.calling.recipe, campaign.hazards, paths, address)

    def begin(self) -> None:
        self.end()
        # What Hypothesis shrinks has been confirmed with the tracer.
        quick = self.campaign.known.fails and can_be_quick(self.campaign)
        self._trial = self._world.enter_context(self.executor.trial(quick=quick))

    def step(self, action: Action) -> tuple[Event | None, dict[str, str]]:
        """The event, and a message for each invariant whose break looks like a bug."""
        trial = self._under_way
        known = len(trial.cases)
        trial.world.files_changed()  # a user's rule may have done that
        event = trial.step(action)
        return event, {case.code: case.message for case in trial.cases[known:] if self._would_fail(case)}

    def invoke(self, worker: str, request: bytes) -> Any:
        world = self._under_way.world
        return world.workers.order(worker, "invoke", RESOURCES[0], world.address_of(RESOURCES[0]), request)

    def kernel_locks(self) -> tuple[KernelLock, ...]:
        return self._trial.world.kernel_locks() if self._trial else ()

    def judge(self, code: str) -> Judgement:
        """It ends the schedule, since shrinking and confirming need the sandbox."""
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
        return Judgement(self._bug_behind(case))

    def end(self) -> None:
        trial = self._trial
        self._close()
        if trial and self.campaign.known.fails:  # Hypothesis is shrinking, and should not have to wait
            self.campaign.counts.add(trial, RANDOM)
        elif trial:
            self.campaign.finished(trial, RANDOM)

    def finish(self) -> Result:
        self.end()
        if not self.campaign.known.fails:
            self.campaign.triage.finish()
        # How much is tried is for the user's settings to say. A missing tracer is not.
        result = self.campaign.result()
        not_tried = result.not_tried if self.executor.host.denial else {}
        return with_verdict(replace(result, not_tried=not_tried, sweep=None))

    def serve(self, receive: Callable[[], Any], answer: Callable[[Any], None]) -> Result:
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
        """Any other goes to triage when its schedule has ended."""
        if self._trial and not self._trial.world.traced and self.executor.can_trace and not self._bug_behind(case):
            return False
        may_be_accepted = any(fits(each.key, case) for each in self.campaign.settings.accepted)
        return case.hazards <= self.campaign.promised and not case.rests_on and not may_be_accepted

    def _bug_behind(self, case: Case) -> Finding | None:
        return next((each for each in self.campaign.result().findings if each.fails and fits(each.key, case)), None)
