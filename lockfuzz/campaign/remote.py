"""The caller's side of a user's `LockMachine`."""

from contextlib import ExitStack
from typing import Any

from lockfuzz.campaign.driven import Briefing, Judgement, drive
from lockfuzz.campaign.messages import Request
from lockfuzz.campaign.pool import POOL
from lockfuzz.data.history import Action, Event
from lockfuzz.data.names import run_name
from lockfuzz.data.results import Result
from lockfuzz.data.settings import Plan
from lockfuzz.hazards import SEMANTICS
from lockfuzz.oracle.checker import Checker


class Remote:
    """A connection to the supervisor that runs all the examples of one `LockMachine` class."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.run = run_name()  # The name of the folder for its report, which failures print before it exists.
        with ExitStack() as stack:
            self._supervisor = stack.enter_context(POOL.lease())
            self._supervisor.start(Request(drive, plan.target, plan.workspace, (plan.settings,)))
            self.is_usable = True  # False once an order has ended in an error, or Ctrl-C has interrupted one.
            self.briefing: Briefing = self._supervisor.receive()
            self._stack = stack.pop_all()

    def ask(self, *order: object) -> Any:
        self.is_usable = False
        self._supervisor.tell(order)
        answer = self._supervisor.receive()
        self.is_usable = True
        return answer

    def close(self) -> Result | None:
        with self._stack:
            result: Result | None = self.ask("finish") if self.is_usable else None
            return result


class RemoteSchedule:
    """Runs one example's schedule in the supervisor, and follows who holds the lock from the events of its steps."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._checker = Checker(remote.briefing.traits, SEMANTICS)
        self.state = self._checker.state
        self.broken: dict[str, str] = {}  # A message for each invariant that the schedule has broken.
        self.has_ended = False
        remote.ask("begin")

    def step(self, action: Action) -> Event | None:
        answer: tuple[Event | None, dict[str, str]] = self._remote.ask("step", action)
        event, broken = answer
        if event:
            self._checker.add(event)
        self.broken = broken | self.broken
        return event

    def judge(self, code: str) -> Judgement:
        judgement: Judgement = self._remote.ask("judge", code)
        self.has_ended = True
        return judgement
