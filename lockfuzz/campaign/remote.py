"""The caller's side of a user's `LockMachine`.

`Remote` keeps one supervisor for many Hypothesis examples, and `RemoteSchedule` runs one example in it.
"""

from contextlib import ExitStack
from typing import Any

from hypothesis import reject
from hypothesis.control import current_build_context

from lockfuzz.campaign import requests
from lockfuzz.campaign.driven import Briefing, Judgement
from lockfuzz.campaign.messages import Request
from lockfuzz.campaign.pool import POOL
from lockfuzz.data.history import Action, Event
from lockfuzz.data.results import Result
from lockfuzz.data.settings import Plan
from lockfuzz.hazards import SEMANTICS
from lockfuzz.oracle.checker import Checker

# Hypothesis's shrinker is stopped after this many real steps. That loses little, because the finding that is printed
# beside Hypothesis's example has been shrunk by lockfuzz's own reducer.
_MOST_STEPS_TO_SHRINK = 1500


class Remote:
    """A connection to the supervisor that runs the steps of one `LockMachine` class."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        with ExitStack() as stack:
            self._supervisor = stack.enter_context(POOL.lease())
            self._supervisor.start(Request(requests.drive, plan.target, plan.workspace, (plan.settings,)))
            self._owes_an_answer = False
            self.briefing: Briefing = self.ask("brief")
            # This caches the supervisor's answer to each sequence of orders. It is None except while Hypothesis is
            # shrinking, which repeats the same steps a great deal.
            self.answers: dict[object, Any] | None = None
            self.steps_to_shrink = 0
            self._stack = stack.pop_all()

    @property
    def is_usable(self) -> bool:
        """Whether the supervisor can take another order.

        It cannot after it has reported an error, or after Ctrl-C has interrupted an order.
        """
        return not self._owes_an_answer

    def ask(self, *order: object) -> Any:
        self._owes_an_answer = True
        self._supervisor.tell(order)
        answer = self._supervisor.receive()
        self._owes_an_answer = False
        return answer

    def close(self) -> Result | None:
        with self._stack:
            result: Result | None = self.ask("finish") if self.is_usable else None
            return result


class RemoteSchedule:
    """Runs one schedule in the supervisor, step by step, for one example of a `LockMachine`.

    The model of who holds the lock is computed from events alone, so the caller keeps its own copy. A step whose answer
    is cached is deferred. Deferred steps really run only when a step with no cached answer follows, or when the user's
    code looks at the real files or workers.
    """

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._checker = Checker(remote.briefing.traits, SEMANTICS)
        self.state = self._checker.state
        self.broken: dict[str, str] = {}  # This has a message for each invariant that the schedule has broken.
        self._orders: tuple[tuple[object, ...], ...] = ()
        self._deferred: list[tuple[tuple[object, ...], Any]] = [(("begin",), None)]
        self._is_watched = False
        self.has_ended = False

    def step(self, action: Action) -> Event | None:
        answer: tuple[Event | None, dict[str, str]] = self._ask("step", action)
        event, broken = answer
        if event:
            self._checker.add(event)
        self.broken = broken | self.broken
        return event

    def judge(self, code: str) -> Judgement:
        judgement: Judgement = self._ask("judge", code)
        self.has_ended = True
        if judgement.finding and self.remote.answers is None:
            self.remote.answers = {}
        return judgement

    def watch(self) -> None:
        """Runs the deferred steps and stops using cached answers, since user code may see or change real state."""
        self._is_watched = True
        if not self.has_ended:
            self._run_deferred()

    def _ask(self, *order: object) -> Any:
        """Returns the answer to an order, from the cache if possible and otherwise from the supervisor."""
        self._orders += (order,)
        known = None if self._is_watched else self.remote.answers
        if known is not None and self._orders in known:
            self._deferred.append((order, known[self._orders]))
            return known[self._orders]
        if known is not None:
            self.remote.steps_to_shrink += 1 + len(self._deferred)
            if self.remote.steps_to_shrink > _MOST_STEPS_TO_SHRINK:
                # The example is marked as an overrun instead of being rejected. Hypothesis would call a rejection flaky
                # wherever an earlier example had continued from the same draws.
                current_build_context().data.mark_overrun()
        self._run_deferred()
        answer = self.remote.ask(*order)
        if known is not None:
            known[self._orders] = answer
        return answer

    def _run_deferred(self) -> None:
        """Really runs the deferred steps, and rejects the example if an answer differs from the cached one."""
        while self._deferred:
            order, expected = self._deferred.pop(0)
            if _outline(self.remote.ask(*order)) != _outline(expected):
                self.remote.answers = None
                reject()  # The lock is not deterministic, so the cached answers cannot be trusted.


def _outline(answer: Any) -> object:
    """Returns the parts of a step's answer that must be the same in every run: the replies' statuses and the deaths."""
    event = answer[0] if isinstance(answer, tuple) else None
    return event and ([(reply.worker, reply.status) for reply in event.replies], event.deaths)
