"""Triggers pause, fail or interrupt a call when it reaches a given point.

A call carries its triggers. Before each system call, the triggers for that point fire, and each fires at most once. To
add a new kind, subclass `Trigger`, add the class to `FIRING_ORDER`, and create the trigger in `triggers_of`.
"""

import signal
from collections.abc import Generator
from dataclasses import dataclass

from lockfuzz.data.exchange import Request
from lockfuzz.data.history import CANCEL, CTRL_C, Action
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.state.tasks import OpenCall, Site, Step, Trigger


@dataclass(frozen=True, slots=True)
class PauseTrigger(Trigger):
    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        call.paused_at, call.line = site.point, site.line
        yield Step.PAUSE
        return ""


@dataclass(frozen=True, slots=True)
class FaultTrigger(Trigger):
    error: str

    def can_fire(self, request: Request) -> bool:
        return self.error in errors_for(request)

    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        call.faulted = True
        yield from ()  # This statement only makes the method a generator.
        return self.error


@dataclass(frozen=True, slots=True)
class InterruptTrigger(FaultTrigger):
    """Sends SIGINT to the worker, whose handler raises KeyboardInterrupt or, for an async call, cancels the call."""

    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        task, worker = site.task, site.task.worker
        first = worker.threads[0] if worker else None
        if not first or not first.task or first.call is not call or not procfs.heeds(first.task.tid, signal.SIGINT):
            return ""
        if self.error == CTRL_C and task is not first.task:
            return ""
        call.faulted, task.fault = True, self.error
        ptrace.send_signal(first.task.pid, first.task.tid, signal.SIGINT, None)
        # This is a helper thread of an async call. It waits here until the event loop has handled the cancellation.
        if task is not first.task:
            yield Step.GIVE_WAY
        return "EINTR" if self.error == CTRL_C else ""


# If a pause and a fault are set for the same system call, the pause comes first. That lets the action which resumes the
# call still add a fault for that system call.
FIRING_ORDER = (PauseTrigger, FaultTrigger, InterruptTrigger)


def triggers_of(action: Action) -> dict[type[Trigger], Trigger]:
    triggers: dict[type[Trigger], Trigger] = {}
    if action.pause:
        triggers[PauseTrigger] = PauseTrigger(action.pause)
    if action.fault:
        kind = InterruptTrigger if action.fault.error in (CTRL_C, CANCEL) else FaultTrigger
        triggers[kind] = kind(action.fault.at, action.fault.error)
    return triggers
