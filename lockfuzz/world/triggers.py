"""At this point of a call, do this.

A call carries triggers. Before each of its system calls, those whose point it is fire, each at most once.
To do something new at a point, subclass `Trigger`, give it a place in `FIRING_ORDER`, and make it in `triggers_of`.
"""

import signal
from collections.abc import Generator
from dataclasses import dataclass

from lockfuzz.data.history import CANCEL, CTRL_C, Action
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.faults import errors_for
from lockfuzz.world.tasks import OpenCall, Site, Step, Trigger


@dataclass(frozen=True, slots=True)
class PauseTrigger(Trigger):
    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        call.paused_at, call.line = site.point, site.line
        yield Step.PAUSE
        return ""


@dataclass(frozen=True, slots=True)
class FaultTrigger(Trigger):
    error: str

    def can_fire(self, name: str, detail: str) -> bool:
        return self.error in errors_for(name, detail)

    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        call.faulted = True
        yield from ()
        return self.error


@dataclass(frozen=True, slots=True)
class InterruptTrigger(FaultTrigger):
    """The worker's own handler for SIGINT raises KeyboardInterrupt, or cancels the call if it is async."""

    def fire(self, call: OpenCall, site: Site) -> Generator[Step, int, str]:
        task, worker = site.task, site.task.worker
        first = worker.threads[0] if worker else None
        if not first or not first.task or first.call is not call or not procfs.heeds(first.task.tid, signal.SIGINT):
            return ""
        if self.error == CTRL_C and task is not first.task:
            return ""
        call.faulted, task.fault = True, self.error
        ptrace.send_signal(first.task.pid, first.task.tid, signal.SIGINT, None)
        if task is not first.task:  # the event loop hears of it before its helper goes on
            yield Step.GIVE_WAY
        return "EINTR" if self.error == CTRL_C else ""


# A call that is paused at a point can still be failed there, by the action that resumes it.
FIRING_ORDER = (PauseTrigger, FaultTrigger, InterruptTrigger)


def triggers_of(action: Action) -> dict[type[Trigger], Trigger]:
    triggers: dict[type[Trigger], Trigger] = {}
    if action.pause:
        triggers[PauseTrigger] = PauseTrigger(action.pause)
    if action.fault:
        kind = InterruptTrigger if action.fault.error in (CTRL_C, CANCEL) else FaultTrigger
        triggers[kind] = kind(action.fault.at, action.fault.error)
    return triggers
