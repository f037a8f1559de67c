"""The caller's side of a user's machine: a supervisor that lasts for many examples, and one schedule in it."""

from contextlib import ExitStack
from typing import Any

from lockfuzz.campaign import requests
from lockfuzz.campaign.driven import Briefing
from lockfuzz.campaign.messages import Request
from lockfuzz.campaign.pool import POOL
from lockfuzz.data.history import Action, Event
from lockfuzz.data.results import Result
from lockfuzz.data.settings import Plan
from lockfuzz.hazards import SEMANTICS
from lockfuzz.oracle.checker import Checker


class Remote:
    def __init__(self, plan: Plan) -> None:
        with ExitStack() as stack:
            self._supervisor = stack.enter_context(POOL.lease())
            self._supervisor.start(Request(requests.drive, plan.target, plan.place, (plan.settings,)))
            self._owes_an_answer = False
            self.briefing: Briefing = self.ask("brief")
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
    """The model is worked out from events alone, so the caller keeps one of its own."""

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._checker = Checker(remote.briefing.traits, SEMANTICS)
        self.state = self._checker.state
        self.broken: dict[str, str] = {}  # a message for each invariant
        remote.ask("begin")

    def step(self, action: Action) -> Event | None:
        answer: tuple[Event | None, dict[str, str]] = self.remote.ask("step", action)
        event, broken = answer
        if event:
            self._checker.add(event)
        self.broken = broken | self.broken
        return event
