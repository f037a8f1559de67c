"""The caller's side of a user's machine: a supervisor that lasts for many examples, and one schedule in it."""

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

# After so many real steps Hypothesis's shrinker gets no more. The finding beside its program was shrunk by our reducer.
_MOST_STEPS_TO_SHRINK = 1500


class Remote:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        with ExitStack() as stack:
            self._supervisor = stack.enter_context(POOL.lease())
            self._supervisor.start(Request(requests.drive, plan.target, plan.workspace, (plan.settings,)))
            self._owes_an_answer = False
            self.briefing: Briefing = self.ask("brief")
            # What each schedule led to. It is kept only while Hypothesis shrinks, which repeats itself a great deal.
            self.answers: dict[object, Any] | None = None
            self.steps_to_shrink = 0
            self._stack = stack.pop_all()

    @property
    def is_usable(self) -> bool:
        """Not after an error there, or after Ctrl-C in the middle of an order."""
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
    """The model is worked out from events alone, so the caller keeps one of its own.

    A step whose answer is known is put off, until one comes that is not known, or the user's code looks at the world.
    """

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._checker = Checker(remote.briefing.traits, SEMANTICS)
        self.state = self._checker.state
        self.broken: dict[str, str] = {}  # a message for each invariant
        self._orders: tuple[tuple[object, ...], ...] = ()
        self._put_off: list[tuple[tuple[object, ...], Any]] = [(("begin",), None)]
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
        """From here on the user's code may see or change the world, so every step is real."""
        self._is_watched = True
        if not self.has_ended:
            self._catch_up()

    def _ask(self, *order: object) -> Any:
        self._orders += (order,)
        known = None if self._is_watched else self.remote.answers
        if known is not None and self._orders in known:
            self._put_off.append((order, known[self._orders]))
            return known[self._orders]
        if known is not None:
            self.remote.steps_to_shrink += 1 + len(self._put_off)
            if self.remote.steps_to_shrink > _MOST_STEPS_TO_SHRINK:
                # A rejection would count as flaky wherever an earlier example went on from the same draws.
                current_build_context().data.mark_overrun()
        self._catch_up()
        answer = self.remote.ask(*order)
        if known is not None:
            known[self._orders] = answer
        return answer

    def _catch_up(self) -> None:
        while self._put_off:
            order, expected = self._put_off.pop(0)
            if _outline(self.remote.ask(*order)) != _outline(expected):
                self.remote.answers = None
                reject()  # the lock acts by chance


def _outline(answer: Any) -> object:
    event = answer[0] if isinstance(answer, tuple) else None
    return event and ([(reply.worker, reply.status) for reply in event.replies], event.deaths)
