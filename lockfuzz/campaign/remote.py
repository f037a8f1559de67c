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

# Hypothesis may run this many steps on real workers while it shrinks a failing example, and is then stopped. Little is
# lost, because lockfuzz shrinks the schedule itself too, and prints that beside Hypothesis's example.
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
            # This maps each sequence of steps that was sent to the supervisor to its answer for the last step. The
            # cache is None except while Hypothesis shrinks a failing example, when the same steps are repeated many
            # times.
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
    """Runs one schedule in the supervisor, step by step, for one Hypothesis example of a user's `LockMachine`.

    This process tracks who holds the lock by itself, from the events that the steps return. So if a step's answer is
    cached from an earlier example, the step need not run yet. Such deferred steps run only when a step with no cached
    answer follows, or when the user's code looks at the real files or workers.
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
        """Runs the steps that were so far only answered from the cache, and stops using the cache in this schedule.

        This is called before the user's code gets to see or change the real files or workers.
        """
        self._is_watched = True
        if not self.has_ended:
            self._run_deferred()

    def _ask(self, *order: object) -> Any:
        """Returns the supervisor's answer to a command such as "step", using a cached answer if there is one."""
        self._orders += (order,)
        known = None if self._is_watched else self.remote.answers
        if known is not None and self._orders in known:
            self._deferred.append((order, known[self._orders]))
            return known[self._orders]
        if known is not None:
            self.remote.steps_to_shrink += 1 + len(self._deferred)
            if self.remote.steps_to_shrink > _MOST_STEPS_TO_SHRINK:
                # The example is abandoned as if it had drawn too much data (an overrun). If `reject()` were used,
                # Hypothesis would report a flaky test whenever an earlier example had made the same draws and gone on.
                current_build_context().data.mark_overrun()
        self._run_deferred()
        answer = self.remote.ask(*order)
        if known is not None:
            known[self._orders] = answer
        return answer

    def _run_deferred(self) -> None:
        """Runs the steps that were only answered from the cache, and rejects the example if an answer differs."""
        while self._deferred:
            order, expected = self._deferred.pop(0)
            if _outline(self.remote.ask(*order)) != _outline(expected):
                self.remote.answers = None
                reject()  # The same steps gave a different answer this time, so the cached answers cannot be trusted.


def _outline(answer: Any) -> object:
    """Returns the parts of a step's outcome that must not vary between runs: each call's status, and who died."""
    event = answer[0] if isinstance(answer, tuple) else None
    return event and ([(reply.worker, reply.status) for reply in event.replies], event.deaths)
